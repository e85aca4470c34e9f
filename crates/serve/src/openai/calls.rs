//! Finds tool calls in a reply as it comes. Text that may be a call is held until the reply ends, and is given as text
//! after all if it is not one. The forms are:
//!
//! - Hermes and Qwen: `<tool_call>{"name": .., "arguments": ..}</tool_call>`, any number of times.
//! - Llama 3: `{"name": .., "parameters": ..}` as the whole reply or after `<|python_tag|>`, several with `;` between.
//! - Mistral: `[TOOL_CALLS][{"name": .., "arguments": ..}, ..]`, or `[TOOL_CALLS]name[ARGS]{..}` for each.

use serde::Deserialize;
use serde_json::{Deserializer, Map, Value};

/// The first three begin calls. A model may have any of them as a special token.
pub const MARKERS: [&str; 5] = ["<tool_call>", "<|python_tag|>", "[TOOL_CALLS]", "</tool_call>", ARGUMENTS];
const ARGUMENTS: &str = "[ARGS]";

#[derive(Clone)]
pub struct Callable {
    pub names: Vec<String>,
    /// Further calls of a reply are dropped.
    pub most: usize,
}

#[derive(Debug, Deserialize, PartialEq)]
pub struct Call {
    pub name: String,
    #[serde(alias = "parameters")]
    pub arguments: Map<String, Value>,
}

pub struct CallFinder {
    callable: Callable,
    held: String,
    has_released: bool,
}

impl CallFinder {
    pub fn new(callable: Callable) -> Self {
        Self { callable, held: String::new(), has_released: false }
    }

    /// The text that is now known to be no part of a call.
    pub fn push(&mut self, piece: &str) -> String {
        self.held += piece;
        let is_json = !self.has_released && self.held.trim_start().starts_with(['{', '[']);
        let may_open =
            |rest: &str| MARKERS[..3].iter().any(|marker| rest.starts_with(marker) || marker.starts_with(rest));
        let start =
            self.held.char_indices().map(|(place, _)| place).find(|&place| is_json || may_open(&self.held[place..]));
        // Blanks before a call belong to it.
        let end = self.held[..start.unwrap_or(self.held.len())].trim_end().len();
        self.has_released |= end > 0;
        self.held.drain(..end).collect()
    }

    /// The rest of the text, and the calls.
    pub fn finish(&mut self) -> (String, Vec<Call>) {
        let held = std::mem::take(&mut self.held);
        match parse(&held) {
            Some((mut calls, rest)) if calls.iter().all(|call| self.callable.names.contains(&call.name)) => {
                calls.truncate(self.callable.most);
                (rest.into(), calls)
            }
            _ => (held, Vec::new()),
        }
    }
}

/// The calls that `text` begins with, if there are any, and what follows them.
fn parse(mut text: &str) -> Option<(Vec<Call>, &str)> {
    let mut calls = Vec::new();
    loop {
        text = text.trim_start_matches(|character: char| character.is_whitespace() || character == ';');
        if let Some(rest) = MARKERS.iter().find_map(|marker| text.strip_prefix(marker)) {
            text = rest;
        } else if let Some((more, rest)) = leading_calls(text) {
            calls.extend(more);
            text = rest;
        } else {
            return (!calls.is_empty()).then_some((calls, text));
        }
    }
}

fn leading_calls(text: &str) -> Option<(Vec<Call>, &str)> {
    match text.chars().next()? {
        '{' => leading(text).map(|(call, rest)| (vec![call], rest)),
        '[' => leading(text),
        _ => {
            let (name, arguments) = text.split_once(ARGUMENTS)?;
            leading(arguments).map(|(arguments, rest)| (vec![Call { name: name.into(), arguments }], rest))
        }
    }
}

fn leading<'a, T: Deserialize<'a>>(text: &'a str) -> Option<(T, &'a str)> {
    let mut values = Deserializer::from_str(text).into_iter();
    Some((values.next()?.ok()?, &text[values.byte_offset()..]))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The text that is streamed, the text at the end, and each call as its name and argument.
    fn read(reply: &str, most: usize) -> (String, String, Vec<String>) {
        let mut finder = CallFinder::new(Callable { names: vec!["f".into(), "g".into()], most });
        let streamed = reply.chars().map(|character| finder.push(&character.to_string())).collect();
        let (rest, calls) = finder.finish();
        (streamed, rest, calls.iter().map(|call| format!("{}{}", call.name, call.arguments["x"])).collect())
    }

    #[test]
    fn knows_the_common_forms() {
        let (f, g) = (r#"{"name": "f", "arguments": {"x": 1}}"#, r#"{"name": "g", "parameters": {"x": 2}}"#);
        let cases = [
            ("", format!("<tool_call>\n{f}\n</tool_call>\n<tool_call>\n{g}\n</tool_call>")),
            ("Let me see…", format!("\n\n<tool_call>[{f}, {g}]</tool_call>")),
            ("", format!(" {f}; {g}")),
            ("", format!("<|python_tag|>{f};{g}")),
            ("Sure.", format!("[TOOL_CALLS] [{f}, {g}]")),
            ("", r#"[TOOL_CALLS]f[ARGS]{"x": 1}[TOOL_CALLS]g[ARGS]{"x": 2}"#.into()),
        ];
        for (text, calls) in cases {
            let reply = format!("{text}{calls}");
            assert_eq!(read(&reply, 9), (text.into(), String::new(), vec!["f1".into(), "g2".into()]), "{reply}");
            assert_eq!(read(&reply, 1).2, ["f1"]);
        }
    }

    #[test]
    fn nothing_else_is_lost() {
        let cases = [
            ("a <b> [c] {\"name\": \"f\", \"arguments\": {}}", " \n"),
            ("a", " <tool_call>{\"name\": \"f\", \"argu"),
            ("", "{\"name\": \"unknown\", \"arguments\": {}}"),
            ("", "[1, 2]"),
            ("a", "<tool"),
        ];
        for (streamed, rest) in cases {
            assert_eq!(read(&format!("{streamed}{rest}"), 9), (streamed.into(), rest.into(), Vec::new()));
        }
    }
}
