//! Every scenario, in the order in which they run, and the hosts that they run on.

mod addresses;
mod adoption;
mod airgap;
mod availability;
mod built_ins;
mod certificates;
mod charts;
mod check;
mod component_files;
mod content;
mod convergence;
mod credentials;
mod criproxy;
mod defaults;
mod deployment;
mod dns;
mod drains;
mod etcd;
mod everyday;
mod families;
mod flaky_ssh;
mod growth;
mod habits;
mod hardened;
mod histories;
mod hosts;
mod interruption;
mod ipv6_networks;
mod legacy;
mod lock;
mod machines;
mod masters;
mod minors;
mod networks;
mod pipelines;
mod playbooks;
mod preflight;
mod profiles;
mod proxies;
mod published;
mod recovery;
mod released;
mod reset;
mod rotation;
mod runs;
mod runtimes;
mod secrets;
mod security;
mod sharing;
mod sources;
mod static_pods;
mod topology;
mod truth;
mod upgrades;
mod vip;
mod whole_host;
mod windows;
mod workload;
mod writer;

use self::adoption::{interruptions, owner, refusals};
use crate::harness::lab::Networks;
use crate::harness::runner::Needs::{Bare, Cluster, ClusterUnless, Foreign};
use crate::harness::runner::Scenario;
use crate::harness::site::Shape;

/// For tests of the lab itself, which never run kpush.
const LAB: Shape = Shape { name: "lab", hosts: &["m1", "w1"], networks: Networks::PublicAndPrivate, prepare: |_| {} };

const BARE: Shape = Shape { name: "bare", hosts: &["m1", "w1", "w2"], networks: Networks::One, prepare: |_| {} };

const MACHINES: Shape = Shape { name: "machines", hosts: &[], networks: Networks::One, prepare: |_| {} };

const SOLO: Shape =
    Shape { name: "solo", hosts: &["m1"], networks: Networks::One, prepare: topology::bring_own_runtime_and_use_sudo };

const APPS: Shape = Shape { name: "apps", hosts: &["m1"], networks: Networks::One, prepare: charts::prepare };

const UNPACKAGED: Shape = Shape { name: "unpackaged", hosts: &["m1"], networks: Networks::One, prepare: |_| {} };

const SPLIT: Shape =
    Shape { name: "split", hosts: &["m1", "w1", "w2"], networks: Networks::PublicAndPrivate, prepare: |_| {} };

const WHOLE: Shape = Shape {
    name: "whole",
    hosts: &["m1", "w1", "w2"],
    networks: Networks::One,
    prepare: |site| site.inventory.hasten_rollouts(),
};

const WINDOW: Shape =
    Shape { name: "window", hosts: &["m1", "w1", "w2", "w3"], networks: Networks::One, prepare: windows::prepare };

const PAIR: Shape = Shape { name: "pair", hosts: &["m1", "w1"], networks: Networks::One, prepare: reset::move_in };

const HA: Shape =
    Shape { name: "ha", hosts: &["m1", "m2", "m3", "w1", "w2"], networks: Networks::One, prepare: |_| {} };

const FLOATING: Shape =
    Shape { name: "floating", hosts: &["m1", "m2", "m3"], networks: Networks::One, prepare: vip::start_a_minor_behind };

const FLOAT_SIX: Shape =
    Shape { name: "floatsix", hosts: &["m1", "m2", "m3"], networks: Networks::Ipv6, prepare: vip::set };

const LEGACY: Shape =
    Shape { name: "legacy", hosts: &["m1", "w1", "w2", "w3"], networks: Networks::One, prepare: legacy::prepare };

const GROW: Shape = Shape {
    name: "grow",
    hosts: &["m1", "m2", "m3", "m4", "w1", "w2", "w3", "w4", "w5", "w6"],
    networks: Networks::One,
    prepare: growth::start_small,
};

const UPGRADE: Shape =
    Shape { name: "upgrade", hosts: &["m1", "m2", "m3", "w1"], networks: Networks::One, prepare: upgrades::prepare };

