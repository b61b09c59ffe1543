//! kube-proxy's modes, of which a host has the rules of exactly one, and the CNI plugins that an inventory adds.

use serde_json::json;

use super::{families, growth, workload};
use crate::harness::command::Outcome;
use crate::harness::kubectl::text;
use crate::harness::lab::Host;
use crate::harness::site::Site;
use crate::harness::wait;

const MODE: &str = "components.kube-proxy.config.mode";

/// The kinds of rules for Services that the host has, such as `ip6tables` or `table ip kube-proxy`.
pub fn rules(host: &Host) -> String {
    host.sh(
        r"for tables in iptables ip6tables; do
            if [[ $($tables-save | grep -vE 'KUBE-(FIREWALL|KUBELET-CANARY|IPTABLES-HINT)') == *KUBE-* ]]; then echo $tables; fi
          done
          nft list tables | grep kube-proxy | sort || true
          if [[ $(iptables-save; ip6tables-save) == *kpush-services* ]]; then echo forwarding; fi
          ip -br link | grep -o kube-ipvs0 || true",
    )
    .replace('\n', ", ")
}

const IPTABLES: &str = "iptables, ip6tables";
const NFTABLES: &str = "table ip kube-proxy, table ip6 kube-proxy, forwarding";

#[track_caller]
fn await_rules(site: &Site, expected: &str) {
    for host in growth::listed(site) {
        wait::until_equal(&format!("{} has one mode's rules", host.name), expected, || Ok(rules(host)));
    }
}

fn switch(site: &Site, mode: &str) {
    site.inventory.set(MODE, &format!("{mode:?}"));
    site.kpush("up --yes").exits(0);
    await_rules(site, if mode == "nftables" { NFTABLES } else { IPTABLES });
}

