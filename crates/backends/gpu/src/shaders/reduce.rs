//! Reductions, with their prologues and epilogues.

use schwann_ir::Dim;
use schwann_plan::{Reduce, View, row_major};

use super::Shader;
use super::access::{coalesce, vector_width};
use super::elements::register;
use super::fused::operands_read;
use super::rows::{RowLanes, define_lane_reduce};
use super::writer::{Writer, wgsl};

/// A reduction whose operands have as few axes as possible.
struct Reduction<'a> {
    reduce: &'a Reduce,
    /// The output, which has an axis for the splits even if there is one, and then the inputs.
    operands: Vec<View>,
    /// The operands that the terms are made of.
    terms: Vec<usize>,
    kept_axes: usize,
    reduced_axes: usize,
}

pub(super) fn reduce(mut writer: Writer, reduce: &Reduce, operands: &[View]) -> Shader {
    let reduction = Reduction::new(reduce, operands);
    let output = &reduction.operands[0];
    writer.reduction(reduce.reduction, reduce.dtype);
    writer.size("splits", &output.shape[reduction.kept_axes]);
    let has_rows = |view: &View| view.strides[view.rank() - 1].is(1);
    let is_alone = Dim::product(&output.shape[..reduction.kept_axes]).is(1);
    if is_alone || reduction.term_views().any(has_rows) {
        reduction.along_rows(writer)
    } else {
        reduction.down_columns(writer)
    }
}

impl<'a> Reduction<'a> {
    fn new(reduce: &'a Reduce, operands: &[View]) -> Self {
        let mut operands = operands.to_vec();
        if reduce.split.is_none() {
            operands[0] = operands[0].insert(operands[0].rank(), &Dim::ONE, Dim::ZERO);
        }
        let kept = 0..operands[0].rank() - 1;
        let kept_axes = coalesce(&mut Vec::from_iter(&mut operands), kept);

        let terms = if reduce.prologue.is_empty() {
            vec![1]
        } else {
            Vec::from_iter(operands_read(&reduce.prologue))
        };
        let mut term_views = Vec::new();
        for (index, view) in operands.iter_mut().enumerate() {
            if terms.contains(&index) {
                term_views.push(view);
            }
        }
        let rank = term_views.first().map_or(kept_axes, |view| view.rank());
        let reduced_axes = coalesce(&mut term_views, kept_axes..rank);
        Self {
            reduce,
            operands,
            terms,
            kept_axes,
            reduced_axes,
        }
    }

    fn term_views(&self) -> impl Iterator<Item = &View> {
        self.terms.iter().map(|&term| &self.operands[term])
    }

    /// The terms of each partial total.
    fn split_len(&self) -> Dim {
        self.reduce.split.map_or(self.reduce.len.clone(), Dim::from)
    }

    /// Defines `term`, for vectors along the last axis of `operands`, and `total`.
    fn define_terms(&self, writer: &mut Writer, operands: &[View], axes: &[usize], width: usize) {
        let prologue = &self.reduce.prologue;
        if prologue.is_empty() {
            writer.vector_reader("term", &operands[1], axes, width);
        } else {
            writer.fused_expression("term", prologue, operands, None, axes, Some(width));
        }
        let element = register(self.reduce.dtype);
        writer.vector_type(self.reduce.dtype, width);
        define_lane_reduce(writer, "total", element, "combine(a, b)");
    }

    fn define_epilogue(&self, writer: &mut Writer, width: Option<usize>) {
        let Reduce {
            epilogue, dtype, ..
        } = self.reduce;
        let axes = [self.kept_axes];
        writer.fused_expression(
            "finish",
            epilogue,
            &self.operands,
            Some(*dtype),
            &axes,
            width,
        );
    }

    /// The shader for terms that are neighbours in memory. A vector holds terms of one total.
    fn along_rows(&self, mut writer: Writer) -> Shader {
        let width = vector_width(self.term_views());
        let split_len = self.split_len().floor_div(&width.into());
        let lanes = RowLanes::along(&split_len);
        lanes.declare(&mut writer);
        let axes = [self.kept_axes, self.reduced_axes];
        self.define_terms(&mut writer, &self.operands, &axes, width);
        self.define_epilogue(&mut writer, None);
        let output = &self.operands[0];
        writer.output(output, &[self.kept_axes, 1]);
        writer.size("split_len", &split_len);
        let len = self.reduce.len.floor_div(&width.into());
        let count = Dim::product(&output.shape);
        lanes.finish(writer, &count, &len, wgsl!("reduce_rows"))
    }

    /// The shader for totals that are neighbours in memory. A vector holds a term of each of
    /// several.
    fn down_columns(&self, mut writer: Writer) -> Shader {
        let kept_last = |view: &View| {
            let mut order = row_major(view.rank());
            order.rotate_left(self.kept_axes);
            view.select(&order)
        };
        let operands: Vec<View> = self.operands.iter().map(kept_last).collect();
        let width = vector_width(&operands);
        let lanes = RowLanes::across(&self.split_len());
        lanes.declare(&mut writer);
        let axes = [self.reduced_axes, self.kept_axes];
        self.define_terms(&mut writer, &operands, &axes, width);
        self.define_epilogue(&mut writer, Some(width));
        let output = &operands[0];
        writer.vector_output(output, &[1, self.kept_axes], width);
        writer.size("split_len", &self.split_len());
        let columns = Dim::product(&output.shape[1..]).floor_div(&width.into());
        writer.size("columns", &columns);
        let count = &output.shape[0] * &columns;
        lanes.finish(writer, &count, &self.reduce.len, wgsl!("reduce_columns"))
    }
}
