//! Reads an inference request: JSON, and after it the bytes of binary tensors.

use bytes::Bytes;
use schwann::Tensor;
use serde::Deserialize;
use serde_json::value::RawValue;

use super::{Data, datatype};
use crate::ApiError;
use crate::batching::MAX_INPUTS;
use crate::json::ValueCount;

/// The limit on the product of the other sizes of a tensor without elements. They cost no bytes to
/// send, but the outputs follow them.
const MAX_EMPTY_SIZE: usize = 1 << 20;

pub struct Request {
    pub inputs: Vec<(String, Data)>,
    pub options: ResponseOptions,
}

/// What the client asks of the response.
pub struct ResponseOptions {
    pub id: Option<String>,
    /// The outputs to send. Empty for all.
    pub outputs: Vec<RequestedOutput>,
    /// Whether outputs are binary unless the request says otherwise for them.
    pub is_binary: bool,
}

pub struct RequestedOutput {
    pub name: String,
    pub is_binary: bool,
}

#[derive(Deserialize)]
struct Head<'a> {
    id: Option<String>,
    #[serde(borrow)]
    inputs: Vec<Input<'a>>,
    outputs: Option<Vec<Output>>,
    parameters: Option<HeadParameters>,
}

#[derive(Deserialize)]
struct Input<'a> {
    name: String,
    shape: Vec<usize>,
    datatype: String,
    parameters: Option<InputParameters>,
    #[serde(borrow)]
    data: Option<&'a RawValue>,
}

#[derive(Deserialize)]
struct Output {
    name: String,
    parameters: Option<OutputParameters>,
}

// Other parameters ask for sequences, shared memory or classification, which must not be passed
// over in silence.

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct HeadParameters {
    binary_data_output: Option<bool>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct InputParameters {
    binary_data_size: Option<usize>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct OutputParameters {
    binary_data: Option<bool>,
}

impl Request {
    /// The first `json_length` bytes of `body` are JSON.
    pub fn parse(mut body: Bytes, json_length: usize) -> Result<Self, ApiError> {
        let json = body.split_to(json_length);
        let values = ValueCount::of_body(&json, &["inputs", "data"])?;
        let head: Head = serde_json::from_slice(&json)
            .map_err(|error| ApiError::invalid(format!("the request is not valid: {error}")))?;
        for input in &head.inputs {
            // Numbers go straight into their tensor, but each string is a value of its own.
            if let Some(data) = input.data.filter(|_| input.datatype == datatype::BYTES) {
                values.add(data.get())?;
            }
        }
        let inputs = head
            .inputs
            .into_iter()
            .map(|input| match input.data(&mut body) {
                Ok(data) => Ok((input.name, data)),
                Err(problem) => Err(ApiError::invalid(format!(
                    "input `{}` {problem}",
                    input.name
                ))),
            });
        let inputs = inputs.collect::<Result<_, _>>()?;
        if !body.is_empty() {
            return Err(ApiError::invalid(format!(
                "the last {} bytes of the body belong to no input",
                body.len()
            )));
        }
        let is_binary = head
            .parameters
            .and_then(|all| all.binary_data_output)
            .unwrap_or(false);
        let outputs = head.outputs.into_iter().flatten();
        let outputs = outputs.map(|output| RequestedOutput {
            name: output.name,
            is_binary: output
                .parameters
                .and_then(|own| own.binary_data)
                .unwrap_or(is_binary),
        });
        Ok(Self {
            inputs,
            options: ResponseOptions {
                id: head.id,
                outputs: outputs.collect(),
                is_binary,
            },
        })
    }
}

impl Input<'_> {
    /// The input's elements. Binary ones are taken from the front of `rest`. A problem continues a
    /// sentence about the input.
    fn data(&self, rest: &mut Bytes) -> Result<Data, String> {
        let dtype = (self.datatype != datatype::BYTES)
            .then(|| datatype::named(&self.datatype))
            .transpose()?;
        let others = self.shape.iter().fold(1_usize, |product, &size| {
            product.saturating_mul(size.max(1))
        });
        if self.shape.contains(&0) && others > MAX_EMPTY_SIZE {
            return Err(format!(
                "has no elements, and its other sizes may then multiply to at most {MAX_EMPTY_SIZE}"
            ));
        }
        let size = self
            .parameters
            .as_ref()
            .and_then(|own| own.binary_data_size);
        match (self.data, size, dtype) {
            (Some(_), Some(_), _) | (None, None, _) => {
                Err("needs either `data` or `binary_data_size`".into())
            }
            (_, Some(size), _) if size > rest.len() => {
                Err(format!("claims {size} bytes, but {} are left", rest.len()))
            }
            (_, Some(size), Some(dtype)) => {
                Tensor::from_bytes(dtype, &self.shape, rest.split_to(size))
                    .map(Data::Tensor)
                    .map_err(|error| format!("has the wrong size: {error}"))
            }
            (_, Some(size), None) => self.strings(length_prefixed(rest.split_to(size))?),
            (Some(json), _, Some(dtype)) => {
                datatype::parse(dtype, &self.shape, json).map(Data::Tensor)
            }
            (Some(json), _, None) => {
                let flat = serde_json::from_str::<Vec<String>>(json.get());
                let texts = flat.or_else(|_| {
                    serde_json::from_str::<Vec<Vec<_>>>(json.get()).map(|rows| rows.concat())
                });
                let texts = texts.map_err(|_| "must hold a list of strings")?;
                self.strings(texts.into_iter().map(Bytes::from).collect())
            }
        }
    }

    fn strings(&self, values: Vec<Bytes>) -> Result<Data, String> {
        let count = self
            .shape
            .iter()
            .try_fold(1_usize, |count, &size| count.checked_mul(size));
        if count != Some(values.len()) {
            return Err(format!(
                "has {} values, which do not fill the shape {:?}",
                values.len(),
                self.shape
            ));
        }
        Ok(Data::Strings {
            shape: self.shape.clone(),
            values,
        })
    }
}

/// Splits binary `BYTES` data, in which each value follows its length of four bytes.
fn length_prefixed(mut bytes: Bytes) -> Result<Vec<Bytes>, String> {
    let mut values = Vec::new();
    while !bytes.is_empty() {
        if values.len() == MAX_INPUTS {
            return Err(format!("has more than {MAX_INPUTS} values"));
        }
        let length = bytes
            .first_chunk()
            .map(|&length| u32::from_le_bytes(length) as usize);
        let length = length
            .filter(|&length| length <= bytes.len() - 4)
            .ok_or("ends in the middle of a value")?;
        values.push(bytes.split_to(4 + length).slice(4..));
    }
    Ok(values)
}
