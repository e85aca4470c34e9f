//! Finds tool calls in a reply as it comes. Text that may be a call is held until the reply ends,
//! and is given as text after all if it is not one. The forms are:
//!
//! - Hermes and Qwen: `<tool_call>{"name": .., "arguments": ..}</tool_call>`, any number of times.
//! - Llama 3: `{"name": .., "parameters": ..}` as the whole reply or after `<|python_tag|>`,
//!   several with `;` between.
//! - Mistral: `[TOOL_CALLS][{"name": .., "arguments": ..}, ..]`, or `[TOOL_CALLS]name[ARGS]{..}`
//!   for each.
//!
//! A reasoning block is text, whatever calls the model drafts in it.

use std::sync::Arc;

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Deserializer, Map, Value};

const CALL_OPENERS: [&str; 3] = ["<tool_call>", "<|python_tag|>", "[TOOL_CALLS]"];
const CALL_CLOSER: &str = "</tool_call>";
const CALL_ID: &str = "[CALL_ID]";
const ARGUMENTS: &str = "[ARGS]";
const REASONING_OPENERS: [&str; 2] = ["<think>", "[THINK]"];
const REASONING_CLOSERS: [&str; 2] = ["</think>", "[/THINK]"];

/// All markers of tool calls and of reasoning. A model may have any of them as a special token.
pub fn markers() -> impl Iterator<Item = &'static str> {
    CALL_OPENERS
        .into_iter()
        .chain([CALL_CLOSER, CALL_ID, ARGUMENTS])
        .chain(REASONING_OPENERS)
        .chain(REASONING_CLOSERS)
}

/// Whether the reply to `prompt` starts within a reasoning block.
pub fn opens_reasoning(prompt: &str) -> bool {
    REASONING_OPENERS
        .iter()
        .any(|opener| prompt.trim_end().ends_with(opener))
}

/// The tools that a reply may call.
#[derive(Clone)]
pub struct AllowedTools {
    pub names: Arc<[String]>,
    /// The most calls in a reply. Further ones are dropped.
    pub max_calls: usize,
    /// Whether a schema makes the whole reply JSON, which leaves no room for reasoning.
    pub is_constrained: bool,
}

#[derive(Debug, Deserialize, PartialEq)]
pub struct ToolCall {
    pub name: String,
    #[serde(alias = "parameters")]
    pub arguments: Map<String, Value>,
}

#[derive(Clone)]
pub struct ToolCallParser {
    allowed_tools: AllowedTools,
    /// The text that may yet turn out to be a call.
    held: String,
    /// The section of the reply in which `held` begins.
    section: Section,
}

#[derive(Clone, Copy, PartialEq)]
enum Section {
    /// Before any text but reasoning, where bare JSON may be a call.
    Start,
    Reasoning,
    Text,
}

impl ToolCallParser {
    pub fn new(allowed_tools: AllowedTools, is_reasoning: bool) -> Self {
        Self {
            allowed_tools,
            held: String::new(),
            section: if is_reasoning {
                Section::Reasoning
            } else {
                Section::Start
            },
        }
    }

    /// Adds `text` to the reply, and returns the text that is now known to be no part of a call.
    pub fn push(&mut self, text: &str) -> String {
        self.held += text;
        // Blanks before a call belong to it, so `end` stays ahead of them.
        let mut end = 0;
        while let Some(length) = self.leading_text(end) {
            end += length;
        }
        self.held.drain(..end).collect()
    }

    /// The length of the next blanks and of the character or reasoning marker after them, unless
    /// that may begin a call or a marker.
    fn leading_text(&mut self, start: usize) -> Option<usize> {
        let rest = self.held[start..].trim_start();
        let blanks = self.held.len() - start - rest.len();
        let first = rest.chars().next()?;
        let is_reasoning = self.section == Section::Reasoning;
        let switches = if is_reasoning {
            REASONING_CLOSERS
        } else {
            REASONING_OPENERS
        };
        if let Some(marker) = switches.iter().find(|&marker| rest.starts_with(marker)) {
            self.section = if is_reasoning {
                Section::Start
            } else {
                Section::Reasoning
            };
            return Some(blanks + marker.len());
        }
        let may_be = |marker: &&str| rest.starts_with(marker) || marker.starts_with(rest);
        let is_json = self.section == Section::Start && matches!(first, '{' | '[');
        if switches.iter().any(may_be)
            || is_json
            || !is_reasoning && CALL_OPENERS.iter().any(may_be)
        {
            return None;
        }
        if !is_reasoning {
            self.section = Section::Text;
        }
        Some(blanks + first.len_utf8())
    }

    /// Ends the reply, and returns the rest of its text and its calls.
    pub fn finish(&mut self) -> (String, Vec<ToolCall>) {
        let mut text = String::new();
        let mut calls = Vec::new();
        while self.section != Section::Reasoning && !self.held.trim_start().is_empty() {
            let held = std::mem::take(&mut self.held);
            let rest = match parse(&held) {
                Some((found, rest))
                    if found
                        .iter()
                        .all(|call| self.allowed_tools.names.contains(&call.name)) =>
                {
                    calls.extend(found);
                    rest
                }
                // It was no call after all, but a later marker may begin one.
                found => {
                    let start = held.trim_start();
                    let after = found
                        .map(|(_, rest)| rest)
                        .or(leading::<IgnoredAny>(start).map(|(_, rest)| rest));
                    let rest = after.unwrap_or(&start[start.ceil_char_boundary(1)..]);
                    text += &held[..held.len() - rest.len()];
                    rest
                }
            };
            self.section = Section::Text;
            text += &self.push(rest);
        }
        calls.truncate(self.allowed_tools.max_calls);
        (text + &std::mem::take(&mut self.held), calls)
    }
}

