//! The `tojson` that transformers gives chat templates, which is Python's `json.dumps`. Jinja's own
//! escapes for HTML, and a model would then read its tools in a spelling that it was never trained
//! on.

use minijinja::value::ValueKind;
use minijinja::{Error, State, Value};

use super::python::{self, Arguments, FilterArgs, invalid};

/// Writes a value as JSON. The `placeholders` are never escaped.
pub fn tojson(
    state: &State,
    value: &Value,
    args: FilterArgs,
    placeholders: &[char],
) -> Result<String, Error> {
    let arguments =
        Arguments::of_filter(args, ["ensure_ascii", "indent", "separators", "sort_keys"])?;
    let indent = match arguments.get::<Option<&Value>>(1)? {
        None => None,
        Some(indent) => Some(match indent.as_str() {
            Some(text) => text.to_owned(),
            None => " ".repeat(arguments.get::<u8>(1)?.into()),
        }),
    };
    let separators: Option<Vec<String>> = arguments.get(2)?;
    let [item_separator, key_separator] = match separators.as_deref() {
        None => [if indent.is_some() { "," } else { ", " }, ": "],
        Some([item, key]) => [item.as_str(), key.as_str()],
        Some(_) => return Err(invalid("tojson takes two separators")),
    };
    let mut writer = Writer {
        text: String::new(),
        ensure_ascii: arguments.is_true(0),
        sort_keys: arguments.is_true(3),
        indent,
        item_separator,
        key_separator,
        placeholders,
    };
    writer.value(state, value, 0)?;
    Ok(writer.text)
}

struct Writer<'a> {
    text: String,
    ensure_ascii: bool,
    sort_keys: bool,
    indent: Option<String>,
    item_separator: &'a str,
    key_separator: &'a str,
    placeholders: &'a [char],
}

impl Writer<'_> {
    fn value(&mut self, state: &State, value: &Value, depth: usize) -> Result<(), Error> {
        let layout =
            self.indent.as_ref().map_or(0, String::len) * depth + self.item_separator.len();
        python::charge(
            state,
            depth,
            layout + self.key_separator.len() + value.as_str().map_or(0, str::len),
        )?;
        match value.kind() {
            ValueKind::String => self.string(value.as_str().unwrap_or_default()),
            ValueKind::Map | ValueKind::Seq | ValueKind::Iterable => {
                self.collection(state, value, depth)?
            }
            _ => self.text += &scalar(value)?,
        }
        Ok(())
    }

    fn collection(&mut self, state: &State, value: &Value, depth: usize) -> Result<(), Error> {
        let is_map = value.kind() == ValueKind::Map;
        let mut items: Box<dyn Iterator<Item = Value>> = Box::new(value.try_iter()?);
        if is_map && self.sort_keys {
            let mut keys: Vec<Value> = items.collect();
            keys.sort();
            items = Box::new(keys.into_iter());
        }
        self.text.push(if is_map { '{' } else { '[' });
        let mut is_empty = true;
        for item in items {
            if !std::mem::take(&mut is_empty) {
                self.text += self.item_separator;
            }
            self.new_line(depth + 1);
            if is_map {
                let key = item
                    .as_str()
                    .map_or_else(|| scalar(&item), |key| Ok(key.into()))?;
                self.value(state, &key.into(), depth)?;
                self.text += self.key_separator;
                self.value(state, &value.get_item(&item)?, depth + 1)?;
            } else {
                self.value(state, &item, depth + 1)?;
            }
        }
        if !is_empty {
            self.new_line(depth);
        }
        self.text.push(if is_map { '}' } else { ']' });
        Ok(())
    }

    fn new_line(&mut self, depth: usize) {
        if let Some(indent) = &self.indent {
            self.text.push('\n');
            self.text += &indent.repeat(depth);
        }
    }

    fn string(&mut self, text: &str) {
        for character in serde_json::to_string(text)
            .expect("it is plain data")
            .chars()
        {
            if self.ensure_ascii && character > '~' && !self.placeholders.contains(&character) {
                for unit in character.encode_utf16(&mut [0; 2]) {
                    self.text += &format!("\\u{unit:04x}");
                }
            } else {
                self.text.push(character);
            }
        }
    }
}

fn scalar(value: &Value) -> Result<String, Error> {
    Ok(match (value.kind(), python::as_float(value)) {
        (_, Some(number)) => python::float(number)
            .replace("nan", "NaN")
            .replace("inf", "Infinity"),
        (ValueKind::Number, _) => value.to_string(),
        (ValueKind::Bool, _) => value.is_true().to_string(),
        (ValueKind::None, _) => "null".into(),
        (kind, _) => {
            return Err(invalid(format!(
                "a value of type {kind} cannot be written as JSON"
            )));
        }
    })
}
