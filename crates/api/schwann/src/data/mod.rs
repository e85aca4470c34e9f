//! Reads the files that hold a model's inputs: texts, tables, images and NumPy's arrays.
//!
//! ```no_run
//! use schwann::data::{DocumentReader, ReadOptions, Source};
//!
//! let reader = DocumentReader::texts(ReadOptions::default());
//! for document in reader.read(vec![Source::Path("reviews.csv".into())]) {
//!     match document.input {
//!         Ok(input) => println!("{}: {input:?}", document.origin),
//!         Err(error) => eprintln!("{}: {error}", document.origin),
//!     }
//! }
//! ```

mod documents;
mod numpy;
mod samples;

use std::io;
use std::path::PathBuf;

pub use documents::{Document, DocumentReader};
pub use numpy::{read_npy, read_npz, write_npy, write_npy_header, write_npz};
use schwann_data::documents::DocumentError;
pub use schwann_data::documents::{Encoding, Format, Origin, ReadOptions, Source, excerpt};
use schwann_data::{NumpyError, RgbImage};
pub use schwann_os::write_atomically;

use crate::error::Cause;
use crate::tasks::TaskError;
use crate::{Error, ErrorKind};

/// The width and the height that the header of an image file states. No pixel is decoded, so a
/// program can refuse an image that is too large before it costs anything.
pub fn image_size(file_contents: &[u8]) -> Result<(usize, usize), Error> {
    Ok(RgbImage::size_in_header(file_contents).map_err(TaskError::from)?)
}

/// Why a data file cannot be read.
#[derive(Debug, thiserror::Error)]
pub(crate) enum DataError {
    #[error(transparent)]
    Document(DocumentError),
    #[error(transparent)]
    Numpy(NumpyError),
    #[error("cannot read the samples in `{}`: {error}", path.display())]
    ListSamples { path: PathBuf, error: io::Error },
    #[error(
        "`{}` holds no samples; give .npz files of inputs, images or texts ({reason})",
        path.display()
    )]
    NoSamples { path: PathBuf, reason: String },
}

impl From<DataError> for Error {
    fn from(error: DataError) -> Self {
        Cause::of_kind(ErrorKind::Input, error).into()
    }
}
