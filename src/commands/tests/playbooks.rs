//! Users' own playbooks, from their first run to their removal.

use insta::assert_snapshot;

use super::fixture::{Fixture, up, up_with, up_within};
use crate::host::simulated::CRASHES;
use crate::pipeline::Operation;

fn write_agent(fixture: &Fixture, setting: &str, change: &str) {
    let text = format!(
        r#"on = {{ role = "worker" }}
commands = [{{ check = "test -e /srv/ready", run = "touch /srv/ready" }}]
units = [{{ name = "agent.service" }}]
gate = {{ http = "http://127.0.0.1:9000/agent" }}
files = [
  {{ path = "/etc/agent.conf", content = "{setting}\n", change = "{change}" }},
  {{ path = "/etc/hosts", content = "198.51.100.99 collector", block = true, change = "none" }},
  {{ path = "/etc/systemd/system/agent.service", content = "ExecStart=/usr/bin/agent /etc/agent.conf\n" }},
]
"#
    );
    fixture.write("playbooks/agent.toml", text);
}

#[tokio::test(start_paused = true)]
async fn a_playbook_is_added_changed_and_dropped() {
    let mut fixture = Fixture::new(1, 2).installed().await;
    fixture.world.host("w1").write("/etc/agent.conf", "the distribution's\n");
    let before = fixture.world.host("w1").files.clone();
    write_agent(&fixture, "level=1", "restart");
    fixture.converge().await;
    write_agent(&fixture, "level=2", "restart");
    fixture.converge().await;
    assert_eq!(fixture.world.host("w2").process("agent.service").unwrap().inputs["/etc/agent.conf"], "level=2\n");
    assert_eq!(fixture.did("run restart").len(), 4);

    std::fs::remove_file(fixture.path("playbooks/agent.toml")).unwrap();
    assert_snapshot!(fixture.refusal(&up()).await);
    fixture.run(&up_with(|options| options.overrides.dropped_playbooks = ["agent".to_owned()].into())).await;
    fixture.assert_converged().await;
    let worker = fixture.world.host("w1");
    assert!(worker.files.remove("/srv/ready").is_some() && worker.process("agent.service").is_none());
    assert!(worker.files == before);
}

