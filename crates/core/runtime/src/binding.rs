//! A segment with its sizes filled in.
//!
//! Binding checks that every operand lies within its buffer, and that no step writes what it has
//! yet to read. So a fault in the compiler, or in a stored graph, cannot reach outside the run's
//! memory.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use schwann_ir::{Dim, EvalError, Name, Sizes, Tensor};
use schwann_plan::{MAX_OPERANDS, Plan, Segment, Step, Storage, View};
use smallvec::SmallVec;

use crate::kernel::{Layout, Work};
use crate::memory::ALIGNMENT;
use crate::memory_plan::place_temporaries;
use crate::step_jobs::{Kernels, StepJob};
use crate::thread_pool::StepInfo;
use crate::{Machine, RunError};

pub(crate) struct Binding {
    pub buffers: Vec<BoundBuffer>,
    pub calls: Vec<Call>,
    /// The arithmetic in the matmuls of all calls.
    pub flops: u64,
    /// For each call, what the thread pool needs to know of it.
    pub schedule: Vec<StepInfo>,
    pub threads: usize,
    /// The workspace holds the temporaries, then this much scratch for each thread.
    pub scratch: usize,
    pub temporaries: usize,
}

pub(crate) struct BoundBuffer {
    pub shape: Vec<usize>,
    pub bytes: usize,
    pub is_written: bool,
    /// For a temporary, its offset in the workspace.
    pub offset: Option<usize>,
    /// For a temporary, the calls from its first use to its last.
    pub life: Range<usize>,
}

pub(crate) struct Call {
    /// The index of its step.
    pub step: usize,
    /// Shared with the calls that differ only in where their operands are, as a model's layers do.
    /// So it stays in the caches while weights stream through them.
    pub job: StepJob,
    /// The cycles of one core up to its end, roughly.
    elapsed: u64,
    /// For each operand, its buffer and the offset of its first element in bytes.
    pub operands: SmallVec<[(usize, usize); MAX_OPERANDS]>,
}

impl Binding {
    pub fn new(segment: &Segment, kernels: &Kernels, sizes: &Sizes) -> Result<Self, EvalError> {
        for (requirement, origin) in &segment.requirements {
            requirement.check(sizes, origin)?;
        }
        let mut buffers = Vec::with_capacity(segment.buffers.len());
        for buffer in &segment.buffers {
            let shape = buffer.ty.eval_shape(sizes)?;
            buffers.push(BoundBuffer {
                bytes: shape.iter().product::<usize>() * buffer.ty.dtype.size(),
                shape,
                is_written: false,
                offset: None,
                life: 0..0,
            });
        }

        let mut calls = Vec::with_capacity(segment.steps.len());
        let mut jobs = HashMap::new();
        let mut elapsed = 0_u64;
        for (index, step) in segment.steps.iter().enumerate() {
            let mut layouts = SmallVec::<[Layout; 5]>::new();
            let mut operands = SmallVec::new();
            for view in &step.operands {
                let (layout, offset) = locate(view, sizes, buffers[view.buffer].bytes)
                    .ok_or_else(|| misplaced(step))?;
                layouts.push(layout);
                operands.push((view.buffer, offset));
            }
            if step.overwrites_an_input() {
                return Err(misplaced(step));
            }
            if layouts[0].count() == 0 {
                continue;
            }
            buffers[step.output().buffer].is_written = true;
            let (job, cycles) = jobs
                .entry((Arc::as_ptr(&step.compute), layouts))
                .or_insert_with_key(|(_, layouts)| {
                    let job = kernels.bind(index, step, layouts, sizes);
                    let cycles = job.cycles(layouts);
                    (job, cycles)
                });
            elapsed = elapsed.saturating_add(*cycles);
            calls.push(Call {
                step: index,
                job: job.clone(),
                elapsed,
                operands,
            });
        }

        let temporaries = place_temporaries(segment, &calls, &mut buffers)
            .ok_or(EvalError::OutOfMemory(usize::MAX))?;
        let scratch = calls
            .iter()
            .map(|call| call.job.work().scratch)
            .max()
            .unwrap_or(0)
            .next_multiple_of(ALIGNMENT);
        let schedule = schedule(&calls, &buffers);
        let flops = calls
            .iter()
            .map(|call| call.job.work().flops)
            .fold(0, u64::saturating_add);
        Ok(Self {
            buffers,
            calls,
            flops,
            schedule,
            threads: kernels.machine.threads,
            scratch,
            temporaries,
        })
    }

    /// The bytes of workspace that a run needs.
    pub fn workspace(&self) -> usize {
        self.temporaries
            .saturating_add(self.scratch.saturating_mul(self.threads))
    }

    /// Cuts the calls into `count` ranges of about equal time; or into one, if moving between
    /// cores would not pay.
    pub fn stages(&self, count: usize) -> SmallVec<[Range<usize>; 4]> {
        const MIN_CYCLES: u64 = 100_000;
        let elapsed = |end: usize| self.calls[..end].last().map_or(0, |call| call.elapsed);
        let share = elapsed(self.calls.len()) / count as u64;
        let count = if share < MIN_CYCLES { 1 } else { count };
        let cut = |stage: usize| {
            let due = share * stage as u64;
            let early = self.calls.partition_point(|call| call.elapsed <= due);
            early + usize::from(elapsed(early + 1) - due < due - elapsed(early))
        };
        let ends = (1..count).map(cut).chain([self.calls.len()]);
        ends.scan(0, |start, end| Some(std::mem::replace(start, end)..end))
            .collect()
    }
}

