use serde_json::{Value, json};

use super::Status::{Fail, Manual, Pass, Unknown};
use super::*;
use crate::probe::security::Program::{ApiServer, Etcd, Kubelet, Proxy, Scheduler};
use crate::probe::security::{Document, Permissions};

/// A host on which every program runs with no flag, but for one that has these.
fn running(program: Program, words: &str) -> Running {
    let process = |it| (it, Ok(Process::with_words(words.split(' ').filter(|_| it == program))));
    Running { processes: Program::ALL.map(process).into(), ..Running::default() }
}

fn with_file(program: Program, flag: &str, content: Value) -> Running {
    let documents = [("/file".to_owned(), Some(Document { content, modified: 0 }))].into();
    Running { documents, ..running(program, &format!("--{flag}=/file")) }
}

fn host(name: &str, running: Result<Running, String>) -> Host {
    Host { name: name.to_owned(), expected: Program::ALL.into(), running }
}

fn status(id: &str, running: Running, api: &Policies) -> Status {
    judge(&[host("m1", Ok(running))], api).into_iter().find(|it| it.id == id).unwrap().status
}

#[test]
fn every_section_has_all_of_its_numbers_in_order() {
    #[rustfmt::skip]
    let sections = [
        ("1.1", 21), ("1.2", 30), ("1.3", 7), ("1.4", 2), ("2", 7), ("3.1", 3), ("3.2", 2), ("4.1", 10), ("4.2", 15),
        ("4.3", 1), ("5.1", 13), ("5.2", 13), ("5.3", 2), ("5.4", 2), ("5.5", 1), ("5.6", 4),
    ];
    let ids = sections.iter().flat_map(|(section, count)| (1..=*count).map(move |it| format!("{section}.{it}")));
    assert_eq!(Vec::from_iter(CONTROLS.iter().map(|it| it.id)), Vec::from_iter(ids));
}

#[test]
fn flags_are_judged_as_their_programs_read_them() {
    for (id, program, words, expected) in [
        ("1.2.15", ApiServer, "--profiling=False", Pass),
        ("1.2.15", ApiServer, "", Fail),
        ("1.2.15", ApiServer, "--profiling=false --profiling", Fail),
        ("1.2.1", ApiServer, "", Manual),
        ("1.2.1", ApiServer, "--anonymous-auth=false", Pass),
        ("1.2.2", ApiServer, "--token-auth-file /x", Fail),
        ("1.2.4", ApiServer, "--kubelet-client-key=/x", Fail),
        ("1.2.5", ApiServer, "--kubelet-certificate-authority=", Fail),
        ("1.2.6", ApiServer, "", Fail),
        ("1.2.6", ApiServer, "--authorization-mode=AlwaysAllow --authorization-mode=RBAC", Fail),
        ("1.2.7", ApiServer, "--authorization-mode=Node,RBAC", Pass),
        ("1.2.7", ApiServer, "--authorization-config=/missing", Unknown),
        ("1.2.14", ApiServer, "--enable-admission-plugins=NodeRestrictionX", Fail),
        ("1.2.17", ApiServer, "--audit-log-maxage=29", Fail),
        ("1.2.17", ApiServer, "--audit-log-maxage=30", Pass),
        ("1.2.21", ApiServer, "", Pass),
        ("1.2.29", ApiServer, "", Fail),
        ("1.2.29", ApiServer, "--tls-cipher-suites=TLS_AES_128_GCM_SHA256", Pass),
        ("1.2.29", ApiServer, "--tls-cipher-suites=TLS_AES_128_GCM_SHA256,TLS_RSA_WITH_RC4_128_SHA", Fail),
        ("1.4.2", Scheduler, "", Fail),
        ("1.2.16", ApiServer, "--audit-log-path=/dev/null", Fail),
        ("2.2", Etcd, "--client-cert-auth --listen-client-urls=https://a", Pass),
        ("2.2", Etcd, "--client-cert-auth --listen-client-urls=https://a,http://b", Fail),
        ("2.2", Etcd, "--client-cert-auth --listen-client-urls=https://a --listen-client-http-urls=http://b", Fail),
        ("2.4", Etcd, "--peer-cert-file=/a --peer-key-file=/b", Fail),
        ("2.3", Etcd, "--auto-tls", Fail),
        ("4.2.1", Kubelet, "--anonymous-auth=false", Unknown),
        ("4.3.1", Proxy, "--metrics-bind-address=0.0.0.0", Fail),
    ] {
        assert_eq!(status(id, running(program, words), &Policies::default()), expected, "{id} {words}");
    }
}

