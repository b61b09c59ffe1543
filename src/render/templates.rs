//! Renders templates. An undefined name is an error, and the work that one may do is bounded.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::Arc;

use minijinja::machinery::{Token, tokenize};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{AutoEscape, Environment, ErrorKind, UndefinedBehavior, Value};

use super::context::{CLUSTER_VALUES, Context};
use super::{flags, limits, placeholder};
use crate::components::pods;
use crate::error::{Error, Result};
use crate::family::bracketed;
use crate::inventory::url;
use crate::names::quote;
use crate::playbook::{Library, Origin, Playbook, shown_name};
use crate::probe::TEXT_LIMIT;
use crate::text::Text;

/// MiniJinja's budget of instructions for one file, which allows a few hundred for each of 5,000 hosts.
const FUEL: u64 = 2_000_000;

type Sources = BTreeMap<String, String>;

pub struct Templates {
    environment: Environment<'static>,
    /// The templates' sources as they were written, before `limits::guarded` adds to them.
    sources: Arc<Sources>,
}

impl Templates {
    pub fn new(library: &Library) -> Result<Self> {
        let mut environment = Environment::new();
        let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).keep_trailing_newline(true).build();
        let sources = Arc::new(library.templates.clone());
        let syntax = syntax.map_err(|error| explain(&error, &sources))?;
        environment.set_syntax(syntax.clone());
        environment.set_undefined_behavior(UndefinedBehavior::Strict);
        environment.set_auto_escape_callback(|_| AutoEscape::None);
        environment.set_fuel(Some(FUEL));
        environment.add_filter("json", |value: Value| match value.is_undefined() {
            true => Err(ErrorKind::UndefinedError.into()),
            false => json(&value),
        });
        environment.add_filter(limits::STORABLE, limits::storable);
        environment.add_filter("shell", |text: String| argument(&text).map(quote));
        environment.add_filter("unit", |text: String| argument(&text).map(flags::unit_word));
        environment.add_filter("bracketed", |host: String| bracketed(host));
        environment.add_filter("family", |text: String| if text.contains(':') { "ipv6" } else { "ipv4" });
        environment.add_filter("command_line", command_line);
        environment.add_filter("mounts", |words: Vec<String>, more: Vec<String>| {
            Value::from(Serde(pods::mounts(&words, &more)))
        });
        environment.add_filter("flags", |defaults: String, users: UsersFlags| {
            command_line(defaults, users).map(|words| flags::in_unit(&words))
        });
        let written = Arc::clone(&sources);
        environment.set_loader(move |name| {
            let guarded = written.get(name).map(|source| limits::guarded(name, source, &syntax));
            guarded.transpose().map_err(|error| minijinja::Error::from(ErrorKind::SyntaxError).with_source(error))
        });
        Ok(Self { environment, sources })
    }

    pub fn render(&self, name: &str, context: &Context) -> Result<Text> {
        context.once(name, |values| self.render_values(name, values))
    }

    pub fn render_values(&self, name: &str, values: Value) -> Result<String> {
        let template = self.environment.get_template(name).map_err(|error| explain(&error, &self.sources))?;
        let text = template.render(values).map_err(|error| explain(&error, &self.sources))?;
        if text.len() > TEXT_LIMIT {
            return Err(Error::input(format!(
                "{}: the result is larger than {} MB",
                shown_name(name),
                TEXT_LIMIT >> 20
            ))
            .help("ship a large file as an artifact"));
        }
        Ok(text)
    }

    /// Whether the playbook needs the cluster's record or keys.
    pub fn needs_cluster(&self, playbook: &Playbook) -> bool {
        let uses_cluster_values = |name: &String| {
            let names = self
                .environment
                .get_template(name)
                .map(|template| template.undeclared_variables(false))
                .unwrap_or_default();
            CLUSTER_VALUES.iter().any(|value| names.contains(*value))
        };
        playbook.origin != Origin::User
            || playbook.files.iter().any(|file| file.pki.is_some())
            || limits::with_room(|| playbook.templates().any(uses_cluster_values)).unwrap_or(true)
    }

    /// The templates that may put the inventory's `vars` or secrets into their result, themselves or through another.
    pub fn reading_vars(&self) -> BTreeSet<&str> {
        let (mut reading, mut uses) = (BTreeSet::new(), Vec::new());
        for (name, source) in self.sources.iter() {
            let tokens = tokenize(source, false, self.environment.syntax().clone()).map_while(Result::ok);
            let mut tokens = tokens.map(|(token, _)| token).peekable();
            while let Some(token) = tokens.next() {
                let is_other =
                    |next: &Token<'_>| matches!(next, Token::Ident("include" | "extends" | "import" | "from"));
                let reads = match token {
                    Token::Ident("vars" | "secrets" | "debug") => true,
                    Token::BlockStart if tokens.next_if(is_other).is_some() => match (tokens.next(), tokens.next()) {
                        (
                            Some(Token::Str(other)),
                            Some(Token::BlockEnd | Token::Ident("as" | "import" | "ignore" | "with" | "without")),
                        ) => {
                            uses.push((name.as_str(), other));
                            false
                        }
                        // A template name that is computed could be any template's, so assume that it reads `vars`.
                        _ => true,
                    },
                    _ => false,
                };
                reading.extend(reads.then_some(name.as_str()));
            }
        }
        while let Some((name, _)) = uses.iter().find(|(name, other)| reading.contains(other) && !reading.contains(name))
        {
            reading.insert(name);
        }
        reading
    }
}

