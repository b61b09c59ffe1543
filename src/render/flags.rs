//! A unit's command line: kpush's flags, then the user's, which replace any of the same name.

use std::collections::BTreeMap;

/// Flags and configuration keys that gates, certificates or membership rest on.
pub const PROTECTED: [(&str, &str); 26] = [
    ("etcd", "name"),
    ("etcd", "data-dir"),
    ("etcd", "config-file"),
    ("etcd", "force-new-cluster"),
    ("etcd", "initial-cluster"),
    ("etcd", "initial-cluster-state"),
    ("etcd", "initial-cluster-token"),
    ("etcd", "initial-advertise-peer-urls"),
    ("etcd", "listen-peer-urls"),
    ("kube-apiserver", "secure-port"),
    ("kube-apiserver", "etcd-servers"),
    ("kube-apiserver", "etcd-prefix"),
    ("kube-apiserver", "service-cluster-ip-range"),
    ("kube-controller-manager", "secure-port"),
    ("kube-scheduler", "secure-port"),
    ("kube-scheduler", "config"),
    ("kubelet", "cert-dir"),
    ("kubelet", "config"),
    ("kubelet", "hostname-override"),
    ("kubelet", "node-ip"),
    ("kubelet", "healthz-port"),
    ("kubelet", "healthzPort"),
    ("kube-proxy", "config"),
    ("kube-proxy", "hostname-override"),
    ("kube-proxy", "hostnameOverride"),
    ("criproxy", "listen"),
];

/// `defaults` has one `--name=value` a line. The result continues an `ExecStart=` line.
pub fn merge(defaults: &str, users: &BTreeMap<String, String>) -> String {
    let overridden =
        |flag: &str| users.contains_key(flag.trim_start_matches('-').split('=').next().unwrap_or_default());
    let kept = defaults.lines().map(str::trim).filter(|flag| !flag.is_empty() && !overridden(flag));
    let added = users.iter().map(|(name, value)| format!("--{name}={value}"));
    kept.map(str::to_owned).chain(added).map(|flag| format!(" \\\n  {}", unit_word(&flag))).collect()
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

/// The code points that Unicode keeps from ever being characters.
pub fn is_noncharacter(c: char) -> bool {
    matches!(c, '\u{fdd0}'..='\u{fdef}') || u32::from(c) & 0xfffe == 0xfffe
}

/// Those, controls, Unicode's own line breaks and the byte-order mark.
pub fn is_unprintable(c: char) -> bool {
    c.is_control() || is_noncharacter(c) || matches!(c, '\u{2028}' | '\u{2029}' | '\u{feff}')
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_users_flags_come_last_and_replace_by_whole_name() {
        let users = BTreeMap::from([("v".to_owned(), "4".to_owned())]);
        assert_eq!(merge("--v=2\n\n  --vmodule=x\n", &users), " \\\n  --vmodule=x \\\n  --v=4");
    }

    #[test]
    fn text_stays_text_in_a_unit() {
        assert_eq!(unit_word("--a=100%$HOME"), "--a=100%%$$HOME");
        assert_eq!(unit_word(r#"--a=b "c" \ ;"#), r#""--a=b \"c\" \\ ;""#);
        assert_eq!(unit_word("a\nb"), r#""a\nb""#);
    }
}
