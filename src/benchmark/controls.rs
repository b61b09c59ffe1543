//! Every control, with the benchmark's number, its test, and what mends it.

use super::Control;
use super::Mend::{self, Default, Hardened, Nothing, Other};
use super::Test::{self, Admits, Api, Flags, Host, Live, Mode, Owner, Refutes};
use super::policies::Level::{Baseline, Restricted};
use super::policies::{default_accounts_are_idle, few_administrators, namespaces_have_policies, not_for_anyone};
use super::rules::Files::{Admin, Certificates, Flag, Kubeconfig, KubeletAuthority, Networks, Pki, PrivateKeys, Unit};
use super::rules::Want::{Among, AtLeast, Has, Is, Lacks, OrUnset, Set, Unset};
use super::rules::{
    audit_log, audit_policy, authorizers, encrypts_secrets, over_tls, own_etcd_authority, proxy_metrics,
    scheduler_profiling,
};
use crate::probe::security::Program::{ApiServer, ControllerManager, Etcd, Kubelet, Proxy, Scheduler};

type Text = &'static str;

/// A control that fails where its test is not met.
const fn control(id: Text, title: Text, test: Test, mend: Mend) -> Control {
    Control { id, title, test, mend, reason: None }
}

/// A control that is left to a person, for this reason, where its test is not met.
const fn judged(id: Text, title: Text, test: Test, mend: Mend, reason: Text) -> Control {
    Control { id, title, test, mend, reason: Some(reason) }
}

/// A control that has no test.
const fn manual(id: Text, title: Text, reason: Text) -> Control {
    judged(id, title, Test::Person, Nothing, reason)
}

const ROOT: Text = "root:root";

const CNI_WRITES: Text = "a network's own pods may write these files, with modes that kpush does not choose";
const WHO_SIGNS_IN: Text = "only you know who holds which credential; an OIDC issuer is the alternative";
const WHO_NEEDS: Text = "only you know who needs which right";
const WORKLOADS: Text = "it depends on what your workloads need";
const OTHER_POLICY: Text = "some workloads need an exception, and a policy engine of your own may do this instead";

const API_CIPHERS: &[Text] = &[
    "TLS_AES_128_GCM_SHA256",
    "TLS_AES_256_GCM_SHA384",
    "TLS_CHACHA20_POLY1305_SHA256",
    "TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256",
    "TLS_ECDHE_ECDSA_WITH_AES_256_GCM_SHA384",
    "TLS_ECDHE_ECDSA_WITH_CHACHA20_POLY1305",
    "TLS_ECDHE_ECDSA_WITH_CHACHA20_POLY1305_SHA256",
    "TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256",
    "TLS_ECDHE_RSA_WITH_AES_256_GCM_SHA384",
    "TLS_ECDHE_RSA_WITH_CHACHA20_POLY1305",
    "TLS_ECDHE_RSA_WITH_CHACHA20_POLY1305_SHA256",
    "TLS_ECDHE_ECDSA_WITH_AES_128_CBC_SHA",
    "TLS_ECDHE_ECDSA_WITH_AES_256_CBC_SHA",
    "TLS_ECDHE_RSA_WITH_AES_128_CBC_SHA",
    "TLS_ECDHE_RSA_WITH_AES_256_CBC_SHA",
];

const KUBELET_CIPHERS: &[Text] = &[
    "TLS_AES_128_GCM_SHA256",
    "TLS_AES_256_GCM_SHA384",
    "TLS_CHACHA20_POLY1305_SHA256",
    "TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256",
    "TLS_ECDHE_ECDSA_WITH_AES_256_GCM_SHA384",
    "TLS_ECDHE_ECDSA_WITH_CHACHA20_POLY1305",
    "TLS_ECDHE_ECDSA_WITH_CHACHA20_POLY1305_SHA256",
    "TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256",
    "TLS_ECDHE_RSA_WITH_AES_256_GCM_SHA384",
    "TLS_ECDHE_RSA_WITH_CHACHA20_POLY1305",
    "TLS_ECDHE_RSA_WITH_CHACHA20_POLY1305_SHA256",
    "TLS_RSA_WITH_AES_128_GCM_SHA256",
    "TLS_RSA_WITH_AES_256_GCM_SHA384",
];

