//! Flash attention, with a tile of scores in workgroup memory.

use schwann_ir::ops::{Attention, EmptyRows, QuantizeRows, Sequences};
use schwann_ir::{DType, Dim, Type};
use schwann_plan::View;

use super::variant::{Scratch, Variant};
use super::writer::{Writer, raw, wgsl};
use super::{Shader, SizeLimit, Target, for_each, parts};

const THREADS: usize = 64;
/// The vectors of four queries in a wide tile.
const MOST_QUADS: usize = 4;

/// Attention with its operands.
pub(super) struct Flash<'a> {
    target: Target,
    attention: &'a Attention,
    operands: &'a [View],
    /// The axis of the queries, which follows those of the heads.
    axis: usize,
    /// The heads that share their keys and values, as in grouped-query attention.
    group: usize,
}

impl<'a> Flash<'a> {
    pub fn new(target: Target, attention: &'a Attention, operands: &'a [View]) -> Self {
        let axis = operands[0].rank() - 2;
        let is_shared = |&heads: &usize| operands[2].repeats(heads) && operands[3].repeats(heads);
        let shared_axis = axis.checked_sub(1).filter(is_shared);
        let group = shared_axis.and_then(|heads| operands[0].shape[heads].as_size());
        Self {
            target,
            attention,
            operands,
            axis,
            group: group.unwrap_or(1),
        }
    }

    /// The shader for any sizes.
    pub fn wide(&self) -> Shader {
        self.shader(MOST_QUADS, None)
    }

    /// In decode each sequence has one query. A wide tile would be mostly empty, and the tiles too
    /// few to fill a GPU, so few queries get narrow tiles, and their keys are split.
    pub fn variants(&self, scratch: Scratch) -> Vec<Variant> {
        let queries = &self.operands[0].shape[self.axis];
        let few = sequence_count(self.attention, self.operands) * 4_usize.into();
        let mut variants = Vec::new();
        if !(&few + &Dim::ONE).is_at_most(queries) {
            let mut decode = Variant::of_passes(self.decode(scratch));
            decode.limit = Some(SizeLimit {
                size: queries.clone(),
                max: few.clone(),
            });
            variants.push(decode);
        }
        if !queries.is_at_most(&few) {
            variants.push(self.wide().into());
        }
        variants
    }

    /// The pass over the splits of the keys, and the one that combines them.
    fn decode(&self, scratch: Scratch) -> Vec<Shader> {
        /// Fewer keys would not repay a workgroup's start and its partial results.
        const LEAST_KEYS: usize = 2 * THREADS;
        const MOST_SPLITS: usize = 32;
        /// Enough to fill a large GPU.
        const WORKGROUPS: usize = 2048;
        let output = &self.operands[0];
        let rows = &output.shape[..=self.axis];
        let value_dim = &output.shape[self.axis + 1];
        let keys = key_count(self.attention, self.operands);
        let unsplit = Dim::product(rows).floor_div(&self.group.into());
        let splits = parts(&keys, LEAST_KEYS)
            .smaller(&Dim::from(WORKGROUPS).floor_div(&unsplit.larger(&Dim::ONE)))
            .smaller(&MOST_SPLITS.into())
            .larger(&Dim::ONE);
        let shape = [rows, &[splits.clone(), value_dim + &2_usize.into()]].concat();
        let partials = scratch(&Type::new(DType::F32, shape));

        let mut writer = Writer::new(self.target, "attention".into(), output);
        writer.output(output, &[output.rank()]);
        writer.reader("partials", &partials, &[rows.len(), 1, 1]);
        writer.size("splits", &splits);
        writer.size("keys", &keys);
        writer.size("value_dim", value_dim);
        writer.flag("EMPTY_IS_NAN", self.attention.empty_rows == EmptyRows::Nan);
        writer.add(wgsl!("attention_partial"));
        let quads = self.group.div_ceil(4).min(MOST_QUADS);
        vec![
            self.shader(quads, Some(&partials)),
            for_each(writer, &output.ty().count(), wgsl!("attention_combine")),
        ]
    }

