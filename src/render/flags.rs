//! Builds a component's command line: kpush's flags, then the operator's, which replace any of the same name. It stays
//! a list of words until it is quoted for a systemd unit, so no value can become two words.

use std::collections::BTreeMap;

use crate::components::files;

/// Merges the operator's flags into `defaults`, which has one `--name=value` a line, as `NAME.flags.j2` gives them.
pub fn command_line(defaults: &str, users: &BTreeMap<String, String>) -> Vec<String> {
    let overridden = |flag: &str| {
        let name = flag.trim_start_matches('-').split('=').next().unwrap_or_default();
        users.contains_key(name) || files::displaces(users, name)
    };
    let kept =
        defaults.lines().map(str::trim).filter(|flag| !flag.is_empty() && !flag.starts_with('#') && !overridden(flag));
    kept.map(str::to_owned).chain(users.iter().map(|(name, value)| format!("--{name}={value}"))).collect()
}

/// The text that continues an `ExecStart=` line with these words.
pub fn in_unit(words: &[String]) -> String {
    words.iter().map(|word| format!(" \\\n  {}", unit_word(word))).collect()
}

/// Makes `text` one word of a unit's command line, safe from specifiers and variables.
pub fn unit_word(text: &str) -> String {
    let literal = text.replace('%', "%%").replace('$', "$$");
    let plain = |c: char| c.is_ascii_alphanumeric() || "-_=/.,:+@*%$".contains(c);
    if !text.is_empty() && text.chars().all(plain) {
        return literal;
    }
    let escape = |c: char| match c {
        '\\' | '"' => format!("\\{c}"),
        '\n' => "\\n".to_owned(),
        // systemd ends a line at some of these, and the rest would be invisible.
        c if is_unprintable(c) => c.to_string().bytes().map(|byte| format!("\\x{byte:02x}")).collect(),
        c => c.to_string(),
    };
    format!("\"{}\"", String::from_iter(literal.chars().map(escape)))
}

/// Whether `c` is one of the code points that Unicode reserves never to be characters.
pub fn is_noncharacter(c: char) -> bool {
    matches!(c, '\u{fdd0}'..='\u{fdef}') || u32::from(c) & 0xfffe == 0xfffe
}

/// Whether `c` is a control, a noncharacter, one of Unicode's own line breaks or the byte-order mark.
pub fn is_unprintable(c: char) -> bool {
    c.is_control() || is_noncharacter(c) || matches!(c, '\u{2028}' | '\u{2029}' | '\u{feff}')
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_users_flags_come_last_and_replace_by_whole_name() {
        let users = BTreeMap::from([("v".to_owned(), "4".to_owned())]);
        assert_eq!(in_unit(&command_line("--v=2\n\n  --vmodule=x\n", &users)), " \\\n  --vmodule=x \\\n  --v=4");
    }

    #[test]
    fn text_stays_text_in_a_unit() {
        assert_eq!(unit_word("--a=100%$HOME"), "--a=100%%$$HOME");
        assert_eq!(unit_word(r#"--a=b "c" \ ;"#), r#""--a=b \"c\" \\ ;""#);
        assert_eq!(unit_word("a\nb"), r#""a\nb""#);
    }
}
