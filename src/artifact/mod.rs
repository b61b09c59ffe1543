//! Programs for hosts.
