//! `/v1/chat/completions`.

use std::collections::HashSet;

use schwann::Prompt;
use serde_json::{Map, Value, json};

use super::answer::{Form, Request};
use super::conversation::Message;
use super::decoding::MAX_LOGPROBS;
use super::generation::{Order, Piece, Token};
use super::parameters::Parameters;
use super::tools::Tools;
use crate::Failure;
use crate::catalog::Ticket;

#[derive(Default)]
pub struct Chat {
    /// The choices whose role has been streamed.
    begun: HashSet<usize>,
}

pub fn read(ticket: Ticket, parameters: &mut Parameters) -> Result<Request<Chat>, Failure> {
    ticket.llm()?;
    parameters.allow_only("modalities", ["text"])?;
    let (mut decoding, choices) = parameters.decoding(None)?;
    match (parameters.optional("logprobs")?, parameters.within("top_logprobs", 0..=MAX_LOGPROBS)?) {
        (Some(true), top) => decoding = decoding.logprobs(top.unwrap_or(0)),
        (_, Some(1..)) => return Err(Failure::parameter("top_logprobs", "needs `logprobs` to be true")),
        _ => {}
    }
    let (tools, mut schema) = (Tools::take(parameters)?, parameters.response_format()?);
    if let Some(tools) = &tools {
        schema = tools.schema(schema);
    }
    if let Some(schema) = schema {
        decoding = decoding.json_schema(schema.to_string());
    }

    let mut messages: Vec<Message> = parameters.required("messages")?;
    messages.iter_mut().try_for_each(Message::suit_template)?;
    let mut variables: Map<_, _> = parameters.optional("chat_template_kwargs")?.unwrap_or_default();
    let callable = tools.as_ref().map(Tools::callable);
    variables.insert("messages".into(), json!(messages));
    variables.insert("tools".into(), tools.map(|tools| tools.definitions).into());
    let order =
        Order { prompts: vec![Prompt::ChatJson(Value::from(variables).to_string())], decoding, choices, callable };
    Ok(Request { ticket, order, delivery: parameters.delivery()?, form: Chat::default() })
}

impl Form for Chat {
    const ID_PREFIX: &str = "chatcmpl";
    const WHOLE: &str = "chat.completion";
    const EVENT: &str = "chat.completion.chunk";

    fn whole(&mut self, piece: &Piece) -> Value {
        let content = Some(&piece.text).filter(|text| !text.is_empty() || piece.calls.is_empty());
        choice(piece, "message", json!({"role": "assistant", "content": content}))
    }

    fn event(&mut self, piece: &Piece) -> Value {
        let mut delta = json!({"content": piece.text});
        // Clients join all strings of the deltas.
        if self.begun.insert(piece.choice) {
            delta["role"] = "assistant".into();
        }
        let mut choice = choice(piece, "delta", delta);
        let calls = choice["delta"].get_mut("tool_calls").and_then(Value::as_array_mut).into_iter().flatten();
        calls.enumerate().for_each(|(index, call)| call["index"] = index.into());
        choice
    }
}

fn choice(piece: &Piece, field: &str, mut message: Value) -> Value {
    if !piece.calls.is_empty() {
        let calls = piece.calls.iter().map(|call| {
            let function = json!({"name": call.name, "arguments": json!(call.arguments).to_string()});
            // Mistral's templates insist on nine letters and digits.
            json!({"id": super::random_id(9), "type": "function", "function": function})
        });
        message["tool_calls"] = calls.collect();
    }
    let tokens = piece.logprobs.iter().map(|(own, top)| {
        let mut entry = token(own);
        entry["top_logprobs"] = top.iter().map(token).collect();
        entry
    });
    let mut choice = json!({"index": piece.choice, field: message, "logprobs": null, "finish_reason": piece.finish});
    if !piece.logprobs.is_empty() {
        choice["logprobs"]["content"] = tokens.collect();
    }
    choice
}

fn token(Token { bytes, logprob }: &Token) -> Value {
    json!({"token": String::from_utf8_lossy(bytes), "logprob": logprob, "bytes": bytes})
}
