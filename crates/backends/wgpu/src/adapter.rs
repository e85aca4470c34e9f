//! Finds GPUs, and opens them.

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock, Weak};

use parking_lot::Mutex;
use schwann_gpu::shaders::TensorCores;
use schwann_runtime::Device;
use serde::Serialize;
use wgpu::{CooperativeMatrixProperties, CooperativeScalarType, DeviceType, Features};

use crate::backend::Capabilities;
use crate::device::{Gpu, Handle};

/// A GPU, as one driver offers it.
#[derive(Clone, Debug, Serialize)]
pub struct Adapter {
    /// The number in `gpu:0`.
    pub index: usize,
    /// The name that the driver reports.
    pub name: String,
    /// `discrete`, `integrated`, `virtual`, `other` or `software`.
    pub kind: &'static str,
    /// `vulkan`, `metal` or `dx12`.
    pub api: &'static str,
    /// The name and version of the driver.
    pub driver: String,
    /// Whether the GPU multiplies `float16` in cooperative matrices.
    pub tensor_cores: bool,
}

/// Why a GPU cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// There is no adapter.
    #[error("no GPU was found; {DRIVER_ADVICE}, or use the device `cpu`")]
    NoGpu,
    /// Every adapter is emulated on the CPU.
    #[error(
        "no GPU was found, only `{}`, which emulates one on the CPU; {DRIVER_ADVICE}, or use the device `cpu`, or `gpu:{}` if you mean to test on that",
        .0.name, .0.index
    )]
    OnlySoftware(Adapter),
    /// No adapter has the requested number.
    #[error("there is no `gpu:{index}`; the last is `gpu:{last}`, and `schwann ls` lists them")]
    NoSuchGpu {
        /// The requested number.
        index: usize,
        /// The highest number.
        last: usize,
    },
    /// The driver refused.
    #[error("cannot open `{name}`: {problem}; update its driver, or use another device")]
    Refused {
        /// The name of the adapter.
        name: String,
        /// The driver's message.
        problem: String,
    },
    /// Drivers do not survive a fork.
    #[error("{FORKED}")]
    Forked,
}

const DRIVER_ADVICE: &str = if cfg!(target_os = "linux") {
    "install its Vulkan driver and `libvulkan1` (in a container with an NVIDIA GPU, also `libegl1` and `libxext6`, and add `graphics` to `NVIDIA_DRIVER_CAPABILITIES`)"
} else {
    "install its driver"
};

pub(crate) const FORKED: &str = "a GPU cannot be used in a process that was forked after it was opened; spawn the process instead";

/// Makes a GPU behave like a lesser one, so that one machine can test the paths of others.
#[derive(Clone, Copy, Debug, Default)]
pub struct Restrictions {
    /// No cooperative matrices, and no `int64`.
    pub is_basic: bool,
    /// The most bytes in one binding.
    pub binding_len: Option<usize>,
    /// How often to double the driver's bound on the size of subgroups, as if it were loose.
    pub subgroup_doublings: u32,
    /// The rows and columns of the only cooperative matrices to use.
    pub fragment: Option<u32>,
    /// The most work in one submission, in floating-point operations or their equivalent.
    pub submission_work: Option<u64>,
}

const TENSOR_CORE_FEATURES: Features = Features::EXPERIMENTAL_COOPERATIVE_MATRIX
    .union(Features::SHADER_F16)
    .union(Features::SUBGROUP);