/// A client outside reaches m1's own network through a NodePort of w1, which neither pod range's rules let through.
fn assert_node_ports_are_forwarded(site: &Site) {
    let (kubectl, w1) = (site.kubectl(), site.lab.host("w1"));
    let metadata = json!({ "name": "on-host", "namespace": "default", "labels": { "app": "on-host" } });
    let mut spec = workload::web_server(site);
    (spec["nodeName"], spec["hostNetwork"]) = (json!("m1"), json!(true));
    kubectl.apply(&json!({ "apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec }));
    let spec = json!({
        "type": "NodePort",
        "ipFamilyPolicy": "RequireDualStack",
        "selector": { "app": "on-host" },
        "ports": [{ "port": 8080, "nodePort": 30080 }],
    });
    kubectl.apply(&json!({ "apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": spec }));
    w1.sh("iptables -w -P FORWARD DROP; ip6tables -w -P FORWARD DROP");
    for family in ["--ipv4", "--ipv6"] {
        let url = format!("http://{}:30080/", families::bracketed(&site.lab.call("address", &["w1", family])));
        wait::until_equal(&format!("{url} answers"), "m1", || {
            let mut curl = site.lab.operator(5, &site.home, "curl");
            Outcome::of("curl", curl.args(["-sSgm2", &url])).result()
        });
    }
    kubectl.attempt("delete -n default pods,services -l app=on-host --wait=false").exits(0);
}

/// It leaves the cluster in the mode nftables, and w1 with a FORWARD policy of DROP.
pub fn nftables_takes_over_and_plugins_are_added(site: &Site) {
    await_rules(site, IPTABLES);
    let w1 = site.lab.host("w1");
    let undisturbed = || {
        let pods = site.kubectl().list("pods -n kube-system -l k8s-app=kube-dns").expect("CoreDNS's pods");
        let containers = pods.iter().map(|pod| text(pod, "/status/containerStatuses/0/containerID").to_owned());
        Vec::from_iter(containers.chain(["containerd", "kubelet"].map(|unit| w1.property(unit, "InvocationID"))))
    };
    let before = undisturbed();
    site.inventory.set("network.cni_plugins", r#"["macvlan", "tuning"]"#);
    switch(site, "nftables");
    assert_eq!(undisturbed(), before);
    assert_node_ports_are_forwarded(site);
    families::assert_traffic(site);

    let link = w1.sh(
        r#"ip netns add extra; trap 'ip netns delete extra' EXIT
           export CNI_COMMAND=ADD CNI_CONTAINERID=extra CNI_NETNS=/run/netns/extra CNI_IFNAME=net1 CNI_PATH=/opt/cni/bin
           made=$(/opt/cni/bin/macvlan <<<'{"cniVersion":"1.0.0","name":"extra","type":"macvlan","master":"eth0","ipam":{}}')
           /opt/cni/bin/tuning <<<'{"cniVersion":"1.0.0","name":"extra","type":"tuning","mtu":1400,"prevResult":'"$made}"
           ip -d -n extra link show net1"#,
    );
    assert!(link.contains("mtu 1400") && link.contains("macvlan mode bridge"), "{link}");
    site.assert_converged("");
}

pub fn no_way_between_modes_leaves_old_rules(site: &Site) {
    let w1 = site.lab.host("w1");
    switch(site, "nftables");
    w1.sh("nft flush ruleset");
    await_rules(site, NFTABLES);
    families::assert_traffic(site);
    site.kpush("diagnose --out ../diagnosis.tar.gz").exits(0);
    let archive = site.lab.folder.join("diagnosis.tar.gz");
    assert!(site.lab.call("run", &["tar", "-xzOf", &archive.to_string_lossy()]).contains("table ip6 kube-proxy {"));

    site.inventory.unset("network.cni_plugins");
    switch(site, "iptables");
    assert!(!w1.exists("/opt/cni/bin/macvlan"));

    // sshd has this port, so kube-proxy writes the new mode's rules and then fails its gate.
    let inventory = site.inventory.text();
    site.inventory.set(MODE, r#""nftables""#);
    site.inventory.set("components.kube-proxy.config.healthzBindAddress", r#""127.0.0.1:22""#);
    site.inventory.set("rollout.gate_timeout", r#""10s""#);
    site.kpush("up --yes --limit w1").exits(1);
    assert!(w1.sh("journalctl -u kube-proxy --since -1min").contains("127.0.0.1:22"));
    await_rules(site, IPTABLES);
    site.inventory.write("kpush.toml", &inventory);
    site.assert_converged("");

    site.inventory.set(MODE, r#""nftables""#);
    let run = site.kpush_in_background("up --yes --limit w1");
    w1.sh("until grep -q 'mode: nftables' /etc/kubernetes/kube-proxy.yaml; do sleep 0.02; done");
    run.kill();
    site.inventory.set(MODE, r#""iptables""#);
    wait::until("the killed run's lock has lapsed", || site.kpush("up --yes").result());
    await_rules(site, IPTABLES);

    // Without IPVS in the kernel, a bridge and two chains stand in for what that mode leaves.
    w1.sh(
        "ip link add kube-ipvs0 type bridge
         for tables in iptables ip6tables; do
           $tables -w -t nat -N KUBE-LOAD-BALANCER; $tables -w -N KUBE-IPVS-FILTER; $tables -w -A INPUT -j KUBE-IPVS-FILTER
           $tables -w -N KUBE-ROUTER-INPUT
         done
         systemctl restart kube-proxy",
    );
    await_rules(site, IPTABLES);
    assert_eq!(w1.sh("{ iptables-save; ip6tables-save; } | grep -E 'IPVS|LOAD-BALANCER' || true"), "");
    w1.sh("iptables -w -X KUBE-ROUTER-INPUT; ip6tables -w -X KUBE-ROUTER-INPUT");
    if !w1.exists("/proc/net/ip_vs") {
        site.inventory.set(MODE, r#""ipvs""#);
        site.kpush("up --yes").exits(1).says(&["its kernel cannot load ip_vs"]);
    }
    site.inventory.unset(MODE);
    families::assert_traffic(site);
    site.assert_converged("");
}
