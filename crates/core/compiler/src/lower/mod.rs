//! Turns the nodes of one segment into kernel calls.
//!
//! Every value becomes a [`View`]. Reshapes, transposes, slices, windows and broadcasts only change
//! the view; a kernel that needs another layout gets a copy. Layouts spread forward: a convolution
//! writes its channels innermost, and what follows keeps the order that it finds.
//!
//! In a segment for a GPU, the work on frozen weights is lowered for the CPU, into buffers of its
//! own. Hoisting then takes all of it away.

mod collective;
mod compressed;
mod elementwise;
mod fusion;
mod gpu;
mod movement;
mod narrow;
mod placement;
mod product;
mod rows;
mod spacing;
mod winograd;

use std::any::{Any, TypeId};
use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use collective::Channels;
pub(crate) use collective::channels;
use compressed::Compressed;
pub(crate) use fusion::fits_formula;
use fusion::{Groups, Role};
use narrow::{Encoded, Encoding};
use schwann_cpu::{self as kernels, Kernel, Sequential};
use schwann_ir::ops::{Reduction, Scan, ScanReduction, Update};
use schwann_ir::{Builder, DType, Dim, Graph, Name, Node, Op, Type, Value};

use crate::plan::Goal;
use crate::sides::Division;
use crate::view::row_major;
use crate::{Buffer, Routine, Segment, Shader, Side, Step, Storage, View};

/// The segment that computes `outputs` with `nodes`. Values that none of them defines are its
/// inputs. `state` and `variables` have the index of each value and each weight that is some state.
pub(crate) fn lower(
    graph: &Graph,
    nodes: &[&Node],
    outputs: &[Value],
    (state, variables): (&HashMap<Value, usize>, &HashMap<&Name, usize>),
    channels: &Channels,
    goal: Goal,
    (side, division): (Side, &Division),
) -> Segment {
    let uses = Uses::new(nodes, outputs);
    let side_of = |node: &Node| {
        if division.is_frozen(node.results[0]) {
            Side::Cpu
        } else {
            side
        }
    };
    let groups = Groups::new(graph, nodes, &uses, &|node| {
        (side_of(node), role(graph, node, side_of(node), goal))
    });
    let mut lowering = Lowering {
        graph,
        goal,
        division,
        side,
        frozen: HashSet::new(),
        state,
        variables,
        channels,
        awaited: HashMap::new(),
        uses,
        segment: Segment {
            side,
            ..Segment::default()
        },
        views: HashMap::new(),
        places: HashMap::new(),
        copies: HashMap::new(),
        encoded: HashMap::new(),
        kernels: HashMap::new(),
        origins: Vec::new(),
        shape: Vec::new(),
    };
    let mut required = HashSet::new();
    for &node in nodes {
        let fresh = graph
            .requirements_of(node)
            .into_iter()
            .filter(|requirement| required.insert(requirement.clone()));
        lowering
            .segment
            .requirements
            .extend(fresh.map(|requirement| (requirement, node.origin.clone())));

        lowering.shape.clone_from(&graph.ty(node.results[0]).shape);
        lowering.side = side_of(node);
        let view = match groups.rooted_at(node) {
            Some(group) => {
                lowering.attribute_to(
                    group
                        .prologue
                        .iter()
                        .chain(&group.anchor)
                        .chain(&group.members)
                        .copied(),
                );
                if lowering.side == Side::Gpu {
                    lowering.gpu_group(group)
                } else {
                    lowering.group(group)
                }
            }
            None if groups.contains(node) => continue,
            None if node.op.communicates() => {
                lowering.attribute_to([node]);
                lowering.start(node);
                continue;
            }
            None => {
                lowering.attribute_to([node]);
                if lowering.side == Side::Gpu {
                    lowering.gpu_node(node)
                } else {
                    lowering.node(node)
                }
            }
        };
        lowering.side = side;
        lowering.define(node.results[0], view);
    }
    // No message may be left behind, even if only an empty step would have read it.
    for node in nodes.iter() {
        lowering.arrive(node.results[0]);
    }
    lowering.segment
}

