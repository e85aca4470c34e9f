//! `/v1/completions`.

use schwann::{Decoding, Prompt};
use serde_json::{Map, Value, json};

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
    decoding = parameters.within("logprobs", 0..=MAX_LOGPROBS)?.into_iter().fold(decoding, Decoding::logprobs);
    if let Some(schema) = parameters.response_format()? {
        decoding = decoding.json_schema(schema.to_string());
    }
    let prompts: Vec<_> = match parameters.one_or_many("prompt") {
        Some(texts) => texts.into_iter().map(Prompt::Text).collect(),
        None => parameters.one_or_many("prompt").into_iter().flatten().map(Prompt::Tokens).collect(),
    };
    if !(1..=MAX_CHOICES).contains(&(prompts.len() * choices)) {
        let problem =
            format!("must be a text, token ids or a list of either, for at most {MAX_CHOICES} choices in all");
        return Err(Failure::parameter("prompt", problem));
    }
    let form = Completions { offsets: vec![0; prompts.len() * choices] };
    Ok(Request {
        ticket,
        order: Order { prompts, decoding, choices, callable: None },
        delivery: parameters.delivery()?,
        form,
    })
}

impl Form for Completions {
    const ID_PREFIX: &str = "cmpl";
    const WHOLE: &str = "text_completion";
    const EVENT: &str = Self::WHOLE;

    fn whole(&mut self, piece: &Piece) -> Value {
        let logprobs = (!piece.logprobs.is_empty()).then(|| self.logprobs(piece));
        json!({"index": piece.choice, "text": piece.text, "logprobs": logprobs, "finish_reason": piece.finish})
    }

    fn event(&mut self, piece: &Piece) -> Value {
        self.whole(piece)
    }
}

impl Completions {
    fn logprobs(&mut self, piece: &Piece) -> Value {
        let (chosen, offset) = (|| piece.logprobs.iter().map(|(own, _)| own), &mut self.offsets[piece.choice]);
        let offsets = chosen().map(|token| {
            let is_first_of_character = |&&byte: &&u8| byte & 0xc0 != 0x80;
            std::mem::replace(offset, *offset + token.bytes.iter().filter(is_first_of_character).count())
        });
        let top = piece.logprobs.iter().map(|(own, top)| {
            top.iter().chain([own]).map(|token| (name(token), token.logprob.into())).collect::<Map<_, _>>()
        });
        json!({
            "tokens": chosen().map(name).collect::<Value>(),
            "token_logprobs": chosen().map(|token| token.logprob).collect::<Value>(),
            "top_logprobs": top.collect::<Value>(),
            "text_offset": offsets.collect::<Value>(),
        })
    }
}

/// Names are keys here, so parts of characters must stay distinct.
fn name(token: &Token) -> String {
    String::from_utf8(token.bytes.clone()).unwrap_or_else(|_| format!("bytes:{}", token.bytes.escape_ascii()))
}
