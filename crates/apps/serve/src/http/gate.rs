//! What every request passes: its site, the key, the limits on size and time, the count, and the
//! form of its errors.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Instant;

use axum::extract::{self, MatchedPath, Request};
use axum::http::header::{AUTHORIZATION, CONTENT_ENCODING, RETRY_AFTER, WWW_AUTHENTICATE};
use axum::http::request::Parts;
use axum::http::{HeaderValue, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use futures_util::FutureExt;
use serde_json::json;
use subtle::ConstantTimeEq;
use tokio::time::timeout;

use super::body::Bodies;
use crate::{Failure, State, openai};

pub const HEALTH: &str = "/health";
pub const LIVE: &str = "/v2/health/live";
pub const READY: &str = "/v2/health/ready";

pub struct Gate {
    state: Arc<State>,
    bodies: Bodies,
}

/// Counts a request when it is dropped, which also happens if its client leaves.
struct Visit<'a> {
    state: &'a State,
    route: Option<MatchedPath>,
    start: Instant,
    status: Option<StatusCode>,
}

pub async fn pass(gate: extract::State<Arc<Gate>>, request: Request, next: Next) -> Response {
    let route = request.extensions().get().cloned();
    let mut visit = Visit {
        state: &gate.state,
        route,
        start: Instant::now(),
        status: None,
    };
    let is_kserve = request.uri().path().starts_with("/v2");
    let mut response = gate.answer(request, next).await.into_response();
    visit.status = Some(response.status());
    match response.extensions_mut().remove() {
        Some(failure) => explain(&failure, is_kserve),
        None => response,
    }
}

impl Gate {
    pub fn new(state: Arc<State>) -> Self {
        Self {
            bodies: Bodies::new(&state.settings),
            state,
        }
    }

    async fn answer(&self, request: Request, next: Next) -> Result<Response, Failure> {
        let (head, body) = request.into_parts();
        let mut body = body.into_data_stream();
        let accepted = match self.check(&head) {
            Ok(()) => self.bodies.read(&mut body).await,
            Err(failure) => Err(failure),
        };
        let (body, _share) = accepted.inspect_err(|_| self.bodies.discard(body))?;
        let answer =
            AssertUnwindSafe(next.run(Request::from_parts(head, body.into()))).catch_unwind();
        let limit = self.state.settings.timeout;
        timeout(limit, answer)
            .await
            .map_err(|_| Failure::late(limit))?
            .map_err(|_| Failure::bug())
    }

    fn check(&self, head: &Parts) -> Result<(), Failure> {
        self.state.settings.sites.check(&head.headers)?;
        let is_probe = [HEALTH, LIVE, READY].contains(&head.uri.path());
        if let Some(key) = self.state.settings.api_key.as_ref().filter(|_| !is_probe)
            && !bearer_token(head)
                .is_some_and(|token| token.as_bytes().ct_eq(key.as_bytes()).into())
        {
            let message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY`";
            return Err(Failure::new(StatusCode::UNAUTHORIZED, message).coded("invalid_api_key"));
        }
        if head
            .headers
            .get(CONTENT_ENCODING)
            .is_some_and(|encoding| encoding != "identity")
        {
            return Err(Failure::new(
                StatusCode::UNSUPPORTED_MEDIA_TYPE,
                "send the body without compression",
            ));
        }
        Ok(())
    }
}

fn bearer_token(head: &Parts) -> Option<&str> {
    let (scheme, token) = head
        .headers
        .get(AUTHORIZATION)?
        .to_str()
        .ok()?
        .split_once(' ')?;
    scheme
        .eq_ignore_ascii_case("bearer")
        .then(|| token.trim_start())
}

fn explain(failure: &Failure, is_kserve: bool) -> Response {
    let body = if is_kserve {
        json!({"error": failure.message})
    } else {
        openai::error(failure)
    };
    let advice = match failure.status {
        StatusCode::UNAUTHORIZED => Some([(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"))]),
        StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE => {
            Some([(RETRY_AFTER, 1.into())])
        }
        _ => None,
    };
    (failure.status, advice, super::json(&body)).into_response()
}

impl Drop for Visit<'_> {
    fn drop(&mut self) {
        let client_left = || StatusCode::from_u16(499).expect("nginx made it the custom");
        let route = self.route.as_ref().map_or("other", MatchedPath::as_str);
        self.state.metrics.record(
            route,
            self.status.unwrap_or_else(client_left),
            self.start.elapsed(),
        );
    }
}
