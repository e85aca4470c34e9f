//! Measures the peak arithmetic and the memory bandwidth of this machine.

use std::hint::black_box;
use std::sync::Barrier;
use std::time::{Duration, Instant};
use std::{fmt, thread};

use schwann_cpu::{Isa, Target, peak_flops};
use schwann_ir::{Datum, Graph, Sizes, Tensor};
use schwann_runtime::{Executable, ExecutionContext, RunControl, StepTime, Store};
use serde::Serialize;

use crate::options::{DeviceChoice, GpuChoice};

/// The two limits of the roofline model, for some cores together or for a GPU.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Roofline {
    /// The peak rate of `float32` arithmetic, where a multiply-add counts as two.
    pub peak_gflops: f64,
    /// The rate of reading from memory.
    pub bandwidth_gb_per_second: f64,
}

impl Roofline {
    /// Measures the device of a model, from the `device`, `isa` and `threads` of its
    /// [`Description`](crate::Description). The limits of a GPU that fails are infinite.
    pub fn of_device(device: &str, isa: &str, threads: usize) -> Self {
        let name = device.split(' ').next().unwrap_or(device);
        let Ok(DeviceChoice::Gpu(gpu)) = DeviceChoice::parse("the device", name) else {
            return Self::of_cpu(isa, threads);
        };
        let flops = gpu_rate(gpu, "y = matmul(x, x)", |step| step.flops);
        let bytes = gpu_rate(gpu, "y = neg(x)", |step| step.bytes);
        Self {
            peak_gflops: flops.unwrap_or(f64::INFINITY) / 1e9,
            bandwidth_gb_per_second: bytes.unwrap_or(f64::INFINITY) / 1e9,
        }
    }

    /// Measures up to `threads` cores with the instruction set named `isa`. It takes a few tenths
    /// of a second.
    pub fn of_cpu(isa: &str, threads: usize) -> Self {
        let isa = Isa::best_within(Target::from_name(isa).unwrap_or(Target::Portable));
        let cores = threads.clamp(1, thread::available_parallelism().map_or(1, usize::from));
        // All cores are measured at once, since they may share units, power and memory channels.
        let start = Barrier::new(cores);
        let measure_core = || {
            start.wait();
            Self {
                peak_gflops: peak_flops(isa) / 1e9,
                bandwidth_gb_per_second: core_bandwidth(cores, &start) / 1e9,
            }
        };
        let each: Vec<Self> = thread::scope(|scope| {
            let others: Vec<_> = (1..cores).map(|_| scope.spawn(measure_core)).collect();
            let mut each = vec![measure_core()];
            for other in others {
                each.push(other.join().expect("measuring does not panic"));
            }
            each
        });
        Self {
            peak_gflops: each.iter().map(|core| core.peak_gflops).sum(),
            bandwidth_gb_per_second: each.iter().map(|core| core.bandwidth_gb_per_second).sum(),
        }
    }

    /// The least time in which `flops` can be computed and `bytes` moved.
    pub fn min_seconds(&self, flops: u64, bytes: u64) -> f64 {
        (flops as f64 / self.peak_gflops).max(bytes as f64 / self.bandwidth_gb_per_second) / 1e9
    }
}

impl fmt::Display for Roofline {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{:.0} GFLOP/s in float32, {:.1} GB/s from memory",
            self.peak_gflops, self.bandwidth_gb_per_second
        )
    }
}

/// The `work` that a GPU does in a second of running the one `node`, on square matrices that grow
/// until a run is long enough to time.
fn gpu_rate(gpu: GpuChoice, node: &str, work: fn(&StepTime) -> u64) -> Option<f64> {
    /// A matrix of this side is larger than the last-level cache of most GPUs.
    const MAX_SIDE: usize = 8192;
    const MIN_TIME: Duration = Duration::from_millis(30);
    let machine = Isa::best_within(Target::Portable).machine(1);
    let context = ExecutionContext {
        device: Some(crate::gpu::open(gpu).ok()?),
        ..machine.into()
    };
    let graph = Graph::parse(&format!("fn(x: float32[n, n]) {{ {node} return y = y }}")).ok()?;
    let executable = Executable::new(
        context.plan(&graph, &Default::default()),
        &mut Store::default(),
        context,
    )
    .ok()?;
    let mut side = 128;
    loop {
        let x = [Datum::Tensor(
            Tensor::new(&[side; 2], vec![1.0_f32; side * side]).ok()?,
        )];
        let mut times = Vec::new();
        for _ in 0..2 {
            executable
                .run_with(
                    &x,
                    &Sizes::default(),
                    RunControl {
                        times: Some(&mut times),
                        ..RunControl::default()
                    },
                )
                .ok()?;
        }
        let time = times
            .iter()
            .map(|step| step.time.end - step.time.start)
            .min()?;
        if time >= MIN_TIME || side == MAX_SIDE {
            return Some(work(&times[0]) as f64 / time.as_secs_f64());
        }
        side *= 2;
    }
}

/// The bytes that this thread reads from memory in a second, while `cores` threads do the same.
fn core_bandwidth(cores: usize, start: &Barrier) -> f64 {
    /// Larger than the last-level cache of most machines.
    const TOTAL_BYTES: usize = 256 << 20;
    /// Keeps the total beyond that cache on machines with many cores.
    const MIN_BYTES_PER_CORE: usize = 16 << 20;
    /// A single stream does not keep enough reads in flight.
    const STREAMS: usize = 4;
    const WORDS_PER_LINE: usize = 8;
    const TRIALS: usize = 5;
    let words = vec![1_u64; (TOTAL_BYTES / cores).max(MIN_BYTES_PER_CORE) / size_of::<u64>()];
    let stream_len = words.len() / STREAMS;
    let mut rates = Vec::new();
    for _ in 0..TRIALS {
        start.wait();
        let began = Instant::now();
        let words = black_box(&words);
        let mut bits = 0;
        for offset in (0..stream_len).step_by(WORDS_PER_LINE) {
            for stream in 0..STREAMS {
                bits |= words[stream * stream_len + offset];
            }
        }
        black_box(bits);
        rates.push(size_of_val(&words[..]) as f64 / began.elapsed().as_secs_f64());
    }
    rates.sort_by(f64::total_cmp);
    rates[TRIALS / 2]
}
