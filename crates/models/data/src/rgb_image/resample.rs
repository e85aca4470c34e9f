//! Resizing that gives the bytes that Pillow gives, since that is what models were trained on.
//!
//! A filter is stretched by the factor of shrinking, so every source pixel counts and nothing
//! aliases. Rows are resized first and rounded to bytes, and then columns.

use std::ops::Range;

use crate::task_config::Filter;

/// Weights are in fixed point. This leaves room in an `i32` for a byte, a sign and a filter's
/// overshoot.
const FRACTION_BITS: u32 = 22;
const HALF: i32 = 1 << (FRACTION_BITS - 1);

/// The source pixels along one axis that make one pixel of the result.
pub struct Taps {
    first: usize,
    weights: Vec<i32>,
}

impl Taps {
    /// The taps for each of the `kept` pixels in the centre of an axis that is resized `from` one
    /// length `to` another.
    pub fn centre(filter: Filter, from: usize, to: usize, kept: usize) -> Vec<Self> {
        let scale = from as f64 / to as f64;
        let skipped = to.saturating_sub(kept) / 2;
        let stretch = scale.max(1.0);
        let (radius, kernel): (f64, fn(f64) -> f64) = match filter {
            Filter::Bilinear => (stretch, triangle),
            Filter::Bicubic => (2.0 * stretch, catmull_rom),
        };
        let taps = |pixel: usize| {
            let middle = (pixel as f64 + 0.5) * scale;
            let first = ((middle - radius + 0.5) as usize).min(from);
            let end = ((middle + radius + 0.5) as usize).min(from);
            let responses =
                (first..end).map(|source| kernel(((source as f64 + 0.5 - middle) / stretch).abs()));
            let sum: f64 = responses.clone().sum();
            let weights = responses
                .map(|response| (response / sum * f64::from(1 << FRACTION_BITS)).round() as i32);
            Self {
                first,
                weights: weights.collect(),
            }
        };
        (skipped..skipped + kept).map(taps).collect()
    }

    fn sources(&self) -> Range<usize> {
        self.first..self.first + self.weights.len()
    }
}

fn triangle(distance: f64) -> f64 {
    (1.0 - distance).max(0.0)
}

fn catmull_rom(distance: f64) -> f64 {
    match distance {
        ..1.0 => (1.5 * distance - 2.5) * distance * distance + 1.0,
        1.0..2.0 => ((2.5 - 0.5 * distance) * distance - 4.0) * distance + 2.0,
        _ => 0.0,
    }
}

fn to_byte(sum: i32) -> u8 {
    (sum >> FRACTION_BITS).clamp(0, 255) as u8
}

/// An image with a row for each of `rows` and a column for each of `columns`, from `rgb`, which is
/// `width` pixels wide.
pub fn apply(rgb: &[u8], width: usize, rows: &[Taps], columns: &[Taps]) -> Vec<u8> {
    let line = 3 * columns.len();
    let mut result = Vec::with_capacity(rows.len() * line);
    // The source rows that `held` counts, at their new width. Each is made once, and dropped after
    // its last use.
    let mut narrowed = Vec::new();
    let mut held = 0..0;
    for taps in rows {
        let Range { start, end } = taps.sources();
        narrowed.drain(..(start.min(held.end) - held.start) * line);
        for row in held.end.max(start)..end {
            let pixels = rgb[3 * width * row..][..3 * width].as_chunks().0;
            narrowed.extend(
                columns
                    .iter()
                    .flat_map(|taps| weighted_sum(&pixels[taps.sources()], &taps.weights)),
            );
        }
        held = start..end;

        let mut sums = vec![HALF; line];
        for (row, &weight) in narrowed.chunks(line).zip(&taps.weights) {
            for (sum, &byte) in sums.iter_mut().zip(row) {
                *sum += i32::from(byte) * weight;
            }
        }
        result.extend(sums.into_iter().map(to_byte));
    }
    result
}

fn weighted_sum(pixels: &[[u8; 3]], weights: &[i32]) -> [u8; 3] {
    let mut sums = [HALF; 3];
    for (pixel, weight) in pixels.iter().zip(weights) {
        for (sum, &byte) in sums.iter_mut().zip(pixel) {
            *sum += i32::from(byte) * weight;
        }
    }
    sums.map(to_byte)
}
