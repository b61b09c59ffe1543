//! The protocol of the provider `command`.

use std::time::Duration;

use futures::future::join_all;

use super::{KEY, Site};

/// A provider that lists the file `listed`, and otherwise runs `script`.
fn site(script: &str) -> Site {
    let site =
        Site::new("provider = 'command'\ncommand = ['sh', 'script']\ndisk = '40GiB'\nimage = '''a \"$(b)\" *'''");
    site.write("script", &format!("[ \"$1\" != list ] || exec cat listed\n{script}"));
    site.write("listed", "[]");
    site
}

#[tokio::test]
async fn create_gets_its_settings_as_variables_and_the_user_data_as_input() {
    let site = site("env | grep ^KPUSH_MACHINE_ | LC_ALL=C sort | cut -c15- >\"$1\"; cat >input");
    site.create("a-1", "m/1").await.unwrap();
    let expected = format!(
        "CPUS=2\nDISK_GIB=40\nIMAGE=a \"$(b)\" *\nMARK=m/1\nMEMORY_MIB=4096\nNAME=a-1\nPUBLIC_KEYS={KEY}\nUSER=kpush\n"
    );
    assert_eq!(site.read("create"), expected);
    assert!(site.read("input").starts_with("#cloud-config\n{"));
}

#[tokio::test]
async fn a_script_is_never_asked_to_touch_a_strangers_machine() {
    let site = site("echo \"$1 $KPUSH_MACHINE_NAME\" >>calls");
    site.write("listed", r#"[{"name": "a-1", "mark": ""}, {"name": "a-2", "mark": "m/2"}]"#);
    assert_eq!(site.list().await.unwrap()[0].mark, None);
    for (name, mark) in [("a-1", "m/1"), ("a-2", "m/1"), ("-a", "m/1"), ("a-3", "m 1")] {
        assert!(site.create(name, mark).await.is_err() && site.delete(name, mark).await.is_err());
    }
    site.delete("a-3", "m/3").await.unwrap();
    site.delete("a-2", "m/2").await.unwrap();
    assert_eq!(site.read("calls"), "delete a-2\n");
}

#[tokio::test]
async fn no_failure_is_an_empty_list() {
    let site = site("");
    for script in ["", "echo '[]'; exit 1", "echo null", "echo '[{}]'", "echo '[] []'"] {
        site.write("script", script);
        assert!(site.list().await.is_err(), "{script}");
    }
}

#[tokio::test]
async fn errors_hold_no_password() {
    let mut site = site("echo \"$PW, $PIN_TOKEN, $URL, marker@3\" >&2; exit 1");
    site.set("PW", "marker\"1");
    site.set("PIN_TOKEN", "ma2");
    site.set("URL", "me:marker%403@vc");
    assert_eq!(site.create("a-1", "m").await.unwrap_err().evidence, ["$PW, $PIN_TOKEN, $URL, $URL"]);
    site.write("listed", r#""marker\"1""#);
    let message = site.list().await.unwrap_err().message;
    assert!(message.contains("\"$PW\"") && !message.contains("marker"), "{message}");
}

#[tokio::test]
async fn a_script_that_hangs_is_ended() {
    let mut site = site("exec sleep 100");
    site.group.machines.timeout = Duration::from_millis(200);
    let error = site.create("a-1", "m").await.unwrap_err();
    assert_eq!(error.message, "a-1: the provider did not finish within 200ms");
}

#[tokio::test]
async fn at_most_ten_machines_are_made_at_once() {
    let site = site("touch at-work.$$; ls | grep -c ^at-work >>counts; sleep 0.2; rm at-work.$$");
    let made = join_all((0..25).map(async |index| site.create(&format!("a-{index}"), "m").await)).await;
    assert!(made.iter().all(Result::is_ok));
    assert!(site.read("counts").lines().all(|count| count.parse::<u8>().unwrap() <= 10));
}
