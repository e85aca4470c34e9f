//! Kernels in which several threads, the lanes, share each row: reductions, softmax and norms.

use schwann_ir::{Dim, ops};
use schwann_plan::{Reduce, Source, View};

use super::elements::register;
use super::parts;
use super::writer::{Shader, Writer, raw, wgsl};

/// How a workgroup divides its threads among rows.
#[derive(Clone, Copy)]
pub(super) struct RowLanes {
    pub threads: usize,
    /// The threads that share one row.
    pub lanes: usize,
    /// The distance between the thread indices of adjacent lanes.
    pub lane_stride: usize,
}

impl RowLanes {
    /// The lanes for rows that are contiguous in memory.
    fn along(len: &Dim) -> Self {
        const EACH: usize = 8;
        let lanes = len
            .as_size()
            .map_or(32, |len| (len / EACH).next_power_of_two().min(256));
        Self {
            threads: lanes.max(64),
            lanes,
            lane_stride: 1,
        }
    }

    /// The lanes for strided rows, where adjacent rows are adjacent in memory.
    fn across(len: &Dim) -> Self {
        let lanes = if len.as_size().is_some_and(|len| len <= 64) {
            1
        } else {
            8
        };
        Self {
            threads: 256,
            lanes,
            lane_stride: 256 / lanes,
        }
    }

    pub fn declare(self, writer: &mut Writer) {
        writer.constant("LANES", self.lanes);
        writer.constant("LANE_STRIDE", self.lane_stride);
    }

    /// The shader that runs `kernel` on each of `count` rows of `len` elements.
    fn finish(self, mut writer: Writer, count: &Dim, len: &Dim, kernel: &str) -> Shader {
        self.declare(&mut writer);
        writer.size("count", count);
        writer.size("len", len);
        writer.add(kernel);
        writer.add(wgsl!("per_row"));
        writer.finish(self.threads, parts(count, self.threads / self.lanes))
    }
}

/// Defines `name(thread, own)`, which reduces over the lanes of a row. `combined` is the expression
/// that combines two values `a` and `b` of type `element`.
pub(super) fn define_lane_reduce(writer: &mut Writer, name: &str, element: &str, combined: &str) {
    writer.add(
        wgsl!("lane_reduce")
            .replace("TOTAL", name)
            .replace("ELEMENT", element)
            .replace("COMBINED", combined),
    );
}

pub(super) fn reduce(mut writer: Writer, reduce: &Reduce, operands: &[View]) -> Shader {
    let Reduce {
        reduction,
        dtype,
        len,
        prologue,
        epilogue,
        split,
    } = reduce;
    let output = &operands[0];
    let kept = operands[0].rank() - usize::from(split.is_some());
    let term_axes = |view: &View| vec![kept, view.rank().saturating_sub(kept)];
    if prologue.is_empty() {
        writer.reader("term", &operands[1], &term_axes(&operands[1]));
    } else {
        writer.fused_expression("term", prologue, operands, None, term_axes);
    }
    writer.fused_expression("finish", epilogue, operands, Some(*dtype), |view| {
        vec![view.rank()]
    });
    writer.output(output, &[output.rank()]);
    writer.reduction(*reduction, *dtype);
    define_lane_reduce(&mut writer, "total", register(*dtype), "combine(a, b)");
    let split = split.map_or(len.clone(), Dim::from);
    writer.size("split_len", &split);
    writer.size("splits", &Dim::product(&output.shape[kept..]));

    let has_rows = |view: &View| view.rank() > kept && view.is_contiguous(view.rank() - 1);
    let is_read = |operand| {
        prologue
            .iter()
            .flat_map(|term| &term.sources)
            .any(|(source, _)| *source == Source::Operand(operand))
    };
    let mut terms = (1..operands.len()).filter(|&operand| operand == 1 || is_read(operand));
    let is_alone = Dim::product(&output.shape[..kept]).is(1);
    let lanes = if is_alone || terms.any(|term| has_rows(&operands[term])) {
        RowLanes::along(&split)
    } else {
        RowLanes::across(&split)
    };
    lanes.finish(writer, &Dim::product(&output.shape), len, wgsl!("reduce"))
}

/// The shader that runs `kernel` on the rows of the first input. The kernel calls the first inputs
/// by `names`.
fn over_rows(mut writer: Writer, operands: &[View], names: &[&str], kernel: &str) -> Shader {
    let x = &operands[1];
    let axes = [operands[1].rank() - 1, 1];
    writer.output(&operands[0], &axes);
    for (name, view) in names.iter().zip(&operands[1..]) {
        writer.reader(name, view, &axes);
    }
    define_lane_reduce(&mut writer, "sum", "f32", "a + b");
    RowLanes::along(&x.shape[axes[0]]).finish(
        writer,
        &Dim::product(&x.shape[..axes[0]]),
        &x.shape[axes[0]],
        kernel,
    )
}

fn with_softmax_stats(mut writer: Writer) -> Writer {
    define_lane_reduce(&mut writer, "largest", "f32", "max(a, b)");
    writer.add(wgsl!("softmax_stats"));
    writer
}

pub(super) fn softmax(writer: Writer, operands: &[View]) -> Shader {
    over_rows(
        with_softmax_stats(writer),
        operands,
        &["x"],
        wgsl!("softmax"),
    )
}

pub(super) fn cross_entropy(mut writer: Writer, operands: &[View]) -> Shader {
    writer.has_math = true;
    writer.reader("label", &raw(&operands[2]), &[operands[2].rank()]);
    over_rows(
        with_softmax_stats(writer),
        operands,
        &["x"],
        wgsl!("cross_entropy"),
    )
}

/// A norm or its gradient. `last` is the kernel's name for the third input.
pub(super) fn norm(
    mut writer: Writer,
    norm: &ops::Norm,
    operands: &[View],
    last: &str,
    kernel: &str,
) -> Shader {
    writer.flag("CENTERED", norm.centered);
    writer.float("epsilon", norm.eps);
    writer.add(wgsl!("moments"));
    over_rows(writer, operands, &["x", "gain", last], kernel)
}
