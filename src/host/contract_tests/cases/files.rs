//! Cases for whole files, their modes and owners, and blocks in shared files.

use super::actions::*;
use crate::host::contract_tests::case::{Case, case};
use crate::plan::HostAction;
use crate::probe::RECORD_PATH;

/// Writes a shared file in which `<` and `>` stand for the lines that open and close the block.
fn shared(path: &str, text: &str) -> HostAction {
    write(path, &text.replace('<', "# BEGIN kpush p").replace('>', "# END kpush p"))
}

pub fn all() -> Vec<Case> {
    const ODD: &str = "/srv/contract/new folder/it's $HOME *";
    vec![
        case("a file is written, replaced and removed")
            .twice([write(A, "one\n"), write(B, ""), write(ODD, "ünï\\n %s\r\n\nno newline")])
            .does([write_as(A, "two\n", 0o600, "nobody:nogroup"), write_as(B, "", 0o4750, "root:daemon")])
            .does([write(A, "three\n")])
            .twice([remove(A), remove(ODD)]),
        case("kpush's own files are private").twice([record(RECORD_PATH, "{}\n")]).does([remove(RECORD_PATH)]),
        case("an archive is made once, of what is there")
            .does([write(A, "one\n")])
            .twice([HostAction::Archive { to: "/var/lib/kpush/saved.tar", paths: [A, B].map(str::to_owned).into() }]),
        case("a batch stops at the action that fails")
            .fails_at(1, [write(A, "one\n"), run("false"), write(B, "never\n")])
            .fails_at(1, [keep_afresh(&[A]), run("exit 73")]),
        case("a mode and an owner change")
            .does([write(A, "one\n")])
            .twice([chmod(A, 0o2750, "daemon:daemon")])
            .does([chmod(A, 0o400, "root:root")]),
        case("a missing file has no mode to change").fails(chmod(A, 0o600, "root:root")),
        case("an owner must exist")
            .does([write(A, "one\n")])
            .fails(write_as(A, "two\n", 0o600, "stranger:root"))
            .fails(write_as(B, "two\n", 0o600, "root:strangers"))
            .fails(chmod(A, 0o600, "stranger:root")),
        case("a folder is no file")
            .does([write("/srv/contract/a/inner", "one\n")])
            .fails(write(A, "two\n"))
            .fails(remove(A))
            .fails(block(A, "p", Some("two\n")))
            .fails(preserve(A))
            .fails(keep(&[A])),
        case("a file is no folder")
            .does([write(A, "one\n")])
            .fails(write("/srv/contract/a/inner", "two\n"))
            .fails(block("/srv/contract/a/deep/inner", "p", Some("two\n")))
            .does([remove("/srv/contract/a/inner")]),
        case("a block is added, changed in place and removed")
            .does([write(A, "theirs\n")])
            .twice([block(A, "p", Some("one\n")), block(A, "p2", Some("ünï\n\n"))])
            .does([block(A, "p", Some(""))])
            .twice([block(A, "p", None)]),
        case("a block leaves its file's mode and owner")
            .does([write_as(A, "theirs\n", 0o640, "nobody:nogroup"), block(A, "p", Some("one\n"))]),
        case("a file is made only for a block that has content")
            .does([block(A, "p", None)])
            .does([block(A, "p", Some("one\n"))])
            .does([block(A, "p", None)]),
        case("a block starts on a line of its own")
            .does([write(A, "no newline"), block(A, "p", Some("one\n"))])
            .does([shared(B, "<\nold\n>"), block(B, "p", Some("one\n"))]),
        case("markers that someone has spoiled cost no line of theirs")
            .does([shared(A, "<\nnever closed\n"), block(A, "p", Some("one\n"))])
            .does([shared(A, "<\ntheirs\n<\nold\n>\n"), block(A, "p", Some("one\n"))])
            .does([shared(A, "<\nold\n>\ntheirs\n<\nolder\n>\n"), block(A, "p", Some("one\n"))])
            .does([shared(A, ">\nquoted <\ntheirs\n>\n"), block(A, "p", None)]),
    ]
}