/// The tensor cores of `adapter`. wgpu accepts shapes that the driver lacks, so only the
/// driver's list counts.
fn tensor_cores_of(adapter: &wgpu::Adapter, restrictions: Restrictions) -> Option<TensorCores> {
    /// The shared memory that the cooperative matmul needs.
    const WORKGROUP_BYTES: u32 = 27 << 10;
    // The kernel is right on lavapipe, and wrong on an H100, the only real GPU that has run it.
    // Until the cause is known, no real GPU gets it.
    let is_real = adapter.get_info().device_type != DeviceType::Cpu;
    if is_real || restrictions.is_basic || is_before_vulkan_1_3(adapter) {
        return None;
    }
    // WGSL has no other shapes.
    let suits = |shape: &CooperativeMatrixProperties| {
        (shape.ab_type, shape.cr_type) == (CooperativeScalarType::F16, CooperativeScalarType::F32)
            && matches!(
                [shape.m_size, shape.n_size, shape.k_size],
                [8, 8, 8] | [16, 16, 16]
            )
    };
    let fragment = adapter
        .cooperative_matrix_properties()
        .into_iter()
        .filter(suits)
        .map(|shape| shape.m_size)
        .filter(|&size| restrictions.fragment.is_none_or(|only| size == only))
        .max()?;
    let largest_subgroup = adapter.get_info().subgroup_max_size << restrictions.subgroup_doublings;
    let limits = adapter.limits();
    let has_room = 4 * largest_subgroup
        <= limits
            .max_compute_workgroup_size_x
            .min(limits.max_compute_invocations_per_workgroup)
        && limits.max_compute_workgroup_storage_size >= WORKGROUP_BYTES;
    (has_room && adapter.features().contains(TENSOR_CORE_FEATURES)).then_some(TensorCores {
        fragment: fragment as usize,
        largest_subgroup: largest_subgroup as usize,
    })
}

/// Cooperative matrices need full subgroups. wgpu does not ask for those, so only SPIR-V 1.6
/// implies them, which it writes from Vulkan 1.3 on.
#[cfg(any(target_os = "linux", windows))]
#[allow(unsafe_code)]
fn is_before_vulkan_1_3(adapter: &wgpu::Adapter) -> bool {
    const VULKAN_1_3: u32 = 1 << 22 | 3 << 12;
    // SAFETY: the driver's handle is only read, and not destroyed.
    let vulkan = unsafe { adapter.as_hal::<wgpu::hal::api::Vulkan>() };
    vulkan
        .is_some_and(|own| own.physical_device_capabilities().properties().api_version < VULKAN_1_3)
}

#[cfg(not(any(target_os = "linux", windows)))]
fn is_before_vulkan_1_3(_adapter: &wgpu::Adapter) -> bool {
    false
}

/// The kinds of adapter and their names, the best first.
const KINDS: [(DeviceType, &str); 5] = [
    (DeviceType::DiscreteGpu, "discrete"),
    (DeviceType::IntegratedGpu, "integrated"),
    (DeviceType::VirtualGpu, "virtual"),
    (DeviceType::Other, "other"),
    (DeviceType::Cpu, SOFTWARE),
];
const SOFTWARE: &str = "software";

/// The id of the process that loaded the drivers, and the adapters that they offer.
static FOUND: LazyLock<(u32, Vec<(Adapter, wgpu::Adapter)>)> = LazyLock::new(|| {
    let mut descriptor = wgpu::InstanceDescriptor::new_without_display_handle();
    descriptor.flags = wgpu::InstanceFlags::empty();
    // A driver would otherwise go on in the host's memory, at a fraction of the speed.
    descriptor.memory_budget_thresholds.for_resource_creation = Some(99);
    let all = pollster::block_on(
        wgpu::Instance::new(descriptor).enumerate_adapters(wgpu::Backends::PRIMARY),
    );
    let of_kind = |(ty, kind)| {
        all.iter()
            .filter(move |own| own.get_info().device_type == ty)
            .map(move |own| (kind, own))
    };
    let described = KINDS
        .into_iter()
        .flat_map(of_kind)
        .enumerate()
        .map(|(index, (kind, own))| {
            let info = own.get_info();
            let tensor_cores = tensor_cores_of(own, Restrictions::default()).is_some();
            let driver = format!("{} {}", info.driver, info.driver_info)
                .trim()
                .into();
            (
                Adapter {
                    index,
                    name: info.name,
                    kind,
                    api: info.backend.to_str(),
                    driver,
                    tensor_cores,
                },
                own.clone(),
            )
        });
    (std::process::id(), described.collect())
});

pub(crate) fn is_forked() -> bool {
    FOUND.0 != std::process::id()
}

/// The adapters of this machine, the best first.
pub fn adapters() -> Vec<Adapter> {
    FOUND.1.iter().map(|(adapter, _)| adapter.clone()).collect()
}

