//! The one place where kernels are launched: a binding with the memory of one run.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::Mutex;
use std::time::Instant;

use schwann_ir::{EvalError, Sizes};
use schwann_plan::{Segment, Step};
use smallvec::SmallVec;

use crate::binding::{Binding, BoundBuffer, Call, has_nan, misfit, origin};
use crate::kernel::Pointers;
use crate::memory::ALIGNMENT;
use crate::thread_pool::{WorkItem, run_steps};
use crate::{Limits, StepTime, lock};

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
        drive: impl FnOnce(&mut Launch) -> Result<(), EvalError>,
    ) -> Result<(), EvalError> {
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
            starts.push(Address(start(pair).ok_or_else(misfit)?));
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
    pub fn run(&mut self, calls: Range<usize>, limits: &Limits) -> Result<(), EvalError> {
        self.run_around(calls, None, |_, _, work| {
            limits.check().and_then(|()| work())
        })
    }

    /// Runs `calls` and times each. The stage of each time is left at 0.
    pub fn run_timed(
        &mut self,
        calls: Range<usize>,
        limits: &Limits,
        sizes: &Sizes,
    ) -> Result<Vec<StepTime>, EvalError> {
        // For each thread, its span in each call.
        let spans: Vec<_> = (0..self.binding.threads)
            .map(|_| Mutex::new(vec![None::<Range<Instant>>; calls.len()]))
            .collect();
        let mut times = Vec::new();
        self.run_around(calls.clone(), Some(&mut times), |call, thread_id, work| {
            let start = Instant::now();
            let outcome = limits.check().and_then(|()| work());
            lock(&spans[thread_id])[call]
                .get_or_insert(start..start)
                .end = Instant::now();
            outcome
        })?;
        let timed = calls.zip(times).enumerate().map(|(place, (call, time))| {
            let step = self.step(call);
            let output = &self.binding.buffers[self.step(call).operands[0].buffer];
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
                    .filter_map(|(thread_id, spans)| Some((thread_id, lock(spans)[place].clone()?)))
                    .collect(),
                temporaries: born.into_iter().collect(),
                ..StepTime::of(self.segment, step, sizes, len, flops, time)
            }
        });
        Ok(timed.collect())
    }

    /// `around` is given the place of a call among `calls`, a thread id, and the work of one chunk.
    fn run_around(
        &mut self,
        calls: Range<usize>,
        times: Option<&mut Vec<Range<Instant>>>,
        around: impl Fn(usize, usize, &dyn Fn() -> Result<(), EvalError>) -> Result<(), EvalError>
        + Sync,
    ) -> Result<(), EvalError> {
        let Self {
            binding,
            starts,
            workspace,
            ..
        } = *self;
        let first = calls.start;
        let schedule = &binding.schedule[calls.clone()];
        let calls = &binding.calls[calls];
        let weights = |call: usize, chunks: Range<usize>| {
            let Call { job, operands, .. } = &calls[call];
            let streamed = job.streamed(chunks).and_then(|(operand, bytes)| {
                let (index, offset) = operands[operand];
                let buffer = Some(&binding.buffers[index])
                    .filter(|buffer| !buffer.is_written && buffer.offset.is_none())?;
                // SAFETY: the buffer has this size, and nothing writes it during the run.
                let whole =
                    unsafe { std::slice::from_raw_parts(starts[index].at(0), buffer.bytes) };
                whole.get(offset..)?.get(bytes)
            });
            streamed.unwrap_or_default()
        };
        let result = run_steps(
            schedule,
            binding.threads,
            times,
            weights,
            |WorkItem {
                 step: place,
                 chunk,
                 thread_id,
                 resumes,
             }| {
                let call = &calls[place];
                let mut pointers = Pointers::NULL;
                for (pointer, &(buffer, offset)) in pointers.0.iter_mut().zip(&call.operands) {
                    *pointer = starts[buffer].at(offset);
                }
                // SAFETY: `Binding::new` checked that each layout lies within its buffer and that
                // no input is overwritten too early; the memory has the buffers' sizes, and
                // temporaries that are alive together do not overlap. `run_steps` runs each chunk
                // once, no two threads with one id, and calls together only if neither writes what
                // the other uses.
                let work = || unsafe {
                    let scratch = workspace.at(binding.temporaries + thread_id * binding.scratch);
                    if resumes {
                        call.job.resume(chunk, &pointers, scratch)
                    } else {
                        call.job.run(chunk, &pointers, scratch)
                    }
                };
                around(place, thread_id, &work)
            },
        );
        result.map_err(|(call, error)| error.at(&origin(self.step(first + call))))
    }

    /// Whether the output of `call`, which was the last to run, holds NaN.
    pub fn gave_nan(&self, call: usize, sizes: &Sizes) -> bool {
        let buffer = self.step(call).operands[0].buffer;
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
