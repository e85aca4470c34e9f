//! The execution contexts that the tests run in. The wgpu back end runs the same tests with a
//! module of its own in place of this one.

use std::ops::Range;

use schwann_cpu::Isa;
use schwann_plan::Plan;
use schwann_runtime::ExecutionContext;

/// For each instruction set, contexts that must give the same bits.
pub fn kinds() -> Vec<Vec<ExecutionContext>> {
    Isa::available()
        .into_iter()
        .map(|isa| [1, 3].map(|threads| isa.machine(threads).into()).into())
        .collect()
}

pub fn seeds(count: u64) -> Range<u64> {
    0..count
}

pub fn best(threads: usize) -> ExecutionContext {
    Isa::available().pop().unwrap().machine(threads).into()
}

pub fn kernels(plan: &Plan) -> Vec<String> {
    plan.program
        .segments()
        .into_iter()
        .flat_map(|segment| &segment.steps)
        .map(|step| step.compute.name())
        .collect()
}

/// The name that the CPU kernel has in these contexts.
pub fn counterpart(kernel: &str) -> &str {
    kernel
}
