//! Convolutions, by cuDNN's graph API.

mod descriptor;
mod graph;

use std::sync::Arc;
use std::{fmt, mem, ptr};

use cudarc::cudnn::sys::cudnnBackendAttributeName_t::*;
use cudarc::cudnn::sys::cudnnBackendDescriptorType_t::*;
use cudarc::cudnn::sys::{
    self, cudnnBackendBehaviorNote_t as BehaviorNote, cudnnBackendHeurMode_t as Heuristic,
    cudnnBackendNumericalNote_t as NumericalNote, cudnnStatus_t,
};
use parking_lot::Mutex;
use schwann_ir::DType;

use self::descriptor::{Descriptor, Descriptors, Link};
use super::blas::CUBLASLT;
use super::library::{Handle, Library, call, device_pointer};
use super::nvrtc::NVRTC;
use super::plans::PlanCache;
use super::{Context, Error, Stream};

// cuDNN finds its own sub-libraries, which lie beside it.
pub(super) static CUDNN: Library = Library::new(
    ["libcudnn.so.9", "cudnn64_9.dll"],
    &[],
    |function, status| {
        if status == cudnnStatus_t::CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED as u32 {
            return Error::OutOfMemory;
        }
        if status == cudnnStatus_t::CUDNN_STATUS_SUBLIBRARY_LOADING_FAILED as u32 {
            return Error::MissingLibrary {
                file: "a sub-library of cuDNN",
                cause: format!("in {function}"),
            };
        }
        if status == cudnnStatus_t::CUDNN_STATUS_SUBLIBRARY_VERSION_MISMATCH as u32 {
            return Error::MissingLibrary {
                file: "a sub-library of cuDNN",
                cause: "the search path has one of another version".into(),
            };
        }
        CUDNN.failed_call("cudnnGetErrorString", function, status)
    },
);

/// `output = relu(convolve(input, filters) + bias + residual)` in two dimensions, summed in `f32`.
///
/// All tensors are dense, with their channels last. The filters are `[output_channels, height,
/// width, input_channels / groups]`. Pairs are for the height and then the width.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Convolution {
    /// The number of images.
    pub batches: usize,
    /// The input's channels, in all groups together.
    pub input_channels: usize,
    /// The output's channels, in all groups together.
    pub output_channels: usize,
    /// The number of groups, which divides both numbers of channels.
    pub groups: usize,
    /// The size of an input image, without its padding.
    pub input_size: [usize; 2],
    /// The size of a filter.
    pub filter_size: [usize; 2],
    /// The distance between two windows.
    pub strides: [usize; 2],
    /// The distance between two taps of a filter.
    pub dilations: [usize; 2],
    /// The zeros above and to the left of the input.
    pub padding_before: [usize; 2],
    /// The zeros below and to the right of the input.
    pub padding_after: [usize; 2],
    /// The type of the input and the filters: `F32`, `BF16` or `F16`.
    pub operand_type: DType,
    /// The type of the output, the bias and the residual.
    pub output_type: DType,
    /// Whether `F32` operands may be rounded to TF32.
    pub tf32: bool,
    /// Whether each output channel has a bias.
    pub bias: bool,
    /// Whether a tensor of the output's shape is added.
    pub residual: bool,
    /// Whether negative results become zero.
    pub relu: bool,
    /// A power of two that divides the address of each tensor. Tensor cores need 16.
    pub alignment: u32,
}

impl Convolution {
    /// The size of an output image. `None` if any tensor is empty.
    pub fn output_size(&self) -> Option<[usize; 2]> {
        let counts = [
            self.batches,
            self.input_channels,
            self.output_channels,
            self.groups,
        ];
        if counts.contains(&0) || self.input_size.contains(&0) {
            return None;
        }
        let along = |axis: usize| {
            let padded =
                self.padding_before[axis] + self.input_size[axis] + self.padding_after[axis];
            let window = self.filter_size[axis].checked_sub(1)? * self.dilations[axis] + 1;
            Some(
                padded
                    .checked_sub(window)?
                    .checked_div(self.strides[axis])?
                    + 1,
            )
        };
        Some([along(0)?, along(1)?])
    }

    /// Whether an engine with this numerical note repeats its results, and is as exact as promised.
    fn allows(&self, note: u32) -> bool {
        if note == NumericalNote::CUDNN_NUMERICAL_NOTE_TENSOR_CORE as u32 {
            return self.tf32 || self.operand_type != DType::F32;
        }
        let refused = [
            NumericalNote::CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC,
            NumericalNote::CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS,
            NumericalNote::CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION,
            NumericalNote::CUDNN_NUMERICAL_NOTE_FFT,
            NumericalNote::CUDNN_NUMERICAL_NOTE_WINOGRAD,
        ];
        !refused.map(|refused| refused as u32).contains(&note)
    }
}

