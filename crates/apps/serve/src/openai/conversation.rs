//! Turns OpenAI's messages into those that chat templates expect.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::parameters::unsupported;
use crate::ApiError;
use crate::json::ValueCount;

#[derive(Deserialize, Serialize)]
pub struct Message {
    role: String,
    #[serde(default)]
    content: Value,
    /// The other fields, such as `name`, `tool_calls` and `tool_call_id`.
    #[serde(flatten)]
    others: Map<String, Value>,
}

impl Message {
    pub fn adapt_for_template(&mut self, values: &ValueCount) -> Result<(), ApiError> {
        if self.role == "developer" {
            self.role = "system".into();
        }
        self.content = text_of(self.content.take())?.into();
        // Clients send back the nulls of an answer, and templates ask only whether a field is
        // there.
        self.others.retain(|_, value| {
            !value.is_null() && value.as_array().is_none_or(|items| !items.is_empty())
        });
        if let Some(name) = ["audio", "function_call"]
            .into_iter()
            .find(|&name| self.others.contains_key(name))
        {
            return Err(unsupported(
                "messages",
                &format!("cannot have `{name}` here"),
            ));
        }
        let calls = self
            .others
            .get_mut("tool_calls")
            .and_then(Value::as_array_mut)
            .into_iter()
            .flatten();
        for arguments in calls.filter_map(|call| call.pointer_mut("/function/arguments")) {
            // Templates write them as JSON themselves, and would quote a string.
            let Some(text) = arguments.as_str() else {
                continue;
            };
            values.add(text)?;
            if let Ok(parsed) = serde_json::from_str(text) {
                *arguments = parsed;
            }
        }
        Ok(())
    }
}

fn text_of(content: Value) -> Result<String, ApiError> {
    match content {
        Value::Null => Ok(String::new()),
        Value::String(text) => Ok(text),
        Value::Array(parts) => Ok(parts
            .iter()
            .map(text_of_part)
            .collect::<Result<Vec<_>, _>>()?
            .join("\n")),
        _ => Err(ApiError::parameter(
            "messages",
            "must have a string or a list of parts as their `content`",
        )),
    }
}

fn text_of_part(part: &Value) -> Result<&str, ApiError> {
    let text = part["text"].as_str().filter(|_| part["type"] == "text");
    text.ok_or_else(|| {
        unsupported(
            "messages",
            &format!(
                "can have only text here, but a part has type {}",
                part["type"]
            ),
        )
    })
}
