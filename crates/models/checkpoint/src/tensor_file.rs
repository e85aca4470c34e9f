//! Writes and reads the safetensors files of training: `float32` tensors and `int64` counters, with
//! text metadata.

use std::collections::{BTreeMap, HashMap};
use std::io::{self, Write};
use std::path::Path;

use bytes::Bytes;
use safetensors::SafeTensors;
use serde_json::{Map, json};

use crate::error::{Error, Result};
use crate::file;

/// Writes a safetensors file of `tensors`, each given by name and shape. A scalar is an `int64`,
/// and all others are `float32`. `write` is called with the index of each tensor in turn, to write
/// its bytes.
pub fn write_tensors(
    out: &mut dyn Write,
    metadata: &[(&str, &str)],
    tensors: &[(&str, Vec<usize>)],
    write: impl Fn(usize, &mut dyn Write) -> io::Result<()>,
) -> io::Result<()> {
    let mut header = Map::new();
    let mut end = 0;
    header.insert("__metadata__".into(), metadata.iter().copied().collect());
    for (name, shape) in tensors {
        let (dtype, len) = if shape.is_empty() {
            ("I64", 8)
        } else {
            ("F32", 4 * shape.iter().product::<usize>())
        };
        header.insert(
            (*name).into(),
            json!({ "dtype": dtype, "shape": shape, "data_offsets": [end, end + len] }),
        );
        end += len;
    }
    let mut header = serde_json::to_vec(&header)?;
    header.resize(header.len().next_multiple_of(8), b' ');
    out.write_all(&(header.len() as u64).to_le_bytes())?;
    out.write_all(&header)?;
    (0..tensors.len()).try_for_each(|index| write(index, out))
}

/// The metadata of the safetensors file at `path`, and the mapped bytes of each tensor.
pub fn read_tensors(path: &Path) -> Result<(HashMap<String, String>, BTreeMap<String, Bytes>)> {
    let bytes = file::map(path)?;
    let damaged = |error| {
        Error::unsupported(
            path,
            format!("it is not a whole safetensors file ({error})"),
        )
    };
    let (_, header) = SafeTensors::read_metadata(&bytes).map_err(damaged)?;
    let contents = SafeTensors::deserialize(&bytes).map_err(damaged)?;
    let mut tensors = BTreeMap::new();
    for (name, view) in contents.iter() {
        tensors.insert(name.into(), bytes.slice_ref(view.data()));
    }
    Ok((header.metadata().clone().unwrap_or_default(), tensors))
}
