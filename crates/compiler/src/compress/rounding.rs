//! Rounds the values of one weight.

use std::sync::Mutex;
use std::thread;

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use schwann_ir::{DType, Tensor};

/// The values that share a scale.
pub(super) const BLOCK: usize = 32;
/// The rows that a thread rounds at a time.
const BAND: usize = 16;

/// `None` unless it is `f32`, or if that would make a finite value infinite.
pub(super) fn to_bf16(weight: &Tensor) -> Option<Tensor> {
    let values = weight.to_vec::<f32>().ok()?;
    let rounded: Vec<bf16> = values.iter().copied().map(bf16::from_f32).collect();
    let fits = values.iter().zip(&rounded).all(|(value, rounded)| value.is_finite() == rounded.is_finite());
    fits.then(|| Tensor::new(weight.shape(), rounded).expect("as many values"))
}

/// The codes and the scales of `weight` as a matrix, in blocks along its rows or else its columns.
/// `None` unless all values are finite.
pub(super) fn to_codes(
    weight: &Tensor,
    ([first, rest], is_transposed): ([usize; 2], bool),
    bits: usize,
    threads: usize,
) -> Option<Vec<Tensor>> {
    let values = match weight.dtype() {
        DType::BF16 => weight.to_vec::<bf16>().ok()?.to_f32_vec(),
        DType::F16 => weight.to_vec::<f16>().ok()?.to_f32_vec(),
        _ => weight.to_vec::<f32>().ok()?,
    };
    values.iter().all(|value| value.is_finite()).then_some(())?;
    let ([rows, len], [row_stride, stride]) =
        if is_transposed { ([rest, first], [1, rest]) } else { ([first, rest], [rest, 1]) };
    let (blocks, bytes) = (len.div_ceil(BLOCK), BLOCK * bits / 8);
    let (mut codes, mut scales) = (vec![0_u8; rows * blocks * bytes], vec![bf16::ZERO; rows * blocks]);
    // A few rows at a time, which keeps the reads of a transposed weight in the cache.
    let bands = codes.chunks_mut(BAND * blocks * bytes).zip(scales.chunks_mut(BAND * blocks)).enumerate();
    let round_band = |(band, (codes, scales)): (usize, (&mut [u8], &mut [bf16]))| {
        for (place, (codes, scale)) in codes.chunks_mut(bytes).zip(scales).enumerate() {
            let (row, first) = (band * BAND + place / blocks, place % blocks * BLOCK);
            let mut block = [0.0; BLOCK];
            let source = values[row * row_stride + first * stride..].iter().step_by(stride).take(len - first);
            block.iter_mut().zip(source).for_each(|(slot, value)| *slot = *value);
            let steps;
            (*scale, steps) = round_block(&block, zero_code(bits));
            for (byte, steps) in codes.iter_mut().zip(steps.chunks(8 / bits)) {
                *byte = steps.iter().rev().fold(0, |high, step| high << bits | (step + zero_code(bits)) as u32) as u8;
            }
        }
    };
    let bands = Mutex::new(bands);
    thread::scope(|scope| {
        let work = || std::iter::from_fn(|| bands.lock().ok()?.next()).for_each(round_band);
        // Without another thread, this one does it all.
        (1..threads).for_each(|_| _ = thread::Builder::new().spawn_scoped(scope, work));
        work();
    });
    Some(vec![Tensor::new(&[rows, blocks, bytes], codes).ok()?, Tensor::new(&[rows, blocks], scales).ok()?])
}

pub(super) fn zero_code(bits: usize) -> f32 {
    f32::from(1_u8 << (bits - 1))
}

/// A scale, and whole numbers of it in `-half..half`: the closest of a few tries.
fn round_block(values: &[f32; BLOCK], half: f32) -> (bf16, [f32; BLOCK]) {
    /// Adding and subtracting this rounds a small number, with instructions that every CPU has for vectors.
    const ROUNDER: f32 = 1.5 * (1 << 23) as f32;
    // The extreme takes the negative end, which has one more step.
    let extreme = values.iter().copied().fold(0.0_f32, |extreme, x| if x.abs() > extreme.abs() { x } else { extreme });
    let tries = [-1.0, -0.5, 0.0, 0.4, 0.8].map(|beyond| {
        let scale = bf16::from_f32(extreme / -(half + beyond));
        let factor = Some(scale.to_f32().recip()).filter(|factor| factor.is_finite()).unwrap_or(0.0);
        let steps = values.map(|x| (x * factor).clamp(-half, half - 1.0) + ROUNDER - ROUNDER);
        // Four sums side by side, which the compiler can make a vector.
        let mut errors = [0.0_f32; 4];
        for (at, (x, step)) in values.iter().zip(steps).enumerate() {
            errors[at % 4] += (x * factor - step).powi(2);
        }
        (errors.iter().sum::<f32>() * scale.to_f32().powi(2), scale, steps)
    });
    let (_, scale, steps) = tries.into_iter().min_by(|a, b| a.0.total_cmp(&b.0)).expect("there are some");
    (scale, steps)
}
