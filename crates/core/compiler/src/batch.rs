//! Proves that a graph treats the entries of a batch independently, so that separate requests may
//! share a run.
//!
//! The proof goes backwards from the outputs. A value is needed either *along* an axis or as
//! *shared*. Along an axis, each entry's part must be the same function of that entry's inputs,
//! wherever the entry stands in the batch. A shared value may depend neither on the inputs nor on
//! the batch size. An axis may hold several consecutive places for each entry, as the rows of
//! `[batch * sequence, width]` do. An operator that is not understood fails the proof.

use std::collections::{BTreeMap, HashSet};

use schwann_ir::ops::BinaryFn;
use schwann_ir::{Dim, Graph, Node, Op, Port, Requirement, Sizes, Symbol, Tensor, Value};

use crate::axes::sources;
use crate::{Assumptions, Specialized, specialize};

/// A proof that entry `i` of every output's first axis depends only on entry `i` of the inputs.
#[derive(Debug)]
pub struct BatchIndependence {
    /// The shapes of the inputs.
    shapes: Vec<Vec<Dim>>,
    /// What the proof assumes about sizes. No guard is about the batch size.
    guards: Vec<Requirement>,
}

impl BatchIndependence {
    /// The proof for `graph`, or `None` if entries may affect each other.
    pub fn prove(graph: &Graph, axis_names: &BTreeMap<Symbol, String>) -> Option<Self> {
        let first_axis = |graph: &Graph, port: &Port| {
            let ty = graph.ty(port.value);
            ty.shape.first().filter(|_| ty.container.is_none()).cloned()
        };
        let first_axes: Vec<_> = graph
            .inputs()
            .iter()
            .map(|port| first_axis(graph, port))
            .collect::<Option<_>>()?;
        let batch = first_axes.first().filter(|batch| !batch.is(0))?;
        let graph = graph
            .with_dims(&|dim| dim.replace(&|atom| first_axes.contains(atom).then(|| batch.clone())))
            .ok()?;
        let shapes = graph
            .inputs()
            .iter()
            .map(|port| graph.ty(port.value).shape.to_vec())
            .collect();
        let assumptions = Assumptions {
            axis_names,
            fixed: &Sizes::default(),
            witness: None,
        };
        let Specialized { graph, guards } = specialize(&graph, assumptions).ok()?;

        let proof = Proof {
            graph: &graph,
            batch,
        };
        let holds_for_any_batch = guards
            .iter()
            .all(|guard| proof.ignores_batch(&guard.left) && proof.ignores_batch(&guard.right));
        let mut ports = graph.inputs().iter().chain(graph.outputs());
        if !holds_for_any_batch
            || !ports.all(|port| first_axis(&graph, port).as_ref() == Some(batch))
        {
            return None;
        }
        // An entry that is alone has nothing to mix with, but its outputs must still stack with
        // the others'.
        let is_proved = if batch.is(1) {
            proof.has_regular_outputs()
        } else {
            proof.holds()
        };
        is_proved.then_some(Self { shapes, guards })
    }

    /// Whether the proof applies to inputs with these shapes. Their batch size may be any, but must
    /// be the same in all.
    pub fn covers(&self, shapes: &[&[usize]]) -> bool {
        let mut sizes = Sizes::default();
        let mut fits = |dims: &[Dim], shape: &[usize]| {
            !shape.is_empty()
                && !shape.contains(&0)
                && shape[0] == shapes[0][0]
                && sizes.unify(&dims[1..], &shape[1..])
        };
        shapes.len() == self.shapes.len()
            && self
                .shapes
                .iter()
                .zip(shapes)
                .all(|(dims, shape)| fits(dims, shape))
            && self
                .guards
                .iter()
                .all(|guard| guard.holds(&sizes) == Some(true))
    }
}

/// A value, and the axis along which it is needed unless it is shared.
type Need = (Value, Option<usize>);

/// Indices of the form `entry * stride + x`, where `x` lies in `0..=reach` and is the same for all
/// entries.
struct Offsets {
    stride: Dim,
    reach: Dim,
}

struct Proof<'g> {
    graph: &'g Graph,
    /// A symbol or a number.
    batch: &'g Dim,
}

