//! `/v1/embeddings`.

use axum::response::Response;
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use schwann::{Input, Prediction, PredictionKind, Task};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::parameters::{Parameters, unsupported};
use crate::batching::{MAX_INPUTS, Predictions};
use crate::catalog::Ticket;
use crate::http::{self, StateExtractor};
use crate::{ApiError, blocking};

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Encoding {
    Float,
    Base64,
}

struct Request {
    ticket: Ticket,
    inputs: Vec<Input>,
    encoding: Encoding,
    dimensions: Option<usize>,
}

#[derive(Serialize)]
struct List<'a> {
    object: &'a str,
    data: Vec<Entry>,
    model: &'a str,
    usage: Value,
}

#[derive(Serialize)]
struct Entry {
    object: &'static str,
    index: usize,
    embedding: Vector,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    truncated: bool,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Vector {
    Float(Vec<f32>),
    Base64(String),
}

pub async fn handle(state: StateExtractor, body: Bytes) -> Result<Response, ApiError> {
    let Request {
        ticket,
        inputs,
        encoding,
        dimensions,
    } = super::read(&state, body, read).await?;
    let predictions = ticket
        .model
        .batched()?
        .predict_texts(PredictionKind::Embedding, inputs.into_iter())
        .await?;
    let width = predictions.rows[0].values.len();
    if dimensions.is_some_and(|wanted| wanted != width) {
        return Err(unsupported(
            "dimensions",
            &format!("can only be {width} for this model"),
        ));
    }
    Ok(blocking(move || write(&ticket.name, predictions, encoding)).await)
}

fn read(ticket: Ticket, parameters: &mut Parameters) -> Result<Request, ApiError> {
    ticket.expect_for_texts(Task::Embed, "embed text")?;
    let texts: Vec<String> = parameters.one_or_many("input").unwrap_or_default();
    if parameters.one_or_many::<Vec<u32>>("input").is_some() {
        let problem = "holds token ids, which mean nothing to this model; send text, in LangChain by giving \
                       `check_embedding_ctx_length=False`";
        return Err(ApiError::parameter("input", problem));
    }
    if !(1..=MAX_INPUTS).contains(&texts.len()) {
        return Err(ApiError::parameter(
            "input",
            format!("must be a string, or a list of 1 to {MAX_INPUTS} strings"),
        ));
    }
    let truncates = parameters.optional("truncate")?.unwrap_or(true);
    Ok(Request {
        ticket,
        inputs: texts
            .into_iter()
            .map(|text| Input::from(text).truncate(truncates))
            .collect(),
        encoding: parameters
            .optional("encoding_format")?
            .unwrap_or(Encoding::Float),
        dimensions: parameters.optional("dimensions")?,
    })
}

fn write(model: &str, Predictions { rows, tokens }: Predictions, encoding: Encoding) -> Response {
    let mut usage = json!({"prompt_tokens": tokens, "total_tokens": tokens});
    count_truncated(&mut usage, &rows);
    let mut data = Vec::with_capacity(rows.len());
    for (index, row) in rows.into_iter().enumerate() {
        let embedding = match encoding {
            Encoding::Float => Vector::Float(row.values),
            Encoding::Base64 => {
                let bytes = row.values.iter().flat_map(|value| value.to_le_bytes());
                Vector::Base64(BASE64_STANDARD.encode(bytes.collect::<Vec<_>>()))
            }
        };
        data.push(Entry {
            object: "embedding",
            index,
            embedding,
            truncated: row.is_truncated,
        });
    }
    http::json(&List {
        object: "list",
        data,
        model,
        usage,
    })
}

/// Adds to `usage` how many inputs were cut, if any were.
pub(super) fn count_truncated(usage: &mut Value, rows: &[Prediction]) {
    let count = rows.iter().filter(|row| row.is_truncated).count();
    if count > 0 {
        usage["truncated_inputs"] = count.into();
    }
}
