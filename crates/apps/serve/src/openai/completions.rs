//! `/v1/completions`.

use schwann::Prompt;
use serde::Serialize;
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Map, Value};

use super::decoding::{MAX_CHOICES, MAX_LOGPROBS};
use super::generation::{Delta, GenerationRequest, Token};
use super::parameters::Parameters;
use super::response::{ChoiceFormat, Request};
use crate::ApiError;
use crate::catalog::Ticket;

/// OpenAI's default for `max_tokens`.
const DEFAULT_MAX_TOKENS: usize = 16;

pub struct Completions {
    /// For each choice, the characters in its tokens so far.
    offsets: Vec<usize>,
}

pub fn read(ticket: Ticket, parameters: &mut Parameters) -> Result<Request<Completions>, ApiError> {
    ticket.llm()?;
    let (mut decoding, choices) = parameters.decoding(Some(DEFAULT_MAX_TOKENS))?;
    parameters.allow_only("best_of", choices)?;
    parameters.allow_only("echo", false)?;
    parameters.allow_only("suffix", "")?;
    if let Some(top) = parameters.within("logprobs", 0..=MAX_LOGPROBS)? {
        decoding = decoding.logprobs(top);
    }
    if let Some(schema) = parameters.response_format()? {
        decoding = decoding.json_schema(schema.to_string());
    }
    let prompts = prompts(parameters);
    if !(1..=MAX_CHOICES).contains(&(prompts.len() * choices)) {
        let problem = format!(
            "must be a text, token ids or a list of either, for at most {MAX_CHOICES} choices in all"
        );
        return Err(ApiError::parameter("prompt", problem));
    }
    let form = Completions {
        offsets: vec![0; prompts.len() * choices],
    };
    Ok(Request {
        ticket,
        request: GenerationRequest {
            prompts,
            decoding,
            choices,
            allowed_tools: None,
        },
        delivery: parameters.delivery()?,
        form,
    })
}

/// Takes the prompts. Empty if `prompt` has none of its forms, or too many items. Its values have
/// not been counted.
fn prompts(parameters: &mut Parameters) -> Vec<Prompt> {
    if let Some(tokens) = parameters.shaped::<Vec<u32>>("prompt") {
        return if tokens.is_empty() {
            Vec::new()
        } else {
            vec![Prompt::Tokens(tokens)]
        };
    }
    if parameters.items("prompt") > Some(MAX_CHOICES) {
        return Vec::new();
    }
    match parameters.one_or_many("prompt") {
        Some(texts) => texts.into_iter().map(Prompt::Text).collect(),
        None => parameters
            .one_or_many("prompt")
            .into_iter()
            .flatten()
            .map(Prompt::Tokens)
            .collect(),
    }
}

impl ChoiceFormat for Completions {
    const ID_PREFIX: &str = "cmpl";
    const WHOLE: &str = "text_completion";
    const EVENT: &str = Self::WHOLE;

    fn whole(&mut self, delta: &Delta) -> Box<RawValue> {
        let logprobs = (!delta.logprobs.is_empty()).then(|| self.logprobs(delta));
        let choice = Choice {
            index: delta.choice,
            text: &delta.text,
            logprobs,
            finish_reason: delta.finish,
        };
        to_raw_value(&choice).expect("it is plain data")
    }

    fn event(&mut self, delta: &Delta) -> Box<RawValue> {
        self.whole(delta)
    }
}

#[derive(Serialize)]
struct Choice<'a> {
    index: usize,
    text: &'a str,
    logprobs: Option<Logprobs>,
    finish_reason: Option<&'a str>,
}

#[derive(Default, Serialize)]
struct Logprobs {
    tokens: Vec<String>,
    token_logprobs: Vec<f64>,
    top_logprobs: Vec<Box<RawValue>>,
    text_offset: Vec<usize>,
}

impl Completions {
    fn logprobs(&mut self, delta: &Delta) -> Logprobs {
        let is_first_of_character = |&&byte: &&u8| byte & 0xc0 != 0x80;
        let offset = &mut self.offsets[delta.choice];
        let mut logprobs = Logprobs::default();
        for (own, top) in &delta.logprobs {
            let top: Map<_, Value> = top
                .iter()
                .chain([own])
                .map(|token| (name(token), token.logprob.into()))
                .collect();
            logprobs.tokens.push(name(own));
            logprobs.token_logprobs.push(own.logprob.into());
            logprobs
                .top_logprobs
                .push(to_raw_value(&top).expect("it is plain data"));
            logprobs.text_offset.push(*offset);
            *offset += own.bytes.iter().filter(is_first_of_character).count();
        }
        logprobs
    }
}

/// The text of `token`. These texts are keys of a map, so parts of characters must stay distinct.
fn name(token: &Token) -> String {
    String::from_utf8(token.bytes.clone())
        .unwrap_or_else(|_| format!("bytes:{}", token.bytes.escape_ascii()))
}
