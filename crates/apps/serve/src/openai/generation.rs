//! Runs each generation on a thread of its own, which feeds it to the model's continuous batching
//! and sends its output back through a channel.

use std::collections::HashMap;

use schwann::{Chunk, Decoding, DraftStats, LLM, Prompt};
use tokio::sync::OwnedSemaphorePermit;
use tokio::sync::mpsc::{self, Receiver, Sender};

use super::tool_calls::{AllowedTools, ToolCall, ToolCallParser, markers, opens_reasoning};
use crate::ApiError;
use crate::catalog::Ticket;

/// When this many deltas are unread, the thread blocks. It holds no lock then.
const MAX_UNREAD: usize = 64;

/// What to generate.
pub struct GenerationRequest {
    pub prompts: Vec<Prompt>,
    pub decoding: Decoding,
    /// The number of choices for each prompt.
    pub choices: usize,
    /// The tools that the model may call, if any.
    pub allowed_tools: Option<AllowedTools>,
}

/// What a step adds to one choice. Appended to each other, deltas make the whole choice.
#[derive(Default)]
pub struct Delta {
    pub choice: usize,
    pub text: String,
    pub tokens: usize,
    /// If asked for: each token, with the likeliest tokens at its position.
    pub logprobs: Vec<(Token, Vec<Token>)>,
    pub calls: Vec<ToolCall>,
    pub finish: Option<&'static str>,
}

pub struct Token {
    pub bytes: Vec<u8>,
    pub logprob: f32,
}

/// A generation in progress. Dropping it stops the work after the present step.
pub struct Generation {
    pub prompt_tokens: usize,
    pub choices: usize,
    /// Of all choices, up to the last delta.
    pub draft_stats: DraftStats,
    unfinished: usize,
    events: Receiver<Result<Event, ApiError>>,
}

enum Event {
    Accepted { prompt_tokens: usize },
    Delta(Delta, DraftStats),
}

impl Generation {
    /// Fails if a prompt or a setting cannot be used.
    pub async fn start(ticket: Ticket, request: GenerationRequest) -> Result<Self, ApiError> {
        let (sender, mut events) = mpsc::channel(MAX_UNREAD);
        let choices = request.prompts.len() * request.choices;
        let longest = request.prompts.iter().map(text_bytes).max().unwrap_or(0);
        let permit = ticket.model.budgets.prompts.acquire(longest).await;
        tokio::task::spawn_blocking(move || {
            if let Err(error) = generate(ticket, request, permit, &sender) {
                // It may be that the client has left.
                let _ = sender.blocking_send(Err(error));
            }
        });
        match events.recv().await.transpose()? {
            Some(Event::Accepted { prompt_tokens }) => Ok(Self {
                prompt_tokens,
                choices,
                draft_stats: DraftStats::default(),
                unfinished: choices,
                events,
            }),
            _ => Err(ApiError::bug()),
        }
    }

    /// The next delta. None once all choices are finished and the request has left the queue.
    pub async fn next(&mut self) -> Result<Option<Delta>, ApiError> {
        match self.events.recv().await.transpose()? {
            Some(Event::Delta(delta, draft_stats)) => {
                self.draft_stats = draft_stats;
                self.unfinished -= usize::from(delta.finish.is_some());
                Ok(Some(delta))
            }
            None if self.unfinished == 0 => Ok(None),
            _ => Err(ApiError::bug()),
        }
    }
}

impl Delta {
    pub fn append(&mut self, next: Self) {
        self.text += &next.text;
        self.tokens += next.tokens;
        self.logprobs.extend(next.logprobs);
        self.calls.extend(next.calls);
        self.finish = next.finish;
    }
}

fn text_bytes(prompt: &Prompt) -> usize {
    match prompt {
        Prompt::Text(text) | Prompt::ChatJson(text) => text.len(),
        _ => 0,
    }
}

