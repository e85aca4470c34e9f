//! Reads stored tensors, wherever their elements are, and keeps the large ones as weights.

use std::collections::HashMap;
use std::path::{Component, Path, PathBuf};

use bytes::Bytes;
use schwann_decompose::weights::Weights;
use schwann_ir::{DType, MAX_RANK, Tensor};

use crate::error::{Outcome, ensure};
use crate::proto::TensorProto;

/// The element type with this number in `TensorProto.DataType`.
pub fn dtype(code: i64) -> Outcome<DType> {
    DType::from_onnx_code(code).ok_or_else(|| {
        let name = match code {
            8 => "string".into(),
            14 | 15 => "complex".into(),
            _ => format!("number {code}"),
        };
        format!("elements of type {name} are not supported yet")
    })
}

/// Whether the `location` of external data lies within the model's folder.
pub fn stays_inside(location: &str) -> bool {
    Path::new(location)
        .components()
        .all(|c| matches!(c, Component::Normal(_) | Component::CurDir))
}

/// The tensors of one model.
pub struct Store {
    folder: Option<PathBuf>,
    external_files: HashMap<PathBuf, Bytes>,
    pub weights: Weights,
}

impl Store {
    /// An empty store, which looks for external data in `folder`.
    pub fn new(folder: Option<&Path>) -> Self {
        Self {
            folder: folder.map(Path::to_path_buf),
            external_files: HashMap::new(),
            weights: Weights::default(),
        }
    }

    /// The tensor that `proto` describes.
    pub fn read(&mut self, proto: &TensorProto) -> Outcome<Tensor> {
        let dtype = dtype(proto.data_type.into())?;
        ensure!(
            proto.dims.len() <= MAX_RANK,
            "it has more than {MAX_RANK} axes"
        );
        let shape: Option<Vec<usize>> = proto
            .dims
            .iter()
            .map(|&size| size.try_into().ok())
            .collect();
        let shape =
            shape.ok_or_else(|| format!("its shape {:?} has a negative size", proto.dims))?;
        let count = shape
            .iter()
            .fold(1_usize, |count, &size| count.saturating_mul(size));
        let bytes = count.saturating_mul(dtype.bits()).div_ceil(8);
        let mut data = if proto.is_external {
            self.external_data(proto, bytes)?
        } else if proto.raw_data.is_empty() {
            typed_data(proto, dtype)
        } else {
            proto.raw_data.clone()
        };
        // Files pack several narrow elements into a byte, the first in the lowest bits.
        if dtype.bits() < 8 {
            ensure!(
                data.len() == bytes,
                "{count} elements of {dtype} take {bytes} bytes, not {}",
                data.len()
            );
            let unpack = |&byte: &u8| {
                (0..8)
                    .step_by(dtype.bits())
                    .map(move |shift| (byte >> shift) % (1 << dtype.bits()))
            };
            data = data.iter().flat_map(unpack).take(count).collect();
        }
        Tensor::from_bytes(dtype, &shape, data).map_err(|error| error.to_string())
    }

    fn external_data(&mut self, proto: &TensorProto, expected_length: usize) -> Outcome<Bytes> {
        let entry = |key| {
            proto
                .external_data
                .iter()
                .find(|entry| entry.key == key)
                .map(|entry| &entry.value)
        };
        let number = |key, default: usize| match entry(key) {
            Some(text) => text
                .parse()
                .map_err(|_| format!("the {key} of its external data, `{text}`, is no number")),
            None => Ok(default),
        };
        let offset = number("offset", 0)?;
        let length = number("length", expected_length)?;
        let path = self.locate(entry("location").ok_or("its external data has no location")?)?;
        if !self.external_files.contains_key(&path) {
            let contents = schwann_os::map(&path)
                .map(Bytes::from_owner)
                .map_err(|error| {
                    format!(
                        "cannot read `{}`: {error}; keep this data file beside the model",
                        path.display()
                    )
                })?;
            ensure!(
                !schwann_os::is_lfs_pointer(&contents),
                "`{}` is a Git LFS pointer; run `git lfs pull`",
                path.display()
            );
            self.external_files.insert(path.clone(), contents);
        }
        let contents = &self.external_files[&path];
        let end = offset.saturating_add(length);
        ensure!(
            end <= contents.len(),
            "it ends at byte {end} of `{}`, which has only {} bytes; download or export that file again",
            path.display(),
            contents.len()
        );
        Ok(contents.slice(offset..end))
    }

    /// Only the location's text is checked. Links are followed: the Hugging Face cache consists of
    /// them.
    fn locate(&self, location: &str) -> Outcome<PathBuf> {
        ensure!(
            stays_inside(location),
            "the location `{location}` is refused: it must be relative and free of `..`"
        );
        match &self.folder {
            Some(folder) => Ok(folder.join(location)),
            None => Err(format!(
                "its data is in the file `{location}`; import the model by its path"
            )),
        }
    }
}

/// The elements in the field that holds `dtype`. Narrow types, floats among them, are the low bytes
/// of wider integers.
fn typed_data(proto: &TensorProto, dtype: DType) -> Bytes {
    fn pack<T: Copy, const N: usize>(
        values: &[T],
        to_bytes: fn(T) -> [u8; N],
        size: usize,
    ) -> Bytes {
        let mut bytes = Vec::with_capacity(values.len() * size);
        for &value in values.iter() {
            bytes.extend_from_slice(&to_bytes(value)[..size]);
        }
        bytes.into()
    }
    match dtype {
        DType::F32 => pack(&proto.float_data, f32::to_le_bytes, dtype.size()),
        DType::F64 => pack(&proto.double_data, f64::to_le_bytes, dtype.size()),
        DType::I64 => pack(&proto.int64_data, i64::to_le_bytes, dtype.size()),
        DType::U32 | DType::U64 => pack(&proto.uint64_data, u64::to_le_bytes, dtype.size()),
        _ => pack(&proto.int32_data, i32::to_le_bytes, dtype.size()),
    }
}
