//! KServe's inference protocol, version 2, with Triton's extensions for binary tensors and
//! configurations.

mod datatype;
mod request;
mod response;
mod signature;
mod strings;

use std::sync::Arc;

use axum::Router;
use axum::extract::Path;
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use bytes::Bytes;
use request::{Request, RequestedOutput};
use schwann::Tensor;
use serde_json::json;
use signature::Signature;

use crate::catalog::Catalog;
use crate::http::{self, StateExtractor};
use crate::{ApiError, ServerState, blocking};

/// The only version of each model.
const VERSION: &str = "1";
const JSON_LENGTH: &str = "inference-header-content-length";

/// An input or an output.
enum Data {
    Tensor(Tensor),
    Strings {
        shape: Vec<usize>,
        values: Vec<Bytes>,
    },
}

impl Data {
    fn tensor(&self) -> Option<Tensor> {
        match self {
            Self::Tensor(tensor) => Some(tensor.clone()),
            Self::Strings { .. } => None,
        }
    }
}

pub fn routes() -> Router<Arc<ServerState>> {
    let extensions = ["binary_tensor_data", "model_configuration"];
    let server = json!({"name": "schwann", "version": schwann::VERSION, "extensions": extensions});
    // A hub id has a slash, so the router cannot tell where a name ends.
    Router::new()
        .route("/v2", get(async move || http::json(&server)))
        .route("/v2/models/{*path}", get(describe).post(infer))
}

/// `path` without the version that may follow the name.
fn name_in<'a>(catalog: &Catalog, path: &'a str) -> &'a str {
    let unversioned = path.strip_suffix(&format!("/versions/{VERSION}"));
    unversioned
        .filter(|_| catalog.find(path).is_err())
        .unwrap_or(path)
}

async fn describe(state: StateExtractor, Path(path): Path<String>) -> Result<Response, ApiError> {
    let catalog = state.catalog()?;
    let (model, aspect) = match path.rsplit_once('/') {
        Some((model, aspect @ ("ready" | "config"))) if catalog.find(&path).is_err() => {
            (model, Some(aspect))
        }
        _ => (&*path, None),
    };
    let name = name_in(catalog, model);
    let model = catalog.find(name)?;
    let signature = || model.batched().map(Signature::new);
    Ok(match aspect {
        Some("ready") => model.check().map(|()| StatusCode::OK)?.into_response(),
        Some(_) => http::json(&signature()?.config(name)),
        None => http::json(&signature()?.metadata(name)),
    })
}

async fn infer(
    state: StateExtractor,
    Path(path): Path<String>,
    headers: HeaderMap,
    body: Bytes,
) -> Result<Response, ApiError> {
    let no_route = || {
        ApiError::new(
            StatusCode::NOT_FOUND,
            "requests are posted to /v2/models/NAME/infer",
        )
    };
    let catalog = state.catalog()?;
    let ticket = catalog.admit(name_in(
        catalog,
        path.strip_suffix("/infer").ok_or_else(no_route)?,
    ))?;
    let batched = ticket.model.batched()?;
    let json_length = json_length(&headers, &body)?;
    let Request {
        inputs,
        mut options,
    } = blocking(move || Request::parse(body, json_length)).await?;
    let tensors: Option<Vec<_>> = inputs
        .iter()
        .map(|(name, data)| Some((name.clone(), data.tensor()?)))
        .collect();
    let mut results = Vec::new();
    let mut all_outputs = Vec::new();
    if let Some(tensors) = tensors {
        for (name, tensor) in batched.run(tensors).await? {
            results.push((name, Data::Tensor(tensor)));
        }
        // An output that is no tensor is listed too, so that it is refused and not left out.
        all_outputs.extend(
            batched
                .description
                .outputs
                .iter()
                .map(|output| output.name.clone()),
        );
    } else {
        for (name, data) in strings::infer(batched, inputs).await? {
            results.push((name.into(), data));
            all_outputs.push(name.into());
        }
    }
    if options.outputs.is_empty() {
        let is_binary = options.is_binary;
        options.outputs.extend(
            all_outputs
                .into_iter()
                .map(|name| RequestedOutput { name, is_binary }),
        );
    }
    blocking(move || response::write(&ticket.name, &options, &results)).await
}

fn json_length(headers: &HeaderMap, body: &Bytes) -> Result<usize, ApiError> {
    let Some(header) = headers.get(JSON_LENGTH) else {
        return Ok(body.len());
    };
    let length = header
        .to_str()
        .ok()
        .and_then(|text| text.parse().ok())
        .filter(|&length| length <= body.len());
    length.ok_or_else(|| {
        ApiError::invalid(
            "Inference-Header-Content-Length must be a number of bytes within the body",
        )
    })
}
