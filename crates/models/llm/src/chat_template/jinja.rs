//! Runs a template as Jinja2 does in the environment that transformers sets up.

use std::sync::Arc;

use minijinja::machinery::{self, CompiledTemplate, Instruction, TemplateConfig};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, Object, ObjectRepr, Rest, Serde, ValueKind, from_args};
use minijinja::{AutoEscape, Environment, Error, ErrorKind, State, Value};

use super::python::{self, FilterArgs, invalid};
use super::{Variables, filters, generators, methods, tojson};

/// A unit of fuel pays for one instruction or 64 bytes of new data, so it bounds both time and
/// memory.
const BASE_FUEL: u64 = 2_000_000;
const FUEL_PER_BYTE: u64 = 8;
const MAX_FUEL: u64 = 20_000_000;

/// Brings a template's source into the form that [`Program::compile`] takes.
pub fn preprocess(source: &str) -> String {
    without_generation_tags(&source.replace("\r\n", "\n").replace('\r', "\n"))
}

/// `{% generation %}` only marks the assistant's text for training. A block in its place trims the
/// same spaces.
fn without_generation_tags(template: &str) -> String {
    let tags = template.split("{%").map(|rest| {
        let name = rest
            .split_once("%}")
            .map(|(tag, _)| tag.trim_matches(['-', '+', ' ', '\n', '\t']));
        match name {
            Some(name @ "generation") => rest.replacen(name, "with", 1),
            Some(name @ "endgeneration") => rest.replacen(name, "endwith", 1),
            _ => rest.into(),
        }
    });
    tags.collect::<Vec<_>>().join("{%")
}

pub struct Program<'a>(CompiledTemplate<'a>);

impl<'a> Program<'a> {
    pub fn compile(source: &'a str) -> Result<Self, Error> {
        let config = TemplateConfig {
            syntax_config: SyntaxConfig::builder()
                .trim_blocks(true)
                .lstrip_blocks(true)
                .build()?,
            default_auto_escape: Arc::new(|_| AutoEscape::None),
        };
        let mut template = CompiledTemplate::new("template", source, &config)?;

        // minijinja has no hook for operators, so those that Python defines otherwise become calls
        // of filters.
        const UNCACHED: u8 = u8::MAX;
        let instructions = &mut template.instructions;
        let makes_markup = (0..)
            .map_while(|index| instructions.get(index))
            .any(|instruction| {
                matches!(
                    instruction,
                    Instruction::ApplyFilter("safe" | "e" | "escape" | "forceescape", ..)
                )
            });
        let mut index = 0;
        while let Some(instruction) = instructions.get_mut(index) {
            match instruction {
                Instruction::Rem => *instruction = Instruction::ApplyFilter("%", Some(2), UNCACHED),
                Instruction::StringConcat => {
                    *instruction = Instruction::ApplyFilter("~", Some(2), UNCACHED)
                }
                Instruction::Add if makes_markup => {
                    *instruction = Instruction::ApplyFilter("+", Some(2), UNCACHED)
                }
                _ => {}
            }
            index += 1;
        }
        Ok(Self(template))
    }

    /// Renders the template. The `placeholders` stand for other characters, and must come out
    /// unchanged.
    pub fn run(&self, variables: &Variables, placeholders: Vec<char>) -> Result<String, Error> {
        let bytes: usize = variables.values().map(size_of).sum();
        let mut environment = environment(placeholders);
        environment.set_fuel(Some(MAX_FUEL.min(BASE_FUEL + FUEL_PER_BYTE * bytes as u64)));
        let mut text = String::new();
        let CompiledTemplate {
            instructions,
            blocks,
            ..
        } = &self.0;
        let mut output = machinery::make_string_output(&mut text);
        machinery::eval(
            &environment,
            instructions,
            Serde(variables).into(),
            blocks,
            &mut output,
            AutoEscape::None,
        )?;
        Ok(text)
    }
}

