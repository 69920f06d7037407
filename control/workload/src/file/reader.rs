//! Reads the values of a TOML document, fills parameters into them, and collects every mistake with its line.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::Mistake;

/// With this limit, no value outgrows the file by much.
const MAX_VALUE_BYTES: usize = 64 << 10;

pub(super) struct Reader<'a> {
    text: &'a str,
    pub(super) params: BTreeMap<String, String>,
    pub(super) used_params: BTreeSet<String>,
    pub(super) mistakes: Vec<Mistake>,
    /// The line of each key that has been read, by its whole path.
    pub(super) lines: BTreeMap<String, u32>,
}

/// A value, with its path from the top of the file.
pub(super) struct Field<'a> {
    pub(super) path: String,
    pub(super) line: u32,
    pub(super) value: DeValue<'a>,
}

/// The keys of a table that have not been read yet.
pub(super) struct Table<'a> {
    pub(super) path: String,
    pub(super) line: u32,
    pub(super) fields: BTreeMap<String, Field<'a>>,
    known: Vec<&'static str>,
}

impl<'a> Table<'a> {
    pub(super) fn take(&mut self, key: &'static str) -> Option<Field<'a>> {
        self.known.push(key);
        self.fields.remove(key)
    }
}

impl<'a> Reader<'a> {
    pub(super) fn new(text: &'a str) -> Self {
        Self {
            text,
            params: BTreeMap::new(),
            used_params: BTreeSet::new(),
            mistakes: Vec::new(),
            lines: BTreeMap::new(),
        }
    }

    /// `None` if the text is not TOML.
    pub(super) fn document(&mut self) -> Option<Table<'a>> {
        match DeTable::parse(self.text) {
            Ok(table) => self.table(Field {
                path: String::new(),
                line: 1,
                value: DeValue::Table(table.into_inner()),
            }),
            Err(error) => {
                let line = self.line_at(error.span().map_or(0, |span| span.start));
                self.mistakes.push(Mistake { line, message: error.message().into() });
                None
            }
        }
    }