type UsersFlags = Option<Serde<BTreeMap<String, String>>>;

fn command_line(defaults: String, users: UsersFlags) -> Result<Vec<String>, minijinja::Error> {
    let users = users.map(|users| users.0).unwrap_or_default();
    users.values().try_for_each(|value| argument(value).map(drop))?;
    let words = flags::command_line(&defaults, &users);
    match words
        .iter()
        .filter_map(|word| word.split('=').next()?.split_once(' '))
        .find(|(name, _)| name.starts_with('-'))
    {
        Some((name, _)) => {
            Err(minijinja::Error::new(ErrorKind::InvalidOperation, format!("write {name} as --name=value")))
        }
        None => Ok(words),
    }
}

/// A buffer that refuses to grow past `TEXT_LIMIT`. A list that holds another twice, many levels down, is small as a
/// value but huge as JSON.
struct Capped(Vec<u8>);

impl io::Write for Capped {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.0.len() + bytes.len() > TEXT_LIMIT {
            return Err(io::Error::other(format!("the JSON is over the limit of {} MB", TEXT_LIMIT >> 20)));
        }
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn json(value: &Value) -> Result<String, minijinja::Error> {
    let mut json = Capped(Vec::new());
    serde_json::to_writer(&mut json, value)
        .map_err(|error| minijinja::Error::new(ErrorKind::InvalidOperation, error.to_string()))?;
    Ok(placeholder::in_json(also_yaml(&String::from_utf8_lossy(&json.0))))
}

/// Refuses text that cannot be a command's argument. No program can be given a NUL, and a shell would silently drop it.
/// systemd runs a unit that has a noncharacter, but can then no longer report on it.
fn argument(text: &str) -> Result<&str, minijinja::Error> {
    if placeholder::is_in(text) {
        let what = "a secret cannot be quoted for a command; pass it in a variable, from a Secret";
        return Err(minijinja::Error::new(ErrorKind::InvalidOperation, what));
    }
    match text.chars().find(|c| *c == '\0' || flags::is_noncharacter(*c)) {
        Some(c) => Err(minijinja::Error::new(
            ErrorKind::InvalidOperation,
            format!("a command's argument cannot hold U+{:04X}", u32::from(c)),
        )),
        None => Ok(text),
    }
}

/// Escapes the characters that JSON allows but YAML and TOML refuse or fold, so that all three read the same text.
pub(super) fn also_yaml(json: &str) -> String {
    let escape = |c: char| match c {
        ..='\u{ffff}' if flags::is_unprintable(c) => format!("\\u{:04x}", u32::from(c)),
        _ => c.to_string(),
    };
    json.chars().map(escape).collect()
}

/// Turns MiniJinja's error into one that names the template and line. The line is quoted unless it may be a Secret's.
fn explain(error: &minijinja::Error, sources: &Sources) -> Error {
    let cause = std::error::Error::source(error);
    if let Some(refusal) = cause.and_then(|cause| cause.downcast_ref::<Error>()) {
        return refusal.clone();
    }
    // The innermost error is the one in the included template.
    if let Some(inner) = cause.and_then(|cause| cause.downcast_ref::<minijinja::Error>()) {
        return explain(inner, sources);
    }
    let line = error.line().unwrap_or(1);
    let what = match (error.kind(), error.detail()) {
        (ErrorKind::OutOfFuel, _) => format!("it does too much work for one file: over the limit of {FUEL} steps"),
        (kind, Some(detail)) => format!("{kind}: {detail}"),
        (kind, None) => kind.to_string(),
    };
    let name = error.name().unwrap_or("?");
    let quoted = sources
        .get(name)
        .filter(|source| !super::secret::is_in(source))
        .and_then(|source| source.lines().nth(line.saturating_sub(1)));
    Error::input(format!("{}:{line}: {}", shown_name(name), url::hidden(&what)))
        .evidence(url::hidden(quoted.unwrap_or_default()))
}
