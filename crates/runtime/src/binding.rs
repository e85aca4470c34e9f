//! A segment with its sizes filled in, and the one place where kernels are launched.
//!
//! Binding checks that every operand lies within its buffer, and that no step writes a buffer that it reads or
//! that is read-only. So a fault in the compiler, or in a stored graph, cannot reach outside the run's memory.
#![allow(unsafe_code)]

use std::ops::Range;
use std::time::Duration;

use schwann_compiler::{Segment, Step, Storage, View};
use schwann_ir::{Dim, EvalError, Name, Sizes, Tensor};
use schwann_kernels::{Context, Job, Layout, MAX_OPERANDS, Pointers};
use smallvec::SmallVec;

use crate::arena::Arena;
use crate::memory::ALIGNMENT;
use crate::schedule::walk;
use crate::{Limits, Machine};

/// The memory of one buffer in one run.
pub(crate) enum Memory<'a> {
    Read(&'a [u8]),
    Write(&'a mut [u8]),
    /// A part of the workspace.
    Temporary,
}

pub(crate) struct Binding {
    pub buffers: Vec<BoundBuffer>,
    pub calls: Vec<Call>,
    /// For each call.
    chunks: Vec<usize>,
    threads: usize,
    /// The workspace holds the temporaries, then this much scratch for each thread.
    scratch: usize,
    temporaries: usize,
}

pub(crate) struct BoundBuffer {
    pub shape: Vec<usize>,
    pub bytes: usize,
    is_written: bool,
    /// For a temporary, its offset in the workspace.
    offset: Option<usize>,
}

pub(crate) struct Call {
    /// The index of its step.
    pub step: usize,
    pub job: Box<dyn Job>,
    /// The cycles of one core up to its end, roughly.
    elapsed: u64,
    /// For each operand, its buffer and the offset of its first element in bytes.
    operands: SmallVec<[(usize, usize); MAX_OPERANDS]>,
}

impl Binding {
    pub fn new(segment: &Segment, sizes: &Sizes, machine: Machine) -> Result<Self, EvalError> {
        segment.requirements.iter().try_for_each(|(requirement, origin)| requirement.check(sizes, origin))?;
        let buffer = |buffer: &schwann_compiler::Buffer| {
            let shape = buffer.ty.eval_shape(sizes)?;
            let bytes = shape.iter().product::<usize>() * buffer.ty.dtype.size();
            Ok(BoundBuffer { shape, bytes, is_written: false, offset: None })
        };
        let mut buffers = segment.buffers.iter().map(buffer).collect::<Result<Vec<_>, EvalError>>()?;

        let context = Context { isa: machine.isa, threads: machine.threads, sizes };
        let mut calls: Vec<Call> = Vec::with_capacity(segment.steps.len());
        for (index, step) in segment.steps.iter().enumerate() {
            let (mut layouts, mut operands) = (SmallVec::<[Layout; 5]>::new(), SmallVec::new());
            for view in &step.operands {
                let (layout, offset) =
                    locate(view, sizes, buffers[view.buffer].bytes).ok_or_else(|| misplaced(step))?;
                layouts.push(layout);
                operands.push((view.buffer, offset));
            }
            let output = step.operands[0].buffer;
            if step.operands[1..].iter().any(|input| input.buffer == output) {
                return Err(misplaced(step));
            }
            if layouts[0].count() > 0 {
                buffers[output].is_written = true;
                let job = step.kernel.bind(&layouts, context);
                let elapsed = calls.last().map_or(0, |last| last.elapsed).saturating_add(cycles(&*job, &layouts));
                calls.push(Call { step: index, job, elapsed, operands });
            }
        }

        let temporaries = place_temporaries(segment, &calls, &mut buffers).ok_or(EvalError::OutOfMemory(usize::MAX))?;
        let scratch = calls.iter().map(|call| call.job.work().scratch).max().unwrap_or(0).next_multiple_of(ALIGNMENT);
        let chunks = calls.iter().map(|call| call.job.work().chunks).collect();
        Ok(Self { buffers, calls, chunks, threads: machine.threads, scratch, temporaries })
    }

    /// The bytes of workspace that a run needs.
    pub fn workspace(&self) -> usize {
        self.temporaries.saturating_add(self.scratch.saturating_mul(self.threads))
    }

    /// Cuts the calls into `count` stretches of about equal time; or into one, if moving between cores would not pay.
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
        ends.scan(0, |start, end| Some(std::mem::replace(start, end)..end)).collect()
    }

    /// Lets `drive` run `segment`, from which this was made, with `memory` for each of its buffers.
    pub fn launch<'a>(
        &self,
        segment: &Segment,
        memory: impl Iterator<Item = Memory<'a>>,
        workspace: &mut [u8],
        drive: impl FnOnce(&mut Launch) -> Result<(), EvalError>,
    ) -> Result<(), EvalError> {
        assert!(workspace.len() >= self.workspace() && workspace.as_ptr().addr().is_multiple_of(ALIGNMENT));
        let workspace = Address(workspace.as_mut_ptr());
        let start = |(buffer, memory): (&BoundBuffer, Memory)| match (memory, buffer.offset) {
            (Memory::Temporary, Some(offset)) => Some(workspace.at(offset)),
            (Memory::Read(bytes), None) if bytes.len() == buffer.bytes && !buffer.is_written => {
                Some(bytes.as_ptr().cast_mut())
            }
            (Memory::Write(bytes), None) if bytes.len() == buffer.bytes => Some(bytes.as_mut_ptr()),
            _ => None,
        };
        let mut starts = SmallVec::<[Address; 1024]>::new();
        for pair in self.buffers.iter().zip(memory) {
            let misfit = || EvalError::WrongValue("a weight or some state does not have the size of its type".into());
            starts.push(Address(start(pair).ok_or_else(misfit)?));
        }
        drive(&mut Launch { binding: self, segment, starts: &starts, workspace })
    }
}

