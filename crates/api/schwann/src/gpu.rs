//! Opens a GPU.

use std::sync::{Arc, Once};

use schwann_cuda::nvidia;
use schwann_runtime::Device;

use crate::ErrorKind;
use crate::error::Cause;
use crate::log::Log;
use crate::options::GpuChoice;

pub(crate) fn open(choice: GpuChoice) -> Result<Arc<dyn Device>, Cause> {
    match choice {
        GpuChoice::Best => open_best(),
        GpuChoice::Cuda(index) => schwann_cuda::open(index).map_err(|error| match error {
            nvidia::Error::NoSuchCard { .. } => Cause::of_kind(ErrorKind::Option, error),
            _ => Cause::of_kind(ErrorKind::System, error),
        }),
        GpuChoice::Wgpu(index) => schwann_wgpu::open(Some(index)).map_err(|error| match error {
            schwann_wgpu::Error::NoSuchGpu { .. } => Cause::of_kind(ErrorKind::Option, error),
            _ => Cause::of_kind(ErrorKind::System, error),
        }),
    }
}

fn open_best() -> Result<Arc<dyn Device>, Cause> {
    static REPORTED: Once = Once::new();

    let cuda = usable_cuda_card().and_then(|index| index.map(schwann_cuda::open).transpose());
    let obstacle = match cuda {
        Ok(Some(device)) => return Ok(device),
        Ok(None) => {
            let device = schwann_wgpu::open(None);
            return device.map_err(|error| Cause::of_kind(ErrorKind::System, error));
        }
        Err(obstacle) => obstacle,
    };
    let device = schwann_wgpu::open(None).map_err(|error| {
        let message = format!("CUDA cannot be used: {obstacle}. Without it, {error}");
        Cause::of_kind(ErrorKind::System, message)
    })?;
    let log = Log::from_environment()?;
    let message = format!("running on {} without CUDA: {obstacle}", device.name());
    REPORTED.call_once(|| match obstacle {
        // Nothing can be done about that.
        nvidia::Error::CardTooOld { .. } => log.info(message),
        _ => log.warn(message),
    });
    Ok(device)
}

/// The first card on which CUDA can run any model, or what keeps it from all of them. `None` if the
/// machine shows no NVIDIA card.
pub(crate) fn usable_cuda_card() -> Result<Option<usize>, nvidia::Error> {
    let cards = match nvidia::cards() {
        Err(nvidia::Error::NoDriver { .. }) => return Ok(None),
        cards => cards?,
    };
    let new_enough = cards.iter().find(|card| card.check_capability().is_ok());
    let Some(card) = new_enough.or(cards.first()) else {
        return Ok(None);
    };
    card.check_capability()?;
    nvidia::load_libraries()?;
    Ok(Some(card.index))
}
