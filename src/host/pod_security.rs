//! The request in which the API says which pods' templates the level `restricted` would refuse, and why.

use serde_json::{Value, json};

use crate::error::{Error, Result};
use crate::probe::READ_SH;

const VIOLATION: &str = r#"would violate PodSecurity \"restricted:latest\": "#;

/// The script, and its standard input. The first template is one that must be refused, since an API that judges nothing
/// would otherwise seem to accept all.
pub fn request(templates: &[Value]) -> (String, String) {
    let control = json!({ "spec": { "hostPID": true, "containers": [{ "name": "control", "image": "none" }] } });
    let line = |template: &Value| format!("{}\n", json!({ "metadata": { "name": "trial" }, "template": template }));
    let input = [&control].into_iter().chain(templates).map(line).collect();
    (format!("{READ_SH}{}judge_templates\n", include_str!("pod_security.sh")), input)
}

/// For each of the `count` templates, why it is refused, or None if it is not.
pub fn verdicts(output: &[u8], count: usize) -> Result<Vec<Option<String>>> {
    let output = String::from_utf8_lossy(output);
    let mut answers = output.split("\n@@answer\n").skip(1).map(verdict);
    match answers.next().flatten() {
        Some(reason) if reason.contains("host namespaces") => {}
        other => {
            return Err(Error::failed("the API does not apply Pod Security to a template that breaks it")
                .evidence(other.unwrap_or_default())
                .help("check that no flag or file of kube-apiserver disables PodSecurity, or exempts kpush from it"));
        }
    }
    let verdicts = Vec::from_iter(answers);
    if verdicts.len() == count { Ok(verdicts) } else { Err(Error::failed("the API did not judge every template")) }
}

/// Reads one answer with its headers. A template that the API did not get as far as judging counts as refused.
fn verdict(answer: &str) -> Option<String> {
    let (head, body) = answer.rsplit_once("\r\n\r\n").unwrap_or((answer, ""));
    if let Some((_, reason)) = head.lines().find_map(|line| line.split_once(VIOLATION)) {
        return Some(reason.trim_end().trim_end_matches('"').replace("\\\"", "\""));
    }
    let body: Value = serde_json::from_str(body).unwrap_or_default();
    let why = body["message"].as_str().unwrap_or("the API's answer cannot be read");
    (body["kind"] != "PodTemplate").then(|| format!("it could not be judged: {why}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    const ACCEPTED: &str = "\n@@answer\nHTTP/2 201 \r\nwarning: 299 - \"other\"\r\n\r\n{\"kind\":\"PodTemplate\"}";

    #[test]
    fn only_a_template_that_was_judged_without_a_violation_passes() {
        let warned = |why| ACCEPTED.replace("other", &format!("{VIOLATION}{why}"));
        let failed = "\n@@answer\nHTTP/2 500 \r\n\r\n{\"kind\":\"Status\",\"message\":\"busy\"}";
        let output = [&warned("host namespaces"), ACCEPTED, &warned(r#"privileged (\"a\")"#), failed].concat();
        let expected = [None, Some(r#"privileged ("a")"#.to_owned()), Some("it could not be judged: busy".to_owned())];
        assert_eq!(verdicts(output.as_bytes(), 3).unwrap(), expected);
        assert!(verdicts(output.as_bytes(), 4).is_err());
        assert!(verdicts(ACCEPTED.repeat(2).as_bytes(), 1).is_err());
    }
}
