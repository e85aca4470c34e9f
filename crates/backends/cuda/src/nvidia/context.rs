//! The cards, and the primary context of each.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString};
use std::sync::{Arc, OnceLock};
use std::{process, ptr};

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};
use parking_lot::Mutex;

use super::Error;
use super::functions::Modules;
use super::library::{DRIVER, Handle, call, status};

const OLDEST_DRIVER: u32 = 13_000;
const OLDEST_CAPABILITY: (u32, u32) = (8, 0);

/// The process that started the driver.
static OWNER: OnceLock<u32> = OnceLock::new();

/// An NVIDIA GPU.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Card {
    /// The card's number, which is also PyTorch's.
    pub index: usize,
    /// The product's name.
    pub name: String,
    /// The compute capability, major and minor.
    pub capability: (u32, u32),
    /// The number of streaming multiprocessors.
    pub multiprocessors: u32,
    /// The card's memory, in bytes.
    pub total_memory: u64,
    /// The most bytes of shared memory that a block can opt in to.
    pub shared_memory_per_block: u32,
}

impl Card {
    /// Fails if the kernels do not run on this card.
    pub fn check_capability(&self) -> Result<(), Error> {
        if self.capability < OLDEST_CAPABILITY {
            return Err(Error::CardTooOld {
                name: self.name.clone(),
                capability: self.capability,
            });
        }
        Ok(())
    }
}

/// The cards that the driver shows, including those too old to open. This creates no context.
pub fn cards() -> Result<Vec<Card>, Error> {
    (0..start_driver()?).map(describe).collect()
}

/// Starts the driver, and returns the number of cards.
fn start_driver() -> Result<usize, Error> {
    refuse_if_forked()?;
    let mut version = 0;
    // SAFETY: the pointer is to a local. This call is allowed before `cuInit`.
    let asked = unsafe { call!(DRIVER, cuDriverGetVersion(&mut version)) };
    asked.map_err(as_no_driver)?;
    let version = version as u32;
    if version < OLDEST_DRIVER {
        return Err(Error::DriverTooOld { version });
    }
    // SAFETY: `cuInit` may be called any number of times.
    let status = unsafe { status!(DRIVER, cuInit(0)) }?;
    if status == CUresult::CUDA_ERROR_NO_DEVICE as u32 {
        return Ok(0);
    }
    // Another library, such as PyTorch, started the driver in the parent.
    if status == CUresult::CUDA_ERROR_NOT_INITIALIZED as u32 {
        return Err(Error::Forked);
    }
    DRIVER.check("cuInit", status).map_err(as_no_driver)?;
    OWNER.get_or_init(process::id);
    let mut count = 0;
    // SAFETY: the pointer is to a local.
    unsafe { call!(DRIVER, cuDeviceGetCount(&mut count)) }?;
    Ok(count as usize)
}

/// A driver that fails to start is a stub, or does not match its kernel module.
fn as_no_driver(error: Error) -> Error {
    match error {
        Error::Call { status, .. } => Error::NoDriver { cause: status },
        other => other,
    }
}

fn refuse_if_forked() -> Result<(), Error> {
    match OWNER.get() {
        Some(&owner) if owner != process::id() => Err(Error::Forked),
        _ => Ok(()),
    }
}

fn device(index: usize) -> Result<sys::CUdevice, Error> {
    let mut device = 0;
    // SAFETY: the pointer is to a local.
    unsafe { call!(DRIVER, cuDeviceGet(&mut device, index as i32)) }?;
    Ok(device)
}

/// The card's address on the PCI bus, such as `0000:3B:00.0`.
pub(super) fn bus_id(index: usize) -> Result<CString, Error> {
    let device = device(index)?;
    let mut text = [0_u8; 32];
    let len = text.len() as i32;
    // SAFETY: the buffer is as long as is said.
    unsafe {
        call!(
            DRIVER,
            cuDeviceGetPCIBusId(text.as_mut_ptr().cast(), len, device)
        )
    }?;
    Ok(CStr::from_bytes_until_nul(&text).unwrap_or_default().into())
}

