//! The one index where kernels are launched: a binding with the memory of one run.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::{Mutex, OnceLock};
use std::time::Instant;

use schwann_ir::Sizes;
use schwann_plan::{Segment, Step};
use smallvec::SmallVec;

use crate::binding::{Binding, BoundBuffer, has_nan, origin};
use crate::kernel::Pointers;
use crate::memory::ALIGNMENT;
use crate::step_jobs::StepJob;
use crate::thread_pool::{WorkItem, run_steps};
use crate::{Cancellation, RunError, StepTime, lock};

/// The memory of one buffer in one run.
pub(crate) enum Memory<'a> {
    Read(&'a [u8]),
    Write(&'a mut [u8]),
    /// A part of the workspace.
    Temporary,
}

impl Binding {
    /// Lets `drive` run `segment`, from which this was made, with `memory` for each of its buffers.
    pub fn launch<'a>(
        &self,
        segment: &Segment,
        memory: impl Iterator<Item = Memory<'a>>,
        workspace: &mut [u8],
        drive: impl FnOnce(&mut Launch) -> Result<(), RunError>,
    ) -> Result<(), RunError> {
        assert!(
            workspace.len() >= self.workspace()
                && workspace.as_ptr().addr().is_multiple_of(ALIGNMENT)
        );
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
            starts.push(Address(start(pair).ok_or_else(RunError::wrong_size)?));
        }
        drive(&mut Launch {
            binding: self,
            segment,
            starts: &starts,
            workspace,
        })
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

    /// Runs `calls` on the thread pool.
    pub fn run(
        &mut self,
        calls: Range<usize>,
        cancellation: &Cancellation,
    ) -> Result<(), RunError> {
        self.run_around(calls, None, |_, work| {
            cancellation.check().and_then(|()| work())
        })
    }

    /// Runs `calls` and times each. The stage of each time is left at 0.
    pub fn run_timed(
        &mut self,
        calls: Range<usize>,
        cancellation: &Cancellation,
        sizes: &Sizes,
    ) -> Result<Vec<StepTime>, RunError> {
        // For each thread, its span in each call.
        let spans: Vec<_> = (0..self.binding.threads)
            .map(|_| Mutex::new(vec![None::<Range<Instant>>; calls.len()]))
            .collect();
        let schedule = &self.binding.schedule[calls.clone()];
        let chunks: Vec<Vec<OnceLock<f32>>> = schedule
            .iter()
            .map(|step| vec![OnceLock::new(); step.chunks])
            .collect();
        let mut times = Vec::new();
        self.run_around(calls.clone(), Some(&mut times), |item, work| {
            let start = Instant::now();
            let outcome = cancellation.check().and_then(|()| work());
            let end = Instant::now();
            lock(&spans[item.thread_id])[item.step]
                .get_or_insert(start..start)
                .end = end;
            _ = chunks[item.step][item.chunk].set((end - start).as_secs_f32());
            outcome
        })?;
        let timed = calls.zip(times).enumerate().map(|(index, (call, time))| {
            let step = self.step(call);
            let output = &self.binding.buffers[self.step(call).output().buffer];
            let born = output
                .offset
                .filter(|_| output.life.start == call)
                .map(|offset| (offset..offset + output.bytes, output.life.len()));
            let flops = self.binding.calls[call].job.work().flops;
            let len = |buffer: usize| self.binding.buffers[buffer].bytes;
            StepTime {
                spans: spans
                    .iter()
                    .enumerate()
                    .filter_map(|(thread_id, spans)| Some((thread_id, lock(spans)[index].clone()?)))
                    .collect(),
                chunks: chunks[index]
                    .iter()
                    .flat_map(OnceLock::get)
                    .copied()
                    .collect(),
                overlaps: schedule[index].overlaps,
                temporaries: born.into_iter().collect(),
                ..StepTime::of(self.segment, step, sizes, len, flops, time)
            }
        });
        Ok(timed.collect())
    }

    /// `around` is given each chunk, whose step counts from the first of `calls`, and its work.
    fn run_around(
        &mut self,
        calls: Range<usize>,
        times: Option<&mut Vec<Range<Instant>>>,
        around: impl Fn(WorkItem, &dyn Fn() -> Result<(), RunError>) -> Result<(), RunError> + Sync,
    ) -> Result<(), RunError> {
        let memory = RunMemory {
            binding: self.binding,
            starts: self.starts,
            workspace: self.workspace,
        };
        let first = calls.start;
        let result = run_steps(
            &self.binding.schedule[calls],
            self.binding.threads,
            times,
            |step, chunks| memory.streamed_weights(first + step, chunks),
            |item| around(item, &|| memory.run_chunk(first, item)),
        );
        result.map_err(|(step, error)| error.at(&origin(self.step(first + step))))
    }

    /// Whether the output of `call`, which was the last to run, holds NaN.
    pub fn gave_nan(&self, call: usize, sizes: &Sizes) -> bool {
        let buffer = self.step(call).output().buffer;
        // SAFETY: the buffer has this size, and no call is running.
        let written = unsafe {
            std::slice::from_raw_parts(
                self.starts[buffer].at(0),
                self.binding.buffers[buffer].bytes,
            )
        };
        has_nan(self.segment, self.step(call), sizes, written)
    }
}

/// What the threads of a launch share.
struct RunMemory<'a> {
    binding: &'a Binding,
    starts: &'a [Address],
    workspace: Address,
}

impl<'a> RunMemory<'a> {
    /// The weights that `chunks` of `call` will read from front to back, if any.
    fn streamed_weights(&self, call: usize, chunks: Range<usize>) -> &'a [u8] {
        let call = &self.binding.calls[call];
        let StepJob::Kernel(job) = &call.job else {
            return &[];
        };
        let Some((operand, bytes)) = job.streamed(chunks) else {
            return &[];
        };
        let (index, offset) = call.operands[operand];
        let buffer = &self.binding.buffers[index];
        if buffer.is_written || buffer.offset.is_some() {
            return &[];
        }
        // SAFETY: the buffer has this size, and nothing writes it during the run.
        let whole = unsafe { std::slice::from_raw_parts(self.starts[index].at(0), buffer.bytes) };
        whole
            .get(offset..)
            .and_then(|operand| operand.get(bytes))
            .unwrap_or_default()
    }

    /// Runs an item that `run_steps` has handed out, for the calls from `first` on.
    fn run_chunk(&self, first: usize, item: WorkItem) -> Result<(), RunError> {
        let binding = self.binding;
        let call = &binding.calls[first + item.step];
        let mut pointers = Pointers::NULL;
        for (pointer, &(buffer, offset)) in pointers.0.iter_mut().zip(&call.operands) {
            *pointer = self.starts[buffer].at(offset);
        }
        let scratch = self
            .workspace
            .at(binding.temporaries + item.thread_id * binding.scratch);
        // SAFETY: `Binding::new` checked that each layout lies within its buffer and that no input
        // is overwritten too early; the memory has the buffers' sizes, and temporaries that are
        // alive together do not overlap. `run_steps` hands out each chunk once, gives no two
        // threads one id, and runs calls together only if neither writes what the other uses.
        unsafe {
            match &call.job {
                StepJob::Kernel(job) if item.resumes => {
                    job.resume(item.chunk, &pointers, scratch)?
                }
                StepJob::Kernel(job) => job.run(item.chunk, &pointers, scratch)?,
                StepJob::Communication(job) => job.run(&pointers, scratch)?,
            }
        }
        Ok(())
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
