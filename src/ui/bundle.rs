//! Formats what a bundle holds, and the packages that hosts need besides.

use std::collections::BTreeSet;

use crate::artifact::Index;

pub fn text(out: &str, size: u64, index: &Index) -> String {
    let Index { artifacts, images, files, packages } = index;
    let list = |names: &BTreeSet<String>| Vec::from_iter(names.iter().map(String::as_str)).join(" ");
    let mut text = format!("Wrote {out} ({} MB):\n", size.div_ceil(1_000_000));
    for artifact in artifacts {
        let version = artifact.version.as_ref().map(|version| format!(" {version}")).unwrap_or_default();
        text += &format!("  {}{version} ({})\n", artifact.artifact, artifact.arch);
    }
    text.extend(images.iter().map(|image| format!("  {} ({})\n", image.image, image.arch)));
    for file in files {
        text += &format!("  {}\n", file.path.display());
        text.extend(file.images.iter().map(|image| format!("    {image}\n")));
    }
    text += "Hosts need these packages, or a repository that has them:\n";
    text + &format!("  apt: {}\n  dnf: {}\n", list(&packages.apt), list(&packages.dnf))
}
