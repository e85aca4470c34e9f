//! Asks NVML, which comes with the driver, how busy a card is. Unlike CUDA, it tells without a
//! context, which would itself take memory on the card.

use std::ffi::{c_char, c_void};
use std::ptr;
use std::sync::OnceLock;

use super::Card;
use super::context::bus_id;
use super::library::Library;

static NVML: Library = Library::new(
    ["libnvidia-ml.so.1", "nvml.dll"],
    &[],
    |function, status| NVML.failed_call("nvmlErrorString", function, status),
);

/// What all processes together use of a card. A figure is missing where NVML is, and where it does
/// not tell, as for a card that is partitioned with MIG.
#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    /// The bytes of memory that are allocated.
    pub memory: Option<u64>,
    /// The share of NVML's last period, of up to a second, in which a kernel ran.
    pub utilization: Option<f64>,
}

type Device = *mut c_void;

/// `nvmlMemory_t`
#[repr(C)]
#[derive(Default)]
struct Memory {
    total: u64,
    free: u64,
    used: u64,
}

/// `nvmlUtilization_t`, in percent.
#[repr(C)]
#[derive(Default)]
struct Utilization {
    gpu: u32,
    memory: u32,
}

impl Card {
    /// How much of the card is in use now.
    pub fn usage(&self) -> Usage {
        let Some(device) = find(self) else {
            return Usage::default();
        };
        // SAFETY: the handle is NVML's, and each type is the one that its function fills.
        let (memory, rates) = unsafe {
            (
                query::<Memory>("nvmlDeviceGetMemoryInfo", device),
                query::<Utilization>("nvmlDeviceGetUtilizationRates", device),
            )
        };
        Usage {
            memory: memory.map(|memory| memory.used),
            utilization: rates.map(|rates| f64::from(rates.gpu) / 100.0),
        }
    }
}

/// NVML's handle of `card`. It numbers the cards differently, and ignores `CUDA_VISIBLE_DEVICES`.
fn find(card: &Card) -> Option<Device> {
    type Init = unsafe extern "C" fn() -> u32;
    type Find = unsafe extern "C" fn(*const c_char, *mut Device) -> u32;
    static IS_STARTED: OnceLock<bool> = OnceLock::new();

    let library = NVML.load().ok()?;
    let bus_id = bus_id(card.index).ok()?;
    let mut device = ptr::null_mut();
    // SAFETY: the types are those of nvml.h, and the pointers are to a C string and a local.
    unsafe {
        let init = library.function::<Init>("nvmlInit_v2")?;
        let find = library.function::<Find>("nvmlDeviceGetHandleByPciBusId_v2")?;
        let is_started = *IS_STARTED.get_or_init(|| init() == 0);
        (is_started && find(bus_id.as_ptr(), &mut device) == 0).then_some(device)
    }
}

/// # Safety
/// `device` must be a handle of NVML's, and `function` must take one and a pointer to a `T`.
unsafe fn query<T: Default>(function: &str, device: Device) -> Option<T> {
    let library = NVML.load().ok()?;
    let mut answer = T::default();
    // SAFETY: the caller vouches for the signature and the handle.
    let status = unsafe {
        let function = library.function::<unsafe extern "C" fn(Device, *mut T) -> u32>(function)?;
        function(device, &mut answer)
    };
    (status == 0).then_some(answer)
}
