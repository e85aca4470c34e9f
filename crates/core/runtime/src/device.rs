//! What the runtime needs of an accelerator. A GPU back end implements these traits.

use std::any::Any;
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use schwann_compiler::Backend;
use schwann_ir::Sizes;
use schwann_plan::Segment;

use crate::{Cancellation, RunError};

/// An accelerator. Any number of models and threads may share it.
pub trait Device: Send + Sync {
    /// The name for people, such as `gpu:0 NVIDIA L4`.
    fn name(&self) -> String;

    /// The back end that makes plans for this device.
    fn backend(&self) -> &dyn Backend;

    /// Whether the device multiplies `float16` faster than `float32`.
    fn has_tensor_cores(&self) -> bool;

    /// Allocates `len` bytes of zeros on the device.
    fn allocate(&self, len: usize) -> Result<Arc<dyn Allocation>, RunError>;

    /// Compiles the kernels of `segment`, and uploads the `contents` of those of its buffers that
    /// never change.
    fn load(
        &self,
        segment: &Segment,
        contents: &[Option<Bytes>],
    ) -> Result<Box<dyn DeviceSegment>, RunError>;
}

/// Memory on a device.
pub trait Allocation: Any + Send + Sync {
    /// Uploads `bytes` to the start of the memory.
    fn write(&self, bytes: &[u8]) -> Result<(), RunError>;

    /// Downloads the start of the memory into `bytes`.
    fn read(&self, bytes: &mut [u8]) -> Result<(), RunError>;

    /// Copies `len` bytes from the first of each pair of offsets to the second, in order. All are
    /// multiples of four.
    fn copy_within(&self, pairs: &[[usize; 2]], len: usize) -> Result<(), RunError>;
}

/// A segment that has been loaded onto a device.
pub trait DeviceSegment: Send + Sync {
    /// Runs `segment`, from which this was made, with one of `buffers` for each of its own. Returns
    /// the arithmetic in its matmuls.
    fn run(
        &self,
        segment: &Segment,
        sizes: &Sizes,
        buffers: &mut [DeviceBuffer],
        hooks: RunHooks,
    ) -> Result<u64, RunError>;
}

/// One buffer of a segment, in one run.
pub struct DeviceBuffer<'a> {
    /// The size in bytes.
    pub len: usize,
    /// Where the contents come from or go.
    pub access: Access<'a>,
}

/// Where the contents of a [`DeviceBuffer`] come from or go.
pub enum Access<'a> {
    /// The device manages it: it is a temporary, or was uploaded when the segment was loaded.
    Internal,
    /// It comes from the host.
    Upload(&'a [u8]),
    /// It goes to the host.
    Download(&'a mut [u8]),
    /// It is and stays on the device.
    Resident(Arc<dyn Allocation>),
}

/// What a device checks and records during a run.
pub struct RunHooks<'a> {
    /// When to stop waiting.
    pub cancellation: Cancellation<'a>,
    /// Receives the time of every step.
    pub times: Option<&'a mut Vec<Dispatch>>,
    /// Is called after each step.
    pub inspect: Option<&'a Inspector<'a>>,
}

/// One step of a timed run.
pub struct Dispatch {
    /// The step's index in the segment.
    pub step: usize,
    /// The kernel that computed it.
    pub kernel: String,
    /// The arithmetic in its matmuls.
    pub flops: u64,
    /// When it ran, by the device's clock.
    pub time: Range<Instant>,
}

/// Is given the index of a step and the whole buffer that the step has written.
pub type Inspector<'a> = dyn Fn(usize, &[u8]) -> Result<(), RunError> + 'a;
