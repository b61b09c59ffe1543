//! Declares the keys of the inventory's tables, each in one line: `name: Type = rule`.
//!
//! Reading a key, the JSON Schema and the hint for an unknown key all come from that line, so they cannot disagree.
//! Use [`section!`] where a struct has one field for each key, and [`keys!`] where a function builds the result.

use serde_json::Value;

use super::reader::{Node, Table};
use super::rules::Rule;

/// What the schema and the unknown-key hint need to know about a key.
#[derive(Clone)]
pub(super) struct Declaration {
    pub name: &'static str,
    pub schema: Value,
    pub is_required: bool,
}

pub(super) struct Key<T> {
    pub name: &'static str,
    pub rule: Rule<T>,
}

impl<T: 'static> Key<T> {
    /// The key's value, or its default. Reading a key twice reports its problems only once.
    pub fn read(&self, table: &Table) -> Option<T> {
        self.rule.apply(table, self.name)
    }

    /// The key as the file has it, if it is set.
    pub fn node<'t, 'a>(&self, table: &'t Table<'a>) -> Option<&'t Node<'a>> {
        table.get(self.name)
    }

    pub fn declarations(&self) -> Vec<Declaration> {
        self.rule.declarations(self.name)
    }
}

/// A table with a fixed set of keys.
pub(super) trait Keys {
    fn declarations() -> &'static [Declaration];

    fn names() -> Vec<&'static str> {
        Self::declarations().iter().map(|key| key.name).collect()
    }

    /// Opens `node` as this table, and reports the keys that do not belong in it.
    fn open<'a>(node: &Node<'a>) -> Table<'a> {
        node.table(&Self::names())
    }

    /// Opens the value of `key` as this table. If the file does not set `key`, the table is empty.
    fn under<'a, T>(parent: &Table<'a>, key: &Key<T>) -> Table<'a> {
        parent.section(key.name, &Self::names())
    }
}

/// A struct with one field for each key of its table.
pub(super) trait Section: Keys + Sized + 'static {
    /// Reads every key before giving up on any, so that one pass finds all problems.
    fn read(table: &Table) -> Option<Self>;
}

/// Declares a table's keys. Each becomes a function, such as `PoolKeys::max_unavailable()`, that returns its [`Key`].
macro_rules! keys {
    ($(#[$attribute:meta])* $visibility:vis struct $name:ident $keys:tt) => {
        $(#[$attribute])*
        $visibility struct $name;
        $crate::inventory::keys::keys!(impl $name $keys);
    };
    (impl $name:ident { $($key:ident: $type:ty = $rule:expr,)* }) => {
        const _: () = {
            use std::sync::LazyLock;
            use $crate::inventory::keys::{Declaration, Key, Keys};

            impl $name {
                $(pub(super) fn $key() -> &'static Key<$type> {
                    static KEY: LazyLock<Key<$type>> = LazyLock::new(|| Key { name: stringify!($key), rule: $rule });
                    &KEY
                })*
            }

            impl Keys for $name {
                fn declarations() -> &'static [Declaration] {
                    static ALL: LazyLock<Vec<Declaration>> =
                        LazyLock::new(|| [$($name::$key().declarations()),*].concat());
                    &ALL
                }
            }
        };
    };
}

/// Declares a table's keys as [`keys!`] does, and a [`Section`] with a public field for each.
macro_rules! section {
    (
        $(#[$attribute:meta])*
        $visibility:vis struct $name:ident { $($(#[$field_attribute:meta])* $key:ident: $type:ty = $rule:expr,)* }
    ) => {
        $(#[$attribute])*
        $visibility struct $name {
            $($(#[$field_attribute])* pub $key: $type,)*
        }

        $crate::inventory::keys::keys!(impl $name { $($key: $type = $rule,)* });

        impl $crate::inventory::keys::Section for $name {
            fn read(table: &$crate::inventory::reader::Table) -> Option<Self> {
                $(let $key = Self::$key().read(table);)*
                Some(Self { $($key: $key?,)* })
            }
        }
    };
}

pub(super) use {keys, section};
