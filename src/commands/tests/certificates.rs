//! Certificates: their list, the warnings, and renewal. The simulated services do not check dates; the lab's do.

use insta::assert_snapshot;
use rcgen::{CertificateParams, DistinguishedName, DnType, Issuer, KeyPair};
use time::Duration;

use super::fixture::{Command, Fixture, up, up_with};
use crate::commands::certs::{self, Listing};
use crate::commands::status::{self, Status};
use crate::event::Events;
use crate::host::simulated::Simulated;
use crate::pipeline::membership::IfUnreachable;
use crate::pki::expiry::ROTATED_PATH;
use crate::plan::Scope;
use crate::ui;

const PKI: &str = "/etc/kubernetes/pki";
const ISSUED: &str = "/etc/kubernetes/pki/kubelet-client.crt";

async fn look(fixture: &mut Fixture) -> (Listing, Status) {
    let (project, events) = (fixture.project(), Events::discard());
    let fleet = Simulated::connect(&mut fixture.world, &project.inventory);
    let listing = certs::list(&project, &fleet, fixture.today, &events).await.unwrap();
    let mut status = status::status(&project, &fleet, &Scope::default(), fixture.today, &events).await.unwrap();
    let unsupported = status.warnings.extract_if(.., |warning| warning.contains("1.34 is out of support")).count();
    assert_eq!(unsupported, 1);
    (listing, status)
}

pub fn renew(fixture: &Fixture) -> Command {
    Command::Up(Box::new(certs::renewal(&fixture.project().library)))
}

/// Asserts that each certificate is either good for a year from today, or ends with the authority.
async fn assert_renewed(fixture: &mut Fixture) {
    let (listing, _) = look(fixture).await;
    for listed in &listing.certificates {
        let short = listed.path == ISSUED || listed.path.ends_with("/admin.crt");
        assert_eq!(
            listed.days_left,
            if short { Some(365) } else { listing.certificates[0].days_left },
            "{}",
            listed.path
        );
    }
}

/// A client's certificate from one of the cluster's authorities, which began and ends this many days from today.
fn sign(fixture: &mut Fixture, authority: &str, user: &str, key: &KeyPair, (begins, ends): (i64, i64)) -> String {
    let mut parameters = CertificateParams::default();
    parameters.distinguished_name = DistinguishedName::new();
    parameters.distinguished_name.push(DnType::CommonName, user);
    (parameters.not_before, parameters.not_after) =
        (fixture.today + Duration::days(begins), fixture.today + Duration::days(ends));
    let [authority, its_key] =
        ["crt", "key"].map(|end| fixture.world.host("m1").files[&format!("{PKI}/{authority}.{end}")].text.clone());
    let issuer = Issuer::from_ca_cert_pem(&authority, KeyPair::from_pem(&its_key).unwrap()).unwrap();
    parameters.signed_by(key, &issuer).unwrap().pem()
}

/// Gives a service another certificate for the key that it has.
fn shorten(fixture: &mut Fixture, host: &str, stem: &str, life: (i64, i64)) {
    let key = KeyPair::from_pem(&fixture.world.host(host).files[&format!("{PKI}/{stem}.key")].text).unwrap();
    let authority = if stem.starts_with("etcd/") { "etcd/ca" } else { "ca" };
    let certificate = sign(fixture, authority, &format!("system:{stem}"), &key, life);
    fixture.world.host(host).write(&format!("{PKI}/{stem}.crt"), certificate);
}

/// Stands in for a kubelet's own renewal, which only the lab's kubelets do.
fn rotate(fixture: &mut Fixture, host: &str, user: &str, life: (i64, i64)) {
    let key = KeyPair::generate().unwrap();
    let pair = sign(fixture, "ca", &format!("system:node:{user}"), &key, life) + &key.serialize_pem();
    fixture.world.host(host).write(ROTATED_PATH, pair);
}

