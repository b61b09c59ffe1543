//! Finds a playbook's marked block in a file that kpush shares with others, by the same rule as host/write.sh.

use memchr::memmem;

use crate::names::Digest;
use crate::text::Text;

pub const BLOCKS_SH: &str = include_str!("blocks.sh");

/// The lines that open and close a playbook's block.
pub fn markers(playbook: &str) -> [String; 2] {
    ["BEGIN", "END"].map(|edge| format!("# {edge} kpush {playbook}"))
}

/// What `show_block_digest` gives for a file whose one block of the playbook has this text.
pub fn block_digest(text: &str, playbook: &str) -> Digest {
    let [begin, end] = markers(playbook);
    Digest::of(format!("{begin}\n{text}{end}\n"))
}

/// The text of the playbook's block in `file`, or None if it has none. The block starts at the last opening line before
/// the first closing one, as it does for `put_block` in host/write.sh.
pub fn block_in(file: &[u8], playbook: &str) -> Option<Text> {
    let [begin, end] = markers(playbook);
    let starts = |line: &str| {
        let is_whole = |at: &usize| {
            file[..*at].last().is_none_or(|byte| *byte == b'\n')
                && file.get(at + line.len()).is_none_or(|byte| *byte == b'\n')
        };
        Vec::from_iter(memmem::find_iter(file, line).filter(is_whole))
    };
    let openings = starts(&begin);
    let closing = starts(&end).into_iter().find(|at| openings.first().is_some_and(|first| first < at))?;
    let inside = &file[openings.iter().rfind(|at| **at < closing)? + begin.len() + 1..closing];
    // Try strict UTF-8 first, since that check is many times faster than the lossy conversion.
    Some(str::from_utf8(inside).map_or_else(|_| String::from_utf8_lossy(inside).into_owned().into(), Text::from))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_whole_lines_are_markers() {
        let cases = [
            ("<\n1\n>", Some("1\n")),
            ("a\n<\n>\nb\n", Some("")),
            (">\n<\na\n<\n1\n>\n<\n2\n>\n", Some("1\n")),
            ("<\n >\n>x\n>\n", Some(" # END kpush p\n# END kpush px\n")),
            ("<x\n1\n>\n", None),
            ("<\n1\n", None),
        ];
        for (file, block) in cases {
            let file = file.replace('<', "# BEGIN kpush p").replace('>', "# END kpush p");
            assert_eq!(block_in(file.as_bytes(), "p").as_deref(), block, "in {file:?}");
        }
    }
}
