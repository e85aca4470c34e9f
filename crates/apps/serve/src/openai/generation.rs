//! Runs a generation on a thread of its own, which takes its turn in the model's continuous
//! batching.

use std::collections::HashMap;

use schwann::{Chunk, Decoding, LLM, Prompt};
use tokio::sync::OwnedSemaphorePermit;
use tokio::sync::mpsc::{self, Receiver, Sender};

use super::calls::{Call, CallFinder, Callable, markers, opens_thought};
use crate::Failure;
use crate::catalog::Ticket;

/// When so many pieces are unread, the thread rests. It holds no lock then.
const MAX_UNREAD: usize = 64;

pub struct Order {
    pub prompts: Vec<Prompt>,
    pub decoding: Decoding,
    /// For each prompt.
    pub choices: usize,
    pub callable: Option<Callable>,
}

/// The next part of a choice, or all of it.
#[derive(Default)]
pub struct Piece {
    pub choice: usize,
    pub text: String,
    pub tokens: usize,
    /// If asked for: each token, and the likeliest in its place.
    pub logprobs: Vec<(Token, Vec<Token>)>,
    pub calls: Vec<Call>,
    pub finish: Option<&'static str>,
}

pub struct Token {
    pub bytes: Vec<u8>,
    pub logprob: f32,
}

/// Dropping it stops the work after the present step.
pub struct Generation {
    pub prompt_tokens: usize,
    pub choices: usize,
    unfinished: usize,
    events: Receiver<Result<Event, Failure>>,
}

enum Event {
    Accepted { prompt_tokens: usize },
    Piece(Piece),
}

impl Generation {
    /// Fails if a prompt or a setting cannot be used.
    pub async fn start(ticket: Ticket, order: Order) -> Result<Self, Failure> {
        let (sender, mut events) = mpsc::channel(MAX_UNREAD);
        let choices = order.prompts.len() * order.choices;
        let permit = ticket
            .model
            .budgets
            .prompts
            .acquire(order.prompts.iter().map(text_bytes).max().unwrap_or(0))
            .await;
        tokio::task::spawn_blocking(move || {
            if let Err(failure) = generate(ticket, order, permit, &sender) {
                // It may be that the client has left.
                let _ = sender.blocking_send(Err(failure));
            }
        });
        match events.recv().await.transpose()? {
            Some(Event::Accepted { prompt_tokens }) => Ok(Self {
                prompt_tokens,
                choices,
                unfinished: choices,
                events,
            }),
            _ => Err(Failure::bug()),
        }
    }

    /// Absent once all choices are finished and their place in the queue is free.
    pub async fn next(&mut self) -> Result<Option<Piece>, Failure> {
        match self.events.recv().await.transpose()? {
            Some(Event::Piece(piece)) => {
                self.unfinished -= usize::from(piece.finish.is_some());
                Ok(Some(piece))
            }
            None if self.unfinished == 0 => Ok(None),
            _ => Err(Failure::bug()),
        }
    }
}

impl Piece {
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

/// `permit` is for tokenizing.
fn generate(
    ticket: Ticket,
    order: Order,
    permit: OwnedSemaphorePermit,
    sender: &Sender<Result<Event, Failure>>,
) -> Result<(), Failure> {
    let llm = ticket.llm()?;
    let metrics = &ticket.model.metrics;
    let watcher = sender.clone();
    // If the receiver is gone, the stream ends with an error before it takes another step.
    let send = |event| _ = sender.blocking_send(Ok(event));
    let decoding = order.decoding.cancel_when(move || watcher.is_closed());
    let may_think = order
        .callable
        .as_ref()
        .is_some_and(|callable| !callable.is_constrained);
    let chat = may_think.then(|| order.prompts[0].clone());
    let stream = llm.stream_batch(order.prompts, &decoding)?;
    // Only now is it known not to be too long to tokenize.
    let is_thinking = chat.map_or(Ok(false), |chat| ends_in_thought(llm, chat))?;
    drop(permit);
    let finder = order
        .callable
        .map(|callable| CallFinder::new(callable, is_thinking));
    let mut reader = Reader::new(llm, finder)?;

    metrics.input_tokens.inc_by(stream.prompt_tokens() as u64);
    send(Event::Accepted {
        prompt_tokens: stream.prompt_tokens(),
    });
    for chunk in stream {
        let chunk = chunk?;
        metrics.output_tokens.inc_by(chunk.token_ids.len() as u64);
        send(Event::Piece(reader.piece(chunk)?));
    }
    Ok(())
}

/// Whether the chat template has begun a thought for the model.
fn ends_in_thought(llm: &LLM, chat: Prompt) -> Result<bool, Failure> {
    /// Enough to spell the marker and some blanks byte by byte.
    const LAST_TOKENS: usize = 16;
    let tokens = llm.tokenize(chat)?;
    let mut end = Vec::new();
    for &token in &tokens[tokens.len().saturating_sub(LAST_TOKENS)..] {
        end.extend(llm.token_bytes(token)?);
    }
    Ok(opens_thought(&String::from_utf8_lossy(&end)))
}

/// Makes pieces of chunks.
struct Reader<'a> {
    llm: &'a LLM,
    /// What each choice starts with, if tools may be called.
    finder: Option<CallFinder>,
    /// The special tokens that mark calls and thoughts, which a chunk's text lacks.
    markers: HashMap<u32, &'static str>,
    /// By choice.
    finders: HashMap<usize, CallFinder>,
}

impl<'a> Reader<'a> {
    fn new(llm: &'a LLM, finder: Option<CallFinder>) -> Result<Self, Failure> {
        let mut special = HashMap::new();
        for marker in markers().filter(|_| finder.is_some()) {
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
            finder,
            markers: special,
            finders: HashMap::new(),
        })
    }

    fn piece(&mut self, chunk: Chunk) -> Result<Piece, Failure> {
        let choice = chunk.output;
        let token = |id, logprob| {
            self.llm
                .token_bytes(id)
                .map(|bytes| Token { bytes, logprob })
        };
        let logprobs = chunk
            .token_ids
            .iter()
            .zip(&chunk.logprobs)
            .map(|(&id, own)| {
                let top = own.top.iter().map(|&(id, logprob)| token(id, logprob));
                Ok((token(id, own.logprob)?, top.collect::<Result<_, _>>()?))
            });
        let mut piece = Piece {
            choice,
            tokens: chunk.token_ids.len(),
            logprobs: logprobs.collect::<Result<_, Failure>>()?,
            finish: chunk.finish.map(schwann::Finish::name),
            text: chunk.text,
            calls: Vec::new(),
        };
        let Some(finder) = &self.finder else {
            return Ok(piece);
        };
        let finder = self.finders.entry(choice).or_insert_with(|| finder.clone());
        piece.text.extend(
            chunk
                .token_ids
                .iter()
                .filter_map(|token| self.markers.get(token).copied()),
        );
        piece.text = finder.push(&piece.text);
        if let Some(finish) = chunk.finish {
            let (rest, calls) = finder.finish();
            if finish == schwann::Finish::Stop && !calls.is_empty() {
                piece.finish = Some("tool_calls");
            }
            piece.text += &rest;
            piece.calls = calls;
        }
        Ok(piece)
    }
}
