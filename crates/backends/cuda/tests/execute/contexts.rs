//! The execution contexts that the tests run in.

use std::ops::Range;
use std::sync::Arc;

use schwann_cpu::Isa;
use schwann_plan::{Location, Plan, Statement};
use schwann_runtime::{Device, ExecutionContext};

pub fn device() -> Arc<dyn Device> {
    schwann_cuda::open(0).unwrap_or_else(|error| {
        panic!("{error}. Without a card, run these tests through `scripts/cuda-emulator`.")
    })
}

pub fn kinds() -> Vec<Vec<ExecutionContext>> {
    vec![vec![best(1)]]
}

/// Each case compiles kernels of its own, which takes a fifth of a second each. `ALL_SEEDS=1`
/// takes them all.
pub fn seeds(count: u64) -> Range<u64> {
    0..if std::env::var_os("ALL_SEEDS").is_some() {
        count
    } else {
        count.min(6).max(count / 10)
    }
}

pub fn best(threads: usize) -> ExecutionContext {
    ExecutionContext {
        device: Some(device()),
        ..Isa::available().pop().unwrap().machine(threads).into()
    }
}

/// The names of the kernels in `plan`. A fallback to the CPU counts as one to the reference
/// evaluator.
pub fn kernels(plan: &Plan) -> Vec<String> {
    let names = plan.program.segments().into_iter().flat_map(|segment| {
        segment.steps.iter().map(|step| match step.compute.name() {
            name if segment.location == Location::Host && !is_excused(plan) => {
                format!("reference {name}")
            }
            name => name,
        })
    });
    names.collect()
}

/// Whether the graph has an operator that no kernel computes.
fn is_excused(plan: &Plan) -> bool {
    let mut steps = plan
        .program
        .segments()
        .into_iter()
        .flat_map(|segment| &segment.steps);
    plan.program
        .statements
        .iter()
        .any(|own| matches!(own, Statement::Dynamic { .. }))
        || steps.any(|step| step.compute.name() == "non_max_suppression")
}

pub fn counterpart(kernel: &str) -> &str {
    match kernel {
        "pool_" => "reduce_",
        "layer_norm+quantize" => "layer_norm",
        "matmul_int16_w" => "matmul_w",
        "matmul_int" | "quantize" | "attention_backward" => "matmul",
        "conv_int" | "conv_int16" | "winograd_output" | "winograd_output+" => "conv",
        same => same,
    }
}
