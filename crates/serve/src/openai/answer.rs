//! Sends a generation to its client, whole or as server-sent events.

use std::convert::Infallible;
use std::time::Duration;

use axum::body::Body;
use axum::http::header::{CACHE_CONTROL, CONTENT_TYPE};
use axum::response::{IntoResponse, Response};
use futures_util::stream;
use serde_json::{Value, json};
use tokio::time::{Instant, timeout_at};

use super::decoding::Delivery;
use super::generation::{Generation, Order, Piece};
use crate::catalog::Ticket;
use crate::{Failure, blocking, http};

/// How an endpoint writes its choices.
pub trait Form: Send + 'static {
    const ID_PREFIX: &str;
    /// The `object` of a whole answer.
    const WHOLE: &str;
    /// That of an event.
    const EVENT: &str;

    fn whole(&mut self, piece: &Piece) -> Value;

    fn event(&mut self, piece: &Piece) -> Value;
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

impl<F: Form> Request<F> {
    pub async fn answer(self, timeout: Duration) -> Result<Response, Failure> {
        let (model, deadline) = (self.ticket.name.clone(), Instant::now() + timeout);
        let generation = Generation::start(self.ticket, self.order).await?;
        let id = format!("{}-{}", F::ID_PREFIX, super::random_id(24));
        let answer = Answer { generation, form: self.form, id, created: super::now(), model, tokens: 0 };
        let Delivery::Stream { include_usage } = self.delivery else { return answer.whole().await };

        let events = stream::unfold(Some(answer), move |answer| async move {
            let mut answer = answer?;
            let is_late = Instant::now() >= deadline;
            let next = timeout_at(deadline, answer.next_event()).await.ok().filter(|_| !is_late);
            let (text, rest) = match next.unwrap_or_else(|| Err(Failure::late(timeout))) {
                Ok(Some(event)) => (format!("data: {event}\n\n"), Some(answer)),
                Ok(None) => (answer.ending(include_usage), None),
                // A stream that only ended would look complete.
                Err(failure) => (format!("data: {}\n\n", super::error(&failure)), None),
            };
            Some((Ok::<_, Infallible>(text), rest))
        });
        Ok(([(CONTENT_TYPE, "text/event-stream"), (CACHE_CONTROL, "no-cache")], Body::from_stream(events))
            .into_response())
    }
}

impl<F: Form> Answer<F> {
    async fn whole(mut self) -> Result<Response, Failure> {
        let mut choices: Vec<_> =
            (0..self.generation.choices).map(|choice| Piece { choice, ..Piece::default() }).collect();
        while let Some(piece) = self.generation.next().await? {
            self.tokens += piece.tokens;
            choices[piece.choice].append(piece);
        }
        let write = move || {
            let choices = choices.iter().map(|piece| self.form.whole(piece)).collect();
            http::json(&self.with_usage(self.envelope(F::WHOLE, choices)))
        };
        Ok(blocking(write).await)
    }

    async fn next_event(&mut self) -> Result<Option<Value>, Failure> {
        let Some(piece) = self.generation.next().await? else { return Ok(None) };
        self.tokens += piece.tokens;
        let choice = self.form.event(&piece);
        Ok(Some(self.envelope(F::EVENT, vec![choice])))
    }

    fn ending(&self, include_usage: bool) -> String {
        let usage =
            include_usage.then(|| format!("data: {}\n\n", self.with_usage(self.envelope(F::EVENT, Vec::new()))));
        usage.unwrap_or_default() + "data: [DONE]\n\n"
    }

    fn envelope(&self, object: &str, choices: Vec<Value>) -> Value {
        let mut envelope = json!({"id": self.id, "object": object, "created": self.created, "model": self.model});
        envelope["choices"] = choices.into();
        envelope
    }

    fn with_usage(&self, mut envelope: Value) -> Value {
        let (read, written) = (self.generation.prompt_tokens, self.tokens);
        envelope["usage"] =
            json!({"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written});
        envelope
    }
}
