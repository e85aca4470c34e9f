//! The parameters that chats and completions share.

use std::fmt::Display;
use std::ops::RangeInclusive;

use schwann::Decoding;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use super::parameters::Parameters;
use crate::Failure;

/// In one request, over all its prompts.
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
    /// How to draw tokens, and the number of choices for each prompt.
    pub fn decoding(
        &mut self,
        usual_max_tokens: Option<usize>,
    ) -> Result<(Decoding, usize), Failure> {
        self.allow_only("logit_bias", json!({}))?;
        let choices = self.within("n", 1..=MAX_CHOICES)?.unwrap_or(1);
        let mut decoding = Decoding::new()
            .outputs(choices)
            .openai_defaults(usual_max_tokens);
        decoding = self
            .optional("temperature")?
            .into_iter()
            .fold(decoding, Decoding::temperature);

        let older = self.optional("max_tokens")?;
        let newer = self.optional("max_completion_tokens")?;
        decoding = newer
            .or(older)
            .into_iter()
            .fold(decoding, Decoding::max_tokens);
        // OpenAI allows 0, for the likeliest token alone.
        let top_p = self
            .within("top_p", 0.0..=1.0_f32)?
            .map(|share| share.max(f32::MIN_POSITIVE));
        decoding = top_p.into_iter().fold(decoding, Decoding::top_p);
        // Clients of vLLM and llama.cpp send -1 or 0 for no limit.
        let top_k = self.within("top_k", -1..=i32::MAX)?;
        decoding = top_k
            .map(|count| {
                if count > 0 {
                    count as usize
                } else {
                    usize::MAX
                }
            })
            .into_iter()
            .fold(decoding, Decoding::top_k);
        decoding = self
            .optional("min_p")?
            .into_iter()
            .fold(decoding, Decoding::min_p);
        decoding = self
            .optional("seed")?
            .map(|seed: i128| seed as u64)
            .into_iter()
            .fold(decoding, Decoding::seed);
        decoding = self
            .optional("ignore_eos")?
            .into_iter()
            .fold(decoding, Decoding::ignore_eos);
        decoding = self
            .within("presence_penalty", -2.0..=2.0)?
            .into_iter()
            .fold(decoding, Decoding::presence_penalty);
        decoding = self
            .within("frequency_penalty", -2.0..=2.0)?
            .into_iter()
            .fold(decoding, Decoding::frequency_penalty);
        let repetition = self.within("repetition_penalty", 0.01..=100.0)?;
        decoding = repetition
            .into_iter()
            .fold(decoding, Decoding::repetition_penalty);
        Ok((
            self.stop_strings()?
                .into_iter()
                .fold(decoding, Decoding::stop),
            choices,
        ))
    }

    pub fn delivery(&mut self) -> Result<Delivery, Failure> {
        let options = self.optional::<StreamOptions>("stream_options")?;
        let include_usage = options.and_then(|options| options.include_usage) == Some(true);
        Ok(if self.optional("stream")? == Some(true) {
            Delivery::Stream { include_usage }
        } else {
            Delivery::Whole
        })
    }

    /// The schema that an answer must follow.
    pub fn response_format(&mut self) -> Result<Option<Value>, Failure> {
        Ok(match self.optional("response_format")? {
            None | Some(ResponseFormat::Text) => None,
            Some(ResponseFormat::JsonObject) => Some(json!({"type": "object"})),
            Some(ResponseFormat::JsonSchema { json_schema }) => Some(json_schema.schema.into()),
        })
    }

    pub fn within<T>(&mut self, name: &str, range: RangeInclusive<T>) -> Result<Option<T>, Failure>
    where
        T: DeserializeOwned + PartialOrd + Display,
    {
        match self.optional(name)? {
            Some(value) if !range.contains(&value) => Err(Failure::parameter(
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

    fn stop_strings(&mut self) -> Result<Vec<String>, Failure> {
        let stops: Vec<String> = self.one_or_many("stop").unwrap_or_default();
        if self.has("stop") || stops.iter().map(String::len).sum::<usize>() > MAX_STOP_BYTES {
            let problem = format!(
                "must be a string or a list of them, with at most {MAX_STOP_BYTES} bytes in all"
            );
            return Err(Failure::parameter("stop", problem));
        }
        Ok(stops)
    }
}
