//! What an upgrade does to the file.

use semver::Version;

use super::{MINIMAL, examples, load, utf16, with_version};
use crate::inventory::Source;

const NEW: Version = Version::new(2, 0, 1);

fn edit(text: &str, component: &str, source: Option<&Source>) -> String {
    String::from_utf8(
        with_version(text.as_bytes(), "kpush.toml", component, &NEW, source, &Default::default()).unwrap(),
    )
    .unwrap()
}

#[test]
fn an_artifact_is_edited_in_the_form_it_has() {
    let path = Source::Path("new".into());
    for (before, source, after) in [
        ("", None, "\n[artifacts]\netcd = { version = \"2.0.1\" }\n"),
        ("# end\n", None, "# end\n\n[artifacts]\netcd = { version = \"2.0.1\" }\n"),
        (
            "[artifacts]\nrunc = 'host' # ours\n\n[ssh]\n",
            None,
            "[artifacts]\nrunc = 'host' # ours\netcd = { version = \"2.0.1\" }\n\n[ssh]\n",
        ),
        (
            "[artifacts]\n# why\nEtcd  = { version = '1.0.0', path = 'a', sha256 = 'SUM' } # ours\n",
            None,
            "[artifacts]\n# why\nEtcd  = { version = \"2.0.1\", path = 'a' } # ours\n",
        ),
        (
            "[artifacts]\netcd = 'host' # ours\n",
            Some(&path),
            "[artifacts]\netcd = { version = \"2.0.1\", path = \"new\" } # ours\n",
        ),
        (
            "[artifacts.etcd]\nversion = '1.0.0' # ours\nurl = 'http://a.example'\nsha256.amd64 = 'SUM'\n",
            Some(&path),
            "[artifacts.etcd]\nversion = \"2.0.1\" # ours\npath = \"new\"\n",
        ),
        (
            "[artifacts.etcd]\nversion = '1.0.0'\n# why\nsha256 = 'SUM'\n# where\npath = 'a'\n",
            Some(&Source::Upstream),
            "[artifacts.etcd]\nversion = \"2.0.1\"\n",
        ),
        (
            "[artifacts.runc]\npath = 'a'\n",
            None,
            "\n[artifacts]\netcd = { version = \"2.0.1\" }\n[artifacts.runc]\npath = 'a'\n",
        ),
        (
            "artifacts.etcd.path = 'a'\n",
            Some(&path),
            "artifacts.etcd.path = \"new\"\nartifacts.etcd.version = \"2.0.1\"\n",
        ),
        (
            "[artifacts]\netcd = {\n  version = '1.0.0', # ours\n  path = 'a', # there\n}\n",
            Some(&path),
            "[artifacts]\netcd = {\n  version = \"2.0.1\", # ours\n  path = \"new\", # there\n}\n",
        ),
    ] {
        let text = format!("{MINIMAL}{}", before.replace("SUM", &"a".repeat(64)));
        assert_eq!(edit(&text, "etcd", source), format!("{MINIMAL}{after}"));
    }
}

#[test]
fn kubernetes_is_versioned_by_the_cluster() {
    let url = Source::Url("https://a.example".into());
    for (before, source, after) in [
        ("", None, ""),
        ("artifacts.kubernetes = 'host'\n", None, "artifacts.kubernetes = 'host'\n"),
        ("", Some(&url), "\n[artifacts]\nkubernetes = { url = \"https://a.example\" }\n"),
        (
            "artifacts.kubernetes = { version = '1.34.3', sha256 = 'SUM' }\n",
            None,
            "artifacts.kubernetes = { version = \"2.0.1\" }\n",
        ),
    ] {
        let text = format!("{MINIMAL}{}", before.replace("SUM", &"a".repeat(64)));
        let expected = format!("{}{after}", MINIMAL.replace("1.34.3", "2.0.1"));
        assert_eq!(edit(&text, "kubernetes", source), expected);
    }
}

#[test]
fn only_the_version_changes_however_the_file_is_saved() {
    let savers: [fn(&str) -> Vec<u8>; 6] = [
        |text| text.into(),
        |text| text.trim_end().into(),
        |text| text.replacen('\n', "\r\n", 2).into(),
        |text| text.replace("name = ", "name\u{a0}= ").into(),
        |text| format!("\u{feff}{}", text.replace('\n', "\r\n")).into(),
        |text| utf16(&format!("\u{feff}{}", text.replace('\n', "\r\n")), u16::to_be_bytes),
    ];
    for example in examples() {
        let old = format!("kubernetes = \"{}\"", load(&example).cluster.kubernetes);
        let expected = example.replace(&old, "kubernetes = \"2.0.1\"");
        for (index, save) in savers.iter().enumerate() {
            let edited = with_version(&save(&example), "kpush.toml", "kubernetes", &NEW, None, &Default::default());
            assert!(edited.unwrap() == save(&expected), "saver {index} of {example}");
        }
    }
}

#[test]
fn an_edit_that_would_not_hold_is_refused() {
    let text = format!("{MINIMAL}artifacts.runc = 'host'\n");
    let message = |source| {
        with_version(text.as_bytes(), "kpush.toml", "runc", &NEW, source, &Default::default()).unwrap_err().message
    };
    assert_eq!(message(None), "kpush.toml: runc is \"host\", so kpush does not choose its version");
    assert!(message(Some(&Source::Url("a b".into()))).ends_with("not a valid URL"));
}

#[test]
fn a_login_stays_only_with_its_server() {
    let text =
        format!("{MINIMAL}artifacts.etcd = {{ url = 'https://a.example/1', user = 'me', password.env = 'PW' }}\n");
    let url = |text: &str| Some(Source::Url(text.into()));
    for (source, stays) in [
        (None, true),
        (url("https://A.example/2"), true),
        (url("http://a.example/2"), false),
        (url("https://b.example/1"), false),
        (Some(Source::Upstream), false),
    ] {
        assert_eq!(load(edit(&text, "etcd", source.as_ref())).artifacts["etcd"].login.is_some(), stays, "{source:?}");
    }
}

#[test]
fn a_digest_that_was_written_for_the_new_version_stays() {
    let sum = "a".repeat(64);
    let text =
        format!("{MINIMAL}artifacts.etcd = {{ version = '2.0.1', url = 'http://a.example', sha256 = '{sum}' }}\n");
    assert!(edit(&text, "etcd", None).contains(&sum));
    assert!(!edit(&text, "etcd", Some(&Source::Upstream)).contains(&sum));
}
