//! Decodes image files, with limits on what a small file can make the decoder allocate.

use std::io::Cursor;

use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder, ImageError, ImageFormat, ImageReader, Limits};

use super::{RgbImage, check_size};
use crate::Error;

/// What a decoder may take besides the pixels, such as for a compressed colour profile.
const MAX_METADATA_BYTES: u64 = 16 << 20;

impl RgbImage {
    /// The width and the height that the header of `file` states.
    pub fn size_in_header(file: &[u8]) -> Result<(usize, usize), Error> {
        let (width, height) = decoder(file)?.dimensions();
        Ok((width as usize, height as usize))
    }

    /// Reads the contents of a file, and turns it upright as its EXIF data says. Alpha is dropped.
    pub fn decode(file: &[u8]) -> Result<Self, Error> {
        let mut decoder = decoder(file)?;
        // A photo is still worth reading if its EXIF data is damaged.
        let orientation = decoder.orientation().unwrap_or(Orientation::NoTransforms);
        let decoded = DynamicImage::from_decoder(decoder).map_err(damaged)?;
        let mut upright = DynamicImage::from(decoded.into_rgb8());
        upright.apply_orientation(orientation);
        Self::new(
            upright.width() as usize,
            upright.height() as usize,
            upright.into_bytes(),
        )
    }
}

/// A decoder that has read the header of `file`, and found an allowed size there.
fn decoder(file: &[u8]) -> Result<impl ImageDecoder, Error> {
    let format = image::guess_format(file)
        .ok()
        .filter(|format| format.reading_enabled());
    let mut reader =
        ImageReader::with_format(Cursor::new(file), format.ok_or_else(|| unreadable(file))?);
    // The decoder would paint the rest of a truncated JPEG grey.
    if format == Some(ImageFormat::Jpeg) && !has_jpeg_end(file) {
        return Err(Error::Damaged("the JPEG data has no end".into()));
    }
    // Metadata that is not compressed may fill the file.
    let metadata = MAX_METADATA_BYTES + 2 * file.len() as u64;
    reader.limits(allocation_limit(metadata));
    let mut decoder = reader.into_decoder().map_err(damaged)?;
    let (width, height) = decoder.dimensions();
    check_size(width as usize, height as usize)?;
    // A GIF's frame has a size of its own.
    decoder
        .set_limits(allocation_limit(metadata + decoder.total_bytes()))
        .map_err(damaged)?;
    Ok(decoder)
}

fn allocation_limit(bytes: u64) -> Limits {
    let mut limits = Limits::no_limits();
    limits.max_alloc = Some(bytes);
    limits
}

fn damaged(error: ImageError) -> Error {
    Error::Damaged(error.to_string().trim_end().into())
}

/// Whether the JPEG data has its end marker. Skips the segments before the pixels, since a
/// thumbnail among them has an end of its own.
fn has_jpeg_end(file: &[u8]) -> bool {
    const START_OF_SCAN: u8 = 0xda;
    const END: [u8; 2] = [0xff, 0xd9];
    let mut rest = &file[2..];
    while let [0xff, marker @ 0xc0..=0xfe, high, low, ..] = *rest
        && marker != START_OF_SCAN
    {
        rest = rest
            .get(2 + usize::from(u16::from_be_bytes([high, low]))..)
            .unwrap_or_default();
    }
    rest.windows(2).any(|pair| pair == END)
}

fn unreadable(file: &[u8]) -> Error {
    const HEIC_BRANDS: [&[u8]; 6] = [
        b"ftypheic",
        b"ftypheix",
        b"ftyphevc",
        b"ftypheis",
        b"ftypmif1",
        b"ftypmsf1",
    ];
    let is_heic = file
        .get(4..12)
        .is_some_and(|brand| HEIC_BRANDS.contains(&brand));
    Error::Format(match image::guess_format(file) {
        _ if is_heic => "the image is in HEIC, which is not read".into(),
        Ok(format) => format!(
            "the image is in {}, which is not read",
            format!("{format:?}").to_uppercase()
        ),
        Err(_) if file.is_empty() => "the file is empty".into(),
        Err(_) => "it is not an image".into(),
    })
}
