//! NumPy's `.npy` and `.npz` files.

use std::io::{self, Read, Seek, Write};

use schwann_data::{npy, npz};

use super::DataError;
use crate::{DType, Error, Tensor};

/// Reads a `.npy` file of any byte order and axis order. Pickled objects are refused.
pub fn read_npy(file: impl Read) -> Result<Tensor, Error> {
    Ok(Tensor(npy::read(file).map_err(DataError::Numpy)?))
}

/// Reads the arrays of a `.npz` file, with their names.
pub fn read_npz(file: impl Read + Seek) -> Result<Vec<(String, Tensor)>, Error> {
    let arrays = npz::read(file).map_err(DataError::Numpy)?.into_iter();
    Ok(arrays.map(|(name, array)| (name, Tensor(array))).collect())
}

/// Writes `tensor` as a `.npy` file.
pub fn write_npy(file: &mut impl Write, tensor: &Tensor) -> io::Result<()> {
    npy::write(file, &tensor.0)
}

/// Writes the header of a `.npy` file, for a caller that then streams the elements, little-endian
/// and in row-major order. The header has the same length for all shapes of one or two axes, so it
/// can be overwritten once the number of rows is known.
pub fn write_npy_header(file: &mut impl Write, dtype: DType, shape: &[usize]) -> io::Result<()> {
    npy::write_header(file, dtype, shape)
}

/// Writes `tensors` as a `.npz` file. Of several with one name, only the first is written.
pub fn write_npz<'a>(
    file: impl Write + Seek,
    tensors: impl IntoIterator<Item = (&'a str, &'a Tensor)>,
) -> io::Result<()> {
    let arrays = tensors.into_iter().map(|(name, tensor)| (name, &tensor.0));
    npz::write(file, arrays)
}