#[tokio::test(start_paused = true)]
async fn after_years_of_rotation_only_admin_conf_is_due() {
    let mut fixture = Fixture::new(1, 1).installed().await;
    fixture.today += Duration::days(2000);
    // m1's is as old as a kubelet lets one get before renewing, and w1's has a short signing duration.
    rotate(&mut fixture, "m1", "m1", (-328, 37));
    rotate(&mut fixture, "w1", "w1", (-6, 1));
    let (listing, _) = look(&mut fixture).await;
    let ending = listing.certificates.iter().filter(|listed| listed.needs_attention);
    assert_eq!(Vec::from_iter(ending.map(|listed| &listed.path)), [&format!("{PKI}/admin.crt")]);
    let kubelets = listing.certificates.iter().filter(|listed| listed.path.contains("/kubelet-client"));
    let kubelets = Vec::from_iter(kubelets.map(|listed| (listed.path.as_str(), listed.days_left)));
    assert_eq!(kubelets, [(ROTATED_PATH, Some(37)), (ROTATED_PATH, Some(1))]);

    fixture.converge().await;
    let admin = [format!("m1: write {PKI}/admin.crt"), "m1: write /etc/kubernetes/admin.conf".to_owned()];
    assert_eq!(fixture.did("write restart"), admin);
    let (listing, status) = look(&mut fixture).await;
    assert!(listing.is_well() && status.healthy && status.warnings.is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_kubelet_that_cannot_renew_gets_a_certificate_from_up() {
    let mut fixture = Fixture::new(1, 1).installed().await;
    let world = fixture.world.clone();
    for (user, life, healthy) in [("w1", (-366, -1), false), ("w1", (-345, 20), false), ("w9", (-1, 364), true)] {
        fixture.world = world.clone();
        rotate(&mut fixture, "w1", user, life);
        let (listing, status) = look(&mut fixture).await;
        assert_eq!((listing.is_well(), status.healthy), (healthy, healthy), "{life:?}");
        fixture.run(&up()).await;
        assert_eq!(fixture.did("write restart"), [&format!("w1: write {ISSUED}"), "w1: restart kubelet.service"]);
    }
}

#[tokio::test(start_paused = true)]
async fn certificates_of_one_year_are_replaced_in_turn_by_lasting_ones() {
    let mut fixture = Fixture::new(3, 2).installed().await;
    for host in ["m1", "m2", "m3", "w1", "w2"] {
        shorten(&mut fixture, host, "kube-proxy", (-1, 365));
    }
    let plan = fixture.plan(&up()).await;
    assert!(plan.disrupts() && plan.turns.iter().all(|turn| !turn.disrupts || turn.batch.is_some()));
    fixture.converge().await;
    assert_eq!((fixture.did("restart").len(), fixture.did("drain").len()), (5, 0));
    assert_renewed(&mut fixture).await;
}

#[tokio::test(start_paused = true)]
async fn nothing_outlasts_its_authority_and_near_that_end_nothing_is_renewed_twice() {
    let mut fixture = Fixture::new(1, 1).installed().await;
    fixture.today += Duration::days(3640);
    fixture.converge().await;
    let (listing, status) = look(&mut fixture).await;
    assert!(listing.certificates.iter().all(|listed| listed.days_left == Some(10)));
    assert!(!listing.is_well() && !status.healthy);
    assert!(status.warnings.iter().all(|warning| warning.contains("`kpush rotate authority`")));
    fixture.today += Duration::days(20);
    fixture.assert_converged().await;
}

#[tokio::test(start_paused = true)]
async fn a_worker_cannot_take_a_name_of_the_api() {
    let mut fixture = Fixture::new(1, 1);
    fixture.replace("\"w1=198.51.100.21\"", "\"198.51.100.21\"");
    fixture.set("cluster", "api_endpoint = \"api.example:6443\"");
    fixture.world.machines.get_mut("198.51.100.21").unwrap().facts.hostname = "api.example".to_owned();
    fixture.run(&up()).await;
    assert!(!fixture.world.host("m1").files["/etc/hosts"].text.contains("api.example"));
    let pem = &fixture.world.machines["198.51.100.21"].files[&format!("{PKI}/kubelet.crt")].text;
    let pem = x509_parser::pem::parse_x509_pem(pem.as_bytes()).unwrap().1;
    let certificate = pem.parse_x509().unwrap();
    let names = &certificate.subject_alternative_name().unwrap().unwrap().value.general_names;
    assert_eq!(names[..], [x509_parser::extensions::GeneralName::IPAddress(&[198, 51, 100, 21])]);
}

/// The text of one of kpush's objects in the cluster, or nothing.
fn object(fixture: &Fixture, kind: &str, name: &str) -> String {
    let mut objects = fixture.world.api.objects.iter();
    let found = objects.find(|(key, _)| key.name == name && key.kind.split('.').next() == Some(kind));
    found.map(|(_, object)| object.body.to_string()).unwrap_or_default()
}

#[tokio::test(start_paused = true)]
async fn a_removed_node_is_refused_by_name_until_it_is_taken_back() {
    let mut fixture = Fixture::new(1, 2).installed().await;
    let refused =
        |fixture: &Fixture| object(fixture, "ValidatingAdmissionPolicy", "kpush-removed-nodes").contains("w2");
    let (remove, inventory) = (Command::Remove(vec!["w2".to_owned()], IfUnreachable::Refuse), fixture.inventory());
    let readmit = up_with(|options| options.overrides.readmitted = ["w2".parse().unwrap()].into());
    for back in [Command::Add(vec!["w2=198.51.100.22".to_owned()]), readmit] {
        fixture.run(&remove).await;
        assert!(
            refused(&fixture)
                && object(&fixture, "ValidatingAdmissionPolicyBinding", "kpush-removed-nodes").contains("Deny")
        );
        fixture.assert_converged().await;
        if matches!(back, Command::Up(_)) {
            fixture.write("kpush.toml", &inventory);
        }
        fixture.run(&back).await;
        assert!(!refused(&fixture));
        fixture.assert_converged().await;
    }
}

#[tokio::test(start_paused = true)]
async fn on_a_legacy_release_a_removed_node_loses_its_right_to_renew() {
    let mut fixture = Fixture::legacy(1, 2).installed().await;
    let may_renew = |fixture: &Fixture| {
        let binding = object(fixture, "ClusterRoleBinding", "kpush:kubelet-renewal");
        ["system:node:w1", "system:node:w2", "system:nodes"].map(|subject| binding.contains(subject))
    };
    assert_eq!(may_renew(&fixture), [true, true, false]);
    fixture.run(&Command::Remove(vec!["w2".to_owned()], IfUnreachable::Refuse)).await;
    assert_eq!(may_renew(&fixture), [true, false, false]);
}

#[tokio::test(start_paused = true)]
async fn every_certificate_is_listed() {
    let mut fixture = Fixture::new(1, 1).installed().await;
    fixture.today += Duration::days(100);
    fixture.world.host("w1").write("/etc/kubernetes/pki/kube-proxy.crt", "nonsense");
    assert_snapshot!(ui::status::certificates(&look(&mut fixture).await.0, ui::Fit::Whole));
}

#[tokio::test(start_paused = true)]
async fn status_and_plan_warn_before_the_end() {
    let mut fixture = Fixture::new(1, 1).installed().await;
    let (began, mut said) = (fixture.today, String::new());
    for days in [270, 280, 334, 336, 366, 3300] {
        fixture.today = began + Duration::days(days);
        let (listing, status) = look(&mut fixture).await;
        assert!(fixture.plan(&up()).await.notes.ends_with(&status.warnings) && listing.warnings == status.warnings);
        assert_eq!(listing.is_well(), status.healthy);
        said += &format!("# day {days}, healthy: {}\n{}\n", status.healthy, status.warnings.join("\n"));
    }
    assert_snapshot!(said);
}

#[tokio::test(start_paused = true)]
async fn a_renewal_rolls_and_changes_nothing_else() {
    let mut fixture = Fixture::new(3, 2).installed().await;
    fixture.today += Duration::days(10);
    let (renew, inventory) = (renew(&fixture), fixture.inventory());
    // A renewal must ignore all of these: a new flag, a new version, a new host and missing artifact sources.
    fixture.append("[components]\nkube-apiserver.flags = { event-ttl = \"2h\" }");
    fixture.replace("1.34.3", "1.34.9");
    fixture.replace("\"w2=", "\"w3=198.51.100.23\", \"w2=");
    std::fs::rename(fixture.path("dist"), fixture.path("gone")).unwrap();
    fixture.run(&renew).await;
    let written = fixture.did("write install stage drain");
    assert!(written.iter().all(|line| line.ends_with(".crt") || line.ends_with("admin.conf")), "{written:?}");
    assert_eq!(fixture.did("restart").len(), 3 * 4 + 5 * 2);
    assert!(fixture.world.log.iter().all(|line| !line.starts_with("w3")));

    std::fs::rename(fixture.path("gone"), fixture.path("dist")).unwrap();
    fixture.write("kpush.toml", inventory);
    assert_renewed(&mut fixture).await;
    fixture.assert_converged().await;
}

#[tokio::test(start_paused = true)]
async fn only_a_renewal_restarts_expired_services_together_and_it_needs_no_api() {
    let mut fixture = Fixture::new(3, 2).installed().await;
    // A cluster from an earlier kpush may still have one-year service certificates, which have expired by now.
    fixture.today += Duration::days(400);
    for stem in ["kube-proxy", "scheduler", "controller-manager", "apiserver", "etcd/peer"] {
        ["m1", "m2", "m3"].into_iter().for_each(|host| shorten(&mut fixture, host, stem, (-400, -35)));
    }
    ["w1", "w2"].into_iter().for_each(|host| shorten(&mut fixture, host, "kube-proxy", (-400, -35)));
    assert!(fixture.plan(&up()).await.turns.iter().any(|turn| turn.batch.is_some()));
    fixture.world.etcd.outage = true;
    ["m1", "m2", "m3"].into_iter().for_each(|master| fixture.world.host(master).stop("kube-apiserver.service"));
    let renew = renew(&fixture);
    let plan = fixture.plan(&renew).await;
    assert!(plan.disrupts() && plan.turns.iter().all(|turn| turn.batch.is_none()));

    let (prepared, world) = (fixture.prepare(&renew).await.unwrap(), fixture.world.clone());
    for count in (1..).step_by(23) {
        fixture.world = world.clone();
        let finished = fixture.execute(&prepared, count).await.is_some();
        if !finished {
            fixture.run(&renew).await;
        }
        assert_renewed(&mut fixture).await;
        fixture.assert_converged().await;
        if finished {
            break;
        }
    }
}
