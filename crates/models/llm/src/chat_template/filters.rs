//! The filters and operators of Jinja2 that minijinja lacks or defines otherwise.

use minijinja::formatting::{FormatStyle, format};
use minijinja::value::ValueKind;
use minijinja::{Environment, Error, State, Value};

use super::methods::{lines, pad, strip, with_case};
use super::python::{self, Arguments, FilterArgs, invalid, is_space};

pub fn add_to(environment: &mut Environment) {
    environment.add_filter("%", remainder);
    environment.add_filter("+", add);
    environment.add_filter("~", |state: &State, left: &Value, right: &Value| {
        Ok::<_, Error>([python::text(state, left)?, python::text(state, right)?].concat())
    });
    environment.add_filter("string", |state: &State, value: &Value| {
        Ok::<_, Error>(if value.as_str().is_some() {
            value.clone()
        } else {
            python::text(state, value)?.into()
        })
    });
    environment.add_filter("safe", |state: &State, value: &Value| {
        Ok::<_, Error>(Value::from_safe_string(python::text(state, value)?.into()))
    });
    environment.add_filter("e", escape);
    environment.add_filter("escape", escape);
    environment.add_filter("forceescape", |state: &State, value: &Value| {
        escape(state, &python::text(state, value)?.into())
    });
    environment.add_filter("trim", |state: &State, value: &Value, args: FilterArgs| {
        let arguments = Arguments::of_filter(args, ["chars"])?;
        Ok::<_, Error>(
            strip(&python::text(state, value)?, arguments.get(0)?, true, true).to_owned(),
        )
    });
    environment.add_filter(
        "center",
        |state: &State, value: &Value, args: FilterArgs| {
            pad(
                state,
                &python::text(state, value)?,
                "center",
                &args.into_values(),
            )
        },
    );
    environment.add_filter("wordcount", |text: &str| {
        text.split(|character: char| !character.is_alphanumeric() && character != '_')
            .filter(|word| !word.is_empty())
            .count()
    });
    environment.add_filter("title", title);
    environment.add_filter("truncate", truncate);
    environment.add_filter("join", join);
    environment.add_filter("indent", indent);
    environment.add_filter("d", default);
    environment.add_filter("default", default);
    environment.add_filter("int", int);
    environment.add_filter("float", float);
    environment.add_filter("round", round);
}

/// Python's `%`, which also formats strings.
fn remainder(state: &State, left: &Value, right: &Value) -> Result<Value, Error> {
    if let Some(pattern) = left.as_str() {
        let values: Vec<Value> = if right.is_tuple() {
            right.try_iter()?.collect()
        } else {
            vec![right.clone()]
        };
        state.consume_fuel(values.len() as u64)?;
        return format(FormatStyle::Printf, pattern, &values).map(Value::from);
    }
    if let (true, true, Some(a), Some(b)) = (
        left.is_integer(),
        right.is_integer(),
        left.as_i64(),
        right.as_i64(),
    ) && let Some(rest) = a.checked_rem(b)
    {
        return Ok(if rest != 0 && (rest < 0) != (b < 0) {
            rest + b
        } else {
            rest
        }
        .into());
    }
    builtin(state, "left % right", left, right)
}

/// Python's `+`. Text that is added to markup, the result of `safe` or `escape`, is escaped for
/// HTML.
fn add(state: &State, left: &Value, right: &Value) -> Result<Value, Error> {
    match (left.as_str(), right.as_str()) {
        (Some(_), Some(_)) if left.is_safe() || right.is_safe() => Ok(Value::from_safe_string(
            format!("{}{}", escape(state, left)?, escape(state, right)?),
        )),
        (Some(left), Some(right)) => Ok([left, right].concat().into()),
        _ => builtin(state, "left + right", left, right),
    }
}

/// What minijinja's own operator gives.
fn builtin(
    state: &State,
    expression: &'static str,
    left: &Value,
    right: &Value,
) -> Result<Value, Error> {
    /// For compiling the expression.
    const FUEL: u64 = 16;
    state.consume_fuel(FUEL)?;
    state
        .env()
        .compile_expression(expression)?
        .eval(minijinja::context! { left => left.clone(), right => right.clone() })
}

fn escape(state: &State, value: &Value) -> Result<Value, Error> {
    if value.is_safe() {
        return Ok(value.clone());
    }
    const ENTITIES: [(char, &str); 5] = [
        ('&', "&amp;"),
        ('<', "&lt;"),
        ('>', "&gt;"),
        ('\'', "&#39;"),
        ('"', "&#34;"),
    ];
    let mut text = python::text(state, value)?.into_owned();
    for (character, entity) in ENTITIES {
        text = text.replace(character, entity);
    }
    Ok(Value::from_safe_string(text))
}

/// Jinja2's `title` filter. Unlike Python's method, it begins a word only after a space, a hyphen
/// or an opening bracket.
fn title(state: &State, value: &Value) -> Result<String, Error> {
    let mut begins_word = true;
    let mut titled = String::new();
    for character in python::text(state, value)?.chars() {
        titled += &with_case(character, begins_word);
        begins_word = is_space(character) || "-({[<".contains(character);
    }
    Ok(titled)
}