fn role(
    graph: &Graph,
    node: &Node,
    side: Side,
    Goal {
        target, precision, ..
    }: Goal,
) -> Role {
    let has_kernel = |&x: &Value| {
        matches!(
            graph.ty(x).dtype,
            DType::F32 | DType::U8 | DType::I8 | DType::I16
        )
    };
    match (&node.op, side) {
        (op, Side::Gpu) if op.is_elementwise() => Role::Member,
        // It may have scales and zeros.
        (Op::MatMul(_) | Op::Conv(_) | Op::Reduce(_), Side::Gpu) => Role::Anchor { reserved: 2 },
        (_, Side::Cpu) if fits_formula(graph, node) => Role::Member,
        (Op::MatMul(_) | Op::Conv(_), Side::Cpu) if node.operands.iter().all(has_kernel) => {
            let format = precision.format_for(graph, node, target);
            let stored = Compressed::right_of(graph, node, format)
                .map_or(0, |right| right.compression.extra_operands());
            let reserved = narrow::extra_operands(format, target) + stored;
            Role::Anchor {
                reserved: reserved.max(winograd::extra_operands(graph, node)),
            }
        }
        _ => Role::Alone,
    }
}

/// Who reads each value within a segment.
struct Uses<'a> {
    readers: HashMap<Value, Vec<&'a Node>>,
    outputs: HashSet<Value>,
}

impl<'a> Uses<'a> {
    fn new(nodes: &[&'a Node], outputs: &[Value]) -> Self {
        let mut readers: HashMap<Value, Vec<&Node>> = HashMap::new();
        for &node in nodes {
            for &operand in node.operands.iter() {
                readers.entry(operand).or_default().push(node);
            }
        }
        Self {
            readers,
            outputs: outputs.iter().copied().collect(),
        }
    }

    /// Once for each operand.
    fn readers(&self, value: Value) -> &[&'a Node] {
        self.readers.get(&value).map_or(&[], Vec::as_slice)
    }

    fn is_output(&self, value: Value) -> bool {
        self.outputs.contains(&value)
    }

    /// The node that makes the only use of `value`.
    fn sole_reader(&self, value: Value) -> Option<&'a Node> {
        match self.readers(value) {
            &[reader] if !self.is_output(value) => Some(reader),
            _ => None,
        }
    }
}

struct Lowering<'a> {
    graph: &'a Graph,
    goal: Goal<'a>,
    division: &'a Division<'a>,
    /// That of the next steps.
    side: Side,
    /// In a segment for a GPU, the buffers that the CPU fills before the first run.
    frozen: HashSet<usize>,
    state: &'a HashMap<Value, usize>,
    variables: &'a HashMap<&'a Name, usize>,
    channels: &'a Channels,
    /// The collectives that have sent their part, and not yet received the others.
    awaited: HashMap<Value, &'a Node>,
    uses: Uses<'a>,
    segment: Segment,
    /// Where each value that has been lowered is.
    views: HashMap<Value, View>,
    /// Where values should be written, as far as that has been decided.
    places: HashMap<Value, View>,
    /// Copies that were made for a kernel, by their source, order and gap, for other kernels to
    /// share.
    copies: HashMap<(View, Vec<usize>, usize, Side), View>,
    /// Operands that were narrowed for a product, likewise.
    encoded: HashMap<(View, Encoding), Encoded>,
    /// By what they compute. Steps that share a kernel can share its binding too.
    kernels: HashMap<(TypeId, String), Arc<dyn Kernel>>,
    /// What the next steps are for.
    origins: Vec<Name>,
    shape: Vec<Dim>,
}

