//! `/v1/completions`.

use schwann::{Decoding, Prompt};
use serde::Serialize;
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Map, Value};

use super::answer::{Form, Request};
use super::decoding::{MAX_CHOICES, MAX_LOGPROBS};
use super::generation::{Order, Piece, Token};
use super::parameters::Parameters;
use crate::Failure;
use crate::catalog::Ticket;

/// As at OpenAI.
const USUAL_MAX_TOKENS: usize = 16;

pub struct Completions {
    /// For each choice, the characters in its tokens so far.
    offsets: Vec<usize>,
}

pub fn read(ticket: Ticket, parameters: &mut Parameters) -> Result<Request<Completions>, Failure> {
    ticket.llm()?;
    let (mut decoding, choices) = parameters.decoding(Some(USUAL_MAX_TOKENS))?;
    parameters.allow_only("best_of", choices)?;
    parameters.allow_only("echo", false)?;
    parameters.allow_only("suffix", "")?;
    decoding = parameters
        .within("logprobs", 0..=MAX_LOGPROBS)?
        .into_iter()
        .fold(decoding, Decoding::logprobs);
    if let Some(schema) = parameters.response_format()? {
        decoding = decoding.json_schema(schema.to_string());
    }
    let prompts = prompts(parameters);
    if !(1..=MAX_CHOICES).contains(&(prompts.len() * choices)) {
        let problem = format!(
            "must be a text, token ids or a list of either, for at most {MAX_CHOICES} choices in all"
        );
        return Err(Failure::parameter("prompt", problem));
    }
    let form = Completions {
        offsets: vec![0; prompts.len() * choices],
    };
    Ok(Request {
        ticket,
        order: Order {
            prompts,
            decoding,
            choices,
            callable: None,
        },
        delivery: parameters.delivery()?,
        form,
    })
}

/// Empty if `prompt` has none of its forms, or too many items. Its values have not been counted.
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

impl Form for Completions {
    const ID_PREFIX: &str = "cmpl";
    const WHOLE: &str = "text_completion";
    const EVENT: &str = Self::WHOLE;

    fn whole(&mut self, piece: &Piece) -> Box<RawValue> {
        let logprobs = (!piece.logprobs.is_empty()).then(|| self.logprobs(piece));
        let choice = Choice {
            index: piece.choice,
            text: &piece.text,
            logprobs,
            finish_reason: piece.finish,
        };
        to_raw_value(&choice).expect("it is plain data")
    }

    fn event(&mut self, piece: &Piece) -> Box<RawValue> {
        self.whole(piece)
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
    fn logprobs(&mut self, piece: &Piece) -> Logprobs {
        let is_first_of_character = |&&byte: &&u8| byte & 0xc0 != 0x80;
        let offset = &mut self.offsets[piece.choice];
        let mut logprobs = Logprobs::default();
        for (own, top) in &piece.logprobs {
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

/// Names are keys here, so parts of characters must stay distinct.
fn name(token: &Token) -> String {
    String::from_utf8(token.bytes.clone())
        .unwrap_or_else(|_| format!("bytes:{}", token.bytes.escape_ascii()))
}