const PODS: Shape =
    Shape { name: "pods", hosts: &["m1", "m2", "m3"], networks: Networks::One, prepare: static_pods::prepare };

const PODS_ON_ONE: Shape =
    Shape { name: "pods", hosts: &["m1"], networks: Networks::One, prepare: static_pods::prepare };

const PULLED: Shape =
    Shape { name: "pulled", hosts: &["m1"], networks: Networks::One, prepare: static_pods::prepare_to_pull };

const RECOVER: Shape = Shape {
    name: "recover",
    hosts: &["m1", "m2", "m3", "m4", "w1"],
    networks: Networks::One,
    prepare: recovery::keep_a_master_spare,
};

const HISTORY: Shape = Shape {
    name: "history",
    hosts: &["m1", "m2", "m3", "m4", "w1"],
    networks: Networks::One,
    prepare: histories::start_with_one_master,
};

const RELEASED: Shape =
    Shape { name: "released", hosts: &["m1", "w1"], networks: Networks::One, prepare: released::prepare };

const DEFAULTS: Shape = Shape { name: "defaults", hosts: &["m1", "w1"], networks: Networks::One, prepare: |_| {} };

const HARDENED: Shape =
    Shape { name: "hardened", hosts: &["m1", "w1", "w2"], networks: Networks::One, prepare: hardened::prepare };

const MINORS: Shape =
    Shape { name: "minors", hosts: &["m1"], networks: Networks::One, prepare: minors::start_with_the_oldest };

const DOCKER: Shape =
    Shape { name: "docker", hosts: &["m1", "w1"], networks: Networks::One, prepare: runtimes::use_cri_dockerd };

const NO_CNI: Shape =
    Shape { name: "nocni", hosts: &["m1"], networks: Networks::One, prepare: networks::bring_no_network };

const FLANNEL: Shape = Shape {
    name: "flannel",
    hosts: &["m1", "w1", "w2"],
    networks: Networks::PublicAndPrivate,
    prepare: networks::use_flannel,
};

const FLANNEL_DUAL: Shape = Shape {
    name: "tunnels",
    hosts: &["m1", "w1", "w2"],
    networks: Networks::DualPublicAndPrivate,
    prepare: ipv6_networks::use_flannel_with_ipv6_first,
};

const FLANNEL_SIX: Shape = Shape {
    name: "gateways",
    hosts: &["m1", "w1"],
    networks: Networks::Ipv6,
    prepare: ipv6_networks::use_flannels_host_gw,
};

const DUAL: Shape =
    Shape { name: "dual", hosts: &["m1", "w1", "w2"], networks: Networks::Dual, prepare: families::start_small };

const SIX: Shape = Shape {
    name: "six",
    hosts: &["m1", "m2", "m3", "w1", "w2"],
    networks: Networks::Ipv6,
    prepare: families::start_small,
};

const SIX_FIRST: Shape = Shape {
    name: "sixfirst",
    hosts: &["m1", "w1", "w2"],
    networks: Networks::DualPublicAndPrivate,
    prepare: families::put_ipv6_first,
};

const AIRGAP: Shape =
    Shape { name: "airgap", hosts: &["m1", "w1", "gate", "w2"], networks: Networks::One, prepare: airgap::prepare };

const ADOPT: Shape = Shape {
    name: "adopt",
    hosts: &["m1", "w1"],
    networks: Networks::One,
    prepare: |site| owner::make(site, "1.34.3", &[]),
};

const KUBEADM: Shape = Shape {
    name: "kubeadm",
    hosts: &["m1", "m2", "m3", "w1", "w2", "w3"],
    networks: Networks::One,
    prepare: |site| owner::make(site, "1.33.4", &["--audit", "m1", "m2", "m3", "w1", "w2"]),
};

const KUBEADM_ENCRYPTED: Shape = Shape {
    name: "kubeadm",
    hosts: &["m1", "m2", "m3", "w1"],
    networks: Networks::One,
    prepare: |site| owner::make(site, "1.34.3", &["--encrypt"]),
};

