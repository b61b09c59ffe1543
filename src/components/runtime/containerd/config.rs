//! Converts containerd's configuration from version 2, in which the template and operators write it, to the newest
//! version that the installed release reads.
//!
//! containerd 2 would convert the file by itself, but then refuses or misreads a drop-in of its own version.

use semver::Version;
use serde_json::{Map, Value, json};

use crate::inventory::overlay;

pub const CRI: &str = "io.containerd.grpc.v1.cri";
pub const IMAGES: &str = "io.containerd.cri.v1.images";
pub const RUNTIME: &str = "io.containerd.cri.v1.runtime";

/// The keys that stay under [`CRI`] in version 3. A key that is neither here nor in `IMAGE_KEYS` moves to [`RUNTIME`].
const SERVER_KEYS: [&str; 6] = [
    "disable_tcp_service",
    "enable_tls_streaming",
    "stream_idle_timeout",
    "stream_server_address",
    "stream_server_port",
    "x509_key_pair_streaming",
];

/// The keys that move from [`CRI`] to [`IMAGES`], each as its old path and its new one.
const IMAGE_KEYS: [(&str, &str); 10] = [
    ("containerd/disable_snapshot_annotations", "disable_snapshot_annotations"),
    ("containerd/discard_unpacked_layers", "discard_unpacked_layers"),
    ("containerd/snapshotter", "snapshotter"),
    ("image_decryption", "image_decryption"),
    ("image_pull_progress_timeout", "image_pull_progress_timeout"),
    ("image_pull_with_sync_fs", "image_pull_with_sync_fs"),
    ("max_concurrent_downloads", "max_concurrent_downloads"),
    ("registry", "registry"),
    ("sandbox_image", "pinned_images/sandbox"),
    ("stats_collect_period", "stats_collect_period"),
];

/// The tables that version 4 has moved. They are not converted, so a file that has one stays at version 3.
const SERVER_TABLES: [&str; 4] = ["debug", "grpc", "metrics", "ttrpc"];

/// The first release that reads this version of the file, which stands in for a release that kpush does not know.
pub fn first_release_with(version: u8) -> Version {
    match version {
        ..=2 => Version::new(1, 3, 0),
        3 => Version::new(2, 0, 0),
        4.. => Version::new(2, 3, 0),
    }
}

/// `text` converted for this release of containerd. It is unchanged for containerd 1, or if it is not in version 2.
pub fn in_version_of(release: &Version, text: &str) -> Result<String, String> {
    let mut file: Value = toml::from_str(text).map_err(|error| error.to_string())?;
    if release.major < 2 || file["version"] != 2 {
        return Ok(text.to_owned());
    }
    let takes_4 = (release.major, release.minor) >= (2, 3) && SERVER_TABLES.iter().all(|key| file.get(key).is_none());
    let mut new = json!({ "version": if takes_4 { 4 } else { 3 } });
    let mut put = |path: &str, value: Option<Value>| {
        let nest = |inner, key: &str| Value::from(Map::from_iter([(key.to_owned(), inner)]));
        value.into_iter().for_each(|value| overlay(&mut new, path.rsplit('/').fold(value, nest)));
    };

    put(
        "plugins/io.containerd.monitor.container.v1.restart",
        take(&mut file, "plugins/io.containerd.internal.v1.restart"),
    );
    let mut cri = take(&mut file, &format!("plugins/{CRI}")).unwrap_or_else(|| json!({}));
    SERVER_KEYS.iter().for_each(|key| put(&format!("plugins/{CRI}/{key}"), take(&mut cri, key)));
    IMAGE_KEYS.iter().for_each(|(old, new)| put(&format!("plugins/{IMAGES}/{new}"), take(&mut cri, old)));
    if (release.major, release.minor) >= (2, 1) {
        let folder = take(&mut cri, "cni/bin_dir").filter(|_| cri["cni"]["bin_dirs"].is_null());
        put(&format!("plugins/{RUNTIME}/cni/bin_dirs"), folder.map(|folder| json!([folder])));
    }
    let handlers = cri.pointer_mut("/containerd/runtimes").and_then(Value::as_object_mut);
    for handler in handlers.into_iter().flat_map(Map::values_mut) {
        if let Some(mode) = take(handler, "sandbox_mode") {
            handler["sandboxer"] = mode;
        }
    }
    put(&format!("plugins/{RUNTIME}"), Some(cri));

    // The rest of the file goes on top, so that what an operator wrote under a new name outranks what was moved there.
    take(&mut file, "version");
    overlay(&mut new, file);
    toml::to_string(&new).map_err(|error| error.to_string())
}

fn take(table: &mut Value, path: &str) -> Option<Value> {
    match path.split_once('/') {
        Some((key, rest)) => take(table.get_mut(key)?, rest),
        None => table.as_object_mut()?.remove(path),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const OLD: &str = r#"version = 2
        root = "/srv"
        plugins."io.containerd.cri.v1.images".max_concurrent_downloads = 9
        [plugins."io.containerd.grpc.v1.cri"]
        sandbox_image = "pause"
        stream_server_port = "7"
        max_concurrent_downloads = 1
        enable_cdi = true
        cni.bin_dir = "/bin"
        containerd = { snapshotter = "zfs", runtimes.kata.sandbox_mode = "shim" }
    "#;

    fn converted(release: &str, text: &str) -> Value {
        toml::from_str(&in_version_of(&release.parse().unwrap(), text).unwrap()).unwrap()
    }

    #[test]
    fn each_key_goes_where_containerd_2_reads_it() {
        let plugins = json!({
            CRI: { "stream_server_port": "7" },
            IMAGES: { "max_concurrent_downloads": 9, "pinned_images": { "sandbox": "pause" }, "snapshotter": "zfs" },
            RUNTIME: {
                "cni": { "bin_dirs": ["/bin"] },
                "containerd": { "runtimes": { "kata": { "sandboxer": "shim" } } },
                "enable_cdi": true,
            },
        });
        assert_eq!(converted("2.3.4", OLD), json!({ "version": 4, "root": "/srv", "plugins": plugins }));
        assert_eq!(converted("2.0.0", OLD)["plugins"][RUNTIME]["cni"], json!({ "bin_dir": "/bin" }));
    }

    #[test]
    fn the_version_is_the_newest_that_reads_all_of_the_file() {
        let with_metrics = format!("{OLD}[metrics]\naddress = ':1338'");
        let versions = [("1.7.34", OLD), ("2.2.0", OLD), ("2.3.4", &with_metrics), ("3.0.0", OLD)];
        assert_eq!(versions.map(|(release, text)| converted(release, text)["version"].clone()), [2, 3, 3, 4]);
    }
}
