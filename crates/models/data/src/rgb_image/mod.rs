//! Images in RGB, and their preprocessing: resizing, cropping and normalizing.

#[cfg(feature = "images")]
mod decode;
#[cfg(not(feature = "images"))]
mod no_decode;
mod resample;

use resample::Taps;

use crate::Error;
use crate::task_config::{Images, Resize};

/// Above the largest photos of phones. A small file that claims more would only exhaust memory.
pub const MAX_PIXELS: usize = 250_000_000;

/// Rows of pixels from the top, with a byte each for red, green and blue.
#[derive(Clone, Hash)]
pub struct RgbImage {
    width: usize,
    height: usize,
    rgb: Vec<u8>,
}

impl RgbImage {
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

    /// The bytes of its pixels.
    pub fn bytes(&self) -> &[u8] {
        &self.rgb
    }

    /// Resizes the image and crops its centre. Only what the crop keeps is computed, so a thin
    /// strip does not grow huge.
    pub fn resize_and_crop(&self, settings: &Images) -> Self {
        let [resized_height, resized_width] = match settings.resize {
            Resize::Exactly(size) => size,
            Resize::ShortEdge(edge) => {
                let short_edge = self.height.min(self.width);
                [
                    edge * self.height / short_edge,
                    edge * self.width / short_edge,
                ]
            }
        };
        let [height, width] = settings.size;
        let rows = Taps::centre(settings.filter, self.height, resized_height, height);
        let columns = Taps::centre(settings.filter, self.width, resized_width, width);
        let rgb = resample::apply(&self.rgb, self.width, &rows, &columns);
        Self { width, height, rgb }
    }

    /// Appends the normalized pixels, as `[3, height, width]`.
    pub fn write_channels(&self, settings: &Images, values: &mut Vec<f32>) {
        let (pixels, _) = self.rgb.as_chunks::<3>();
        for channel in 0..3 {
            let scale = settings.scale[channel];
            let offset = settings.offset[channel];
            values.extend(
                pixels
                    .iter()
                    .map(|pixel| f32::from(pixel[channel]) * scale + offset),
            );
        }
    }
}

fn check_size(width: usize, height: usize) -> Result<(), Error> {
    if (1..=MAX_PIXELS).contains(&width.saturating_mul(height)) {
        Ok(())
    } else {
        Err(Error::Size { width, height })
    }
}
