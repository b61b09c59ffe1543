//! Administrators' credentials: a revoked one stays so through kills, stale masters and restores, and no other is lost.

use serde_json::json;
use time::Duration;

use super::fixture::{Command, Fixture, up, up_with};
use super::kubeconfigs::certified;
use super::restores::{back_up, replace_masters};
use crate::commands::credentials::{self, State};
use crate::commands::kubeconfig::{self, Issued, Order};
use crate::error::{Kind, Result};
use crate::event::Events;
use crate::host::simulated::Simulated;
use crate::pki::kubeconfig::Holder;
use crate::plan::Restarts;
use crate::probe::objects::mark;
use crate::probe::{Lease, RECORD_PATH};
use crate::state::credentials::{Credential, SHARED};

pub async fn issue(fixture: &mut Fixture, holder: Holder) -> Result<Issued> {
    let (project, order) = (fixture.project(), Order { holder, server: None, operator: "ops@laptop".to_owned() });
    let fleet = Simulated::connect(&mut fixture.world, &project.inventory);
    kubeconfig::kubeconfig(&project, &fleet, &order, fixture.today, &Events::discard()).await
}

/// Issues an administrator's credential, and returns its id.
pub async fn admit(fixture: &mut Fixture, user: &str) -> String {
    issue(fixture, Holder::admin(user)).await.unwrap().bound.unwrap().credential.id
}

fn revoke(word: &str) -> Command {
    Command::Up(Box::new(credentials::revocation(vec![word.to_owned()])))
}

/// The users who have a binding, with `shared` for the first release's.
fn bound(fixture: &Fixture) -> Vec<String> {
    let all = Credential::all_in(&fixture.world.api.objects);
    let mut users = Vec::from_iter(all.into_iter().map(|it| it.user.unwrap_or(it.id)));
    users.sort();
    users
}

async fn states(fixture: &mut Fixture) -> Vec<State> {
    let project = fixture.project();
    let fleet = Simulated::connect(&mut fixture.world, &project.inventory);
    let listing = credentials::list(&project, &fleet, fixture.today, &Events::discard()).await.unwrap();
    listing.credentials.iter().map(|listed| listed.state).collect()
}

fn shared_binding() -> serde_json::Value {
    let mut binding = Credential { id: SHARED.to_owned(), ..Credential::default() }.binding();
    binding["metadata"] = json!({ "name": "kpush:admins" });
    binding
}

/// A cluster of the first release, in which ann and bob have since got credentials of their own.
async fn with_admins(masters: usize) -> Fixture {
    let (mut fixture, mut shared) = (Fixture::new(masters, 0).installed().await, shared_binding());
    assert_eq!(bound(&fixture), [""; 0]);
    mark(&mut shared, "access");
    fixture.world.put_object(&shared);
    admit(&mut fixture, "ann").await;
    admit(&mut fixture, "bob").await;
    fixture
}

#[tokio::test(start_paused = true)]
async fn only_those_who_are_named_are_revoked_and_no_run_brings_them_back() {
    let mut fixture = with_admins(1).await;
    let second = admit(&mut fixture, "ann").await;
    fixture.assert_converged().await;
    assert!(fixture.refusal(&revoke("anne")).await.contains("no administrator's credential has"));
    let mut own = shared_binding();
    (own["metadata"]["name"], own["subjects"]) = (json!("anns"), json!([{ "kind": "User", "name": "ann" }]));
    fixture.world.put_object(&own);
    let plan = fixture.plan(&revoke(&second)).await;
    assert!(plan.disrupts() && plan.notes.concat().contains("ann keeps the rights of"));
    fixture.run(&revoke(&second)).await;
    assert_eq!(bound(&fixture), ["ann", "bob", "shared"]);

    let before = fixture.world.api.objects.clone();
    fixture.run(&revoke("ann")).await;
    fixture.run(&revoke(SHARED)).await;
    assert!(fixture.plan(&revoke("ann")).await.is_empty() && fixture.plan(&revoke(SHARED)).await.is_empty());
    assert_eq!(states(&mut fixture).await, [State::Valid, State::Revoked, State::Revoked, State::Revoked]);

    // Another tool puts the bindings back, and a manifest has the shared one.
    fixture.world.api.objects = before;
    fixture.write("admins.json", shared_binding().to_string());
    fixture.append("[addons]\nadmins = { path = \"admins.json\" }");
    assert_eq!(states(&mut fixture).await[..3], [State::Revoking, State::Revoking, State::Valid]);
    fixture.run(&up_with(|options| options.restarts = Restarts::Deferred)).await;
    assert_eq!(bound(&fixture), ["bob"]);
    fixture.assert_converged().await;
    assert!(fixture.plan(&up()).await.notes.concat().contains("kpush:admins, which is revoked"));
}

