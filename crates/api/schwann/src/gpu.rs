//! Opens a GPU.

use std::sync::Arc;

use schwann_cuda::nvidia;
use schwann_runtime::Device;

use crate::ErrorKind;
use crate::error::Cause;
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

/// wgpu's best adapter. Many machines with an NVIDIA card have CUDA but no Vulkan.
fn open_best() -> Result<Arc<dyn Device>, Cause> {
    schwann_wgpu::open(None).map_err(|error| {
        let message = match usable_cuda_card() {
            Ok(None) => error.to_string(),
            Ok(Some(index)) => format!("{error}. Or use the device `cuda:{index}`"),
            Err(obstacle) => format!("{error}. Nor can CUDA be used: {obstacle}"),
        };
        Cause::of_kind(ErrorKind::System, message)
    })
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
