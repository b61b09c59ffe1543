//! Renders templates. An undefined name is an error, and the work that one may do is bounded.

use std::collections::BTreeMap;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{AutoEscape, Environment, ErrorKind, UndefinedBehavior, Value};

use super::context::{CLUSTER_VALUES, Context};
use super::flags;
use crate::error::{Error, Result};
use crate::names::quote;
use crate::observe::TEXT_LIMIT;
use crate::playbook::{Library, Origin, Playbook, shown_name};
use crate::text::Text;

/// Instructions for one file: some hundred for each of 5,000 hosts.
const FUEL: u64 = 2_000_000;

pub struct Templates(Environment<'static>);

impl Templates {
    pub fn new(library: &Library) -> Result<Self> {
        let mut environment = Environment::new();
        let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).keep_trailing_newline(true).build();
        environment.set_syntax(syntax.map_err(|error| explain(&error))?);
        environment.set_undefined_behavior(UndefinedBehavior::Strict);
        environment.set_auto_escape_callback(|_| AutoEscape::None);
        environment.set_fuel(Some(FUEL));
        environment.add_filter("json", |value: Value| match value.is_undefined() {
            true => Err(ErrorKind::UndefinedError.into()),
            false => serde_json::to_string(&value)
                .map(|json| also_yaml(&json))
                .map_err(|error| minijinja::Error::new(ErrorKind::InvalidOperation, error.to_string())),
        });
        environment.add_filter("shell", |text: String| argument(&text).map(quote));
        environment.add_filter("unit", |text: String| argument(&text).map(flags::unit_word));
        environment.add_filter("flags", |defaults: String, users: Option<Serde<BTreeMap<String, String>>>| {
            let users = users.map(|users| users.0).unwrap_or_default();
            users.values().try_for_each(|value| argument(value).map(drop)).map(|()| flags::merge(&defaults, &users))
        });
        let sources = library.templates.clone();
        environment.set_loader(move |name| Ok(sources.get(name).cloned()));
        Ok(Self(environment))
    }

    pub(super) fn render(&self, name: &str, context: &Context) -> Result<Text> {
        context.once(name, |values| self.render_values(name, values))
    }

    pub(super) fn render_values(&self, name: &str, values: Value) -> Result<String> {
        let template = self.0.get_template(name).map_err(|error| explain(&error))?;
        let text = template.render(values).map_err(|error| explain(&error))?;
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
            let names =
                self.0.get_template(name).map(|template| template.undeclared_variables(false)).unwrap_or_default();
            CLUSTER_VALUES.iter().any(|value| names.contains(*value))
        };
        playbook.origin != Origin::User
            || playbook.files.iter().any(|file| file.pki.is_some())
            || playbook.templates().any(uses_cluster_values)
    }
}

/// No program can be given a NUL, and a shell would drop it without a word. systemd runs a unit that
/// has a noncharacter, but can then no longer report on it.
fn argument(text: &str) -> Result<&str, minijinja::Error> {
    match text.chars().find(|c| *c == '\0' || flags::is_noncharacter(*c)) {
        Some(c) => Err(minijinja::Error::new(
            ErrorKind::InvalidOperation,
            format!("a command's argument cannot hold U+{:04X}", u32::from(c)),
        )),
        None => Ok(text),
    }
}

/// JSON may hold characters that YAML and TOML refuse or fold. All three read them when they are escaped.
fn also_yaml(json: &str) -> String {
    let escape = |c: char| match c {
        ..='\u{ffff}' if flags::is_unprintable(c) => format!("\\u{:04x}", u32::from(c)),
        _ => c.to_string(),
    };
    json.chars().map(escape).collect()
}

fn explain(error: &minijinja::Error) -> Error {
    // The innermost error is the one in the included template.
    let inner = std::error::Error::source(error).and_then(|source| source.downcast_ref::<minijinja::Error>());
    if let Some(inner) = inner {
        return explain(inner);
    }
    let line = error.line().unwrap_or(1);
    let what = match (error.kind(), error.detail()) {
        (ErrorKind::OutOfFuel, _) => "it does too much work for one file".to_owned(),
        (kind, Some(detail)) => format!("{kind}: {detail}"),
        (kind, None) => kind.to_string(),
    };
    Error::input(format!("{}:{line}: {what}", shown_name(error.name().unwrap_or("?")))).evidence(
        error
            .template_source()
            .filter(|source| !super::secret::is_in(source))
            .and_then(|source| source.lines().nth(line.saturating_sub(1)))
            .unwrap_or_default(),
    )
}
