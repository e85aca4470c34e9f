//! What the runtime needs of a GPU, and state that stays on one.

use std::any::Any;
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use schwann_compiler::Backend;
use schwann_ir::{EvalError, Sizes};
use schwann_plan::Segment;

use crate::Limits;

/// A GPU. Any number of models and threads may share it.
pub trait Device: Send + Sync {
    /// For people, such as `gpu:0 NVIDIA L4`.
    fn name(&self) -> String;

    /// The back end that makes plans for this device.
    fn backend(&self) -> &dyn Backend;

    /// Whether it multiplies `float16` faster than `float32`.
    fn has_tensor_cores(&self) -> bool;

    /// Memory that holds zeros.
    fn allocate(&self, len: usize) -> Result<Arc<dyn Allocation>, EvalError>;

    /// Compiles the shaders of `segment`, and takes the `contents` of those of its buffers that
    /// never change.
    fn load(
        &self,
        segment: &Segment,
        contents: &[Option<Bytes>],
    ) -> Result<Box<dyn Loaded>, EvalError>;
}

/// Memory of a device.
pub trait Allocation: Any + Send + Sync {
    /// Replaces its start.
    fn write(&self, bytes: &[u8]) -> Result<(), EvalError>;

    /// Copies its start.
    fn read(&self, bytes: &mut [u8]) -> Result<(), EvalError>;

    /// Copies `len` bytes from the first of each pair of offsets to the second, in order. All are
    /// multiples of four.
    fn copy_within(&self, pairs: &[[usize; 2]], len: usize) -> Result<(), EvalError>;
}

/// A segment on a device.
pub trait Loaded: Send + Sync {
    /// Runs `segment`, from which this was made, and gives its arithmetic in matrix products. There
    /// is one of `buffers` for each of its own, with its size in bytes.
    fn run(
        &self,
        segment: &Segment,
        sizes: &Sizes,
        buffers: &mut [(usize, Access)],
        watch: Watch,
    ) -> Result<u64, EvalError>;
}

/// Where one buffer of a segment is in one run.
pub enum Access<'a> {
    /// The device's concern: a temporary, or contents that it was given.
    Own,
    /// It comes from the host.
    Upload(&'a [u8]),
    /// It goes to the host.
    Download(&'a mut [u8]),
    /// It is and stays on the device.
    Resident(Arc<dyn Allocation>),
}

/// What a device looks out for during a run.
pub struct Watch<'a> {
    /// When to stop waiting.
    pub limits: Limits<'a>,
    /// Receives every step.
    pub times: Option<&'a mut Vec<Dispatch>>,
    /// Is shown, after each step, its index and the buffer that it wrote.
    pub inspect: Option<&'a Inspect<'a>>,
}

/// One step of a timed run.
pub struct Dispatch {
    /// Its index in the segment.
    pub step: usize,
    /// The way in which it was computed.
    pub kernel: String,
    /// Its arithmetic in matrix products.
    pub flops: u64,
    /// When it ran, by the device's clock.
    pub time: Range<Instant>,
}

/// See [`Watch::inspect`].
pub type Inspect<'a> = dyn Fn(usize, &[u8]) -> Result<(), EvalError> + 'a;

/// The copy that a device has of some state. It moves only when the other side needs it.
#[derive(Default)]
pub struct Mirror {
    copy: Option<Arc<dyn Allocation>>,
    latest: Latest,
}

/// Who has the latest contents.
#[derive(Clone, Copy, Default, PartialEq)]
enum Latest {
    #[default]
    Host,
    Device,
    Both,
}

impl Mirror {
    /// For memory that holds only zeros, which are then never sent.
    pub fn of_zeros() -> Self {
        Self {
            copy: None,
            latest: Latest::Both,
        }
    }

    /// Brings the `host`'s memory up to date.
    pub fn fetch(&mut self, host: &mut [u8]) -> Result<(), EvalError> {
        if let Some(copy) = self.copy.as_ref().filter(|_| self.latest == Latest::Device) {
            copy.read(host)?;
            self.latest = Latest::Both;
        }
        Ok(())
    }

    /// Notes that the host has changed its memory, which was up to date.
    pub fn outdate(&mut self) {
        self.latest = Latest::Host;
    }

    /// Follows such a [copy](Allocation::copy_within) that the host has made.
    pub fn copy_within(&mut self, pairs: &[[usize; 2]], len: usize) -> Result<(), EvalError> {
        self.copy
            .iter()
            .try_for_each(|copy| copy.copy_within(pairs, len))
    }

    /// The copy, up to date, for a segment that `writes` it or not.
    pub(crate) fn on(
        &mut self,
        device: &dyn Device,
        host: &[u8],
        writes: bool,
    ) -> Result<Arc<dyn Allocation>, EvalError> {
        let copy = self
            .copy
            .clone()
            .map_or_else(|| device.allocate(host.len()), Ok)?;
        if self.latest == Latest::Host {
            copy.write(host)?;
            self.latest = Latest::Both;
        }
        if writes {
            self.latest = Latest::Device;
        }
        Ok(self.copy.insert(copy).clone())
    }
}
