//! Builds one rank's graph from the strategies of the nodes, with the collectives between their
//! layouts.

use std::collections::BTreeMap;

use schwann_ir::ops::{
    AllGather, BinaryFn, Comparison, CopyToParallelRegion, Group, Param, ReduceScatter, Reduction,
    Slice, UnaryFn,
};
use schwann_ir::{Builder, DType, Dim, Expr, Graph, Name, Node, Op, Tensor, Type, Value};

use super::TensorShard;
use super::choice::Role;
use super::layout::{Layout, Strategy};
use super::propagate::descendants;
use super::split::Split;
use crate::axes::resized;

/// What a rank has of a value.
#[derive(Clone)]
enum Local<'g> {
    Whole(Expr<'g>),
    Part(Expr<'g>, Split),
    /// Rows looked up in a split table, and the mask of those that this rank owns. They are
    /// all-reduced after they have been dequantized.
    MaskedRows(Expr<'g>, Expr<'g>),
}

pub(super) struct Emitter<'a, 'g> {
    graph: &'a Graph,
    group: &'a Group,
    builder: &'g Builder,
    /// For each value, whether it may need a gradient.
    is_trained: Vec<bool>,
    local: Vec<Option<Local<'g>>>,
    pub shards: BTreeMap<Name, TensorShard>,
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
            local: vec![None; graph.value_count()],
            shards: BTreeMap::new(),
        };
        for (port, layout) in graph.inputs().iter().zip(inputs) {
            let input = builder.input(port.name.clone(), this.own_type(port.value, &layout));
            this.local[port.value.index()] = Some(local(input, layout));
        }
        this
    }

    pub fn node(&mut self, node: &Node, strategy: Strategy) {
        self.builder.set_origin(node.origin.clone());
        if strategy.result.is_none() && strategy.role.is_none() {
            return self.whole_node(node);
        }
        let result = node.results[0];
        let own = match (&node.op, &strategy.role, strategy.result) {
            (Op::Param(param), _, Some(split)) => {
                self.shards.insert(
                    param.name.clone(),
                    TensorShard::of(&param.ty, &split, self.group.place),
                );
                let ty = self.own_type(result, &Some(split.clone()));
                Local::Part(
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
                    .zip(&strategy.operands)
                    .map(|(&own, layout)| self.read(own, layout))
                    .collect();
                match (role, split) {
                    (Some(Role::Lookup(rows)), _) => {
                        self.look_up(node, rows, operands[0], operands[1])
                    }
                    (Some(Role::Loss(classes)), _) => {
                        Local::Whole(self.loss(node, classes, operands[0], operands[1]))
                    }
                    (_, None) => {
                        self.sum(self.builder.apply(op.clone(), &operands), strategy.wanted)
                    }
                    (_, Some(split)) => {
                        let len = &self.own_type(result, &Some(split.clone())).shape[split.axis];
                        Local::Part(
                            self.builder
                                .apply(resized(op.clone(), split.axis, len), &operands),
                            split,
                        )
                    }
                }
            }
        };
        self.local[result.index()] = Some(own);
    }

    /// The expression for an output. State stays split; anything else is gathered.
    pub fn output(&self, value: Value, is_state: bool) -> Expr<'g> {
        match self.local(value) {
            Local::Part(own, _) if is_state => own,
            _ => self.whole(value),
        }
    }

    fn local(&self, value: Value) -> Local<'g> {
        self.local[value.index()]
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
        let dequantizes = matches!(node.op, Op::Cast(_) | Op::Dequantize(_));
        let mask = node
            .operands
            .first()
            .filter(|_| dequantizes)
            .and_then(|&rows| match self.local(rows) {
                Local::MaskedRows(_, mask) => Some(mask),
                _ => None,
            });
        let operand = |&value: &Value| match self.local(value) {
            Local::MaskedRows(rows, own) if Some(own) == mask => rows,
            _ => self.whole(value),
        };
        let results = self.builder.apply_all(
            node.op.clone(),
            &node.operands.iter().map(operand).collect::<Vec<_>>(),
        );
        for (old, new) in node.results.iter().zip(results) {
            self.local[old.index()] =
                Some(mask.map_or(Local::Whole(new), |mask| Local::MaskedRows(new, mask)));
        }
    }

    fn whole(&self, value: Value) -> Expr<'g> {
        match self.local(value) {
            Local::Whole(x) => x,
            Local::MaskedRows(rows, mask) => {
                let wide = rows.cast(DType::F32);
                let mask = (mask.rank()..rows.rank()).fold(mask, Expr::unsqueeze);
                mask.select(wide, wide.scalar(0.0))
                    .all_reduce(self.group)
                    .cast(rows.dtype())
            }
            Local::Part(x, split) => {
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
        match (self.local(value), layout) {
            (Local::Part(x, own), Some(split)) if own == *split => x,
            _ => {
                let whole = self.whole(value);
                let source = self.graph.ty(value);
                let x = if self.is_trained[value.index()] && source.dtype.is_float() {
                    self.copy_to_parallel_region(whole)
                } else {
                    whole
                };
                layout.as_ref().map_or(x, |split| self.take(x, split))
            }
        }
    }

    /// Marks `x` as used differently by each rank, so that its gradient is all-reduced. The mark
    /// goes beneath a broadcast, where the gradient is smaller.
    fn copy_to_parallel_region(&self, x: Expr<'g>) -> Expr<'g> {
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
    fn slice(&self, node: &Node, slice: &Slice, split: Split) -> Local<'g> {
        let axis = slice.axis;
        let len = split
            .lens(&slice.len, self.group)
            .swap_remove(self.group.place);
        let inside = match self.local(node.operands[0]) {
            Local::Part(x, all) => all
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
        Local::Part(own, split)
    }

    /// The sum of all ranks' `x`, or only the part of it that is `wanted`.
    fn sum(&self, x: Expr<'g>, wanted: Layout) -> Local<'g> {
        let Some(split) =
            wanted.filter(|split| split.start(&x.dim(split.axis), self.group).is_some())
        else {
            return Local::Whole(x.all_reduce(self.group));
        };
        let scatter = ReduceScatter {
            group: self.group.clone(),
            axis: split.axis,
            parts: split.lens(&x.dim(split.axis), self.group),
        };
        Local::Part(self.builder.apply(scatter, &[x]), split)
    }

    /// `indices` into an axis of `len`, counted from this rank's first entry. An index that is out
    /// of range fails on every rank.
    fn own_indices(&self, indices: Expr<'g>, len: &Dim, split: &Split) -> Expr<'g> {
        let start = split
            .start(len, self.group)
            .expect("the blocks are in order");
        self.builder.iota(len).gather(0, indices) - self.builder.size(&start)
    }

    fn look_up(&self, node: &Node, rows: &Split, table: Expr<'g>, indices: Expr<'g>) -> Local<'g> {
        let own = self.own_indices(indices, &self.graph.ty(node.operands[0]).shape[0], rows);
        let is_below_end = own.compare(Comparison::Less, self.builder.size(&table.dim(0)));
        let is_own = own
            .scalar(0.0)
            .compare(Comparison::AtMost, own)
            .binary(BinaryFn::And, is_below_end);
        Local::MaskedRows(table.gather(0, is_own.select(own, own.scalar(0.0))), is_own)
    }

    /// Cross-entropy over split classes. Only three numbers for each row pass between the ranks.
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

fn local(x: Expr<'_>, layout: Layout) -> Local<'_> {
    layout.map_or(Local::Whole(x), |split| Local::Part(x, split))
}