/// A binding with its memory.
pub(crate) struct Launch<'a> {
    pub binding: &'a Binding,
    segment: &'a Segment,
    starts: &'a [Address],
    workspace: Address,
}

impl Launch<'_> {
    pub fn step(&self, call: usize) -> &Step {
        &self.segment.steps[self.binding.calls[call].step]
    }

    /// Makes `calls`. `times`, if given, receives the duration of each.
    pub fn run(
        &mut self,
        calls: Range<usize>,
        limits: &Limits,
        times: Option<&mut Vec<Duration>>,
    ) -> Result<(), EvalError> {
        let Self { binding, starts, workspace, .. } = *self;
        let (first, chunks, calls) = (calls.start, &binding.chunks[calls.clone()], &binding.calls[calls]);
        let weights = |call: usize, chunks: Range<usize>| {
            let Call { job, operands, .. } = &calls[call];
            let streamed = job.streamed(chunks).and_then(|(operand, bytes)| {
                let (index, offset) = operands[operand];
                let buffer =
                    Some(&binding.buffers[index]).filter(|buffer| !buffer.is_written && buffer.offset.is_none())?;
                // SAFETY: the buffer has this size, and nothing writes it during the run.
                let whole = unsafe { std::slice::from_raw_parts(starts[index].at(0), buffer.bytes) };
                whole.get(offset..)?.get(bytes)
            });
            streamed.unwrap_or_default()
        };
        let result = walk(chunks, binding.threads, times, weights, |call, chunk, seat| {
            limits.check()?;
            let (call, mut pointers) = (&calls[call], Pointers::NULL);
            for (pointer, &(buffer, offset)) in pointers.0.iter_mut().zip(&call.operands) {
                *pointer = starts[buffer].at(offset);
            }
            // SAFETY: `new` checked that each layout lies within its buffer and that the output's buffer is no
            // input's; the memory has the buffers' sizes, and temporaries that are alive together do not overlap.
            // `walk` runs one call at a time, each chunk once, and no two threads in one seat.
            unsafe { call.job.run(chunk, &pointers, workspace.at(binding.temporaries + seat * binding.scratch)) }
        });
        result.map_err(|(call, error)| error.at(&origin(self.step(first + call))))
    }

    /// Whether the output of `call`, which was the last to run, holds NaN. State is large, and only gets copies.
    pub fn gave_nan(&self, call: usize, sizes: &Sizes) -> bool {
        let view = &self.step(call).operands[0];
        let (len, storage) = (self.binding.buffers[view.buffer].bytes, &self.segment.buffers[view.buffer].storage);
        let is_watched = view.dtype.is_float() && !matches!(storage, Storage::State(_));
        let Some((layout, offset)) = locate(view, sizes, len).filter(|_| is_watched) else { return false };
        // SAFETY: the buffer has this size, and no call is running.
        let buffer = unsafe { std::slice::from_raw_parts(self.starts[view.buffer].at(0), len) };
        let element = |mut position: usize| {
            let axes = layout.shape.iter().zip(&layout.strides).rev();
            let place = axes.fold(offset, |place, (&len, &stride)| {
                let index = position % len;
                position /= len;
                place.wrapping_add_signed(index as isize * stride)
            });
            &buffer[place..][..view.dtype.size()]
        };
        let elements: Vec<u8> = (0..layout.count()).flat_map(element).copied().collect();
        Tensor::from_bytes(view.dtype, &layout.shape, elements).is_ok_and(|tensor| tensor.has_nan())
    }
}

