//! What the runtime needs of an accelerator. A GPU back end implements these traits.

use std::any::Any;
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use schwann_compiler::Backend;
use schwann_ir::Sizes;
use schwann_plan::Segment;

use crate::store::zeroed;
use crate::{Cancellation, RunError};

/// An accelerator. Any number of models and threads may share it.
pub trait Device: Send + Sync {
    /// The name for people, such as `gpu:0 NVIDIA L4`.
    fn name(&self) -> String;

    /// The back end that makes plans for this device.
    fn backend(&self) -> &dyn Backend;

    /// The device's number in CUDA, if it is driven through CUDA.
    fn cuda_ordinal(&self) -> Option<usize> {
        None
    }

    /// How much memory the device has, if its driver tells.
    fn memory(&self) -> Option<DeviceMemory> {
        None
    }

    /// Allocates `len` bytes of zeros on the device.
    fn allocate(&self, len: usize) -> Result<Arc<dyn Allocation>, RunError>;

    /// Allocates `len` bytes with any contents. Each run does so for the values that pass between
    /// its segments.
    fn allocate_uninit(&self, len: usize) -> Result<Arc<dyn Allocation>, RunError> {
        self.allocate(len)
    }

    /// Lets runs use memory that another library has allocated on this device.
    ///
    /// # Safety
    ///
    /// The fields of `memory` must be as they are documented.
    #[allow(unsafe_code)]
    unsafe fn wrap(&self, _memory: ForeignMemory) -> Result<Arc<dyn Allocation>, RunError> {
        Err(RunError::Device(format!(
            "`{}` cannot use another library's memory; move the tensor to the CPU first",
            self.name()
        )))
    }

    /// Compiles the kernels of `segment`. `constants` has the memory of each of its buffers that
    /// never changes.
    fn load(
        &self,
        segment: &Segment,
        constants: &[Option<Arc<dyn Allocation>>],
    ) -> Result<Box<dyn DeviceSegment>, RunError>;
}

/// The memory of a device, in bytes.
#[derive(Clone, Copy, Debug)]
pub struct DeviceMemory {
    /// What no process uses.
    pub free: usize,
    /// All of it.
    pub total: usize,
}

/// Memory on a device that belongs to another library, such as PyTorch.
pub struct ForeignMemory {
    /// The address on the device, which is a multiple of [`ForeignMemory::ALIGNMENT`].
    pub address: usize,
    /// The number of bytes there.
    pub len: usize,
    /// The driver's handle of the stream on which the library works with the memory. Transfers are
    /// ordered on that stream.
    pub stream: usize,
    /// Keeps the memory allocated. Work on `stream` may still be pending when it is dropped.
    pub owner: Box<dyn Any + Send + Sync>,
}

impl ForeignMemory {
    /// Kernels load this many bytes at once.
    pub const ALIGNMENT: usize = 16;
}

/// Memory on a device. A transfer follows all earlier runs, and has finished with the host's bytes
/// when it returns.
pub trait Allocation: Any + Send + Sync {
    /// The size in bytes.
    fn size(&self) -> usize;

    /// The address on the device, if the device has addresses.
    fn address(&self) -> Option<usize> {
        None
    }

    /// Uploads `bytes` to the start of the memory.
    fn write(&self, bytes: &[u8]) -> Result<(), RunError>;

    /// Downloads the memory from `offset` on into `bytes`.
    fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<(), RunError>;

    /// Copies the first `len` bytes of `source`, which is on the same device, to the start of the
    /// memory. By default they pass through the host.
    fn copy_from(&self, source: &dyn Allocation, len: usize) -> Result<(), RunError> {
        let mut bytes = zeroed(len)?;
        source.read(0, &mut bytes)?;
        self.write(&bytes)
    }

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
    /// The device manages it: it is a temporary, or one of the constants of [`Device::load`].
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
    /// The driver's handle of the caller's stream. The segment follows the work that is queued on
    /// it, and precedes the work that is queued later. A run that downloads nothing need then not
    /// wait for the device.
    pub stream: Option<usize>,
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
