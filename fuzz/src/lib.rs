//! What the fuzz targets share. Any error is a right answer to damaged input; a panic or a signal
//! is a finding.

pub mod json;
pub mod protobuf;
pub mod text;

use schwann::{Model, Options, Tensor, TensorInfo, Value};
use schwann_ir::probe::random_tensor;

/// One thread, so that the coverage of an input is the same each time.
pub fn options() -> Options {
    Options::new().threads(1)
}

/// A number at which sizes, axes and their arithmetic tend to go wrong.
fn awkward_number(rng: &mut fastrand::Rng) -> i64 {
    const EXTREMES: [i64; 9] = [
        i64::MIN,
        i64::MIN + 1,
        -(1 << 31),
        1 << 16,
        (1 << 31) - 1,
        1 << 31,
        1 << 32,
        1 << 62,
        i64::MAX,
    ];
    match rng.u8(..4) {
        0 => EXTREMES[rng.usize(..EXTREMES.len())],
        1 => rng.i64(0..=34),
        _ => rng.i64(-2..=4),
    }
}

/// Replaces the first `size` bytes of `data` by what `mutate` makes of them, and gives their new
/// number. One change in eight is blind instead, which tests the decoder.
pub fn mutate_with(
    mutate: impl FnOnce(&[u8], &mut fastrand::Rng) -> Option<Vec<u8>>,
    data: &mut [u8],
    [size, max_size]: [usize; 2],
    seed: u32,
) -> usize {
    let mut rng = fastrand::Rng::with_seed(seed.into());
    let mutated = (rng.u8(..8) > 0)
        .then(|| mutate(&data[..size], &mut rng))
        .flatten();
    match mutated.filter(|mutated| mutated.len() <= max_size) {
        Some(mutated) => {
            data[..mutated.len()].copy_from_slice(&mutated);
            mutated.len()
        }
        None => libfuzzer_sys::fuzzer_mutate(data, size, max_size),
    }
}

/// Runs `model` on made-up inputs, with free axes of a few small sizes.
pub fn exercise(model: &Model) {
    let ports = model.describe().inputs;
    let mut rng = fastrand::Rng::with_seed(0);
    let has_free_axes = ports
        .iter()
        .flat_map(|port| &port.shape)
        .any(|size| size.parse::<usize>().is_err());
    for &free_size in if has_free_axes { &[3, 1, 0][..] } else { &[0] } {
        let inputs = ports
            .iter()
            .map(|port| Some((&port.name, made_up(port, free_size, &mut rng)?)));
        if let Some(Err(error)) = inputs
            .collect::<Option<Vec<_>>>()
            .map(|inputs| model.run_values(inputs))
        {
            assert!(!error.to_string().is_empty());
        }
    }
}

/// A value for `port`, unless it would be slow to make.
fn made_up(port: &TensorInfo, free_size: usize, rng: &mut fastrand::Rng) -> Option<Value> {
    const MAX_ELEMENTS: usize = 1 << 14;
    let shape: Vec<usize> = port
        .shape
        .iter()
        .map(|size| size.parse().unwrap_or(free_size))
        .collect();
    shape
        .iter()
        .try_fold(1, |count, &size| size.max(1).checked_mul(count))
        .filter(|&count| count <= MAX_ELEMENTS)?;
    let dtype = port.dtype;
    let tensor = Tensor::from_bytes(
        dtype,
        &shape,
        random_tensor(dtype, &shape, rng).into_bytes(),
    )
    .ok()?;
    Some(if port.container == Some("sequence") {
        Value::Sequence(vec![tensor; 2])
    } else {
        Value::Tensor(tensor)
    })
}
