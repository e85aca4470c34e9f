//! Safetensors files of `float32` and counters, with notes.

use std::collections::{BTreeMap, HashMap};
use std::io::{self, Write};
use std::path::Path;

use bytes::Bytes;
use safetensors::SafeTensors;
use serde_json::{Map, json};

use crate::error::{Error, Result};
use crate::file;

/// Writes tensors of these names and shapes. One without axes is an `int64`. `write` is asked for
/// one at a time, by its place.
pub fn write_tensors(
    out: &mut dyn Write,
    notes: &[(&str, &str)],
    tensors: &[(&str, Vec<usize>)],
    write: impl Fn(usize, &mut dyn Write) -> io::Result<()>,
) -> io::Result<()> {
    let mut header = Map::new();
    let mut end = 0;
    header.insert("__metadata__".into(), notes.iter().copied().collect());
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
    (0..tensors.len()).try_for_each(|place| write(place, out))
}

/// The notes of the file at `path`, and the bytes of each tensor, which stay mapped.
pub fn read_tensors(path: &Path) -> Result<(HashMap<String, String>, BTreeMap<String, Bytes>)> {
    let bytes = file::map(path)?;
    let damaged = |error| {
        Error::unsupported(
            path,
            format!("it is not a whole safetensors file ({error})"),
        )
    };
    let notes = SafeTensors::read_metadata(&bytes)
        .map_err(damaged)?
        .1
        .metadata()
        .clone()
        .unwrap_or_default();
    let contents = SafeTensors::deserialize(&bytes).map_err(damaged)?;
    Ok((
        notes,
        contents
            .iter()
            .map(|(name, view)| (name.into(), bytes.slice_ref(view.data())))
            .collect(),
    ))
}
