//! Fuzzes the files that kpush stores on hosts. Each is read, or else is either damaged or newer, and what is read can
//! be stored and read again with nothing lost.

use std::collections::BTreeMap;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::backup_secrets::BackupSecrets;
use super::record::{self, HIGHEST_COUNT, Membership, Record};
use super::{encryption, tokens};
use crate::fuzz_tests::{Verdict, assert_in_proportion, fuzz};
use crate::pki::keys::{self, Keys};
use crate::probe::reboot::{self, Mark};
use crate::probe::stamp::{self, Stamp};
use crate::probe::{is_damaged, read_stored, to_stored};

macro_rules! stored {
    ($name:literal) => {
        include_str!(concat!("../commands/tests/format-1/", $name, ".json"))
    };
}

/// `value` without its fractions, whose last digit may change on the way through text. kpush itself stores none.
fn exact(value: Value) -> Value {
    match value {
        Value::Number(number) if number.is_f64() => Value::Null,
        Value::Array(items) => items.into_iter().map(exact).collect(),
        Value::Object(keys) => keys.into_iter().map(|(key, value)| (key, exact(value))).collect(),
        other => other,
    }
}

/// Reads a stored file, and asserts all that holds for every kind of them.
fn read<T: Serialize + DeserializeOwned>(input: &[u8], format: u32) -> Option<T> {
    let result = read_stored::<T>("file", input, format);
    let is_newer = result.as_ref().is_err_and(|error| error.message.starts_with("file has format"));
    assert_eq!(is_damaged::<T>(Some(input), format), Verdict::of(&result) == Verdict::Refused && !is_newer);
    // An error never quotes the file, which can hold keys, so it is always short.
    assert!(result.as_ref().err().is_none_or(|error| error.message.len() < 80 && error.evidence.is_empty()));
    let value = result.ok()?;
    let written = json!(value);
    assert_in_proportion(&written, input);
    let again: T = serde_json::from_str(&to_stored(&value)).expect("what was stored cannot be read");
    assert_eq!(exact(json!(again)), exact(written));
    Some(value)
}

/// A record with the keys that format 2 added, and some of a later kpush.
fn record_of_format_2() -> String {
    let mut record: Value = serde_json::from_str(stored!("record")).unwrap();
    let values = json!({ "current": { "0123456789abcdef": "ci" }, "earlier": ["fedcba9876543210"] });
    let added = json!({
        "format": 2, "raised": 1_000_000_000, "reserves": true, "unchecked": ["w1"], "kinds": ["Job.batch"],
        "discarded_epochs": [1_796_090_400], "history": { "tokens": values, "secrets": [["shop/db", values]] },
        "later": { "key": [1, 2] },
    });
    record.as_object_mut().unwrap().extend(added.as_object().unwrap().clone());
    record["hosts"]["m1"]["zone"] = json!("a");
    to_stored(&record)
}

#[test]
fn fuzz_the_record() {
    let samples = [stored!("record").to_owned(), stored!("record-restoring").to_owned(), record_of_format_2()];
    fuzz(
        1000,
        move |damage| damage.one_of(&samples),
        |input| {
            let Some(record) = read::<Record>(input, record::FORMAT) else { return Verdict::Refused };
            assert_in_proportion(&record, input);
            assert!(record.revision.max(record.raised) <= HIGHEST_COUNT);
            if let Some(later) = serde_json::from_slice::<Value>(input).unwrap().get("later") {
                assert_eq!(json!(record)["later"], *later);
            }
            Verdict::Accepted
        },
    );
}

#[test]
fn fuzz_the_other_stored_files() {
    let restoring = BackupSecrets { tokens: TOKENS.to_owned(), encryption: Some(ENCRYPTION.to_owned()) }.to_stored();
    let samples = [stored!("keys"), stored!("membership-restored"), stored!("stamp"), stored!("reboot"), &restoring];
    let samples = samples.map(str::to_owned);
    fuzz(
        2500,
        move |damage| damage.one_of(&samples),
        |input| {
            let stamp = read::<Stamp>(input, stamp::FORMAT);
            // A damaged stamp must never stop a run.
            match Stamp::read("file", input) {
                Ok(lenient) => assert_eq!(lenient, stamp.clone().unwrap_or(Stamp::proven(Default::default()))),
                Err(error) => assert!(error.message.starts_with("file has format"), "{error}"),
            }
            let accepted = [
                stamp.is_some(),
                read::<Keys>(input, keys::FORMAT).is_some(),
                read::<Membership>(input, record::MEMBERSHIP_FORMAT).is_some(),
                read::<Mark>(input, reboot::FORMAT).is_some(),
                read::<BackupSecrets>(input, 1).is_some(),
            ];
            Verdict::accepted_if(accepted.contains(&true))
        },
    );
}

const TOKENS: &str = "0123abcd,deploy,ci,\"deployers,viewers\"\n4567ef01,prometheus,metrics\n";

const ENCRYPTION: &str = "apiVersion: apiserver.config.k8s.io/v1
kind: EncryptionConfiguration
resources:
- resources: [secrets, '*.shop.test']
  providers:
  - aescbc:
      keys:
      - { name: key1, secret: MDEyMzQ1Njc4OWFiY2RlZg== }
  - kms: { apiVersion: v2, name: vault, endpoint: 'unix:///run/kms.sock' }
  - identity: {}
";

#[test]
fn fuzz_the_token_file() {
    fuzz(
        5000,
        |damage| damage.apply(TOKENS),
        |input| {
            // The API server's own reader drops carriage returns too.
            let text = String::from_utf8_lossy(input).replace('\r', "");
            let merged = BackupSecrets::gather([&text, TOKENS].into_iter(), std::iter::empty());
            assert!(merged.tokens.len() <= text.len() + 1 + TOKENS.len());
            let mut first = BTreeMap::new();
            for (name, token) in tokens::rows(&text).chain(tokens::rows(TOKENS)) {
                first.entry(name).or_insert(token);
            }
            assert_eq!(tokens::rows(&merged.tokens).count(), first.len());
            assert_eq!(BTreeMap::from_iter(tokens::rows(&merged.tokens)), first);
            Verdict::accepted_if(tokens::rows(&text).count() >= 2)
        },
    );
}

#[test]
fn fuzz_the_encryption_file() {
    let as_json = to_stored(&serde_saphyr::from_str::<Value>(ENCRYPTION).unwrap());
    let samples = [ENCRYPTION.to_owned(), as_json];
    let other = ENCRYPTION.replace("MDEy", "OTg3");
    fuzz(
        400,
        move |damage| damage.one_of(&samples),
        move |input| {
            let text = String::from_utf8_lossy(input);
            let is_readable = encryption::is_readable(&text);
            assert_eq!(encryption::merge([&*text].into_iter()).as_deref(), is_readable.then_some(&*text));
            // Whatever one master's file has become, merging loses no key of another's.
            let merged = encryption::merge([&*text, &other].into_iter()).unwrap();
            assert!(merged.contains("OTg3MzQ1Njc4OWFiY2RlZg=="), "{merged}");
            assert_in_proportion(&merged.split_whitespace().collect::<String>(), input);
            Verdict::accepted_if(is_readable)
        },
    );
}
