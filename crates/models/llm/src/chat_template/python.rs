//! How Python writes values, and how it binds the arguments of a call.

use std::borrow::Cow;

use minijinja::value::{ArgType, Kwargs, Rest, ValueKind, ValueOrKwargs, from_args};
use minijinja::{Error, ErrorKind, State, Value};

use super::escape::PRIVATE;

/// The deepest nesting that is written. A template can nest values without end, or make one that
/// holds itself.
const MAX_DEPTH: usize = 160;

pub fn invalid(message: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, message.to_string())
}

/// Consumes the fuel for a value of `bytes` that is nested `depth` levels deep.
pub fn charge(state: &State, depth: usize, bytes: usize) -> Result<(), Error> {
    if depth > MAX_DEPTH {
        return Err(invalid(format!(
            "a value is nested more than {MAX_DEPTH} deep"
        )));
    }
    state.consume_fuel(1 + bytes as u64 / 64)
}

/// Python's `str`.
pub fn text<'a>(state: &State, value: &'a Value) -> Result<Cow<'a, str>, Error> {
    if let Some(text) = value.as_str() {
        return Ok(text.into());
    }
    let mut text = String::new();
    if !value.is_undefined() {
        write_repr(state, value, 0, &mut text)?;
    }
    Ok(text.into())
}

fn write_repr(state: &State, value: &Value, depth: usize, out: &mut String) -> Result<(), Error> {
    charge(state, depth, value.as_str().map_or(0, str::len))?;
    let brackets = match value.kind() {
        ValueKind::Map => ["{", "}"],
        ValueKind::Seq if value.is_tuple() => {
            ["(", if value.len() == Some(1) { ",)" } else { ")" }]
        }
        ValueKind::Seq | ValueKind::Iterable => ["[", "]"],
        ValueKind::String => {
            write_printable(&format!("{value:?}"), out);
            return Ok(());
        }
        _ => {
            *out += &as_float(value).map_or_else(|| format!("{value:?}"), float);
            return Ok(());
        }
    };
    *out += brackets[0];
    for (index, item) in value.try_iter()?.enumerate() {
        if index > 0 {
            *out += ", ";
        }
        write_repr(state, &item, depth + 1, out)?;
        if value.kind() == ValueKind::Map {
            *out += ": ";
            write_repr(state, &value.get_item(&item)?, depth + 1, out)?;
        }
    }
    *out += brackets[1];
    Ok(())
}

/// minijinja escapes only control characters, and Python all that are not printable. The
/// private-use planes are left alone, since placeholders come from them.
fn write_printable(text: &str, out: &mut String) {
    for character in text.chars() {
        // After a letter, Rust escapes the same characters as Python.
        let is_printable =
            character.is_ascii() || format!("a{character}").escape_debug().count() == 2;
        match u32::from(character) {
            _ if is_printable || PRIVATE.contains(&character) => out.push(character),
            code @ ..=0xff => *out += &format!("\\x{code:02x}"),
            code @ ..=0xffff => *out += &format!("\\u{code:04x}"),
            code => *out += &format!("\\U{code:08x}"),
        }
    }
}

pub fn as_float(value: &Value) -> Option<f64> {
    if minijinja::tests::is_float(value) {
        f64::try_from(value.clone()).ok()
    } else {
        None
    }
}

/// Formats `number` as Python does. Rust's debug form changes to an exponent at the same point, but
/// writes it without a sign and a second digit.
pub fn float(number: f64) -> String {
    let text = format!("{number:?}").to_lowercase();
    match text
        .split_once('e')
        .and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?)))
    {
        Some((digits, exponent)) => format!("{digits}e{exponent:+03}"),
        None => text,
    }
}

/// Python also takes four control characters for spaces.
pub fn is_space(character: char) -> bool {
    character.is_whitespace() || ('\x1c'..='\x1f').contains(&character)
}

/// What a filter is called with besides its value, keywords included.
pub type FilterArgs = Rest<ValueOrKwargs>;

/// The arguments of a call, each of which may come by position or by name.
pub struct Arguments<const N: usize>([Option<Value>; N]);

impl<const N: usize> Arguments<N> {
    pub fn of_filter(args: FilterArgs, names: [&str; N]) -> Result<Self, Error> {
        Self::bind(&args.into_values(), names)
    }

    pub fn bind(args: &[Value], names: [&str; N]) -> Result<Self, Error> {
        let (positional, keywords): (&[Value], Kwargs) = from_args(args)?;
        if positional.len() > N {
            return Err(ErrorKind::TooManyArguments.into());
        }
        let mut values = [const { None }; N];
        for (index, name) in names.into_iter().enumerate() {
            let named = if keywords.has(name) {
                Some(keywords.get::<Value>(name)?)
            } else {
                None
            };
            values[index] = positional.get(index).cloned().or(named);
        }
        keywords.assert_all_used()?;
        Ok(Self(values))
    }

    /// `T` is an `Option` for an argument that may be missing or `None`.
    pub fn get<'a, T: ArgType<'a, Output = T>>(&'a self, index: usize) -> Result<T, Error> {
        T::from_value(self.0[index].as_ref().filter(|value| !value.is_none()))
    }

    pub fn or(&self, index: usize, default: impl Into<Value>) -> Value {
        self.0[index].clone().unwrap_or_else(|| default.into())
    }

    pub fn is_true(&self, index: usize) -> bool {
        self.0[index].as_ref().is_some_and(Value::is_true)
    }
}
