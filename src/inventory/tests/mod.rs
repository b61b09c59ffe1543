//! Inventories in, settings or errors out.
