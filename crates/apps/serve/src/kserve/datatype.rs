//! KServe's element types, and elements as JSON.

use std::str::FromStr;

use half::{bf16, f16};
use schwann::{DType, Element, Tensor};
use serde::Serialize;
use serde_json::value::{RawValue, to_raw_value};

use crate::ApiError;

/// Strings of bytes, which no tensor of schwann's holds.
pub const BYTES: &str = "BYTES";

const NAMES: [(&str, DType); 13] = [
    ("BOOL", DType::Bool),
    ("INT8", DType::I8),
    ("INT16", DType::I16),
    ("INT32", DType::I32),
    ("INT64", DType::I64),
    ("UINT8", DType::U8),
    ("UINT16", DType::U16),
    ("UINT32", DType::U32),
    ("UINT64", DType::U64),
    ("FP16", DType::F16),
    ("BF16", DType::BF16),
    ("FP32", DType::F32),
    ("FP64", DType::F64),
];

pub fn name_of(dtype: DType) -> Option<&'static str> {
    NAMES
        .iter()
        .find(|&&(_, own)| own == dtype)
        .map(|&(name, _)| name)
}

pub fn named(name: &str) -> Result<DType, String> {
    let known = || {
        format!(
            "has the unknown datatype `{name}`; choose one of {}",
            NAMES.map(|(name, _)| name).join(", ")
        )
    };
    NAMES
        .iter()
        .find(|&&(own, _)| own == name)
        .map(|&(_, dtype)| dtype)
        .ok_or_else(known)
}

/// A tensor of the elements in `json`, however its lists are nested.
pub fn parse(dtype: DType, shape: &[usize], json: &RawValue) -> Result<Tensor, String> {
    fn elements<T: FromStr + Element>(shape: &[usize], json: &RawValue) -> Result<Tensor, String> {
        // It is valid JSON, so whatever else is in it fails to parse as an element.
        let words = json
            .get()
            .split(['[', ']', ','])
            .map(str::trim)
            .filter(|word| !word.is_empty());
        let values = words.map(|word| {
            word.parse()
                .map_err(|_| format!("holds {word:.40}, which is no {}", T::DTYPE))
        });
        Tensor::new::<T>(shape, values.collect::<Result<_, _>>()?)
            .map_err(|error| format!("has the wrong size: {error}"))
    }
    let read = match dtype {
        DType::Bool => elements::<bool>,
        DType::I8 => elements::<i8>,
        DType::I16 => elements::<i16>,
        DType::I32 => elements::<i32>,
        DType::I64 => elements::<i64>,
        DType::U8 => elements::<u8>,
        DType::U16 => elements::<u16>,
        DType::U32 => elements::<u32>,
        DType::U64 => elements::<u64>,
        DType::F16 => elements::<f16>,
        DType::BF16 => elements::<bf16>,
        DType::F32 => elements::<f32>,
        _ => elements::<f64>,
    };
    read(shape, json)
}

/// The elements as one flat list. `None` if one is infinite or NaN, which JSON cannot say.
pub fn print(tensor: &Tensor) -> Result<Option<Box<RawValue>>, ApiError> {
    fn list<T: Element, U: Serialize>(
        tensor: &Tensor,
        convert: fn(T) -> U,
    ) -> Result<Box<RawValue>, ApiError> {
        let values: Vec<U> = tensor.to_vec()?.into_iter().map(convert).collect();
        Ok(to_raw_value(&values).expect("it is plain data"))
    }
    let json = match tensor.dtype() {
        DType::Bool => list::<bool, _>(tensor, bool::from),
        DType::I8 => list::<i8, _>(tensor, i64::from),
        DType::I16 => list::<i16, _>(tensor, i64::from),
        DType::I32 => list::<i32, _>(tensor, i64::from),
        DType::I64 => list::<i64, _>(tensor, i64::from),
        DType::U8 => list::<u8, _>(tensor, u64::from),
        DType::U16 => list::<u16, _>(tensor, u64::from),
        DType::U32 => list::<u32, _>(tensor, u64::from),
        DType::U64 => list::<u64, _>(tensor, u64::from),
        DType::F16 => list(tensor, f16::to_f32),
        DType::BF16 => list(tensor, bf16::to_f32),
        DType::F32 => list::<f32, _>(tensor, f32::from),
        _ => list::<f64, _>(tensor, f64::from),
    };
    Ok(Some(json?).filter(|json| !json.get().contains("null")))
}
