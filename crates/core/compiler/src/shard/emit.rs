//! Builds one rank's graph from the ways of the nodes, with the collectives between their layouts.

use std::collections::BTreeMap;

use schwann_ir::ops::{
    AllGather, BinaryFn, Comparison, CopyToParallelRegion, Group, Param, ReduceScatter, Reduction,
    Slice, UnaryFn,
};
use schwann_ir::{Builder, DType, Dim, Expr, Graph, Name, Node, Op, Tensor, Type, Value};

use super::Share;
use super::choice::Role;
use super::layout::{Layout, Way};
use super::passage::descendants;
use super::split::Split;
use crate::axes::resized;

/// What a rank has of a value.
#[derive(Clone)]
enum Held<'g> {
    Whole(Expr<'g>),
    Part(Expr<'g>, Split),
    /// Rows from a table, which are right only where the mask holds. They are summed once they have
    /// been decoded.
    Picked(Expr<'g>, Expr<'g>),
}

pub(super) struct Emitter<'a, 'g> {
    graph: &'a Graph,
    group: &'a Group,
    builder: &'g Builder,
    /// For each value, whether it may need a gradient.
    is_trained: Vec<bool>,
    held: Vec<Option<Held<'g>>>,
    pub shares: BTreeMap<Name, Share>,
}

impl<'a, 'g> Emitter<'a, 'g> {
    pub fn new(
        graph: &'a Graph,
        group: &'a Group,
        builder: &'g Builder,
        inputs: Vec<Layout>,
    ) -> Self {
        let is_trained = descendants(graph, false, |node| {
            matches!(
                node.op,
                Op::Param(Param { frozen: false, .. }) | Op::Receive(_)
            )
        });
        let mut this = Self {
            graph,
            group,
            builder,
            is_trained,
            held: vec![None; graph.value_count()],
            shares: BTreeMap::new(),
        };
        for (port, layout) in graph.inputs().iter().zip(inputs) {
            let input = builder.input(port.name.clone(), this.own_type(port.value, &layout));
            this.held[port.value.index()] = Some(held(input, layout));
        }
        this
    }

    pub fn node(&mut self, node: &Node, way: Way) {
        self.builder.set_origin(node.origin.clone());
        if way.result.is_none() && way.role.is_none() {
            return self.whole_node(node);
        }
        let result = node.results[0];
        let own = match (&node.op, &way.role, way.result) {
            (Op::Param(param), _, Some(split)) => {
                self.shares.insert(
                    param.name.clone(),
                    Share::of(&param.ty, &split, self.group.place),
                );
                let ty = self.own_type(result, &Some(split.clone()));
                Held::Part(
                    self.builder.apply(
                        Param {
                            ty,
                            ..param.clone()
                        },
                        &[],
                    ),
                    split,
                )
            }
            (Op::Slice(slice), _, Some(split)) if slice.axis == split.axis => {
                self.slice(node, slice, split)
            }
            (op, role, split) => {
                let operands: Vec<Expr> = node
                    .operands
                    .iter()
                    .zip(&way.operands)
                    .map(|(&own, layout)| self.read(own, layout))
                    .collect();
                match (role, split) {
                    (Some(Role::Lookup(rows)), _) => {
                        self.look_up(node, rows, operands[0], operands[1])
                    }
                    (Some(Role::Loss(classes)), _) => {
                        Held::Whole(self.loss(node, classes, operands[0], operands[1]))
                    }
                    (_, None) => self.sum(self.builder.apply(op.clone(), &operands), way.wanted),
                    (_, Some(split)) => {
                        let len = &self.own_type(result, &Some(split.clone())).shape[split.axis];
                        Held::Part(
                            self.builder
                                .apply(resized(op.clone(), split.axis, len), &operands),
                            split,
                        )
                    }
                }
            }
        };
        self.held[result.index()] = Some(own);
    }

    /// An output. State stays as it is split.
    pub fn output(&self, value: Value, is_state: bool) -> Expr<'g> {
        match self.held(value) {
            Held::Part(own, _) if is_state => own,
            _ => self.whole(value),
        }
    }

    fn held(&self, value: Value) -> Held<'g> {
        self.held[value.index()]
            .clone()
            .expect("defined before its use")
    }

    fn own_type(&self, value: Value, layout: &Layout) -> Type {
        let mut ty = self.graph.ty(value).clone();
        if let Some(split) = layout {
            ty.shape[split.axis] = split
                .lens(&ty.shape[split.axis], self.group)
                .swap_remove(self.group.place);
        }
        ty
    }

    fn whole_node(&mut self, node: &Node) {
        let decodes = matches!(node.op, Op::Cast(_) | Op::Dequantize(_));
        let mask =
            node.operands
                .first()
                .filter(|_| decodes)
                .and_then(|&rows| match self.held(rows) {
                    Held::Picked(_, mask) => Some(mask),
                    _ => None,
                });
        let operand = |&value: &Value| match self.held(value) {
            Held::Picked(rows, own) if Some(own) == mask => rows,
            _ => self.whole(value),
        };
        let results = self.builder.apply_all(
            node.op.clone(),
            &node.operands.iter().map(operand).collect::<Vec<_>>(),
        );
        for (old, new) in node.results.iter().zip(results) {
            self.held[old.index()] =
                Some(mask.map_or(Held::Whole(new), |mask| Held::Picked(new, mask)));
        }
    }

    fn whole(&self, value: Value) -> Expr<'g> {
        match self.held(value) {
            Held::Whole(x) => x,
            Held::Picked(rows, mask) => {
                let wide = rows.cast(DType::F32);
                let mask = (mask.rank()..rows.rank()).fold(mask, Expr::unsqueeze);
                mask.select(wide, wide.scalar(0.0))
                    .all_reduce(self.group)
                    .cast(rows.dtype())
            }
            Held::Part(x, split) => {
                let axis = split.axis;
                let len = &self.graph.ty(value).shape[split.axis];
                let joined = self.builder.apply(
                    AllGather {
                        group: self.group.clone(),
                        axis,
                        parts: split.lens(len, self.group),
                    },
                    &[x],
                );
                let Some(owners) = len
                    .as_size()
                    .and_then(|len| split.each_of(len))
                    .filter(|owners| !owners.clone().is_sorted())
                else {
                    return joined;
                };
                let mut order: Vec<(u16, usize)> = owners.zip(0..).collect();
                order.sort_unstable();
                let mut places: Vec<usize> = (0..order.len()).collect();
                places.sort_by_key(|&place| order[place].1);
                joined.gather(
                    axis,
                    self.builder.constant(Tensor::from_ints(
                        DType::I64,
                        &[places.len()],
                        places.into_iter().map(|place| place as i128),
                    )),
                )
            }
        }
    }

    /// `value` in `layout`, for work that differs between the ranks.
    fn read(&self, value: Value, layout: &Layout) -> Expr<'g> {
        match (self.held(value), layout) {
            (Held::Part(x, own), Some(split)) if own == *split => x,
            _ => {
                let whole = self.whole(value);
                let source = self.graph.ty(value);
                let x = if self.is_trained[value.index()] && source.dtype.is_float() {
                    self.diverge(whole)
                } else {
                    whole
                };
                layout.as_ref().map_or(x, |split| self.take(x, split))
            }
        }
    }

    /// Beneath its broadcast, so that less is summed.
    fn diverge(&self, x: Expr<'g>) -> Expr<'g> {
        self.builder
            .apply(
                CopyToParallelRegion {
                    group: self.group.clone(),
                },
                &[x.unbroadcast()],
            )
            .broadcast(&x.shape())
    }

    /// This rank's part of the whole `x`. A scalar stays one.
    fn take(&self, x: Expr<'g>, split: &Split) -> Expr<'g> {
        let axis = split.axis;
        let len = x.dim(split.axis);
        let mut shape = x.shape();
        shape[axis] = split.lens(&len, self.group).swap_remove(self.group.place);
        if x.without_repeats().dim(axis).is(1) && !len.is(1) {
            return x.unbroadcast().broadcast(&shape);
        }
        if let Some(start) = split.start(&len, self.group) {
            return x.slice(axis, &start, &shape[axis], 1);
        }
        let period = Dim::from(split.owners().expect("even parts are in order").len());
        let periods = x.reshape(
            &[
                &shape[..axis],
                &[len.floor_div(&period), period],
                &shape[axis + 1..],
            ]
            .concat(),
        );
        let own: Vec<i64> = split
            .runs(self.group.place)
            .into_iter()
            .flatten()
            .map(|entry| entry as i64)
            .collect();
        periods
            .gather(
                axis + 1,
                self.builder
                    .constant(Tensor::new(&[own.len()], own).expect("it is a vector")),
            )
            .reshape(&shape)
    }

    /// A slice along the axis that is split. Its operand may have been split for other slices too.
    fn slice(&self, node: &Node, slice: &Slice, split: Split) -> Held<'g> {
        let axis = slice.axis;
        let len = split
            .lens(&slice.len, self.group)
            .swap_remove(self.group.place);
        let inside = match self.held(node.operands[0]) {
            Held::Part(x, all) => all
                .entries_before(slice, &split, self.group.place)
                .map(|before| x.slice(axis, &before.into(), &len, 1)),
            _ => None,
        };
        let own = inside.unwrap_or_else(|| {
            self.take(
                self.builder
                    .apply(slice.clone(), &[self.read(node.operands[0], &None)]),
                &split,
            )
        });
        Held::Part(own, split)
    }

    /// The sum of all ranks' `x`, or only the part of it that is `wanted`.
    fn sum(&self, x: Expr<'g>, wanted: Layout) -> Held<'g> {
        let Some(split) =
            wanted.filter(|split| split.start(&x.dim(split.axis), self.group).is_some())
        else {
            return Held::Whole(x.all_reduce(self.group));
        };
        let scatter = ReduceScatter {
            group: self.group.clone(),
            axis: split.axis,
            parts: split.lens(&x.dim(split.axis), self.group),
        };
        Held::Part(self.builder.apply(scatter, &[x]), split)
    }

    /// `indices` into an axis of `len`, counted from the first entry of this rank. One that is out
    /// of range fails on all.
    fn own_indices(&self, indices: Expr<'g>, len: &Dim, split: &Split) -> Expr<'g> {
        let start = split
            .start(len, self.group)
            .expect("the blocks are in order");
        self.builder.iota(len).gather(0, indices) - self.builder.size(&start)
    }

    fn look_up(&self, node: &Node, rows: &Split, table: Expr<'g>, indices: Expr<'g>) -> Held<'g> {
        let own = self.own_indices(indices, &self.graph.ty(node.operands[0]).shape[0], rows);
        let is_below_end = own.compare(Comparison::Less, self.builder.size(&table.dim(0)));
        let is_own = own
            .scalar(0.0)
            .compare(Comparison::AtMost, own)
            .binary(BinaryFn::And, is_below_end);
        Held::Picked(table.gather(0, is_own.select(own, own.scalar(0.0))), is_own)
    }

    /// Only three numbers for each row pass between the ranks.
    fn loss(&self, node: &Node, classes: &Split, logits: Expr<'g>, labels: Expr<'g>) -> Expr<'g> {
        let x = logits.cast(DType::F32);
        let axis = classes.axis;
        let group = self.group;
        let own = self.own_indices(
            labels,
            &self.graph.ty(node.operands[0]).shape[axis],
            classes,
        );
        let gather = AllGather {
            group: group.clone(),
            axis,
            parts: vec![Dim::ONE; group.size()],
        };
        let largest = self
            .builder
            .apply(gather, &[x.detach().reduce(Reduction::Max, &[axis])])
            .reduce(Reduction::Max, &[axis]);
        let is_label = self
            .builder
            .iota(&x.dim(axis))
            .cast(DType::I32)
            .compare(Comparison::Equal, own.cast(DType::I32));
        let terms = [
            (x - largest).unary(UnaryFn::Exp),
            is_label.select(x - largest, x.scalar(0.0)),
        ];
        let [total, picked] =
            terms.map(|each| each.reduce(Reduction::Sum, &[axis]).all_reduce(group));
        (total.unary(UnaryFn::Log) - picked).cast(logits.dtype())
    }
}

fn held(x: Expr<'_>, layout: Layout) -> Held<'_> {
    layout.map_or(Held::Whole(x), |split| Held::Part(x, split))
}
