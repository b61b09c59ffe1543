//! Cases for the store, and for the programs that are installed from it.

use super::actions::*;
use crate::host::contract_tests::case::{Case, case};
use crate::host::contract_tests::stand_ins::daemon;
use crate::names::Digest;
use crate::plan::HostAction;

fn verify(program: &str, version: &str) -> HostAction {
    HostAction::Verify { name: "daemon".to_owned(), digest: Digest::of(program), version: version.parse().unwrap() }
}

fn discard(program: &str) -> HostAction {
    HostAction::Discard([Digest::of(program)].into())
}

pub fn all() -> Vec<Case> {
    let [old, new, silent, unversioned] = &["1.2.3", "1.3.0", "unknown", "0.0.0"].map(daemon);
    vec![
        case("a program is installed, upgraded and taken back")
            .stage(old)
            .stage(old)
            .stage(new)
            .twice([install(A, old), install(B, old)])
            .does([keep(&[A]), install(A, new)])
            .does([discard(old), restore(&[])])
            .does([remove(A)]),
        case("a discarded program stays installed, and cannot be installed again")
            .stage(old)
            .does([install(A, old)])
            .twice([discard(old), discard(new)])
            .fails(install(A, old))
            .fails(install(B, new))
            .fails(verify(old, "1.2.3")),
        case("a program is installed as root's with mode 0755, whatever was done to an earlier copy")
            .stage(old)
            .does([install(A, old), chmod(A, 0o600, "nobody:nogroup")])
            .does([install(A, old)])
            .does([chmod(A, 0o600, "nobody:nogroup"), remove(A), install(B, old)]),
        case("a file that replaces a program leaves the stored copy whole").stage(old).does([
            install(A, old),
            write(A, "text\n"),
            install(B, old),
        ]),
        case("a program cannot replace a folder")
            .stage(old)
            .does([write("/srv/contract/a/inner", "")])
            .fails(install(A, old)),
        case("a program must report its version, of which only the numbers count")
            .stage(old)
            .twice([verify(old, "1.2.3")])
            .fails(verify(old, "1.2.4"))
            .does([verify(old, "1.2.3-rc.1")]),
        case("a program that reports no version passes")
            .stage(silent)
            .stage(unversioned)
            .does([verify(silent, "1.2.3"), verify(unversioned, "1.2.3")]),
    ]
}
