//! An open GPU, and how its failures become errors.

use std::cell::Cell;
use std::panic::{self, AssertUnwindSafe};
use std::sync::{Arc, Once, OnceLock, mpsc};
use std::time::Duration;

use parking_lot::Mutex;
use schwann_compiler::Backend;
use schwann_gpu::shaders::TensorCores;
use schwann_plan::Segment;
use schwann_runtime::{Allocation, Cancellation, Device, DeviceSegment, RunError};

use crate::adapter::{FORKED, Restrictions, is_forked};
use crate::backend::Capabilities;
use crate::memory::Memory;
use crate::pipeline::Pipelines;
use crate::pool::Pool;
use crate::queue::Queue;
use crate::segment::LoadedSegment;

/// A desktop resets a GPU whose submission takes too long: Windows after two seconds. This is half
/// a second at 100 GFLOPS, and still a millisecond at 50 TFLOPS, which hides the cost of submitting.
const SUBMISSION_WORK: u64 = 50_000_000_000;

pub(crate) struct Gpu {
    pub name: String,
    pub device: wgpu::Device,
    pub queue: Queue,
    pub capabilities: Capabilities,
    pub tensor_cores: Option<TensorCores>,
    pub limits: wgpu::Limits,
    /// The most bytes in one binding. It is a power of two.
    pub part_len: usize,
    /// The most work in one submission, in floating-point operations or their equivalent.
    pub submission_work: u64,
    pub pipelines: Pipelines,
    pub pool: Pool,
    copy_scratch: Mutex<Option<wgpu::Buffer>>,
    /// The driver's reason, once the device is lost.
    lost: Arc<OnceLock<String>>,
}

impl Gpu {
    pub fn new(
        name: String,
        device: wgpu::Device,
        queue: wgpu::Queue,
        capabilities: Capabilities,
        tensor_cores: Option<TensorCores>,
        restrictions: Restrictions,
    ) -> Self {
        let lost = Arc::new(OnceLock::new());
        let limits = device.limits();
        let reason = lost.clone();
        device.set_device_lost_callback(move |_, message| _ = reason.set(message));
        let largest = limits
            .max_storage_buffer_binding_size
            .min(limits.max_buffer_size)
            .min(1 << 31) as usize;
        let binding_len = restrictions.binding_len;
        let part_len = 1 << binding_len.map_or(largest, |len| len.min(largest)).ilog2();

        Self {
            name,
            device,
            queue: Queue::new(queue),
            capabilities,
            tensor_cores,
            limits,
            part_len,
            submission_work: restrictions.submission_work.unwrap_or(SUBMISSION_WORK),
            pipelines: Pipelines::default(),
            pool: Pool::default(),
            copy_scratch: Mutex::default(),
            lost,
        }
    }

    /// An error whose message is the device's name and then `problem`.
    pub fn error(&self, problem: impl std::fmt::Display) -> RunError {
        RunError::Device(format!("`{}` {problem}", self.name))
    }

    pub fn out_of_memory(&self) -> RunError {
        self.error("has too little free memory; use smaller inputs, narrower `weights` or fewer `cache_tokens`, or the device `cpu`")
    }

    /// Fails if the device is lost, or the process has been forked.
    pub fn check(&self) -> Result<(), RunError> {
        match self.lost.get() {
            _ if is_forked() => Err(RunError::Device(FORKED.into())),
            Some(reason) => Err(self.error(format_args!(
                "was lost{}: its driver was reset, or a run took too long for it; load the model again",
                if reason.is_empty() { String::new() } else { format!(" ({reason})") }
            ))),
            None => Ok(()),
        }
    }

    /// Does `work`, and fails with the cause of whatever goes wrong in it. Every call of wgpu goes
    /// through here.
    pub fn guarded<T>(&self, work: impl FnOnce() -> Result<T, RunError>) -> Result<T, RunError> {
        use wgpu::ErrorFilter::{Internal, OutOfMemory, Validation};
        self.check()?;
        let scopes =
            [Validation, Internal, OutOfMemory].map(|filter| self.device.push_error_scope(filter));
        let outcome = work();
        let errors: Vec<_> = scopes
            .into_iter()
            .rev()
            .filter_map(|scope| pollster::block_on(scope.pop()))
            .collect();
        if !errors.is_empty() || outcome.is_err() {
            // A loss is announced only to whoever polls.
            _ = self.poll(wgpu::PollType::Poll);
        }
        self.check()?;
        match (errors.first(), outcome) {
            (Some(wgpu::Error::OutOfMemory { .. }), _) => Err(self.out_of_memory()),
            (_, Err(error)) if error == self.out_of_memory() => Err(error),
            (Some(error), _) => Err(self.error(format_args!(
                "has refused its work, which is a bug of schwann or the driver: {error}"
            ))),
            (None, outcome) => outcome,
        }
    }