    pub(super) fn table(&mut self, field: Field<'a>) -> Option<Table<'a>> {
        let DeValue::Table(table) = field.value else { return self.wrong_type(&field, "a table") };
        let mut fields = BTreeMap::new();
        for (key, value) in table {
            let (line, key) = (self.line_at(key.span().start), key.into_inner().into_owned());
            let path =
                if field.path.is_empty() { key.clone() } else { format!("{}.{key}", field.path) };
            self.lines.insert(path.clone(), line);
            fields.insert(key, Field { path, line, value: value.into_inner() });
        }
        Some(Table { path: field.path, line: field.line, fields, known: Vec::new() })
    }

    /// The fields of a table whose keys the user chooses.
    pub(super) fn entries(&mut self, field: Option<Field<'a>>) -> BTreeMap<String, Field<'a>> {
        field.and_then(|field| self.table(field)).map(|table| table.fields).unwrap_or_default()
    }

    /// One value alone counts as a list of it.
    pub(super) fn items(&self, field: Option<Field<'a>>) -> Vec<Field<'a>> {
        match field {
            Some(Field { path, value: DeValue::Array(items), .. }) => {
                let item = |item: Spanned<DeValue<'a>>| Field {
                    path: path.clone(),
                    line: self.line_at(item.span().start),
                    value: item.into_inner(),
                };
                items.into_iter().map(item).collect()
            }
            field => Vec::from_iter(field),
        }
    }

    /// Refuses each key that has not been taken.
    pub(super) fn finish(&mut self, table: Table) {
        for (_, field) in table.fields {
            self.refuse::<()>(
                &field,
                format_args!("this key is unknown; there are {}", table.known.join(", ")),
            );
        }
    }

    /// Reads a string, a number or a truth value as text, and then by `convert`. Parameters are filled in first.
    pub(super) fn parse<T, E: Display>(
        &mut self,
        field: &Field,
        convert: impl FnOnce(&str) -> Result<T, E>,
    ) -> Option<T> {
        let text = self.fill(field, |_| true)?;
        let unfilled = text.split_once('{').and_then(|(_, rest)| rest.split_once('}'));
        match (convert(&text), unfilled) {
            (Ok(value), _) => Some(value),
            (Err(error), None) => self.refuse(field, error),
            (Err(error), Some((name, _))) => self.refuse(
                field,
                format_args!("give --param {name}=VALUE if {{{name}}} is a parameter; {error}"),
            ),
        }
    }

    /// Like [`Self::parse`], for a key that may be absent.
    pub(super) fn optional<T, E: Display>(
        &mut self,
        table: &mut Table,
        key: &'static str,
        convert: impl FnOnce(&str) -> Result<T, E>,
    ) -> Option<T> {
        self.parse(&table.take(key)?, convert)
    }

    pub(super) fn required<T, E: Display>(
        &mut self,
        table: &mut Table,
        key: &'static str,
        convert: impl FnOnce(&str) -> Result<T, E>,
    ) -> Option<T> {
        match table.take(key) {
            Some(field) => self.parse(&field, convert),
            None => self.refuse_table(table, format_args!("the key `{key}` is missing")),
        }
    }

    pub(super) fn list<T, E: Display>(
        &mut self,
        table: &mut Table<'a>,
        key: &'static str,
        convert: impl Fn(&str) -> Result<T, E>,
    ) -> Vec<T> {
        self.items(table.take(key)).iter().filter_map(|item| self.parse(item, &convert)).collect()
    }

    /// Text for a shell. It takes only the values of parameters that no shell could take for more than a word.
    pub(super) fn command(&mut self, field: &Field) -> Option<String> {
        let text = self.fill(field, |value| {
            value.chars().all(|c| c.is_ascii_alphanumeric() || "-_.:/@%+=,".contains(c))
        })?;
        if text.trim().is_empty() { self.refuse(field, "the command is empty") } else { Some(text) }
    }

    pub(super) fn refuse<T>(&mut self, field: &Field, error: impl Display) -> Option<T> {
        self.mistakes
            .push(Mistake { line: field.line, message: format!("{}: {error}", field.path) });
        None
    }

    pub(super) fn refuse_table<T>(&mut self, table: &Table, error: impl Display) -> Option<T> {
        let place = if table.path.is_empty() { String::new() } else { format!("{}: ", table.path) };
        self.mistakes.push(Mistake { line: table.line, message: format!("{place}{error}") });
        None
    }

    fn wrong_type<T>(&mut self, field: &Field, wanted: &str) -> Option<T> {
        self.refuse(
            field,
            format_args!("this must be {wanted}, and its type is {}", field.value.type_str()),
        )
    }

    /// Replaces each `{NAME}` of a parameter. Other braces stay, as does a shell's `${NAME}`.
    fn fill(&mut self, field: &Field, is_allowed: impl Fn(&str) -> bool) -> Option<String> {
        let text = match &field.value {
            DeValue::String(text) => text,
            DeValue::Integer(number) => return Some(number.to_string()),
            DeValue::Float(number) => return Some(number.to_string()),
            DeValue::Boolean(truth) => return Some(truth.to_string()),
            _ => return self.wrong_type(field, "a string or a number"),
        };
        let mut parts = text.split('{');
        let mut filled = parts.next().unwrap_or_default().to_owned();
        for part in parts {
            let param = part.split_once('}').filter(|_| !filled.ends_with('$'));
            match param.and_then(|(name, rest)| Some((name, self.params.get(name)?, rest))) {
                Some((name, value, rest)) => {
                    self.used_params.insert(name.into());
                    if !is_allowed(value) {
                        return self.refuse(field, format_args!("the value of {{{name}}} is not one plain word; pass it by `env` or `argv`"));
                    }
                    filled.extend([value, rest]);
                }
                None => filled.extend(["{", part]),
            }
            if filled.len() > MAX_VALUE_BYTES {
                return self.refuse(field, "with its parameters, this is over 64 KiB");
            }
        }
        if filled.contains('\0') {
            self.refuse(field, "this cannot hold a NUL")
        } else {
            Some(filled)
        }
    }

    fn line_at(&self, offset: usize) -> u32 {
        self.text.bytes().take(offset).filter(|&byte| byte == b'\n').count() as u32 + 1
    }
}
