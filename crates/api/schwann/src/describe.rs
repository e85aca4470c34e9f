//! What a model is made of.

use std::collections::BTreeMap;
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
    /// What it takes.
    pub inputs: Vec<TensorInfo>,
    /// What it gives.
    pub outputs: Vec<TensorInfo>,
    /// The smallest and the largest size of each axis that has limits.
    pub dims: BTreeMap<String, [usize; 2]>,
    /// The number of values in its weights.
    pub parameters: usize,
    /// Their size.
    pub weight_bytes: usize,
    /// Its arithmetic.
    pub precision: PrecisionInfo,
    /// `cpu`, or a GPU with its number and name.
    pub device: String,
    /// The statement set that it runs with.
    pub isa: String,
    /// The most threads for one run, or for each of its stages.
    pub threads: usize,
    /// How many replicas share its cores.
    pub replicas: usize,
    /// The stages of each.
    pub stages: usize,
    /// The ranks that share each layer. Its threads, cores and kernels are those of the first.
    pub tp_degree: usize,
    /// For each stage of each replica, its cores by the system's numbers, such as `0-3`. Empty if
    /// it may run anywhere.
    pub cores: Vec<String>,
    /// Its entry in the compile cache, if it has one.
    pub cache: Option<CacheInfo>,
    /// How many steps of its plan call each kernel. The names are for people, and may change
    /// between releases.
    pub kernels: BTreeMap<String, usize>,
    /// The stretches of its plan that run on one device, in order.
    pub pieces: Vec<Piece>,
    /// The file that it was loaded from, if that is an artifact.
    pub artifact: Option<ArtifactInfo>,
}

/// An input or an output.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct TensorInfo {
    /// Its name.
    pub name: String,
    /// Its element type.
    #[serde(serialize_with = "by_name")]
    pub dtype: DType,
    /// Each size as a number, the name of a free axis, or a formula of such names.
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
        let prefix = self
            .container
            .map_or(String::new(), |container| format!("{container} of "));
        write!(
            f,
            "{}: {prefix}{}{}",
            self.name,
            self.dtype,
            List(&self.shape)
        )
    }
}

/// A stretch of a plan that runs on one device.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Piece {
    /// `cpu` or `gpu`.
    pub device: &'static str,
    /// How many of its steps call each kernel, or each operator that has none, such as `loop`.
    pub kernels: BTreeMap<String, usize>,
    /// The node of the source model that it begins with.
    pub first_node: String,
}

/// Who wrote an artifact, and for what.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct ArtifactInfo {
    /// The version of the file format.
    pub format: u32,
    /// The release that wrote it.
    pub release: String,
    /// The CPUs that its weights are packed for.
    pub target: String,
}

impl Model {
    /// A summary of the model.
    pub fn describe(&self) -> Description {
        let is_freed =
            self.run_options.dynamic_batch && self.batch_axis().is_some_and(|axis| axis.is_freed);
        let ports = |graph: &Graph, ports: &[Port]| {
            let info = |port: &Port| {
                let ty = graph.ty(port.value);
                let mut shape = Signature(&self.definition).axis_labels(ty);
                if is_freed {
                    shape[0] = "batch".into();
                }
                TensorInfo {
                    name: port.name.to_string(),
                    dtype: ty.dtype,
                    shape,
                    container: ty.container.map(container_name),
                }
            };
            ports
                .iter()
                .filter(|port| self.state.iter().all(|state| state.name != port.name))
                .map(info)
                .collect()
        };
        let mut kernels = BTreeMap::new();
        for step in self
            .usual
            .executable
            .plan()
            .program
            .segments()
            .into_iter()
            .flat_map(|segment| &segment.steps)
        {
            *kernels.entry(step.compute.name()).or_default() += 1;
        }
        let params = self
            .definition
            .graph
            .all_nodes()
            .into_iter()
            .filter_map(|node| Param::of(&node.op));
        let weights: BTreeMap<_, _> = params
            .map(|Param { name, ty, .. }| (name, (ty.count().as_size().unwrap_or(0), ty.dtype)))
            .collect();
        Description {
            inputs: ports(&self.definition.graph, self.definition.graph.inputs()),
            outputs: ports(&self.usual.graph, self.usual.graph.outputs()),
            dims: self
                .definition
                .limits
                .iter()
                .map(|(name, range)| (name.clone(), [*range.start(), *range.end()]))
                .collect(),
            parameters: weights.values().map(|(count, _)| count).sum::<usize>()
                + packed_codes(&self.definition.graph),
            weight_bytes: weights
                .values()
                .map(|(count, dtype)| count * dtype.size())
                .sum(),
            precision: PrecisionInfo::of(self),
            device: self.context.device_name(),
            pieces: pieces(&self.usual.executable.plan().program),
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

    /// The graph after optimization, as text for people to read.
    pub fn graph_text(&self) -> String {
        format!("{:#}", self.usual.graph)
    }
}

fn pieces(program: &Program) -> Vec<Piece> {
    fn steps(program: &Program) -> Vec<(Location, String, Option<&Name>)> {
        let nested = program.statements.iter().map(|statement| match statement {
            Statement::Segment(segment) => segment
                .steps
                .iter()
                .map(|step| (segment.location, step.compute.name(), step.origins.first()))
                .collect::<Vec<_>>(),
            Statement::Dynamic { node, regions, .. } => {
                [(Location::Host, node.op.name().into(), Some(&node.origin))]
                    .into_iter()
                    .chain(regions.iter().flat_map(steps))
                    .collect()
            }
        });
        nested.flatten().collect()
    }
    let piece = |steps: &[(Location, String, Option<&Name>)]| {
        let mut kernels = BTreeMap::new();
        let first_node = steps.iter().find_map(|(.., origin)| *origin);
        for (_, kernel, _) in steps.iter() {
            *kernels.entry(kernel.clone()).or_default() += 1;
        }
        let device = if steps[0].0 == Location::Device {
            "gpu"
        } else {
            "cpu"
        };
        Piece {
            device,
            kernels,
            first_node: first_node.map(Name::to_string).unwrap_or_default(),
        }
    };
    steps(program)
        .chunk_by(|a, b| a.0 == b.0)
        .map(piece)
        .collect()
}

/// The values that share a byte with an earlier one.
fn packed_codes(graph: &Graph) -> usize {
    let shared = graph
        .nodes()
        .iter()
        .filter(|node| matches!(node.op, Op::Dequantize(_)))
        .filter_map(|node| {
            (graph.ty(node.results[0]).count() - graph.ty(node.operands[0]).count()).as_size()
        });
    shared.sum()
}