impl Proof<'_> {
    /// Whether the sizes of the outputs follow from those of the inputs.
    fn has_regular_outputs(&self) -> bool {
        let symbols = |ports: &[Port]| -> HashSet<&Symbol> {
            ports
                .iter()
                .flat_map(|port| &self.graph.ty(port.value).shape)
                .flat_map(Dim::symbols)
                .collect()
        };
        symbols(self.graph.outputs()).is_subset(&symbols(self.graph.inputs()))
    }

    fn holds(&self) -> bool {
        // Through a dynamic operator, data could reach a size, and so any value.
        if self.graph.nodes().iter().any(|node| node.op.is_dynamic()) {
            return false;
        }
        let mut open: Vec<Need> = self
            .graph
            .outputs()
            .iter()
            .map(|port| (port.value, Some(0)))
            .collect();
        let mut seen = HashSet::new();
        while let Some(need) = open.pop() {
            if seen.insert(need) {
                let Some(earlier) = self.needs_of(need) else {
                    return false;
                };
                open.extend(earlier);
            }
        }
        true
    }

    fn needs_of(&self, (value, axis): Need) -> Option<Vec<Need>> {
        if !self.has_batch_only_in(value, axis) {
            return None;
        }
        let Some(node) = self.graph.producer(value) else {
            return (axis == Some(0)).then(Vec::new);
        };
        if let (Op::Const(constant), Some(axis)) = (&node.op, axis) {
            return is_alike_for_all(&constant.value, axis, self.batch.as_size()?).then(Vec::new);
        }
        axis.and_then(|axis| self.lookup_in_own_entry(node, axis))
            .or_else(|| self.operands(node, axis))
    }

    fn has_batch_only_in(&self, value: Value, axis: Option<usize>) -> bool {
        self.graph
            .ty(value)
            .shape
            .iter()
            .enumerate()
            .all(|(own, size)| {
                if Some(own) == axis {
                    size.exact_div(self.batch)
                        .is_some_and(|places| self.ignores_batch(&places))
                } else {
                    self.ignores_batch(size)
                }
            })
    }

    fn ignores_batch(&self, size: &Dim) -> bool {
        self.batch
            .as_symbol()
            .is_none_or(|batch| !size.symbols().contains(&batch))
    }

    fn operands(&self, node: &Node, axis: Option<usize>) -> Option<Vec<Need>> {
        let axes = match axis {
            Some(axis) => self.operand_axes(node, axis)?,
            None if self
                .batch
                .as_symbol()
                .is_some_and(|batch| self.graph.symbols_of(node).contains(batch)) =>
            {
                return None;
            }
            None => vec![None; node.operands.len()],
        };
        Some(node.operands.iter().copied().zip(axes).collect())
    }

    fn operand_axes(&self, node: &Node, axis: usize) -> Option<Vec<Option<usize>>> {
        let shape = &self.graph.ty(node.results[0]).shape;
        let unless = |mixes: bool| (!mixes).then(|| vec![Some(axis)]);
        match &node.op {
            Op::Reshape(_) => {
                let old = &self.graph.ty(node.operands[0]).shape;
                let before = Dim::product(&shape[..axis]);
                let starts_alike = |&own: &usize| Dim::product(&old[..own]) == before;
                Some(vec![Some((0..old.len()).rfind(starts_alike)?)])
            }
            Op::Conv(_) if axis == 0 => Some(vec![Some(0), None]),
            Op::Windows(windows) => unless(axis == windows.axis || axis + 1 == shape.len()),
            Op::Scan(scan) => unless(axis == scan.axis),
            Op::ArgSort(_) => unless(axis + 1 == shape.len()),
            Op::Reinterpret(_) => unless(false),
            Op::Slice(slice) if !self.ignores_batch(&slice.start) => None,
            Op::Pad(pad) if !pad.before.iter().all(|size| self.ignores_batch(size)) => None,
            _ => sources(self.graph, node, axis),
        }
    }

    /// transformers reads its attention mask as `mask.flatten()[entry * length + place]`.
    fn lookup_in_own_entry(&self, node: &Node, axis: usize) -> Option<Vec<Need>> {
        let (Op::Gather(gather), [None, Some(own)]) =
            (&node.op, &sources(self.graph, node, axis)?[..])
        else {
            return None;
        };
        let table = node.operands[0];
        let Offsets { stride, reach } = self.offsets((node.operands[1], Some(*own)), 0)?;
        let stays_within = self.graph.ty(table).shape[gather.axis] == self.batch * &stride
            && reach + Dim::ONE == stride;
        stays_within.then(|| vec![(table, Some(gather.axis))])
    }

    fn offsets(&self, (value, axis): Need, depth: usize) -> Option<Offsets> {
        /// Deeper than exporters go, and shallow enough for the sums of a hostile graph.
        const MAX_DEPTH: usize = 16;
        let node = self
            .graph
            .producer(value)
            .filter(|_| depth < MAX_DEPTH && self.has_batch_only_in(value, axis))?;
        if let Op::Iota(iota) = &node.op {
            let stride = if axis.is_some() {
                iota.len.exact_div(self.batch)?
            } else {
                Dim::ZERO
            };
            return Some(Offsets {
                reach: if axis.is_some() { &stride } else { &iota.len } - &Dim::ONE,
                stride,
            });
        }
        // A short iota has been folded into a constant.
        if let (Op::Const(constant), None) = (&node.op, axis) {
            let reach = constant
                .value
                .ints()
                .into_iter()
                .try_fold(0, |most, own| (own >= 0).then(|| own.max(most)));
            return Some(Offsets {
                stride: Dim::ZERO,
                reach: i64::from(i32::try_from(reach?).ok()?).into(),
            });
        }
        let operands = self.operands(node, axis)?;
        let of = |index: usize| self.offsets(operands[index], depth + 1);
        match (&node.op, self.graph.producer(operands.first()?.0)) {
            (Op::Broadcast(_) | Op::Reshape(_), _) => of(0),
            (
                Op::Gather(_),
                Some(Node {
                    op: Op::Iota(_), ..
                }),
            ) => of(1),
            (
                Op::Slice(slice),
                Some(Node {
                    op: Op::Concat(concat),
                    operands: parts,
                    ..
                }),
            ) => {
                let is_column = |part: &Value| self.graph.ty(*part).shape[slice.axis].is(1);
                if slice.axis != concat.axis || !slice.len.is(1) || !parts.iter().all(is_column) {
                    return None;
                }
                self.offsets((*parts.get(slice.start.as_size()?)?, axis), depth + 1)
            }
            (Op::Binary(binary), _) if binary.function == BinaryFn::Add => {
                let left = of(0)?;
                let right = of(1)?;
                Some(Offsets {
                    stride: left.stride + right.stride,
                    reach: left.reach + right.reach,
                })
            }
            (Op::Binary(binary), _) if binary.function == BinaryFn::Mul => {
                let offsets = of(0)?;
                let factor = self.as_length(operands[1].0)?;
                Some(Offsets {
                    stride: &offsets.stride * &factor,
                    reach: &offsets.reach * &factor,
                })
            }
            _ => None,
        }
    }

    /// The size of an input's axis, or a count, if all elements of `value` hold that.
    fn as_length(&self, value: Value) -> Option<Dim> {
        let node = self.graph.producer(value)?;
        let length = match &node.op {
            Op::Broadcast(_) => return self.as_length(node.operands[0]),
            Op::SizeValues(sizes) if sizes.values.len() == 1 => sizes.values[0].clone(),
            _ => (self.graph.scalar(value)? as i64).into(),
        };
        (Dim::ZERO.is_at_most(&length) && self.ignores_batch(&length)).then_some(length)
    }
}

/// Whether `constant` is the same for all `entries` along `axis`, as when a broadcast over a fixed
/// batch has been folded.
fn is_alike_for_all(constant: &Tensor, axis: usize, entries: usize) -> bool {
    let entry_bytes =
        constant.shape()[axis..].iter().product::<usize>() / entries * constant.dtype().size();
    let is_alike = |all: &[u8]| {
        all.chunks(entry_bytes)
            .all(|entry| *entry == all[..entry_bytes])
    };
    constant.is_empty() || constant.bytes().chunks(entries * entry_bytes).all(is_alike)
}
