//! The provider `vsphere`, with the real govc against vcsim, which simulates vCenter and runs no guest.

use std::io::{BufRead as _, BufReader};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use base64::prelude::{BASE64_STANDARD, Engine as _};

use super::{KEY, Site, named_by};

const PASSWORD: &str = "marker w0rd";
const TEMPLATE: &str = "it's [a] \"template\" *";
const HOME: &str = "/DC0/vm/our [own] folder";

struct Vcenter {
    site: Site,
    govc: PathBuf,
    vcsim: Child,
}

impl Drop for Vcenter {
    fn drop(&mut self) {
        // At the end of its input, vcsim removes its files and ends.
        drop(self.vcsim.stdin.take());
        self.vcsim.wait().unwrap();
    }
}

impl Vcenter {
    fn start() -> Option<Self> {
        let (govc, vcsim) = (named_by("KPUSH_TEST_GOVC")?, named_by("KPUSH_TEST_VCSIM")?);
        let mut command = Command::new(vcsim);
        command.args(["-l=127.0.0.1:0", "-stdinexit", "-autostart=false", "-username=me", "-password", PASSWORD]);
        let mut vcsim = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let mut greeting = String::new();
        BufReader::new(vcsim.stdout.as_mut().unwrap()).read_line(&mut greeting).unwrap();
        let (address, _) = greeting.split_once('@').unwrap().1.split_once('/').unwrap();

        let mut site = Site::new("provider = 'vsphere'\nimage = 't'\ncpus = 3\nmemory = '5GiB'\ndisk = '20GiB'");
        site.group.machines.image = Some(TEMPLATE.into());
        site.install("govc", "recording-govc.sh");
        site.set("GOVMOMI_HOME", site.path("home"));
        site.set("GOVC_URL", format!("https://me:marker%20w0rd@{address}/sdk"));
        site.set("GOVC_PASSWORD", PASSWORD);
        site.set("GOVC_INSECURE", "1");
        site.set("GOVC_FOLDER", HOME.replace('[', "\\["));
        site.set("GOVC_RESOURCE_POOL", "/DC0/host/DC0_C0/Resources");
        let vcenter = Self { site, govc, vcsim };
        vcenter.govc(&["folder.create", HOME]);
        vcenter.govc(&["vm.change", "-vm=DC0_H0_VM0", "-annotation=the template's notes", "-name", TEMPLATE]);
        Some(vcenter)
    }

