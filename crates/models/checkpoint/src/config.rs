//! Typed access to the fields of a JSON file or of GGUF's metadata. Each error names the file and
//! the field.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use serde_json::{Map, Value};

use crate::error::{Error, Result};
use crate::json;

/// A type that a config field can be read as.
pub trait Field<'a>: Sized {
    /// What `parse` accepts, in words.
    fn expected() -> String;

    /// The value as this type, or `None` if it has another type or is out of range.
    fn parse(value: &'a Value) -> Option<Self>;
}

/// Far above any real size, yet the product of two fits the limits of a graph.
const MAX_SIZE: u64 = 1 << 24;

macro_rules! field {
    ($type:ty, $expected:literal, $parse:expr) => {
        impl<'a> Field<'a> for $type {
            fn expected() -> String {
                format!($expected)
            }

            fn parse(value: &'a Value) -> Option<Self> {
                let parse: fn(&'a Value) -> Option<Self> = $parse;
                parse(value)
            }
        }
    };
}

field!(bool, "true or false", Value::as_bool);
field!(&'a str, "a string", Value::as_str);
field!(i64, "a whole number", Value::as_i64);
field!(u32, "a token id", |value| value.as_u64()?.try_into().ok());
field!(f32, "a number", |value| value
    .as_f64()
    .map(|number| number as f32));
// Within these bounds, the quotient of two such numbers times any position is still a finite `f32`.
field!(f64, "a positive number, from 1e-15 to 1e15", |value| value
    .as_f64()
    .filter(|x| (1e-15..=1e15).contains(x)));
field!(usize, "a whole number from 1 to {MAX_SIZE}", |value| {
    value
        .as_u64()
        .filter(|size| (1..=MAX_SIZE).contains(size))
        .map(|size| size as usize)
});

/// A single item is read as a list of one.
impl<'a, T: Field<'a>> Field<'a> for Vec<T> {
    fn expected() -> String {
        format!("a list in which each item is {}", T::expected())
    }

    fn parse(value: &'a Value) -> Option<Self> {
        value
            .as_array()
            .map_or(std::slice::from_ref(value), Vec::as_slice)
            .iter()
            .map(T::parse)
            .collect()
    }
}

/// The fields of a JSON object, such as `config.json`, or of GGUF's metadata. A field that is null
/// counts as absent.
pub struct Config {
    path: PathBuf,
    /// Precedes the names of the fields in errors.
    prefix: String,
    fields: Map<String, Value>,
    /// The keys that have been looked up, for [`Config::refuse_unread`].
    asked_for: Mutex<BTreeSet<String>>,
}

impl Config {
    /// A config whose errors name `path`.
    pub fn new(path: &Path, fields: Map<String, Value>) -> Self {
        Self {
            path: path.into(),
            prefix: String::new(),
            fields,
            asked_for: Mutex::default(),
        }
    }

    fn asked_for(&self) -> MutexGuard<'_, BTreeSet<String>> {
        self.asked_for
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
    }

    /// Reads a JSON file that holds an object.
    pub fn read(path: &Path) -> Result<Self> {
        Ok(Self::new(path, json::read(path, "JSON object")?))
    }

    /// Reads a JSON file that holds a list of objects.
    pub fn read_list(path: &Path) -> Result<Vec<Self>> {
        let list: Vec<Map<_, _>> = json::read(path, "JSON list of objects")?;
        Ok(list
            .into_iter()
            .map(|fields| Self::new(path, fields))
            .collect())
    }

    /// The fields of the object at `key`. An absent object has no fields.
    pub fn object(&self, key: &str) -> Result<Self> {
        match self.value(key) {
            None => Ok(self.part(key, Map::new())),
            Some(Value::Object(fields)) => Ok(self.part(key, fields.clone())),
            Some(_) => Err(self.invalid(key, "an object")),
        }
    }

    /// The fields whose names start with `key` and a dot, without that prefix.
    pub fn section(&self, key: &str) -> Self {
        let inner = |name: &str| Some(name.strip_prefix(key)?.strip_prefix('.')?.to_owned());
        self.part(
            key,
            self.fields
                .iter()
                .filter_map(|(name, value)| Some((inner(name)?, value.clone())))
                .collect(),
        )
    }

    fn part(&self, key: &str, fields: Map<String, Value>) -> Self {
        Self {
            prefix: format!("{}{key}.", self.prefix),
            ..Self::new(&self.path, fields)
        }
    }

    /// These fields, with those of `defaults` that are absent. A field that is null stays so.
    #[must_use]
    pub fn with_defaults(&self, defaults: &Value) -> Self {
        let mut fields = defaults.as_object().cloned().unwrap_or_default();
        fields.extend(self.fields.clone());
        Self {
            prefix: self.prefix.clone(),
            ..Self::new(&self.path, fields)
        }
    }

    /// Adds or replaces the field `key`.
    pub fn set(&mut self, key: &str, value: Value) {
        self.fields.insert(key.into(), value);
    }

    /// All fields, null ones included.
    pub fn fields(&self) -> &Map<String, Value> {
        &self.fields
    }

    /// The value at `key`, unless it is absent or null.
    pub fn value(&self, key: &str) -> Option<&Value> {
        self.asked_for().insert(key.into());
        self.fields.get(key).filter(|value| !value.is_null())
    }

    /// Whether `key` holds anything but false, zero or an empty collection.
    pub fn is_set(&self, key: &str) -> bool {
        self.value(key).is_some_and(|value| match value {
            Value::Array(items) => !items.is_empty(),
            Value::Object(fields) => !fields.is_empty(),
            _ => value.as_bool() != Some(false) && value.as_f64() != Some(0.0),
        })
    }

    /// For a field with two names: `other` if this config has that field, and otherwise `key`.
    pub fn either<'k>(&self, key: &'k str, other: &'k str) -> &'k str {
        if self.value(other).is_some() {
            other
        } else {
            key
        }
    }

    /// The value at `key`, if there is one. Fails if it is no `T`.
    pub fn optional<'a, T: Field<'a>>(&'a self, key: &str) -> Result<Option<T>> {
        self.value(key)
            .map(|value| T::parse(value).ok_or_else(|| self.invalid(key, T::expected())))
            .transpose()
    }

    /// The value at `key`, or `default`. Fails if the value is no `T`.
    pub fn or<'a, T: Field<'a>>(&'a self, key: &str, default: T) -> Result<T> {
        Ok(self.optional(key)?.unwrap_or(default))
    }

    /// The value at `key`. Fails if it is absent or no `T`.
    pub fn required<'a, T: Field<'a>>(&'a self, key: &str) -> Result<T> {
        self.optional(key)?
            .ok_or_else(|| self.invalid(key, T::expected()))
    }

    /// Looks up the string at `key`, or else `default`, among `choices`.
    pub fn choice<T: Copy>(&self, key: &str, default: &str, choices: &[(&str, T)]) -> Result<T> {
        self.meaning(key, self.or(key, default)?, choices)
    }

    /// Looks up the Python class at `key`, or else `default`, among `choices`. The class's module
    /// is ignored.
    pub fn class<T: Copy>(&self, key: &str, default: &str, choices: &[(&str, T)]) -> Result<T> {
        let path = self.or(key, default)?;
        self.meaning(
            key,
            path.rsplit_once('.').map_or(path, |(_, class)| class),
            choices,
        )
    }

    /// Looks up `name`, which was found at `key`, among `choices`.
    pub fn meaning<T: Copy>(&self, key: &str, name: &str, choices: &[(&str, T)]) -> Result<T> {
        let found = choices
            .iter()
            .find(|(choice, _)| *choice == name)
            .map(|&(_, meaning)| meaning);
        found.ok_or_else(|| self.not_among(key, choices.iter().map(|&(choice, _)| choice)))
    }

    /// Fails if `key` is set, for a field that would change the result but is not supported.
    pub fn refuse(&self, key: &str) -> Result<()> {
        let remedy = "which is not supported; remove the field if the model does not depend on it";
        if self.is_set(key) {
            Err(self.error(key, remedy))
        } else {
            Ok(())
        }
    }

    /// Fails if any of `keys` is set.
    pub fn refuse_all(&self, keys: &[&str]) -> Result<()> {
        keys.iter().try_for_each(|key| self.refuse(key))
    }

    /// Fails if a field is set that was never looked up and is not one of the `harmless` ones.
    pub fn refuse_unread(&self, harmless: &[&str]) -> Result<()> {
        let is_unknown =
            |key: &&String| !harmless.contains(&key.as_str()) && !self.asked_for().contains(*key);
        self.fields
            .keys()
            .filter(is_unknown)
            .try_for_each(|key| self.refuse(key))
    }

    /// The error for a value at `key` that is none of `choices`.
    pub fn not_among<'c>(&self, key: &str, choices: impl IntoIterator<Item = &'c str>) -> Error {
        let choices: Vec<&str> = choices.into_iter().collect();
        self.error(
            key,
            format!("but only these are supported: {}", choices.join(", ")),
        )
    }

    /// The error for a value at `key` that is not what is `expected`.
    pub fn invalid(&self, key: &str, expected: impl Display) -> Error {
        self.error(key, format!("but must be {expected}"))
    }

    /// An error that quotes the value at `key` and goes on with `comment`.
    pub fn error(&self, key: &str, comment: impl Display) -> Error {
        const MAX_SHOWN: usize = 80;
        let mut shown = self.value(key).map_or("missing".into(), Value::to_string);
        if shown.len() > MAX_SHOWN {
            shown.replace_range(shown.floor_char_boundary(MAX_SHOWN).., "...");
        }
        let path = self.path.clone();
        let field = format!("{}{key}", self.prefix);
        Error::Field {
            path,
            field,
            problem: format!("is {shown}, {comment}"),
        }
    }
}
