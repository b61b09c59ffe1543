//! The ways in which a valid sample is damaged. A `Damage` holds all of a case's randomness, so proptest can shrink it.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};

use super::json;

/// Repeating stops at this size, so that every case stays quick.
const LARGEST: usize = 64 << 10;

/// Numbers at and beside the limits of kpush's types and sizes, and some that are not quite numbers.
const NUMBERS: &str = "0 1 -1 +1 00 007 255 256 4999 5000 5001 65535 65536 4194304 4194305 2147483648 4294967295 \
    4294967296 9223372036854775807 -9223372036854775808 18446744073709551615 18446744073709551616 \
    999999999999999999999999999999 1e999 0.5 ffffffff ٣";

/// Separators that the parsers split at, text whose case or width changes its length, and bytes that are not UTF-8.
const ODD_TEXT: &str = "\n¦\r\n¦\n\n¦ ¦\t¦\0¦\x1e¦\x1b[2J¦\n@@¦\n@@contents\n¦@¦:¦=¦,¦.¦/¦../¦-¦*¦?¦!¦|¦#¦[¦]¦{¦}¦\"¦'¦\\¦\\ud800¦\
    &a ¦*a¦é¦İ¦ß¦\u{a0}¦\u{85}¦\u{2028}¦\u{202e}¦\u{feff}¦\u{301}¦🦀";
const ODD_BYTES: [&[u8]; 5] = [b"\xff", b"\xc3", b"\xed\xa0\x80", b"\xf0\x9f", b"\xff\xff\xff\xff"];

#[derive(Clone, Copy, Debug)]
enum Kind {
    Cut,
    Remove,
    Splice,
    Repeat,
    Flip,
    Number,
    Odd,
    Noise,
    DropLine,
    CopyLine,
    Json,
}

/// Each kind, as often as it should be chosen.
const KINDS: &[Kind] = {
    use Kind::*;
    &[Cut, Remove, Splice, Repeat, Flip, Number, Number, Odd, Odd, Noise, DropLine, CopyLine, Json, Json, Json]
};

#[derive(Clone, Debug)]
struct Edit {
    kind: Kind,
    at: Index,
    /// A second place, or a choice from a list, as the kind needs.
    other: Index,
    length: usize,
}

#[derive(Clone, Debug)]
pub struct Damage {
    edits: Vec<Edit>,
    choices: [Index; 8],
}

impl Damage {
    /// Mostly one or two edits, since more seldom get past a parser's first check, and now and then none.
    pub(super) fn strategy() -> impl Strategy<Value = Self> {
        let edit = (select(KINDS), any::<Index>(), any::<Index>(), 1..40usize)
            .prop_map(|(kind, at, other, length)| Edit { kind, at, other, length });
        let edits = prop_oneof![1 => Just(Vec::new()), 14 => vec(edit.clone(), 1..3), 5 => vec(edit, 3..12)];
        (edits, any::<[Index; 8]>()).prop_map(|(edits, choices)| Self { edits, choices })
    }

    pub fn is_none(&self) -> bool {
        self.edits.is_empty()
    }

    /// The same choices without any edit, which gives the sample itself.
    pub fn undone(&self) -> Self {
        Self { edits: Vec::new(), choices: self.choices }
    }

    /// A number below `count`. Different `slot`s are independent. Fuzzers use 0 to 2, and `archive` uses the rest.
    pub fn choose(&self, slot: usize, count: usize) -> usize {
        self.choices[slot].index(count)
    }

    /// One of `samples`, damaged. It is chosen with slot 0.
    pub fn one_of(&self, samples: &[impl AsRef<[u8]>]) -> Vec<u8> {
        self.apply(&samples[self.choose(0, samples.len())])
    }

    pub fn apply(&self, sample: impl AsRef<[u8]>) -> Vec<u8> {
        let mut bytes = sample.as_ref().to_vec();
        self.edits.iter().for_each(|edit| edit.apply(&mut bytes));
        bytes
    }
}

impl Edit {
    fn apply(&self, bytes: &mut Vec<u8>) {
        let (at, to) = (self.at.index(bytes.len() + 1), self.other.index(bytes.len() + 1));
        let span = at..bytes.len().min(at + self.length);
        let line = line_around(bytes, at);
        let (range, new) = match self.kind {
            Kind::Cut => (at..bytes.len(), Vec::new()),
            Kind::Remove => (span, Vec::new()),
            Kind::Splice => (to..to, bytes[span].to_vec()),
            Kind::Repeat => {
                let times = *self.other.get(&[1, 2, 10, 200, 3000]);
                (at..at, bytes[span].repeat(times.min(LARGEST.saturating_sub(bytes.len()) / self.length)))
            }
            Kind::Flip => match bytes.get(at) {
                Some(byte) => (at..at + 1, vec![byte ^ (1 << self.other.index(8))]),
                None => return,
            },
            Kind::Number => (number_from(bytes, at), (*self.other.get(&Vec::from_iter(NUMBERS.split(' ')))).into()),
            Kind::Odd => {
                let odd = Vec::from_iter(ODD_TEXT.split('¦').map(str::as_bytes).chain(ODD_BYTES));
                (at..span.end.min(at + self.length % 2), self.other.get(&odd).to_vec())
            }
            Kind::Noise => {
                (at..span.end.min(at + 4), (self.other.index(u32::MAX as usize) as u32).to_be_bytes().into())
            }
            Kind::DropLine => (line, Vec::new()),
            Kind::CopyLine => {
                let start = line_around(bytes, to).start;
                (start..start, bytes[line].to_vec())
            }
            // The JSON is either the whole input, or one line of a script's output.
            Kind::Json => {
                let damaged = |range: std::ops::Range<usize>| {
                    Some((range.clone(), json::damaged(&bytes[range], self.other, self.length)?))
                };
                match damaged(0..bytes.len()).or_else(|| damaged(line)) {
                    Some(change) => change,
                    None => return Self { kind: Kind::Number, ..self.clone() }.apply(bytes),
                }
            }
        };
        bytes.splice(range, new);
    }
}

/// The line that has the byte at `at`, with its line break.
fn line_around(bytes: &[u8], at: usize) -> std::ops::Range<usize> {
    let start = memchr::memrchr(b'\n', &bytes[..at]).map_or(0, |found| found + 1);
    start..memchr::memchr(b'\n', &bytes[at..]).map_or(bytes.len(), |found| at + found + 1)
}

/// The first whole run of digits that ends after `at`, or the empty range at `at` if there is none.
fn number_from(bytes: &[u8], at: usize) -> std::ops::Range<usize> {
    let Some(digit) = (at..bytes.len()).find(|at| bytes[*at].is_ascii_digit()) else { return at..at };
    let before = bytes[..digit].iter().rev().take_while(|byte| byte.is_ascii_digit()).count();
    digit - before..digit + bytes[digit..].iter().take_while(|byte| byte.is_ascii_digit()).count()
}