#[test]
fn configurations_are_judged_only_as_they_were_when_their_process_started() {
    let secrets = |providers| json!({ "resources": [{ "resources": ["secrets"], "providers": providers }] });
    let rules = |first| json!({ "rules": [first, { "level": "Metadata" }] });
    let (encryption, authorizers) = ("encryption-provider-config", json!({ "authorizers": [{ "type": "RBAC" }] }));
    for (id, program, flag, content, expected) in [
        ("1.2.8", ApiServer, "authorization-config", authorizers.clone(), Pass),
        ("1.2.7", ApiServer, "authorization-config", authorizers, Fail),
        ("1.2.28", ApiServer, encryption, secrets(json!([{ "secretbox": {} }, { "identity": {} }])), Pass),
        ("1.2.28", ApiServer, encryption, secrets(json!([{ "identity": {} }, { "secretbox": {} }])), Fail),
        ("1.4.1", Scheduler, "config", json!({ "enableProfiling": false }), Pass),
        ("3.2.1", ApiServer, "audit-policy-file", rules(json!({ "level": "None", "verbs": ["get"] })), Pass),
        ("3.2.1", ApiServer, "audit-policy-file", rules(json!({ "level": "None" })), Fail),
        ("1.4.1", Scheduler, "config", json!({}), Fail),
        ("4.3.1", Proxy, "config", json!({}), Pass),
        ("4.3.1", Proxy, "config", json!({ "metricsBindAddress": "0.0.0.0:10249" }), Fail),
    ] {
        let mut running = with_file(program, flag, content);
        assert_eq!(status(id, running.clone(), &Policies::default()), expected, "{id}");
        running.documents.values_mut().flatten().for_each(|document| document.modified += 1);
        assert_eq!(status(id, running, &Policies::default()), Unknown, "{id}");
    }
}

#[test]
fn the_kubelet_is_judged_by_what_it_reports() {
    for (id, live, expected) in [
        ("4.2.1", json!({ "authentication": { "anonymous": { "enabled": true } } }), Fail),
        ("4.2.4", json!({}), Pass),
        ("4.2.4", json!({ "readOnlyPort": 10255 }), Fail),
        ("4.2.5", json!({ "streamingConnectionIdleTimeout": "4h0m0s" }), Pass),
        ("4.2.5", json!({ "streamingConnectionIdleTimeout": "0s" }), Fail),
        ("4.2.10", json!({}), Fail),
        (
            "4.2.12",
            json!({ "tlsCipherSuites": ["TLS_ECDHE_RSA_WITH_AES_128_CBC_SHA", "TLS_AES_128_GCM_SHA256"] }),
            Fail,
        ),
        ("4.2.13", json!({ "podPidsLimit": -1 }), Manual),
        ("4.2.14", json!({ "seccompDefault": true }), Pass),
    ] {
        let running = Running { kubelet: Some(live.clone()), ..running(Kubelet, "") };
        assert_eq!(status(id, running, &Policies::default()), expected, "{id} {live}");
    }
}

#[test]
fn files_are_judged_by_each_bit_and_by_their_owner() {
    for (id, path, mode, owner, expected) in [
        ("1.1.11", "/data", 0o700, "root:root", Pass),
        ("1.1.11", "/data", 0o505, "root:root", Fail),
        ("1.1.11", "/elsewhere", 0o700, "root:root", Unknown),
        ("1.1.12", "/data", 0o700, "root:root", Fail),
        ("1.1.19", "/etc/kubernetes/pki/etcd/peer.key", 0o600, "etcd:etcd", Pass),
        ("1.1.19", "/etc/kubernetes/pki/etcd/ca.key", 0o600, "etcd:etcd", Fail),
        ("1.1.19", "/etc/kubernetes/pki/sa.key", 0o600, "etcd:etcd", Fail),
        ("1.1.21", "/etc/kubernetes/pki/sa.key", 0o400, "root:root", Pass),
        ("1.1.21", "/var/lib/kubelet/pki/kubelet-client-current.pem", 0o644, "root:root", Fail),
        ("1.1.21", "/etc/kubernetes/encryption.yaml", 0o644, "root:root", Fail),
        ("1.1.21", "/etc/kubernetes/pki/sa.key", 0o640, "root:root", Fail),
    ] {
        let entry = |path: &str, mode, owner: &str| {
            (path.to_owned(), Permissions { mode, owner: owner.to_owned(), is_folder: false })
        };
        let permissions = [entry("/etc/kubernetes/pki", 0o755, "root:root"), entry(path, mode, owner)].into();
        let running = Running { permissions, ..running(Etcd, "--data-dir=/data") };
        assert_eq!(status(id, running, &Policies::default()), expected, "{id} {path} {mode:o}");
    }
}

