//! Why a NumPy file cannot be read.

use std::io;

use schwann_ir::{MAX_RANK, TensorError};
use zip::result::ZipError;

/// Why a `.npy` or `.npz` file cannot be read. The message is meant to follow the file's name.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each message documents its variant")]
pub enum NumpyError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("it is not a whole .npy file")]
    NotNpy,
    #[error("it is not a whole .npy file: {0}")]
    ShortHeader(io::Error),
    #[error("its header is damaged, or describes records")]
    BadHeader,
    #[error("it holds pickled Python objects; save a plain array of numbers")]
    Pickled,
    #[error("its dtype is `{0}`, which no model can take")]
    UnsupportedDType(String),
    #[error("it has {0} axes, and no model can take more than {MAX_RANK}")]
    TooManyAxes(usize),
    #[error("its shape, {0:?}, is impossibly large")]
    TooLarge(Vec<usize>),
    #[error("it is cut short: {found} of its {expected} bytes of data are there")]
    CutShort { found: usize, expected: usize },
    #[error("it has more data than its shape, {0:?}, holds")]
    TrailingData(Vec<usize>),
    #[error("there is no memory to reorder it; save it in C order")]
    OutOfMemory,
    #[error(transparent)]
    Tensor(#[from] TensorError),
    #[error("it is not a whole .npz file: {0}")]
    NotNpz(ZipError),
    #[error(transparent)]
    Zip(#[from] ZipError),
    #[error("array `{name}`: {error}")]
    InArray { name: String, error: Box<Self> },
}
