//! Finds the parts of a URL that may be secret: its login and its query.
//!
//! No URL parser is used, since a source may hold `{version}`, and a malformed URL can leak a secret too.

use std::ops::Range;

const REDACTED: &str = "[redacted]";

/// The length of the `USER:PASSWORD@` at the start of `rest`, the text after a URL's `://`. It is 0 if there is none.
fn login_length(rest: &str) -> usize {
    let authority = rest.split(['/', '?', '#']).next().unwrap_or_default();
    let host = authority.rsplit(['@', ']']).next().unwrap_or_default();
    // If the text after `:` is not a port, it is the start of a password that itself holds a `/`, `?` or `#`.
    let is_inside_password = host.split_once(':').is_some_and(|(_, port)| port.parse::<u16>().is_err());
    (if is_inside_password { rest } else { authority }).rfind('@').map_or(0, |at| at + 1)
}

fn login(url: &str) -> Range<usize> {
    let start = url.find("://").map_or(0, |at| at + 3);
    start..start + login_length(&url[start..])
}

pub fn has_login(url: &str) -> bool {
    !login(url).is_empty()
}

/// Whether an image's reference starts with a login. The `@` of a digest has no `/` after it.
pub fn image_has_login(image: &str) -> bool {
    if image.contains("://") {
        return has_login(image);
    }
    let before = image.rsplit_once('/').and_then(|(before, _)| before.rsplit_once('@'));
    !image.starts_with(['.', '/']) && before.is_some_and(|(login, _)| login.contains(':'))
}

pub fn without_login(url: &str) -> String {
    let login = login(url);
    format!("{}{}", &url[..login.start], &url[login.end..])
}

/// The URL's scheme, host and port, which identify the server that a login belongs to.
pub fn server(url: &str) -> String {
    let url = without_login(url).to_ascii_lowercase();
    let start = url.find("://").map_or(0, |at| at + 3);
    url[..url[start..].find(['/', '?', '#']).map_or(url.len(), |length| start + length)].to_owned()
}

/// The byte ranges of the login and the query of each URL in `text`. They are in order and do not overlap.
pub fn secret_parts(text: &str) -> Vec<Range<usize>> {
    let (mut parts, mut start) = (Vec::new(), 0);
    for word in text.split_inclusive(|next: char| next.is_whitespace() || "\"<>\\".contains(next)) {
        let offset = start;
        start += word.len();
        let word = word.trim_end_matches(|next: char| next.is_whitespace() || "\"<>\\".contains(next));
        // One word can be a list of URLs, as a flag's value often is.
        let starts = Vec::from_iter(word.match_indices("://").map(|(at, _)| at + 3));
        for (index, url) in starts.iter().enumerate() {
            let rest = &word[*url..starts.get(index + 1).map_or(word.len(), |next| next - 3)];
            let (url, login) = (offset + url, login_length(rest));
            parts.extend((login > 0).then(|| url..url + login - 1));
            if let Some(mark) = rest[login..].find('?') {
                parts.push(url + login + mark + 1..offset + word.len());
                break;
            }
        }
    }
    parts.retain(|part| !part.is_empty());
    parts
}

/// `text` with `[redacted]` in place of each URL's login and query.
pub fn hidden(text: &str) -> String {
    let (mut clean, mut done) = (String::new(), 0);
    for part in secret_parts(text) {
        clean.extend([&text[done..part.start], REDACTED]);
        done = part.end;
    }
    clean + &text[done..]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn logins_and_queries_go_and_the_rest_stays() {
        for (text, expected) in [
            ("get \"https://me:p@ss@a.example/x?sig=1\" failed", "get \"https://#@a.example/x?#\" failed"),
            ("https://me:p/a?s@a.example/x", "https://#@a.example/x"),
            ("https://token@a.example", "https://#@a.example"),
            ("https://a.example?to=a@b&next=https://c?d é", "https://a.example?# é"),
            ("--peers=https://a:b@a.example,https://c:d@[::1]:1", "--peers=https://#@a.example,https://#@[::1]:1"),
        ] {
            assert_eq!(hidden(text), expected.replace('#', REDACTED));
        }
        for text in ["https://a.example:8443/npm/@scope/x@1", "http://[::1]/a@b", "why? me@a.example", "://"] {
            assert_eq!(hidden(text), text);
        }
    }
}
