//! What a caller may ask of one run, besides its outputs.

use std::ops::Range;
use std::time::Instant;

use bytes::Bytes;
use schwann_ir::{Name, Sizes};
use schwann_plan::{Segment, Step, Storage, View};

use crate::binding::locate;
use crate::{DeviceOutputs, Mirror, RunError, Workspaces};

/// The state, memory and checks of one run. The default has none.
#[derive(Default)]
pub struct RunControl<'c, 's> {
    /// The memory for each state of the graph, and then for each variable. A run that fails may
    /// have updated some of it.
    pub state: &'c mut [&'s mut [u8]],
    /// One for each of `state`, which then stays on the device between runs. Without any, it goes
    /// there and back in each.
    pub mirrors: &'c mut [&'s mut Mirror],
    /// For each output, memory to compute it in. That is taken if it is large enough and a kernel
    /// makes the output.
    pub outputs: &'c mut [Option<Box<dyn HostBuffer>>],
    /// The outputs that [`Executable::run_placed`](crate::Executable::run_placed) leaves on the
    /// device.
    pub device_outputs: Option<DeviceOutputs<'c>>,
    /// The caller's [stream](crate::RunHooks::stream), on which the device's work is ordered.
    pub stream: Option<usize>,
    /// Where to keep the temporaries, in place of the executable's own.
    pub workspaces: Option<&'c Workspaces>,
    /// Receives every kernel call.
    pub times: Option<&'c mut Vec<StepTime>>,
    /// When to give up.
    pub cancellation: Cancellation<'c>,
    /// Whether to fail at the first step that gives NaN, which makes the run several times slower.
    pub finds_nan: bool,
}

/// Memory on the host that a run writes: the caller's buffer for an output, or some state.
pub trait HostBuffer: AsRef<[u8]> + AsMut<[u8]> + Send {
    /// Turns the buffer into shared, read-only bytes.
    fn freeze(self: Box<Self>) -> Bytes;
}

impl<T: AsRef<[u8]> + AsMut<[u8]> + Send + 'static> HostBuffer for T {
    fn freeze(self: Box<Self>) -> Bytes {
        Bytes::from_owner(*self)
    }
}

/// When a run gives up. The run checks before each chunk of a kernel.
#[derive(Clone, Copy, Default)]
pub struct Cancellation<'a> {
    /// When the run's time is up.
    pub deadline: Option<Instant>,
    /// Tells whether nobody wants the run's results any more.
    pub is_abandoned: Option<&'a (dyn Fn() -> bool + Sync)>,
}

impl Cancellation<'_> {
    /// Fails if the run should give up.
    #[inline]
    pub fn check(&self) -> Result<(), RunError> {
        let is_late = self
            .deadline
            .is_some_and(|deadline| Instant::now() >= deadline);
        if is_late || self.is_abandoned.is_some_and(|ask| ask()) {
            Err(RunError::Cancelled)
        } else {
            Ok(())
        }
    }
}

/// One call of a kernel or a custom operator in a timed run.
#[derive(Clone, Debug)]
pub struct StepTime {
    /// What was called.
    pub kernel: String,
    /// The shape of the value that it works towards.
    pub shape: Vec<usize>,
    /// The nodes of the source model that it computes.
    pub origins: Vec<Name>,
    /// Its arithmetic in matmuls.
    pub flops: u64,
    /// The stage of the pipeline that ran it.
    pub stage: usize,
    /// The bytes that it must read and write.
    pub bytes: u64,
    /// When it ran.
    pub time: Range<Instant>,
    /// For each thread that took part, when it began and ended.
    pub spans: Vec<(usize, Range<Instant>)>,
    /// The seconds that each of its chunks took on the host.
    pub chunks: Vec<f32>,
    /// Whether it may run beside the step before it, with no barrier between them.
    pub overlaps: bool,
    /// The temporaries that it is the first to write: their ranges in the workspace, and for how
    /// many steps they live.
    pub temporaries: Vec<(Range<usize>, usize)>,
}

impl StepTime {
    /// The record of `step` on one thread. `len` gives the bytes of each buffer.
    ///
    /// Each byte of an operand counts once. Only its indices tell how much of a table or of state a
    /// step touches: a table counts as the output does, and state not at all.
    pub(crate) fn of(
        segment: &Segment,
        step: &Step,
        sizes: &Sizes,
        len: impl Fn(usize) -> usize,
        flops: u64,
        time: Range<Instant>,
    ) -> Self {
        let spanned = |view: &View| {
            let Some((layout, _)) = locate(view, sizes, len(view.buffer)) else {
                return 0;
            };
            let axes = layout
                .shape
                .iter()
                .zip(&layout.strides)
                .filter(|(_, stride)| **stride != 0);
            axes.fold(view.dtype.size(), |bytes, (&len, _)| {
                bytes.saturating_mul(len)
            })
            .min(len(view.buffer))
        };
        let bytes = step
            .operands
            .iter()
            .map(|view| match segment.buffers[view.buffer].storage {
                Storage::State(_) => 0,
                Storage::Weight(_) | Storage::Prepared(_) if flops == 0 => {
                    spanned(view).min(spanned(step.output()))
                }
                _ => spanned(view),
            });
        Self {
            kernel: step.compute.name(),
            shape: step
                .shape
                .iter()
                .filter_map(|dim| Some(dim.eval(sizes)? as usize))
                .collect(),
            origins: step.origins.clone(),
            flops,
            stage: 0,
            bytes: bytes.sum::<usize>() as u64,
            spans: vec![(0, time.clone())],
            time,
            chunks: Vec::new(),
            overlaps: false,
            temporaries: Vec::new(),
        }
    }
}
