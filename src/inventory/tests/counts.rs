//! What a new count of machines does to the file.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;

use super::{utf16, with_counts};
use crate::artifact::Sourcing;
use crate::inventory::MASTERS;
use crate::plan::Edit;
use crate::project::Project;

const HEAD: &str = "cluster = { name = 'prod', id = 'abc123', kubernetes = '1.34.3' }\nnetwork.engine = 'routes'\n\
                    masters.machines = { provider = 'vsphere', image = 'a', count = 1 }\n";

fn counts(group: &str, count: usize) -> BTreeMap<String, usize> {
    [(group.to_owned(), count)].into()
}

#[test]
fn a_count_is_edited_in_the_form_it_has() {
    for form in [
        "[pools.web]\nmachines = { provider = 'vsphere',  count  = N, image = 'a' } # 3\n",
        "pools.Web.machines.count = N # 3\nvars.a = 3\npools.Web.machines.provider = 'vsphere'\npools.Web.machines.image = 'a'\n",
        "[pools.' WEB'.machines]\n# why\nprovider = 'vsphere'\nimage\u{a0}= 'a'\n'count' = N",
        "pools = { web = { machines = {\n  count = N, # why\n  provider = 'vsphere', image = 'a' } } }\n",
    ] {
        let text = |count| format!("\u{feff}{HEAD}{}", form.replace('N', count)).replace('\n', "\r\n");
        for old in ["3", "'3'", "0x3"] {
            let before = utf16(&text(old), u16::to_le_bytes);
            let edited = |count| with_counts(&before, "kpush.toml", &counts("web", count)).unwrap();
            assert_eq!(edited(12), utf16(&text("12"), u16::to_le_bytes), "{form}");
            assert_eq!(edited(3), before, "{form}");
        }
    }
}

#[test]
fn a_count_that_cannot_be_is_refused() {
    for (group, count, cause) in [
        ("web", 1, "there is no pools.web.machines"),
        (MASTERS, 0, "at least one master"),
        (MASTERS, 5001, "not a count"),
    ] {
        let error = with_counts(HEAD.as_bytes(), "kpush.toml", &counts(group, count)).unwrap_err();
        assert!(error.message.contains(cause), "{error}");
    }
}

#[test]
fn a_count_is_saved_with_the_edit_before_it() {
    let folder = tempfile::tempdir().unwrap();
    let (file, text) = (folder.path().join("kpush.toml"), format!("{HEAD}pools.web.hosts = ['198.51.100.21']\n"));
    fs::write(&file, &text).unwrap();
    let project = Project::load(&file, Sourcing::default()).unwrap();
    assert_eq!(project.with_counts(&counts(MASTERS, 1)).unwrap().edit(), None);
    assert_eq!(project.with_counts(&counts(MASTERS, 3)).unwrap().edit(), Some(&Edit::Count));

    let leaving = BTreeSet::from([project.inventory.hosts[0].id()]);
    let both = project.without_hosts(&leaving).unwrap().with_counts(&counts(MASTERS, 3)).unwrap();
    assert_eq!(both.edit(), Some(&Edit::HostsRemoved));
    assert_eq!((both.inventory.hosts.len(), both.inventory.machines[MASTERS].machines.count), (1, 3));
    assert_eq!(fs::read_to_string(&file).unwrap(), text);
    both.save().unwrap();
    let saved = text.replace("count = 1", "count = 3").replace("'198.51.100.21'", "");
    assert_eq!(fs::read_to_string(&file).unwrap(), saved);
}
