//! Text as editors save it. What comes out has no byte-order mark and no carriage return.

use crate::error::{Error, Result};

pub(super) const BOM: char = '\u{feff}';

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Encoding {
    Utf8,
    Utf16Le,
    Utf16Be,
}

impl Encoding {
    /// Without a mark, UTF-16 shows in the zero half of a first character that is ASCII.
    pub fn of(bytes: &[u8]) -> Self {
        match bytes {
            [0xff, 0xfe, ..] | [1..=0x7f, 0, ..] => Self::Utf16Le,
            [0xfe, 0xff, ..] | [0, 1..=0x7f, ..] => Self::Utf16Be,
            _ => Self::Utf8,
        }
    }

    /// The text with its mark and line endings, so that [`Self::write`] gives the same bytes.
    pub fn read(self, bytes: &[u8], file: &str) -> Result<String> {
        let unit = match self {
            Self::Utf16Le => u16::from_le_bytes,
            Self::Utf16Be => u16::from_be_bytes,
            Self::Utf8 => {
                return str::from_utf8(bytes).map(str::to_owned).map_err(|error| {
                    let before = String::from_utf8_lossy(&bytes[..error.valid_up_to()]);
                    broken(file, &before, "UTF-8")
                });
            }
        };
        let (pairs, odd) = bytes.as_chunks::<2>();
        let mut text = String::with_capacity(pairs.len());
        for character in char::decode_utf16(pairs.iter().copied().map(unit)) {
            text.push(character.map_err(|_| broken(file, &text, "UTF-16"))?);
        }
        if odd.is_empty() { Ok(text) } else { Err(broken(file, &text, "UTF-16")) }
    }

    pub fn write(self, text: &str) -> Vec<u8> {
        match self {
            Self::Utf8 => text.into(),
            Self::Utf16Le => text.encode_utf16().flat_map(u16::to_le_bytes).collect(),
            Self::Utf16Be => text.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        }
    }
}

fn broken(file: &str, before: &str, encoding: &str) -> Error {
    let line = before.matches('\n').count() + 1;
    Error::input(format!("{file}:{line}: this line is not valid {encoding}")).help("save the file as UTF-8")
}

/// Turns UTF-8 or UTF-16, with or without a byte-order mark, into text whose lines end in `\n`.
pub fn decode(bytes: &[u8], file: &str) -> Result<String> {
    let text = Encoding::of(bytes).read(bytes, file)?;
    let text = text.trim_start_matches(BOM);
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}
