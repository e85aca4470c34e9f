//! Streams, with the events that order them and the graphs that are captured from them.

use std::ffi::c_void;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;
use std::{mem, ptr};

use cudarc::driver::sys::{self, CUevent_flags, CUlaunchAttributeID, CUresult};
use parking_lot::Mutex;

use super::library::{DRIVER, Handle, call, status};
use super::{Context, Error, Function};

/// The shape of a kernel's launch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LaunchConfig {
    /// The blocks in the grid. With none, nothing is launched.
    pub blocks: u32,
    /// The threads in a block.
    pub threads: u32,
    /// The dynamic shared memory of a block.
    pub shared_bytes: u32,
    /// Whether the kernel may start before the one ahead of it has ended, by programmatic dependent
    /// launch. It must then wait for that kernel itself. Cards before sm_90 never overlap kernels.
    pub overlaps: bool,
}

/// A queue of work for the card. Methods that add work return before it has run.
pub struct Stream {
    context: Arc<Context>,
    handle: Handle<sys::CUstream>,
    is_owned: bool,
}

impl Stream {
    /// Creates a stream that does not synchronize with the default stream.
    pub fn new(context: &Arc<Context>) -> Result<Self, Error> {
        let _current = context.enter()?;
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        let mut handle = ptr::null_mut();
        // SAFETY: the pointer is to a local.
        unsafe { call!(DRIVER, cuStreamCreate(&mut handle, flags)) }?;
        Ok(Self {
            context: context.clone(),
            handle: Handle(handle),
            is_owned: true,
        })
    }

    /// Wraps another library's stream. 0 is the default stream, which cannot be captured.
    ///
    /// # Safety
    /// `handle` must be a `CUstream` of this context that outlives the result.
    pub unsafe fn borrowed(context: &Arc<Context>, handle: usize) -> Self {
        Self {
            context: context.clone(),
            handle: Handle(ptr::with_exposed_provenance_mut(handle)),
            is_owned: false,
        }
    }

    /// The stream's `CUstream`, for another library.
    pub fn handle(&self) -> usize {
        self.handle.0.expose_provenance()
    }

    /// Copies `len` bytes from the host to the card.
    ///
    /// # Safety
    /// Both ranges must be valid until the copy has run. Memory that is not pinned has been read
    /// when this returns, except during a capture.
    pub unsafe fn upload(&self, to: u64, from: *const u8, len: usize) -> Result<(), Error> {
        let from = from.cast();
        // SAFETY: the caller vouches for the ranges.
        self.unless_empty(len, |stream| unsafe {
            call!(DRIVER, cuMemcpyHtoDAsync_v2(to, from, len, stream))
        })
    }

    /// Copies `len` bytes from the card to the host.
    ///
    /// # Safety
    /// Both ranges must be valid, and the host must leave `to` alone, until the copy has run.
    pub unsafe fn download(&self, to: *mut u8, from: u64, len: usize) -> Result<(), Error> {
        let to = to.cast();
        // SAFETY: the caller vouches for the ranges.
        self.unless_empty(len, |stream| unsafe {
            call!(DRIVER, cuMemcpyDtoHAsync_v2(to, from, len, stream))
        })
    }

    /// Copies `len` bytes on the card.
    ///
    /// # Safety
    /// The ranges must not overlap, and must be valid until the copy has run.
    pub unsafe fn copy(&self, to: u64, from: u64, len: usize) -> Result<(), Error> {
        // SAFETY: the caller vouches for the ranges.
        self.unless_empty(len, |stream| unsafe {
            call!(DRIVER, cuMemcpyDtoDAsync_v2(to, from, len, stream))
        })
    }

    /// Sets `len` bytes on the card to zero.
    ///
    /// # Safety
    /// The range must be valid until it has been written.
    pub unsafe fn zero(&self, to: u64, len: usize) -> Result<(), Error> {
        // SAFETY: the caller vouches for the range.
        self.unless_empty(len, |stream| unsafe {
            call!(DRIVER, cuMemsetD8Async(to, 0, len, stream))
        })
    }