/// Roughly the length of `value` as JSON.
fn size_of(value: &serde_json::Value) -> usize {
    const PUNCTUATION: usize = 4;
    let contents = match value {
        serde_json::Value::String(text) => text.len(),
        serde_json::Value::Array(items) => items.iter().map(size_of).sum(),
        serde_json::Value::Object(fields) => fields
            .iter()
            .map(|(key, item)| key.len() + size_of(item))
            .sum(),
        _ => 0,
    };
    contents + PUNCTUATION
}

/// Python's `dict`, which also takes pairs and has `fromkeys`.
#[derive(Debug)]
struct Dict;

impl Object for Dict {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Plain
    }

    fn call(self: &Arc<Self>, state: &mut State, args: &[Value]) -> Result<Value, Error> {
        let (mut source, keywords): (Option<Value>, Kwargs) = from_args(args)?;
        if let Some(pairs) = source
            .as_ref()
            .filter(|source| source.kind() != ValueKind::Map)
        {
            let mut entries = Vec::new();
            for pair in pairs.try_iter()? {
                state.consume_fuel(1)?;
                entries.push((pair.get_item_by_index(0)?, pair.get_item_by_index(1)?));
            }
            source = Some(Value::from_pairs(entries));
        }
        minijinja::functions::dict(source, keywords)
    }

    fn call_method(
        self: &Arc<Self>,
        state: &mut State,
        method: &str,
        args: &[Value],
    ) -> Result<Value, Error> {
        if method != "fromkeys" {
            return Err(ErrorKind::UnknownMethod.into());
        }
        let (keys, value): (&Value, Option<Value>) = from_args(args)?;
        state.consume_fuel(keys.len().unwrap_or(0) as u64)?;
        let value = value.unwrap_or(().into());
        Ok(Value::from_pairs(
            keys.try_iter()?.map(|key| (key, value.clone())),
        ))
    }
}

fn environment(placeholders: Vec<char>) -> Environment<'static> {
    let mut environment = Environment::new();
    // An error would otherwise keep a copy of the conversation.
    environment.set_debug(false);
    environment
        .set_formatter(|output, state, value| Ok(output.write_str(&python::text(state, value)?)?));
    environment.set_unknown_method_callback(methods::call);
    filters::add_to(&mut environment);
    generators::add_to(&mut environment);
    environment.add_filter(
        "tojson",
        move |state: &State, value: &Value, args: FilterArgs| {
            tojson::tojson(state, value, args, &placeholders)
        },
    );

    let is_collection = |value: &Value| {
        matches!(
            value.kind(),
            ValueKind::String | ValueKind::Seq | ValueKind::Map
        )
    };
    environment.add_test("iterable", |value: &Value| {
        !value.is_none() && value.try_iter().is_ok()
    });
    // A slice or a sum of lists is a lazy iterable here, with a known length.
    environment.add_test("sequence", move |value: &Value| {
        value.is_undefined()
            || is_collection(value)
            || (value.kind() == ValueKind::Iterable && value.len().is_some())
    });

    // Functions are opaque objects here, and macros are maps with these fields.
    environment.add_test("callable", |value: &Value| {
        let is_macro = || {
            ["arguments", "caller"]
                .iter()
                .all(|name| value.get_attr(name).is_ok_and(|own| !own.is_undefined()))
        };
        value.is_undefined() || value.kind() == ValueKind::Plain || is_macro()
    });

    environment.add_global("dict", Value::from_object(Dict));
    environment.add_function("raise_exception", |message: Value| {
        Err::<(), _>(invalid(message))
    });
    environment.add_function("strftime_now", |format: &str| {
        jiff::fmt::strtime::format(format, &jiff::ZonedDateTime::now()).map_err(invalid)
    });
    environment.add_function("cycler", |items: Rest<Value>| {
        minijinja_contrib::globals::cycler(items.0)
    });
    environment.add_function("joiner", |separator: Option<Value>, keywords: Kwargs| {
        Ok::<_, Error>(minijinja_contrib::globals::joiner(
            separator.or(keywords.get("sep")?),
        ))
    });
    environment
}