fn truncate(text: &str, args: FilterArgs) -> Result<String, Error> {
    let arguments = Arguments::of_filter(args, ["length", "killwords", "end", "leeway"])?;
    let length = arguments.get::<Option<usize>>(0)?.unwrap_or(255);
    let end = arguments.get::<Option<&str>>(2)?.unwrap_or("...");
    let leeway = arguments.get::<Option<usize>>(3)?.unwrap_or(5);
    let room = length
        .checked_sub(end.chars().count())
        .ok_or_else(|| invalid("the length is less than that of the end"))?;
    if text.chars().count() <= length.saturating_add(leeway) {
        return Ok(text.into());
    }
    let start: String = text.chars().take(room).collect();
    let whole_words = start.rsplit_once(' ').filter(|_| !arguments.is_true(1));
    Ok([whole_words.map_or(start.as_str(), |(words, _)| words), end].concat())
}

fn join(state: &State, items: &Value, args: FilterArgs) -> Result<String, Error> {
    let arguments = Arguments::of_filter(args, ["d", "attribute"])?;
    let separator = arguments.get::<Option<String>>(0)?.unwrap_or_default();
    let attribute: Option<&Value> = arguments.get(1)?;
    let mut joined = String::new();
    for (index, mut item) in items.try_iter()?.enumerate() {
        match attribute {
            Some(path) if path.kind() == ValueKind::String => {
                for name in path.as_str().unwrap_or_default().split('.') {
                    item = item.get_attr(name)?;
                }
            }
            Some(place) => item = item.get_item(place)?,
            None => {}
        }
        let text = python::text(state, &item)?;
        python::charge(state, 0, separator.len() + text.len())?;
        if index > 0 {
            joined += &separator;
        }
        joined += &text;
    }
    Ok(joined)
}

fn indent(state: &State, text: &str, args: FilterArgs) -> Result<String, Error> {
    let arguments = Arguments::of_filter(args, ["width", "first", "blank"])?;
    let margin = match arguments.get::<Option<&Value>>(0)?.and_then(Value::as_str) {
        Some(margin) => margin.to_owned(),
        None => " ".repeat(arguments.get::<Option<u16>>(0)?.unwrap_or(4).into()),
    };
    let mut indented = String::new();
    for (index, line) in lines(state, &format!("{text}\n"), false)?
        .into_iter()
        .enumerate()
    {
        python::charge(state, 0, margin.len())?;
        if index > 0 {
            indented.push('\n');
        }
        let has_margin = if index == 0 {
            arguments.is_true(1)
        } else {
            !line.is_empty() || arguments.is_true(2)
        };
        if has_margin {
            indented += &margin;
        }
        indented += line;
    }
    Ok(indented)
}

fn default(value: &Value, args: FilterArgs) -> Result<Value, Error> {
    let arguments = Arguments::of_filter(args, ["default_value", "boolean"])?;
    let is_missing = value.is_undefined() || (arguments.is_true(1) && !value.is_true());
    Ok(if is_missing {
        arguments.or(0, "")
    } else {
        value.clone()
    })
}

/// What Python's `float` makes of a value.
fn number(value: &Value) -> Option<f64> {
    match value.kind() {
        ValueKind::String => value.as_str()?.trim().parse().ok(),
        ValueKind::Bool => Some(value.is_true().into()),
        _ => f64::try_from(value.clone()).ok(),
    }
}

fn int(value: &Value, args: FilterArgs) -> Result<Value, Error> {
    let arguments = Arguments::of_filter(args, ["default", "base"])?;
    let base = arguments.get::<Option<u32>>(1)?.unwrap_or(10);
    if !(2..=36).contains(&base) {
        return Err(invalid("the base must be from 2 to 36"));
    }
    if value.is_integer() {
        return Ok(value.clone());
    }
    let exact = value
        .as_str()
        .and_then(|text| i128::from_str_radix(text.trim(), base).ok());
    let truncated = || {
        number(value)
            .filter(|number| number.is_finite())
            .map(|number| number as i128)
    };
    Ok(exact
        .or_else(truncated)
        .map_or_else(|| arguments.or(0, 0), Value::from))
}

fn float(value: &Value, args: FilterArgs) -> Result<Value, Error> {
    let arguments = Arguments::of_filter(args, ["default"])?;
    Ok(number(value).map_or_else(|| arguments.or(0, 0.0), Value::from))
}

/// Jinja2's `round` filter. A tie goes to the even digit.
fn round(value: &Value, args: FilterArgs) -> Result<Value, Error> {
    let arguments = Arguments::of_filter(args, ["precision", "method"])?;
    let digits = arguments.get::<Option<i8>>(0)?.unwrap_or(0);
    let number = f64::try_from(value.clone())?;
    let scale = 10_f64.powi(digits.into());
    Ok(
        match (
            arguments.get::<Option<&str>>(1)?.unwrap_or("common"),
            usize::try_from(digits),
        ) {
            ("ceil", _) => ((number * scale).ceil() / scale).into(),
            ("floor", _) => ((number * scale).floor() / scale).into(),
            ("common", Ok(_)) if value.is_integer() => value.clone(),
            ("common", Ok(digits)) => format!("{number:.digits$}")
                .parse::<f64>()
                .map_err(invalid)?
                .into(),
            ("common", Err(_)) => {
                let rounded = (number * scale).round_ties_even() * 10_f64.powi(-i32::from(digits));
                if value.is_integer() {
                    (rounded as i128).into()
                } else {
                    rounded.into()
                }
            }
            _ => return Err(invalid("the method must be common, ceil or floor")),
        },
    )
}
