"""The two installers of the race, each with the same three jobs."""

import gzip
import shutil
import tarfile
from collections.abc import Sequence
from io import BytesIO
from pathlib import Path
from typing import Protocol

from lab import HERE, Lab, Run, script

OLD: str = "1.33.4"
NEW: str = "1.34.3"
ETCD: str = "3.5.16"
CNI: str = "1.3.0"

SETTINGS: dict[str, str] = {
    "etc/sysctl.d/k8s.conf": "net.ipv4.ip_forward = 1\n",
    "etc/cni/net.d/.keep": "",
    "etc/containerd/config.toml": """version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "kpush.test/pause:lab"
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
options.SystemdCgroup = true
""",
    "etc/systemd/system/kubelet.service": """[Service]
EnvironmentFile=-/var/lib/kubelet/kubeadm-flags.env
ExecStart=/usr/bin/kubelet --config=/var/lib/kubelet/config.yaml --kubeconfig=/etc/kubernetes/kubelet.conf \\
  --bootstrap-kubeconfig=/etc/kubernetes/bootstrap-kubelet.conf $KUBELET_KUBEADM_ARGS
Restart=always
RestartSec=2
[Install]
WantedBy=multi-user.target
""",
}


class Installer(Protocol):
    name: str

    def install(self, hosts: Sequence[str], version: str) -> Run: ...

    def add(self, hosts: Sequence[str], new: str) -> Run: ...

    def upgrade(self, hosts: Sequence[str]) -> Run: ...


class Kpush:
    """With every default, so each job ends with the test of the pod network."""

    name: str = "kpush"

    def __init__(self, lab: Lab, settings: str = "") -> None:
        self.lab: Lab = lab
        self.settings: str = settings
        self.programs: dict[str, str] = {version: script("program", "kubernetes", version) for version in (OLD, NEW)}

    def install(self, hosts: Sequence[str], version: str) -> Run:
        self.lab.write_inventory(hosts, self.settings)
        text: str = (self.lab.home / "kpush.toml").read_text()
        text = text.replace(self.programs[NEW], self.programs[version]).replace(f'"{NEW}"', f'"{version}"')
        self.lab.write("kpush.toml", text)
        (self.lab.home / "kpush.lock").unlink(missing_ok=True)
        return self.lab.kpush("up --timings")

    def add(self, hosts: Sequence[str], new: str) -> Run:
        return self.lab.kpush(f"add-node {new}={self.lab.addresses[new]} --pool web --timings")

    def upgrade(self, hosts: Sequence[str]) -> Run:
        return self.lab.kpush(f"upgrade kubernetes --to {NEW} --from {self.programs[NEW]} --yes --timings")


class Kubeadm:
    """By kubeadm.sh. Its archives are made beforehand, and compressed too, which is not timed."""

    name: str = "kubeadm"

    def __init__(self, lab: Lab) -> None:
        self.lab: Lab = lab
        self.compresses: bool = False
        for version in OLD, NEW:
            pack(lab.home / version, version)

    def install(self, hosts: Sequence[str], version: str) -> Run:
        return self.run("install", version, hosts)

    def add(self, hosts: Sequence[str], new: str) -> Run:
        return self.run("add", NEW, hosts, self.lab.addresses[new])

    def upgrade(self, hosts: Sequence[str]) -> Run:
        return self.run("upgrade", NEW, hosts)

    def run(self, job: str, version: str, hosts: Sequence[str], new: str = "") -> Run:
        def listed(kind: str) -> str:
            return " ".join(self.lab.addresses[host] for host in hosts if host.startswith(kind))

        packed: str = ".gz" if self.compresses else ""
        values: list[str] = [f"MASTERS={listed('m')}", f"WORKERS={listed('w')}", f"NEW={new}", f"PACKED={packed}"]
        return self.lab.run(["env", *values, f"ETCD={ETCD}", HERE / "kubeadm.sh", job, version, *self.lab.ssh_options])


def pack(folder: Path, version: str) -> None:
    folder.mkdir()
    kubernetes, kubeadm = (Path(script("program", name, version)) for name in ("kubernetes", "kubeadm"))
    plugins: Path = Path(script("program", "cni-plugins", CNI))
    archives: dict[str, tuple[str, list[Path]]] = {
        "programs": ("usr/bin", [kubeadm / "kubeadm", kubernetes / "kubelet"]),
        "kubectl": ("usr/bin", [kubernetes / "kubectl"]),
        "plugins": ("opt/cni/bin", [plugins / name for name in ("bridge", "host-local", "loopback", "portmap")]),
    }
    for name, (place, programs) in archives.items():
        with tarfile.open(folder / f"{name}.tar", "w") as archive:
            for program in programs:
                archive.add(program, f"{place}/{program.name}")
    with tarfile.open(folder / "settings.tar", "w") as archive:
        for path, text in SETTINGS.items():
            entry: tarfile.TarInfo = tarfile.TarInfo(path)
            entry.size = len(text)
            archive.addfile(entry, BytesIO(text.encode()))
    plane: Path = Path(script("control-plane", version, ETCD))
    for images in plane, plane.with_name("kube-proxy.tar"), Path(script("images")):
        (folder / images.name).symlink_to(images)
    for plain in list(folder.glob("*.tar")):
        with plain.open("rb") as source, gzip.open(f"{plain}.gz", "wb", compresslevel=6) as packed:
            shutil.copyfileobj(source, packed, 1 << 20)