/// Lets neighbouring matmuls overlap if none writes memory that another uses, as with queries,
/// keys and values.
fn schedule<'a>(calls: &'a [Call], buffers: &[BoundBuffer]) -> Vec<StepInfo> {
    /// Keeps the search linear.
    const MOST_TOGETHER: usize = 8;
    let share_memory = |a: usize, b: usize| match (buffers[a].offset, buffers[b].offset) {
        (Some(first), Some(second)) => {
            first < second + buffers[b].bytes && second < first + buffers[a].bytes
        }
        _ => a == b,
    };
    let disturbs = |writer: &Call, other: &Call| {
        other
            .operands
            .iter()
            .any(|&(buffer, _)| share_memory(writer.operands[0].0, buffer))
    };
    let mut together = SmallVec::<[&Call; MOST_TOGETHER]>::new();
    let info = |call: &'a Call| {
        let Work { chunks, flops, .. } = call.job.work();
        let is_parallel_matmul = chunks > 1 && flops > 0;
        let overlaps = is_parallel_matmul
            && (1..MOST_TOGETHER).contains(&together.len())
            && together
                .iter()
                .all(|other| !disturbs(call, other) && !disturbs(other, call));
        if !overlaps {
            together.clear();
        }
        if is_parallel_matmul {
            together.push(call);
        }
        StepInfo { chunks, overlaps }
    };
    calls.iter().map(info).collect()
}

pub(crate) fn origin(step: &Step) -> Name {
    step.origins.first().cloned().unwrap_or_default()
}

fn misplaced(step: &Step) -> EvalError {
    EvalError::SizeMismatch(format!(
        "an operand of `{step}` does not lie within its buffer"
    ))
    .at(&origin(step))
}

/// Whether `step` has put NaN into the buffer that it has `written`. State is large, and only gets
/// copies.
pub(crate) fn has_nan(segment: &Segment, step: &Step, sizes: &Sizes, written: &[u8]) -> bool {
    let view = step.output();
    let is_watched =
        view.dtype.is_float() && !matches!(segment.buffers[view.buffer].storage, Storage::State(_));
    let Some((layout, offset)) = locate(view, sizes, written.len()).filter(|_| is_watched) else {
        return false;
    };
    let element = |mut position: usize| {
        let axes = layout.shape.iter().zip(&layout.strides).rev();
        let place = axes.fold(offset, |place, (&len, &stride)| {
            let index = position % len;
            position /= len;
            place.wrapping_add_signed(index as isize * stride)
        });
        &written[place..][..view.dtype.size()]
    };
    let elements: Vec<u8> = (0..layout.count()).flat_map(element).copied().collect();
    Tensor::from_bytes(view.dtype, &layout.shape, elements).is_ok_and(|tensor| tensor.has_nan())
}

/// The layout of `view` and the offset of its first element, if it lies within a buffer of `bytes`.
pub(crate) fn locate(view: &View, sizes: &Sizes, bytes: usize) -> Option<(Layout, usize)> {
    let size = view.dtype.size() as isize;
    let in_bytes = |dim: &Dim| isize::try_from(dim.eval(sizes)?).ok()?.checked_mul(size);
    let mut layout = Layout {
        dtype: view.dtype,
        shape: SmallVec::new(),
        strides: SmallVec::new(),
    };
    let mut count = 1_isize;
    for (len, stride) in view.shape.iter().zip(&view.strides) {
        let len = usize::try_from(len.eval(sizes)?).ok()?;
        count = count.checked_mul(len.max(1) as isize)?;
        layout.shape.push(len);
        layout.strides.push(in_bytes(stride)?);
    }
    if layout.count() == 0 {
        return Some((layout, 0));
    }
    let offset = in_bytes(&view.offset)?;
    let mut lowest = offset;
    let mut highest = offset;
    for (&len, &stride) in layout.shape.iter().zip(&layout.strides) {
        let end = if stride < 0 {
            &mut lowest
        } else {
            &mut highest
        };
        *end = end.checked_add(stride.checked_mul(len as isize - 1)?)?;
    }
    (lowest >= 0 && highest <= bytes as isize - size).then_some((layout, offset as usize))
}

/// What a run of a plan takes.
#[derive(Clone, Copy, Debug, Default)]
pub struct Demand {
    /// The bytes of its temporaries.
    pub scratch: usize,
    /// The bytes of its outputs, and of the values that pass between its segments.
    pub outputs: usize,
    /// The bytes that it sends to other ranks.
    pub sent: usize,
}

impl Demand {
    /// Worked out without any memory or weights. All of the plan's symbols must be among the
    /// `sizes`.
    pub fn of(plan: &Plan, sizes: &Sizes, machine: Machine) -> Result<Self, RunError> {
        let mut demand = Self::default();
        for segment in plan.program.segments() {
            let binding = Binding::new(segment, &Kernels::new(segment, machine, None), sizes)?;
            let outputs = segment
                .buffers
                .iter()
                .zip(&binding.buffers)
                .filter(|(own, _)| matches!(own.storage, Storage::Output(_)));
            demand.scratch = demand.scratch.max(binding.workspace());
            demand.outputs += outputs.map(|(_, bound)| bound.bytes).sum::<usize>();
            demand.sent += binding
                .calls
                .iter()
                .map(|call| call.job.sent())
                .sum::<usize>();
        }
        Ok(demand)
    }
}
