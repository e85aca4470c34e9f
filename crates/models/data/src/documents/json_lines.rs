//! Reads JSON Lines whose values are objects with a field of text, or plain strings.

use serde_json::{Map, Value};

use super::column::{self, SNIFFED_LINES};
use super::lines::Lines;
use super::{
    DocumentError, DocumentReader, Example, Result, chat, encoding, excerpt, label_of, text_of,
};

/// The fields of each object that hold the text and the label.
pub struct Fields {
    text: String,
    label: Option<String>,
    refuses_chat: bool,
}

impl Fields {
    /// Chooses the text field, looking no further ahead than the first line that settles the
    /// choice.
    pub fn choose(source: &str, lines: &mut Lines, reader: &DocumentReader) -> Result<Self> {
        let first = lines.peek(0).unwrap_or_default().trim_ascii();
        if first.starts_with(b"[") {
            return Err(DocumentError::JsonArray);
        }
        if first == b"{" {
            return Err(DocumentError::MultilineJson);
        }
        let wanted = reader.options.column.as_deref().unwrap_or(column::DEFAULT);
        let mut names = Vec::new();
        let mut cells = Vec::new();
        let named = || Self {
            text: wanted.into(),
            label: reader.label_column.clone(),
            refuses_chat: reader.refuses_chat(),
        };
        let mut refusal = Ok(());
        for distance in 0..SNIFFED_LINES {
            let object = match lines.peek(distance).map(parse) {
                Some(Ok(Value::Object(object))) => object,
                Some(Ok(Value::String(_))) if reader.options.column.is_none() => return Ok(named()),
                _ => continue,
            };
            if reader.refuses_chat() {
                chat::refuse_object(&object)?;
            }
            if look_up(&object, wanted)?.is_some() {
                return Ok(named());
            }
            if reader.refuses_chat_when_inferring() {
                refusal = refusal.and_then(|()| chat::refuse_object(&object));
            }
            for (name, value) in object {
                let index = match names.iter().position(|known| *known == name) {
                    Some(index) => index,
                    None => {
                        names.push(name);
                        names.len() - 1
                    }
                };
                if let Value::String(text) = value {
                    cells.push((index, text));
                }
            }
        }
        if names.is_empty() {
            lines.peek(0).map(parse).transpose()?;
            return Err(DocumentError::NoJsonObjects);
        }
        if reader.options.column.is_some() {
            return Err(column::missing(wanted, &names));
        }
        refusal?;
        let name = names.swap_remove(column::infer(
            &names,
            &cells,
            reader.label_column.as_deref(),
        )?);
        reader.note(&format!("{source}: reading the field `{}`", excerpt(&name)));
        Ok(Self {
            text: name,
            label: reader.label_column.clone(),
            refuses_chat: reader.refuses_chat_when_inferring(),
        })
    }

    pub fn read(&self, line: &[u8]) -> Result<Example> {
        let value = parse(line)?;
        let (text, object) = match value {
            Value::String(text) => (text_of(text.as_bytes())?, Map::new()),
            Value::Object(object) => {
                if self.refuses_chat {
                    chat::refuse_object(&object)?;
                }
                (text_in(&object, &self.text)?, object)
            }
            _ => return Err(DocumentError::NotObjectOrString),
        };
        let label = self.label.as_ref().map(|field| label_in(&object, field));
        Ok(Example {
            text,
            label: label.transpose()?,
        })
    }
}

fn text_in(object: &Map<String, Value>, field: &str) -> Result<String> {
    match look_up(object, field)? {
        Some(Value::String(text)) => text_of(text.as_bytes()),
        Some(other) => Err(DocumentError::NotAString {
            field: field.into(),
            value: excerpt(&other.to_string()),
        }),
        None => Err(DocumentError::NoField(field.into())),
    }
}

fn label_in(object: &Map<String, Value>, field: &str) -> Result<String> {
    match look_up(object, field)? {
        Some(Value::String(label)) => label_of(label.as_bytes()),
        Some(scalar @ (Value::Number(_) | Value::Bool(_))) => Ok(scalar.to_string()),
        Some(Value::Null) => Err(DocumentError::NullLabel(field.into())),
        Some(other) => Err(DocumentError::NotALabel {
            field: field.into(),
            value: excerpt(&other.to_string()),
        }),
        None => {
            let fields: Vec<_> = object.keys().cloned().collect();
            Err(column::missing_labels(field, &fields))
        }
    }
}

fn look_up<'a>(object: &'a Map<String, Value>, name: &str) -> Result<Option<&'a Value>> {
    let index = column::find(&object.keys().collect::<Vec<_>>(), name)?;
    Ok(index.and_then(|index| object.values().nth(index)))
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
    schwann_checkpoint::json::parse(encoding::utf8(line)?).map_err(|error| {
        DocumentError::InvalidJson(error.to_string().replace(" at line 1 column ", " at byte "))
    })
}
