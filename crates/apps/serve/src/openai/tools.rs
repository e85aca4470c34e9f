//! The tools that a request offers, and the schema that makes a model call one.

use std::sync::Arc;

use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::parameters::{Parameters, unsupported};
use super::tool_calls::AllowedTools;
use crate::ApiError;

pub struct Tools {
    /// The tools as the request gave them, for the chat template.
    pub definitions: Vec<Value>,
    /// The functions that may be called.
    functions: Vec<Function>,
    is_required: bool,
    is_parallel: bool,
}

#[derive(Deserialize)]
struct Function {
    name: String,
    parameters: Option<Map<String, Value>>,
    strict: Option<bool>,
}

impl Tools {
    /// Takes the parameters about tools. None if no tool may be called.
    pub fn take(parameters: &mut Parameters) -> Result<Option<Self>, ApiError> {
        let definitions: Vec<Value> = parameters.optional("tools")?.unwrap_or_default();
        let mut functions = definitions
            .iter()
            .map(function)
            .collect::<Result<Vec<_>, _>>()?;
        let is_parallel = parameters.optional("parallel_tool_calls")?.unwrap_or(true);
        let choice = parameters
            .optional("tool_choice")?
            .unwrap_or_else(|| json!("auto"));
        match choice.as_str() {
            Some("none") => return Ok(None),
            Some("auto") if functions.is_empty() => return Ok(None),
            Some("auto")
                if functions
                    .iter()
                    .any(|function| function.strict == Some(true)) =>
            {
                let problem = "can be `strict` only where a call is certain; leave that out, or set `tool_choice`";
                return Err(unsupported("tools", problem));
            }
            Some("auto" | "required") => {}
            _ => functions.retain(|function| choice["function"]["name"] == *function.name),
        }
        if functions.is_empty() {
            return Err(ApiError::parameter(
                "tool_choice",
                "must be `none`, `auto`, `required` or one of the `tools`",
            ));
        }
        Ok(Some(Self {
            definitions,
            functions,
            is_required: choice != "auto",
            is_parallel,
        }))
    }

    pub fn allowed_tools(&self, is_constrained: bool) -> AllowedTools {
        let names: Arc<[_]> = self
            .functions
            .iter()
            .map(|function| function.name.clone())
            .collect();
        AllowedTools {
            names,
            max_calls: if self.is_parallel { usize::MAX } else { 1 },
            is_constrained,
        }
    }

    /// The JSON schema that the reply must follow. `answer` is the schema of a reply that is no
    /// call.
    pub fn schema(&self, answer: Option<Value>) -> Option<Value> {
        let answer = if self.is_required {
            None
        } else {
            Some(answer?)
        };
        let calls = self.functions.iter().enumerate().map(|(index, function)| {
            let mut arguments = function
                .parameters
                .clone()
                .unwrap_or_else(|| Map::from_iter([("additionalProperties".into(), false.into())]));
            arguments.entry("type").or_insert("object".into());
            let arguments = rebase_refs(
                arguments.into(),
                &format!("#/anyOf/{index}/properties/arguments"),
            );
            json!({
                "type": "object",
                "properties": {"name": {"const": function.name}, "arguments": arguments},
                "required": ["name", "arguments"],
                "additionalProperties": false,
            })
        });
        let answer =
            answer.map(|answer| rebase_refs(answer, &format!("#/anyOf/{}", self.functions.len())));
        Some(json!({"anyOf": calls.chain(answer).collect::<Vec<_>>()}))
    }
}

fn function(tool: &Value) -> Result<Function, ApiError> {
    if tool["type"] != "function" {
        return Err(unsupported(
            "tools",
            &format!(
                "can only be functions here, but one has type {}",
                tool["type"]
            ),
        ));
    }
    Function::deserialize(&tool["function"])
        .map_err(|error| ApiError::parameter("tools", format!("is not valid: {error}")))
}

/// `schema` with its references to itself made to work from `root` within another.
fn rebase_refs(schema: Value, root: &str) -> Value {
    let field = |(key, value): (String, Value)| match value
        .as_str()
        .and_then(|text| text.strip_prefix('#'))
    {
        Some(pointer) if key == "$ref" => (key, format!("{root}{pointer}").into()),
        _ => (key, rebase_refs(value, root)),
    };
    match schema {
        Value::Object(fields) => fields.into_iter().map(field).collect(),
        Value::Array(items) => items
            .into_iter()
            .map(|item| rebase_refs(item, root))
            .collect(),
        other => other,
    }
}
