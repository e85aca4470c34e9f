//! Kernels in which several threads, the lanes, share each row: softmax, norms and rotations.

use schwann_ir::{Dim, ops};
use schwann_plan::View;

use super::access::vector_width;
use super::writer::{Writer, raw, wgsl};
use super::{Shader, THREADS, parts};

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
    /// The lanes for rows of so many `vectors` that are contiguous in memory.
    pub fn along(vectors: &Dim) -> Self {
        /// Lanes within a subgroup need no barriers, so each takes more before there are more.
        const SUBGROUP: usize = 32;
        let lanes = match vectors.as_size() {
            None => SUBGROUP,
            Some(len) if len <= 4 * SUBGROUP => (len / 2).next_power_of_two().min(SUBGROUP),
            Some(len) => (len / 2).next_power_of_two().min(THREADS),
        };
        Self {
            threads: lanes.max(128),
            lanes,
            lane_stride: 1,
        }
    }

    /// The lanes for strided rows of `len` elements, where adjacent rows are adjacent in memory.
    pub fn across(len: &Dim) -> Self {
        let lanes = match len.as_size() {
            Some(..=16) => 1,
            Some(..=128) => 8,
            _ => 32,
        };
        Self {
            threads: THREADS,
            lanes,
            lane_stride: THREADS / lanes,
        }
    }

    pub fn declare(self, writer: &mut Writer) {
        writer.constant("LANES", self.lanes);
        writer.constant("LANE_STRIDE", self.lane_stride);
    }

    /// The shader that runs `kernel` on each of `count` rows of length `len`. The lanes must have
    /// been declared.
    pub fn finish(self, mut writer: Writer, count: &Dim, len: &Dim, kernel: &str) -> Shader {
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
    let mut code = wgsl!("lane_reduce").to_owned();
    let mut entry = "TOTAL_by_tree";
    if let Some(size) = writer.target.subgroup_size {
        code += &wgsl!("lane_reduce_by_shuffles").replace("SUBGROUP", &format!("{size}u"));
        entry = "TOTAL_by_shuffles";
    }
    code += &format!(
        "fn TOTAL(thread: u32, own: ELEMENT) -> ELEMENT {{ return {entry}(thread, own); }}"
    );
    writer.add(
        code.replace("TOTAL", name)
            .replace("ELEMENT", element)
            .replace("COMBINED", combined),
    );
}

/// The shader that runs `kernel` on the rows of `inputs`, which it calls by their names. It writes
/// rows of the same length to `output`, if there is one.
fn over_rows(
    mut writer: Writer,
    output: Option<&View>,
    inputs: &[(&str, &View)],
    kernel: &str,
) -> Shader {
    let (_, x) = inputs[0];
    let axes = [x.rank() - 1, 1];
    let width = vector_width(output.into_iter().chain([x]));
    let vectors = x.shape[axes[0]].floor_div(&width.into());
    let lanes = RowLanes::along(&vectors);
    lanes.declare(&mut writer);
    writer.constant("WIDTH", width);
    if let Some(output) = output {
        writer.vector_output(output, &axes, width);
    }
    for (name, view) in inputs {
        writer.vector_reader(name, view, &axes, width);
    }
    define_lane_reduce(&mut writer, "sum", "f32", "a + b");
    lanes.finish(writer, &Dim::product(&x.shape[..axes[0]]), &vectors, kernel)
}

fn define_softmax_stats(writer: &mut Writer) {
    define_lane_reduce(writer, "largest", "f32", "max(a, b)");
    writer.add(wgsl!("softmax_stats"));
}

pub(super) fn softmax(mut writer: Writer, operands: &[View]) -> Shader {
    define_softmax_stats(&mut writer);
    let inputs = [("x", &operands[1])];
    over_rows(writer, Some(&operands[0]), &inputs, wgsl!("softmax"))
}

pub(super) fn cross_entropy(mut writer: Writer, operands: &[View]) -> Shader {
    let [output, logits, labels] = [0, 1, 2].map(|operand| &operands[operand]);
    writer.shader.has_math = true;
    define_softmax_stats(&mut writer);
    writer.output(output, &[output.rank()]);
    writer.reader("logit", logits, &[logits.rank() - 1, 1]);
    writer.reader("label", &raw(labels), &[labels.rank()]);
    over_rows(writer, None, &[("x", logits)], wgsl!("cross_entropy"))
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
    let inputs: Vec<_> = ["x", "gain", last]
        .into_iter()
        .zip(&operands[1..])
        .collect();
    over_rows(writer, Some(&operands[0]), &inputs, kernel)
}

pub(super) fn hadamard(mut writer: Writer, operands: &[View]) -> Shader {
    let output = &operands[0];
    let axes = [output.rank()];
    let row_len = output.shape[output.rank() - 1].as_size();
    let block_len = ops::Hadamard::block_len(row_len.expect("the length is fixed"));
    let count = Dim::product(&output.shape);
    writer.output(output, &axes);
    writer.reader("x", &operands[1], &axes);
    if let Some(factors) = operands.get(2) {
        writer.reader("factors", factors, &axes);
        writer.add("fn scaled(i: u32) -> f32 { return x(i) * factors(i); }");
    } else {
        writer.add("fn scaled(i: u32) -> f32 { return x(i); }");
    }
    writer.constant("BLOCK", block_len);
    writer.float("norm", (block_len as f64).sqrt().recip());
    writer.size("count", &count);
    writer.add(wgsl!("hadamard"));
    writer.finish(THREADS, parts(&count, THREADS))
}
