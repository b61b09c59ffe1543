//! Tests, with a real shell and real parsers, that any text comes through each quoting filter unchanged. systemd and
//! Kubernetes' own YAML parser are tested in the lab.

use std::io::Write as _;
use std::process::{Command, Stdio};

use minijinja::Value;
use proptest::collection::vec;
use proptest::prelude::*;

use super::Templates;
use super::flags::is_noncharacter;
use crate::error::Result;
use crate::names::{quote, seeded};
use crate::playbook::Library;

/// A pattern for texts of any characters but NUL, rich in special ones. No piece of it spells a command.
const TEXT: &str = "([ \t\r\n'\"\\\\$%`;&#*?!~=:,(){}\\[\\]-]|[\u{1}-\u{1f}\u{7f}-\u{a0}\u{2028}\u{feff}\u{fffe}]|[^\0-~]|[0-9]|\\$HOME|%n){0,12}";

fn render(template: &str, texts: &[String]) -> Result<String> {
    let templates = [("t".to_owned(), template.to_owned())].into();
    let library = Library { add_ensured: |_, _, _| (), playbooks: Vec::new(), templates, replacements: Vec::new() };
    Templates::new(&library)?
        .render_values("t", minijinja::context! { texts => Value::from_iter(texts.iter().cloned()) })
}

fn through(shell: &str, script: &str) -> Vec<String> {
    let folder = tempfile::tempdir().unwrap();
    let mut command = Command::new(shell);
    let mut child = command.current_dir(&folder).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    child.stdin.take().unwrap().write_all(script.as_bytes()).unwrap();
    let output = String::from_utf8(child.wait_with_output().unwrap().stdout).unwrap();
    output.split_terminator('\0').map(str::to_owned).collect()
}

proptest! {
    #![proptest_config(seeded(30))]

    #[test]
    fn in_a_shell_and_in_a_shell_within_it(texts in vec(TEXT, 40)) {
        let texts = Vec::from_iter(texts.iter().map(|text| text.replace(is_noncharacter, "")));
        let script = render(r"printf '%s\0'{% for text in texts %} {{ text | shell }}{% endfor %}", &texts).unwrap();
        for shell in ["sh", "bash"] {
            prop_assert_eq!(&through(shell, &script), &texts);
            prop_assert_eq!(&through(shell, &format!("eval {}", quote(&script))), &texts);
        }
    }

    #[test]
    fn in_json_yaml_and_toml(texts in vec(TEXT, 40)) {
        let json = render("{{ texts | json }}", &texts).unwrap();
        prop_assert_eq!(&serde_json::from_str::<Vec<String>>(&json).unwrap(), &texts);
        prop_assert_eq!(&format!("a = {json}").parse::<toml::Table>().unwrap()["a"], &toml::Value::from(texts.clone()));
        let yaml = render("{% for text in texts %}- {{ text | json }}\n{% endfor %}", &texts).unwrap();
        prop_assert_eq!(&serde_saphyr::from_str::<Vec<String>>(&yaml).unwrap(), &texts);
    }
}

#[test]
fn what_cannot_arrive_is_refused() {
    for expression in ["texts[0] | shell", "texts[0] | unit", "'' | flags({'a': texts[0]})"] {
        for (text, code) in [("a\0b", "U+0000"), ("\u{fffe}", "U+FFFE")] {
            let error = render(&format!("{{{{ {expression} }}}}"), &[text.to_owned()]).unwrap_err();
            assert_eq!(
                error.message,
                format!("templates/t:1: invalid operation: a command's argument cannot hold {code}")
            );
        }
    }
}
