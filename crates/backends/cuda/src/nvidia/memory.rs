//! Memory on the card, and pinned memory on the host.

use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;

use cudarc::driver::sys;

use super::library::{DRIVER, Handle, call};
use super::{Context, Error};

/// An allocation on the card. Work that uses it must have ended before it is dropped.
pub struct DeviceMemory {
    context: Arc<Context>,
    address: u64,
    len: usize,
}

impl DeviceMemory {
    /// Allocates `len` uninitialized bytes, aligned to at least 256.
    pub fn new(context: &Arc<Context>, len: usize) -> Result<Self, Error> {
        let _current = context.enter()?;
        let mut address = 0;
        // SAFETY: the pointer is to a local. The driver refuses a size of 0.
        unsafe { call!(DRIVER, cuMemAlloc_v2(&mut address, len.max(1))) }?;
        Ok(Self {
            context: context.clone(),
            address,
            len,
        })
    }

    /// The address of the first byte.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// The size in bytes.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether the size is 0.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }
}

impl Drop for DeviceMemory {
    fn drop(&mut self) {
        // SAFETY: the allocation is owned, and is freed once.
        let free = || unsafe { call!(DRIVER, cuMemFree_v2(self.address)) };
        self.context.release(free);
    }
}

/// Page-locked memory on the host, which kernels can also read and write. A forked child must not
/// touch it.
pub struct PinnedMemory {
    context: Arc<Context>,
    pointer: Handle<*mut c_void>,
    device_address: u64,
    len: usize,
}

impl PinnedMemory {
    /// Allocates `len` uninitialized bytes.
    pub fn new(context: &Arc<Context>, len: usize) -> Result<Self, Error> {
        let _current = context.enter()?;
        let flags = sys::CU_MEMHOSTALLOC_PORTABLE | sys::CU_MEMHOSTALLOC_DEVICEMAP;
        let mut pointer = ptr::null_mut();
        // SAFETY: the pointer is to a local.
        unsafe { call!(DRIVER, cuMemHostAlloc(&mut pointer, len.max(1), flags)) }?;
        let mut memory = Self {
            context: context.clone(),
            pointer: Handle(pointer),
            device_address: 0,
            len,
        };
        let address = &raw mut memory.device_address;
        // SAFETY: the memory was allocated as mapped.
        unsafe { call!(DRIVER, cuMemHostGetDevicePointer_v2(address, pointer, 0)) }?;
        Ok(memory)
    }

    /// The address of the first byte, for kernels.
    pub fn device_address(&self) -> u64 {
        self.device_address
    }

    /// The address of the first byte, for the host.
    pub fn as_ptr(&self) -> *mut u8 {
        self.pointer.0.cast()
    }

    /// The size in bytes.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether the size is 0.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }
}

impl Drop for PinnedMemory {
    fn drop(&mut self) {
        // SAFETY: the allocation is owned, and is freed once.
        let free = || unsafe { call!(DRIVER, cuMemFreeHost(self.pointer.0)) };
        self.context.release(free);
    }
}
