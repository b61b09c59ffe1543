# A stand-in for Calico's manifest, with only what kpush patches or orders.
apiVersion: apps/v1
kind: DaemonSet
metadata: { name: calico-node, namespace: kube-system }
spec:
  selector:
    matchLabels: { k8s-app: calico-node }
  template:
    metadata:
      labels: { k8s-app: calico-node }
    spec:
      volumes:
        - name: etcd-certs
          secret: { secretName: calico-etcd-secrets, defaultMode: 0400 }
      initContainers:
        - { name: install-cni, image: "quay.io/calico/cni:v0" }
      containers:
        - name: calico-node
          image: quay.io/calico/node:v0
          env:
            - { name: CALICO_IPV4POOL_IPIP, value: Always }
            - { name: IP, value: autodetect }
          readinessProbe:
            exec: { command: [/bin/calico-node, -felix-ready, -bird-ready] }
---
apiVersion: v1
kind: ConfigMap
metadata: { name: calico-config, namespace: kube-system }
data:
  calico_backend: bird
  veth_mtu: "0"
  cni_network_config: '{ "plugins": [{ "mtu": __CNI_MTU__, "ipam": { "type": "calico-ipam" } }] }'
  #etcd: etcd_endpoints: "http://<ETCD_IP>:<ETCD_PORT>"
  #etcd: etcd_ca: ""
  #etcd: etcd_cert: ""
  #etcd: etcd_key: ""
---
apiVersion: v1
kind: Secret
metadata: { name: calico-etcd-secrets, namespace: kube-system }
data:
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: { name: pools.fixture.kpush.test }
spec:
  group: fixture.kpush.test
  scope: Cluster
  names: { kind: Pool, plural: pools }
  versions:
    - { name: v1, served: true, storage: true, schema: { openAPIV3Schema: { type: object } } }
