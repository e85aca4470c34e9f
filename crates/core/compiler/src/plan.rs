//! The plan: kernel calls on strided views, with sizes that are still symbolic.

use std::fmt;
use std::sync::Arc;

use schwann_cpu::{Kernel, Map, Target};
use schwann_ir::{Dim, Graph, List, Name, Node, Requirement, Symbol, Tensor, Type, Value};

use crate::hoist::Hoister;
use crate::partition::partition;
use crate::quantized::use_integers;
use crate::sides::expand_for_gpu;
use crate::widen::widen;
use crate::{Abilities, Precision, Shader, Side, View};

/// Everything that is needed to run a graph, but its weights.
#[derive(Debug)]
pub struct Plan {
    /// What each run does.
    pub program: Program,
    /// The work on frozen weights, which is done once. Each recipe follows those that it reads.
    pub recipes: Vec<Recipe>,
}

impl Plan {
    /// Plans `graph` for the kernels of `target`.
    pub fn new(graph: &Graph, target: Target, precision: &Precision) -> Self {
        Self::towards(
            &use_integers(&widen(graph)),
            Goal {
                target,
                precision,
                gpu: None,
            },
        )
    }

    /// Plans `graph` for a GPU. The kernels of `target` prepare its weights, and run what it
    /// cannot.
    pub fn for_gpu(graph: &Graph, target: Target, precision: &Precision, gpu: Abilities) -> Self {
        Self::towards(
            &widen(&expand_for_gpu(graph)),
            Goal {
                target,
                precision,
                gpu: Some(gpu),
            },
        )
    }

    fn towards(graph: &Graph, goal: Goal) -> Self {
        let mut hoister = Hoister::default();
        let program = partition(graph, goal, &mut hoister);
        Self {
            program,
            recipes: hoister.into_recipes(),
        }
    }
}

/// What a plan is made for.
#[derive(Clone, Copy)]
pub(crate) struct Goal<'a> {
    pub target: Target,
    pub precision: &'a Precision,
    pub gpu: Option<Abilities>,
}

/// A graph or a region, as a list of instructions that pass whole values to one another.
#[derive(Debug)]
pub struct Program {
    /// The values that it takes, without the state.
    pub inputs: Vec<(Value, Type)>,
    /// What it does, in order.
    pub instructions: Vec<Instruction>,
    /// For each instruction, the values that nothing needs after it.
    pub last_uses: Vec<Vec<Value>>,
    /// For each instruction, the symbols that nothing needs after it. Every binding holds a copy of
    /// those that remain.
    pub last_symbols: Vec<Vec<Symbol>>,
    /// The values that it gives, without the state and the updates of variables.
    pub outputs: Vec<Value>,
}

/// A part of a program.
#[derive(Debug)]
pub enum Instruction {
    /// Steps whose sizes are all known before the first begins.
    Segment(Segment),
    /// A dynamic operator, which may run regions and may bind new symbols.
    Dynamic {
        /// The node.
        node: Box<Node>,
        /// The types of its results.
        types: Vec<Type>,
        /// The programs of its regions.
        regions: Vec<Program>,
    },
}

impl Instruction {
    /// The values that it is given.
    pub fn reads(&self) -> Vec<Value> {
        let input = |buffer: &Buffer| {
            if let Storage::Input(value) = buffer.storage {
                Some(value)
            } else {
                None
            }
        };
        match self {
            Self::Dynamic { node, .. } => node.operands.to_vec(),
            Self::Segment(segment) => segment.buffers.iter().filter_map(input).collect(),
        }
    }
}

impl Program {
    /// Its segments and those of its regions, in order.
    pub fn segments(&self) -> Vec<&Segment> {
        let nested = self
            .instructions
            .iter()
            .map(|instruction| match instruction {
                Instruction::Segment(segment) => vec![segment],
                Instruction::Dynamic { regions, .. } => {
                    regions.iter().flat_map(Program::segments).collect()
                }
            });
        nested.flatten().collect()
    }
}

/// A straight line of steps.
#[derive(Debug, Default)]
pub struct Segment {
    /// Where all of them run.
    pub side: Side,
    /// What must hold of the sizes, each with the node that needs it.
    pub requirements: Vec<(Requirement, Name)>,
    /// The memory that its views refer to.
    pub buffers: Vec<Buffer>,
    /// The kernel calls. Except for a variable, all that write a buffer come before all that read
    /// it.
    pub steps: Vec<Step>,
}