    /// Runs govc as vCenter's administrator might.
    fn govc(&self, words: &[&str]) -> String {
        let output = Command::new(&self.govc).args(words).envs(&self.site.group.machines.env).output().unwrap();
        assert!(output.status.success(), "{words:?}: {}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }

    /// The paths of the machines and folders that kpush could have made.
    fn paths(&self) -> String {
        self.govc(&["find", "-name=a-*", "/"])
    }

    /// Asserts that a-1 is all that there is, and is finished.
    fn assert_finished(&self) {
        assert_eq!(self.paths(), format!("{HOME}/a-1\n"));
        let info = self.govc(&["vm.info", "-e", "a-1"]);
        assert!(["3 vCPU", "5120MB", "poweredOn"].iter().all(|part| info.contains(part)), "{info}");
        let data = info.lines().find_map(|line| line.trim().strip_prefix("guestinfo.userdata:")).unwrap();
        assert!(String::from_utf8(BASE64_STANDARD.decode(data.trim()).unwrap()).unwrap().contains(KEY));
        let disk = self.govc(&["device.info", "-json", "-vm=a-1", "disk-*"]);
        assert!(disk.contains(&(20 << 20).to_string()), "{disk}");
    }
}

#[tokio::test]
async fn two_calls_at_once_make_one_machine() {
    let Some(vcenter) = Vcenter::start() else { return };
    let site = &vcenter.site;
    tokio::try_join!(site.create("a-1", "m/1"), site.create("a-1", "m/1")).unwrap();
    // The disk is not looked at: in vcsim 0.25 two clones of one template share their devices, and spoil each other's.
    assert_eq!(vcenter.paths(), format!("{HOME}/a-1\n"));
    assert_eq!(site.only().await.mark.unwrap(), "m/1");
    assert!(vcenter.govc(&["vm.info", "a-1"]).contains("poweredOn"));
}

#[tokio::test]
async fn a_machine_is_made_found_again_and_deleted() {
    let Some(vcenter) = Vcenter::start() else { return };
    let site = &vcenter.site;
    assert_eq!(site.list().await.unwrap(), []);
    site.create("a-1", "m/1").await.unwrap();
    vcenter.assert_finished();

    // The test stands in for the guest, which reports an address and later its keys.
    vcenter.govc(&["vm.change", "-vm=a-1", "-e=SET.guest.ipAddress=192.0.2.7"]);
    let starting = site.only().await;
    assert_eq!((starting.mark.as_deref(), starting.address), (Some("m/1"), None));
    vcenter.govc(&["vm.change", "-vm=a-1", "-e=guestinfo.kpush.host-keys.a-1=ssh-ed25519 AAAA,ssh-rsa BBBB,"]);
    let up = site.only().await;
    assert_eq!(up.address.as_deref(), Some("192.0.2.7"));
    assert_eq!(up.host_keys.as_deref().unwrap(), ["ssh-ed25519 AAAA", "ssh-rsa BBBB"]);

    // This is what a run leaves that lost a race, and was then killed.
    let staged = "/DC0/vm/a-1.kpush-new/=m~1";
    vcenter.govc(&["folder.create", "/DC0/vm/a-1.kpush-new", staged]);
    vcenter.govc(&["vm.power", "-off", "a-1"]);
    vcenter.govc(&["vm.clone", "-vm=DC0_H0_VM1", "-on=false", "-force", "-folder", staged, "a-1"]);
    assert_eq!(site.only().await.address, None);
    site.create("a-1", "m/1").await.unwrap();
    vcenter.assert_finished();

    vcenter.govc(&["datastore.mkdir", "volumes"]);
    vcenter.govc(&["vm.disk.create", "-vm=a-1", "-name=volumes/claim", "-size=1M"]);
    vcenter.govc(&["object.mv", &format!("{}/a-1", HOME.replace('[', "\\[")), "/DC0/vm"]);
    assert_eq!(site.only().await.id, up.id);
    site.delete("a-1", "m/1").await.unwrap();
    site.delete("a-1", "m/1").await.unwrap();
    assert_eq!(vcenter.paths(), "");
    let files = vcenter.govc(&["datastore.ls", "-R"]);
    assert!(files.contains("claim.vmdk") && !files.contains("a-1.vm"), "{files}");

    let lines = site.read("command-lines");
    assert_eq!(
        lines.lines().find(|line| line.starts_with("device.remove -keep")).unwrap().matches(" disk-").count(),
        1
    );
    assert!(lines.contains("vm.clone") && !lines.contains("marker"));
    let takes_files = vcenter.govc(&["vm.change", "-h"]).contains("path to file");
    assert_eq!(lines.contains(&BASE64_STANDARD.encode("#cloud-confi")), !takes_files);
}

#[tokio::test]
async fn a_half_made_machine_has_its_mark_and_is_finished_or_deleted() {
    let Some(vcenter) = Vcenter::start() else { return };
    let (site, mark) = (&vcenter.site, &"mark/of._-".repeat(25));
    for (broken, is_finished) in
        [("vm.disk.change", true), ("object.mv", true), ("vm.power", true), ("vm.change", false)]
    {
        site.write("broken", broken);
        let error = site.create("a-1", mark).await.unwrap_err();
        assert_eq!(error.message, format!("a-1: govc {broken}: it ended with exit status: 1"));
        assert_eq!(error.evidence, ["refused, with $GOVC_URL and $GOVC_PASSWORD"]);
        site.write("broken", "");

        let half = site.only().await;
        assert_eq!((&*half.name, half.mark.as_ref(), half.address), ("a-1", Some(mark), None));
        assert!(site.create("a-1", "other").await.is_err() && site.delete("a-1", "other").await.is_err());
        if is_finished {
            site.create("a-1", mark).await.unwrap();
            vcenter.assert_finished();
            assert_eq!(site.only().await.id, half.id);
        }
        site.delete("a-1", mark).await.unwrap();
        assert_eq!(vcenter.paths(), "");
    }
}

#[tokio::test]
async fn a_strangers_machine_is_left_alone() {
    let Some(vcenter) = Vcenter::start() else { return };
    let site = &vcenter.site;
    vcenter.govc(&["vm.change", "-vm=DC0_H0_VM1", "-name=a-1"]);
    for mark in [None, Some("m/2")] {
        vcenter.govc(&["vm.change", "-vm=a-1", &format!("-annotation={}", mark.unwrap_or("ask me first"))]);
        assert_eq!(site.only().await.mark.as_deref(), mark);
        for refused in [site.create("a-1", "m/1").await, site.delete("a-1", "m/1").await] {
            assert!(refused.unwrap_err().message.ends_with("so kpush leaves it alone"));
        }
    }
    assert!(
        site.read("command-lines").lines().all(|line| line.starts_with("find") || line.starts_with("object.collect"))
    );
}

#[tokio::test]
async fn wrong_settings_are_errors_and_make_nothing() {
    let Some(mut vcenter) = Vcenter::start() else { return };
    vcenter.site.group.machines.image = Some("DC0_H0_VM*".into());
    assert_eq!(vcenter.site.create("a-1", "m/1").await.unwrap_err().help.unwrap(), "check `image` under `machines`");
    assert_eq!(vcenter.paths(), "");

    let site = &mut vcenter.site;
    site.set("GOVC_FOLDER", "/DC0/vm/absent");
    assert!(site.list().await.unwrap_err().help.unwrap().contains("GOVC_FOLDER"));
    site.set("GOVC_FOLDER", "");
    assert_eq!(site.list().await.unwrap(), []);
    site.set("GOVMOMI_HOME", site.path("no session"));
    site.set("GOVC_PASSWORD", "wrong marker");
    let error = site.list().await.unwrap_err().to_string();
    assert!(error.contains("Login failure") && !error.contains("marker"), "{error}");
}

#[test]
fn a_password_that_breaks_the_url_is_refused_unquoted() {
    let mut site = Site::new("provider = 'vsphere'\nimage = 't'");
    for password in ["marker/1", "marker#1", "marker%zz"] {
        site.set("GOVC_URL", format!("me:{password}@127.0.0.1"));
        assert_eq!(
            site.check().unwrap_err().message,
            "the password in GOVC_URL has a character that a URL cannot hold"
        );
    }
}
