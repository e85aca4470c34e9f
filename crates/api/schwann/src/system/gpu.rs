//! Lists the GPUs.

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

/// The GPUs of this machine, the best first. The first call loads their drivers.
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
