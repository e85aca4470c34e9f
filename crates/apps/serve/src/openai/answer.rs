//! Sends a generation to its client, whole or as server-sent events.

use std::convert::Infallible;
use std::time::Duration;

use axum::body::Body;
use axum::http::header::{CACHE_CONTROL, CONTENT_TYPE};
use axum::response::{IntoResponse, Response};
use futures_util::stream;
use serde::Serialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};
use tokio::time::{Instant, timeout_at};

use super::decoding::Delivery;
use super::generation::{Generation, Order, Piece};
use crate::catalog::Ticket;
use crate::{Failure, blocking, http};

/// In an answer that is not streamed, where they are all held until the end, at some 300 bytes
/// each.
const MAX_HELD_LOGPROBS: usize = 500_000;

/// How an endpoint writes its choices.
pub trait Form: Send + 'static {
    const ID_PREFIX: &str;
    /// The `object` of a whole answer.
    const WHOLE: &str;
    /// That of an event.
    const EVENT: &str;

    fn whole(&mut self, piece: &Piece) -> Box<RawValue>;

    fn event(&mut self, piece: &Piece) -> Box<RawValue>;
}

/// A request that has been read.
pub struct Request<F> {
    pub ticket: Ticket,
    pub order: Order,
    pub delivery: Delivery,
    pub form: F,
}

struct Answer<F> {
    generation: Generation,
    form: F,
    id: String,
    created: u64,
    model: String,
    tokens: usize,
}

#[derive(Serialize)]
struct Envelope<'a> {
    id: &'a str,
    object: &'a str,
    created: u64,
    model: &'a str,
    choices: Vec<Box<RawValue>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    usage: Option<Value>,
}

impl<F: Form> Request<F> {
    pub async fn answer(self, timeout: Duration) -> Result<Response, Failure> {
        let model = self.ticket.name.clone();
        let deadline = Instant::now() + timeout;
        let generation = Generation::start(self.ticket, self.order).await?;
        let id = format!("{}-{}", F::ID_PREFIX, super::random_id(24));
        let answer = Answer {
            generation,
            form: self.form,
            id,
            created: super::now(),
            model,
            tokens: 0,
        };
        let Delivery::Stream { include_usage } = self.delivery else {
            return answer.whole().await;
        };

        let events = stream::unfold(Some(answer), move |answer| async move {
            let mut answer = answer?;
            let is_late = Instant::now() >= deadline;
            let next = timeout_at(deadline, answer.next_event())
                .await
                .ok()
                .filter(|_| !is_late);
            let (text, rest) = match next.unwrap_or_else(|| Err(Failure::late(timeout))) {
                Ok(Some(event)) => (event, Some(answer)),
                Ok(None) => (answer.ending(include_usage), None),
                // A stream that only ended would look complete.
                Err(failure) => (event(&super::error(&failure)), None),
            };
            Some((Ok::<_, Infallible>(text), rest))
        });
        Ok((
            [
                (CONTENT_TYPE, "text/event-stream"),
                (CACHE_CONTROL, "no-cache"),
            ],
            Body::from_stream(events),
        )
            .into_response())
    }
}

impl<F: Form> Answer<F> {
    async fn whole(mut self) -> Result<Response, Failure> {
        let mut choices: Vec<_> = (0..self.generation.choices)
            .map(|choice| Piece {
                choice,
                ..Piece::default()
            })
            .collect();
        let mut logprobs = 0;
        while let Some(piece) = self.generation.next().await? {
            self.tokens += piece.tokens;
            logprobs += piece
                .logprobs
                .iter()
                .map(|(_, top)| 1 + top.len())
                .sum::<usize>();
            if logprobs > MAX_HELD_LOGPROBS {
                let problem = format!(
                    "come to more than {MAX_HELD_LOGPROBS}; ask for fewer, or for a stream"
                );
                return Err(Failure::parameter("logprobs", problem));
            }
            choices[piece.choice].append(piece);
        }
        let write = move || {
            let choices = choices
                .into_iter()
                .map(|piece| self.form.whole(&piece))
                .collect();
            http::json(&Envelope {
                usage: Some(self.usage()),
                ..self.envelope(F::WHOLE, choices)
            })
        };
        Ok(blocking(write).await)
    }

    async fn next_event(&mut self) -> Result<Option<String>, Failure> {
        let Some(piece) = self.generation.next().await? else {
            return Ok(None);
        };
        self.tokens += piece.tokens;
        let choice = self.form.event(&piece);
        Ok(Some(event(&self.envelope(F::EVENT, vec![choice]))))
    }

    fn ending(&self, include_usage: bool) -> String {
        let usage = Envelope {
            usage: Some(self.usage()),
            ..self.envelope(F::EVENT, Vec::new())
        };
        let usage = if include_usage {
            event(&usage)
        } else {
            String::new()
        };
        usage + "data: [DONE]\n\n"
    }

    fn envelope(&self, object: &'static str, choices: Vec<Box<RawValue>>) -> Envelope<'_> {
        Envelope {
            id: &self.id,
            object,
            created: self.created,
            model: &self.model,
            choices,
            usage: None,
        }
    }

    fn usage(&self) -> Value {
        let prompt = self.generation.prompt_tokens;
        json!({"prompt_tokens": prompt, "completion_tokens": self.tokens, "total_tokens": prompt + self.tokens})
    }
}

fn event(data: &impl Serialize) -> String {
    format!(
        "data: {}\n\n",
        serde_json::to_string(data).expect("it is plain data")
    )
}
