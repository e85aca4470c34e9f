//! The methods of Python's strings, lists and dictionaries that minijinja lacks or defines
//! otherwise.

use minijinja::value::{Tuple, ValueKind};
use minijinja::{Error, State, Value};

use super::python::{self, Arguments, invalid, is_space};

pub fn call(
    state: &mut State,
    value: &Value,
    method: &str,
    args: &[Value],
) -> Result<Value, Error> {
    if let Some(text) = value.as_str() {
        python::charge(state, 0, text.len())?;
        if let Some(result) = string_method(state, text, method, args)? {
            return Ok(result);
        }
    }
    match (value.kind(), method, args) {
        // Nothing can change a value, so it serves as its own copy.
        (ValueKind::Seq | ValueKind::Iterable | ValueKind::Map, "copy", []) => Ok(value.clone()),
        (ValueKind::Seq | ValueKind::Iterable, "index" | "count", [wanted]) => {
            let mut places = Vec::new();
            for (place, item) in value.try_iter()?.enumerate() {
                state.consume_fuel(1)?;
                if item == *wanted {
                    places.push(place);
                }
            }
            let result = if method == "count" {
                Some(places.len())
            } else {
                places.first().copied()
            };
            result
                .map(Value::from)
                .ok_or_else(|| invalid("the value is not in the list"))
        }
        _ => minijinja_contrib::pycompat::unknown_method_callback(state, value, method, args),
    }
}

fn string_method(
    state: &State,
    text: &str,
    method: &str,
    args: &[Value],
) -> Result<Option<Value>, Error> {
    let only = || Arguments::bind(args, ["text"]);
    let from_right = method.starts_with('r');
    Ok(Some(match method {
        "strip" | "lstrip" | "rstrip" => strip(
            text,
            only()?.get(0)?,
            method != "rstrip",
            method != "lstrip",
        )
        .into(),
        "removeprefix" => text
            .strip_prefix(only()?.get::<&str>(0)?)
            .unwrap_or(text)
            .into(),
        "removesuffix" => text
            .strip_suffix(only()?.get::<&str>(0)?)
            .unwrap_or(text)
            .into(),
        "partition" | "rpartition" => partition(text, only()?.get(0)?, from_right),
        "split" | "rsplit" => {
            let arguments = Arguments::bind(args, ["sep", "maxsplit"])?;
            let most = arguments
                .get::<Option<i64>>(1)?
                .and_then(|most| usize::try_from(most).ok());
            let parts = split(
                text,
                arguments.get(0)?,
                most.unwrap_or(usize::MAX),
                from_right,
            )?;
            state.consume_fuel(parts.len() as u64)?;
            parts.into_iter().map(Value::from).collect()
        }
        "splitlines" => lines(state, text, Arguments::bind(args, ["keepends"])?.is_true(0))?
            .into_iter()
            .map(Value::from)
            .collect(),
        "find" | "rfind" | "index" | "rindex" | "count" | "startswith" | "endswith" => {
            search(text, method, args)?
        }
        "center" | "ljust" | "rjust" | "zfill" => pad(state, text, method, args)?.into(),
        "title" => title(text).into(),
        "istitle" => (text.chars().any(char::is_uppercase) && title(text) == text).into(),
        "isdecimal" => {
            (!text.is_empty() && text.chars().all(|character| character.is_ascii_digit())).into()
        }
        "casefold" => text
            .to_uppercase()
            .chars()
            .flat_map(char::to_lowercase)
            .collect::<String>()
            .into(),
        "swapcase" => text
            .chars()
            .map(|own| with_case(own, own.is_lowercase()))
            .collect::<String>()
            .into(),
        _ => return Ok(None),
    }))
}

pub fn strip<'a>(text: &'a str, characters: Option<&str>, at_start: bool, at_end: bool) -> &'a str {
    let is_stripped =
        |character: char| characters.map_or(is_space(character), |all| all.contains(character));
    let text = if at_start {
        text.trim_start_matches(is_stripped)
    } else {
        text
    };
    if at_end {
        text.trim_end_matches(is_stripped)
    } else {
        text
    }
}

fn partition(text: &str, separator: &str, from_right: bool) -> Value {
    let parts = match if from_right {
        text.rsplit_once(separator)
    } else {
        text.split_once(separator)
    } {
        Some((before, after)) => [before, separator, after],
        None if from_right => ["", "", text],
        None => [text, "", ""],
    };
    Tuple::from(parts.map(Value::from)).into()
}

fn split<'a>(
    text: &'a str,
    separator: Option<&str>,
    most: usize,
    from_right: bool,
) -> Result<Vec<&'a str>, Error> {
    let mut parts: Vec<&str> = match separator {
        Some("") => return Err(invalid("the separator is empty")),
        Some(separator) if from_right => text.rsplitn(most.saturating_add(1), separator).collect(),
        Some(separator) => text.splitn(most.saturating_add(1), separator).collect(),
        None => split_at_spaces(text, most, from_right),
    };
    if from_right {
        parts.reverse();
    }
    Ok(parts)
}

