//! Input that is too deep or too large ends with status 2 and names its limit.

use crate::folder::{Folder, INVENTORY};

fn with_template(text: &str) -> Folder {
    let playbook = "on.host = 'm1'\nfiles = [{ path = '/etc/motd', template = 'motd.j2' }]";
    Folder::with(&[("kpush.toml", INVENTORY), ("playbooks/motd.toml", playbook), ("templates/motd.j2", text)])
}

fn in_a_loop(assignment: &str, end: &str) -> String {
    format!("{{% set ns = namespace(a=[1]) %}}{{% for i in range(99999) %}}{assignment}{{% endfor %}}{end}")
}

#[test]
fn templates_that_would_overflow_the_stack_are_refused() {
    let (tokens, levels, nested) = ("limit of 10000 tokens", "limit of 64 levels", "cannot be put into a namespace");
    for (template, limit) in [
        ("{% set ns = namespace() %}{% set ns.me = ns %}{{ ns }}".to_owned(), nested),
        ("{% set ns = namespace() %}{% set ns.a, b = {'me': [ns]}, 1 %}{{ ns }}".to_owned(), nested),
        ("{% set ns = namespace() %}{% set ns.me | default(ns, true) %}{% endset %}{{ ns }}".to_owned(), nested),
        (format!("{{{{ 1{} }}}}", " + 1".repeat(200_000)), tokens),
        (format!("{{{{ {}1 }}}}", "not ".repeat(200_000)), tokens),
        (format!("{{% if 0 %}}{}{{% endif %}}", "{% elif 0 %}".repeat(200_000)), tokens),
        (format!("{{% set a = 1 %}}{}{{{{ a }}}}", "{% set a = [a] %}".repeat(99_999)), tokens),
        (in_a_loop("{% set ns.a = [ns.a] %}", "{{ ns.a | json }}"), levels),
        (in_a_loop("{% set ns.a = {'a': ns.a} %}", ""), levels),
        (in_a_loop("{% set ns.a = ns.a, %}", ""), levels),
        (format!("{{% set a = 'x' * 99 %}}{}{{{{ a | json }}}}", "{% set a = [a, a] %}".repeat(60)), "limit of 4 MB"),
    ] {
        let said = with_template(&template).kpush("validate", 2);
        assert!(said.contains("templates/motd.j2:1: ") && said.contains(limit), "{template:.100}: {said:.300}");
    }
    let folder = with_template("{% include 'sum.j2' %}");
    folder.write("templates/sum.j2", &format!("\n{{{{ 1{} }}}}", " + 1".repeat(200_000)));
    assert!(folder.kpush("validate", 2).contains("templates/sum.j2:2: this expression is over the limit"));
}

#[test]
fn templates_within_the_limits_render() {
    let gathering = "{% set ns = namespace(all=[]) %}\n{% for i in range(3) %}\n  {% set ns.all = ns.all + [{'n': i}] -%}\n\
                     {% endfor %}\n{% set ns.text | upper %}a{% endset %}{% set ns.pair = 1, 2 %}\n\
                     {{ ns.all | json }} {{ ns.all[-1].n }} {{ ns.all == [{'n': 0}, {'n': 1}, {'n': 2}] }} {{ ns.text }} {{ ns.pair }}";
    let recursion = format!(
        "{{% for a in [[0, 0]] recursive %}}{{% if a[0] < 400 %}}{{{{ loop([[a[0] + 1, {}a{}]]) }}}}\
         {{% else %}}{{{{ a | json | length > 48000 }}}}{{% endif %}}{{% endfor %}}",
        "[".repeat(60),
        "]".repeat(60)
    );
    for (template, expected) in [
        (gathering.to_owned(), r#"[{"n":0},{"n":1},{"n":2}] 2 true a (1, 2)"#),
        (format!("{{{{ 1{} }}}}", " + 1".repeat(4999)), "5000"),
        (format!("{{% if 0 %}}{}{{% else %}}last{{% endif %}}", "{% elif 0 %}".repeat(4990)), "last"),
        (in_a_loop("{% set ns.a = ns.a[:] %}", "{{ ns.a }}"), "[1]"),
        (recursion, "true"),
    ] {
        let folder = with_template(&template);
        folder.kpush("render --out out --only motd", 0);
        assert_eq!(folder.read("out/m1/etc/motd").to_lowercase(), expected, "{template:.100}");
    }
}

#[test]
fn huge_lists_are_refused_before_they_are_parsed_or_copied() {
    let list = |items: usize| format!("[{}]", "1,".repeat(items));
    let many_hosts = format!("{INVENTORY}[pools.many]\nhosts = 'h[1:200].example'\nvars.a = {}", list(100_000));
    for (name, text, limit) in [
        ("kpush.toml", format!("{INVENTORY}vars.a = {}", list(7_500_000)), "kpush.toml:13: the file is over the limit"),
        ("playbooks/own.toml", format!("modules = {}", list(7_500_000)), "limit of 1000000 TOML tokens"),
        ("kpush.toml", many_hosts, "limit of 2000000 values"),
    ] {
        let said = Folder::with(&[("kpush.toml", INVENTORY), (name, &text)]).kpush("validate", 2);
        assert!(said.contains(limit), "{said}");
    }
}
