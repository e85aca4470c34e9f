//! The GGUF container: metadata, a list of tensors, then their data. A count in the header is never
//! trusted for an allocation.

use std::collections::BTreeMap;
use std::path::Path;

use bytes::Bytes;
use schwann_ir::DType;
use serde_json::{Map, Value};

use super::Quantization;
use crate::config::Config;
use crate::error::{Error, Result};
use crate::file;
use crate::tensors::{Encoding, StoredTensor};

pub const MAGIC: &[u8] = b"GGUF";

/// The most items in a header, metadata and tensors together. A vocabulary of 256,000 with its
/// merges has a third of this.
const MAX_ITEMS: u64 = 1 << 22;
const MAX_RANK: u32 = 4;
const MAX_NESTING: usize = 4;

/// The names of the types that are not read, by their numbers.
const OTHER_TYPES: [(u32, &str); 12] = [
    (9, "Q8_1"),
    (15, "Q8_K"),
    (16, "IQ2_XXS"),
    (17, "IQ2_XS"),
    (18, "IQ3_XXS"),
    (19, "IQ1_S"),
    (21, "IQ3_S"),
    (22, "IQ2_S"),
    (29, "IQ1_M"),
    (34, "TQ1_0"),
    (35, "TQ2_0"),
    (39, "MXFP4"),
];

/// The metadata and the tensors of one file.
pub fn read(path: &Path) -> Result<(Config, BTreeMap<String, StoredTensor>)> {
    let bytes = file::map(path)?;
    let Some(rest) = bytes.strip_prefix(MAGIC) else {
        return Err(Error::damaged(
            path,
            "it does not start as a GGUF file does",
        ));
    };
    let mut reader = HeaderReader {
        path,
        rest,
        items: 0,
    };
    let version = reader.u32()?;
    if !matches!(version, 2 | 3) {
        let found = if matches!(version.swap_bytes(), 2 | 3) {
            "big-endian".into()
        } else {
            format!("version {version}")
        };
        return Err(Error::unsupported(
            path,
            format!("it is {found}; convert it to little-endian GGUF 2 or 3"),
        ));
    }
    let tensor_count = reader.count()?;
    let field_count = reader.count()?;
    let metadata = Config::new(path, reader.fields(field_count)?);
    let infos = (0..tensor_count)
        .map(|_| reader.tensor_info())
        .collect::<Result<Vec<_>>>()?;

    let alignment: usize = metadata.or("general.alignment", 32)?;
    let data = bytes.slice(
        (bytes.len() - reader.rest.len())
            .next_multiple_of(alignment)
            .min(bytes.len())..,
    );
    let mut tensors = BTreeMap::new();
    let mut total = 0;
    for info in infos {
        let damaged =
            |problem: &str| Error::damaged(path, format!("tensor `{}` {problem}", info.name));
        let tensor = info.locate(&data).map_err(damaged)?;
        // Tensors that shared their data would each be unpacked, to many times the size of the
        // file.
        total += tensor.data.len();
        if total > data.len() {
            return Err(damaged("overlaps another"));
        }
        if tensors.insert(info.name.clone(), tensor).is_some() {
            return Err(damaged("is listed twice"));
        }
    }
    Ok((metadata, tensors))
}

/// What the header says of a tensor.
struct TensorInfo {
    name: String,
    shape: Vec<usize>,
    kind: u32,
    offset: usize,
}

impl TensorInfo {
    fn encoding(&self) -> Encoding {
        match self.kind {
            0 => Encoding::Float(DType::F32),
            1 => Encoding::Float(DType::F16),
            30 => Encoding::Float(DType::BF16),
            kind => {
                if let Some(quantization) = Quantization::from_type_id(kind) {
                    return Encoding::Quantized(quantization);
                }
                match OTHER_TYPES.iter().find(|&&(id, _)| id == kind) {
                    Some(&(_, name)) => Encoding::Unsupported(name.into()),
                    None => Encoding::Unsupported(format!("number {kind}")),
                }
            }
        }
    }

    fn locate(&self, data: &Bytes) -> Result<StoredTensor, &'static str> {
        let encoding = self.encoding();
        let (block_size, block_bytes) = match &encoding {
            Encoding::Float(dtype) => (1, dtype.size()),
            Encoding::Quantized(quantization) => {
                (quantization.block_size, quantization.block_bytes)
            }
            Encoding::Unsupported(_) => (1, 0),
        };
        if !self.shape.last().unwrap_or(&1).is_multiple_of(block_size) {
            return Err("has rows that are not whole blocks of its type");
        }
        let count = self
            .shape
            .iter()
            .try_fold(1_usize, |count, &size| count.checked_mul(size));
        let end = count.and_then(|count| {
            (count / block_size)
                .checked_mul(block_bytes)?
                .checked_add(self.offset)
        });
        let end = end
            .filter(|&end| end <= data.len())
            .ok_or("reaches beyond the end of the file")?;
        Ok(StoredTensor {
            shape: self.shape.clone(),
            encoding,
            data: data.slice(self.offset..end),
        })
    }
}