impl Lowering<'_> {
    fn node(&mut self, node: &Node) -> View {
        let result = node.results[0];
        let ty = self.graph.ty(node.results[0]);
        let is_sequential = node
            .operands
            .first()
            .is_some_and(|&x| Sequential::supports(self.graph.ty(x).dtype));
        match &node.op {
            Op::Const(constant) => self.whole(Storage::Constant(constant.value.clone()), ty),
            Op::Param(param) if param.frozen => self.whole(Storage::Weight(param.name.clone()), ty),
            Op::Param(param) => self.whole(Storage::State(self.variables[&param.name]), ty),
            Op::Detach(_) => {
                // What is computed again from here would otherwise keep the first time's copies
                // alive.
                self.copies.clear();
                self.encoded.clear();
                self.operand(node, 0)
            }
            Op::CopyToParallelRegion(_) => self.operand(node, 0),
            Op::Iota(_) => {
                let output = self.destination(result, &[0]);
                self.emit(kernels::Integers::Iota, vec![output])
            }
            Op::SizeValues(sizes) if sizes.dtype == DType::I64 => {
                let output = self.destination(result, &row_major(ty.rank()));
                self.emit(kernels::Integers::Sizes(sizes.values.clone()), vec![output])
            }
            Op::Reshape(_) => self.reshape(node),
            Op::Transpose(transpose) => self.operand(node, 0).select(&transpose.perm),
            Op::Broadcast(_) => self.operand(node, 0).broadcast(&ty.shape),
            Op::Slice(slice) => {
                self.operand(node, 0)
                    .slice(slice.axis, &slice.start, &slice.len, slice.step)
            }
            Op::Windows(op) => self.operand(node, 0).windows(
                op.axis,
                &ty.shape[op.axis],
                &op.size.into(),
                op.stride,
                op.dilation,
            ),
            Op::Pad(pad) => self.pad(node, pad),
            Op::Concat(concat) => self.concat(node, concat.axis),
            Op::Gather(gather) => self.gather(node, gather.axis),
            Op::Scatter(scatter) if is_sequential || scatter.update == Update::Replace => {
                self.scatter(node, scatter)
            }
            Op::ArgSort(sort) if is_sequential => self.along(
                node,
                ty.rank() - 1,
                Sequential::ArgSort {
                    descending: sort.descending,
                },
            ),
            &Op::Scan(Scan {
                reduction: ScanReduction::Sum,
                axis,
            }) if is_sequential => self.along(node, axis, Sequential::Scan(Reduction::Sum)),
            &Op::Scan(Scan {
                reduction: ScanReduction::Product,
                axis,
            }) if is_sequential => self.along(node, axis, Sequential::Scan(Reduction::Product)),
            Op::Reduce(reduce) if is_sequential && ty.dtype != DType::F32 => {
                self.fold(node, reduce)
            }
            Op::NonMaxSuppression(_) if self.graph.ty(node.operands[0]).dtype == DType::F32 => {
                let mut operands = self.as_they_are(node);
                operands[1] = self.with_contiguous(&operands[1], ty.rank());
                self.emit(kernels::NonMaxSuppression, operands)
            }
            Op::Random(_) => {
                let operands = self.as_they_are(node);
                self.emit(kernels::Random, operands)
            }
            _ if ty.dtype != DType::F32 => self.reference(node),
            Op::Reduce(reduce) => self.reduce(node, reduce),
            Op::Dequantize(op) => self.dequantize(node, op.bits),
            Op::Softmax(_) => self.rows(node, kernels::Softmax),
            Op::Norm(norm) => {
                let norm = kernels::Norm {
                    centered: norm.centered,
                    eps: norm.eps as f32,
                };
                self.quantizing_norm(node, norm)
                    .unwrap_or_else(|| self.rows(node, norm))
            }
            Op::Attention(attention) => self.attention(node, attention),
            Op::CrossEntropy(_) => {
                let mut operands = self.as_they_are(node);
                operands[1] = self.with_contiguous(&operands[1], ty.rank() - 1);
                self.emit(kernels::CrossEntropy, operands)
            }
            Op::NormBackward(norm) => self.rows(
                node,
                kernels::NormBackward(kernels::Norm {
                    centered: norm.centered,
                    eps: norm.eps as f32,
                }),
            ),
            Op::AttentionBackward(gradient) => self.attention_backward(node, &gradient.of),
            _ => self.reference(node),
        }
    }

    /// A place for the result of `node`, and its operands.
    fn as_they_are(&mut self, node: &Node) -> Vec<View> {
        let output = self.destination(
            node.results[0],
            &row_major(self.graph.ty(node.results[0]).rank()),
        );
        [output]
            .into_iter()
            .chain(node.operands.iter().map(|&operand| self.view(operand)))
            .collect()
    }

    fn reference(&mut self, node: &Node) -> View {
        let builder = Builder::literal();
        let inputs: Vec<_> = node
            .operands
            .iter()
            .map(|&value| builder.input("x", self.graph.ty(value).clone()))
            .collect();
        builder.output("y", builder.apply(node.op.clone(), &inputs));
        let kernel =
            kernels::Reference(Arc::new(builder.finish().expect("the node is well typed")));

        let ty = self.graph.ty(node.results[0]);
        let placed = self.destination(node.results[0], &row_major(ty.rank()));
        let mut operands = vec![if placed.is_dense() {
            placed
        } else {
            self.whole(Storage::Temporary, ty)
        }];
        for index in 0..node.operands.len() {
            let view = self.operand(node, index);
            operands.push(self.densify(&view));
        }
        self.emit(kernel, operands)
    }

    fn attribute_to<'n>(&mut self, nodes: impl IntoIterator<Item = &'n Node>) {
        self.origins = nodes
            .into_iter()
            .map(|node| node.origin.clone())
            .filter(|origin| !origin.is_empty())
            .collect();
        self.origins.dedup();
    }

    fn define(&mut self, value: Value, view: View) {
        if self.uses.is_output(value) {
            let output = self.destination(value, &row_major(view.rank()));
            self.copy(&output, &view);
        }
        self.views.insert(value, view);
    }

    fn view(&mut self, value: Value) -> View {
        self.arrive(value);
        if let Some(view) = self.views.get(&value) {
            return view.clone();
        }
        let storage = self
            .state
            .get(&value)
            .map_or(Storage::Input(value), |&index| Storage::State(index));
        let input = self.whole(storage, self.graph.ty(value));
        self.views.insert(value, input.clone());
        input
    }

    fn operand(&mut self, node: &Node, index: usize) -> View {
        self.view(node.operands[index])
    }

    /// A new buffer, in row-major order.
    fn whole(&mut self, storage: Storage, ty: &Type) -> View {
        if self.is_hoisting() {
            self.frozen.insert(self.segment.buffers.len());
        }
        self.segment.buffers.push(Buffer {
            storage,
            ty: ty.clone(),
        });
        View::dense(self.segment.buffers.len() - 1, ty.dtype, &ty.shape)
    }

    /// Whether the next steps are the CPU's, in a segment for a GPU.
    fn is_hoisting(&self) -> bool {
        self.side != self.segment.side
    }

    fn emit(&mut self, kernel: impl Kernel + 'static, operands: Vec<View>) -> View {
        let kernel = self
            .kernels
            .entry((kernel.type_id(), format!("{kernel:?}")))
            .or_insert_with(|| Arc::new(kernel))
            .clone();
        self.step(Routine::Kernel(kernel), operands)
    }

    fn dispatch(&mut self, shader: Shader, operands: Vec<View>) -> View {
        self.step(Routine::Shader(shader.into()), operands)
    }

    /// Whichever of the two is for the side at hand.
    fn either(
        &mut self,
        kernel: impl Kernel + 'static,
        shader: Shader,
        operands: Vec<View>,
    ) -> View {
        if self.side == Side::Gpu {
            self.dispatch(shader, operands)
        } else {
            self.emit(kernel, operands)
        }
    }

    /// Adds a step, unless its output is always empty, and returns that output.
    fn step(&mut self, kernel: Routine, operands: Vec<View>) -> View {
        let output = operands[0].clone();
        if !output.shape.iter().any(|size| size.is(0)) {
            self.segment.steps.push(Step {
                kernel,
                operands,
                shape: self.shape.clone(),
                origins: self.origins.clone(),
            });
        }
        output
    }
}