/// Where a convolution's tensors are on the card.
#[derive(Clone, Copy, Debug)]
pub struct ConvolutionAddresses {
    /// The input.
    pub input: u64,
    /// The filters.
    pub filters: u64,
    /// The output.
    pub output: u64,
    /// The bias. It is ignored if the convolution has none.
    pub bias: u64,
    /// The residual. It is ignored if the convolution has none.
    pub residual: u64,
    /// [`ConvolutionPlan::workspace_bytes`] of scratch memory, aligned to 256.
    pub workspace: u64,
}

/// A convolution with its engine chosen. Clones share it. A graph that has captured the plan may
/// use a kernel that the plan owns, so keep the plan for as long as the graph.
#[derive(Clone)]
pub struct ConvolutionPlan(Arc<Plan>);

struct Plan {
    context: Arc<Context>,
    convolution: Convolution,
    engine: Engine,
    workspace_bytes: usize,
    execution: Handle<sys::cudnnBackendDescriptor_t>,
    /// Owns `execution`, and all that it links to.
    descriptors: Descriptors,
}

impl ConvolutionPlan {
    /// The size of the workspace that a launch needs.
    pub fn workspace_bytes(&self) -> usize {
        self.0.workspace_bytes
    }
}

/// Names the engine, as cuDNN's log does.
impl fmt::Display for ConvolutionPlan {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "eng{}", self.0.engine.index)?;
        if self.0.engine.needs_compiling {
            formatter.write_str(", compiled at run time")?;
        }
        Ok(())
    }
}

impl Drop for Plan {
    fn drop(&mut self) {
        let descriptors = mem::take(&mut self.descriptors);
        // Dropping a plan may unload its kernel.
        match self.context.enter() {
            Ok(_current) => drop(descriptors),
            Err(_) => mem::forget(descriptors),
        }
    }
}

#[derive(Clone, Copy)]
struct Engine {
    index: i64,
    needs_compiling: bool,
}

/// cuDNN on one card.
pub struct Dnn {
    context: Arc<Context>,
    /// A handle has one stream, and serves one thread at a time.
    handle: Mutex<Handle<sys::cudnnHandle_t>>,
    plans: PlanCache<Convolution, ConvolutionPlan>,
}

impl Dnn {
    /// Loads cuDNN.
    pub fn new(context: &Arc<Context>) -> Result<Self, Error> {
        let _current = context.enter()?;
        // cuDNN asks for these by name, and may not look where they are.
        CUBLASLT.load()?;
        NVRTC.load()?;
        let mut handle = ptr::null_mut();
        // SAFETY: the pointer is to a local.
        unsafe { call!(CUDNN, cudnnCreate(&mut handle)) }?;
        Ok(Self {
            context: context.clone(),
            handle: Mutex::new(Handle(handle)),
            plans: PlanCache::new(),
        })
    }

    /// Takes the first deterministic engine of cuDNN's heuristic, and prefers those that need no
    /// compiling. `None` if the convolution is empty, or cuDNN has no engine for it.
    pub fn plan(&self, convolution: &Convolution) -> Result<Option<ConvolutionPlan>, Error> {
        self.plans
            .get_or_make(convolution, || self.make_plan(convolution))
    }

    fn make_plan(&self, convolution: &Convolution) -> Result<Option<ConvolutionPlan>, Error> {
        /// Some engines ask for gigabytes, to lay out all windows.
        const MOST_WORKSPACE_BYTES: i64 = 1 << 30;
        let _current = self.context.enter()?;
        let handle = self.handle.lock();
        let mut descriptors = Descriptors::default();
        let Some(graph) = graph::build(handle.0, convolution, &mut descriptors)? else {
            return Ok(None);
        };
        for heuristic in [
            Heuristic::CUDNN_HEUR_MODE_A,
            Heuristic::CUDNN_HEUR_MODE_FALLBACK,
        ] {
            for (engine, config) in candidates(convolution, graph, heuristic, &mut descriptors)? {
                let execution = Descriptor::new(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR)?
                    .set(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, &[config.link()])?
                    .set(CUDNN_ATTR_EXECUTION_PLAN_HANDLE, &[handle.0])?
                    .finalize_if_supported()?;
                let Some(execution) = execution else {
                    continue;
                };
                let workspace_bytes =
                    execution.integer(CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE)?;
                if workspace_bytes > MOST_WORKSPACE_BYTES {
                    continue;
                }
                let execution_handle = Handle(execution.handle());
                descriptors.keep(config);
                descriptors.keep(execution);
                return Ok(Some(ConvolutionPlan(Arc::new(Plan {
                    context: self.context.clone(),
                    convolution: *convolution,
                    engine,
                    workspace_bytes: workspace_bytes as usize,
                    execution: execution_handle,
                    descriptors,
                }))));
            }
        }
        Ok(None)
    }

