//! Changes the structure of JSON, so that it still parses and reaches what lies behind the parser.

use fastrand::Rng;
use serde_json::{Map, Value, json};

use crate::awkward_number;

/// The keywords of schemas, and some fields of requests that no seed needs.
const KEYS: &str = "$ref $defs $id $schema allOf anyOf oneOf const enum type items prefixItems additionalItems minItems \
    maxItems properties additionalProperties patternProperties required minProperties maxProperties minLength maxLength \
    pattern format minimum maximum exclusiveMinimum exclusiveMaximum multipleOf x-guidance n stop stream logprobs echo \
    tool_calls eos_token binary_data_size";
const WORDS: &str = r"# #/ #/$defs/a #/properties/a #/anyOf/0 null boolean integer number string array object date-time
    email uuid (a|b)*a.{12} ^\w{3,900}$ [^a]+? \p{L}*\b BYTES FP16 INT64 BOOL tool assistant required none <|end|> <think> é";

/// `json` with one of its values changed.
pub fn mutate(json: &[u8], rng: &mut Rng) -> Option<Vec<u8>> {
    let mut root: Value = serde_json::from_slice(json).ok()?;
    let mut pointers = Vec::new();
    collect_pointers(&root, "", &mut pointers);
    let other = root.pointer(rng.choice(&pointers)?)?.clone();
    let replacement = if rng.bool() { other } else { made_up(rng) };
    let key = word(KEYS, rng);
    let value = root.pointer_mut(rng.choice(&pointers)?)?;
    match (rng.u8(..8), value) {
        (0..4, Value::Object(fields)) => _ = fields.insert(key, replacement),
        (4, Value::Object(fields)) => _ = fields.remove(&rng.choice(fields.keys())?.clone()),
        (0..3, Value::Array(items)) => items.insert(rng.usize(..=items.len()), replacement),
        (3, Value::Array(items)) => items.extend_from_within(..),
        (4, Value::Array(items)) => _ = items.pop(),
        (0..5, value @ Value::Number(_)) => *value = number(rng),
        (0..2, Value::String(text)) => *text = text.repeat(rng.usize(..20)),
        (2..4, Value::String(text)) => *text += &word(WORDS, rng),
        (5, value) => {
            let inner = if rng.bool() {
                json!([value.take(), replacement])
            } else {
                value.take()
            };
            *value = Map::from_iter([(key, inner)]).into();
        }
        (_, value) => *value = replacement,
    }
    serde_json::to_vec(&root).ok()
}

fn collect_pointers(value: &Value, pointer: &str, pointers: &mut Vec<String>) {
    pointers.push(pointer.into());
    for (key, field) in value.as_object().into_iter().flatten() {
        collect_pointers(field, &format!("{pointer}/{key}"), pointers);
    }
    for (index, item) in value.as_array().into_iter().flatten().enumerate() {
        collect_pointers(item, &format!("{pointer}/{index}"), pointers);
    }
}

fn made_up(rng: &mut Rng) -> Value {
    match rng.u8(..10) {
        0 => Value::Null,
        1 => rng.bool().into(),
        2 => json!([]),
        3 => json!({}),
        4 => json!({"$ref": "#"}),
        5..8 => number(rng),
        _ => word(WORDS, rng).into(),
    }
}

fn number(rng: &mut Rng) -> Value {
    const FLOATS: [f64; 7] = [0.5, 0.01, -0.0, 1e-45, 1e-300, 3e38, 1e300];
    if rng.u8(..4) == 0 {
        FLOATS[rng.usize(..FLOATS.len())].into()
    } else {
        awkward_number(rng).into()
    }
}

fn word(words: &str, rng: &mut Rng) -> String {
    let words: Vec<_> = words.split_whitespace().collect();
    words[rng.usize(..words.len())].into()
}
