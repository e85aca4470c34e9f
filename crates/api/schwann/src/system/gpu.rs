//! Lists the GPUs.

use schwann_cuda::nvidia;
use serde::Serialize;

/// A GPU, as one driver offers it.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Gpu {
    /// The `N` of the [device](crate::Options::device) `gpu:N`.
    pub index: usize,
    /// What its driver calls it.
    pub name: String,
    /// `discrete`, `integrated`, `virtual`, `other` or `software`.
    pub kind: &'static str,
    /// `vulkan`, `metal` or `dx12`.
    pub api: &'static str,
    /// The driver's name and version.
    pub driver: String,
    /// Whether it multiplies `float16` matrices on tensor cores.
    pub tensor_cores: bool,
}

/// The GPUs that Vulkan, Metal or DirectX 12 offer, the best first. The first call loads their
/// drivers.
pub fn gpus() -> Vec<Gpu> {
    schwann_wgpu::adapters()
        .into_iter()
        .map(|adapter| Gpu {
            index: adapter.index,
            name: adapter.name,
            kind: adapter.kind,
            api: adapter.api,
            driver: adapter.driver,
            tensor_cores: adapter.tensor_cores,
        })
        .collect()
}

/// An NVIDIA GPU as CUDA offers it, with what all processes together use of it.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct CudaCard {
    /// The `N` of the [device](crate::Options::device) `cuda:N`, which is also PyTorch's number.
    pub index: usize,
    /// What the driver calls it.
    pub name: String,
    /// Its compute capability, major and minor.
    pub capability: (u32, u32),
    /// Its memory.
    pub total_bytes: u64,
    /// The part of that which is allocated, if the driver tells.
    pub used_bytes: Option<u64>,
    /// The share of the last second or less in which it ran a kernel, if the driver tells.
    pub utilization: Option<f64>,
}

/// The cards that NVIDIA's driver shows, as they are now. The first call loads the driver, but none
/// takes memory on a card.
pub fn cuda_cards() -> Vec<CudaCard> {
    let cards = nvidia::cards().unwrap_or_default().into_iter();
    let described = cards.map(|card| {
        let usage = card.usage();
        CudaCard {
            index: card.index,
            name: card.name,
            capability: card.capability,
            total_bytes: card.total_memory,
            used_bytes: usage.memory,
            utilization: usage.utilization,
        }
    });
    described.collect()
}

/// Why CUDA cannot be used although NVIDIA's driver is installed, with the remedy.
/// This loads NVIDIA's libraries.
pub fn cuda_obstacle() -> Option<String> {
    let obstacle = crate::gpu::usable_cuda_card().err()?;
    Some(obstacle.to_string())
}