/// What `make test` leaves out, so that CI keeps to its time. On a shared cluster, these come last where they can.
pub const LONG: &[&str] = &[
    "adopt::each_refusal_",
    "apps::a_release_is_taken_over_",
    "apps::work_by_hand",
    "machines::five_kills_",
    "machines::watch_",
    "floating::",
    "floatsix::",
    "kubeadm::",
    "minors::",
    "pair::",
    "pods::",
    "pulled::",
    "whole::",
    "window::",
    "recover::",
    "six::",
    "sixfirst::",
    "dual::no_way_",
    "dual::the_api_accepts_",
    "upgrade::a_failed_minor_",
    "upgrade::a_handler_",
    "upgrade::containerd_",
    "upgrade::refused_ssh_",
    "solo::a_drain_lasts_",
    "solo::dns_that_starts_",
    "solo::the_only_master_",
    "solo::the_profile_is_",
    "bare::a_cluster_begins_hardened_",
    "nocni::kube_proxy_",
    "split::short_certificates_",
    "split::check_names_dropped_",
    "ha::the_cluster_comes_back_",
    "ha::api_servers_restart_",
    "ha::any_one_master_",
    "ha::a_full_etcd_",
    "ha::files_",
    "ha::keys_rotate_",
    "grow::watch_",
    "grow::wiped_hosts_",
    "grow::a_replaced_members_",
    "grow::only_the_dead_",
    "grow::no_empty_etcd_",
    "legacy::a_killed_rollout_",
    "legacy::no_drain_",
    "legacy::each_obstacle_",
    "legacy::virtlet_",
    "legacy::a_pool_moves_",
];

/// Names each scenario after its function.
macro_rules! scenarios {
    ($($needs:expr => [$($module:ident::$function:ident),+ $(,)?]),+ $(,)?) => {
        vec![$($(Scenario { name: stringify!($function), needs: $needs, run: $module::$function }),+),+]
    };
}

