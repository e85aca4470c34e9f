//! Reads JSON Lines whose values are objects with a field of text, or plain strings.

use anyhow::{Result, anyhow, bail, ensure};
use serde_json::{Map, Value};

use super::column::{self, HEAD};
use super::lines::Lines;
use super::{Hints, chat, decode, label_of, text_of};
use crate::{table, terminal};

pub struct Field {
    name: String,
    refuses_chat: bool,
}

impl Field {
    /// Looks no further ahead than the first line that settles it.
    pub fn choose(source: &str, lines: &mut Lines, hints: &Hints) -> Result<Self> {
        let first = lines.peek(0).unwrap_or_default().trim_ascii();
        ensure!(
            !first.starts_with(b"["),
            "it is a JSON array, and not JSON Lines; convert it with `jq -c '.[]'`"
        );
        ensure!(
            first != b"{",
            "its JSON is spread over lines; put each object on one, as `jq -c .` does"
        );
        let wanted = hints.column.as_deref().unwrap_or(column::USUAL);
        let mut names = Vec::new();
        let mut cells = Vec::new();
        let named = || Self {
            name: wanted.into(),
            refuses_chat: hints.refuses_chat(false),
        };
        let mut refusal = Ok(());
        for distance in 0..HEAD {
            let object = match lines.peek(distance).map(parse) {
                Some(Ok(Value::Object(object))) => object,
                Some(Ok(Value::String(_))) if hints.column.is_none() => return Ok(named()),
                _ => continue,
            };
            if hints.refuses_chat(false) {
                chat::refuse_object(&object)?;
            }
            if look_up(&object, wanted)?.is_some() {
                return Ok(named());
            }
            if hints.refuses_chat(true) {
                refusal = refusal.and_then(|()| chat::refuse_object(&object));
            }
            for (name, value) in object {
                let place = names
                    .iter()
                    .position(|known| *known == name)
                    .unwrap_or_else(|| {
                        names.push(name);
                        names.len() - 1
                    });
                cells.extend(value.as_str().map(|text| (place, text.into())));
            }
        }
        if names.is_empty() {
            lines.peek(0).map(parse).transpose()?;
            bail!("its lines are not JSON objects with a field of text");
        }
        ensure!(hints.column.is_none(), column::missing(wanted, &names));
        refusal?;
        let name = names.swap_remove(column::infer(&names, &cells, hints)?);
        terminal::note(&format!(
            "note: {source}: reading the field `{}`",
            table::excerpt(&name)
        ));
        Ok(Self {
            name,
            refuses_chat: hints.refuses_chat(true),
        })
    }

    pub fn read(&self, line: &[u8]) -> Result<String> {
        let name = &self.name;
        let value = parse(line)?;
        if self.refuses_chat
            && let Value::Object(object) = &value
        {
            chat::refuse_object(object)?;
        }
        match value {
            Value::String(text) => text_of(text.as_bytes()),
            Value::Object(object) => match look_up(&object, name)? {
                Some(Value::String(text)) => text_of(text.as_bytes()),
                Some(other) => bail!(
                    "`{name}` is {}, and not a string",
                    table::excerpt(&other.to_string())
                ),
                None => bail!("the object has no field `{name}`"),
            },
            _ => bail!("the line is neither a JSON object nor a string"),
        }
    }
}

/// What the object on `line` has in its field `name`.
pub fn label(line: &[u8], name: &str) -> Result<String> {
    let object = if let Value::Object(object) = parse(line)? {
        object
    } else {
        Map::new()
    };
    match look_up(&object, name)? {
        Some(Value::String(label)) => label_of(label.as_bytes()),
        Some(plain @ (Value::Number(_) | Value::Bool(_))) => Ok(plain.to_string()),
        Some(Value::Null) => bail!("the label is missing: `{name}` is null"),
        Some(other) => bail!(
            "`{name}` is {}, and not one label",
            table::excerpt(&other.to_string())
        ),
        None => Err(column::missing_labels(
            name,
            &object.keys().cloned().collect::<Vec<_>>(),
        )),
    }
}

fn look_up<'a>(object: &'a Map<String, Value>, name: &str) -> Result<Option<&'a Value>> {
    let place = column::find(&object.keys().collect::<Vec<_>>(), name)?;
    Ok(place.and_then(|place| object.values().nth(place)))
}

/// Fails if `line` is an object with chat data.
pub fn refuse_chat(line: &[u8]) -> Result<()> {
    if let Ok(Value::Object(object)) = parse(line) {
        chat::refuse_object(&object)
    } else {
        Ok(())
    }
}

pub fn is_object(line: &[u8]) -> bool {
    parse(line).is_ok_and(|value| value.is_object())
}

fn parse(line: &[u8]) -> Result<Value> {
    schwann_architectures::json::parse(decode::utf8(line)?).map_err(|error| {
        anyhow!(
            "the line is not JSON: {}",
            error.to_string().replace(" at line 1 column ", " at byte ")
        )
    })
}