    /// Launches a kernel whose only parameter is a struct with the bytes of `argument`.
    ///
    /// # Safety
    /// `argument` must be as long as that struct, with its padding. The memory that the kernel uses
    /// must be valid until the kernel has run.
    pub unsafe fn launch(
        &self,
        function: &Function,
        config: &LaunchConfig,
        argument: &[u8],
    ) -> Result<(), Error> {
        let mut overlap = sys::CUlaunchAttribute {
            id: CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
            pad: [0; 4],
            // SAFETY: the union's padding member is plain bytes.
            value: unsafe { mem::zeroed() },
        };
        overlap.value.programmaticStreamSerializationAllowed = 1;
        let overlaps = config.overlaps && self.context.card().capability >= (9, 0);
        let launch = sys::CUlaunchConfig {
            gridDimX: config.blocks,
            gridDimY: 1,
            gridDimZ: 1,
            blockDimX: config.threads,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: config.shared_bytes,
            hStream: self.handle.0,
            attrs: &mut overlap,
            numAttrs: overlaps.into(),
        };
        let mut parameters = [argument.as_ptr().cast_mut().cast::<c_void>()];
        let parameters = parameters.as_mut_ptr();
        let kernel = function.handle.0;
        // SAFETY: the driver copies the parameter before it returns, and the caller vouches for it.
        self.unless_empty(config.blocks as usize, |_| unsafe {
            call!(
                DRIVER,
                cuLaunchKernelEx(&launch, kernel, parameters, ptr::null_mut())
            )
        })
    }

    fn unless_empty(
        &self,
        len: usize,
        enqueue: impl FnOnce(sys::CUstream) -> Result<(), Error>,
    ) -> Result<(), Error> {
        if len == 0 {
            return Ok(());
        }
        let _current = self.context.enter()?;
        enqueue(self.handle.0)
    }

    /// Makes `event` stand for the work that is in the stream now.
    pub fn record(&self, event: &Event) -> Result<(), Error> {
        let _current = self.context.enter()?;
        // SAFETY: both handles are alive.
        unsafe { call!(DRIVER, cuEventRecord(event.handle.0, self.handle.0)) }
    }

    /// Makes later work in this stream wait for the work that `event` stands for now.
    pub fn wait_for(&self, event: &Event) -> Result<(), Error> {
        let _current = self.context.enter()?;
        // SAFETY: both handles are alive.
        unsafe { call!(DRIVER, cuStreamWaitEvent(self.handle.0, event.handle.0, 0)) }
    }

    /// Whether all work in the stream has ended.
    pub fn is_idle(&self) -> Result<bool, Error> {
        let _current = self.context.enter()?;
        // SAFETY: the handle is alive.
        let status = unsafe { status!(DRIVER, cuStreamQuery(self.handle.0)) }?;
        is_ready("cuStreamQuery", status)
    }

    /// Waits until all work in the stream has ended.
    pub fn synchronize(&self) -> Result<(), Error> {
        let _current = self.context.enter()?;
        // SAFETY: the handle is alive.
        unsafe { call!(DRIVER, cuStreamSynchronize(self.handle.0)) }
    }

    /// Whether work that is added now would go into a graph.
    pub fn is_capturing(&self) -> Result<bool, Error> {
        let _current = self.context.enter()?;
        let none = sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        let mut status = none;
        // SAFETY: the handle is alive, and the pointer is to a local.
        unsafe { call!(DRIVER, cuStreamIsCapturing(self.handle.0, &mut status)) }?;
        Ok(status != none)
    }

    /// Makes a graph of the work that `enqueue` adds to this stream, and runs none of it.
    ///
    /// Meanwhile no thread may wait for this stream, or add other work to it. Other streams are not
    /// affected, and any thread may allocate. The capture fails if a thread waits for the whole
    /// card, as `torch.cuda.synchronize` does; the stream can then be used as before.
    pub fn capture(&self, enqueue: impl FnOnce() -> Result<(), Error>) -> Result<Graph, Error> {
        let _current = self.context.enter()?;
        let stream = self.handle.0;
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the handle is alive.
        unsafe { call!(DRIVER, cuStreamBeginCapture_v2(stream, mode)) }?;
        let enqueued = panic::catch_unwind(AssertUnwindSafe(enqueue));
        let mut graph = ptr::null_mut();
        // SAFETY: the pointer is to a local. It stays null if the capture has been invalidated.
        let ended = unsafe { call!(DRIVER, cuStreamEndCapture(stream, &mut graph)) };
        let instantiated = enqueued.map(|enqueued| {
            enqueued.and(ended)?;
            let mut handle = ptr::null_mut();
            // SAFETY: the capture has given a graph.
            unsafe { call!(DRIVER, cuGraphInstantiateWithFlags(&mut handle, graph, 0)) }?;
            Ok(Graph {
                context: self.context.clone(),
                handle: Mutex::new(Handle(handle)),
            })
        });
        if !graph.is_null() {
            // SAFETY: an instance does not need the graph that it was made from.
            _ = unsafe { call!(DRIVER, cuGraphDestroy(graph)) };
        }
        instantiated.unwrap_or_else(|payload| panic::resume_unwind(payload))
    }

