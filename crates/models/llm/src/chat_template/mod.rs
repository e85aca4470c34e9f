//! Lays a conversation out by a model's Jinja template, in the environment that transformers gives
//! it.

mod escape;
mod filters;
mod generators;
mod jinja;
mod methods;
mod python;
mod tojson;

use std::collections::BTreeMap;

use serde_json::{Map, Value, json};

use self::escape::Escaper;
use self::jinja::Program;
use crate::{Error, Message};

const USUAL_ROLES: [&str; 4] = ["system", "user", "assistant", "tool"];
/// The names under which clients send a message's reasoning. Templates read the first two.
const REASONING_FIELDS: [&str; 3] = ["reasoning_content", "thinking", "reasoning"];

pub type Variables = Map<String, Value>;

pub fn variables_of(messages: &[Message]) -> Variables {
    Variables::from_iter([("messages".into(), json!(messages))])
}

/// The text of a prompt.
#[derive(Debug)]
pub struct Rendered {
    pub text: String,
    /// The offsets of the characters that were replaced by placeholders, in ascending order. A
    /// control token that covers one of them comes from the conversation, and is plain text.
    pub literal_offsets: Vec<usize>,
}

pub struct Template {
    source: String,
    /// The variables that a conversation need not give.
    defaults: Variables,
    escaper: Escaper,
}

impl Template {
    /// Prepares the template `source`. Only the template may produce the `control_tokens`.
    pub fn new(
        source: &str,
        special_tokens: &BTreeMap<String, String>,
        control_tokens: &[&str],
    ) -> Result<Self, Error> {
        let usual = [
            ("add_generation_prompt", true.into()),
            ("tools", Value::Null),
            ("documents", Value::Null),
        ];
        let tokens = special_tokens
            .iter()
            .map(|(name, text)| (name.as_str(), text.as_str().into()));
        Ok(Self {
            source: jinja::preprocess(source),
            defaults: usual
                .into_iter()
                .chain(tokens)
                .map(|(name, value)| (name.into(), value))
                .collect(),
            escaper: Escaper::new(source, control_tokens)?,
        })
    }

    pub fn render(&self, mut conversation: Variables) -> Result<Rendered, Error> {
        let messages = conversation
            .get_mut("messages")
            .and_then(Value::as_array_mut)
            .filter(|all| !all.is_empty());
        for message in messages.ok_or(Error::NoMessages)? {
            self.check_role(&message["role"])?;
            copy_reasoning(message);
        }
        let program = Program::compile(&self.source).map_err(failure)?;
        let escaped = self.escaper.escape(&conversation)?;
        let mut variables = self.with_defaults(conversation);
        let text = program.run(&variables, Vec::new()).map_err(failure)?;
        check_tools_are_used(&program, &mut variables, &text)?;

        // Placeholders could mislead a template that looks at the text, so they are used only where
        // they change the result.
        if let Some((conversation, placeholders)) = escaped {
            let escaped = program
                .run(&self.with_defaults(conversation), placeholders.characters())
                .map_err(failure)?;
            if !self.escaper.have_same_tokens(&text, &escaped) {
                return Ok(placeholders.restore(&escaped));
            }
        }
        Ok(Rendered {
            text,
            literal_offsets: Vec::new(),
        })
    }

    fn with_defaults(&self, conversation: Variables) -> Variables {
        self.defaults
            .clone()
            .into_iter()
            .chain(conversation)
            .collect()
    }

    /// Fails for a role that is neither a usual one nor in the template. Most templates would write
    /// a mistyped role into the prompt, or drop its message.
    fn check_role(&self, role: &Value) -> Result<(), Error> {
        let is_quoted = |role: &str| {
            ['"', '\'']
                .iter()
                .any(|quote| self.source.contains(&format!("{quote}{role}{quote}")))
        };
        match role.as_str() {
            Some(role) if USUAL_ROLES.contains(&role) || is_quoted(role) => Ok(()),
            _ => Err(Error::Role(role.to_string())),
        }
    }
}

fn failure(error: minijinja::Error) -> Error {
    Error::Template(match error.kind() {
        minijinja::ErrorKind::OutOfFuel => {
            "it takes too much time or memory; shorten the conversation or its tools".into()
        }
        _ => error.to_string(),
    })
}

fn copy_reasoning(message: &mut Value) {
    let Some(reasoning) = REASONING_FIELDS
        .iter()
        .map(|name| &message[name])
        .find(|value| !value.is_null())
        .cloned()
    else {
        return;
    };
    if let Some(fields) = message.as_object_mut() {
        let thinking = fields
            .shift_remove("thinking")
            .unwrap_or_else(|| reasoning.clone());
        fields.shift_insert(0, "thinking".into(), thinking);
        fields.insert("reasoning_content".into(), reasoning);
    }
}