    /// Adds a convolution to `stream`, which may be capturing.
    ///
    /// # Safety
    /// The plan must come from this object. The tensors must be as its [`Convolution`] describes
    /// them, and be valid until it has run. Nothing else may use the workspace meanwhile.
    pub unsafe fn launch(
        &self,
        stream: &Stream,
        plan: &ConvolutionPlan,
        addresses: &ConvolutionAddresses,
    ) -> Result<(), Error> {
        let _current = self.context.enter()?;
        let plan = &*plan.0;
        let mut tensors = vec![
            (graph::INPUT, device_pointer(addresses.input)),
            (graph::FILTERS, device_pointer(addresses.filters)),
            (graph::OUTPUT, device_pointer(addresses.output)),
        ];
        if plan.convolution.bias {
            tensors.push((graph::BIAS, device_pointer(addresses.bias)));
        }
        if plan.convolution.residual {
            tensors.push((graph::RESIDUAL, device_pointer(addresses.residual)));
        }
        let (ids, pointers): (Vec<_>, Vec<_>) = tensors.into_iter().unzip();
        let pack = Descriptor::new(CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR)?
            .set(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, &pointers)?
            .set(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, &ids)?
            .set(
                CUDNN_ATTR_VARIANT_PACK_WORKSPACE,
                &[device_pointer(addresses.workspace)],
            )?
            .finalize()?;
        let stream = ptr::with_exposed_provenance_mut(stream.handle());
        let handle = self.handle.lock();
        // SAFETY: the handles are alive, and the caller vouches for the addresses.
        unsafe {
            call!(CUDNN, cudnnSetStream(handle.0, stream))?;
            call!(
                CUDNN,
                cudnnBackendExecute(handle.0, plan.execution.0, pack.handle())
            )
        }
    }
}

impl Drop for Dnn {
    fn drop(&mut self) {
        // The plans link to the handle.
        self.plans = PlanCache::new();
        let handle = self.handle.get_mut().0;
        // SAFETY: the handle is owned, and is destroyed once.
        self.context
            .release(|| unsafe { call!(CUDNN, cudnnDestroy(handle)) });
    }
}

/// The engines that `heuristic` suggests and the convolution allows, each with its configuration,
/// in the order in which to try them.
fn candidates(
    convolution: &Convolution,
    graph: Link,
    heuristic: Heuristic,
    owner: &mut Descriptors,
) -> Result<Vec<(Engine, Descriptor)>, Error> {
    let ranking = Descriptor::new(CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR)?
        .set(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, &[graph])?
        .set(CUDNN_ATTR_ENGINEHEUR_MODE, &[heuristic])?
        .finalize_if_supported()?;
    let Some(ranking) = ranking else {
        return Ok(Vec::new());
    };
    let results = CUDNN_ATTR_ENGINEHEUR_RESULTS;
    let count = ranking.count(results)?;
    let configs = ranking.descriptors(results, CUDNN_BACKEND_ENGINECFG_DESCRIPTOR, count)?;
    owner.keep(ranking);

    let mut candidates = Vec::new();
    for config in configs {
        let kind = CUDNN_BACKEND_ENGINE_DESCRIPTOR;
        let Some(engine) = config
            .descriptors(CUDNN_ATTR_ENGINECFG_ENGINE, kind, 1)?
            .pop()
        else {
            continue;
        };
        let [numerics, behavior] = engine.notes()?;
        if numerics.iter().all(|&note| convolution.allows(note)) {
            let compiles = BehaviorNote::CUDNN_BEHAVIOR_NOTE_RUNTIME_COMPILATION as u32;
            let engine = Engine {
                index: engine.integer(CUDNN_ATTR_ENGINE_GLOBAL_INDEX)?,
                needs_compiling: behavior.contains(&compiles),
            };
            candidates.push((engine, config));
        }
    }
    candidates.sort_by_key(|(engine, _)| engine.needs_compiling);
    Ok(candidates)
}
