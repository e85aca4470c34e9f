//! `/v1/chat/completions`.

use std::borrow::Cow;
use std::collections::HashSet;

use schwann::Prompt;
use serde::Serialize;
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Map, Value, json};

use super::conversation::Message;
use super::decoding::MAX_LOGPROBS;
use super::generation::{Delta, GenerationRequest, Token};
use super::parameters::Parameters;
use super::response::{ChoiceFormat, Request};
use super::tool_calls::ToolCall;
use super::tools::Tools;
use crate::ApiError;
use crate::catalog::Ticket;

/// The limit on the size of `chat_template_kwargs` times the number of messages, since a template
/// may write an argument, such as `eos_token`, once for each.
const MAX_TEMPLATE_ARGUMENT_BYTES: usize = 16 << 20;

#[derive(Default)]
pub struct Chat {
    /// The choices whose role has been streamed.
    begun: HashSet<usize>,
}

pub fn read(ticket: Ticket, parameters: &mut Parameters) -> Result<Request<Chat>, ApiError> {
    ticket.llm()?;
    parameters.allow_only("modalities", ["text"])?;
    let (mut decoding, choices) = parameters.decoding(None)?;
    let wants_logprobs = parameters.optional("logprobs")?;
    let top_logprobs = parameters.within("top_logprobs", 0..=MAX_LOGPROBS)?;
    match (wants_logprobs, top_logprobs) {
        (Some(true), top) => decoding = decoding.logprobs(top.unwrap_or(0)),
        (_, Some(1..)) => {
            return Err(ApiError::parameter(
                "top_logprobs",
                "needs `logprobs` to be true",
            ));
        }
        _ => {}
    }
    let tools = Tools::take(parameters)?;
    let mut schema = parameters.response_format()?;
    if let Some(tools) = &tools {
        schema = tools.schema(schema);
    }
    let is_constrained = schema.is_some();
    if let Some(schema) = schema {
        decoding = decoding.json_schema(schema.to_string());
    }

    let mut messages: Vec<Message> = parameters.required("messages")?;
    for message in &mut messages {
        message.adapt_for_template(&parameters.values)?;
    }
    let max_bytes = MAX_TEMPLATE_ARGUMENT_BYTES / messages.len().max(1);
    if parameters.bytes("chat_template_kwargs") > max_bytes {
        let problem =
            format!("can have at most {max_bytes} bytes with this many messages; send less");
        return Err(ApiError::parameter("chat_template_kwargs", problem));
    }
    let mut variables: Map<_, _> = parameters
        .optional("chat_template_kwargs")?
        .unwrap_or_default();
    let allowed_tools = tools
        .as_ref()
        .map(|tools| tools.allowed_tools(is_constrained));
    variables.insert("messages".into(), json!(messages));
    variables.insert("tools".into(), tools.map(|tools| tools.definitions).into());
    let request = GenerationRequest {
        prompts: vec![Prompt::ChatJson(Value::from(variables).to_string())],
        decoding,
        choices,
        allowed_tools,
    };
    Ok(Request {
        ticket,
        request,
        delivery: parameters.delivery()?,
        form: Chat::default(),
    })
}

impl ChoiceFormat for Chat {
    const ID_PREFIX: &str = "chatcmpl";
    const WHOLE: &str = "chat.completion";
    const EVENT: &str = "chat.completion.chunk";

    fn whole(&mut self, delta: &Delta) -> Box<RawValue> {
        let content = Some(&delta.text).filter(|text| !text.is_empty() || delta.calls.is_empty());
        let mut message = json!({"role": "assistant", "content": content});
        if !delta.calls.is_empty() {
            message["tool_calls"] = delta.calls.iter().map(tool_call).collect();
        }
        choice(delta, Body::Message(message))
    }

    fn event(&mut self, delta: &Delta) -> Box<RawValue> {
        let mut fields = json!({"content": delta.text});
        // Clients join all strings of the deltas.
        if self.begun.insert(delta.choice) {
            fields["role"] = "assistant".into();
        }
        if !delta.calls.is_empty() {
            fields["tool_calls"] = delta.calls.iter().map(tool_call).collect();
            for index in 0..delta.calls.len() {
                fields["tool_calls"][index]["index"] = index.into();
            }
        }
        choice(delta, Body::Delta(fields))
    }
}

#[derive(Serialize)]
struct Choice<'a> {
    index: usize,
    #[serde(flatten)]
    body: Body,
    logprobs: Option<Logprobs<'a>>,
    finish_reason: Option<&'a str>,
}

#[derive(Serialize)]
#[serde(rename_all = "snake_case")]
enum Body {
    Message(Value),
    Delta(Value),
}

#[derive(Serialize)]
struct Logprobs<'a> {
    content: Vec<Chosen<'a>>,
}

#[derive(Serialize)]
struct Chosen<'a> {
    #[serde(flatten)]
    own: Logprob<'a>,
    top_logprobs: Vec<Logprob<'a>>,
}

#[derive(Serialize)]
struct Logprob<'a> {
    token: Cow<'a, str>,
    logprob: f64,
    bytes: &'a [u8],
}

fn choice(delta: &Delta, body: Body) -> Box<RawValue> {
    let tokens = delta.logprobs.iter();
    let content = tokens.map(|(own, top)| Chosen {
        own: logprob(own),
        top_logprobs: top.iter().map(logprob).collect(),
    });
    let logprobs = (!delta.logprobs.is_empty()).then(|| Logprobs {
        content: content.collect(),
    });
    to_raw_value(&Choice {
        index: delta.choice,
        body,
        logprobs,
        finish_reason: delta.finish,
    })
    .expect("it is plain data")
}

fn tool_call(call: &ToolCall) -> Value {
    let function = json!({"name": call.name, "arguments": json!(call.arguments).to_string()});
    // Mistral's templates insist on nine letters and digits.
    json!({"id": super::random_id(9), "type": "function", "function": function})
}

fn logprob(Token { bytes, logprob }: &Token) -> Logprob<'_> {
    Logprob {
        token: String::from_utf8_lossy(bytes),
        logprob: (*logprob).into(),
        bytes,
    }
}
