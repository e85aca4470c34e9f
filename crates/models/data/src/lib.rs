//! A model's inputs: reads texts, images and NumPy's arrays from files, and turns texts into tokens
//! and images into pixels as the model was trained to see them.
//!
//! The feature `files` adds the readers of documents and arrays, `text` the tokenizer, and `images`
//! the decoders of image files.
#![forbid(unsafe_code)]

#[cfg(feature = "files")]
pub mod documents;
#[cfg(feature = "files")]
pub mod npy;
#[cfg(feature = "files")]
pub mod npz;
#[cfg(feature = "files")]
mod numpy_error;
mod rgb_image;
pub mod task_config;
#[cfg(feature = "text")]
mod tokenizer;

#[cfg(feature = "files")]
pub use numpy_error::NumpyError;
pub use rgb_image::RgbImage;
#[cfg(feature = "text")]
pub use tokenizer::{TokenizedText, Tokenizer};

/// Why an input, or a tokenizer, cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The `tokenizer.json` cannot be parsed.
    #[error("the model's tokenizer is damaged ({0}); download it again")]
    Tokenizer(String),
    /// The length limit leaves no room for text.
    #[error(
        "texts cannot be cut to {length} tokens, which the prefix and the special tokens fill; allow at least {least}"
    )]
    NoRoom {
        /// The limit.
        length: usize,
        /// The lowest limit that leaves room for one token.
        least: usize,
    },
    /// A text is over the length limit, and may not be cut.
    #[error(
        "the text has more than the limit of {limit} tokens; shorten or split it, or allow truncation"
    )]
    TooLong {
        /// The limit, special tokens included.
        limit: usize,
    },
    /// The tokenizer refuses a text.
    #[error("the text cannot be tokenized: {0}")]
    Text(String),
    /// The data is not in a format that is read.
    #[error("{0}; give a JPEG, PNG, WebP, GIF or BMP file")]
    Format(String),
    /// The decoders were not built.
    #[error("an image file needs the Cargo feature `images`, which this build of schwann lacks")]
    NoDecoders,
    /// The decoder refuses a file.
    #[error("the image is damaged or cut short: {0}")]
    Damaged(String),
    /// An image has no pixels, or too many.
    #[error(
        "the image has {width}x{height} pixels, but must have from 1 to {} million",
        rgb_image::MAX_PIXELS / 1_000_000
    )]
    Size {
        /// The width in pixels.
        width: usize,
        /// The height in pixels.
        height: usize,
    },
    /// Raw pixels do not fill their size.
    #[error("an RGB image of {width}x{height} pixels has {} bytes, not {found}", 3 * width * height)]
    Length {
        /// The width in pixels.
        width: usize,
        /// The height in pixels.
        height: usize,
        /// The bytes that were given.
        found: usize,
    },
}
