//! Refuses image files in a build without the feature `images`.

use super::RgbImage;
use crate::Error;

impl RgbImage {
    /// Fails, since reading a header needs the feature `images`.
    pub fn size_in_header(_file: &[u8]) -> Result<(usize, usize), Error> {
        Err(Error::NoDecoders)
    }

    /// Fails, since decoding needs the feature `images`.
    pub fn decode(_file: &[u8]) -> Result<Self, Error> {
        Err(Error::NoDecoders)
    }
}
