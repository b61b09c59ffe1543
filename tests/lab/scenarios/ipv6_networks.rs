//! The pod networks and the hosts' forwarding in clusters that have IPv6.

use serde_json::json;

use super::check::assert_healthy;
use super::networks::{self, dry_run, find};
use super::{families, growth};
use crate::harness::kubectl::text;
use crate::harness::site::Site;

pub fn use_flannel_with_ipv6_first(site: &Site) {
    networks::use_flannel_without_policy(site);
    families::put_ipv6_first(site);
    site.inventory.unset("components.kube-proxy.config.mode");
}

pub fn use_flannels_host_gw(site: &Site) {
    networks::use_flannel_without_policy(site);
    site.inventory.set("network.flannel.backend", r#""host-gw""#);
}

/// The script starts as at boot, beside a link with a dot in its name and one whose owner has made it ignore routers.
pub fn only_links_that_listened_to_routers_go_on_listening(site: &Site) {
    let w1 = site.lab.host("w1");
    let seen = w1.sh("systemctl stop kpush-forwarding; cd /proc/sys/net/ipv6/conf
         ip link add eth0.7 type veth peer name deaf; ip link add veth-of-a-pod type bridge
         echo 0 >all/forwarding; echo 0 >deaf/accept_ra; echo 1 >eth0/accept_ra
         systemctl start kpush-forwarding; ip -6 route show default | grep -o 'proto ra'
         grep . all/forwarding {eth0,eth0.7,deaf,veth-of-a-pod,default}/accept_ra | xargs
         ip link delete deaf; ip link delete veth-of-a-pod");
    let settings = "all/forwarding:1 eth0/accept_ra:2 eth0.7/accept_ra:2 deaf/accept_ra:0 veth-of-a-pod/accept_ra:1 \
                    default/accept_ra:1";
    assert_eq!(seen, format!("proto ra\n{settings}"));

    let state = "ip -6 route show root fd00:10:244::/56 | grep via; ip6tables-save | grep 'comment kpush '";
    let before = w1.sh(state);
    w1.sh("ip -6 route del fd00:10:244::/64; ip -6 route add fd00:10:244:9::/64 via 2001:db8:113::1
           ip6tables -t nat -S POSTROUTING | sed -n '/comment kpush /s/^-A/-D/p' | xargs ip6tables -w -t nat
           systemctl reload kpush-routes");
    assert_eq!(w1.sh(state), before);
}

pub fn the_api_accepts_the_networks_with_ipv6(site: &Site) {
    let (pods, services) = (site.inventory.string("network.pods"), site.inventory.string("network.services"));
    let ranges = [("network.pods", pods.as_str()), ("network.services", services.as_str())];
    let objects = dry_run(site, "flannel", &ranges);
    let variables = &find(&objects, "DaemonSet", "flannel")["spec"]["template"]["spec"]["containers"][0]["env"];
    assert_eq!(text(variables, "/1/valueFrom/fieldRef/fieldPath"), "status.hostIPs");

    for source in networks::calico_manifests(site) {
        let artifact = format!("{{ path = {source:?} }}");
        let objects = dry_run(site, "calico", &[ranges[0], ranges[1], ("artifacts.calico", &artifact)]);
        let cni = text(find(&objects, "ConfigMap", "calico-config"), "/data/cni_network_config");
        assert!(cni.contains(r#""assign_ipv4": "true", "assign_ipv6": "true""#), "{cni}");
        let node = &find(&objects, "DaemonSet", "calico-node")["spec"]["template"]["spec"]["containers"][0];
        for (name, value) in [("CALICO_IPV6POOL_VXLAN", "Always"), ("FELIX_IPV6SUPPORT", "true")] {
            let set = node["env"].as_array().expect("an environment").iter().filter(|each| each["name"] == name);
            assert_eq!(Vec::from_iter(set.map(|each| &each["value"])), [&json!(value)], "{name}");
        }
    }
}

pub fn flannel_tunnels_each_family_on_the_private_network(site: &Site) {
    site.kpush(&format!("add-node {} --pool web", growth::entries(site, &["w2"]))).exits(0);
    assert_healthy(site);
    families::assert_traffic(site);
    site.assert_converged("");
    let w2 = site.lab.host("w2");
    assert!(w2.sh("ip -d link show flannel.1").contains("vxlan id 1 local 198.51.100."));
    assert!(w2.sh("ip -d link show flannel-v6.1").contains(&format!("vxlan id 1 local {} ", w2.node_ip)));

    site.kubectl().await_gone("-n default -l test=families");
    site.kpush("remove-node w2 --yes").exits(0);
    let left = "{ ip -br link; ip -6 route; iptables-save; ip6tables-save; } | grep -iE 'flannel|cni0|244[.:]' || true";
    assert_eq!(w2.sh(left), "");
}

pub fn flannel_routes_ipv6_alone(site: &Site) {
    assert_healthy(site);
    site.assert_converged("");
    let route = site.lab.host("m1").sh("ip -6 route show root fd00:10:244::/56 | grep via");
    assert!(route.contains(&format!("via {} ", site.lab.host("w1").node_ip)), "{route}");
}
