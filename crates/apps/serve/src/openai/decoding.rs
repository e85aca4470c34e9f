//! The parameters that chats and completions share.

use std::fmt::Display;
use std::ops::RangeInclusive;

use schwann::{Decoding, OptionGroup, OptionSpec, OptionType, OptionValue};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use super::parameters::Parameters;
use crate::ApiError;

/// The most choices of one request, over all its prompts.
pub const MAX_CHOICES: usize = 128;
pub const MAX_LOGPROBS: usize = 20;
/// The search for stop strings holds up the whole batch.
const MAX_STOP_BYTES: usize = 4096;

#[derive(Clone, Copy)]
pub enum Delivery {
    Whole,
    Stream { include_usage: bool },
}

#[derive(Deserialize)]
struct StreamOptions {
    include_usage: Option<bool>,
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum ResponseFormat {
    Text,
    JsonObject,
    JsonSchema { json_schema: NamedSchema },
}

/// It is enforced whether or not it is `strict`.
#[derive(Deserialize)]
struct NamedSchema {
    schema: Map<String, Value>,
}

impl Parameters<'_> {
    /// The sampling options, and the number of choices for each prompt.
    pub fn decoding(
        &mut self,
        default_max_tokens: Option<usize>,
    ) -> Result<(Decoding, usize), ApiError> {
        self.allow_only("logit_bias", json!({}))?;
        let choices = self.within("n", 1..=MAX_CHOICES)?.unwrap_or(1);
        let mut decoding = Decoding::new()
            .outputs(choices)
            .openai_defaults(default_max_tokens);
        // The options of the other groups have names and forms of their own in OpenAI's API.
        let specs = Decoding::specs()
            .filter(|spec| matches!(spec.group, OptionGroup::Sampling | OptionGroup::Stopping));
        for spec in specs {
            for value in self.option_values(spec)? {
                decoding = decoding.set(spec.name, value)?;
            }
        }
        Ok((decoding, choices))
    }

    /// Takes the parameter that is named like `spec`, within the range of OpenAI's API.
    fn option_values(&mut self, spec: &OptionSpec) -> Result<Vec<OptionValue>, ApiError> {
        let name = spec.name;
        let number = |value: f32| OptionValue::Number(value.into());
        let value = match (name, &spec.value_type) {
            ("stop", _) => {
                let stops = self.stop_strings()?;
                return Ok(stops.into_iter().map(OptionValue::Text).collect());
            }
            ("max_tokens", _) => {
                let older = self.optional(name)?;
                let newer = self.optional("max_completion_tokens")?;
                newer.or(older).map(OptionValue::Integer)
            }
            // OpenAI allows 0, for the likeliest token alone.
            ("top_p", _) => {
                let share = self.within(name, 0.0..=1.0_f32)?;
                share.map(|share| number(share.max(f32::MIN_POSITIVE)))
            }
            // Clients of vLLM and llama.cpp send -1 or 0 for no limit.
            ("top_k", _) => self.within(name, -1..=i32::MAX)?.map(|count| match count {
                ..=0 => OptionValue::Integer(usize::MAX),
                _ => OptionValue::Integer(count as usize),
            }),
            // A negative seed wraps around.
            ("seed", _) => {
                let seed: Option<i128> = self.optional(name)?;
                seed.map(|seed| OptionValue::Integer(seed as usize))
            }
            ("presence_penalty" | "frequency_penalty", _) => {
                self.within(name, -2.0..=2.0)?.map(number)
            }
            ("repetition_penalty", _) => self.within(name, 0.01..=100.0)?.map(number),
            (_, OptionType::Bool(_)) => self.optional(name)?.map(OptionValue::Bool),
            (_, OptionType::Integer) => self.optional(name)?.map(OptionValue::Integer),
            (_, OptionType::Number) => self.optional(name)?.map(number),
            _ => self.optional(name)?.map(OptionValue::Text),
        };
        Ok(value.into_iter().collect())
    }

    pub fn delivery(&mut self) -> Result<Delivery, ApiError> {
        let options = self.optional::<StreamOptions>("stream_options")?;
        let include_usage = options.and_then(|options| options.include_usage) == Some(true);
        Ok(if self.optional("stream")? == Some(true) {
            Delivery::Stream { include_usage }
        } else {
            Delivery::Whole
        })
    }

    /// The schema that an answer must follow.
    pub fn response_format(&mut self) -> Result<Option<Value>, ApiError> {
        Ok(match self.optional("response_format")? {
            None | Some(ResponseFormat::Text) => None,
            Some(ResponseFormat::JsonObject) => Some(json!({"type": "object"})),
            Some(ResponseFormat::JsonSchema { json_schema }) => Some(json_schema.schema.into()),
        })
    }

    pub fn within<T>(&mut self, name: &str, range: RangeInclusive<T>) -> Result<Option<T>, ApiError>
    where
        T: DeserializeOwned + PartialOrd + Display,
    {
        match self.optional(name)? {
            Some(value) if !range.contains(&value) => Err(ApiError::parameter(
                name,
                format!(
                    "cannot be {value}; give {} to {}",
                    range.start(),
                    range.end()
                ),
            )),
            value => Ok(value),
        }
    }

    fn stop_strings(&mut self) -> Result<Vec<String>, ApiError> {
        let stops: Vec<String> = self.one_or_many("stop").unwrap_or_default();
        if self.has("stop") || stops.iter().map(String::len).sum::<usize>() > MAX_STOP_BYTES {
            let problem = format!(
                "must be a string or a list of them, with at most {MAX_STOP_BYTES} bytes in all"
            );
            return Err(ApiError::parameter("stop", problem));
        }
        Ok(stops)
    }
}
