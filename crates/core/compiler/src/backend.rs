//! The seam between the compiler and its back ends.

use schwann_ir::ops::{self, Kind};
use schwann_ir::{DType, Graph, Node, Op, Type};
use schwann_plan::{Format, Location, Segment, View};

use crate::Precision;
use crate::lower::{Epilogue, SegmentBuilder};

/// What the compiler needs to know of a back end: what it computes, in which types, what it fuses,
/// and in which layouts it wants its operands.
///
/// The compiler itself lowers constants, views, padding, concatenation, fused expressions and
/// collectives. Every back end must be able to run the `Copy` steps that those need.
pub trait Backend: Send + Sync {
    /// Identifies the back end and whatever else its plans depend on, such as an instruction set.
    fn name(&self) -> String;

    /// The type in which the back end does arithmetic on activations of the float type `dtype`.
    fn activation_dtype(&self, dtype: DType) -> DType;

    /// The format that a matmul gets where `requested` was asked for. It is never `Auto`.
    /// `repays_quantizing` tells whether the matmul is large enough to repay quantizing its rows.
    fn matmul_format(&self, requested: Format, repays_quantizing: bool) -> Format;

    /// Whether a quantized model should multiply its integers, and apply the scales afterwards.
    fn multiplies_integers(&self) -> bool;

    /// Whether matmuls that apply different frozen weights to one operand should become one.
    fn merges_matmuls(&self) -> bool {
        false
    }

    /// Whether the convolution `node` reads its input from before the `pad` that makes it, and
    /// supplies the zeros itself.
    fn pads_conv_input(&self, _graph: &Graph, _node: &Node) -> bool {
        false
    }

    /// Whether the composite `op`, on operands of these types, should be replaced by its expansion.
    fn expands(&self, _op: &Op, _operands: &[Type], _precision: &Precision) -> bool {
        false
    }

    /// Whether the back end can compute `node`. The compiler does not ask about the operators that
    /// only name or move memory. What a device does not support runs on the host, and what the host
    /// does not support runs in the reference evaluator.
    fn supports(&self, graph: &Graph, node: &Node) -> bool;

    /// Whether a matmul, a convolution or a reduction can apply this epilogue in its own kernel.
    fn accepts_epilogue(&self, candidate: &EpilogueCandidate) -> bool;

    /// Whether a reduction can compute its terms with a fused expression.
    fn accepts_prologue(&self) -> bool;

    /// The bytes to leave free after each row of `row_bytes`, where a kernel reads rows that lie
    /// `rows_apart` side by side.
    fn row_padding(&self, _row_bytes: usize, _rows_apart: usize) -> usize {
        0
    }

    /// Emits the steps for a matmul with its epilogue, and returns where the result is.
    fn lower_matmul(&self, builder: &mut SegmentBuilder, node: &Node, epilogue: Epilogue) -> View;

    /// Emits the steps for a convolution with its epilogue, and returns where the result is.
    fn lower_conv(
        &self,
        builder: &mut SegmentBuilder,
        node: &Node,
        conv: &ops::Conv,
        epilogue: Epilogue,
    ) -> View;

    /// Emits the steps for a reduction with its prologue and epilogue, and returns where the result
    /// is. An empty prologue has the reduction's operand as its one input.
    fn lower_reduce(
        &self,
        builder: &mut SegmentBuilder,
        reduce: &ops::Reduce,
        prologue: Epilogue,
        epilogue: Epilogue,
    ) -> View;

    /// Emits the steps for any other node that the back end supports, and returns where the result
    /// is. By default that is one step, on the operands in whatever layouts they have.
    fn lower_node(&self, builder: &mut SegmentBuilder, node: &Node) -> View {
        builder.lower_strided(node)
    }

    /// Rewrites the steps of a lowered segment, for decisions that need all of them, such as the
    /// types of its temporaries. Work on [frozen buffers](crate::frozen_buffers) is hoisted after
    /// this, for the host to run. A segment `may_not_run` if it is in a branch or a loop.
    fn finish_segment(&self, _segment: &mut Segment, _precision: &Precision, _may_not_run: bool) {}
}

/// Elementwise nodes that fusion would like to make the epilogue of `anchor`.
pub struct EpilogueCandidate<'a> {
    /// The graph that the nodes are in.
    pub graph: &'a Graph,
    /// The precision that the graph is compiled in.
    pub precision: &'a Precision,
    /// The matmul, convolution or reduction.
    pub anchor: &'a Node,
    /// The elementwise nodes, in order.
    pub members: &'a [&'a Node],
    /// How many tensors those read, besides the anchor's result.
    pub inputs: usize,
    /// The element type of the last one's result.
    pub result: DType,
}

/// The back ends that a plan is made for.
#[derive(Clone, Copy)]
pub struct Backends<'a> {
    /// Prepacks the weights, and runs whatever the device does not.
    pub host: &'a dyn Backend,
    /// The accelerator, if there is one.
    pub device: Option<&'a dyn Backend>,
}

impl<'a> Backends<'a> {
    /// The host without an accelerator.
    pub fn host_only(host: &'a dyn Backend) -> Self {
        Self { host, device: None }
    }

    /// The back end that does most of the work: the device, if there is one.
    pub fn primary(self) -> &'a dyn Backend {
        self.device.unwrap_or(self.host)
    }

    pub(crate) fn at(self, location: Location) -> &'a dyn Backend {
        match location {
            Location::Host => self.host,
            Location::Device => self.primary(),
        }
    }
}

/// Whether `node` can be lowered for `backend`.
pub(crate) fn can_lower(backend: &dyn Backend, graph: &Graph, node: &Node) -> bool {
    match node.op.kind() {
        Kind::Data | Kind::View | Kind::Copy => true,
        Kind::Dynamic => false,
        Kind::Elementwise | Kind::Contraction | Kind::Communication | Kind::Kernel => {
            backend.supports(graph, node)
        }
    }
}
