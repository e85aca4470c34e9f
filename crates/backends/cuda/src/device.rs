//! A card as the runtime's device.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock, Weak};

use parking_lot::Mutex;
use schwann_compiler::Backend;
use schwann_plan::Segment;
use schwann_runtime::{Allocation, Device, DeviceMemory, DeviceSegment, ForeignMemory, RunError};

use crate::backend::Cuda;
use crate::kernels::Texts;
use crate::memory::{Memory, Pool};
use crate::nvidia::{Blas, Context, Dnn, Error};
use crate::queue::SharedQueue;
use crate::segment::LoadedSegment;

/// Opens the card with the given index. All who have it open share one device.
pub fn open(index: usize) -> Result<Arc<dyn Device>, Error> {
    static OPENED: Mutex<BTreeMap<usize, Weak<CudaDevice>>> = Mutex::new(BTreeMap::new());

    let context = Context::open(index)?;
    let mut opened = OPENED.lock();
    if let Some(device) = opened.get(&index).and_then(Weak::upgrade) {
        return Ok(device);
    }
    let device = Arc::new(CudaDevice(Arc::new(Gpu {
        queue: SharedQueue::new(&context)?,
        pool: Pool::default(),
        texts: Texts::default(),
        blas: OnceLock::new(),
        dnn: OnceLock::new(),
        context,
    })));
    opened.insert(index, Arc::downgrade(&device));
    Ok(device)
}

/// What the segments and the allocations on a card share.
pub(crate) struct Gpu {
    /// It is dropped first, which waits for the work that uses the rest.
    pub queue: SharedQueue,
    pub context: Arc<Context>,
    pub pool: Pool,
    pub texts: Texts,
    blas: OnceLock<Blas>,
    dnn: OnceLock<Dnn>,
}

impl Gpu {
    /// cuBLASLt, which is loaded for the first product that needs it.
    pub fn blas(&self) -> Result<&Blas, Error> {
        get_or_load(&self.blas, || Blas::new(&self.context))
    }

    /// cuDNN, which is loaded for the first convolution that needs it.
    pub fn dnn(&self) -> Result<&Dnn, Error> {
        get_or_load(&self.dnn, || Dnn::new(&self.context))
    }
}

fn get_or_load<T>(
    cell: &OnceLock<T>,
    load: impl FnOnce() -> Result<T, Error>,
) -> Result<&T, Error> {
    if let Some(library) = cell.get() {
        return Ok(library);
    }
    let library = load()?;
    Ok(cell.get_or_init(|| library))
}

impl From<Error> for RunError {
    fn from(error: Error) -> Self {
        Self::Device(error.to_string())
    }
}

struct CudaDevice(Arc<Gpu>);

impl Device for CudaDevice {
    fn name(&self) -> String {
        let card = self.0.context.card();
        format!("cuda:{} {}", card.index, card.name)
    }

    fn backend(&self) -> &dyn Backend {
        &Cuda
    }

    fn cuda_ordinal(&self) -> Option<usize> {
        Some(self.0.context.card().index)
    }

    fn memory(&self) -> Option<DeviceMemory> {
        let context = &self.0.context;
        Some(DeviceMemory {
            free: context.free_memory().ok()? as usize,
            total: context.card().total_memory as usize,
        })
    }

    fn allocate(&self, len: usize) -> Result<Arc<dyn Allocation>, RunError> {
        Ok(Arc::new(Memory::zeroed(&self.0, len)?))
    }

    fn allocate_uninit(&self, len: usize) -> Result<Arc<dyn Allocation>, RunError> {
        Ok(Arc::new(Memory::new(&self.0, len)?))
    }

    #[allow(unsafe_code)]
    unsafe fn wrap(&self, memory: ForeignMemory) -> Result<Arc<dyn Allocation>, RunError> {
        // SAFETY: the caller vouches for the fields.
        Ok(Arc::new(unsafe { Memory::foreign(&self.0, memory) }))
    }

    fn load(
        &self,
        segment: &Segment,
        constants: &[Option<Arc<dyn Allocation>>],
    ) -> Result<Box<dyn DeviceSegment>, RunError> {
        Ok(Box::new(LoadedSegment::new(&self.0, segment, constants)?))
    }
}
