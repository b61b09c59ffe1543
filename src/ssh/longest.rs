//! What a host's shell remembers of earlier scripts, so that the functions with which most of them begin are sent once.

use crate::names::Digest;

/// Scripts are compared in blocks of this size. The size of a request therefore says nothing of a single secret in it.
const BLOCK: usize = 4 << 10;

/// The longest script that a shell has been sent. `serve.sh` keeps its text, and kpush only the digests of its blocks,
/// since there may be thousands of shells.
#[derive(Default)]
pub struct Longest {
    size: usize,
    blocks: Vec<Digest>,
}

impl Longest {
    /// Notes that `script` is the shell's next, and returns how many of its first bytes the shell has already.
    pub fn known_of(&mut self, script: &[u8]) -> usize {
        let blocks = Vec::from_iter(script.chunks_exact(BLOCK).map(Digest::of));
        let known = blocks.iter().zip(&self.blocks).take_while(|(new, old)| new == old).count() * BLOCK;
        if script.len() > self.size {
            *self = Self { size: script.len(), blocks };
        }
        known
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_whole_blocks_with_which_the_longest_script_began_are_known() {
        let mut longest = Longest::default();
        let mut known = |blocks: &str| {
            let script = String::from_iter(blocks.chars().map(|it| it.to_string().repeat(BLOCK))) + "end";
            longest.known_of(script.as_bytes()) / BLOCK
        };
        assert_eq!(["abc", "abc", "axc", "abc", "a", "axcd", "abc", "axcd"].map(&mut known), [0, 3, 1, 3, 1, 1, 1, 4]);
    }
}
