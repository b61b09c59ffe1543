"""One job, as each tool is told it: 30 templated files and 3 units a host, restarted when they change."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path

from lab import Lab, Run, script

FILES: dict[str, str] = {f"/etc/job/file-{number:02}.conf": f"file-{number:02}.j2" for number in range(30)}
UNITS: list[str] = [f"job-{number}.service" for number in range(3)]
TEMPLATES: dict[str, str] = FILES | {f"/etc/systemd/system/{unit}": f"{unit}.j2" for unit in UNITS}

Tool = Callable[[], Run]


def text(path: str, host: str) -> str:
    if path in FILES:
        return f"# {path} on {host}\n" + "".join(f"setting_{number} = {host}\n" for number in range(20))
    return f"[Unit]\nDescription=On {host}\n[Service]\nExecStart=/bin/sleep infinity\n[Install]\nWantedBy=multi-user.target\n"


def write_templates(lab: Lab, folder: str, name: str) -> None:
    for path, template in TEMPLATES.items():
        lab.write(f"{folder}/{template}", text(path, f"{{{{ {name} }}}}"))


def peer(tool: str) -> list[Path]:
    programs: Path = Path(script("peers"), "bin")
    return [programs / "python", programs / tool]


def kpush(lab: Lab, hosts: Sequence[str]) -> Tool:
    lab.write_inventory(hosts)
    write_templates(lab, "templates", "host.name")
    files: str = "".join(f"[[files]]\npath = '{path}'\ntemplate = '{name}'\n" for path, name in TEMPLATES.items())
    units: str = "".join(f"[[units]]\nname = '{unit}'\n" for unit in UNITS)
    # No peer watches a unit after starting it, which kpush does for two seconds by default.
    lab.write("playbooks/job.toml", f"gate.hold = '0s'\n{files}{units}")
    return lambda: lab.kpush("up --only job")


def ansible(lab: Lab, hosts: Sequence[str]) -> Tool:
    """With Mitogen, a fork for each host, and no facts."""
    write_templates(lab, "ansible/templates", "inventory_hostname")
    plugins: Path = next(Path(script("peers")).glob("lib/*/site-packages/ansible_mitogen/plugins/strategy"))
    lab.write(
        "ansible.cfg",
        f"[defaults]\nforks = {len(hosts)}\ngathering = explicit\ninterpreter_python = /usr/bin/python3\n"
        f"strategy_plugins = {plugins}\nstrategy = mitogen_linear\nremote_user = root\n"
        f"[ssh_connection]\npipelining = true\nssh_args = {' '.join(lab.ssh_options)}\n",
    )
    lab.write("ansible/hosts", "".join(f"{host} ansible_host={lab.addresses[host]}\n" for host in hosts))
    tasks: list[object] = [
        {"file": {"path": "/etc/job", "state": "directory"}},
        {
            "template": {"src": "{{ item.1 }}", "dest": "{{ item.0 }}", "mode": "0644"},
            "loop": list(TEMPLATES.items()),
            "register": "files",
        },
        {"systemd": {"daemon_reload": True}, "when": "files.changed"},
        {
            "systemd": {"name": "{{ item }}", "enabled": True, "state": "{{ 'restarted' if files.changed else 'started' }}"},
            "loop": UNITS,
        },
    ]
    lab.write("ansible/job.yaml", json.dumps([{"hosts": "all", "tasks": tasks}]))
    words: list[str | Path] = [*peer("ansible-playbook"), "-i", "ansible/hosts", "ansible/job.yaml"]
    return lambda: lab.run(words)


def pyinfra(lab: Lab, hosts: Sequence[str]) -> Tool:
    """All hosts at once, and with -y, which spares it a first pass to look for changes."""
    write_templates(lab, "pyinfra", "host.name")
    ssh: dict[str, str] = {
        "ssh_user": "root",
        "ssh_key": str(lab.folder / "id_ed25519"),
        "ssh_known_hosts_file": str(lab.folder / "known_hosts"),
    }
    lab.write("hosts.py", f"hosts = {[(host, ssh | {'ssh_hostname': lab.addresses[host]}) for host in hosts]}\n")
    lab.write(
        "job.py",
        "from pyinfra.operations import files, systemd\n"
        "from pyinfra.operations.util import any_changed\n"
        "files.directory('/etc/job')\n"
        "written = [files.template(f'pyinfra/{name}', path, mode='644', create_remote_dir=False)\n"
        f"    for path, name in {list(TEMPLATES.items())}]\n"
        "systemd.daemon_reload(_if=any_changed(*written))\n"
        f"for unit in {UNITS}:\n"
        "    systemd.service(unit, restarted=True, _if=any_changed(*written))\n"
        "    systemd.service(unit, enabled=True)\n",
    )
    words: list[str | Path] = [*peer("pyinfra"), "-y", "--parallel", str(len(hosts)), "hosts.py", "job.py"]
    return lambda: lab.run(words)


def salt(lab: Lab, hosts: Sequence[str]) -> Tool:
    """All hosts at once. Its own files stay on the hosts from one run to the next."""
    write_templates(lab, "salt/states", "grains.id")
    folder: Path = lab.home / "salt"
    options: list[str] = [f"UserKnownHostsFile={lab.folder / 'known_hosts'}"]
    master: object = {"root_dir": str(folder), "file_roots": {"base": [str(folder / "states")]}, "ssh_options": options}
    lab.write("salt/master", json.dumps(master))
    login: dict[str, str] = {"user": "root", "priv": str(lab.folder / "id_ed25519")}
    lab.write("salt/roster", json.dumps({host: login | {"host": lab.addresses[host]} for host in hosts}))
    states: dict[str, object] = {
        path: {"file.managed": [{"source": f"salt://{name}"}, {"template": "jinja"}, {"mode": "0644"}, {"makedirs": True}]}
        for path, name in TEMPLATES.items()
    }
    states |= {unit: {"service.running": [{"enable": True}, {"watch": [{"file": "/etc/*"}]}]} for unit in UNITS}
    lab.write("salt/states/job.sls", json.dumps(states))
    words: list[str | Path] = [*peer("salt-ssh"), "-c", folder, "--max-procs", str(len(hosts)), "*", "state.apply", "job"]
    return lambda: lab.run(words)
