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
use super::generation::{Delta, Generation, GenerationRequest};
use crate::catalog::Ticket;
use crate::{ApiError, blocking, http};

/// The most log-probabilities in a response that is not streamed, where they are all held until the
/// end, at some 300 bytes each.
const MAX_HELD_LOGPROBS: usize = 500_000;

/// How an endpoint writes its choices.
pub trait ChoiceFormat: Send + 'static {
    const ID_PREFIX: &str;
    /// The `object` of a whole response.
    const WHOLE: &str;
    /// The `object` of a server-sent event.
    const EVENT: &str;

    /// A finished choice, as JSON.
    fn whole(&mut self, delta: &Delta) -> Box<RawValue>;

    /// A delta of a streamed choice, as JSON.
    fn event(&mut self, delta: &Delta) -> Box<RawValue>;
}

/// A request for a generation that has been parsed and admitted.
pub struct Request<F> {
    pub ticket: Ticket,
    pub request: GenerationRequest,
    pub delivery: Delivery,
    pub form: F,
}

struct Responder<F> {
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

impl<F: ChoiceFormat> Request<F> {
    pub async fn respond(self, timeout: Duration) -> Result<Response, ApiError> {
        let model = self.ticket.name.clone();
        let deadline = Instant::now() + timeout;
        let generation = Generation::start(self.ticket, self.request).await?;
        let id = format!("{}-{}", F::ID_PREFIX, super::random_id(24));
        let responder = Responder {
            generation,
            form: self.form,
            id,
            created: super::now(),
            model,
            tokens: 0,
        };
        let Delivery::Stream { include_usage } = self.delivery else {
            return responder.whole().await;
        };

        let events = stream::unfold(Some(responder), move |responder| async move {
            let mut responder = responder?;
            let is_late = Instant::now() >= deadline;
            let next = timeout_at(deadline, responder.next_event())
                .await
                .ok()
                .filter(|_| !is_late);
            let (text, rest) = match next.unwrap_or_else(|| Err(ApiError::timed_out(timeout))) {
                Ok(Some(event)) => (event, Some(responder)),
                Ok(None) => (responder.final_events(include_usage), None),
                // A stream that only ended would look complete.
                Err(error) => (event(&super::error(&error)), None),
            };
            Some((Ok::<_, Infallible>(text), rest))
        });
        let headers = [
            (CONTENT_TYPE, "text/event-stream"),
            (CACHE_CONTROL, "no-cache"),
        ];
        Ok((headers, Body::from_stream(events)).into_response())
    }
}

impl<F: ChoiceFormat> Responder<F> {
    async fn whole(mut self) -> Result<Response, ApiError> {
        let mut choices: Vec<_> = (0..self.generation.choices)
            .map(|choice| Delta {
                choice,
                ..Delta::default()
            })
            .collect();
        let mut logprobs = 0;
        while let Some(delta) = self.generation.next().await? {
            self.tokens += delta.tokens;
            logprobs += delta
                .logprobs
                .iter()
                .map(|(_, top)| 1 + top.len())
                .sum::<usize>();
            if logprobs > MAX_HELD_LOGPROBS {
                let problem = format!(
                    "come to more than {MAX_HELD_LOGPROBS}; ask for fewer, or for a stream"
                );
                return Err(ApiError::parameter("logprobs", problem));
            }
            choices[delta.choice].append(delta);
        }
        let write = move || {
            let choices = choices
                .into_iter()
                .map(|delta| self.form.whole(&delta))
                .collect();
            http::json(&Envelope {
                usage: Some(self.usage()),
                ..self.envelope(F::WHOLE, choices)
            })
        };
        Ok(blocking(write).await)
    }

    async fn next_event(&mut self) -> Result<Option<String>, ApiError> {
        let Some(delta) = self.generation.next().await? else {
            return Ok(None);
        };
        self.tokens += delta.tokens;
        let choice = self.form.event(&delta);
        Ok(Some(event(&self.envelope(F::EVENT, vec![choice]))))
    }

    fn final_events(&self, include_usage: bool) -> String {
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
        let drafts = self.generation.draft_stats;
        json!({
            "prompt_tokens": prompt,
            "completion_tokens": self.tokens,
            "total_tokens": prompt + self.tokens,
            "completion_tokens_details": {
                "accepted_prediction_tokens": drafts.accepted_tokens,
                "rejected_prediction_tokens": drafts.drafted_tokens - drafts.accepted_tokens,
            },
        })
    }
}

fn event(data: &impl Serialize) -> String {
    format!(
        "data: {}\n\n",
        serde_json::to_string(data).expect("it is plain data")
    )
}
