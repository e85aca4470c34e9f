//! NumPy's `.npy` format. Reads any byte and axis order, and never a pickle; writes row-major and little-endian.

use std::io::{self, Read, Write};

use anyhow::{Context, Result, anyhow, ensure};
use npyz::{Endianness, NpyHeader, Order};
use schwann::{DType, Tensor};

/// The letter for the kind of `dtype` in a header. NumPy has none for bfloat16.
fn kind(dtype: DType) -> Option<&'static str> {
    use DType::*;
    match dtype {
        Bool => Some("b"),
        I8 | I16 | I32 | I64 => Some("i"),
        U8 | U16 | U32 | U64 => Some("u"),
        F16 | F32 | F64 => Some("f"),
        _ => None,
    }
}

pub fn read(mut source: impl Read) -> Result<Tensor> {
    let header = NpyHeader::from_reader(&mut source).context("it is not a whole .npy file")?;
    ensure!(!header.uses_pickled_array(), "it holds pickled Python objects; save a plain array of numbers");
    let (dtype, is_big_endian) = element_type(&header.dtype())
        .with_context(|| format!("its dtype is {}, which no model can take", header.dtype().descr()))?;
    let shape: Vec<usize> = header.shape().iter().map(|&size| size.try_into()).collect::<Result<_, _>>()?;
    let length = shape.iter().try_fold(dtype.size(), |length, &size| length.checked_mul(size));
    let length = length.ok_or_else(|| anyhow!("its shape, {shape:?}, is impossibly large"))?;

    // Memory grows with what the file holds, not with what it claims. Reading to the end lets an archive check its sum.
    let mut bytes = Vec::new();
    source.take((length as u64).saturating_add(1)).read_to_end(&mut bytes)?;
    ensure!(bytes.len() >= length, "it is cut short: {} of its {length} bytes of data are there", bytes.len());
    ensure!(bytes.len() == length, "it has more data than its shape, {shape:?}, holds");
    if is_big_endian {
        bytes.chunks_exact_mut(dtype.size()).for_each(<[u8]>::reverse);
    }
    if header.order() == Order::Fortran {
        bytes = to_row_major(&bytes, &shape, dtype.size());
    }
    Ok(Tensor::from_bytes(dtype, &shape, bytes)?)
}

/// The type, and whether it is stored big-endian.
fn element_type(stored: &npyz::DType) -> Option<(DType, bool)> {
    let npyz::DType::Plain(stored) = stored else { return None };
    let is_it =
        |dtype: &DType| kind(*dtype) == Some(stored.type_char().to_str()) && stored.num_bytes() == Some(dtype.size());
    Some((DType::ALL.iter().copied().find(is_it)?, stored.endianness() == Endianness::Big))
}

fn to_row_major(column_major: &[u8], shape: &[usize], element_size: usize) -> Vec<u8> {
    let mut row_major = Vec::with_capacity(column_major.len());
    for element in 0..column_major.len() / element_size {
        // The same digits, read from the other end.
        let (_, place) =
            shape.iter().rev().fold((element, 0), |(rest, place), size| (rest / size, place * size + rest % size));
        row_major.extend_from_slice(&column_major[place * element_size..][..element_size]);
    }
    row_major
}

/// npyz writes only typed elements, one at a time, and the bytes are already as the format wants them.
pub fn write(sink: &mut impl Write, tensor: &Tensor) -> io::Result<()> {
    const MAGIC_AND_VERSION: &[u8] = b"\x93NUMPY\x01\x00";
    const DATA_ALIGNMENT: usize = 64;
    let dtype = tensor.dtype();
    let kind = kind(dtype).ok_or_else(|| io::Error::other(format!("NumPy's files cannot hold {dtype}")))?;
    let shape: String = tensor.shape().iter().map(|size| format!("{size}, ")).collect();
    let fields = format!("{{'descr': '<{kind}{}', 'fortran_order': False, 'shape': ({shape})}}", dtype.size());
    let start = MAGIC_AND_VERSION.len() + size_of::<u16>();
    let length = (start + fields.len() + 1).next_multiple_of(DATA_ALIGNMENT) - start;
    sink.write_all(MAGIC_AND_VERSION)?;
    sink.write_all(&u16::try_from(length).map_err(io::Error::other)?.to_le_bytes())?;
    writeln!(sink, "{fields:<0$}", length - 1)?;
    sink.write_all(tensor.as_bytes())
}