fn describe(index: usize) -> Result<Card, Error> {
    let device = device(index)?;
    let attribute = |attribute| {
        let mut value = 0;
        // SAFETY: the pointer is to a local.
        unsafe { call!(DRIVER, cuDeviceGetAttribute(&mut value, attribute, device)) }?;
        Ok::<_, Error>(value as u32)
    };
    let mut name = [0_u8; 256];
    let mut total_memory = 0;
    // SAFETY: the pointers are to locals, and the name's buffer is as long as is said.
    unsafe {
        let len = name.len() as i32;
        call!(
            DRIVER,
            cuDeviceGetName(name.as_mut_ptr().cast(), len, device)
        )?;
        call!(DRIVER, cuDeviceTotalMem_v2(&mut total_memory, device))?;
    }
    let name = CStr::from_bytes_until_nul(&name).unwrap_or_default();
    Ok(Card {
        index,
        name: name.to_string_lossy().into(),
        capability: (
            attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?,
            attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
        ),
        multiprocessors: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
        total_memory: total_memory as u64,
        shared_memory_per_block: attribute(
            Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN,
        )?,
    })
}

/// A card's primary context, which PyTorch shares. A process has one for each card that it has
/// opened, and keeps it with its loaded kernels until it exits.
pub struct Context {
    card: Card,
    handle: Handle<sys::CUcontext>,
    pub(super) modules: Mutex<Modules>,
}

impl Context {
    /// Opens the card with the given index.
    pub fn open(index: usize) -> Result<Arc<Self>, Error> {
        static OPENED: Mutex<BTreeMap<usize, Arc<Context>>> = Mutex::new(BTreeMap::new());

        let count = start_driver()?;
        if index >= count {
            return Err(Error::NoSuchCard { index, count });
        }
        let mut opened = OPENED.lock();
        if let Some(context) = opened.get(&index) {
            return Ok(context.clone());
        }
        let card = describe(index)?;
        card.check_capability()?;
        let device = device(index)?;
        let mut handle = ptr::null_mut();
        // SAFETY: the pointer is to a local.
        let status = unsafe { status!(DRIVER, cuDevicePrimaryCtxRetain(&mut handle, device)) }?;
        if status == CUresult::CUDA_ERROR_DEVICE_UNAVAILABLE as u32 {
            return Err(Error::CardUnavailable { index });
        }
        DRIVER.check("cuDevicePrimaryCtxRetain", status)?;
        let context = Arc::new(Self {
            card,
            handle: Handle(handle),
            modules: Mutex::default(),
        });
        opened.insert(index, context.clone());
        Ok(context)
    }

    /// The card that this context is on.
    pub fn card(&self) -> &Card {
        &self.card
    }

    /// The bytes of the card's memory that no process has allocated.
    pub fn free_memory(&self) -> Result<u64, Error> {
        let _current = self.enter()?;
        let mut free = 0;
        let mut total = 0;
        // SAFETY: the pointers are to locals.
        unsafe { call!(DRIVER, cuMemGetInfo_v2(&mut free, &mut total)) }?;
        Ok(free as u64)
    }

    /// Makes this context the thread's current one, for as long as the result lives.
    pub(super) fn enter(&self) -> Result<Current, Error> {
        refuse_if_forked()?;
        let mut current = ptr::null_mut();
        // SAFETY: the pointer is to a local.
        unsafe { call!(DRIVER, cuCtxGetCurrent(&mut current)) }?;
        let mut previous = None;
        if current != self.handle.0 {
            // SAFETY: the context is never released.
            unsafe { call!(DRIVER, cuCtxSetCurrent(self.handle.0)) }?;
            previous = Some(current);
        }
        Ok(Current { previous })
    }

    /// Runs a destructor in this context. It is skipped in a forked child, and once the driver has
    /// shut down at exit. Its failure is ignored, since nothing could be done about it.
    pub(super) fn release(&self, destroy: impl FnOnce() -> Result<(), Error>) {
        if let Ok(_current) = self.enter() {
            _ = destroy();
        }
    }
}

/// Restores the thread's previous context on drop.
pub(super) struct Current {
    previous: Option<sys::CUcontext>,
}

impl Drop for Current {
    fn drop(&mut self) {
        if let Some(previous) = self.previous {
            // SAFETY: that context, or none, was current on this thread a moment ago.
            _ = unsafe { call!(DRIVER, cuCtxSetCurrent(previous)) };
        }
    }
}
