//! The middleware around every route. It checks the origin and the API key, limits size and time,
//! counts the request, and writes its error in the form of its protocol.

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

use super::body::BodyReader;
use crate::{ApiError, ServerState, openai};

pub const HEALTH: &str = "/health";
pub const LIVE: &str = "/v2/health/live";
pub const READY: &str = "/v2/health/ready";

pub struct Admission {
    state: Arc<ServerState>,
    bodies: BodyReader,
}

/// Counts a request when it is dropped, which also happens if its client leaves.
struct RequestRecord<'a> {
    state: &'a ServerState,
    route: Option<MatchedPath>,
    start: Instant,
    status: Option<StatusCode>,
}

pub async fn middleware(
    admission: extract::State<Arc<Admission>>,
    request: Request,
    next: Next,
) -> Response {
    let route = request.extensions().get().cloned();
    let mut record = RequestRecord {
        state: &admission.state,
        route,
        start: Instant::now(),
        status: None,
    };
    let is_kserve = request.uri().path().starts_with("/v2");
    let mut response = admission.handle(request, next).await.into_response();
    record.status = Some(response.status());
    match response.extensions_mut().remove() {
        Some(error) => error_response(&error, is_kserve),
        None => response,
    }
}

impl Admission {
    pub fn new(state: Arc<ServerState>) -> Self {
        Self {
            bodies: BodyReader::new(&state.settings),
            state,
        }
    }

    async fn handle(&self, request: Request, next: Next) -> Result<Response, ApiError> {
        let (head, body) = request.into_parts();
        let mut body = body.into_data_stream();
        let accepted = match self.check(&head) {
            Ok(()) => self.bodies.read(&mut body).await,
            Err(error) => Err(error),
        };
        let (body, _reservation) = accepted.inspect_err(|_| self.bodies.discard(body))?;
        let response =
            AssertUnwindSafe(next.run(Request::from_parts(head, body.into()))).catch_unwind();
        let limit = self.state.settings.timeout;
        timeout(limit, response)
            .await
            .map_err(|_| ApiError::timed_out(limit))?
            .map_err(|_| ApiError::bug())
    }

    fn check(&self, head: &Parts) -> Result<(), ApiError> {
        self.state.settings.sites.check(&head.headers)?;
        let is_probe = [HEALTH, LIVE, READY].contains(&head.uri.path());
        if let Some(key) = self.state.settings.api_key.as_ref().filter(|_| !is_probe)
            && !bearer_token(head)
                .is_some_and(|token| token.as_bytes().ct_eq(key.as_bytes()).into())
        {
            let message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY`";
            return Err(
                ApiError::new(StatusCode::UNAUTHORIZED, message).with_code("invalid_api_key")
            );
        }
        if head
            .headers
            .get(CONTENT_ENCODING)
            .is_some_and(|encoding| encoding != "identity")
        {
            return Err(ApiError::new(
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

fn error_response(error: &ApiError, is_kserve: bool) -> Response {
    let body = if is_kserve {
        json!({"error": error.message})
    } else {
        openai::error(error)
    };
    let headers = match error.status {
        StatusCode::UNAUTHORIZED => Some([(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"))]),
        StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE => {
            Some([(RETRY_AFTER, 1.into())])
        }
        _ => None,
    };
    (error.status, headers, super::json(&body)).into_response()
}

impl Drop for RequestRecord<'_> {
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
