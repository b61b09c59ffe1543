//! Tells from a file's first bytes whether a host could run it. Nothing is ever executed.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use super::part::Part;
use crate::error::{Error, Result};

pub fn head(path: &Path) -> io::Result<Vec<u8>> {
    let mut head = Vec::new();
    File::open(path)?.take(1024).read_to_end(&mut head)?;
    Ok(head)
}

pub fn is_script(path: &Path) -> bool {
    head(path).is_ok_and(|head| head.starts_with(b"#!"))
}

/// Refuses a program that is built for another platform. A built-in artifact's file must also be a program, a script or
/// a YAML manifest, whereas a user's own artifact may be any data.
pub fn check(part: &Part, name: &str, path: &Path) -> Result<()> {
    let head = head(path).map_err(|error| Error::failed(format!("cannot read {name}: {error}")))?;
    let wanted = format!("linux/{}", part.key.arch);
    let (problem, seen, help) = match platform(&head) {
        Some(platform) if platform == wanted => return Ok(()),
        Some(platform) => (
            "is built for another platform",
            format!("a program for {platform}"),
            "give a source for this architecture; `{arch}` in a path, url or image is filled in",
        ),
        None if !part.is_built_in() || name.ends_with(".yaml") || head.starts_with(b"#!") => return Ok(()),
        None => (
            "is not a program",
            describe(&head).to_owned(),
            "the source must be the program, or a tar archive (plain, gzip or zstd) that holds it",
        ),
    };
    Err(Error::failed(format!("{name} from {} {problem}", part.shown))
        .evidence(format!("expected: a program for {wanted}\nseen:     {seen}"))
        .help(help))
}

fn platform(head: &[u8]) -> Option<String> {
    match head {
        [0x7f, b'E', b'L', b'F', _, order, ..] => {
            let bytes = [*head.get(18)?, *head.get(19)?];
            let machine = match order {
                2 => u16::from_be_bytes(bytes),
                _ => u16::from_le_bytes(bytes),
            };
            let name = match machine {
                3 => "386",
                21 => "ppc64",
                22 => "s390x",
                40 => "arm",
                62 => "amd64",
                183 => "arm64",
                243 => "riscv",
                other => return Some(format!("ELF machine {other}")),
            };
            Some(format!("linux/{name}"))
        }
        [0xce | 0xcf, 0xfa, 0xed, 0xfe, ..]
        | [0xfe, 0xed, 0xfa, 0xce | 0xcf, ..]
        | [0xca, 0xfe, 0xba, 0xbe | 0xbf, ..] => Some("macOS (Mach-O)".to_owned()),
        [b'M', b'Z', ..] => {
            let at = usize::from(u16::from_le_bytes([*head.get(60)?, *head.get(61)?]));
            let signed = head.get(at..)?.starts_with(b"PE\0\0");
            signed.then(|| "Windows (PE)".to_owned())
        }
        _ => None,
    }
}

/// Names the kind of a file that is not a program. It never quotes the content, because an error page may repeat a URL
/// with its secrets.
fn describe(head: &[u8]) -> &'static str {
    match head.trim_ascii_start() {
        [] => "an empty file",
        [b'<', ..] => "an HTML or XML page",
        [b'P', b'K', 3, 4, ..] => "a zip archive",
        [0xfd, b'7', b'z', b'X', b'Z', ..] => "xz data",
        [b'B', b'Z', b'h', ..] => "bzip2 data",
        [0x1f, 0x8b, ..] | [0x28, 0xb5, 0x2f, 0xfd, ..] => "compressed data that is no tar archive",
        text if text.starts_with(b"version https://git-lfs") => "a Git LFS pointer",
        _ => "neither an ELF file nor a `#!` script",
    }
}