    /// A shader whose workgroups each take `4 * quads` queries. It writes the output, or else
    /// `partials`, which are `[heads.., queries, splits, value_dim + 2]`.
    fn shader(&self, quads: usize, partials: Option<&View>) -> Shader {
        let [output, q, k, v] = [0, 1, 2, 3].map(|operand| &self.operands[operand]);
        let axis = self.axis;
        let page_axes = usize::from(self.attention.sequences == Sequences::Paged);
        let mut writer = Writer::new(self.target, "attention".into(), partials.unwrap_or(output));
        let mut splits = &Dim::ONE;
        if let Some(partials) = partials {
            splits = &partials.shape[axis + 1];
            writer.output(partials, &[axis, 1, 1, 1]);
            writer.add(wgsl!("attention_into_splits"));
        } else {
            writer.output(output, &[axis, 1, 1]);
            writer.add(wgsl!("attention_into_output"));
        }
        writer.reader("query", q, &[axis, 1, 1]);
        define_cache_reader(&mut writer, "key", k, &[axis, page_axes, 1, 1]);
        define_cache_reader(&mut writer, "value", v, &[axis, page_axes, 1, 1]);
        define_attention(&mut writer, self.attention, self.operands);

        // Each part of the value dimension recomputes the scores.
        let value_dim = &output.shape[axis + 1];
        let is_wide = value_dim.as_size().is_some_and(|len| len > THREADS);
        let columns = if is_wide { 2 } else { 1 };
        let value_parts = parts(value_dim, columns * THREADS);
        let slots = &q.shape[axis] * &self.group.into();
        let sequences = sequence_count(self.attention, self.operands);
        let tiles = match self.attention.sequences {
            Sequences::Dense => parts(&slots, 4 * quads),
            _ => slots.floor_div(&(4 * quads).into()) + sequences,
        };
        writer.size("tiles", &tiles);
        writer.size("splits", splits);
        writer.size("parts", &value_parts);
        writer.constant("GROUP", self.group);
        writer.constant("QUADS", quads);
        writer.constant("COLUMNS", columns);
        writer.add(wgsl!("attention_partial"));
        writer.add(wgsl!("attention"));
        let groups = Dim::product(&output.shape[..axis]).floor_div(&self.group.into());
        writer.finish(
            THREADS,
            Dim::product([&groups, &tiles, splits, &value_parts]),
        )
    }
}

/// Defines `name(head, page, token, column)`, an element of the keys or the values as `f32`.
fn define_cache_reader(writer: &mut Writer, name: &str, rows: &View, axes: &[usize; 4]) {
    if rows.dtype != DType::I8 {
        return writer.reader(name, rows, axes);
    }
    let last = rows.rank() - 1;
    let scale_len = Dim::from(QuantizeRows::SCALE_BYTES);
    let bytes = rows.slice(last, &(&rows.shape[last] - &scale_len), &scale_len, 1);
    let scale = if let Some(scales) = bytes.retyped(DType::F32) {
        writer.reader(&format!("{name}_scale"), &scales, axes);
        format!("{name}_scale(head, page, token, 0u)")
    } else {
        // The scales are not aligned.
        let bytes = View {
            dtype: DType::U8,
            ..bytes
        };
        writer.reader(&format!("{name}_scale_byte"), &bytes, axes);
        let byte = |at| {
            format!(
                "({name}_scale_byte(head, page, token, {at}u) << {}u)",
                8 * at
            )
        };
        format!("from_float32({})", [0, 1, 2, 3].map(byte).join(" | "))
    };
    writer.reader(&format!("{name}_code"), rows, axes);
    writer.add(format!(
        "fn {name}(head: u32, page: u32, token: u32, column: u32) -> f32 {{ \
         return f32({name}_code(head, page, token, column)) * {scale}; }}"
    ));
}

/// The keys along the token axis, or the most that a sequence's pages can hold.
fn key_count(attention: &Attention, operands: &[View]) -> Dim {
    let axis = operands[1].rank() - 2;
    let k = &operands[2];
    if attention.sequences == Sequences::Paged {
        &operands[6].shape[1] * &k.shape[axis + 1]
    } else {
        k.shape[axis].clone()
    }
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
    if is_paged {
        writer.size("pages", &k.shape[axis]);
        writer.size("page_size", &k.shape[axis + 1]);
    }

    let keys = key_count(attention, operands);
    let queries = &q.shape[axis];
    let head_dim = &q.shape[axis + 1];
    let mut value_dim = v.shape[v.rank() - 1].clone();
    if v.dtype == DType::I8 {
        value_dim = value_dim - QuantizeRows::SCALE_BYTES.into();
    }
    let sequences = sequence_count(attention, operands);
    writer.size("queries", queries);
    writer.size("keys", &keys);
    writer.size("head_dim", head_dim);
    writer.size("value_dim", &value_dim);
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
    writer.count_multiply_adds(rows * usual_keys * (head_dim + &value_dim));
}
