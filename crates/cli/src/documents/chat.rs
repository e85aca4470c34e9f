//! Recognizes rows that hold conversations, or prompts with their answers. To train on one field of those would pass over the rest.

use anyhow::{Result, bail};
use serde_json::{Map, Value};

use super::column;

const CONVERSATIONS: [&str; 2] = ["messages", "conversations"];
const PROMPTS: [&str; 9] =
    ["prompt", "instruction", "question", "query", "problem", "input", "inputs", "human", "user"];
const ANSWERS: [&str; 10] = [
    "completion",
    "completions",
    "output",
    "outputs",
    "response",
    "answer",
    "solution",
    "targets",
    "chosen",
    "assistant",
];
const OTHER_PAIRS: [[&str; 2]; 2] = [["chosen", "rejected"], ["role", "content"]];

/// Fails if columns of these `names` hold chat data.
pub fn refuse_columns(names: &[impl AsRef<str>]) -> Result<()> {
    let find = |wanted: &[&str]| {
        let is_named = |name: &&str, wanted: &str| column::plain(name) == wanted;
        wanted.iter().find_map(|wanted| names.iter().map(AsRef::as_ref).find(|name| is_named(name, wanted)))
    };
    if let Some(name) = find(&CONVERSATIONS) {
        return refuse(&format!("`{name}`"));
    }
    let other_pair = || OTHER_PAIRS.iter().find_map(|&[first, second]| find(&[first]).zip(find(&[second])));
    match find(&PROMPTS).zip(find(&ANSWERS)).or_else(other_pair) {
        Some((first, second)) => refuse(&format!("`{first}` and `{second}`")),
        None => Ok(()),
    }
}

/// Fails if `object` holds chat data. A list of turns counts under any name.
pub fn refuse_object(object: &Map<String, Value>) -> Result<()> {
    refuse_columns(&object.keys().collect::<Vec<_>>())?;
    let is_turn = |turn: &Value| ["role", "from", "speaker"].iter().any(|key| turn[key].is_string());
    match object.iter().find(|(_, value)| is_turn(&value[0])) {
        Some((name, _)) => refuse(&format!("turns in `{}`", crate::table::excerpt(name))),
        None => Ok(()),
    }
}

fn refuse(fields: &str) -> Result<()> {
    bail!(
        "the rows hold {fields}, and training on chat data is not supported; write each example as one text, and name its \
         column with `--column`"
    )
}
