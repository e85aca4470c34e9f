//! The structure of a plan: programs, segments, buffers and steps.

use std::fmt;
use std::sync::Arc;

use schwann_ir::{Dim, List, Name, Node, Requirement, Symbol, Tensor, Type, Value};

use crate::{Compute, Prepack, PreparedKey, View};

/// Everything that is needed to run a graph, except its weights.
#[derive(Debug)]
pub struct Plan {
    /// What each run does.
    pub program: Program,
    /// The work on frozen weights, which is done once. Each prepack follows those that it reads.
    pub prepacks: Vec<Prepack>,
}

/// A graph or a region, as a list of statements that pass whole values to one another.
#[derive(Debug)]
pub struct Program {
    /// The values that the program takes, without the state.
    pub inputs: Vec<(Value, Type)>,
    /// The statements, in order.
    pub statements: Vec<Statement>,
    /// For each statement, the values that nothing needs after it.
    pub last_uses: Vec<Vec<Value>>,
    /// For each statement, the symbols that nothing needs after it. Forgetting them keeps bindings
    /// small, since each holds a copy of the symbols that remain.
    pub last_symbols: Vec<Vec<Symbol>>,
    /// The values that the program gives, without the state and the updates of variables.
    pub outputs: Vec<Value>,
}

impl Program {
    /// The segments of the program and of its regions, in order.
    pub fn segments(&self) -> Vec<&Segment> {
        let mut segments = Vec::new();
        for statement in &self.statements {
            match statement {
                Statement::Segment(segment) => segments.push(segment),
                Statement::Dynamic { regions, .. } => {
                    segments.extend(regions.iter().flat_map(Program::segments));
                }
            }
        }
        segments
    }
}

/// A part of a [`Program`].
#[derive(Debug)]
pub enum Statement {
    /// Steps whose sizes are all known before the first begins.
    Segment(Segment),
    /// A dynamic operator, which may run regions and may bind new symbols. The host runs it.
    Dynamic {
        /// The operator's node.
        node: Box<Node>,
        /// The types of the node's results.
        types: Vec<Type>,
        /// A program for each of the operator's regions.
        regions: Vec<Program>,
    },
}

impl Statement {
    /// The values that the statement reads.
    pub fn reads(&self) -> Vec<Value> {
        match self {
            Self::Dynamic { node, .. } => node.operands.to_vec(),
            Self::Segment(segment) => segment
                .buffers
                .iter()
                .filter_map(|buffer| match buffer.storage {
                    Storage::Input(value) => Some(value),
                    _ => None,
                })
                .collect(),
        }
    }

    /// Where the statement runs.
    pub fn location(&self) -> Location {
        match self {
            Self::Segment(segment) => segment.location,
            Self::Dynamic { .. } => Location::Host,
        }
    }
}

/// Where a part of a plan runs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Location {
    /// On the CPU's thread pool.
    #[default]
    Host,
    /// On the accelerator that the plan was made for.
    Device,
}

/// A straight line of steps.
#[derive(Debug, Default)]
pub struct Segment {
    /// Where all of the steps run.
    pub location: Location,
    /// What must hold of the sizes, each with the name of the node that needs it.
    pub requirements: Vec<(Requirement, Name)>,
    /// The memory that the steps' views refer to.
    pub buffers: Vec<Buffer>,
    /// The steps, in order. Except for a variable, all writers of a buffer precede all its readers.
    pub steps: Vec<Step>,
}

/// A contiguous block of memory.
#[derive(Clone, Debug)]
pub struct Buffer {
    /// Where the memory comes from.
    pub storage: Storage,
    /// What it holds, with the axes in the order in which they are stored.
    pub ty: Type,
}

impl Buffer {
    /// The size in bytes.
    pub fn bytes(&self) -> Dim {
        self.ty.count() * self.ty.dtype.size().into()
    }
}

/// Where the memory of a [`Buffer`] comes from.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Storage {
    /// A value that the segment is given.
    Input(Value),
    /// A value that the segment makes.
    Output(Value),
    /// The caller's memory, which a run may update in place. The index counts through
    /// [`Graph::state`](schwann_ir::Graph::state) and then the graph's variables.
    State(usize),
    /// Memory that lives from the first step that uses it to the last.
    Temporary,
    /// A constant of the graph.
    Constant(Tensor),
    /// A frozen weight, as the model has it.
    Weight(Name),
    /// The result of a [`Prepack`]. Within that prepack, it is the buffer to fill.
    Prepared(PreparedKey),
}

/// One kernel launch.
#[derive(Clone, Debug)]
pub struct Step {
    /// What to compute. Equal computations of a segment share one allocation, and so one kernel.
    pub compute: Arc<Compute>,
    /// The output, then the inputs.
    pub operands: Vec<View>,
    /// For profiles: the shape of the graph's value that the step contributes to.
    pub shape: Vec<Dim>,
    /// The nodes of the source model that the step computes.
    pub origins: Vec<Name>,
}

impl Step {
    /// A step that copies `from` to `to`, and belongs to no node.
    pub fn copy(to: View, from: View) -> Self {
        Self {
            compute: Arc::new(Compute::Copy),
            shape: to.shape.clone(),
            operands: vec![to, from],
            origins: Vec::new(),
        }
    }

    /// The view that the step writes.
    pub fn output(&self) -> &View {
        &self.operands[0]
    }

    /// The views that the step reads.
    pub fn inputs(&self) -> &[View] {
        &self.operands[1..]
    }

    /// Whether the step could write an element that it has yet to read.
    pub fn overwrites_an_input(&self) -> bool {
        let output = self.output();
        let is_in_place = |input: &View| {
            self.compute.works_in_place()
                && input.dtype == output.dtype
                && input.coincides_with(output)
        };
        self.inputs()
            .iter()
            .any(|input| input.buffer == output.buffer && !is_in_place(input))
    }
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = self.compute.name();
        write!(f, "{name} {}{}", self.output().dtype, List(&self.shape))
    }
}
