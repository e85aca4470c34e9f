//! `/v1/rerank`, as Cohere and Jina define it.

use axum::response::Response;
use bytes::Bytes;
use schwann::{Input, PredictionKind, Task};
use serde::Deserialize;
use serde_json::{Value, json};

use super::embeddings::count_truncated;
use super::parameters::Parameters;
use crate::batching::{Inputs, MAX_INPUTS, Predictions};
use crate::catalog::Ticket;
use crate::http::{self, StateExtractor};
use crate::{ApiError, blocking};

/// The longest query. It is tokenized again for each document, and no reranker reads so far.
const MAX_QUERY_BYTES: usize = 32 << 10;

#[derive(Deserialize)]
struct Document {
    text: String,
}

struct Request {
    ticket: Ticket,
    top_n: usize,
    /// The documents, if the response should repeat them.
    documents: Option<Vec<String>>,
}

pub async fn handle(state: StateExtractor, body: Bytes) -> Result<Response, ApiError> {
    let (request, pairs) = super::read(&state, body, read).await?;
    let predictions = request
        .ticket
        .model
        .batched()?
        .predict_texts(PredictionKind::Relevance, pairs)
        .await?;
    Ok(blocking(move || write(&request, &predictions)).await)
}

fn read(
    ticket: Ticket,
    parameters: &mut Parameters,
) -> Result<(Request, impl Inputs + use<>), ApiError> {
    ticket.expect_for_texts(Task::Rerank, "rerank")?;
    let query: String = parameters.required("query")?;
    if query.len() > MAX_QUERY_BYTES {
        return Err(ApiError::parameter(
            "query",
            format!("has more than {MAX_QUERY_BYTES} bytes; shorten it"),
        ));
    }
    let documents: Vec<String> = match parameters.shaped::<Vec<Document>>("documents") {
        Some(documents) => documents
            .into_iter()
            .map(|document| document.text)
            .collect(),
        None => parameters.required("documents")?,
    };
    if documents.len() > MAX_INPUTS {
        return Err(ApiError::parameter(
            "documents",
            format!("can be at most {MAX_INPUTS}"),
        ));
    }
    let truncates = parameters.optional("truncate")?.unwrap_or(true);
    let top_n = parameters.optional("top_n")?.unwrap_or(usize::MAX);
    let returns_documents = parameters.optional("return_documents")?.unwrap_or(false);
    let request = Request {
        ticket,
        top_n,
        documents: returns_documents.then(|| documents.clone()),
    };
    // Each pair has a copy of the query, so they are made only as they are needed.
    Ok((
        request,
        documents
            .into_iter()
            .map(move |document| Input::pair(&query, document).truncate(truncates)),
    ))
}

fn write(request: &Request, predictions: &Predictions) -> Response {
    let mut ranking: Vec<_> = predictions
        .rows
        .iter()
        .map(|row| row.values[0])
        .enumerate()
        .collect();
    ranking.sort_by(|(_, a), (_, b)| b.total_cmp(a));
    let results = ranking
        .into_iter()
        .take(request.top_n)
        .map(|(index, score)| {
            let mut result = json!({"index": index, "relevance_score": score});
            if predictions.rows[index].is_truncated {
                result["truncated"] = true.into();
            }
            if let Some(documents) = &request.documents {
                result["document"] = json!({"text": documents[index]});
            }
            result
        });
    let results: Value = results.collect();
    let mut usage = json!({"total_tokens": predictions.tokens});
    count_truncated(&mut usage, &predictions.rows);
    http::json(&json!({"model": request.ticket.name, "results": results, "usage": usage}))
}
