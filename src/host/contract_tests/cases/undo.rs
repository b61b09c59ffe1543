//! Cases for what a host keeps so that kpush can go back: originals, the files for an undo, and stamps.

use super::actions::*;
use crate::host::contract_tests::case::{Case, case};
use crate::probe::stamp::{Contents, Stamp};

pub fn all() -> Vec<Case> {
    let owns = || Contents { files: set(&[A]), ..Contents::default() };
    let (pending, proven) =
        (|| Some(Stamp::pending(owns(), Some(Contents::default()))), || Some(Stamp::proven(owns())));
    vec![
        case("an original comes back when kpush gives its path up")
            .does([write_as(A, "theirs\n", 0o640, "nobody:nogroup"), preserve(A), preserve(A), write(A, "ours\n")])
            .twice([remove(A)]),
        case("a missing file cannot be preserved").fails(preserve(A)).does([write(A, "ours\n"), remove(A)]),
        case("an undo puts back old files and removes new ones")
            .does([write_as(A, "old\n", 0o640, "nobody:nogroup"), keep(&[A, B]), write(A, "new\n"), write(B, "new\n")])
            .twice([restore(&[])])
            .does([write(A, "later\n"), restore(&[])]),
        case("the oldest copy is kept, unless a run starts afresh")
            .does([write(A, "1\n"), keep(&[A]), write(A, "2\n"), keep(&[A]), remove(A), restore(&[])])
            .does([keep(&[A, B]), write(A, "3\n"), write(B, "3\n"), keep_afresh(&[A]), write(A, "4\n"), restore(&[])]),
        case("a kept file does not change with the live one")
            .does([write(A, "old\n"), write_as(B, "old\n", 0o755, "root:root"), keep(&[A, B])])
            .does([chmod(A, 0o600, "nobody:nogroup"), chmod(B, 0o700, "root:root"), restore(&[])]),
        case("an undo puts back only its own block")
            .does([write(A, "theirs\n"), block(A, "p", Some("old\n")), keep(&[A]), block(A, "p", Some("new\n"))])
            .does([block(A, "other", Some("since\n")), restore(&[A])])
            .does([keep(&[A]), remove(A), restore(&[A])]),
        case("an undo removes a file that was made for its block, unless others use it")
            .does([keep(&[A, B]), block(A, "p", Some("new\n")), block(B, "p", Some("new\n"))])
            .does([block(B, "other", Some("since\n")), restore(&[A, B])])
            .does([keep(&[A]), restore(&[A])]),
        case("stamps are written and removed")
            .twice([stamp("p", pending()), stamp("other", proven())])
            .does([stamp("p", proven())])
            .twice([stamp("p", None)]),
        case("the files for an undo last only while their stamp is pending")
            .does([write(A, "1\n"), keep(&[A]), write(A, "2\n")])
            .does([stamp("p", pending()), stamp("other", proven()), restore(&[])])
            .does([keep(&[A]), write(A, "3\n"), stamp("p", proven()), restore(&[])])
            .does([keep(&[A]), write(A, "4\n"), stamp("p", None), restore(&[])]),
    ]
}
