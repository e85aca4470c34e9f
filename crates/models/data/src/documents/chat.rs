//! Recognizes rows that hold conversations, or prompts with their answers. Training on one field of
//! such a row would ignore the rest.

use serde_json::{Map, Value};

use super::{DocumentError, Result, column, excerpt};

const CONVERSATIONS: [&str; 2] = ["messages", "conversations"];
/// Fields that hold chat data only if they are lists.
const DIALOGUES: [&str; 6] = [
    "conversation",
    "dialog",
    "dialogue",
    "chat",
    "turns",
    "utterances",
];
const PROMPTS: [&str; 9] = [
    "prompt",
    "instruction",
    "question",
    "query",
    "problem",
    "input",
    "inputs",
    "human",
    "user",
];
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
/// The keys of a conversation turn that name its speaker.
const SPEAKERS: [&str; 3] = ["role", "from", "speaker"];
/// The keys of a conversation turn that hold its text.
const CONTENTS: [&str; 4] = ["content", "value", "text", "parts"];
const OTHER_PAIRS: [[&str; 2]; 2] = [["chosen", "rejected"], ["role", "content"]];

/// Fails if columns of these `names` hold chat data.
pub fn refuse_columns(names: &[impl AsRef<str>]) -> Result<()> {
    let normalized: Vec<String> = names
        .iter()
        .map(|name| column::normalize(name.as_ref()))
        .collect();
    let find = |wanted: &[&str]| {
        let index = wanted
            .iter()
            .find_map(|wanted| normalized.iter().position(|name| name == wanted))?;
        Some(names[index].as_ref())
    };
    if let Some(name) = find(&CONVERSATIONS) {
        return refuse(&format!("`{name}`"));
    }
    let other_pair = || {
        OTHER_PAIRS
            .iter()
            .find_map(|&[first, second]| find(&[first]).zip(find(&[second])))
    };
    match find(&PROMPTS).zip(find(&ANSWERS)).or_else(other_pair) {
        Some((first, second)) => refuse(&format!("`{first}` and `{second}`")),
        None => Ok(()),
    }
}

/// Fails if `object` holds chat data. A list of turns counts under any name, and at any depth.
pub fn refuse_object(object: &Map<String, Value>) -> Result<()> {
    refuse_columns(&object.keys().collect::<Vec<_>>())?;
    match object.iter().find(|(name, value)| holds_turns(name, value)) {
        Some((name, _)) => refuse(&format!("turns in `{}`", excerpt(name))),
        None => Ok(()),
    }
}

/// Fails if one of the `cells`, each with its column, holds turns.
pub fn refuse_cells(names: &[String], cells: &[(usize, String)]) -> Result<()> {
    match cells.iter().find(|(_, cell)| is_serialized_turns(cell)) {
        Some(&(column, _)) => refuse(&format!("turns in `{}`", excerpt(&names[column]))),
        None => Ok(()),
    }
}

/// Whether `text` is a list of turns, written as JSON or as Python prints it.
fn is_serialized_turns(text: &str) -> bool {
    let has_key =
        |key: &str| text.contains(&format!("\"{key}\":")) || text.contains(&format!("'{key}':"));
    text.starts_with("[{") && SPEAKERS.into_iter().any(has_key) && CONTENTS.into_iter().any(has_key)
}

fn holds_turns(name: &str, value: &Value) -> bool {
    match (value, &value[0]) {
        (Value::Object(fields), _) => fields.iter().any(|(name, value)| holds_turns(name, value)),
        (_, Value::Object(turn)) => {
            let has_any = |keys: &[&str]| keys.iter().any(|key| turn.contains_key(*key));
            has_any(&SPEAKERS) && has_any(&CONTENTS)
                || DIALOGUES.contains(&&*column::normalize(name))
                || refuse_columns(&turn.keys().collect::<Vec<_>>()).is_err()
        }
        (Value::String(text), _) => is_serialized_turns(text),
        (_, Value::Null) => false,
        _ => DIALOGUES.contains(&&*column::normalize(name)),
    }
}

fn refuse(fields: &str) -> Result<()> {
    Err(DocumentError::ChatData {
        fields: fields.into(),
    })
}
