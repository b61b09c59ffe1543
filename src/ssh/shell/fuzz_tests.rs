//! Fuzzes the framing of a shell's replies against a plain search of the whole reply. How the bytes are split into
//! messages, and which pipe comes first, must change nothing.

use futures::executor::block_on;
use memchr::memmem;
use russh::ChannelMsg;

use super::{End, Login, Messages, ROOT, Reader, SUDO_PROMPT};
use crate::fuzz_tests::{Verdict, fuzz};

/// A limit that damaged samples often pass, in the place of 64 MB.
const LIMIT: usize = 600;
/// Separates the standard output from the standard error in an input.
const BETWEEN: &[u8] = b"\x1d";
const MARKER: &[u8] = b"\x1e5f0c1e7a9b3d4c2e8f6a1b0d7c9e3a5f ";

fn split<'a>(bytes: &'a [u8], marker: &[u8]) -> Option<(&'a [u8], &'a [u8])> {
    memmem::find(bytes, marker).map(|at| (&bytes[..at], &bytes[at + marker.len()..]))
}

fn pipes(input: &[u8]) -> (&[u8], &[u8]) {
    split(input, BETWEEN).unwrap_or((input, b""))
}

/// Readers of the same input, each with the size of its messages. The pipes come in both orders, and in turns.
fn readers(input: &[u8]) -> impl Iterator<Item = (usize, Reader<impl Messages>)> {
    let (stdout, stderr) = pipes(input);
    [1, 7, 100, 32 << 10].into_iter().enumerate().map(move |(number, size)| {
        let order = (number + input.len()) % 3;
        let place = |pipe: usize, index: usize| [(pipe, index), (1 - pipe, index), (index, pipe)][order];
        // The reader gives up on a pipe long before this, and small messages are slow to make.
        let chunks = |bytes: &[u8]| Vec::from_iter(bytes.chunks(size).take(4 * LIMIT).map(<[u8]>::to_vec).enumerate());
        let out = chunks(stdout).into_iter().map(|(at, data)| (place(0, at), ChannelMsg::Data { data: data.into() }));
        let errors = (chunks(stderr).into_iter())
            .map(|(at, data)| (place(1, at), ChannelMsg::ExtendedData { data: data.into(), ext: 1 }));
        let mut messages = Vec::from_iter(out.chain(errors));
        messages.sort_by_key(|(place, _)| *place);
        let messages = messages.into_iter().map(|(_, message)| message).chain([ChannelMsg::Eof, ChannelMsg::Close]);
        (size, Reader::new(messages.fuse(), LIMIT))
    })
}

fn assert_bounded(reader: &Reader<impl Messages>, message: usize) {
    assert!(reader.stdout.bytes.len() + reader.stderr.bytes.len() <= LIMIT + 256 + message);
}

/// The status, the output and the errors in a reply.
fn framed(input: &[u8]) -> Option<(i32, &[u8], &[u8])> {
    let (stdout, stderr) = pipes(input);
    let ((stdout, rest), (stderr, _)) = (split(stdout, MARKER)?, split(stderr, MARKER)?);
    Some((str::from_utf8(split(rest, b"\n")?.0).ok()?.parse().ok()?, stdout, stderr))
}

#[test]
fn fuzz_the_framing_of_replies() {
    let reply = |stdout: &[u8], status: &[u8], stderr: &[u8]| {
        [stdout, MARKER, status, b"\n", MARKER, b"idle\n", BETWEEN, stderr, MARKER, MARKER, b"idle\n"].concat()
    };
    let samples = [
        reply(b"", b"0", b""),
        reply(b"\n@@facts\nhostname m1\n\x1e\x1e5f0c 0\n\xff\0", b"0", b"a warning\n"),
        reply(b"no line break", b"127", b"\n@@step 3\nsh: 1: modprobe: not found\n"),
        reply(&[b'o'; LIMIT / 2], b"1", &[b'e'; LIMIT / 2]),
    ];
    fuzz(
        3000,
        move |damage| damage.one_of(&samples),
        |input| {
            let expected = framed(input).filter(|(_, stdout, stderr)| stdout.len() + stderr.len() <= LIMIT);
            let mut accepted = true;
            for (size, mut reader) in readers(input) {
                let answer = block_on(reader.answer(MARKER));
                assert_bounded(&reader, size);
                accepted &= answer.is_ok();
                match answer {
                    Ok(output) => {
                        let (status, stdout, stderr) = expected.expect("a reply was made up, or is over the limit");
                        assert_eq!((output.status, &*output.stdout), (status, stdout));
                        assert_eq!(output.stderr, String::from_utf8_lossy(stderr));
                    }
                    Err(End::Overflow) => assert!(input.len() > LIMIT, "a small reply overflowed"),
                    Err(End::Closed | End::Broken) => assert_eq!(expected, None),
                }
            }
            Verdict::accepted_if(accepted)
        },
    );
}

#[test]
fn fuzz_the_framing_of_logins() {
    let samples = [
        [ROOT, b"direct\n", BETWEEN, ROOT].concat(),
        [b"Welcome to Debian\r\n\x1b[0m\x1ekpush", ROOT, b"direct\n", BETWEEN, b"sudo: no such host\n", ROOT].concat(),
        [ROOT, b"direct\n", BETWEEN, b"We trust you\n", SUDO_PROMPT, ROOT].concat(),
    ];
    fuzz(
        4000,
        move |damage| damage.one_of(&samples),
        |input| {
            let (stdout, stderr) = pipes(input);
            let greeting = split(stdout, ROOT).and_then(|(_, rest)| split(rest, b"\n"));
            let is_direct = greeting.is_some_and(|(word, _)| word == b"direct");
            let is_ready = split(stderr, ROOT).is_some();
            // What came before a prompt may have been discarded with it.
            let after_prompts = &stderr[memmem::rfind(stderr, SUDO_PROMPT).unwrap_or_default()..];
            let must_pass = is_direct && split(after_prompts, ROOT).is_some();
            let mut accepted = true;
            for (size, mut reader) in readers(input) {
                let mut prompts = 0;
                let outcome = block_on(async {
                    loop {
                        match reader.root_or_prompt().await? {
                            Login::Prompt => prompts += 1,
                            Login::Logged => return Ok(false),
                            Login::Root => return Ok(true),
                        }
                    }
                });
                assert_bounded(&reader, size);
                assert!(prompts <= memmem::find_iter(stderr, SUDO_PROMPT).count());
                accepted &= matches!(outcome, Ok(true));
                match outcome {
                    // Secrets are sent only after a true here, so nothing but the exact word may give one.
                    Ok(trusted) => assert!(greeting.is_some() && trusted == is_direct && (is_ready || !trusted)),
                    Err(end) => {
                        assert!(!must_pass || input.len() > LIMIT);
                        let shown = reader.no_root(end, "ops").to_string();
                        assert!(shown.chars().count() < 4400 && !shown.contains(|c: char| c.is_control() && c != '\n'));
                    }
                }
            }
            Verdict::accepted_if(accepted)
        },
    );
}