/// The calls that `text` begins with, if there are any, and what follows them.
fn parse(mut text: &str) -> Option<(Vec<ToolCall>, &str)> {
    let mut calls = Vec::new();
    loop {
        text = text
            .trim_start_matches(|character: char| character.is_whitespace() || character == ';');
        if let Some(rest) = CALL_OPENERS
            .iter()
            .chain([&CALL_CLOSER])
            .find_map(|marker| text.strip_prefix(marker))
        {
            text = rest;
        } else if let Some((more, rest)) = leading_calls(text) {
            calls.extend(more);
            text = rest;
        } else {
            return (!calls.is_empty()).then_some((calls, text));
        }
    }
}

fn leading_calls(text: &str) -> Option<(Vec<ToolCall>, &str)> {
    match text.chars().next()? {
        '{' => leading(text).map(|(call, rest)| (vec![call], rest)),
        '[' => leading(text),
        _ => {
            let (name, arguments) = text.split_once(ARGUMENTS)?;
            let name = name.split_once(CALL_ID).map_or(name, |(name, _)| name);
            // Other text may come between two calls.
            if name.contains(['<', '[']) {
                return None;
            }
            let (arguments, rest) = leading(arguments)?;
            let call = ToolCall {
                name: name.into(),
                arguments,
            };
            Some((vec![call], rest))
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
    fn read(reply: &str, max_calls: usize) -> (String, String, Vec<String>) {
        read_after(false, reply, max_calls)
    }

    fn read_after(
        is_reasoning: bool,
        reply: &str,
        max_calls: usize,
    ) -> (String, String, Vec<String>) {
        let mut finder = ToolCallParser::new(
            AllowedTools {
                names: ["f".into(), "g".into()].into(),
                max_calls,
                is_constrained: false,
            },
            is_reasoning,
        );
        let streamed = reply
            .chars()
            .map(|character| finder.push(&character.to_string()))
            .collect();
        let (rest, calls) = finder.finish();
        (
            streamed,
            rest,
            calls
                .iter()
                .map(|call| format!("{}{}", call.name, call.arguments["x"]))
                .collect(),
        )
    }

    #[test]
    fn knows_the_common_forms() {
        let f = r#"{"name": "f", "arguments": {"x": 1}}"#;
        let g = r#"{"name": "g", "parameters": {"x": 2}}"#;
        let cases = [
            ("", format!("<tool_call>\n{f}\n</tool_call>\n<tool_call>\n{g}\n</tool_call>")),
            ("Let me see…", format!("\n\n<tool_call>[{f}, {g}]</tool_call>")),
            ("", format!(" {f}; {g}")),
            ("", format!("<|python_tag|>{f};{g}")),
            ("Sure.", format!("[TOOL_CALLS] [{f}, {g}]")),
            ("", r#"[TOOL_CALLS]f[ARGS]{"x": 1}[TOOL_CALLS]g[ARGS]{"x": 2}"#.into()),
            ("", r#"[TOOL_CALLS]f[CALL_ID]123456789[ARGS]{"x": 1}[TOOL_CALLS]g[CALL_ID]a[ARGS]{"x": 2}"#.into()),
        ];
        for (text, calls) in cases {
            let reply = format!("{text}{calls}");
            assert_eq!(
                read(&reply, 9),
                (text.into(), String::new(), vec!["f1".into(), "g2".into()]),
                "{reply}"
            );
            assert_eq!(read(&reply, 1).2, ["f1"]);
        }
    }

    #[test]
    fn a_call_in_reasoning_is_text_and_hides_no_other() {
        let json = |x| format!(r#"{{"name": "f", "arguments": {{"x": {x}}}}}"#);
        let call = |x| format!("<tool_call>{}</tool_call>", json(x));
        let draft = call("1");
        let cases = [
            (
                false,
                "<think>I put it in <tool_call> tags.</think>".into(),
                call("2"),
            ),
            (
                false,
                format!("<think>Maybe {draft} no, 2.</think>"),
                call("2"),
            ),
            (
                false,
                format!("[THINK]{draft}[/THINK]"),
                format!("\n\n{}", json("2")),
            ),
            (true, format!("{}\n{draft}</think>", json("1")), call("2")),
        ];
        for (is_reasoning, reasoning, real) in cases {
            let found = read_after(is_reasoning, &format!("{reasoning}{real}"), 9);
            assert_eq!(found, (reasoning.clone(), String::new(), vec!["f2".into()]));
            let unfinished = &reasoning[..reasoning.len() - "</think>".len()];
            assert_eq!(
                read_after(is_reasoning, unfinished, 9),
                (unfinished.into(), String::new(), Vec::new())
            );
        }

        let between = format!("<think>{draft}</think>Use <tool_call> again:");
        let (_, text, calls) = read(
            &format!("{}{between}{}", call("2"), call(r#""<think>""#)),
            9,
        );
        assert_eq!(
            (text, calls),
            (between, vec!["f2".into(), r#"f"<think>""#.into()])
        );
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
            assert_eq!(
                read(&format!("{streamed}{rest}"), 9),
                (streamed.into(), rest.into(), Vec::new())
            );
        }
    }
}
