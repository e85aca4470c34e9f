//! Lays a conversation out by a model's Jinja template, in the environment that transformers gives it.

use std::collections::BTreeMap;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{Environment, ErrorKind};
use serde_json::{Map, Value, json};

use crate::tojson::tojson;
use crate::{Error, Message};

/// Templates come with models, so one that would run for hours has to fail instead.
const MAX_INSTRUCTIONS: u64 = 50_000_000;

const USUAL_ROLES: [&str; 4] = ["system", "user", "assistant", "tool"];

pub type Variables = Map<String, Value>;

pub fn variables_of(messages: &[Message]) -> Variables {
    Variables::from_iter([("messages".into(), json!(messages))])
}

pub fn render(template: &str, special_tokens: &BTreeMap<String, String>, given: Variables) -> Result<String, Error> {
    let usual = [("add_generation_prompt", true.into()), ("tools", Value::Null), ("documents", Value::Null)];
    let tokens = special_tokens.iter().map(|(name, text)| (name.as_str(), text.as_str().into()));
    let mut variables: Variables = usual.into_iter().chain(tokens).map(|(name, value)| (name.into(), value)).collect();
    variables.extend(given);
    let messages = variables.get("messages").and_then(Value::as_array).filter(|all| !all.is_empty());
    // Most templates would write a mistyped role into the prompt, or drop its message.
    let is_known = |role: &str| {
        USUAL_ROLES.contains(&role)
            || ['"', '\''].iter().any(|quote| template.contains(&format!("{quote}{role}{quote}")))
    };
    let mut roles = messages.ok_or(Error::NoMessages)?.iter().map(|message| &message["role"]);
    if let Some(role) = roles.find(|role| !role.as_str().is_some_and(is_known)) {
        return Err(Error::Role(role.to_string()));
    }
    let (environment, source) = (environment(), without_generation_tags(template));
    let failure = |error: minijinja::Error| Error::Template(error.to_string());
    let template = environment.template_from_str(&source).map_err(failure)?;
    let text = template.render(Serde(&variables)).map_err(failure)?;

    // A template that knows nothing of tools says so only by giving the same text without them.
    let is_same = |variables: &Variables| template.render(Serde(variables)).is_ok_and(|other| other == text);
    let tools = variables["tools"].take();
    if has_items(&tools) && is_same(&variables) {
        return Err(Error::Dropped("`tools`"));
    }
    variables["tools"] = tools;
    let messages = variables["messages"].as_array_mut().into_iter().flatten();
    let calls = messages.filter_map(|message| message.as_object_mut()?.shift_remove("tool_calls"));
    if calls.filter(has_items).count() > 0 && is_same(&variables) {
        return Err(Error::Dropped("`tool_calls`"));
    }
    Ok(text)
}

fn has_items(list: &Value) -> bool {
    list.as_array().is_some_and(|items| !items.is_empty())
}

fn environment() -> Environment<'static> {
    let mut environment = Environment::new();
    let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build();
    environment.set_syntax(syntax.expect("the delimiters are the usual ones"));
    environment.set_fuel(Some(MAX_INSTRUCTIONS));
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.add_function("raise_exception", |message: String| Err::<(), _>(refusal(message)));
    environment.add_function("strftime_now", |format: &str| {
        jiff::fmt::strtime::format(format, jiff::Timestamp::now()).map_err(|error| refusal(error.to_string()))
    });
    environment.add_filter("tojson", tojson);
    environment
}

fn refusal(message: String) -> minijinja::Error {
    minijinja::Error::new(ErrorKind::InvalidOperation, message)
}

/// `{% generation %}` only marks the assistant's text for training. A condition in its place trims the same spaces.
fn without_generation_tags(template: &str) -> String {
    let tags = template.split("{%").map(|rest| {
        let name = rest.split_once("%}").map(|(tag, _)| tag.trim_matches(['-', '+', ' ']));
        match name {
            Some(name @ "generation") => rest.replacen(name, "if true", 1),
            Some(name @ "endgeneration") => rest.replacen(name, "endif", 1),
            _ => rest.into(),
        }
    });
    tags.collect::<Vec<_>>().join("{%")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rendered(template: &str) -> Result<String, Error> {
        let special_tokens = BTreeMap::from([("bos_token".into(), "<s>".into())]);
        let messages = [Message::new("user", " a<b "), Message::new("assistant", "c")];
        render(template, &special_tokens, variables_of(&messages))
    }

    #[test]
    fn has_what_real_templates_use() {
        let cases = [
            ("{{ bos_token }}{{ messages[0]['content'].strip() }}", "<s>a<b"),
            ("  {% for m in messages %}\n{{ m.role }}\n  {% break %}\n{% endfor %}\n", "user\n"),
            ("{% if add_generation_prompt and tools is none %}go{% endif %}", "go"),
            ("a {%- generation -%} b {% endgeneration %}", "ab "),
            ("{{ strftime_now('%Y') | length }}", "4"),
            ("{{ messages[0] | tojson }}", r#"{"role": "user", "content": " a<b "}"#),
            ("{{ [1, 'é'] | tojson(indent=2, ensure_ascii=False) }}", "[\n  1,\n  \"é\"\n]"),
            ("{{ {'b': 1, 'a': 2} | tojson(sort_keys=True, separators=(',', ':')) }}", r#"{"a":2,"b":1}"#),
            ("{{ '🦀' | tojson(ensure_ascii=True) }}", r#""\ud83e\udd80""#),
        ];
        for (template, expected) in cases {
            assert_eq!(rendered(template).unwrap(), expected, "{template}");
        }
    }

    #[test]
    fn tools_and_their_calls_must_leave_a_trace() {
        let given = json!({"messages": [{"role": "assistant", "tool_calls": ["call"]}], "tools": ["tool"]});
        let rendered = |template| render(template, &BTreeMap::new(), given.as_object().unwrap().clone());
        assert!(matches!(rendered("{{ messages | tojson }}"), Err(Error::Dropped("`tools`"))));
        assert!(matches!(rendered("{{ tools | tojson }}"), Err(Error::Dropped("`tool_calls`"))));
        assert_eq!(rendered("{{ tools[0] }} {{ messages[0].tool_calls[0] }}").unwrap(), "tool call");
    }

    #[test]
    fn failures_say_why() {
        let cases = [
            ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
            ("{% if %}", "syntax error"),
            ("{% for a in range(99999) %}{% for b in range(99999) %}{{ '' }}{% endfor %}{% endfor %}", "fuel"),
        ];
        for (template, cause) in cases {
            let message = rendered(template).unwrap_err().to_string();
            assert!(message.contains(cause), "{message}");
        }
    }

    #[test]
    fn a_role_must_be_usual_or_in_the_template() {
        let render = |template| render(template, &BTreeMap::new(), variables_of(&[Message::new("critic", "a")]));
        assert!(render("{{ messages[0].role }}").unwrap_err().to_string().contains("unknown role \"critic\""));
        assert_eq!(render("{% if messages[0].role == 'critic' %}known{% endif %}").unwrap(), "known");
    }
}
