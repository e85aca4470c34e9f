//! Measures the limits of this machine.

use std::hint::black_box;
use std::sync::Barrier;
use std::thread;
use std::time::{Duration, Instant};

use schwann_cpu::{Isa, Target, peak_flops};
use schwann_ir::{Datum, Graph, Sizes, Tensor};
use schwann_runtime::{Control, Executable, ExecutionContext, Machine, StepTime, Store};
use serde::Serialize;

/// What some threads can do together, or a GPU.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Roof {
    /// Of `float32` multiply-adds, each counting as two.
    pub peak_gflops: f64,
    /// Of reading from memory.
    pub bandwidth_gb_per_second: f64,
}

impl Roof {
    /// That of the `device` of a model, as it describes itself. On a CPU, see [`Self::measure`].
    pub fn of(device: &str, isa: &str, threads: usize) -> Self {
        let Some(index) = device
            .strip_prefix("gpu:")
            .and_then(|rest| rest.split(' ').next()?.parse().ok())
        else {
            return Self::measure(isa, threads);
        };
        // A GPU that fails now has no known limit.
        let rate = |graph: &str, work: fn(&StepTime) -> u64| {
            best_rate(index, graph, work).map_or(f64::INFINITY, |rate| rate / 1e9)
        };
        Self {
            peak_gflops: rate("y = matmul(x, x)", |step| step.flops),
            bandwidth_gb_per_second: rate("y = neg(x)", |step| step.bytes),
        }
    }

    /// With the instruction set of this name, on up to `threads` cores. It takes a few tenths of a
    /// second.
    pub fn measure(isa: &str, threads: usize) -> Self {
        let isa = Isa::best_within(Target::from_name(isa).unwrap_or(Target::Portable));
        let cores = threads.clamp(1, thread::available_parallelism().map_or(1, usize::from));
        let start = Barrier::new(cores);
        // All at once, since cores may share their units, their power and their way to memory.
        let measure = || {
            start.wait();
            (peak_flops(isa), bytes_per_second(cores, &start))
        };
        let (flops, bytes) = thread::scope(|scope| {
            let threads: Vec<_> = (0..cores).map(|_| scope.spawn(measure)).collect();
            let rates = threads
                .into_iter()
                .map(|thread| thread.join().expect("measuring does not panic"));
            rates.fold((0.0, 0.0), |all, own| (all.0 + own.0, all.1 + own.1))
        });
        Self {
            peak_gflops: flops / 1e9,
            bandwidth_gb_per_second: bytes / 1e9,
        }
    }

    /// The least time for this much work.
    pub fn seconds(&self, flops: u64, bytes: u64) -> f64 {
        (flops as f64 / self.peak_gflops).max(bytes as f64 / self.bandwidth_gb_per_second) / 1e9
    }
}

/// The `work` for each second that a GPU gets through, in the one `node` on squares that grow until
/// they take a while.
fn best_rate(gpu: usize, node: &str, work: fn(&StepTime) -> u64) -> Option<f64> {
    /// Beyond the last cache of most GPUs.
    const LAST_SIDE: usize = 8192;
    const ENOUGH: Duration = Duration::from_millis(30);
    let machine = Machine {
        isa: Isa::best_within(Target::Portable),
        threads: 1,
    };
    let context = ExecutionContext {
        device: Some(schwann_wgpu::open(Some(gpu)).ok()?),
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
                    Control {
                        times: Some(&mut times),
                        ..Control::default()
                    },
                )
                .ok()?;
        }
        let time = times
            .iter()
            .map(|step| step.time.end - step.time.start)
            .min()?;
        if time >= ENOUGH || side == LAST_SIDE {
            return Some(work(&times[0]) as f64 / time.as_secs_f64());
        }
        side *= 2;
    }
}

/// Of one of `cores` threads.
fn bytes_per_second(cores: usize, start: &Barrier) -> f64 {
    /// Beyond the last cache of most machines, also with many cores.
    const BYTES: usize = 256 << 20;
    const LEAST_BYTES: usize = 16 << 20;
    /// One alone does not keep enough reads under way.
    const STREAMS: usize = 4;
    const WORDS_PER_LINE: usize = 8;
    let words = vec![1_u64; (BYTES / cores).max(LEAST_BYTES) / size_of::<u64>()];
    let trial = |_| {
        start.wait();
        let began = Instant::now();
        let stream = words.len() / STREAMS;
        let words = black_box(&words);
        let lines = (0..stream).step_by(WORDS_PER_LINE);
        black_box(lines.fold(0, |all, word| {
            (0..STREAMS).fold(all, |all, own| all | words[own * stream + word])
        }));
        size_of_val(&words[..]) as f64 / began.elapsed().as_secs_f64()
    };
    let mut rates: Vec<f64> = (0..5).map(trial).collect();
    rates.sort_by(f64::total_cmp);
    rates[rates.len() / 2]
}
