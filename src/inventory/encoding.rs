//! Converts between a file's bytes and its text. A file is UTF-8 unless its byte-order mark says UTF-16.

use encoding_rs::{DecoderResult, Encoding, UTF_8, UTF_16BE, UTF_16LE};

use crate::error::{Error, Result};

pub(super) const BOM: char = '\u{feff}';

/// The text of a file, with no byte-order mark and with `\n` at the end of each line.
pub fn decode(bytes: &[u8], file: &str) -> Result<String> {
    let text = decode_keeping_line_ends(bytes, file)?;
    Ok(text.trim_start_matches(BOM).replace("\r\n", "\n").replace('\r', "\n"))
}

pub(super) fn decode_keeping_line_ends(bytes: &[u8], file: &str) -> Result<String> {
    let mut decoder = UTF_8.new_decoder();
    let capacity = decoder.max_utf8_buffer_length_without_replacement(bytes.len());
    let mut text = String::with_capacity(capacity.unwrap_or_default());
    let (result, _) = decoder.decode_to_string_without_replacement(bytes, &mut text, true);
    // UTF-16 that lacks its mark passes for UTF-8 with a NUL beside each letter, which no later error would explain.
    if text.chars().take(2).any(|character| character == '\0') {
        let cause = format!("{file}:1: the file looks like UTF-16 without a byte-order mark");
        return Err(Error::input(cause).help("save the file as UTF-8"));
    }
    if result != DecoderResult::InputEmpty {
        let line = text.matches('\n').count() + 1;
        let name = if decoder.encoding() == UTF_8 { "UTF-8" } else { "UTF-16" };
        let cause = format!("{file}:{line}: this line is not valid {name}");
        return Err(Error::input(cause).help("save the file as UTF-8"));
    }
    Ok(text)
}

/// Encodes `text` with the encoding and the byte-order mark of `original`. `encoding_rs` cannot write UTF-16.
pub(super) fn encode_like(original: &[u8], text: &str) -> Vec<u8> {
    let (encoding, mark_length) = Encoding::for_bom(original).unwrap_or((UTF_8, 0));
    let mut bytes = original[..mark_length].to_vec();
    if encoding == UTF_16LE {
        bytes.extend(text.encode_utf16().flat_map(u16::to_le_bytes));
    } else if encoding == UTF_16BE {
        bytes.extend(text.encode_utf16().flat_map(u16::to_be_bytes));
    } else {
        bytes.extend(text.as_bytes());
    }
    bytes
}
