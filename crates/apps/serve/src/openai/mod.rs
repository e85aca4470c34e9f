//! The OpenAI API.

mod chat;
mod completions;
mod conversation;
mod decoding;
mod embeddings;
mod generation;
mod parameters;
mod rerank;
mod response;
mod tool_calls;
mod tools;

use std::sync::Arc;
use std::time::SystemTime;

use axum::Router;
use axum::extract::Path;
use axum::response::Response;
use axum::routing::{get, post};
use bytes::Bytes;
use parameters::Parameters;
use serde_json::{Value, json};

use crate::catalog::Ticket;
use crate::http::{self, StateExtractor};
use crate::{ApiError, ServerState, blocking};

pub fn routes() -> Router<Arc<ServerState>> {
    let chat = |state: StateExtractor, body| async move {
        read(&state, body, chat::read)
            .await?
            .respond(state.settings.timeout)
            .await
    };
    let completions = |state: StateExtractor, body| async move {
        read(&state, body, completions::read)
            .await?
            .respond(state.settings.timeout)
            .await
    };
    Router::new()
        .route("/v1/models", get(models))
        .route("/v1/models/{*name}", get(model))
        .route("/v1/chat/completions", post(chat))
        .route("/v1/completions", post(completions))
        .route("/v1/embeddings", post(embeddings::handle))
        .route("/v1/rerank", post(rerank::handle))
}

/// The body of an error, in OpenAI's form.
pub fn error(error: &ApiError) -> Value {
    let kind = match error.status.as_u16() {
        429 => "rate_limit_error",
        500.. => "server_error",
        _ => "invalid_request_error",
    };
    json!({"error": {
        "message": error.message,
        "type": kind,
        "param": error.param,
        "code": error.code,
    }})
}

/// Admits a request to its model, and lets `reader` take the other parameters.
async fn read<T: Send + 'static>(
    state: &Arc<ServerState>,
    body: Bytes,
    reader: fn(Ticket, &mut Parameters) -> Result<T, ApiError>,
) -> Result<T, ApiError> {
    let state = state.clone();
    let work = move || {
        let mut parameters = Parameters::parse(&body)?;
        let ticket = state
            .catalog()?
            .admit(&parameters.required::<String>("model")?)?;
        let request = reader(ticket, &mut parameters)?;
        parameters.finish().map(|()| request)
    };
    blocking(work).await
}

async fn models(state: StateExtractor) -> Result<Response, ApiError> {
    let catalog = state.catalog()?;
    Ok(http::json(
        &json!({"object": "list", "data": catalog.names().map(entry).collect::<Value>()}),
    ))
}

async fn model(state: StateExtractor, Path(name): Path<String>) -> Result<Response, ApiError> {
    state
        .catalog()?
        .find(&name)
        .map(|_| http::json(&entry(&name)))
}

fn entry(name: &str) -> Value {
    json!({"id": name, "object": "model", "created": 0, "owned_by": "schwann"})
}

fn random_id(length: usize) -> String {
    std::iter::repeat_with(fastrand::alphanumeric)
        .take(length)
        .collect()
}

fn now() -> u64 {
    SystemTime::UNIX_EPOCH
        .elapsed()
        .unwrap_or_default()
        .as_secs()
}
