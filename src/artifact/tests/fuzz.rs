//! Fuzzes bundles. One that opens has every file that its index names, and can be written again with nothing lost.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use serde_json::{Value, json};

use crate::artifact::bundle::{self, Bundle, Index};
use crate::artifact::cache::Cache;
use crate::fuzz_tests::archive::{self, Member};
use crate::fuzz_tests::{Verdict, assert_in_proportion, fuzz};
use crate::names::{Blob, Digest};

const FILES: [&str; 3] = ["\x7fELF runc 1.5.1", "the archive of registry.k8s.io/pause:3.10.1", "kind: ConfigMap\n"];

/// The members of a bundle with an artifact, an image and a local file, as kpush writes it.
fn sample(folder: &Path) -> Vec<Member> {
    let [runc, image, file] = FILES.map(|text| Blob { digest: Digest::of(text), size: text.len() as u64 });
    let index = json!({
        "artifacts": [{
            "artifact": "runc", "version": "1.5.1", "source": "upstream", "arch": "amd64",
            "files": { "runc": { "sha256": runc.digest, "size": runc.size, "from": Digest::of("an archive") } },
        }],
        "images": [{ "image": "registry.k8s.io/pause:3.10.1", "arch": "arm64", "manifest": file, "archive": image }],
        "files": [{ "path": "addons/shop.yaml", "content": file, "images": ["docker.io/library/shop:1"] }],
        "packages": { "apt": ["conntrack", "iptables"], "dnf": ["conntrack-tools"] },
    });
    let source = |text: &str| {
        let path = folder.join(Digest::of(text).as_str());
        fs::write(&path, text).unwrap();
        (Digest::of(text), path)
    };
    let out = folder.join("sample");
    bundle::write(&out, &serde_json::from_value(index).unwrap(), &FILES.map(source).into()).unwrap();
    archive::members(&fs::read(out).unwrap())
}

/// Gives a changed file its new name and its new entries in the index, and the index its new digest.
fn mend(members: &mut [Member], changed: usize) {
    let (name, content) = &mut members[changed];
    if let Some(old) = name.strip_prefix("sha256/").map(str::to_owned) {
        let new = Blob { digest: Digest::of(&content), size: content.len() as u64 };
        *name = format!("sha256/{}", new.digest);
        let mut index: Value = serde_json::from_slice(&members[0].1).unwrap();
        for (place, key) in
            [("/artifacts/0/files/runc", "sha256"), ("/images/0/archive", "digest"), ("/files/0/content", "digest")]
        {
            if let Some(entry) = index.pointer_mut(place).filter(|entry| entry[key] == old) {
                entry[key] = json!(new.digest);
                entry["size"] = json!(new.size);
            }
        }
        members[0].1 = index.to_string().into_bytes();
    }
    members[1].1 = format!("{}  bundle.json\n", Digest::of(&members[0].1)).into_bytes();
}

fn promised(index: &Index) -> Vec<Blob> {
    let pinned = index.artifacts.iter().flat_map(|artifact| artifact.files.values()).map(|file| file.blob());
    let images = index.images.iter().map(|image| image.archive.clone());
    pinned.chain(images).chain(index.files.iter().map(|file| file.content.clone())).collect()
}

#[test]
fn fuzz_bundles() {
    let folder = tempfile::tempdir().unwrap();
    let members = sample(folder.path());
    fuzz(
        600,
        move |damage| archive::damaged(damage, members.clone(), mend),
        move |input| {
            let scratch = tempfile::tempdir_in(&folder).unwrap();
            let [path, copy, cache] = ["bundle", "copy", "cache"].map(|name| scratch.path().join(name));
            fs::write(&path, input).unwrap();
            let (index, opened) = (bundle::index(&path), Bundle::open(&path));
            if let Ok(bundle) = &opened {
                assert_eq!(index.as_ref(), Ok(&bundle.index));
                assert_in_proportion(&bundle.index, input);
                let (cache, mut sources) = (Cache::new(Some(cache)), BTreeMap::new());
                for blob in promised(&bundle.index) {
                    let item = bundle.extract(&blob.digest, &cache).unwrap();
                    let content = fs::read(&item.path).unwrap();
                    assert_eq!(Blob { digest: Digest::of(&content), size: content.len() as u64 }, blob);
                    assert!(content.len() < input.len());
                    sources.insert(blob.digest, item.path);
                }
                // Writing waits for the disk, so only some cases do it.
                if Digest::of(input).as_str().starts_with(['0', '1']) {
                    bundle::write(&copy, &bundle.index, &sources).unwrap();
                    assert_eq!(Bundle::open(&copy).unwrap().index, bundle.index);
                }
            }
            Verdict::of(&opened)
        },
    );
}
