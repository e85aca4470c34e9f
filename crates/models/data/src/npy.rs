//! NumPy's `.npy` format. Reads any byte and axis order, and never a pickle; writes row-major and
//! little-endian.

use std::io::{self, Read, Write};

use schwann_ir::{DType, MAX_RANK, Tensor};

use crate::NumpyError;

const MAGIC: &[u8] = b"\x93NUMPY";

/// What a header calls `dtype`, such as `f4`. NumPy has no name for bfloat16.
fn code(dtype: DType) -> Option<String> {
    use DType::*;
    let kind = match dtype {
        Bool => 'b',
        I8 | I16 | I32 | I64 => 'i',
        U8 | U16 | U32 | U64 => 'u',
        F16 | F32 | F64 => 'f',
        _ => return None,
    };
    Some(format!("{kind}{}", dtype.size()))
}

/// Parsed here because npyz's parser of Python literals takes exponential time on a header of
/// nested brackets.
struct Header {
    /// The element type, such as `<f4`.
    descr: String,
    is_fortran_order: bool,
    shape: Vec<usize>,
}

impl Header {
    fn read(source: &mut impl Read) -> Result<Self, NumpyError> {
        /// NumPy's own limit.
        const MAX_LENGTH: u32 = 10_000;

        let mut start = [0; MAGIC.len() + 2];
        let mut length = [0; 4];
        source
            .read_exact(&mut start)
            .map_err(NumpyError::ShortHeader)?;
        let length_bytes = match start.strip_prefix(MAGIC) {
            Some([1, _]) => 2,
            Some([2 | 3, _]) => 4,
            _ => return Err(NumpyError::NotNpy),
        };
        source
            .read_exact(&mut length[..length_bytes])
            .map_err(NumpyError::ShortHeader)?;
        let length = u32::from_le_bytes(length);
        if length > MAX_LENGTH {
            return Err(NumpyError::NotNpy);
        }
        let mut text = vec![0; length as usize];
        source
            .read_exact(&mut text)
            .map_err(NumpyError::ShortHeader)?;
        Self::parse(&String::from_utf8_lossy(&text)).ok_or(NumpyError::BadHeader)
    }

    /// Reads `{'descr': '<f4', 'fortran_order': False, 'shape': (2, 3)}`, in any order and spacing.
    fn parse(text: &str) -> Option<Self> {
        let text = text.replace(' ', "").replace('"', "'");
        let value = |key: &str, end: &[char]| {
            text.split_once(key)?
                .1
                .split_once(end)
                .map(|(value, _)| value)
        };
        let sizes = value("'shape':(", &[')'])?.split_terminator(',');
        Some(Self {
            descr: value("'descr':'", &['\''])?.into(),
            is_fortran_order: value("'fortran_order':", &[',', '}'])?
                .to_lowercase()
                .parse()
                .ok()?,
            shape: sizes.map(|size| size.parse().ok()).collect::<Option<_>>()?,
        })
    }
}

/// Reads the array in `source`.
pub fn read(mut source: impl Read) -> Result<Tensor, NumpyError> {
    let Header {
        descr,
        is_fortran_order,
        shape,
    } = Header::read(&mut source)?;
    let stored = descr.strip_prefix(['<', '>', '|', '=']).unwrap_or(&descr);
    if stored.starts_with('O') {
        return Err(NumpyError::Pickled);
    }
    let dtype = DType::ALL
        .iter()
        .copied()
        .find(|&dtype| code(dtype).as_deref() == Some(stored));
    let dtype = dtype.ok_or_else(|| NumpyError::UnsupportedDType(descr.clone()))?;
    if shape.len() > MAX_RANK {
        return Err(NumpyError::TooManyAxes(shape.len()));
    }
    // An empty axis must not hide the others.
    let span = shape
        .iter()
        .try_fold(dtype.size(), |span, &size| span.checked_mul(size.max(1)));
    let span = span.ok_or_else(|| NumpyError::TooLarge(shape.clone()))?;
    let length = if shape.contains(&0) { 0 } else { span };

    // Memory grows with what the file holds, not with what it claims. Reading to the end lets an
    // archive verify its checksum.
    let mut bytes = Vec::new();
    source
        .take((length as u64).saturating_add(1))
        .read_to_end(&mut bytes)?;
    if bytes.len() < length {
        return Err(NumpyError::CutShort {
            found: bytes.len(),
            expected: length,
        });
    }
    if bytes.len() > length {
        return Err(NumpyError::TrailingData(shape));
    }
    if descr.starts_with('>') {
        for element in bytes.chunks_exact_mut(dtype.size()) {
            element.reverse();
        }
    }
    if is_fortran_order {
        bytes = to_row_major(&bytes, &shape, dtype.size())?;
    }
    Ok(Tensor::from_bytes(dtype, &shape, bytes)?)
}

fn to_row_major(
    column_major: &[u8],
    shape: &[usize],
    element_size: usize,
) -> Result<Vec<u8>, NumpyError> {
    let mut row_major = Vec::new();
    row_major
        .try_reserve_exact(column_major.len())
        .map_err(|_| NumpyError::OutOfMemory)?;
    for element in 0..column_major.len() / element_size {
        // The column-major index has the same mixed-radix digits, in reverse order.
        let mut rest = element;
        let mut index = 0;
        for size in shape.iter().rev() {
            index = index * size + rest % size;
            rest /= size;
        }
        row_major.extend_from_slice(&column_major[index * element_size..][..element_size]);
    }
    Ok(row_major)
}

/// Writes `tensor` as a whole file.
pub fn write(sink: &mut impl Write, tensor: &Tensor) -> io::Result<()> {
    write_header(sink, tensor.dtype(), tensor.shape())?;
    sink.write_all(tensor.bytes())
}

/// Writes what comes before the elements of an array.
pub fn write_header(sink: &mut impl Write, dtype: DType, shape: &[usize]) -> io::Result<()> {
    const VERSION: &[u8] = &[1, 0];
    const DATA_ALIGNMENT: usize = 64;
    let code = code(dtype)
        .ok_or_else(|| io::Error::other(format!("NumPy's files cannot hold {dtype}")))?;
    let shape: String = shape.iter().map(|size| format!("{size}, ")).collect();
    let fields = format!("{{'descr': '<{code}', 'fortran_order': False, 'shape': ({shape})}}");
    let start = MAGIC.len() + VERSION.len() + size_of::<u16>();
    let length = (start + fields.len() + 1).next_multiple_of(DATA_ALIGNMENT) - start;
    sink.write_all(&[MAGIC, VERSION].concat())?;
    sink.write_all(
        &u16::try_from(length)
            .map_err(io::Error::other)?
            .to_le_bytes(),
    )?;
    writeln!(sink, "{fields:<0$}", length - 1)
}