#[tokio::test(start_paused = true)]
async fn a_killed_revocation_is_finished_by_itself_or_by_up() {
    let mut fixture = with_admins(3).await;
    let start = fixture.world.clone();
    for (actions, next) in (1..=4).flat_map(|actions| [(actions, up()), (actions, revoke("ann"))]) {
        fixture.world = start.clone();
        let prepared = fixture.prepare(&revoke("ann")).await.unwrap();
        assert!(fixture.execute(&prepared, actions).await.is_none());
        fixture.run(&next).await;
        assert_eq!(bound(&fixture), ["bob", "shared"], "after {actions} actions");
        fixture.assert_converged().await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_restore_keeps_a_revocation_that_only_an_outranked_master_remembers() {
    let mut fixture = with_admins(3).await;
    let restore = back_up(&mut fixture).await;
    let mut stale = fixture.record();
    fixture.run(&revoke("ann")).await;
    stale.revision += 5;
    for master in ["m1", "m2"] {
        fixture.world.host(master).files.get_mut(RECORD_PATH).unwrap().text = serde_json::to_string(&stale).unwrap();
    }
    fixture.run(&restore).await;
    assert_eq!(bound(&fixture), ["bob", "shared"]);
    fixture.assert_converged().await;
}

#[tokio::test(start_paused = true)]
async fn a_restore_onto_bare_masters_drops_all_even_if_it_is_killed_or_repeated() {
    const SAID: &str = "all administrators lose their bindings";
    let mut fixture = with_admins(1).await;
    let restore = back_up(&mut fixture).await;
    assert!(!fixture.plan(&restore).await.notes.concat().contains(SAID));
    replace_masters(&mut fixture, &[("m9", 19)]);
    let (bare, plan) = (fixture.world.clone(), fixture.plan(&restore).await);
    assert!(plan.notes.concat().contains(SAID));
    fixture.today += Duration::MINUTE;
    assert_eq!(fixture.plan(&restore).await.digest(), plan.digest());

    fixture.run(&restore).await;
    let place = |word: &str| fixture.world.log.iter().position(|line| line.contains(word)).unwrap();
    for (actions, next) in [(place("plant"), &restore), (place("api: revoke"), &restore), (place("api: revoke"), &up())]
    {
        fixture.world = bare.clone();
        let prepared = fixture.prepare(&restore).await.unwrap();
        assert!(fixture.execute(&prepared, actions).await.is_none());
        assert!(fixture.plan(next).await.notes.concat().contains(SAID));
        fixture.run(next).await;
        assert_eq!(bound(&fixture), [""; 0]);
    }

    // A laptop whose clock is behind gets a credential that stays.
    fixture.today -= Duration::MINUTE * 10;
    admit(&mut fixture, "cy").await;
    fixture.assert_converged().await;
    assert_eq!(bound(&fixture), ["cy"]);
    fixture.run(&restore).await;
    assert_eq!(bound(&fixture), [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn issuing_needs_the_api_and_not_the_lock() {
    let mut fixture = Fixture::new(1, 0).installed().await;
    fixture.world.host("m1").lease =
        Some(Lease { id: "other".to_owned(), holder: "a colleague".to_owned(), live: true });
    let issued = issue(&mut fixture, Holder::named("ann", &["dev", "kpush:admins"].map(String::from))).await.unwrap();
    let id = issued.bound.unwrap().credential.id;
    assert_eq!(certified(&issued.kubeconfig).0, format!("CN=ann, O=dev, O=kpush:admin:{id}"));

    fixture.world.host("m1").units.retain(|name, _| name != "etcd.service" && name != "kube-apiserver.service");
    assert_eq!(issue(&mut fixture, Holder::admin("bob")).await.err().unwrap().kind, Kind::Locked);
    fixture.world.host("m1").lease = None;
    let error = issue(&mut fixture, Holder::admin("bob")).await.err().unwrap();
    assert!(error.kind == Kind::Failed && error.to_string().contains("--break-glass"), "{error}");
    assert!(fixture.refusal(&revoke("ann")).await.contains("no API server answers"));
    let issued = issue(&mut fixture, Holder::break_glass("bob")).await.unwrap();
    assert!(issued.bound.is_none() && issued.kubeconfig.contains("https://198.51.100.11:6443"));
    assert_eq!(bound(&fixture), ["ann"]);
}

#[tokio::test(start_paused = true)]
async fn expired_credentials_are_forgotten_but_not_on_the_word_of_one_clock() {
    let mut fixture = with_admins(1).await;
    fixture.run(&revoke("bob")).await;
    fixture.world.host("m1").conditions.clock = Some(fixture.today.unix_timestamp());
    fixture.today += Duration::days(366);
    admit(&mut fixture, "cy").await;
    assert_eq!(bound(&fixture), ["ann", "cy", "shared"]);

    fixture.world.host("m1").conditions.clock = Some(fixture.today.unix_timestamp());
    assert_eq!(states(&mut fixture).await, [State::Valid, State::Valid, State::Expired, State::Revoked]);
    let issued = issue(&mut fixture, Holder::admin("cy")).await.unwrap();
    assert_eq!(issued.bound.unwrap().earlier.len(), 1);
    assert_eq!(bound(&fixture), ["cy", "cy", "shared"]);
    fixture.run(&revoke(SHARED)).await;
    assert_eq!(Vec::from_iter(fixture.record().revoked.by_id.into_keys()), [SHARED]);
}

#[tokio::test(start_paused = true)]
async fn a_static_token_in_the_shared_group_is_bound_by_its_user() {
    let mut fixture = Fixture::new(1, 0);
    fixture.write("robot.token", "a-token-that-is-long-enough-0123456789");
    fixture.append("[tokens.robot]\nfile = \"robot.token\"\ngroups = [\"kpush:admins\"]");
    fixture.converge().await;
    fixture.run(&revoke(SHARED)).await;
    let (_, binding) = fixture.world.api.objects.iter().find(|(name, _)| name.name == "kpush:admin-tokens").unwrap();
    assert_eq!(
        binding.body["subjects"],
        json!([{ "apiGroup": "rbac.authorization.k8s.io", "kind": "User", "name": "robot" }])
    );
}

#[tokio::test(start_paused = true)]
async fn no_restore_gives_rights_to_one_who_has_none_now() {
    let mut fixture = with_admins(1).await;
    let first = back_up(&mut fixture).await;
    fixture.world.api.objects.retain(|_, it| Credential::of(&it.body).and_then(|it| it.user).as_deref() != Some("ann"));
    admit(&mut fixture, "eve").await;
    std::fs::remove_file(fixture.path("backup")).unwrap();
    let second = back_up(&mut fixture).await;
    for restore in [first, second] {
        fixture.today += Duration::MINUTE;
        fixture.run(&restore).await;
        assert_eq!(bound(&fixture), ["bob", "shared"]);
    }

    // The flag means the first release's binding, and no person of that name.
    admit(&mut fixture, SHARED).await;
    fixture.run(&revoke(SHARED)).await;
    assert_eq!(bound(&fixture), ["bob", "shared"]);
}
