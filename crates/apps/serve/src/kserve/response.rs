//! Writes the outputs that a request asks for, each as JSON or as bytes after it.

use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use serde::Serialize;
use serde_json::value::{RawValue, to_raw_value};

use super::request::{RequestedOutput, ResponseOptions};
use super::{Data, JSON_LENGTH, VERSION, datatype};
use crate::{ApiError, http};

#[derive(Serialize)]
struct Head<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    id: Option<&'a str>,
    model_name: &'a str,
    model_version: &'a str,
    outputs: Vec<Output<'a>>,
}

#[derive(Serialize)]
struct Output<'a> {
    name: &'a str,
    datatype: &'a str,
    shape: &'a [usize],
    #[serde(flatten)]
    payload: Payload,
}

#[derive(Serialize)]
#[serde(rename_all = "snake_case")]
enum Payload {
    Data(Box<RawValue>),
    Parameters { binary_data_size: usize },
}

pub fn write(
    model_name: &str,
    options: &ResponseOptions,
    results: &[(String, Data)],
) -> Result<Response, ApiError> {
    let mut outputs = Vec::<Output>::new();
    let mut binary = Vec::new();
    for RequestedOutput { name, is_binary } in &options.outputs {
        let problem = |problem: &str| ApiError::invalid(format!("output `{name}` {problem}"));
        if outputs.iter().any(|earlier| earlier.name == name) {
            return Err(problem("is asked for twice"));
        }
        let data = results
            .iter()
            .find(|(own, _)| own == name)
            .map(|(_, data)| data);
        let data = data
            .ok_or_else(|| problem("is no tensor that the model gives; ask for others by name"))?;
        let (datatype, shape) = match data {
            Data::Tensor(tensor) => (datatype::name_of(tensor.dtype()), tensor.shape()),
            Data::Strings { shape, .. } => (Some(datatype::BYTES), &shape[..]),
        };
        let datatype = datatype.ok_or_else(|| problem("has an element type that KServe lacks"))?;
        let payload = if *is_binary {
            Payload::Parameters {
                binary_data_size: append(data, &mut binary),
            }
        } else {
            Payload::Data(as_json(data)?.ok_or_else(|| {
                problem("is not finite, which JSON cannot say; ask for binary data")
            })?)
        };
        outputs.push(Output {
            name,
            datatype,
            shape,
            payload,
        });
    }
    let head = Head {
        id: options.id.as_deref(),
        model_name,
        model_version: VERSION,
        outputs,
    };
    if options.outputs.iter().all(|output| !output.is_binary) {
        return Ok(http::json(&head));
    }
    let head = serde_json::to_vec(&head).expect("it is plain data");
    let kind = [(CONTENT_TYPE, "application/octet-stream")];
    let length = [(JSON_LENGTH, head.len())];
    Ok((kind, length, [head, binary].concat()).into_response())
}

/// Appends `data` in its binary form, and returns the number of bytes.
fn append(data: &Data, binary: &mut Vec<u8>) -> usize {
    let start = binary.len();
    match data {
        Data::Tensor(tensor) => binary.extend_from_slice(tensor.as_bytes()),
        Data::Strings { values, .. } => {
            for value in values {
                binary.extend((value.len() as u32).to_le_bytes());
                binary.extend_from_slice(value);
            }
        }
    }
    binary.len() - start
}

fn as_json(data: &Data) -> Result<Option<Box<RawValue>>, ApiError> {
    match data {
        Data::Tensor(tensor) => datatype::print(tensor),
        Data::Strings { values, .. } => {
            let texts: Vec<_> = values
                .iter()
                .map(|value| String::from_utf8_lossy(value))
                .collect();
            Ok(to_raw_value(&texts).ok())
        }
    }
}
