//! Finds a download's published checksum.

use reqwest::Url;

pub use crate::components::downloads::Algorithm;
use crate::components::downloads::Sums;

/// A published checksum file.
#[derive(PartialEq)]
pub struct Checksum {
    pub url: Url,
    pub algorithm: Algorithm,
    /// The download's file name, by which its line is found in a list of checksums.
    name: String,
}

/// For the URL of containerd's static archive, returns that of its regular archive. An existing pin or `sha256` may be
/// the digest of that one.
pub fn sibling(download: &Url) -> Option<Url> {
    let name = download.path_segments()?.next_back()?.strip_prefix("containerd-static-")?;
    let mut url = download.clone();
    url.path_segments_mut().ok()?.pop().push(&format!("containerd-{name}"));
    Some(url)
}

impl Sums {
    pub fn of(self, download: &Url) -> Checksum {
        let (folder, name) = download.path().rsplit_once('/').unwrap_or_default();
        let (path, algorithm) = match self {
            Self::Suffix(suffix, algorithm) => (format!("{folder}/{name}{suffix}"), algorithm),
            Self::Beside(list) => (format!("{folder}/{list}"), Algorithm::Sha256),
        };
        let mut url = download.clone();
        url.set_path(&path);
        Checksum { url, algorithm, name: name.to_owned() }
    }
}

impl Checksum {
    /// The download's digest in `text`, which is a bare digest or `sha256sum`'s output. Other
    /// lines are passed over, since runc's list is wrapped in a PGP signature.
    pub fn find(&self, text: &str) -> Option<String> {
        let length = match self.algorithm {
            Algorithm::Sha256 => 64,
            Algorithm::Sha512 => 128,
        };
        text.lines().find_map(|line| {
            let mut words = line.split_whitespace();
            let digest = words.next()?;
            let ours = match words.next() {
                Some(path) => path.rsplit(['/', '*']).next() == Some(&self.name),
                None => text.trim() == digest,
            };
            (ours && digest.len() == length && digest.bytes().all(|b| b.is_ascii_hexdigit()))
                .then(|| digest.to_ascii_lowercase())
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_checksum_is_found_by_the_exact_name() {
        let download = Url::parse("https://mirror.example/v1/runc.arm64").unwrap();
        let checksum = Sums::Beside("SUMS").of(&download);
        let (ours, other) = ("a".repeat(64), "b".repeat(64));
        for text in [
            format!("{}\r\n", ours.to_uppercase()),
            format!("{other}  runc.arm64.asc\n{other}  old-runc.arm64\n{ours} *runc.arm64"),
            format!("{other}\n{ours}  ./release/runc.arm64\n"),
        ] {
            assert_eq!(checksum.find(&text).as_ref(), Some(&ours), "{text}");
        }
        for text in [format!("{other}  runc.arm"), "abc  runc.arm64".to_owned()] {
            assert_eq!(checksum.find(&text), None, "{text}");
        }
    }
}
