//! Blanks secrets in text that others wrote: those that this run knows, and whatever looks like one.
//!
//! It errs towards blanking. It is the second defence; the first is never to collect a secret.

use std::ops::Range;

use crate::inventory::{Access, LazyLogin, url};
use crate::render::spellings;

const BLANK: &str = "[redacted]";
/// A setting whose name ends in one of these has its value blanked.
const NAMES: [&str; 9] =
    ["password", "passwd", "passphrase", "secret", "token", "key-data", "auth", "authorization", "apikey"];
/// The shortest run of characters that is taken for a key: 30 random bytes in base64.
const SHORTEST_KEY: usize = 40;
/// How far to look for the end of a PEM block: more than any key takes, even with a journal's prefix on each line.
const LONGEST_PEM: usize = 32 << 10;

pub struct Redactor {
    known: Vec<String>,
}

impl Redactor {
    pub fn new(access: &Access, tokens: impl IntoIterator<Item = String>) -> Self {
        let logins = access.logins.values().chain(access.downloads.values()).chain(&access.proxy);
        let logins = logins.filter_map(LazyLogin::known).flatten();
        let known = logins.flat_map(spellings).chain(tokens).chain(std::env::var("KPUSH_SUDO_PASSWORD"));
        Self { known: known.filter(|secret| !secret.is_empty()).collect() }
    }

    pub fn redact(&self, text: &str) -> String {
        let known =
            self.known.iter().flat_map(|secret| text.match_indices(secret).map(|(at, _)| at..at + secret.len()));
        let mut spans: Vec<_> = known.chain(pem_keys(text)).chain(random_runs(text)).collect();
        spans.extend(url::secret_parts(text).into_iter().chain(settings(text)));
        spans.sort_by_key(|span| span.start);
        let (mut clean, mut done) = (String::new(), 0);
        for span in spans.into_iter().filter(|span| !span.is_empty()) {
            if span.start > done || clean.is_empty() {
                clean.extend([&text[done..span.start], BLANK]);
            }
            done = done.max(span.end);
        }
        clean + &text[done..]
    }
}

/// The range of `text` from `start` up to the first character that `ends` accepts.
fn span(text: &str, start: usize, ends: impl FnMut(char) -> bool) -> Range<usize> {
    start..text[start..].find(ends).map_or(text.len(), |length| start + length)
}

fn pem_keys(text: &str) -> impl Iterator<Item = Range<usize>> {
    text.match_indices("-----BEGIN ").filter_map(|(at, _)| {
        let block = &text[at..text.floor_char_boundary(at + LONGEST_PEM)];
        let label = block.split("-----").nth(1).filter(|label| label.ends_with("PRIVATE KEY"))?;
        Some(at + label.len() + 10..at + block.find("-----END ")?)
    })
}

/// The ranges that look like base64 of random bytes, which is two fifths capitals. Digests have no capitals, and paths
/// and names have few.
fn random_runs(text: &str) -> impl Iterator<Item = Range<usize>> {
    let mut start = 0;
    text.as_bytes().split(|byte| !byte.is_ascii_alphanumeric() && !b"+/_-".contains(byte)).filter_map(move |run| {
        let at = start;
        start += run.len() + 1;
        let looks_random = |piece: &[u8]| {
            let count = |test: fn(&u8) -> bool| piece.iter().filter(|byte| test(byte)).count();
            let dashes = count(|byte| b"_-".contains(byte));
            count(u8::is_ascii_uppercase) >= 10 && count(u8::is_ascii_lowercase) >= 7 && dashes < 5
        };
        run.windows(SHORTEST_KEY).any(looks_random).then_some(at..at + run.len())
    })
}

/// The ranges of secret settings' values, as in `token=x`, `"password": "x y"` and `Authorization: Bearer x`.
fn settings(text: &str) -> Vec<Range<usize>> {
    let lower = text.to_ascii_lowercase();
    let value = |end: usize| {
        let rest = lower[end..].trim_start_matches(['\\', '"', '\'', ' ']).strip_prefix([':', '='])?;
        let rest = rest.trim_start_matches([' ', '\\']);
        let rest = ["bearer ", "basic "].iter().find_map(|scheme| rest.strip_prefix(scheme)).unwrap_or(rest);
        let start = text.len() - rest.len();
        match rest.chars().next()? {
            quote @ ('"' | '\'') => {
                // In JSON within JSON the closing quote is escaped too, as the opening one was.
                let (nested, mut escaped) = (text[..start].ends_with('\\'), false);
                Some(span(text, start + 1, |c| {
                    let ends = c == '\n' || (c == quote && (nested || !escaped));
                    escaped = c == '\\' && !escaped;
                    ends
                }))
            }
            '{' | '[' => None,
            _ => Some(span(text, start, |c| c.is_whitespace() || c == '"'))
                .filter(|span| !matches!(text[span.clone()].trim_end_matches(','), "true" | "false" | "null")),
        }
    };
    let ends = NAMES.iter().flat_map(|name| lower.match_indices(name).map(|(at, _)| at + name.len()));
    ends.filter_map(value).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::inventory::Credentials;

    fn redact(text: &str) -> String {
        let login = Credentials { user: "me".to_owned(), password: "s3 cr@t".into() };
        Redactor::new(&Access { proxy: Some(LazyLogin::now(Ok(login))), ..Access::default() }, ["0a1b2c".to_owned()])
            .redact(text)
    }

    #[test]
    fn secrets_go_and_what_is_around_them_stays() {
        for (text, expected) in [
            ("s3 cr@t, s3%20cr%40t é bWU6czMgY3JAdA== 0a1b2c", "#, # é # #"),
            ("get https://me:p@ss@files.example/a?sig=1 failed", "get https://#@files.example/a?# failed"),
            ("--oidc-client-secret=abc --v=2", "--oidc-client-secret=# --v=2"),
            (r#"{"Password": "a \" b", "user": "me"}"#, r##"{"Password": "#", "user": "me"}"##),
            (r#"msg="{\"token\":\"abc\"}" next"#, r##"msg="{\"token\":\"#"}" next"##),
            ("Authorization: Bearer abc.def\nnext", "Authorization: Bearer #\nnext"),
            ("said 4vJq0Zp1Wm8XrT3yLk9BnC7dHs2FgA6eUi5OoVx+Q/E= twice", "said #= twice"),
        ] {
            assert_eq!(redact(text), expected.replace('#', BLANK));
        }
    }

    #[test]
    fn a_key_goes_even_when_a_journal_has_split_it_into_lines() {
        let key = rcgen::KeyPair::generate().unwrap().serialize_pem();
        let clean = redact(&key.lines().map(|line| format!("m1 app[7]: {line}\n")).collect::<String>());
        assert_eq!(clean, "m1 app[7]: -----BEGIN PRIVATE KEY-----[redacted]-----END PRIVATE KEY-----\n");
    }

    #[test]
    fn what_an_investigation_needs_is_kept() {
        let text = "--client-cert-auth=true --token-auth-file=/etc/kubernetes/tokens.csv \"password\": {\n\
            sha256:37412d9d0f6a4c1b8e2f5a7c9d3b1e0f37412d9d0f6a4c1b8e2f5a7c9d3b1e0f\n\
            -A KUBE-SVC-NPX46M4PTMTKRN6Y RotateKubeletServerCertificateAndSomeMore\n\
            GET https://127.0.0.1:6443/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases/w1\n";
        assert_eq!(redact(text), text);
    }
}
