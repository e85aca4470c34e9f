//! Flash attention, with a tile of scores in workgroup memory.

use schwann_ir::Dim;
use schwann_ir::ops::{Attention, EmptyRows, Sequences};
use schwann_plan::View;

use super::writer::{Writer, raw, wgsl};
use super::{Shader, Target, parts};

const THREADS: usize = 64;

/// The shaders for attention. In decode each sequence has one query, and a wide tile would be
/// mostly empty, so few queries get a narrow one.
pub(super) fn shaders(target: Target, attention: &Attention, operands: &[View]) -> Vec<Shader> {
    let queries = &operands[0].shape[operands[0].rank() - 2];
    let sequences = sequence_count(attention, operands);
    let few = &sequences * &4_usize.into();
    let with_quads = |quads| shader(target, attention, operands, quads);
    let narrow = (!(&few + &Dim::ONE).is_at_most(queries))
        .then(|| with_quads(1).limited(queries.clone(), few.clone()));
    narrow
        .into_iter()
        .chain((!queries.is_at_most(&few)).then(|| with_quads(4)))
        .collect()
}

/// The number of sequences along the token axis of attention with these `operands`.
pub fn sequence_count(attention: &Attention, operands: &[View]) -> Dim {
    if attention.sequences == Sequences::Dense {
        Dim::ONE
    } else {
        &operands[4].shape[0] - &Dim::ONE
    }
}

/// Defines what any kernel for attention needs besides its queries, keys, values and output: the
/// sizes, the attributes, the bias, and where the keys of each sequence are.
pub fn define_attention(writer: &mut Writer, attention: &Attention, operands: &[View]) {
    let [_, q, k, v, rest @ ..] = operands else {
        unreachable!("attention has at least four operands")
    };
    let (tables, bias) = rest.split_at(attention.sequences.tables());
    let axis = q.rank() - 2;
    let is_paged = attention.sequences == Sequences::Paged;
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

    let queries = &q.shape[axis];
    let head_dim = &q.shape[axis + 1];
    let value_dim = &v.shape[v.rank() - 1];
    let sequences = sequence_count(attention, operands);
    writer.size("queries", queries);
    writer.size("keys", &keys);
    writer.size("head_dim", head_dim);
    writer.size("value_dim", value_dim);
    writer.size("sequences", &sequences);
    writer.float("scale", attention.scale);
    writer.flag("CAUSAL", attention.causal);
    writer.flag("MASKING", attention.masking);
    writer.flag("IS_PAGED", is_paged);
    writer.flag("EMPTY_IS_NAN", attention.empty_rows == EmptyRows::Nan);

    let usual_keys = if attention.sequences == Sequences::Packed {
        keys.floor_div(&sequences.larger(&Dim::ONE))
    } else {
        keys
    };
    let rows = Dim::product(&q.shape[..=axis]);
    writer.count_multiply_adds(rows * usual_keys * (head_dim + value_dim));
}

/// A shader whose workgroups each take `4 * quads` queries.
fn shader(target: Target, attention: &Attention, operands: &[View], quads: usize) -> Shader {
    let [output, q, k, v] = [0, 1, 2, 3].map(|operand| &operands[operand]);
    let axis = output.rank() - 2;
    let page_axes = usize::from(attention.sequences == Sequences::Paged);
    let mut writer = Writer::new(target, "attention".into(), output);
    writer.output(output, &[axis, 1, 1]);
    writer.reader("query", q, &[axis, 1, 1]);
    writer.reader("key", k, &[axis, page_axes, 1, 1]);
    writer.reader("value", v, &[axis, page_axes, 1, 1]);
    define_attention(&mut writer, attention, operands);

    // Each part of the value dimension recomputes the scores.
    let value_dim = &output.shape[axis + 1];
    let is_wide = value_dim.as_size().is_some_and(|len| len > THREADS);
    let columns = if is_wide { 2 } else { 1 };
    let value_parts = parts(value_dim, columns * THREADS);
    let queries = &q.shape[axis];
    let tiles = match attention.sequences {
        Sequences::Dense => parts(queries, 4 * quads),
        _ => queries.floor_div(&(4 * quads).into()) + sequence_count(attention, operands),
    };
    writer.size("tiles", &tiles);
    writer.size("parts", &value_parts);
    writer.constant("QUADS", quads);
    writer.constant("COLUMNS", columns);
    writer.add(wgsl!("attention"));
    let heads = Dim::product(&output.shape[..axis]);
    writer.finish(THREADS, heads * tiles * value_parts)
}
