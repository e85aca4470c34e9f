//! Lays a conversation out by a model's Jinja template, in the environment that transformers gives it.

use std::collections::BTreeMap;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{Environment, ErrorKind};
use serde::Serialize;

use crate::{Error, Message};

/// Templates come with models, so one that would run for hours has to fail instead.
const MAX_INSTRUCTIONS: u64 = 50_000_000;

#[derive(Serialize)]
struct Variables<'a> {
    messages: &'a [Message],
    add_generation_prompt: bool,
    tools: (),
    documents: (),
    #[serde(flatten)]
    special_tokens: &'a BTreeMap<String, String>,
}

pub fn render(
    template: &str,
    special_tokens: &BTreeMap<String, String>,
    messages: &[Message],
) -> Result<String, Error> {
    if messages.is_empty() {
        return Err(Error::NoMessages);
    }
    let mut environment = Environment::new();
    let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build();
    environment.set_syntax(syntax.expect("the delimiters are the usual ones"));
    environment.set_fuel(Some(MAX_INSTRUCTIONS));
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.add_function("raise_exception", |message: String| Err::<(), _>(refusal(message)));
    environment.add_function("strftime_now", |format: &str| {
        jiff::fmt::strtime::format(format, jiff::Timestamp::now()).map_err(|error| refusal(error.to_string()))
    });
    let variables = Variables { messages, add_generation_prompt: true, tools: (), documents: (), special_tokens };
    let text = environment.render_str(&without_generation_tags(template), Serde(variables));
    text.map_err(|error| Error::Template(error.to_string()))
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
        render(template, &special_tokens, &[Message::new("user", " a<b "), Message::new("assistant", "c")])
    }

    #[test]
    fn has_what_real_templates_use() {
        let cases = [
            ("{{ bos_token }}{{ messages[0]['content'].strip() }}", "<s>a<b"),
            ("  {% for m in messages %}\n{{ m.role }}\n  {% break %}\n{% endfor %}\n", "user\n"),
            ("{% if add_generation_prompt and tools is none %}go{% endif %}", "go"),
            ("a {%- generation -%} b {% endgeneration %}", "ab "),
            ("{{ strftime_now('%Y') | length }}", "4"),
        ];
        for (template, expected) in cases {
            assert_eq!(rendered(template).unwrap(), expected, "{template}");
        }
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
}
