//! Writes the outputs that a request asks for, each as JSON or as bytes after it.

use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use serde::Serialize;
use serde_json::value::{RawValue, to_raw_value};

use super::request::Wishes;
use super::{Data, JSON_LENGTH, VERSION, datatype};
use crate::{Failure, http};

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
    place: Place,
}

#[derive(Serialize)]
#[serde(rename_all = "snake_case")]
enum Place {
    Data(Box<RawValue>),
    Parameters { binary_data_size: usize },
}

pub fn write(
    model_name: &str,
    wishes: &Wishes,
    results: &[(String, Data)],
) -> Result<Response, Failure> {
    let mut outputs = Vec::<Output>::new();
    let mut binary = Vec::new();
    for (name, is_binary) in &wishes.outputs {
        let problem = |problem: &str| Failure::invalid(format!("output `{name}` {problem}"));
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
        let place = if *is_binary {
            Place::Parameters {
                binary_data_size: append(data, &mut binary),
            }
        } else {
            Place::Data(as_json(data)?.ok_or_else(|| {
                problem("is not finite, which JSON cannot say; ask for binary data")
            })?)
        };
        outputs.push(Output {
            name,
            datatype,
            shape,
            place,
        });
    }
    let head = Head {
        id: wishes.id.as_deref(),
        model_name,
        model_version: VERSION,
        outputs,
    };
    if wishes.outputs.iter().all(|(_, is_binary)| !is_binary) {
        return Ok(http::json(&head));
    }
    let head = serde_json::to_vec(&head).expect("it is plain data");
    let kind = [(CONTENT_TYPE, "application/octet-stream")];
    let length = [(JSON_LENGTH, head.len())];
    Ok((kind, length, [head, binary].concat()).into_response())
}

/// Gives the number of bytes.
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

fn as_json(data: &Data) -> Result<Option<Box<RawValue>>, Failure> {
    match data {
        Data::Tensor(tensor) => datatype::print(tensor),
        Data::Strings { values, .. } => Ok(to_raw_value(
            &values
                .iter()
                .map(|value| String::from_utf8_lossy(value))
                .collect::<Vec<_>>(),
        )
        .ok()),
    }
}