/// A product takes the time of its arithmetic and of reading its right factor; any other job, of passing over its output.
fn cycles(job: &dyn Job, operands: &[Layout]) -> u64 {
    const FLOPS_PER_CYCLE: u64 = 32;
    const BYTES_PER_CYCLE: u64 = 8;
    let bytes = |layout: &Layout| (layout.count() as u64).saturating_mul(layout.dtype.size() as u64);
    match job.work().flops {
        0 => bytes(&operands[0]) / BYTES_PER_CYCLE * 2,
        flops => flops / FLOPS_PER_CYCLE + operands.get(2).map_or(0, bytes) / BYTES_PER_CYCLE,
    }
}

/// The start of memory that the threads of a run share.
#[derive(Clone, Copy)]
struct Address(*mut u8);

// SAFETY: an address is only a number until a job uses it, under the rules of `Job::run`.
unsafe impl Sync for Address {}

impl Address {
    fn at(self, offset: usize) -> *mut u8 {
        self.0.wrapping_add(offset)
    }
}

fn origin(step: &Step) -> Name {
    step.origins.first().cloned().unwrap_or_default()
}

fn misplaced(step: &Step) -> EvalError {
    EvalError::SizeMismatch(format!("an operand of `{step}` does not lie within its buffer")).at(&origin(step))
}

/// The layout of `view` and the offset of its first element, if it lies within a buffer of `bytes`.
fn locate(view: &View, sizes: &Sizes, bytes: usize) -> Option<(Layout, usize)> {
    let size = view.dtype.size() as isize;
    let in_bytes = |dim: &Dim| isize::try_from(dim.eval(sizes)?).ok()?.checked_mul(size);
    let mut layout = Layout { dtype: view.dtype, shape: SmallVec::new(), strides: SmallVec::new() };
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
    let (mut lowest, mut highest) = (offset, offset);
    for (&len, &stride) in layout.shape.iter().zip(&layout.strides) {
        let end = if stride < 0 { &mut lowest } else { &mut highest };
        *end = end.checked_add(stride.checked_mul(len as isize - 1)?)?;
    }
    (lowest >= 0 && highest <= bytes as isize - size).then_some((layout, offset as usize))
}

/// Gives each temporary an offset, and returns the bytes that they need together.
fn place_temporaries(segment: &Segment, calls: &[Call], buffers: &mut [BoundBuffer]) -> Option<usize> {
    let temporaries = |call: &Call| {
        let used = call.operands.clone().into_iter().map(|(buffer, _)| buffer);
        used.filter(|&buffer| segment.buffers[buffer].storage == Storage::Temporary)
    };
    let mut last_use = vec![None; buffers.len()];
    for (index, call) in calls.iter().enumerate() {
        temporaries(call).for_each(|buffer| last_use[buffer] = Some(index));
    }
    let padded = |buffer: &BoundBuffer| buffer.bytes.next_multiple_of(ALIGNMENT);
    let mut arena = Arena::default();
    for (index, call) in calls.iter().enumerate() {
        for buffer in temporaries(call) {
            if buffers[buffer].offset.is_none() {
                buffers[buffer].offset = Some(arena.allocate(padded(&buffers[buffer]))?);
            }
        }
        for buffer in temporaries(call).filter(|&buffer| last_use[buffer].take_if(|last| *last == index).is_some()) {
            let start = buffers[buffer].offset?;
            arena.release(start..start + padded(&buffers[buffer]));
        }
    }
    // No call touches the others.
    for (_, buffer) in
        segment.buffers.iter().zip(buffers).filter(|(declared, _)| declared.storage == Storage::Temporary)
    {
        buffer.offset.get_or_insert(0);
    }
    Some(arena.len)
}