struct HeaderReader<'a> {
    path: &'a Path,
    rest: &'a [u8],
    /// The sum of all counts so far.
    items: u64,
}

impl<'a> HeaderReader<'a> {
    fn take(&mut self, len: usize) -> Result<&'a [u8]> {
        self.rest
            .split_off(..len)
            .ok_or_else(|| Error::damaged(self.path, "it ends within its header"))
    }

    fn bytes<const N: usize>(&mut self) -> Result<[u8; N]> {
        Ok(self
            .take(N)?
            .try_into()
            .expect("as many bytes as were asked for"))
    }

    fn u32(&mut self) -> Result<u32> {
        self.bytes().map(u32::from_le_bytes)
    }

    /// Reads a length or an offset. One beyond `usize` saturates, and so fails any later check.
    fn size(&mut self) -> Result<usize> {
        Ok(u64::from_le_bytes(self.bytes()?)
            .try_into()
            .unwrap_or(usize::MAX))
    }

    fn count(&mut self) -> Result<usize> {
        let count = self.size()?;
        self.items = self.items.saturating_add(count as u64);
        if self.items > MAX_ITEMS {
            return Err(Error::unsupported(
                self.path,
                format!("its header claims more than {MAX_ITEMS} items, which is the limit"),
            ));
        }
        Ok(count)
    }

    /// Reads a string, lossily: some converters wrote tokens that are not UTF-8.
    fn string(&mut self) -> Result<String> {
        let len = self.size()?;
        Ok(String::from_utf8_lossy(self.take(len)?).into())
    }

    fn fields(&mut self, count: usize) -> Result<Map<String, Value>> {
        let mut fields = Map::new();
        for _ in 0..count {
            let name = self.string()?;
            let kind = self.u32()?;
            if fields.contains_key(&name) {
                return Err(Error::damaged(
                    self.path,
                    format!("field `{name}` is listed twice"),
                ));
            }
            fields.insert(name, self.value(kind, 0)?);
        }
        Ok(fields)
    }

    fn value(&mut self, kind: u32, nesting: usize) -> Result<Value> {
        // JSON would make null of what is not finite, and that would pass for an absent field.
        let float = |number: f64| {
            if number.is_finite() {
                number.into()
            } else {
                number.to_string().into()
            }
        };
        Ok(match kind {
            0 => u8::from_le_bytes(self.bytes()?).into(),
            1 => i8::from_le_bytes(self.bytes()?).into(),
            2 => u16::from_le_bytes(self.bytes()?).into(),
            3 => i16::from_le_bytes(self.bytes()?).into(),
            4 => self.u32()?.into(),
            5 => i32::from_le_bytes(self.bytes()?).into(),
            6 => float(f32::from_le_bytes(self.bytes()?).into()),
            7 => (self.bytes()? != [0]).into(),
            8 => self.string()?.into(),
            9 if nesting == MAX_NESTING => {
                return Err(Error::damaged(self.path, "its lists nest too deeply"));
            }
            9 => {
                let kind = self.u32()?;
                let count = self.count()?;
                (0..count)
                    .map(|_| self.value(kind, nesting + 1))
                    .collect::<Result<_>>()?
            }
            10 => u64::from_le_bytes(self.bytes()?).into(),
            11 => i64::from_le_bytes(self.bytes()?).into(),
            12 => float(f64::from_le_bytes(self.bytes()?)),
            _ => {
                return Err(Error::damaged(
                    self.path,
                    format!("a field has the unknown type {kind}"),
                ));
            }
        })
    }

    fn tensor_info(&mut self) -> Result<TensorInfo> {
        let name = self.string()?;
        let rank = self.u32()?;
        if rank > MAX_RANK {
            return Err(Error::damaged(
                self.path,
                format!("a tensor has {rank} axes"),
            ));
        }
        // The innermost axis comes first.
        let mut shape = (0..rank).map(|_| self.size()).collect::<Result<Vec<_>>>()?;
        shape.reverse();
        Ok(TensorInfo {
            name,
            shape,
            kind: self.u32()?,
            offset: self.size()?,
        })
    }
}
