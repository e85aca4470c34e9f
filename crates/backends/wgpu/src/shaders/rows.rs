//! Kernels in which a team of threads goes along each row: reductions, softmax and norms.

use schwann_ir::{Dim, ops};
use schwann_plan::Source;
use schwann_plan::{Reduce, View};

use super::elements::register;
use super::parts;
use super::writer::{Program, Writer, raw, wgsl};

/// How a workgroup divides its threads among rows.
#[derive(Clone, Copy)]
pub(super) struct Teams {
    pub threads: usize,
    /// The threads of each team.
    pub lanes: usize,
    /// The distance between them.
    pub lane_step: usize,
}

impl Teams {
    /// For rows whose elements are neighbours in memory.
    fn along(len: &Dim) -> Self {
        const EACH: usize = 8;
        let lanes = len
            .as_size()
            .map_or(32, |len| (len / EACH).next_power_of_two().min(256));
        Self {
            threads: lanes.max(64),
            lanes,
            lane_step: 1,
        }
    }

    /// For rows that are neighbours of each other.
    fn across(len: &Dim) -> Self {
        let lanes = if len.as_size().is_some_and(|len| len <= 64) {
            1
        } else {
            8
        };
        Self {
            threads: 256,
            lanes,
            lane_step: 256 / lanes,
        }
    }

    pub fn declare(self, writer: &mut Writer) {
        writer.constant("LANES", self.lanes);
        writer.constant("LANE_STEP", self.lane_step);
    }

    /// `kernel` works on each of `count` rows.
    fn finish(self, mut writer: Writer, count: &Dim, len: &Dim, kernel: &str) -> Program {
        self.declare(&mut writer);
        writer.size("count", count);
        writer.size("len", len);
        writer.add(kernel);
        writer.add(wgsl!("teams"));
        writer.finish(self.threads, parts(count, self.threads / self.lanes))
    }
}

/// Defines `name(thread, own)`, the total over a team. Two values `a` and `b` of type `element` are
/// `combined`.
pub(super) fn team_total(writer: &mut Writer, name: &str, element: &str, combined: &str) {
    writer.add(
        wgsl!("team")
            .replace("TOTAL", name)
            .replace("ELEMENT", element)
            .replace("COMBINED", combined),
    );
}

pub(super) fn reduce(mut writer: Writer, reduce: &Reduce, operands: &[View]) -> Program {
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
        writer.formula("term", prologue, operands, None, term_axes);
    }
    writer.formula("finish", epilogue, operands, Some(*dtype), |view| {
        vec![view.rank()]
    });
    writer.output(output, &[output.rank()]);
    writer.reduction(*reduction, *dtype);
    team_total(&mut writer, "total", register(*dtype), "combine(a, b)");
    let split = split.map_or(len.clone(), Dim::from);
    writer.size("split", &split);
    writer.size("stretches", &Dim::product(&output.shape[kept..]));

    let has_rows = |view: &View| view.rank() > kept && view.is_contiguous(view.rank() - 1);
    let is_read = |operand| {
        prologue
            .iter()
            .flat_map(|term| &term.sources)
            .any(|(source, _)| *source == Source::Operand(operand))
    };
    let mut terms = (1..operands.len()).filter(|&operand| operand == 1 || is_read(operand));
    let is_alone = Dim::product(&output.shape[..kept]).is(1);
    let teams = if is_alone || terms.any(|term| has_rows(&operands[term])) {
        Teams::along(&split)
    } else {
        Teams::across(&split)
    };
    teams.finish(writer, &Dim::product(&output.shape), len, wgsl!("reduce"))
}

/// For a `kernel` whose first inputs have these `names`, and the rows of the first.
fn over_rows(mut writer: Writer, operands: &[View], names: &[&str], kernel: &str) -> Program {
    let x = &operands[1];
    let axes = [operands[1].rank() - 1, 1];
    writer.output(&operands[0], &axes);
    for (name, view) in names.iter().zip(&operands[1..]) {
        writer.reader(name, view, &axes);
    }
    team_total(&mut writer, "sum", "f32", "a + b");
    Teams::along(&x.shape[axes[0]]).finish(
        writer,
        &Dim::product(&x.shape[..axes[0]]),
        &x.shape[axes[0]],
        kernel,
    )
}

fn with_powers(mut writer: Writer) -> Writer {
    team_total(&mut writer, "largest", "f32", "max(a, b)");
    writer.add(wgsl!("powers"));
    writer
}

pub(super) fn softmax(writer: Writer, operands: &[View]) -> Program {
    over_rows(with_powers(writer), operands, &["x"], wgsl!("softmax"))
}

pub(super) fn cross_entropy(mut writer: Writer, operands: &[View]) -> Program {
    writer.has_math = true;
    writer.reader("label", &raw(&operands[2]), &[operands[2].rank()]);
    over_rows(
        with_powers(writer),
        operands,
        &["x"],
        wgsl!("cross_entropy"),
    )
}

/// A norm or its gradient, whose `last` input differs.
pub(super) fn norm(
    mut writer: Writer,
    norm: &ops::Norm,
    operands: &[View],
    last: &str,
    kernel: &str,
) -> Program {
    writer.flag("CENTERED", norm.centered);
    writer.float("epsilon", norm.eps);
    writer.add(wgsl!("moments"));
    over_rows(writer, operands, &["x", "gain", last], kernel)
}
