//! Gather and scatter.

use schwann_ir::Dim;
use schwann_ir::ops::Reduction;
use schwann_plan::{View, row_major};

use super::access::{coalesce, vector_width};
use super::elements::register;
use super::rows::{RowLanes, define_lane_reduce};
use super::writer::{Writer, raw, wgsl};
use super::{Shader, THREADS, Target, for_each, for_each_vector, moved};

pub(super) fn gather(mut writer: Writer, operands: &[View]) -> Shader {
    let [mut output, mut table] = moved(&operands[0], &operands[1]);
    let mut indices = raw(&operands[2]);
    let own_axes = 0..output.rank();
    let rank = coalesce(&mut [&mut output, &mut table, &mut indices], own_axes);
    // A vector comes from one entry.
    let width = if indices.repeats(rank - 1) {
        vector_width([&output])
    } else {
        1
    };
    let mut entries_first = row_major(rank + 1);
    entries_first.rotate_right(1);
    writer.size("entries", &table.shape[rank]);
    writer.vector_reader("table", &table.select(&entries_first), &[1, rank], width);
    writer.vector_reader("index", &indices, &[rank], width);
    for_each_vector(writer, &output, width, wgsl!("gather"))
}

/// The shaders for a scatter. The first compares every update with every other, so it is only for
/// a moderate number of them.
pub(super) fn scatter(
    target: Target,
    reduction: Option<Reduction>,
    operands: &[View],
) -> Vec<Shader> {
    const MOST_COMPARED: usize = 1 << 14;
    /// A narrower update is not worth a group of lanes.
    const LEAST_LEN: usize = 16;
    let [mut output, mut updates] = match reduction {
        Some(_) => [operands[0].clone(), operands[2].clone()],
        None => moved(&operands[0], &operands[2]),
    };
    let row_axes = 1..output.rank();
    let axes = [1, coalesce(&mut [&mut output, &mut updates], row_axes)];
    let width = vector_width([&output, &updates]);
    let len = Dim::product(&output.shape[1..]);
    let vectors = len.floor_div(&width.into());
    let update_count = &updates.shape[0];

    let writer = || {
        let mut writer = Writer::new(target, "scatter".into(), &output);
        writer.constant("WIDTH", width);
        writer.vector_output(&output, &axes, width);
        writer.vector_reader("present", &output, &axes, width);
        writer.vector_reader("update", &updates, &axes, width);
        writer.reader("index", &raw(&operands[1]), &[1]);
        writer.size("entries", &output.shape[0]);
        writer.flag("REPLACES", reduction.is_none());
        let element = register(output.dtype);
        match reduction {
            Some(reduction) => writer.reduction(reduction, output.dtype),
            None => writer.add(format!(
                "fn combine(a: {element}, b: {element}) -> {element} {{ return b; }}"
            )),
        }
        writer.add(wgsl!("scatter"));
        writer
    };

    let mut shaders = Vec::new();
    if len.as_size().is_none_or(|len| len >= LEAST_LEN) {
        let mut writer = writer();
        let lanes = vectors.as_size().map_or(THREADS, usize::next_power_of_two);
        let lanes = RowLanes {
            threads: THREADS,
            lanes: lanes.clamp(32, THREADS),
            lane_stride: 1,
        };
        lanes.declare(&mut writer);
        define_lane_reduce(&mut writer, "least", "vec2u", "min(a, b)");
        let shader = lanes.finish(writer, update_count, &vectors, wgsl!("scatter_by_update"));
        shaders.push(shader.limited(update_count.clone(), MOST_COMPARED.into()));
    }

    const PARTS: usize = 16;
    let mut writer = writer();
    writer.size("update_count", update_count);
    writer.size("len", &vectors);
    writer.constant("PARTS", PARTS);
    let items = &vectors * &PARTS.into();
    shaders.push(for_each(writer, &items, wgsl!("scatter_by_entry")));
    shaders
}
