//! What a model is made of.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use schwann_ir::ops::{Param, Variant};
use schwann_ir::{DType, Graph, List, Name, Op, Port};
use schwann_plan::{Location, Program, Statement};
use serde::{Serialize, Serializer};

use crate::signature::{Signature, container_name};
use crate::{CacheInfo, Model, PrecisionInfo};

/// A summary of a model.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Description {
    /// The model's inputs.
    pub inputs: Vec<TensorInfo>,
    /// The model's outputs.
    pub outputs: Vec<TensorInfo>,
    /// The smallest and the largest size of each axis that has limits.
    pub dims: BTreeMap<String, [usize; 2]>,
    /// The number of values in the weights.
    pub parameters: usize,
    /// The size of the weights before packing.
    pub weight_bytes: usize,
    /// The formats of the weights and of the arithmetic.
    pub precision: PrecisionInfo,
    /// `cpu`, or a GPU with its number and name.
    pub device: String,
    /// The instruction set that the model runs with.
    pub isa: String,
    /// The most threads for one run, or for each of its stages.
    pub threads: usize,
    /// The number of replicas that share the model's cores.
    pub replicas: usize,
    /// The number of pipeline stages in each replica.
    pub stages: usize,
    /// The number of tensor-parallel ranks. The threads, cores and kernels are those of rank 0.
    pub tp_degree: usize,
    /// For each stage of each replica, its cores by the system's numbers, such as `0-3`. Empty if
    /// the model may run anywhere.
    pub cores: Vec<String>,
    /// The model's entry in the compile cache, if it has one.
    pub cache: Option<CacheInfo>,
    /// How many steps of the plan call each kernel. The names are for people, and may change
    /// between releases.
    pub kernels: BTreeMap<String, usize>,
    /// The device partitions of the plan, in order.
    pub pieces: Vec<Piece>,
    /// The artifact that the model was loaded from, if any.
    pub artifact: Option<ArtifactInfo>,
}

/// An input or an output.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct TensorInfo {
    /// The name that the model gives it.
    pub name: String,
    /// The element type.
    #[serde(serialize_with = "by_name")]
    pub dtype: DType,
    /// Each size as a number, the name of a free axis, or an expression of such names.
    pub shape: Vec<String>,
    /// `sequence` or `optional`, if it is not a plain tensor. The type and shape are then those of
    /// its contents.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub container: Option<&'static str>,
}

fn by_name<S: Serializer>(dtype: &DType, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(dtype.name())
}

impl fmt::Display for TensorInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: ", self.name)?;
        if let Some(container) = self.container {
            write!(f, "{container} of ")?;
        }
        write!(f, "{}{}", self.dtype, List(&self.shape))
    }
}

/// A partition of a plan: consecutive steps that run on one device.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Piece {
    /// `cpu` or `gpu`.
    pub device: &'static str,
    /// How many of the partition's steps call each kernel. An operator without a kernel, such as
    /// `loop`, counts under its own name.
    pub kernels: BTreeMap<String, usize>,
    /// The node of the source model that the partition begins with.
    pub first_node: String,
}

/// Who wrote an artifact, and for what.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct ArtifactInfo {
    /// The version of the file format.
    pub format: u32,
    /// The release of schwann that wrote the artifact.
    pub release: String,
    /// The CPUs that the artifact's weights are packed for.
    pub target: String,
}

impl Model {
    /// A summary of the model.
    pub fn describe(&self) -> Description {
        let program = &self.usual.executable.plan().program;
        let mut kernels = BTreeMap::new();
        for segment in program.segments() {
            for step in &segment.steps {
                *kernels.entry(step.compute.name()).or_default() += 1;
            }
        }
        let weights = WeightTotals::of(&self.definition.graph);
        // The outputs that a device adds to a language model are not the user's.
        let typed = match self.fitted {
            Some(_) => &self.definition.graph,
            None => &self.usual.graph,
        };
        Description {
            inputs: self.tensor_infos(&self.definition.graph, self.definition.graph.inputs()),
            outputs: self.tensor_infos(typed, typed.outputs()),
            dims: self
                .definition
                .limits
                .iter()
                .map(|(name, range)| (name.clone(), [*range.start(), *range.end()]))
                .collect(),
            parameters: weights.parameters,
            weight_bytes: weights.bytes,
            precision: PrecisionInfo::of(self),
            device: self.context.device_name(),
            pieces: pieces(program),
            isa: self.context.machine.isa_name(),
            threads: self.context.machine.threads,
            replicas: self.context.placement.replicas(),
            stages: self.context.placement.stages(),
            tp_degree: self
                .usual
                .sharded
                .as_ref()
                .map_or(1, |sharded| sharded.leader.degree()),
            cores: self
                .context
                .placement
                .groups()
                .iter()
                .map(ToString::to_string)
                .collect(),
            cache: self.cached.clone(),
            kernels,
            artifact: self.provenance.clone().map(|from| ArtifactInfo {
                format: from.format,
                release: from.release,
                target: from.target,
            }),
        }
    }

