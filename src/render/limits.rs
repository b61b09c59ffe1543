//! Keeps a template from overflowing the stack, which would end kpush without a word.
//!
//! MiniJinja bounds a template's work, but recurses over an expression or a value however deep it is.
//! So a template's code is bounded before it is parsed, a namespace cannot build up a deep value in
//! a loop, and templates get a stack with room for all that is left.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::{fmt, panic, thread};

use minijinja::machinery::{Span, Token, tokenize};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::{DynObject, Enumerator, Object, ObjectRepr};
use minijinja::{ErrorKind, State, Value, functions};

use crate::error::{Error, Result};
use crate::playbook::shown_name;

/// The most tokens allowed in one `{{ }}`, and in all of a template's `{% %}` together, as those build on each other.
const MAX_TOKENS: usize = 10_000;
/// How deeply a value that is stored in a namespace may nest.
const MAX_DEPTH: usize = 64;
/// The stack size for templates. It can be large, since only the pages that are used take up RAM.
const STACK_BYTES: usize = 256 << 20;
/// Walking this many items of a value costs one unit of the template's fuel, which is MiniJinja's work budget.
const ITEMS_PER_FUEL: usize = 16;

/// The name of [`storable`] as a filter.
pub const STORABLE: &str = "_storable";

/// Runs `work`, which may parse and render templates, on a thread whose stack is large enough for that.
pub fn with_room<T: Send>(work: impl FnOnce() -> T + Send) -> Result<T> {
    thread::scope(|scope| {
        let started = thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, work);
        let started =
            started.map_err(|error| Error::failed(format!("cannot start a thread for templates: {error}")))?;
        Ok(started.join().unwrap_or_else(|cause| panic::resume_unwind(cause)))
    })
}

/// Returns `source` with [`storable`] around the value of each `{% set NAMESPACE.KEY ... %}`, as MiniJinja has no hook
/// there, and refuses code over `MAX_TOKENS`. Every line keeps its number. A syntax error is left for the parser to
/// report.
pub fn guarded(name: &str, source: &str, syntax: &SyntaxConfig) -> Result<String> {
    let (mut text, mut copied) = (String::new(), 0);
    let (mut tag, mut in_statements, mut is_statement) = (Vec::new(), 0, false);
    for (token, span) in tokenize(source, false, syntax.clone()).map_while(Result::ok) {
        match token {
            Token::TemplateData(_) | Token::VariableEnd => {}
            Token::VariableStart | Token::BlockStart => {
                is_statement = matches!(token, Token::BlockStart);
                tag.clear();
            }
            Token::BlockEnd => {
                for (offset, addition) in additions(&tag) {
                    text.extend([&source[copied..offset], &addition]);
                    copied = offset;
                }
            }
            _ => {
                tag.push((token, span));
                in_statements += usize::from(is_statement);
                if tag.len().max(in_statements) > MAX_TOKENS {
                    let line = source[..span.start_offset as usize].matches('\n').count() + 1;
                    let what = if is_statement { "its statements are" } else { "this expression is" };
                    let cause = format!("{}:{line}: {what} over the limit of {MAX_TOKENS} tokens", shown_name(name));
                    return Err(Error::input(cause).help("put the data into `vars`, and loop over it"));
                }
            }
        }
    }
    Ok(text + &source[copied..])
}

/// The texts to insert into one statement to pass its value through [`storable`], each with its offset in the source.
fn additions(tag: &[(Token<'_>, Span)]) -> Vec<(usize, String)> {
    let end_of = |(_, span): &(Token<'_>, Span)| span.end_offset as usize;
    let target = tag.iter().position(|(token, _)| matches!(token, Token::Assign | Token::Pipe)).unwrap_or(0);
    let is_dotted = tag[..target].iter().any(|(token, _)| matches!(token, Token::Dot));
    match tag {
        [(Token::Ident("set"), _), .., last] if is_dotted && target + 1 < tag.len() => match tag[target].0 {
            Token::Assign => vec![(end_of(&tag[target]), "(".to_owned()), (end_of(last), format!(") | {STORABLE} "))],
            _ => vec![(end_of(last), format!(" | {STORABLE} "))],
        },
        _ => Vec::new(),
    }
}

/// A template filter that returns `value` fit to be stored in a namespace, or fails if it is nested too deeply.
pub fn storable(state: &State<'_, '_>, value: Value) -> Result<Value, minijinja::Error> {
    let namespace = functions::namespace(None)?.as_object().map(DynObject::type_name);
    Walk { state, namespace, items: 0 }.measure(value, MAX_DEPTH).map(|(value, _)| value)
}

struct Walk<'a> {
    state: &'a State<'a, 'a>,
    /// The name of the namespaces' type, which MiniJinja does not export.
    namespace: Option<&'static str>,
    items: usize,
}

impl Walk<'_> {
    /// Returns the value, with plain lists and maps copied, and its depth. Fails if the depth is more than `room`.
    fn measure(&mut self, value: Value, room: usize) -> Result<(Value, usize), minijinja::Error> {
        let refuse = |why: String| Err(minijinja::Error::new(ErrorKind::InvalidOperation, why));
        self.items += 1;
        if self.items.is_multiple_of(ITEMS_PER_FUEL) {
            self.state.consume_fuel(1)?;
        }
        let Some(object) = value.as_object() else {
            return Ok((value, 0));
        };
        match object.downcast_ref::<Measured>().map(|measured| measured.depth) {
            Some(depth) if depth <= room => return Ok((value, depth)),
            None if room > 0 => {}
            _ => return refuse(format!("the value is nested deeper than the limit of {MAX_DEPTH} levels")),
        }
        if Some(object.type_name()) == self.namespace {
            return refuse("a namespace cannot be put into a namespace".to_owned());
        }
        let mut depth = 1;
        let mut inner = |item: Value| {
            let (item, below) = self.measure(item, room - 1)?;
            depth = depth.max(below + 1);
            Ok::<_, minijinja::Error>(item)
        };
        // A slice or a sum of lists refers to what it was made from, so only a copy is as shallow as it looks.
        let copy = match object.repr() {
            ObjectRepr::Map => {
                let pairs = object.try_iter_pairs().into_iter().flatten();
                let pairs = pairs.map(|(key, item)| Ok((inner(key)?, inner(item)?)));
                DynObject::new(Arc::new(pairs.collect::<Result<BTreeMap<_, _>, minijinja::Error>>()?))
            }
            ObjectRepr::Seq | ObjectRepr::Iterable => {
                let items = value.try_iter()?.map(inner).collect::<Result<Vec<_>, _>>()?;
                // A tuple, such as a group of `groupby`, has more than its items, so a copy would lose something.
                if object.repr() == ObjectRepr::Seq && object.downcast_ref::<Vec<Value>>().is_none() {
                    return Ok((value, depth));
                }
                DynObject::new(Arc::new(items))
            }
            _ => return Ok((value, 0)),
        };
        Ok((Value::from_object(Measured { inner: copy, depth }), depth))
    }
}

/// A list or a map of known depth, so that adding to it in a loop does not walk all of it again.
struct Measured {
    inner: DynObject,
    depth: usize,
}

impl fmt::Debug for Measured {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.inner.fmt(f)
    }
}

impl Object for Measured {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        self.inner.repr()
    }

    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        self.inner.get_value(key)
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        self.inner.enumerate()
    }
}
