//! Flash attention, with a tile of scores in workgroup memory.

use schwann_ir::Dim;
use schwann_ir::ops::{Attention, EmptyRows, Sequences};
use schwann_plan::View;

use super::parts;
use super::writer::{Shader, Writer, raw, wgsl};

const THREADS: usize = 64;

/// The shaders for attention. In decode each sequence has one query, and a wide tile would be
/// mostly empty, so few queries get a narrow one.
pub(super) fn shaders(attention: &Attention, operands: &[View]) -> Vec<Shader> {
    let queries = &operands[0].shape[operands[0].rank() - 2];
    let sequences = if attention.sequences == Sequences::Dense {
        Dim::ONE
    } else {
        &operands[4].shape[0] - &Dim::ONE
    };
    let few = &sequences * &4_usize.into();
    let with_quads = |quads| shader(attention, operands, &sequences, quads);
    let narrow = (!(&few + &Dim::ONE).is_at_most(queries))
        .then(|| with_quads(1).limited(queries.clone(), few.clone()));
    narrow
        .into_iter()
        .chain((!queries.is_at_most(&few)).then(|| with_quads(4)))
        .collect()
}

/// A shader whose workgroups each take `4 * quads` queries.
fn shader(attention: &Attention, operands: &[View], sequences: &Dim, quads: usize) -> Shader {
    let [output, q, k, v, rest @ ..] = operands else {
        unreachable!("attention has at least four operands")
    };
    let (tables, bias) = rest.split_at(attention.sequences.tables());
    let axis = output.rank() - 2;
    let heads = Dim::product(&output.shape[..axis]);
    let queries = &q.shape[axis];
    let value_dim = &output.shape[axis + 1];
    let head_dim = &q.shape[axis + 1];
    let mut writer = Writer::new("attention".into(), output);
    let is_paged = attention.sequences == Sequences::Paged;
    writer.output(output, &[axis, 1, 1]);
    writer.reader("query", q, &[axis, 1, 1]);
    writer.reader("key", k, &[axis, usize::from(is_paged), 1, 1]);
    writer.reader("value", v, &[axis, usize::from(is_paged), 1, 1]);
    match bias {
        [bias] => writer.reader("bias", bias, &[axis, 1, 1]),
        _ => writer.add("fn bias(head: u32, row: u32, key: u32) -> f32 { return 0.0; }"),
    }
    for (name, table) in ["query_offsets", "key_offsets", "page_table"]
        .into_iter()
        .zip(tables)
    {
        writer.reader(name, &raw(table), &vec![1; table.rank()]);
    }
    writer.add(if tables.is_empty() {
        wgsl!("dense_sequences")
    } else {
        wgsl!("varlen_sequences")
    });
    writer.add(if is_paged {
        wgsl!("keys_in_pages")
    } else {
        wgsl!("keys_in_rows")
    });
    let keys = if let [_, _, table] = tables {
        writer.size("pages", &k.shape[axis]);
        writer.size("page_size", &k.shape[axis + 1]);
        &table.shape[1] * &k.shape[axis + 1]
    } else {
        k.shape[axis].clone()
    };

    // Each part of the value dimension recomputes the scores.
    let columns = if value_dim
        .as_size()
        .is_some_and(|value_dim| value_dim > THREADS)
    {
        2
    } else {
        1
    };
    let tiles = match attention.sequences {
        Sequences::Dense => parts(queries, 4 * quads),
        _ => &queries.floor_div(&(4 * quads).into()) + sequences,
    };
    let value_parts = parts(value_dim, columns * THREADS);
    let sizes = [
        ("queries", queries),
        ("keys", &keys),
        ("head_dim", head_dim),
        ("value_dim", value_dim),
    ];
    for (name, size) in sizes.into_iter().chain([
        ("sequences", sequences),
        ("tiles", &tiles),
        ("parts", &value_parts),
    ]) {
        writer.size(name, size);
    }
    writer.constant("QUADS", quads);
    writer.constant("COLUMNS", columns);
    writer.float("scale", attention.scale);
    writer.flag("CAUSAL", attention.causal);
    writer.flag("MASKING", attention.masking);
    writer.flag("IS_PAGED", is_paged);
    writer.flag("EMPTY_IS_NAN", attention.empty_rows == EmptyRows::Nan);
    writer.add(wgsl!("attention"));
    let usual_keys = if attention.sequences == Sequences::Packed {
        keys.floor_div(&sequences.larger(&Dim::ONE))
    } else {
        keys
    };
    writer.multiply_adds = &(&heads * queries) * &(usual_keys * (head_dim + value_dim));
    writer.finish(THREADS, heads * tiles * value_parts)
}
