//! Inputs that are image files.

use schwann_data::RgbImage;

use super::input::Contents;
use super::{Input, TaskError};
use crate::Error;

impl Input {
    /// The contents of a JPEG, PNG, WebP, GIF or BMP file. They are decoded when they are used.
    pub fn image(file_contents: impl Into<Vec<u8>>) -> Self {
        Contents::File(file_contents.into()).into_input()
    }
}

/// The width and the height that the header of an image file states. No pixel is decoded, so a
/// program can refuse an image that is too large before it costs anything.
pub fn image_size(file_contents: &[u8]) -> Result<(usize, usize), Error> {
    Ok(RgbImage::size_in_header(file_contents).map_err(TaskError::from)?)
}