    /// Adds the work of `graph` to this stream.
    ///
    /// # Safety
    /// The memory that the captured work uses must be valid until that work has run.
    pub unsafe fn replay(&self, graph: &Graph) -> Result<(), Error> {
        let _current = self.context.enter()?;
        let graph = graph.handle.lock();
        // SAFETY: both handles are alive, and the caller vouches for the memory.
        unsafe { call!(DRIVER, cuGraphLaunch(graph.0, self.handle.0)) }
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        if self.is_owned {
            // SAFETY: the stream is owned. The driver lets its work end first.
            let destroy = || unsafe { call!(DRIVER, cuStreamDestroy_v2(self.handle.0)) };
            self.context.release(destroy);
        }
    }
}

fn is_ready(function: &'static str, status: u32) -> Result<bool, Error> {
    if status == CUresult::CUDA_ERROR_NOT_READY as u32 {
        return Ok(false);
    }
    DRIVER.check(function, status).map(|()| true)
}

/// Captured work, which is ready to be replayed.
pub struct Graph {
    context: Arc<Context>,
    /// The driver does not synchronize calls on a graph.
    handle: Mutex<Handle<sys::CUgraphExec>>,
}

impl Drop for Graph {
    fn drop(&mut self) {
        let handle = self.handle.get_mut().0;
        // SAFETY: the graph is owned. The driver lets its replays end first.
        let destroy = || unsafe { call!(DRIVER, cuGraphExecDestroy(handle)) };
        self.context.release(destroy);
    }
}

/// A point in a stream. One that has never been recorded counts as done.
pub struct Event {
    context: Arc<Context>,
    handle: Handle<sys::CUevent>,
}

impl Event {
    /// Creates an event. Only with `timing`, which makes it slower, does it note when it is done.
    pub fn new(context: &Arc<Context>, timing: bool) -> Result<Self, Error> {
        let _current = context.enter()?;
        let flags = if timing {
            CUevent_flags::CU_EVENT_DEFAULT
        } else {
            CUevent_flags::CU_EVENT_DISABLE_TIMING
        };
        let mut handle = ptr::null_mut();
        // SAFETY: the pointer is to a local.
        unsafe { call!(DRIVER, cuEventCreate(&mut handle, flags as u32)) }?;
        Ok(Self {
            context: context.clone(),
            handle: Handle(handle),
        })
    }

    /// Waits until the work before the event has ended.
    pub fn synchronize(&self) -> Result<(), Error> {
        let _current = self.context.enter()?;
        // SAFETY: the handle is alive.
        unsafe { call!(DRIVER, cuEventSynchronize(self.handle.0)) }
    }

    /// Whether the work before the event has ended.
    pub fn is_done(&self) -> Result<bool, Error> {
        let _current = self.context.enter()?;
        // SAFETY: the handle is alive.
        let status = unsafe { status!(DRIVER, cuEventQuery(self.handle.0)) }?;
        is_ready("cuEventQuery", status)
    }

    /// The time on the card from `earlier` to this event. Both must have timing, and be done.
    pub fn seconds_since(&self, earlier: &Event) -> Result<f64, Error> {
        let _current = self.context.enter()?;
        let start = earlier.handle.0;
        let end = self.handle.0;
        let mut milliseconds = 0.0;
        // SAFETY: both handles are alive, and the pointer is to a local.
        unsafe { call!(DRIVER, cuEventElapsedTime_v2(&mut milliseconds, start, end)) }?;
        Ok(f64::from(milliseconds) / 1000.0)
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the event is owned. The driver keeps it for as long as a stream needs it.
        let destroy = || unsafe { call!(DRIVER, cuEventDestroy_v2(self.handle.0)) };
        self.context.release(destroy);
    }
}