/// A stretch of memory.
#[derive(Clone, Debug)]
pub struct Buffer {
    /// Where it comes from.
    pub storage: Storage,
    /// What it holds, in the order of its elements.
    pub ty: Type,
}

impl Buffer {
    /// Its size.
    pub fn bytes(&self) -> Dim {
        self.ty.count() * self.ty.dtype.size().into()
    }
}

/// Where a buffer comes from.
#[derive(Clone, Debug, PartialEq)]
pub enum Storage {
    /// A value that the segment is given.
    Input(Value),
    /// A value that the segment makes.
    Output(Value),
    /// Memory that a run is lent and may update in place. It counts through [`Graph::state`], then
    /// [`Graph::variables`].
    State(usize),
    /// Lives from its first step to its last.
    Temporary,
    /// A constant of the graph.
    Constant(Tensor),
    /// A frozen weight, as the model has it.
    Weight(Name),
    /// The result of a recipe: in that recipe, the buffer to fill.
    Prepared(Key),
}

/// One kernel call.
#[derive(Clone, Debug)]
pub struct Step {
    /// The kernel.
    pub kernel: Routine,
    /// The output, then the inputs.
    pub operands: Vec<View>,
    /// The shape, as the graph has it, of the value that it works towards.
    pub shape: Vec<Dim>,
    /// The nodes of the source model that it computes.
    pub origins: Vec<Name>,
}

/// The code of a step.
#[derive(Clone, Debug)]
pub enum Routine {
    /// For the CPU.
    Kernel(Arc<dyn Kernel>),
    /// For a GPU.
    Shader(Arc<Shader>),
}

impl Routine {
    /// One that copies its input.
    pub fn copy(side: Side) -> Self {
        match side {
            Side::Cpu => Self::Kernel(Arc::new(Map::Copy)),
            Side::Gpu => Self::Shader(Shader::Copy.into()),
        }
    }

    /// A short description for profiles.
    pub fn name(&self) -> String {
        match self {
            Self::Kernel(kernel) => kernel.name(),
            Self::Shader(shader) => shader.name(),
        }
    }

    fn works_in_place(&self) -> bool {
        match self {
            Self::Kernel(kernel) => kernel.works_in_place(),
            Self::Shader(shader) => matches!(**shader, Shader::Map(_)),
        }
    }
}

/// Identifies the contents of a prepared buffer, for given weights: a hash of the release and of
/// all that goes into it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Key(pub u64);

/// How to make one prepared buffer.
#[derive(Debug)]
pub struct Recipe {
    /// What it makes.
    pub key: Key,
    /// The size of that.
    pub bytes: usize,
    /// Steps without symbols, which write buffer 0.
    pub segment: Segment,
    /// If it only rearranges all of one weight: that weight, and the new order. The result can then
    /// stand in for it.
    pub reorders: Option<(Name, Order)>,
}

/// An order for the elements of a tensor. Counting through `shape` in row-major order visits the
/// row-major positions `Σ index[axis] * strides[axis]` of the tensor.
#[derive(Clone, Debug, PartialEq)]
pub struct Order {
    /// The loops.
    pub shape: Vec<usize>,
    /// In elements.
    pub strides: Vec<usize>,
}

impl Order {
    /// Whether it visits each of `count` positions exactly once.
    pub fn is_permutation_of(&self, count: usize) -> bool {
        let mut loops: Vec<(&usize, &usize)> = self
            .strides
            .iter()
            .zip(&self.shape)
            .filter(|(_, size)| **size != 1)
            .collect();
        loops.sort();
        let covered = loops
            .into_iter()
            .try_fold(1_usize, |span, (&stride, &size)| {
                span.checked_mul(size).filter(|_| stride == span)
            });
        self.shape.len() == self.strides.len() && covered == Some(count)
    }
}

impl Step {
    /// Whether it could write an element that it has yet to read.
    pub fn overwrites_an_input(&self) -> bool {
        let output = &self.operands[0];
        let inputs = &self.operands[1..];
        let is_in_place = |input: &View| {
            self.kernel.works_in_place()
                && input.dtype == output.dtype
                && input.coincides_with(output)
        };
        inputs
            .iter()
            .any(|input| input.buffer == output.buffer && !is_in_place(input))
    }
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} {}{}",
            self.kernel.name(),
            self.operands[0].dtype,
            List(&self.shape)
        )
    }
}