    /// Describes the `ports` of `graph`, leaving out state such as a KV cache.
    fn tensor_infos(&self, graph: &Graph, ports: &[Port]) -> Vec<TensorInfo> {
        let has_dynamic_batch =
            self.run_options.dynamic_batch && self.batch_axis().is_some_and(|axis| axis.is_freed);
        let mut infos = Vec::new();
        for port in ports {
            if self.state.iter().any(|state| state.name == port.name) {
                continue;
            }
            let ty = graph.ty(port.value);
            let mut shape = Signature(&self.definition).axis_labels(ty);
            if has_dynamic_batch {
                shape[0] = "batch".into();
            }
            infos.push(TensorInfo {
                name: port.name.to_string(),
                dtype: ty.dtype,
                shape,
                container: ty.container.map(container_name),
            });
        }
        infos
    }

    /// The graph after optimization, as text for people to read.
    pub fn graph_text(&self) -> String {
        format!("{:#}", self.usual.graph)
    }
}

fn pieces(program: &Program) -> Vec<Piece> {
    let mut pieces = Vec::new();
    add_program(&mut pieces, program);
    pieces
}

/// Adds the steps of `program` and of its nested regions, in order.
fn add_program(pieces: &mut Vec<Piece>, program: &Program) {
    for statement in &program.statements {
        match statement {
            Statement::Segment(segment) => {
                for step in &segment.steps {
                    let kernel = step.compute.name();
                    add_step(pieces, segment.location, kernel, step.origins.first());
                }
            }
            Statement::Dynamic { node, regions, .. } => {
                let operator = node.op.name().into();
                add_step(pieces, Location::Host, operator, Some(&node.origin));
                for region in regions {
                    add_program(pieces, region);
                }
            }
        }
    }
}

/// Adds a step to the last piece, or to a new one if that runs on another device.
fn add_step(pieces: &mut Vec<Piece>, location: Location, kernel: String, origin: Option<&Name>) {
    let device = match location {
        Location::Host => "cpu",
        Location::Device => "gpu",
    };
    if pieces.last().is_none_or(|piece| piece.device != device) {
        pieces.push(Piece {
            device,
            kernels: BTreeMap::new(),
            first_node: String::new(),
        });
    }
    let piece = pieces.last_mut().expect("there is a piece now");
    *piece.kernels.entry(kernel).or_default() += 1;
    if let Some(origin) = origin
        && piece.first_node.is_empty()
    {
        piece.first_node = origin.to_string();
    }
}

#[derive(Default)]
struct WeightTotals {
    parameters: usize,
    bytes: usize,
}

impl WeightTotals {
    /// Counts each weight of `graph` once, however many regions read it.
    fn of(graph: &Graph) -> Self {
        let mut totals = Self::default();
        let mut seen = BTreeSet::new();
        for node in graph.all_nodes() {
            if let Some(Param { name, ty, .. }) = Param::of(&node.op)
                && seen.insert(name)
            {
                let count = ty.count().as_size().unwrap_or(0);
                totals.parameters += count;
                totals.bytes += count * ty.dtype.size();
            }
        }
        // A quantized weight may hold several values in each stored element.
        for node in graph.nodes() {
            if let Op::Dequantize(_) = node.op {
                let extra = graph.ty(node.results[0]).count() - graph.ty(node.operands[0]).count();
                totals.parameters += extra.as_size().unwrap_or(0);
            }
        }
        totals
    }
}
