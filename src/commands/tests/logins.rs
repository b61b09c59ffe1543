//! A login that an earlier kpush stored in a source's URL.

use super::fixture::{Fixture, up};
use crate::probe::RECORD_PATH;

#[tokio::test(start_paused = true)]
async fn a_record_with_a_login_opens_and_the_next_revision_has_none() {
    let mut fixture = Fixture::new(1, 0).installed().await;
    let file = fixture.world.host("m1").files.get_mut(RECORD_PATH).unwrap();
    let mut record: serde_json::Value = serde_json::from_str(&file.text).unwrap();
    record["format"] = 1.into();
    record["components"]["runc"]["previous"] = serde_json::json!({
        "version": "1.0.0", "source": { "url": "https://me:marker@files.example/runc" }, "files": {}
    });
    file.text = record.to_string();

    fixture.run(&up()).await;
    let text = &fixture.world.host("m1").files[RECORD_PATH].text;
    assert!(text.contains("https://files.example/runc") && !text.contains("marker"), "{text}");
}