fn split_at_spaces(mut rest: &str, most: usize, from_right: bool) -> Vec<&str> {
    let mut words = Vec::new();
    loop {
        rest = strip(rest, None, !from_right, from_right);
        if rest.is_empty() {
            return words;
        }
        let cut = if from_right {
            rest.rsplit_once(is_space).map(|(a, b)| (b, a))
        } else {
            rest.split_once(is_space)
        };
        let (word, others) = cut.filter(|_| words.len() < most).unwrap_or((rest, ""));
        words.push(word);
        rest = others;
    }
}

pub fn lines<'a>(
    state: &State,
    mut rest: &'a str,
    keeps_ends: bool,
) -> Result<Vec<&'a str>, Error> {
    const BREAKS: [char; 10] = [
        '\n', '\r', '\x0b', '\x0c', '\x1c', '\x1d', '\x1e', '\u{85}', '\u{2028}', '\u{2029}',
    ];
    let mut lines = Vec::new();
    while !rest.is_empty() {
        state.consume_fuel(1)?;
        let end = rest.find(BREAKS).unwrap_or(rest.len());
        let next = if rest[end..].starts_with("\r\n") {
            end + 2
        } else {
            rest.ceil_char_boundary(end + 1)
        };
        lines.push(&rest[..if keeps_ends { next } else { end }]);
        rest = &rest[next..];
    }
    Ok(lines)
}

/// The methods that look for a text between two optional positions.
fn search(text: &str, method: &str, args: &[Value]) -> Result<Value, Error> {
    let arguments = Arguments::bind(args, ["sub", "start", "end"])?;
    let offset = |position: i64| {
        let skipped = position.unsigned_abs() as usize;
        let mut offsets = text.char_indices().map(|(offset, _)| offset);
        if position < 0 {
            offsets.nth_back(skipped - 1).unwrap_or(0)
        } else {
            offsets.nth(skipped).unwrap_or(text.len())
        }
    };
    let start = arguments.get::<Option<i64>>(1)?.map_or(0, offset);
    let end = arguments.get::<Option<i64>>(2)?.map_or(text.len(), offset);
    let range = &text[start..end.max(start)];

    if let "startswith" | "endswith" = method {
        let choices = match arguments.get::<&Value>(0)?.as_str() {
            Some(only) => vec![only.to_owned()],
            None => arguments.get::<Vec<String>>(0)?,
        };
        let fits = |choice: &String| {
            if method == "endswith" {
                range.ends_with(choice)
            } else {
                range.starts_with(choice)
            }
        };
        return Ok(choices.iter().any(fits).into());
    }
    let wanted: &str = arguments.get(0)?;
    if method == "count" {
        return Ok(range.matches(wanted).count().into());
    }
    match if method.starts_with('r') {
        range.rfind(wanted)
    } else {
        range.find(wanted)
    } {
        Some(found) => Ok(text[..start + found].chars().count().into()),
        None if method.ends_with("find") => Ok((-1).into()),
        None => Err(invalid("the substring is not found")),
    }
}

pub fn pad(state: &State, text: &str, method: &str, args: &[Value]) -> Result<String, Error> {
    let arguments = Arguments::bind(args, ["width", "fillchar"])?;
    let width = usize::try_from(arguments.get::<Option<i64>>(0)?.unwrap_or(80)).unwrap_or(0);
    let fill = arguments
        .get::<Option<char>>(1)?
        .unwrap_or(if method == "zfill" { '0' } else { ' ' })
        .to_string();
    let missing = width.saturating_sub(text.chars().count());
    python::charge(state, 0, missing.saturating_mul(fill.len()))?;
    let before = match method {
        "ljust" => 0,
        "center" => missing / 2 + (missing & width & 1),
        _ => missing,
    };
    let (sign, rest) = text.split_at(usize::from(
        method == "zfill" && text.starts_with(['+', '-']),
    ));
    Ok([
        sign,
        &fill.repeat(before),
        rest,
        &fill.repeat(missing - before),
    ]
    .concat())
}

fn title(text: &str) -> String {
    let mut follows_letter = false;
    let cased = text.chars().map(|character| {
        let is_letter = character.is_lowercase() || character.is_uppercase();
        with_case(
            character,
            !std::mem::replace(&mut follows_letter, is_letter),
        )
    });
    cased.collect()
}

pub fn with_case(character: char, upper: bool) -> String {
    if upper {
        character.to_uppercase().collect()
    } else {
        character.to_lowercase().collect()
    }
}
