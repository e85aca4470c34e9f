//! What a caller may ask of one run, besides its outputs.

use std::ops::Range;
use std::time::Instant;

use bytes::Bytes;
use schwann_ir::{EvalError, Name, Sizes};
use schwann_plan::{Segment, Step, Storage, View};

use crate::binding::locate;
use crate::{Mirror, Workspaces};

/// By default, nothing.
#[derive(Default)]
pub struct Control<'c, 's> {
    /// The memory for each state of the graph, and then for each variable. A run that fails may
    /// have updated some of it.
    pub state: &'c mut [&'s mut [u8]],
    /// One for each of `state`, which then stays on a GPU between runs. Without any, it goes there
    /// and back in each.
    pub mirrors: &'c mut [&'s mut Mirror],
    /// For each output, memory to compute it in. That is taken if it is large enough and a kernel
    /// makes the output.
    pub outputs: &'c mut [Option<Box<dyn Lent>>],
    /// Where to keep the temporaries, in place of the executable's own.
    pub workspaces: Option<&'c Workspaces>,
    /// Receives every kernel call.
    pub times: Option<&'c mut Vec<StepTime>>,
    /// When to give up.
    pub limits: Limits<'c>,
    /// Whether to fail at the first step that gives NaN, which makes the run several times slower.
    pub finds_nan: bool,
}

/// Memory of the caller's.
pub trait Lent: AsRef<[u8]> + AsMut<[u8]> + Send {
    /// Shares it, for reading only.
    fn freeze(self: Box<Self>) -> Bytes;
}

impl<T: AsRef<[u8]> + AsMut<[u8]> + Send + 'static> Lent for T {
    fn freeze(self: Box<Self>) -> Bytes {
        Bytes::from_owner(*self)
    }
}

/// When a run gives up. It looks before each chunk of a kernel.
#[derive(Clone, Copy, Default)]
pub struct Limits<'a> {
    /// When its time is up.
    pub deadline: Option<Instant>,
    /// Tells whether nobody wants its results any more.
    pub is_abandoned: Option<&'a (dyn Fn() -> bool + Sync)>,
}

impl Limits<'_> {
    /// Fails if it is time to.
    #[inline]
    pub fn check(&self) -> Result<(), EvalError> {
        let is_late = self
            .deadline
            .is_some_and(|deadline| Instant::now() >= deadline);
        if is_late || self.is_abandoned.is_some_and(|ask| ask()) {
            Err(EvalError::Stopped)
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
    /// Its arithmetic in matrix products.
    pub flops: u64,
    /// The stage of the pipeline that ran it.
    pub stage: usize,
    /// What it must read and write.
    pub bytes: u64,
    /// When it ran.
    pub time: Range<Instant>,
    /// For each seat that took part, when it began and ended.
    pub spans: Vec<(usize, Range<Instant>)>,
    /// The temporaries that it is the first to write: their places in the workspace, and for how
    /// many steps they live.
    pub temporaries: Vec<(Range<usize>, usize)>,
}

impl StepTime {
    /// That of `step` on one seat. `len` gives the bytes of each buffer.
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
                    spanned(view).min(spanned(&step.operands[0]))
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
            temporaries: Vec::new(),
        }
    }
}
