//! Cases for the lease. A fleet writes as the run that last tried to take it. Expiry and reboots are not covered.

use super::actions::*;
use crate::host::contract_tests::case::Step::{Break, Change, Release, Renew, Stage, Take};
use crate::host::contract_tests::case::{Case, case};

pub fn all() -> Vec<Case> {
    let writes = || Change(vec![write(A, "one\n"), write(B, "two\n")]);
    vec![
        case("a run takes, renews and releases its lease, each twice")
            .then(Take { run: "first", seen: None })
            .then(Renew("first"))
            .then(Renew("first"))
            .then(writes())
            .then(Release("first"))
            .then(Release("first")),
        case("a run that did not see the lease can do nothing")
            .locked(Take { run: "second", seen: None })
            .locked(Take { run: "second", seen: Some("earlier") })
            .locked(writes())
            .locked(Renew("second"))
            .locked(Release("second")),
        case("a released lease goes only to a run that saw it")
            .then(Release("first"))
            .locked(Take { run: "second", seen: None })
            .then(Take { run: "second", seen: Some("first") })
            .then(writes()),
        case("a run that was overtaken can do nothing")
            .then(Take { run: "second", seen: Some("first") })
            .locked(Renew("first"))
            .locked(Release("first"))
            .locked(Take { run: "first", seen: None })
            .locked(writes()),
        case("a broken lease stops its run, and goes to a run that saw it broken")
            .then(Break)
            .locked(writes())
            .locked(Renew("first"))
            .locked(Release("first"))
            .locked(Take { run: "second", seen: Some("first") })
            .then(Break)
            .then(Take { run: "second", seen: Some("broken-broken-first") })
            .then(writes()),
        case("a run that has lost its lease cannot upload").then(Break).locked(Stage("an artifact".to_owned())),
    ]
}
