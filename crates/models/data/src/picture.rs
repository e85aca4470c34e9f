//! Images in RGB: decoding them, and fitting them to a model.

use std::io::Cursor;

use crate::task_config::{Images, Resize};
use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder, ImageError, ImageFormat, ImageReader, Limits};

use crate::Error;
use crate::resample::{self, Taps};

/// Above the largest photos of phones. A small file that claims more would only exhaust memory.
pub const MAX_PIXELS: usize = 250_000_000;
/// What a decoder may take besides the pixels, such as for a compressed colour profile.
const MAX_METADATA_BYTES: u64 = 16 << 20;

/// Rows of pixels from the top, with a byte each for red, green and blue.
#[derive(Clone, Hash)]
pub struct Picture {
    width: usize,
    height: usize,
    rgb: Vec<u8>,
}

impl Picture {
    /// Takes over `rgb`, which must fill the size.
    pub fn new(width: usize, height: usize, rgb: Vec<u8>) -> Result<Self, Error> {
        check_size(width, height)?;
        if rgb.len() != 3 * width * height {
            return Err(Error::Length {
                width,
                height,
                found: rgb.len(),
            });
        }
        Ok(Self { width, height, rgb })
    }

    /// The width and the height that the header of `file` states.
    pub fn sides(file: &[u8]) -> Result<[usize; 2], Error> {
        let (width, height) = decoder(file)?.dimensions();
        Ok([width as usize, height as usize])
    }

    /// Reads the contents of a file, and turns it upright as its EXIF data says. Alpha is dropped.
    pub fn decode(file: &[u8]) -> Result<Self, Error> {
        let mut decoder = decoder(file)?;
        // A photo is still worth reading if its notes are not.
        let orientation = decoder.orientation().unwrap_or(Orientation::NoTransforms);
        let mut upright = DynamicImage::from(
            DynamicImage::from_decoder(decoder)
                .map_err(damaged)?
                .into_rgb8(),
        );
        upright.apply_orientation(orientation);
        Self::new(
            upright.width() as usize,
            upright.height() as usize,
            upright.into_bytes(),
        )
    }

    /// The bytes of its pixels.
    pub fn bytes(&self) -> &[u8] {
        &self.rgb
    }

    /// Resized and cropped. Only what the crop keeps is computed, so a thin strip does not grow
    /// huge.
    pub fn fitted(&self, settings: &Images) -> Self {
        let resized = match settings.resize {
            Resize::Exactly(size) => size,
            Resize::ShortEdge(edge) => {
                [self.height, self.width].map(|own| edge * own / self.height.min(self.width))
            }
        };
        let taps = |axis: usize, from| {
            Taps::centre(settings.filter, from, resized[axis], settings.size[axis])
        };
        let rgb = resample::apply(
            &self.rgb,
            self.width,
            &taps(0, self.height),
            &taps(1, self.width),
        );
        Self {
            height: settings.size[0],
            width: settings.size[1],
            rgb,
        }
    }

    /// Appends the numbers that the model takes for it, as `[3, height, width]`.
    pub fn write_channels(&self, settings: &Images, numbers: &mut Vec<f32>) {
        for (channel, (scale, offset)) in
            settings.scale.into_iter().zip(settings.offset).enumerate()
        {
            numbers.extend(
                self.rgb
                    .as_chunks::<3>()
                    .0
                    .iter()
                    .map(|pixel| f32::from(pixel[channel]) * scale + offset),
            );
        }
    }
}

/// One that has read a header with an allowed size.
fn decoder(file: &[u8]) -> Result<impl ImageDecoder, Error> {
    let format = image::guess_format(file)
        .ok()
        .filter(|format| format.reading_enabled());
    let mut reader =
        ImageReader::with_format(Cursor::new(file), format.ok_or_else(|| unreadable(file))?);
    // Its decoder would paint the rest grey.
    if format == Some(ImageFormat::Jpeg) && !has_jpeg_end(file) {
        return Err(Error::Damaged("the JPEG data has no end".into()));
    }
    // Metadata that is not compressed may fill the file.
    let metadata = MAX_METADATA_BYTES + 2 * file.len() as u64;
    reader.limits(at_most(metadata));
    let mut decoder = reader.into_decoder().map_err(damaged)?;
    let (width, height) = decoder.dimensions();
    check_size(width as usize, height as usize)?;
    // A GIF's frame has a size of its own.
    decoder
        .set_limits(at_most(metadata + decoder.total_bytes()))
        .map_err(damaged)?;
    Ok(decoder)
}

fn at_most(bytes: u64) -> Limits {
    let mut limits = Limits::no_limits();
    limits.max_alloc = Some(bytes);
    limits
}

fn damaged(error: ImageError) -> Error {
    Error::Damaged(error.to_string().trim_end().into())
}

fn check_size(width: usize, height: usize) -> Result<(), Error> {
    if (1..=MAX_PIXELS).contains(&width.saturating_mul(height)) {
        Ok(())
    } else {
        Err(Error::Size { width, height })
    }
}

/// Skips the segments before the pixels, since a thumbnail among them has an end of its own.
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