/// Opens adapter `index`, or else the best that is not emulated. All callers that open one adapter
/// share a device.
pub fn open(index: Option<usize>) -> Result<Arc<dyn Device>, Error> {
    static OPENED: Mutex<BTreeMap<usize, Weak<Handle>>> = Mutex::new(BTreeMap::new());
    let index = usable(index)?;
    let mut opened = OPENED.lock();
    let alive = opened
        .get(&index)
        .and_then(Weak::upgrade)
        .filter(|handle| handle.0.check().is_ok());
    let handle = match alive {
        Some(handle) => handle,
        None => Arc::new(Handle(request(index, Restrictions::default())?.into())),
    };
    opened.insert(index, Arc::downgrade(&handle));
    Ok(handle)
}

/// Opens an adapter as [`open`] does, but as an unshared device with `restrictions`.
pub fn open_restricted(
    index: Option<usize>,
    restrictions: Restrictions,
) -> Result<Arc<dyn Device>, Error> {
    Ok(Arc::new(Handle(
        request(usable(index)?, restrictions)?.into(),
    )))
}

fn usable(index: Option<usize>) -> Result<usize, Error> {
    let index = choose(&adapters(), index)?;
    if is_forked() {
        return Err(Error::Forked);
    }
    Ok(index)
}

fn choose(adapters: &[Adapter], index: Option<usize>) -> Result<usize, Error> {
    match (adapters.first().ok_or(Error::NoGpu)?, index) {
        (_, Some(index)) if index >= adapters.len() => Err(Error::NoSuchGpu {
            index,
            last: adapters.len() - 1,
        }),
        (best, None) if best.kind == SOFTWARE => Err(Error::OnlySoftware(best.clone())),
        _ => Ok(index.unwrap_or(0)),
    }
}

#[allow(unsafe_code)]
fn request(index: usize, restrictions: Restrictions) -> Result<Gpu, Error> {
    let (described, adapter) = &FOUND.1[index];
    let tensor_cores = tensor_cores_of(adapter, restrictions);
    let mut wanted = Features::TIMESTAMP_QUERY;
    wanted.set(Features::SHADER_INT64, !restrictions.is_basic);
    wanted.set(TENSOR_CORE_FEATURES, tensor_cores.is_some());
    let descriptor = wgpu::DeviceDescriptor {
        required_features: wanted & adapter.features(),
        required_limits: adapter.limits(),
        // SAFETY: the one experimental feature is used only in the shapes that the driver lists, on
        // workgroup memory.
        experimental_features: unsafe { wgpu::ExperimentalFeatures::enabled() },
        // The default stages in blocks of up to 128 MiB, half of the heap without resizable BAR.
        memory_hints: wgpu::MemoryHints::MemoryUsage,
        ..Default::default()
    };
    let refused = |error: wgpu::RequestDeviceError| Error::Refused {
        name: described.name.clone(),
        problem: error.to_string(),
    };
    let (device, queue) =
        pollster::block_on(adapter.request_device(&descriptor)).map_err(refused)?;
    let capabilities = Capabilities {
        int64: device.features().contains(Features::SHADER_INT64),
        tensor_cores: tensor_cores.is_some(),
    };
    Ok(Gpu::new(
        format!("gpu:{index} {}", described.name),
        device,
        queue,
        capabilities,
        tensor_cores,
        restrictions,
    ))
}

/// An unshared device on the first adapter.
#[cfg(test)]
pub(crate) fn test_gpu() -> Arc<Gpu> {
    let index = usable(Some(0)).expect("without a GPU, run these tests through `scripts/lavapipe`");
    request(index, Restrictions::default()).unwrap().into()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn found(kinds: &[&'static str]) -> Vec<Adapter> {
        let adapter = |(index, &kind)| Adapter {
            index,
            name: format!("{kind} one"),
            kind,
            api: "vulkan",
            driver: String::new(),
            tensor_cores: false,
        };
        kinds.iter().enumerate().map(adapter).collect()
    }

    #[test]
    fn software_is_chosen_only_by_its_number() {
        assert_eq!(choose(&found(&["integrated", SOFTWARE]), None).unwrap(), 0);
        assert_eq!(
            choose(&found(&["integrated", SOFTWARE]), Some(1)).unwrap(),
            1
        );
        assert!(matches!(
            choose(&found(&[SOFTWARE]), None),
            Err(Error::OnlySoftware(_))
        ));
        assert!(matches!(
            choose(&found(&[SOFTWARE]), Some(1)),
            Err(Error::NoSuchGpu { index: 1, last: 0 })
        ));
        assert!(matches!(choose(&[], Some(0)), Err(Error::NoGpu)));
    }
}