/// Runs on the thread of the generation. `permit` is held until the prompts are tokenized.
fn generate(
    ticket: Ticket,
    request: GenerationRequest,
    permit: OwnedSemaphorePermit,
    sender: &Sender<Result<Event, ApiError>>,
) -> Result<(), ApiError> {
    let llm = ticket.llm()?;
    let metrics = &ticket.model.metrics;
    let watcher = sender.clone();
    // If the receiver is gone, the stream ends with an error before it takes another step.
    let send = |event| _ = sender.blocking_send(Ok(event));
    let decoding = request.decoding.cancel_when(move || watcher.is_closed());
    let may_reason = request
        .allowed_tools
        .as_ref()
        .is_some_and(|allowed_tools| !allowed_tools.is_constrained);
    let chat = may_reason.then(|| request.prompts[0].clone());
    let mut stream = llm.stream_batch(request.prompts, &decoding)?;
    // Only now is it known not to be too long to tokenize.
    let is_reasoning = chat.map_or(Ok(false), |chat| ends_in_reasoning(llm, chat))?;
    drop(permit);
    let parser = request
        .allowed_tools
        .map(|allowed_tools| ToolCallParser::new(allowed_tools, is_reasoning));
    let mut processor = OutputProcessor::new(llm, parser)?;

    metrics.input_tokens.inc_by(stream.prompt_tokens() as u64);
    send(Event::Accepted {
        prompt_tokens: stream.prompt_tokens(),
    });
    let mut counted = DraftStats::default();
    while let Some(chunk) = stream.next() {
        let chunk = chunk?;
        metrics.output_tokens.inc_by(chunk.token_ids.len() as u64);
        let stats = stream.draft_stats();
        let drafted = stats.drafted_tokens - counted.drafted_tokens;
        let accepted = stats.accepted_tokens - counted.accepted_tokens;
        metrics.draft_tokens.inc_by(drafted as u64);
        metrics.accepted_draft_tokens.inc_by(accepted as u64);
        counted = stats;
        send(Event::Delta(processor.process(chunk)?, stats));
    }
    Ok(())
}

/// Whether the chat template has opened a reasoning block for the model.
fn ends_in_reasoning(llm: &LLM, chat: Prompt) -> Result<bool, ApiError> {
    /// Enough to spell the marker and some blanks byte by byte.
    const LAST_TOKENS: usize = 16;
    let tokens = llm.tokenize(chat)?;
    let mut end = Vec::new();
    for &token in &tokens[tokens.len().saturating_sub(LAST_TOKENS)..] {
        end.extend(llm.token_bytes(token)?);
    }
    Ok(opens_reasoning(&String::from_utf8_lossy(&end)))
}

/// Turns the engine's chunks into deltas, and finds tool calls in them.
struct OutputProcessor<'a> {
    llm: &'a LLM,
    /// The parser that each choice starts with, if tools may be called.
    parser: Option<ToolCallParser>,
    /// The special tokens that mark tool calls and reasoning, which a chunk's text lacks.
    markers: HashMap<u32, &'static str>,
    /// The parser of each choice.
    parsers: HashMap<usize, ToolCallParser>,
}

impl<'a> OutputProcessor<'a> {
    fn new(llm: &'a LLM, parser: Option<ToolCallParser>) -> Result<Self, ApiError> {
        let mut special = HashMap::new();
        for marker in markers().filter(|_| parser.is_some()) {
            for token in llm.tokenize(marker)? {
                if llm.detokenize(&[token])?.is_empty()
                    && llm.token_bytes(token)? == marker.as_bytes()
                {
                    special.insert(token, marker);
                }
            }
        }
        Ok(Self {
            llm,
            parser,
            markers: special,
            parsers: HashMap::new(),
        })
    }

    fn process(&mut self, chunk: Chunk) -> Result<Delta, ApiError> {
        let choice = chunk.output;
        let token = |id, logprob| {
            self.llm
                .token_bytes(id)
                .map(|bytes| Token { bytes, logprob })
        };
        let mut logprobs = Vec::new();
        for (&id, own) in chunk.token_ids.iter().zip(&chunk.logprobs) {
            let top = own.top.iter().map(|&(id, logprob)| token(id, logprob));
            logprobs.push((token(id, own.logprob)?, top.collect::<Result<_, _>>()?));
        }
        let mut delta = Delta {
            choice,
            tokens: chunk.token_ids.len(),
            logprobs,
            finish: chunk.finish.map(schwann::Finish::name),
            text: chunk.text,
            calls: Vec::new(),
        };
        let Some(parser) = &self.parser else {
            return Ok(delta);
        };
        let parser = self.parsers.entry(choice).or_insert_with(|| parser.clone());
        for token in &chunk.token_ids {
            if let Some(marker) = self.markers.get(token) {
                delta.text += marker;
            }
        }
        delta.text = parser.push(&delta.text);
        if let Some(finish) = chunk.finish {
            let (rest, calls) = parser.finish();
            if finish == schwann::Finish::Stop && !calls.is_empty() {
                delta.finish = Some("tool_calls");
            }
            delta.text += &rest;
            delta.calls = calls;
        }
        Ok(delta)
    }
}