/// Fails if the template ignores tools or tool calls, which shows only in that it gives the same
/// `text` without them.
fn check_tools_are_used(
    program: &Program,
    variables: &mut Variables,
    text: &str,
) -> Result<(), Error> {
    let is_same = |variables: &Variables| {
        program
            .run(variables, Vec::new())
            .is_ok_and(|other| other == text)
    };
    let tools = variables["tools"].take();
    if has_items(&tools) && is_same(variables) {
        return Err(Error::Dropped("`tools`"));
    }
    variables["tools"] = tools;
    let messages = variables["messages"].as_array_mut().into_iter().flatten();
    let calls = messages.filter_map(|message| message.as_object_mut()?.shift_remove("tool_calls"));
    if calls.filter(has_items).count() > 0 && is_same(variables) {
        return Err(Error::Dropped("`tool_calls`"));
    }
    Ok(())
}

fn has_items(list: &Value) -> bool {
    list.as_array().is_some_and(|items| !items.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn render(
        source: &str,
        special_tokens: &BTreeMap<String, String>,
        given: Variables,
    ) -> Result<String, Error> {
        Ok(Template::new(source, special_tokens, &["<s>"])?
            .render(given)?
            .text)
    }

    fn rendered(template: &str) -> Result<String, Error> {
        let special_tokens = BTreeMap::from([("bos_token".into(), "<s>".into())]);
        let messages = [
            Message::new("user", " a<b "),
            Message::new("assistant", "c"),
        ];
        render(template, &special_tokens, variables_of(&messages))
    }

    #[test]
    fn has_what_real_templates_use() {
        let cases = [
            (
                "{{ bos_token }}{{ messages[0]['content'].strip() }}",
                "<s>a<b",
            ),
            (
                "  {% for m in messages %}\n{{ m.role }}\n  {% break %}\n{% endfor %}\n",
                "user\n",
            ),
            (
                "{% if add_generation_prompt and tools is none %}go{% endif %}",
                "go",
            ),
            ("a {%- generation -%} b {% endgeneration %}", "ab "),
            ("{{ strftime_now('%Y') | length }}", "4"),
            (
                "{{ messages[0] | tojson }}",
                r#"{"role": "user", "content": " a<b "}"#,
            ),
            (
                "{{ [1, 'é'] | tojson(indent=2, ensure_ascii=False) }}",
                "[\n  1,\n  \"é\"\n]",
            ),
            (
                "{{ {'b': 1, 'a': 2} | tojson(sort_keys=True, separators=(',', ':')) }}",
                r#"{"a":2,"b":1}"#,
            ),
            (
                "{{ '🦀' | tojson(ensure_ascii=True) }}",
                r#""\ud83e\udd80""#,
            ),
        ];
        for (template, expected) in cases {
            assert_eq!(rendered(template).unwrap(), expected, "{template}");
        }
    }

    #[test]
    fn tools_and_their_calls_must_leave_a_trace() {
        let conversation =
            json!({"messages": [{"role": "assistant", "tool_calls": ["call"]}], "tools": ["tool"]});
        let rendered = |template| {
            render(
                template,
                &BTreeMap::new(),
                conversation.as_object().unwrap().clone(),
            )
        };
        assert!(matches!(
            rendered("{{ messages | tojson }}"),
            Err(Error::Dropped("`tools`"))
        ));
        assert!(matches!(
            rendered("{{ tools | tojson }}"),
            Err(Error::Dropped("`tool_calls`"))
        ));
        assert_eq!(
            rendered("{{ tools[0] }} {{ messages[0].tool_calls[0] }}").unwrap(),
            "tool call"
        );
    }

    #[test]
    fn failures_say_why() {
        let cases = [
            (
                "{{ raise_exception('roles must alternate') }}",
                "roles must alternate",
            ),
            ("{% if %}", "syntax error"),
            (
                "{% for a in range(99999) %}{% for b in range(99999) %}{{ '' }}{% endfor %}{% endfor %}",
                "too much time",
            ),
            ("{{ 'a'.center(2 ** 40) }}", "too much time or memory"),
            (
                "{{ ([[0] * 9999] * 9999) | tojson }}",
                "too much time or memory",
            ),
            (
                "{% set a = namespace(b='b') %}{% for _ in range(40) %}{% set a.b = a.b ~ a.b %}{% endfor %}",
                "memory",
            ),
            (
                "{% set a = namespace(b=0) %}{% for _ in range(200) %}{% set a.b = [a.b] %}{% endfor %}{{ a.b }}",
                "nested",
            ),
            (
                "{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}",
                "recursion",
            ),
        ];
        for (template, cause) in cases {
            let message = rendered(template).unwrap_err().to_string();
            assert!(message.contains(cause), "{message}");
        }
    }

    #[test]
    fn a_role_must_be_usual_or_in_the_template() {
        let render = |template| {
            render(
                template,
                &BTreeMap::new(),
                variables_of(&[Message::new("critic", "a")]),
            )
        };
        assert!(
            render("{{ messages[0].role }}")
                .unwrap_err()
                .to_string()
                .contains("unknown role \"critic\"")
        );
        assert_eq!(
            render("{% if messages[0].role == 'critic' %}known{% endif %}").unwrap(),
            "known"
        );
    }
}