#[test]
fn pod_security_passes_only_where_no_namespace_but_kube_system_escapes_it() {
    for (id, default, exempt, label, expected) in [
        ("5.2.7", "restricted", "kube-system", "restricted", Pass),
        ("5.2.7", "restricted", "kube-system", "baseline", Manual),
        ("5.2.2", "restricted", "kube-system", "baseline", Pass),
        ("5.2.2", "restricted", "apps", "restricted", Manual),
        ("5.2.2", "privileged", "kube-system", "restricted", Manual),
    ] {
        let configuration = json!({ "defaults": { "enforce": default }, "exemptions": { "namespaces": [exempt] } });
        let admission = json!({ "plugins": [{ "name": "PodSecurity", "configuration": configuration }] });
        let metadata = json!({ "name": "apps", "labels": { "pod-security.kubernetes.io/enforce": label } });
        let api = Policies([("namespaces", json!({ "items": [{ "metadata": metadata }] }))].into());
        let running = with_file(ApiServer, "admission-control-config-file", admission);
        assert_eq!(status(id, running.clone(), &api), expected, "{id} {default} {exempt} {label}");
        let pinned = json!({ "name": "apps", "labels": { "pod-security.kubernetes.io/enforce-version": "v1.21" } });
        let api = Policies([("namespaces", json!({ "items": [{ "metadata": pinned }] }))].into());
        assert_eq!(status(id, running, &api), Manual);
    }
}

#[test]
fn a_right_that_every_user_has_fails() {
    for (allowed, expected) in [(json!(true), Fail), (json!(false), Manual), (json!(null), Unknown)] {
        let api = Policies([("create pods", json!({ "status": { "allowed": allowed } }))].into());
        assert_eq!(status("5.1.4", running(ApiServer, ""), &api), expected);
    }
}

#[test]
fn nothing_passes_on_a_host_that_is_away_or_runs_nothing() {
    for running in [Err("away".to_owned()), Ok(Running::parse_processes(b""))] {
        let judged = judge(&[host("m1", running)], &Policies::default());
        assert_eq!(judged.len(), CONTROLS.len());
        assert!(judged.iter().all(|it| it.status == Unknown || (it.status == Manual && it.findings.is_empty())));
    }
}

#[test]
fn a_control_has_its_worst_hosts_status_and_names_every_host() {
    let with = |name, words| host(name, Ok(running(ApiServer, words)));
    let worker = Host { expected: [Kubelet].into(), ..host("w1", Err("away".to_owned())) };
    let hosts = [with("m1", "--audit-log-path=/a"), host("m2", Err("away".to_owned())), worker, with("m3", "")];
    let of = |hosts| judge(hosts, &Policies::default()).into_iter().find(|it| it.id == "1.2.16").unwrap();
    assert_eq!(of(&hosts[..3]).status, Unknown);
    let judged = of(&hosts);
    let findings = Vec::from_iter(judged.findings.iter().map(|it| (it.status, it.hosts.join(","))));
    assert_eq!(findings, [(Fail, "m3".to_owned()), (Unknown, "m2".to_owned()), (Pass, "m1".to_owned())]);
    assert!(judged.status == Fail && judged.mend.unwrap().contains("cluster.profile"));
}

#[test]
fn no_key_and_no_other_flag_is_quoted() {
    let providers = json!([{ "secretbox": { "keys": [{ "secret": "MARKER" }] } }]);
    let content = json!({ "resources": [{ "resources": ["secrets"], "providers": providers }] });
    let mut running = with_file(ApiServer, "encryption-provider-config", content);
    running.processes.insert(Etcd, Ok(Process::with_words(["--auth-token=MARKER", "--cert-file=/judged"])));
    running.processes.insert(Kubelet, Ok(Process::with_words(["--hostname-override=shown"])));
    running.kubelet = Some(json!({ "staticPodURLHeader": { "Authorization": ["MARKER"] } }));
    let report = json!(judge(&[host("m1", Ok(running))], &Policies::default())).to_string();
    assert!(report.contains("=shown") && report.contains("secretbox") && !report.contains("MARKER"));
}