// A row for each control reads better than five lines.
#[rustfmt::skip]
pub const CONTROLS: &[Control] = &[
    // The control plane's files.
    control("1.1.1", "The API server's unit is closed to all but its owner", Mode(ApiServer, Unit, 0o600), Hardened),
    control("1.1.2", "The API server's unit belongs to root", Owner(ApiServer, Unit, ROOT), Default),
    control("1.1.3", "The controller manager's unit is closed to all but its owner", Mode(ControllerManager, Unit, 0o600), Hardened),
    control("1.1.4", "The controller manager's unit belongs to root", Owner(ControllerManager, Unit, ROOT), Default),
    control("1.1.5", "The scheduler's unit is closed to all but its owner", Mode(Scheduler, Unit, 0o600), Hardened),
    control("1.1.6", "The scheduler's unit belongs to root", Owner(Scheduler, Unit, ROOT), Default),
    control("1.1.7", "etcd's unit is closed to all but its owner", Mode(Etcd, Unit, 0o600), Hardened),
    control("1.1.8", "etcd's unit belongs to root", Owner(Etcd, Unit, ROOT), Default),
    judged("1.1.9", "Each CNI configuration is closed to all but its owner", Mode(Kubelet, Networks, 0o600), Hardened, CNI_WRITES),
    judged("1.1.10", "Each CNI configuration belongs to root", Owner(Kubelet, Networks, ROOT), Default, CNI_WRITES),
    control("1.1.11", "etcd's data is closed to all but its owner", Mode(Etcd, Flag("data-dir"), 0o700), Hardened),
    control("1.1.12", "etcd's data belongs to the user etcd", Owner(Etcd, Flag("data-dir"), "etcd:etcd"), Hardened),
    control("1.1.13", "admin.conf is closed to all but its owner", Mode(ApiServer, Admin, 0o600), Default),
    control("1.1.14", "admin.conf belongs to root", Owner(ApiServer, Admin, ROOT), Default),
    control("1.1.15", "The scheduler's kubeconfig is closed to all but its owner", Mode(Scheduler, Kubeconfig, 0o600), Hardened),
    control("1.1.16", "The scheduler's kubeconfig belongs to root", Owner(Scheduler, Kubeconfig, ROOT), Default),
    control("1.1.17", "The controller manager's kubeconfig is closed to all but its owner", Mode(ControllerManager, Kubeconfig, 0o600), Hardened),
    control("1.1.18", "The controller manager's kubeconfig belongs to root", Owner(ControllerManager, Kubeconfig, ROOT), Default),
    control("1.1.19", "Keys and certificates belong to root, or etcd's to etcd", Owner(Kubelet, Pki, ROOT), Default),
    control("1.1.20", "Certificates can be written only by their owner", Mode(Kubelet, Certificates, 0o644), Default),
    control("1.1.21", "Private keys are closed to all but their owner", Mode(Kubelet, PrivateKeys, 0o600), Default),
    // The API server.
    judged("1.2.1", "The API takes no anonymous request", Flags(ApiServer, &["anonymous-auth"], Is("false")), Nothing, "the balancers' health checks are anonymous, and RBAC by default shows such a client only health and version"),
    control("1.2.2", "Nobody signs in with a static token", Flags(ApiServer, &["token-auth-file"], Unset), Other("remove `tokens`, then `kpush up`")),
    judged("1.2.3", "Services cannot claim external addresses", Flags(ApiServer, &["enable-admission-plugins"], Has("DenyServiceExternalIPs")), Hardened, "it would refuse every new Service that has externalIPs"),
    control("1.2.4", "The API server shows kubelets a certificate", Flags(ApiServer, &["kubelet-client-certificate", "kubelet-client-key"], Set), Default),
    control("1.2.5", "The API server verifies kubelets' certificates", Flags(ApiServer, &["kubelet-certificate-authority"], Set), Default),
    control("1.2.6", "No authorizer allows everything", Host(ApiServer, |host, it| authorizers(host, it, &Lacks("AlwaysAllow"))), Default),
    control("1.2.7", "The Node authorizer confines kubelets", Host(ApiServer, |host, it| authorizers(host, it, &Has("Node"))), Default),
    control("1.2.8", "RBAC is among the authorizers", Host(ApiServer, |host, it| authorizers(host, it, &Has("RBAC"))), Default),
    judged("1.2.9", "Floods of events are throttled", Flags(ApiServer, &["enable-admission-plugins"], Has("EventRateLimit")), Hardened, "the plugin is alpha, and needs limits that suit your workloads"),
    control("1.2.10", "The plugin that admits everything is off", Flags(ApiServer, &["enable-admission-plugins"], Lacks("AlwaysAdmit")), Default),
    judged("1.2.11", "Each pod must be able to pull its own image", Flags(ApiServer, &["enable-admission-plugins"], Has("AlwaysPullImages")), Other("set `components.kube-apiserver.flags.enable-admission-plugins` to the plugins above and AlwaysPullImages, as it replaces the whole list"), "no pod could then start from a loaded image, as in an air gap, or while its registry is down"),
    control("1.2.12", "Admission checks pods' service accounts", Flags(ApiServer, &["disable-admission-plugins"], Lacks("ServiceAccount")), Default),
    control("1.2.13", "Nothing is made in a namespace that is being deleted", Flags(ApiServer, &["disable-admission-plugins"], Lacks("NamespaceLifecycle")), Default),
    control("1.2.14", "A kubelet can change only its own node and pods", Flags(ApiServer, &["enable-admission-plugins"], Has("NodeRestriction")), Default),
    control("1.2.15", "The API server serves no profiles", Flags(ApiServer, &["profiling"], Is("false")), Default),
    control("1.2.16", "The API server writes an audit log", Host(ApiServer, audit_log), Hardened),
    control("1.2.17", "Audit logs may stay for 30 days or more", Flags(ApiServer, &["audit-log-maxage"], AtLeast(30)), Hardened),
    control("1.2.18", "Ten or more old audit logs are kept", Flags(ApiServer, &["audit-log-maxbackup"], AtLeast(10)), Hardened),
    control("1.2.19", "An audit log grows to 100 MB or more before it is rotated", Flags(ApiServer, &["audit-log-maxsize"], AtLeast(100)), Hardened),
    manual("1.2.20", "Requests have a fitting time limit", "the default is a minute, and what fits depends on your clients"),
    control("1.2.21", "A deleted service account token stops working", Flags(ApiServer, &["service-account-lookup"], OrUnset("true")), Default),
    control("1.2.22", "Tokens are verified with a key of their own", Flags(ApiServer, &["service-account-key-file"], Set), Default),
    control("1.2.23", "The API server shows etcd a certificate", Flags(ApiServer, &["etcd-certfile", "etcd-keyfile"], Set), Default),
    control("1.2.24", "The API is served with an issued certificate", Flags(ApiServer, &["tls-cert-file", "tls-private-key-file"], Set), Default),
    control("1.2.25", "The API server verifies clients' certificates", Flags(ApiServer, &["client-ca-file"], Set), Default),
    control("1.2.26", "The API server verifies etcd's certificate", Flags(ApiServer, &["etcd-cafile"], Set), Default),
    control("1.2.27", "The API server has keys for data at rest", Flags(ApiServer, &["encryption-provider-config"], Set), Default),
    control("1.2.28", "Secrets are stored under a sound cipher", Host(ApiServer, encrypts_secrets), Other("put secretbox, kms or aescbc first in the masters' encryption.yaml")),
    control("1.2.29", "The API server offers only strong TLS ciphers", Flags(ApiServer, &["tls-cipher-suites"], Among(API_CIPHERS)), Hardened),
    control("1.2.30", "Pods' tokens are not stretched to a year", Flags(ApiServer, &["service-account-extend-token-expiration"], Is("false")), Hardened),
    // The controller manager and the scheduler.
    judged("1.3.1", "Ended pods are cleared at a chosen number", Flags(ControllerManager, &["terminated-pod-gc-threshold"], AtLeast(1)), Hardened, "the default is 12500, and what fits depends on your workloads"),
    control("1.3.2", "The controller manager serves no profiles", Flags(ControllerManager, &["profiling"], Is("false")), Default),
    control("1.3.3", "Each controller has an account of its own", Flags(ControllerManager, &["use-service-account-credentials"], Is("true")), Default),
    control("1.3.4", "The controller manager has the key that signs tokens", Flags(ControllerManager, &["service-account-private-key-file"], Set), Default),
    control("1.3.5", "Pods are given the authority that verifies the API", Flags(ControllerManager, &["root-ca-file"], Set), Default),
    control("1.3.6", "The controller manager can renew kubelets' serving certificates", Flags(ControllerManager, &["feature-gates"], Lacks("RotateKubeletServerCertificate=false")), Default),
    control("1.3.7", "The controller manager listens only on loopback", Flags(ControllerManager, &["bind-address"], Is("127.0.0.1")), Default),
    control("1.4.1", "The scheduler serves no profiles", Host(Scheduler, scheduler_profiling), Default),
    control("1.4.2", "The scheduler listens only on loopback", Flags(Scheduler, &["bind-address"], Is("127.0.0.1")), Default),
    // etcd.
    control("2.1", "etcd serves clients over TLS", Host(Etcd, |_, it| over_tls(it, "client", &["cert-file", "key-file"], &Set)), Default),
    control("2.2", "etcd asks clients for a certificate", Host(Etcd, |_, it| over_tls(it, "client", &["client-cert-auth"], &Is("true"))), Default),
    control("2.3", "etcd signs no certificate of its own for clients", Flags(Etcd, &["auto-tls"], OrUnset("false")), Default),
    control("2.4", "etcd's members talk over TLS", Host(Etcd, |_, it| over_tls(it, "peer", &["peer-cert-file", "peer-key-file"], &Set)), Default),
    control("2.5", "etcd asks other members for a certificate", Host(Etcd, |_, it| over_tls(it, "peer", &["peer-client-cert-auth"], &Is("true"))), Default),
    control("2.6", "etcd signs no certificate of its own for members", Flags(Etcd, &["peer-auto-tls"], OrUnset("false")), Default),
    control("2.7", "etcd trusts another authority than the API does", Host(Etcd, own_etcd_authority), Default),
    // Sign-in and audit.
    manual("3.1.1", "People do not sign in with client certificates", WHO_SIGNS_IN),
    manual("3.1.2", "People do not sign in with service accounts' tokens", WHO_SIGNS_IN),
    manual("3.1.3", "People do not sign in with bootstrap tokens", WHO_SIGNS_IN),
    control("3.2.1", "The API server has an audit policy", Host(ApiServer, audit_policy), Hardened),
    manual("3.2.2", "The audit policy records what matters to you", "read the policy for Secrets, changes to workloads, and exec and proxy requests"),
    // Nodes.
    control("4.1.1", "The kubelet's unit is closed to all but its owner", Mode(Kubelet, Unit, 0o600), Hardened),
    control("4.1.2", "The kubelet's unit belongs to root", Owner(Kubelet, Unit, ROOT), Default),
    control("4.1.3", "kube-proxy's kubeconfig is closed to all but its owner", Mode(Proxy, Kubeconfig, 0o600), Hardened),
    control("4.1.4", "kube-proxy's kubeconfig belongs to root", Owner(Proxy, Kubeconfig, ROOT), Default),
    control("4.1.5", "The kubelet's kubeconfig is closed to all but its owner", Mode(Kubelet, Kubeconfig, 0o600), Hardened),
    control("4.1.6", "The kubelet's kubeconfig belongs to root", Owner(Kubelet, Kubeconfig, ROOT), Default),
    control("4.1.7", "The authority that the kubelet trusts can be written only by its owner", Mode(Kubelet, KubeletAuthority, 0o644), Default),
    control("4.1.8", "The authority that the kubelet trusts belongs to root", Owner(Kubelet, KubeletAuthority, ROOT), Default),
    control("4.1.9", "The kubelet's configuration is closed to all but its owner", Mode(Kubelet, Flag("config"), 0o600), Hardened),
    control("4.1.10", "The kubelet's configuration belongs to root", Owner(Kubelet, Flag("config"), ROOT), Default),
    control("4.2.1", "The kubelet takes no anonymous request", Live(&["authentication.anonymous.enabled"], Is("false")), Default),
    control("4.2.2", "The kubelet asks the API what a client may do", Live(&["authorization.mode"], Is("Webhook")), Default),
    control("4.2.3", "The kubelet verifies clients' certificates", Live(&["authentication.x509.clientCAFile"], Set), Default),
    control("4.2.4", "The kubelet has no port without sign-in", Live(&["readOnlyPort"], OrUnset("0")), Default),
    control("4.2.5", "The kubelet closes idle streams", Live(&["streamingConnectionIdleTimeout"], Lacks("0s")), Default),
    control("4.2.6", "The kubelet makes its own iptables chains", Live(&["makeIPTablesUtilChains"], OrUnset("true")), Default),
    judged("4.2.7", "A node goes by its hostname", Flags(Kubelet, &["hostname-override"], Unset), Nothing, "kpush pins each node's name to the one in its certificates, so that a new hostname cannot break it"),
    control("4.2.8", "The kubelet may report enough events", Live(&["eventRecordQPS"], AtLeast(0)), Default),
    control("4.2.9", "The kubelet serves with an issued certificate", Live(&["tlsCertFile", "tlsPrivateKeyFile"], Set), Default),
    control("4.2.10", "The kubelet renews its client certificate", Live(&["rotateCertificates"], Is("true")), Default),
    judged("4.2.11", "The kubelet renews its serving certificate", Live(&["serverTLSBootstrap"], Is("true")), Nothing, "kpush issues that certificate, since nothing in Kubernetes approves such requests; `kpush certs renew` replaces it"),
    control("4.2.12", "The kubelet offers only strong TLS ciphers", Live(&["tlsCipherSuites"], Among(KUBELET_CIPHERS)), Hardened),
    judged("4.2.13", "A pod cannot use up the host's process ids", Live(&["podPidsLimit"], AtLeast(1)), Hardened, "the limit must suit your workloads"),
    control("4.2.14", "Containers get the runtime's seccomp profile by default", Live(&["seccompDefault"], Is("true")), Hardened),
    manual("4.2.15", "systemd limits the addresses that the kubelet talks to", "IPAddressDeny needs a list of every master, pod range and client of yours"),
    control("4.3.1", "kube-proxy serves metrics only on loopback", Host(Proxy, proxy_metrics), Default),
    // Rights, pods and networks.
    judged("5.1.1", "Only those who need it have cluster-admin", Api(few_administrators), Nothing, WHO_NEEDS),
    judged("5.1.2", "Few can read Secrets", Refutes(|api| not_for_anyone(api, &["get secrets", "list secrets", "watch secrets"])), Other("delete the binding that gives it to everyone"), WHO_NEEDS),
    manual("5.1.3", "Roles name their rights, without wildcards", WHO_NEEDS),
    judged("5.1.4", "Few can make pods", Refutes(|api| not_for_anyone(api, &["create pods"])), Other("delete the binding that gives it to everyone"), WHO_NEEDS),
    judged("5.1.5", "Pods get no token for a namespace's default account", Api(default_accounts_are_idle), Nothing, WORKLOADS),
    manual("5.1.6", "Only pods that call the API have a token", WORKLOADS),
    manual("5.1.7", "People are not in system:masters", "the API keeps no list of issued certificates; kpush's own and admin.conf are in that group, and stay on the masters"),
    manual("5.1.8", "Few can bind, impersonate or escalate", WHO_NEEDS),
    manual("5.1.9", "Few can make PersistentVolumes", WHO_NEEDS),
    manual("5.1.10", "Few can reach kubelets through the API", WHO_NEEDS),
    manual("5.1.11", "Few can approve certificate requests", WHO_NEEDS),
    manual("5.1.12", "Few can change admission webhooks", WHO_NEEDS),
    manual("5.1.13", "Few can issue service accounts' tokens", WHO_NEEDS),
    judged("5.2.1", "Some policy decides which pods are admitted", Admits(Baseline), Hardened, OTHER_POLICY),
    judged("5.2.2", "Privileged containers are refused", Admits(Baseline), Hardened, OTHER_POLICY),
    judged("5.2.3", "Pods cannot see the host's processes", Admits(Baseline), Hardened, OTHER_POLICY),
    judged("5.2.4", "Pods cannot share the host's IPC", Admits(Baseline), Hardened, OTHER_POLICY),
    judged("5.2.5", "Pods cannot join the host's network", Admits(Baseline), Hardened, OTHER_POLICY),
    judged("5.2.6", "Containers cannot gain privileges", Admits(Restricted), Hardened, OTHER_POLICY),
    judged("5.2.7", "Containers cannot run as root", Admits(Restricted), Hardened, OTHER_POLICY),
    judged("5.2.8", "Containers cannot open raw sockets", Admits(Restricted), Hardened, OTHER_POLICY),
    judged("5.2.9", "Containers cannot add capabilities freely", Admits(Restricted), Hardened, OTHER_POLICY),
    judged("5.2.10", "Containers must drop their capabilities", Admits(Restricted), Hardened, OTHER_POLICY),
    judged("5.2.11", "Windows host processes are refused", Admits(Baseline), Hardened, OTHER_POLICY),
    judged("5.2.12", "Pods cannot mount the host's folders", Admits(Baseline), Hardened, OTHER_POLICY),
    judged("5.2.13", "Pods cannot take the host's ports", Admits(Baseline), Hardened, OTHER_POLICY),
    manual("5.3.1", "The pod network enforces NetworkPolicy", "it takes traffic to prove, which plain `kpush check` sends in its stage `policy`"),
    judged("5.3.2", "Each namespace has a NetworkPolicy", Api(namespaces_have_policies), Nothing, WORKLOADS),
    manual("5.4.1", "Pods read Secrets from files, and not from variables", WORKLOADS),
    manual("5.4.2", "A store of secrets outside the cluster was weighed", WORKLOADS),
    manual("5.5.1", "Admission checks where images come from", "it needs a service of yours that knows which images to trust"),
    manual("5.6.1", "Namespaces keep teams and applications apart", WORKLOADS),
    manual("5.6.2", "Pods name a seccomp profile", WORKLOADS),
    manual("5.6.3", "Pods set a security context", WORKLOADS),
    manual("5.6.4", "Nothing runs in the namespace default", WORKLOADS),
];
