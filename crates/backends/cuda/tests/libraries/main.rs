//! Checks the wrappers on NVIDIA's libraries against plain loops, on a card or on its emulator.
//!
//! Without a driver these tests pass idly, unless `SCHWANN_TEST_CUDA` is set.
#![allow(unsafe_code)]

mod blas;
mod dnn;
mod driver;
mod emulator;

use std::sync::Arc;

use half::{bf16, f16};
use schwann_cuda::nvidia::{Context, DeviceMemory, Error, Stream};
use schwann_ir::{DType, Tensor};

/// The first card, and a stream on it.
struct Gpu {
    context: Arc<Context>,
    stream: Stream,
}

impl Gpu {
    fn open() -> Option<Self> {
        let context = match Context::open(0) {
            Err(Error::NoDriver { .. }) if std::env::var_os("SCHWANN_TEST_CUDA").is_none() => {
                eprintln!("skipped: there is no CUDA driver");
                return None;
            }
            context => context.unwrap(),
        };
        let stream = Stream::new(&context).unwrap();
        Some(Self { context, stream })
    }

    fn allocate(&self, len: usize) -> DeviceMemory {
        DeviceMemory::new(&self.context, len).unwrap()
    }

    fn upload(&self, bytes: &[u8]) -> DeviceMemory {
        let memory = self.allocate(bytes.len());
        // SAFETY: both ranges are that long, and outlive the copy.
        unsafe {
            self.stream
                .upload(memory.address(), bytes.as_ptr(), bytes.len())
        }
        .unwrap();
        self.stream.synchronize().unwrap();
        memory
    }

    fn download(&self, memory: &DeviceMemory) -> Vec<u8> {
        let mut bytes = vec![0; memory.len()];
        // SAFETY: both ranges are that long, and outlive the copy.
        unsafe {
            self.stream
                .download(bytes.as_mut_ptr(), memory.address(), memory.len())
        }
        .unwrap();
        self.stream.synchronize().unwrap();
        bytes
    }

    /// Runs what `enqueue` adds to the stream, at once or as a graph.
    fn run(
        &self,
        captures: bool,
        enqueue: impl FnOnce() -> Result<(), Error>,
    ) -> Result<(), Error> {
        if captures {
            let graph = self.stream.capture(enqueue)?;
            // SAFETY: the caller's memory outlives this call.
            unsafe { self.stream.replay(&graph) }?;
        } else {
            enqueue()?;
        }
        self.stream.synchronize()
    }
}

/// Floats on the card, and their values before any kernel ran.
struct Array {
    dtype: DType,
    values: Vec<f32>,
    memory: DeviceMemory,
    /// The bytes before the first element, which lower its alignment.
    offset: usize,
}

impl Array {
    fn new(gpu: &Gpu, dtype: DType, values: &[f32], alignment: u32) -> Self {
        let offset = alignment as usize % 256;
        let floats = values.iter().map(|&value| f64::from(value));
        let rounded = Tensor::from_floats(dtype, &[values.len()], floats);
        let bytes = [&vec![0; offset], &rounded.bytes()[..]].concat();
        Self {
            dtype,
            values: decode(dtype, &bytes[offset..]),
            memory: gpu.upload(&bytes),
            offset,
        }
    }

    fn random(
        gpu: &Gpu,
        dtype: DType,
        len: usize,
        alignment: u32,
        rng: &mut fastrand::Rng,
    ) -> Self {
        let values: Vec<_> = (0..len).map(|_| rng.f32() * 2.0 - 1.0).collect();
        Self::new(gpu, dtype, &values, alignment)
    }

    fn address(&self) -> u64 {
        self.memory.address() + self.offset as u64
    }

    fn at(&self, index: usize) -> f64 {
        self.values[index].into()
    }

    /// Compares the card's values with `expected`, allowing `tolerance` and one rounding to the
    /// array's type. NaN marks what must not have been written.
    fn compare(&self, gpu: &Gpu, expected: &[f64], tolerance: f64) -> Result<(), String> {
        let found = decode(self.dtype, &gpu.download(&self.memory)[self.offset..]);
        for (index, (&found, &expected)) in found.iter().zip(expected).enumerate() {
            let error = (f64::from(found) - expected).abs();
            let is_close = error <= tolerance + self.epsilon() * expected.abs();
            if !(is_close || found.is_nan() && expected.is_nan()) {
                return Err(format!("element {index} is {found}, not {expected}"));
            }
        }
        Ok(())
    }

    fn epsilon(&self) -> f64 {
        match self.dtype {
            DType::BF16 => bf16::EPSILON.to_f64(),
            DType::F16 => f16::EPSILON.to_f64(),
            _ => f32::EPSILON.into(),
        }
    }
}

fn decode(dtype: DType, bytes: &[u8]) -> Vec<f32> {
    let shape = [bytes.len() / dtype.size()];
    let tensor = Tensor::from_bytes(dtype, &shape, bytes.to_vec()).unwrap();
    tensor.floats().iter().map(|&value| value as f32).collect()
}

/// The error of a sum of `terms` products of numbers below 1. That of `f32` is small enough to
/// expose TF32.
fn sum_tolerance(terms: usize, tf32: bool) -> f64 {
    (terms as f64).sqrt() * if tf32 { 2e-3 } else { 1e-5 }
}

/// Runs `check` on all cases, and then fails if any did.
fn check_all<Case: std::fmt::Debug>(
    cases: &[Case],
    check: impl Fn(&Case, bool) -> Result<(), Box<dyn std::error::Error>>,
) {
    const MOST_SHOWN: usize = 6;
    let mut failed = Vec::new();
    for (index, case) in cases.iter().enumerate() {
        // Every third case is captured, which includes the first use of a library.
        if let Err(error) = check(case, index % 3 == 0) {
            if failed.len() < MOST_SHOWN {
                eprintln!("case {index}: {error}\n    {case:?}");
            }
            failed.push(index);
        }
    }
    assert!(
        failed.is_empty(),
        "of {} cases, these failed: {failed:?}",
        cases.len()
    );
}
