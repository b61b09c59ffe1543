//! The playbooks and templates inside the binary.

use include_dir::{Dir, include_dir};

static PLAYBOOKS: Dir<'_> = include_dir!("$CARGO_MANIFEST_DIR/playbooks");
static TEMPLATES: Dir<'_> = include_dir!("$CARGO_MANIFEST_DIR/templates");

/// The script that a master's backup timer runs. It is made of the shell that a run sends to hosts, so that both write
/// backups with the same functions.
const SCHEDULED_BACKUP: &str = concat!(
    "#!/bin/sh\n",
    // Whether a static pod is meant to run shows in its kubelet's unit.
    "{% filter replace('etcd.service', 'kubelet.service' if pod_images else 'etcd.service') %}{% raw %}\n",
    include_str!("../probe/read.sh"),
    include_str!("../host/write.sh"),
    include_str!("../host/recovery.sh"),
    include_str!("../host/scheduled_backup.sh"),
    "{% endraw %}\n{% endfilter %}scheduled_backup \"$@\"\n",
);

/// The script that kube-proxy's unit and the repair service run, made of the shell that removes its rules in a run.
const PROXY_RULES: &str =
    concat!("#!/bin/sh\n{% raw %}\n", include_str!("../components/proxy.sh"), "{% endraw %}\n\"proxy_$1\"\n");

type Named = (&'static str, &'static str);

pub fn playbooks() -> impl Iterator<Item = Named> {
    texts(&PLAYBOOKS).filter_map(|(name, text)| Some((name.strip_suffix(".toml")?, text)))
}

pub fn templates() -> impl Iterator<Item = Named> {
    texts(&TEMPLATES).chain([("kpush-scheduled-backup.sh", SCHEDULED_BACKUP), ("kpush-proxy-rules.sh", PROXY_RULES)])
}

fn texts(folder: &'static Dir<'_>) -> impl Iterator<Item = Named> {
    folder.files().filter_map(|file| Some((file.path().to_str()?, file.contents_utf8()?)))
}
