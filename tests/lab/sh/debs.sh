# shellcheck shell=bash
# Stand-ins for upstream's Debian packages: the real programs, under the same package names and at the same paths.

# debs VERSION: prints the folder of kubelet.deb, kubeadm.deb, kubectl.deb and kubernetes-cni.deb.
debs() {
  local kubernetes kubeadm cni
  kubernetes=$(program kubernetes "$1")
  kubeadm=$(program kubeadm "$1")
  cni=$(program cni-plugins "$CNI_VERSION")
  cached "debs-$1" "$(declare -f pack_deb lay_out_kubelet lay_out_kubeadm)" build_debs "$1" "$kubernetes" "$kubeadm" "$cni"
}

build_debs() {
  local out=$1 scratch=$2 version=$3 kubernetes=$4 kubeadm=$5 cni=$6 name
  cd "$scratch" || exit
  install -D -t kubelet/usr/bin "$kubernetes/kubelet"
  install -D -t kubectl/usr/bin "$kubernetes/kubectl"
  install -D -t kubeadm/usr/bin "$kubeadm/kubeadm"
  install -D -t kubernetes-cni/opt/cni/bin "$cni"/*
  mkdir -p {kubelet,kubectl,kubeadm,kubernetes-cni}/DEBIAN kubernetes-cni/etc/cni/net.d
  lay_out_kubelet
  lay_out_kubeadm
  for name in kubelet kubectl kubeadm; do pack_deb "$name" "$version" "$out"; done
  pack_deb kubernetes-cni "$CNI_VERSION" "$out"
}

# pack_deb NAME VERSION OUT
pack_deb() {
  cat >"$1/DEBIAN/control" <<CONTROL
Package: $1
Version: $2-1.1
Architecture: $(dpkg --print-architecture)
Maintainer: The lab <lab@kpush.test>
Description: The lab's stand-in for upstream's $1
CONTROL
  dpkg-deb -Znone --root-owner-group --build "$1" "$3/$1.deb"
}

lay_out_kubelet() {
  mkdir -p kubelet/{etc/{default,kubernetes/manifests},usr/lib/systemd/system,var/lib/kubelet}
  # Upstream's package keeps its empty folders with these, so a real manifests' folder has one.
  touch kubelet/{etc/kubernetes/manifests,var/lib/kubelet}/.kubelet-keep
  echo KUBELET_EXTRA_ARGS= >kubelet/etc/default/kubelet
  echo /etc/default/kubelet >kubelet/DEBIAN/conffiles
  cat >kubelet/usr/lib/systemd/system/kubelet.service <<'UNIT'
[Unit]
Description=The packaged kubelet
Wants=network-online.target
After=network-online.target

[Service]
ExecStart=/usr/bin/kubelet
Restart=always
RestartSec=10
StartLimitInterval=0

[Install]
WantedBy=multi-user.target
UNIT
  # The most that a package may do: a second installation restarts the service.
  install /dev/stdin kubelet/DEBIAN/postinst <<'SCRIPT'
#!/bin/sh -e
systemctl daemon-reload && systemctl --quiet enable kubelet.service
if [ -n "$2" ]; then systemctl restart kubelet.service; fi
SCRIPT
}

lay_out_kubeadm() {
  install -D -m 644 /dev/stdin kubeadm/usr/lib/systemd/system/kubelet.service.d/10-kubeadm.conf <<'UNIT'
[Service]
Environment="KUBELET_KUBECONFIG_ARGS=--bootstrap-kubeconfig=/etc/kubernetes/bootstrap-kubelet.conf --kubeconfig=/etc/kubernetes/kubelet.conf"
Environment="KUBELET_CONFIG_ARGS=--config=/var/lib/kubelet/config.yaml"
EnvironmentFile=-/var/lib/kubelet/kubeadm-flags.env
EnvironmentFile=-/etc/default/kubelet
ExecStart=
ExecStart=/usr/bin/kubelet $KUBELET_KUBECONFIG_ARGS $KUBELET_CONFIG_ARGS $KUBELET_KUBEADM_ARGS $KUBELET_EXTRA_ARGS
UNIT
}