#[tokio::test(start_paused = true)]
async fn only_a_playbook_runs_on_hosts_with_no_cluster() {
    let mut fixture = Fixture::new(1, 1);
    std::fs::remove_dir_all(fixture.path("dist")).unwrap();
    write_agent(&fixture, "level=1", "restart");
    fixture.run(&up_within("", "agent")).await;
    assert!(fixture.world.log.iter().all(|line| line.starts_with("w1") && !line.contains("record")));
    assert!(fixture.world.host("w1").process("agent.service").is_some());
    assert!(fixture.plan(&up_within("", "agent")).await.is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_file_that_a_unit_cannot_use_is_taken_back() {
    for change in ["restart", "reload"] {
        let mut fixture = Fixture::new(1, 2);
        write_agent(&fixture, "level=1", change);
        fixture.run(&up_within("", "agent")).await;
        write_agent(&fixture, CRASHES, change);
        assert!(fixture.failure(&up_within("", "agent")).await.contains("w1 is back on what it had before"));
        write_agent(&fixture, "level=1", change);
        assert!(fixture.plan(&up_within("", "agent")).await.is_empty());
    }
}

#[tokio::test(start_paused = true)]
async fn a_unit_goes_back_to_the_state_that_it_had_before_kpush() {
    let ends = [
        up_within("", "own"),
        up_with(|options| options.overrides.dropped_playbooks = ["own".to_owned()].into()),
        up_with(|options| options.operation = Operation::Reset),
    ];
    let units = [("ssh", true, true), ("idle", true, false), ("by-hand", false, true), ("off", false, false)]
        .map(|(name, enabled, runs)| (format!("{name}.service"), enabled, runs));
    for (number, end) in ends.iter().enumerate() {
        let mut fixture = Fixture::new(1, 0).installed().await;
        let m1 = fixture.world.host("m1");
        for (unit, enabled, runs) in &units {
            m1.write(&format!("/lib/systemd/system/{unit}"), "ExecStart=/usr/bin/daemon\n");
            m1.load(unit).unwrap().enabled = *enabled;
            if *runs {
                m1.start(unit, tokio::time::Instant::now()).unwrap();
            }
        }
        let listed = units.iter().map(|(unit, ..)| format!("[[units]]\nname = '{unit}'\n"));
        fixture.write("playbooks/own.toml", String::from_iter(listed));
        fixture.converge().await;
        match number {
            0 => fixture.write("playbooks/own.toml", ""),
            _ => std::fs::remove_file(fixture.path("playbooks/own.toml")).unwrap(),
        }
        fixture.world.departing.insert("m1".to_owned());
        fixture.run(end).await;
        let m1 = fixture.world.host("m1");
        for (unit, enabled, runs) in &units {
            let state = (m1.units.get(unit).is_some_and(|unit| unit.enabled), m1.process(unit).is_some());
            assert_eq!(state, (*enabled, *runs), "{unit}, in case {number}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_file_that_was_right_already_outlasts_its_playbook() {
    let mut fixture = Fixture::new(1, 1);
    fixture.world.host("w1").write("/etc/agent.conf", "level=1\n");
    write_agent(&fixture, "level=1", "restart");
    fixture.run(&up_within("", "agent")).await;
    fixture.write("playbooks/agent.toml", "");
    fixture.run(&up_within("", "agent")).await;
    assert_eq!(fixture.world.host("w1").files["/etc/agent.conf"].text, "level=1\n");
}

#[tokio::test(start_paused = true)]
async fn a_file_can_be_an_input_of_another_playbooks_unit() {
    let fixture = Fixture::new(3, 0);
    let playbook = |text: &str| {
        format!("files = [{{ path = '/etc/audit.yaml', content = '{text}', units = ['kube-apiserver.service'] }}]")
    };
    fixture.write("playbooks/audit.toml", playbook("one"));
    let mut fixture = fixture.installed().await;
    fixture.write("playbooks/audit.toml", playbook("two"));
    let plan = fixture.plan(&up()).await;
    assert_eq!(plan.turns.iter().filter(|turn| turn.batch.is_some()).count(), 3);
    fixture.converge().await;
    let restarts = fixture.did("restart");
    assert!(
        restarts.len() == 3 && restarts.iter().all(|line| line.ends_with("kube-apiserver.service")),
        "{restarts:?}"
    );

    fixture.write("playbooks/audit.toml", playbook("two").replace("kube-apiserver", "kube-apisever"));
    assert!(fixture.refusal(&up()).await.contains("kube-apiserver.service"));
    fixture.write("playbooks/audit.toml", playbook("three"));
    assert!(fixture.refusal(&up_within("", "audit")).await.ends_with("add kube-apiserver to --only"));
    assert!(!fixture.plan(&up_within("", "audit,kube-apiserver")).await.is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_template_of_flags_takes_comments_and_keeps_what_kpush_depends_on() {
    let mut fixture = Fixture::new(1, 0).installed().await;
    let built_in = include_str!("../../../templates/etcd.flags.j2");
    fixture.write("templates/etcd.flags.j2", format!("# Our own.\n{built_in}"));
    fixture.assert_converged().await;
    for (text, said) in [
        (built_in.replace("/var/lib/etcd", "/srv/etcd"), "changes `data-dir`"),
        (format!("{built_in}--force-new-cluster\n"), "changes `force-new-cluster`"),
        (format!("{built_in}--log-level warn\n"), "--name=value"),
    ] {
        fixture.write("templates/etcd.flags.j2", text);
        let refusal = fixture.refusal(&up()).await;
        assert!(refusal.contains(said), "{refusal}");
    }
    fixture.write("templates/etcd.flags.j2", built_in);
    fixture.write("templates/apiserver.flags.j2", "--v=2");
    assert!(fixture.plan(&up()).await.notes.iter().any(|note| note.contains("apiserver.flags.j2 is not used")));
}

#[tokio::test(start_paused = true)]
async fn a_components_command_line_is_a_list_to_any_template() {
    let mut fixture = Fixture::new(1, 0);
    fixture.append("[components.kubelet.flags]\nv = '4'");
    let words = "{% set defaults %}{% include 'kubelet.flags.j2' %}{% endset %}{{ defaults | command_line(components.kubelet) | json }}";
    fixture.write("templates/words.j2", words);
    fixture.write("playbooks/words.toml", "files = [{ path = '/etc/words', template = 'words.j2' }]");
    fixture.converge().await;
    let words: Vec<String> = serde_json::from_str(&fixture.world.host("m1").files["/etc/words"].text).unwrap();
    assert_eq!([&words[0], &words[words.len() - 1]], ["--config=/etc/kubernetes/kubelet.yaml", "--v=4"]);
}

#[tokio::test(start_paused = true)]
async fn a_playbook_that_only_ever_ran_alone_is_in_the_record() {
    let mut fixture = Fixture::new(2, 1).installed().await;
    fixture.write("playbooks/agent.toml", "files = [{ path = '/etc/agent.conf', content = 'level=1' }]");
    fixture.write("playbooks/draft.toml", "files = [{ path = '/etc/draft', content = 'not yet' }]");
    fixture.world.host("m2").sshd_down = true;
    let notes = fixture.plan(&up_within("w1", "agent")).await.notes;
    assert!(notes.iter().any(|note| note.starts_with("too few masters answered to note agent")), "{notes:?}");

    fixture.world.host("m2").sshd_down = false;
    fixture.run(&up_within("w1", "agent")).await;
    assert_eq!(Vec::from_iter(fixture.record().playbooks), ["agent"]);
    assert!(fixture.plan(&up_within("w1", "agent")).await.is_empty());
    std::fs::remove_file(fixture.path("playbooks/agent.toml")).unwrap();
    assert!(fixture.refusal(&up()).await.contains("the cluster has the playbook agent"));
}
