//! The playbooks and templates inside the binary.

use include_dir::{Dir, include_dir};

static PLAYBOOKS: Dir<'_> = include_dir!("$CARGO_MANIFEST_DIR/playbooks");
static TEMPLATES: Dir<'_> = include_dir!("$CARGO_MANIFEST_DIR/templates");

type Named = (&'static str, &'static str);

pub fn playbooks() -> impl Iterator<Item = Named> {
    texts(&PLAYBOOKS).filter_map(|(name, text)| Some((name.strip_suffix(".toml")?, text)))
}

pub fn templates() -> impl Iterator<Item = Named> {
    texts(&TEMPLATES)
}

fn texts(folder: &'static Dir<'_>) -> impl Iterator<Item = Named> {
    folder.files().filter_map(|file| Some((file.path().to_str()?, file.contents_utf8()?)))
}