    /// Polls the device, and returns `false` if the wait timed out.
    ///
    /// wgpu panics if the device is lost meanwhile. That is no bug, so it is caught, and kept from
    /// the process's panic hook.
    fn poll(&self, how: wgpu::PollType) -> Result<bool, RunError> {
        thread_local!(static IS_POLLING: Cell<bool> = const { Cell::new(false) });
        static HOOK: Once = Once::new();
        HOOK.call_once(|| {
            let usual = panic::take_hook();
            panic::set_hook(Box::new(move |panic| {
                if !IS_POLLING.get() {
                    usual(panic);
                }
            }));
        });
        IS_POLLING.set(true);
        let outcome = panic::catch_unwind(AssertUnwindSafe(|| self.device.poll(how)));
        IS_POLLING.set(false);
        if outcome.is_err() {
            self.lost.get_or_init(String::new);
        }
        self.check()
            .map(|()| !matches!(outcome, Ok(Err(wgpu::PollError::Timeout))))
    }

    pub fn buffer(&self, len: usize, usage: wgpu::BufferUsages) -> wgpu::Buffer {
        // A binding cannot be empty.
        let size = len.max(1).next_multiple_of(16) as u64;
        self.device.create_buffer(&wgpu::BufferDescriptor {
            label: None,
            size,
            usage,
            mapped_at_creation: false,
        })
    }

    /// A buffer that the GPU copies into and the host maps for reading.
    pub fn readback_buffer(&self, len: usize) -> wgpu::Buffer {
        self.buffer(
            len,
            wgpu::BufferUsages::MAP_READ | wgpu::BufferUsages::COPY_DST,
        )
    }

    /// A buffer of at least `len` bytes that copies pass through.
    pub fn copy_scratch(&self, len: usize) -> Result<wgpu::Buffer, RunError> {
        let mut kept = self.copy_scratch.lock();
        if let Some(buffer) = kept.as_ref().filter(|buffer| buffer.size() >= len as u64) {
            return Ok(buffer.clone());
        }
        let usage = wgpu::BufferUsages::COPY_SRC | wgpu::BufferUsages::COPY_DST;
        let buffer = self.guarded(|| Ok(self.buffer(len, usage)))?;
        Ok(kept.insert(buffer).clone())
    }

    pub fn encoder(&self) -> wgpu::CommandEncoder {
        self.device.create_command_encoder(&Default::default())
    }

    /// Submits `encoder`, waits for it, and calls `read` with the mapped `readbacks`. After an
    /// error those buffers must not be reused.
    pub fn submit_and_wait<T>(
        &self,
        encoder: wgpu::CommandEncoder,
        readbacks: &[&wgpu::Buffer],
        cancellation: &Cancellation,
        read: impl FnOnce(&[wgpu::BufferView]) -> T,
    ) -> Result<T, RunError> {
        /// How often cancellation is checked.
        const POLL_INTERVAL: Duration = Duration::from_millis(20);
        let submission = self
            .queue
            .submit(encoder)
            .ok_or_else(|| self.error("has taken no work"))?;
        let (sender, mapped) = mpsc::channel();
        for readback in readbacks {
            let sender = sender.clone();
            readback.map_async(wgpu::MapMode::Read, .., move |outcome| {
                _ = sender.send(outcome)
            });
        }
        drop(sender);
        let wait = || wgpu::PollType::Wait {
            submission_index: Some(submission.clone()),
            timeout: Some(POLL_INTERVAL),
        };
        while !self.poll(wait())? {
            cancellation.check()?;
        }
        let unreadable =
            |error: &dyn std::error::Error| self.error(format_args!("gave no results: {error}"));
        // Another thread may be the one that polled, and still be calling back.
        loop {
            match mapped.recv_timeout(POLL_INTERVAL) {
                Ok(outcome) => outcome.map_err(|error| unreadable(&error))?,
                Err(mpsc::RecvTimeoutError::Disconnected) => break,
                Err(mpsc::RecvTimeoutError::Timeout) => _ = self.poll(wgpu::PollType::Poll)?,
            }
        }
        let views = readbacks
            .iter()
            .map(|readback| readback.get_mapped_range(..))
            .collect::<Result<Vec<_>, _>>();
        let result = read(&views.map_err(|error| unreadable(&error))?);
        for readback in readbacks.iter() {
            readback.unmap();
        }
        Ok(result)
    }
}

/// A GPU as a [`Device`] of the runtime.
pub(crate) struct Handle(pub Arc<Gpu>);

impl Device for Handle {
    fn name(&self) -> String {
        self.0.name.clone()
    }

    fn backend(&self) -> &dyn Backend {
        &self.0.capabilities
    }

    fn allocate(&self, len: usize) -> Result<Arc<dyn Allocation>, RunError> {
        Ok(Memory::new(&self.0, len)?)
    }

    fn allocate_uninit(&self, len: usize) -> Result<Arc<dyn Allocation>, RunError> {
        Ok(self.0.pool.allocate(&self.0, len)?)
    }

    fn load(
        &self,
        segment: &Segment,
        constants: &[Option<Arc<dyn Allocation>>],
    ) -> Result<Box<dyn DeviceSegment>, RunError> {
        Ok(Box::new(self.0.guarded(|| {
            LoadedSegment::new(&self.0, segment, constants)
        })?))
    }
}