pub fn all() -> Vec<Scenario> {
    scenarios! {
        Bare(&LAB) => [
            hosts::hosts_are_cut_off_from_the_machine,
            hosts::disks_outlast_power_cuts_and_reboots,
            hosts::snapshots_see_changes,
            hosts::a_dead_owners_lab_is_swept,
        ],
        Bare(&BARE) => [
            convergence::plan_leaves_bare_hosts_alone,
            preflight::every_finding_is_in_one_report_and_no_host_changes,
            preflight::a_blocked_udp_port_is_told_from_a_silent_one,
            habits::a_hosts_habits_undo_nothing,
            habits::text_stays_text_in_units_shells_and_yaml,
            playbooks::only_runs_a_users_playbook,
            playbooks::a_crash_loop_fails_the_run,
            playbooks::a_failed_restart_is_undone,
            playbooks::units_go_back_to_their_state_before_kpush,
            playbooks::an_undo_and_a_drop_keep_others_lines_and_links,
            playbooks::no_playbook_locks_kpush_out_or_hands_a_users_files_on,
            playbooks::packages_come_from_apt,
            sharing::an_artifact_leaves_the_laptop_once,
            lock::a_second_run_is_told_who_holds_the_lock,
            lock::a_run_whose_lock_was_broken_writes_no_more,
            profiles::a_cluster_begins_hardened_and_is_reset,
        ],
        Bare(&PAIR) => [
            interruption::a_signal_lets_steps_end_and_a_second_does_not,
            interruption::a_full_disk_leaves_live_files_whole,
            reset::a_networks_leftovers_go_only_with_that_network,
            interruption::a_first_install_survives_ten_kills,
        ],
        Cluster(&PAIR) => [
            lock::of_two_runs_started_together_one_proceeds,
            interruption::watch_stops_as_up_does,
            reset::reset_leaves_only_the_owners_things_and_up_builds_anew,
            interruption::a_link_that_is_lost_in_mid_upload_leaves_no_half_file,
        ],
        Cluster(&SOLO) => [
            workload::pods_run_and_reach_each_other,
            topology::the_runtime_is_the_one_kpush_installed,
            topology::root_needs_no_flags_and_the_node_keeps_its_images_and_some_room,
            content::a_pod_that_does_not_start_is_shown_with_its_events,
            convergence::a_second_up_changes_nothing,
            content::an_add_on_is_added_changed_and_removed,
            content::a_stale_checkout_loses_no_data,
            dns::a_stub_zone_resolves_and_a_typo_costs_no_lookup,
            content::coredns_with_no_pod_is_mended,
            content::an_add_on_can_extend_the_api,
            content::labels_and_taints_follow_the_inventory,
            content::a_static_pod_runs,
            runs::history_shows_who_ran_what_and_how_it_ended,
            networks::the_api_accepts_flannel,
            networks::the_api_accepts_calico_as_patched,
            content::a_token_authenticates_and_is_audited_until_it_is_removed,
            credentials::a_revoked_admin_is_refused_and_another_is_not,
            pipelines::the_documented_pipeline_survives_a_kill,
            drains::a_drain_evicts_nothing_while_no_controller_manager_acts,
            drains::a_drain_lasts_until_an_ended_pods_volume_is_unmounted,
            drains::a_drain_names_a_finalizer_and_does_not_wait_for_it,
            etcd::a_full_etcd_is_reported_and_mended,
            etcd::the_timers_backup_restores_the_cluster,
            rotation::the_authorities_are_replaced,
            profiles::hardening_waits_for_a_clean_dry_run_and_passes_both_checks,
            profiles::the_profile_is_restored_rebooted_left_and_undone,
            dns::dns_that_starts_and_then_fails_is_undone,
            addresses::the_only_master_is_backed_up_and_followed_to_a_new_address,
        ],
        Cluster(&APPS) => [
            charts::a_chart_is_upgraded_rolled_back_recovered_and_removed,
            published::manifests_of_every_trait_go_through_an_update,
            published::a_kustomization_is_applied_and_watch_undoes_an_edit,
            built_ins::a_request_reaches_a_pod_through_traefik,
            built_ins::the_api_accepts_every_built_in_add_on,
            charts::a_release_is_taken_over_and_follows_a_repository_and_a_registry,
            charts::work_by_hand_is_noticed_and_objects_move_out_of_a_chart,
        ],
        ClusterUnless(&UNPACKAGED, built_ins::lacks_programs) => [
            built_ins::kubectl_top_answers,
            built_ins::a_claim_is_bound_and_keeps_its_data_across_a_reboot,
        ],
        Bare(&RELEASED) => [released::its_cluster_lock_bundle_and_backup_are_taken_over],
        Foreign(&ADOPT) => [
            refusals::each_refusal_leaves_every_file_as_it_was,
            adoption::one_master_is_adopted_after_its_outage_is_announced,
        ],
        Foreign(&KUBEADM) => [
            adoption::three_masters_are_adopted_under_load_and_serve_midway,
            adoption::it_then_grows_loses_its_first_master_is_upgraded_and_reboots,
        ],
        Bare(&KUBEADM_ENCRYPTED) => [interruptions::five_kills_and_a_master_that_fails_leave_a_cluster_that_works],
        Bare(&MACHINES) => [
            machines::a_cluster_is_made_scaled_and_destroyed,
            machines::five_kills_leave_just_the_machines_asked_for,
            machines::watch_replaces_a_worker_that_dies,
        ],
        Bare(&DEFAULTS) => [defaults::what_init_writes_comes_up],
        Bare(&HARDENED) => [hardened::preflights_own_advice_leads_to_a_cluster],
        Cluster(&MINORS) => [minors::a_cluster_goes_through_each_minor_and_on_to_containerd_2],
        Bare(&MINORS) => [minors::each_minor_between_comes_up_on_a_bare_host],
        Bare(&NO_CNI) => [
            networks::up_succeeds_without_a_cni_and_says_so,
            networks::kube_proxy_takes_its_rules_with_it,
        ],
        ClusterUnless(&FLANNEL, networks::lacks_flannel) => [networks::flannel_carries_pods_over_vxlan],
        ClusterUnless(&FLANNEL_DUAL, networks::lacks_flannel) => [
            ipv6_networks::flannel_tunnels_each_family_on_the_private_network,
            built_ins::the_api_accepts_every_built_in_add_on,
        ],
        ClusterUnless(&FLANNEL_SIX, networks::lacks_flannel) => [
            ipv6_networks::flannel_routes_ipv6_alone,
            built_ins::a_request_reaches_a_pod_through_traefik,
        ],
        Cluster(&SPLIT) => [
            convergence::a_dry_run_changes_nothing_and_gives_the_digest_to_expect,
            workload::pods_run_and_reach_each_other,
            topology::only_ssh_and_the_api_are_public,
            habits::routes_heal_and_a_default_proxy_gets_no_traffic,
            check::check_names_dropped_traffic,
            check::check_names_a_stopped_kubelet_a_stray_and_dead_dns,
            truth::an_upgrade_to_the_same_programs_is_refused,
            truth::status_is_degraded_by_what_no_service_shows,
            truth::a_live_node_and_its_volume_each_need_their_flag,
            certificates::only_the_authority_can_fence_a_master,
            certificates::short_certificates_run_out_and_pods_still_run,
            certificates::a_removed_node_cannot_come_back_by_itself,
        ],
        Cluster(&DUAL) => [
            families::every_family_works_and_none_can_be_changed,
            ipv6_networks::only_links_that_listened_to_routers_go_on_listening,
            ipv6_networks::the_api_accepts_the_networks_with_ipv6,
            proxies::nftables_takes_over_and_plugins_are_added,
            families::it_grows_survives_a_reboot_and_shrinks,
            proxies::no_way_between_modes_leaves_old_rules,
        ],
        Cluster(&SIX) => [
            families::every_family_works_and_none_can_be_changed,
            families::it_grows_survives_a_reboot_and_shrinks,
            families::masters_join_over_ipv6_and_one_can_be_off,
        ],
        Cluster(&SIX_FIRST) => [
            families::every_family_works_and_none_can_be_changed,
            families::it_grows_survives_a_reboot_and_shrinks,
        ],
        Cluster(&WHOLE) => [whole_host::a_playbook_rolls_a_user_a_ca_and_a_reboot_through_a_pool_and_gives_it_back],
        Cluster(&WINDOW) => [
            windows::pools_are_upgraded_in_windows_of_their_own,
            windows::a_node_is_drained_as_it_changes_its_pool,
        ],
        Cluster(&AIRGAP) => [
            airgap::a_mixed_cluster_came_up_from_a_bundle_behind_a_bastion,
            airgap::pulls_use_the_authority_the_login_the_mirror_and_the_proxy,
            everyday::exec_groups_hosts_and_is_bounded,
            everyday::diagnose_works_with_a_host_and_the_api_down,
            secrets::no_marker_is_in_any_output_log_archive_or_process_list,
        ],
        Cluster(&HA) => [
            topology::every_host_is_a_ready_node,
            workload::pods_run_and_reach_each_other,
            convergence::a_second_up_changes_nothing,
            convergence::another_laptop_changes_nothing,
            convergence::drift_is_shown_and_repaired,
            availability::api_servers_restart_in_turn,
            security::kubelets_refuse_anonymous_clients,
            security::etcd_refuses_clients_without_its_certificates,
            security::secrets_are_encrypted_in_etcd,
            secrets::keys_are_private_and_authorities_stay_on_masters,
            secrets::no_secret_is_printed_or_logged,
            availability::no_playbook_restarts_etcd_without_a_master_to_spare,
            availability::a_bad_flag_is_undone_although_a_master_missed_the_lock,
            component_files::files_audit_and_sign_in_and_a_broken_one_is_undone,
            windows::a_worker_and_a_master_go_into_maintenance_and_are_off_through_an_up,
            vip::a_floating_address_is_gained_leaves_a_stopped_api_server_and_is_lost,
            availability::a_rolling_reboot_keeps_the_api_and_a_budgeted_deployment_up,
            availability::the_cluster_comes_back_from_a_reboot,
            availability::any_one_master_can_be_off,
            etcd::a_full_etcd_is_reported_and_mended,
            rotation::keys_rotate_under_load_and_an_earlier_backup_restores,
        ],
        Cluster(&FLOATING) => [
            vip::writes_go_on_after_a_power_cut_and_a_killed_keepalived,
            vip::no_write_fails_in_an_upgrade,
            vip::no_write_fails_in_a_reboot_of_all_masters,
            vip::no_write_fails_as_the_holder_rests_leaves_and_joins,
            vip::a_master_that_hears_no_vrrp_is_not_left_holding_it,
        ],
        Cluster(&FLOAT_SIX) => [
            vip::writes_go_on_after_a_power_cut_and_a_killed_keepalived,
            vip::a_floating_address_is_lost_and_gained_with_new_certificates,
        ],
        Cluster(&HISTORY) => [
            histories::a_rehearsal_takes_nothing_from_production,
            histories::an_old_disk_is_given_up_only_by_name_and_its_writes_are_saved,
        ],
        Cluster(&GROW) => [
            growth::a_pool_grows_by_one_then_by_three,
            growth::a_removal_is_complete_even_when_interrupted,
            sources::a_host_that_opentofu_lists_joins_and_a_source_that_loses_it_removes_nothing,
            masters::masters_change_and_no_write_is_lost,
            growth::watch_converges_a_host_that_boots,
            masters::wiped_hosts_are_healed,
            masters::a_replaced_members_old_data_is_set_aside,
            masters::only_the_dead_master_can_go,
            masters::no_empty_etcd_is_ever_started,
        ],
        ClusterUnless(&LEGACY, legacy::lacks_cgroup_v1) => [
            legacy::hyperkube_runs_pods_through_criproxy,
            convergence::a_second_up_changes_nothing,
            networks::the_api_accepts_flannel,
            criproxy::an_upgrade_keeps_within_budgets,
            criproxy::bad_releases_stop_at_the_canary,
            criproxy::a_killed_rollout_is_shown_and_finished,
            criproxy::no_drain_leaves_pods_and_a_rollback_needs_no_source,
            drains::each_obstacle_has_its_flag_and_an_operators_cordon_stays,
            legacy::virtlet_is_accepted_and_placed,
            runtimes::a_pool_moves_to_docker_and_on_to_containerd,
        ],
        Cluster(&UPGRADE) => [
            upgrades::a_failed_minor_is_undone_by_a_restore,
            upgrades::etcd_and_kubernetes_move_up_a_minor_and_lose_no_write,
            runtimes::a_handler_gets_its_runtime_class,
            runtimes::containerd_is_upgraded,
            flaky_ssh::refused_ssh_loses_no_write_and_hides_no_changed_host,
        ],
        Cluster(&PODS) => [
            static_pods::the_cluster_passes_its_check_and_has_an_empty_plan,
            static_pods::a_missing_image_stops_nothing,
            static_pods::a_bad_flag_is_undone,
            static_pods::a_manifest_that_was_edited_by_hand_is_put_back,
            static_pods::a_minor_upgrade_loses_no_write,
            static_pods::a_backup_is_restored,
            static_pods::the_control_plane_becomes_services_and_loses_no_write,
        ],
        Bare(&PODS_ON_ONE) => [static_pods::the_only_master_moves_up_a_minor],
        Cluster(&PULLED) => [
            static_pods::pulled_pods_pass_the_security_check,
            static_pods::the_only_etcd_is_brought_back_from_a_bad_flag,
            static_pods::the_pods_come_back_from_a_reboot_and_a_reset_leaves_none,
        ],
        Cluster(&RECOVER) => [
            recovery::a_named_user_gets_a_short_credential,
            certificates::expired_certificates_are_renewed,
            recovery::a_damaged_backup_changes_nothing,
            recovery::the_last_member_is_backed_up_and_restored_in_place,
            recovery::a_restore_is_undone_by_a_second_restore,
            recovery::destroyed_masters_are_restored_onto_fresh_hosts,
        ],
        ClusterUnless(&DOCKER, runtimes::lacks_cri_dockerd) => [runtimes::cri_dockerd_runs_pods_and_is_upgraded],
    }
}
