//! Lowers matmuls and convolutions to steps on strided operands.

use schwann_compiler::Layer;
use schwann_compiler::lower::{
    Epilogue, MatMulAxes, NarrowWeight, SegmentBuilder, by_group, channels_last, conv_windows,
    with_channels_last,
};
use schwann_ir::ops::{self, BinaryFn};
use schwann_ir::{DType, Dim, Node, Op};
use schwann_plan::{
    Compute, Contraction, Conv, Format, Instruction, MatMul, Source, View, row_major,
};

use crate::prepack::{lay_out, scale_into_fp16};

/// Emits a [`Compute::MatMul`] or a [`Compute::GroupedMatMul`], and returns where the result is.
pub fn lower_matmul(builder: &mut SegmentBuilder, node: &Node, epilogue: Epilogue) -> View {
    let left = builder.operand(node, 0);
    let right = builder.operand(node, 1);
    let axes = MatMulAxes::of(&right);
    let batch_axes = axes.batch_axes;
    let output = builder.destination(epilogue.result, &row_major(left.rank()));
    let is_grouped = matches!(node.op, Op::GroupedMatMul(_));
    // A grouped matmul is a matvec for each row, which rounds nothing.
    let mut contraction = if is_grouped {
        Contraction::default()
    } else {
        arithmetic(builder, node)
    };
    let mut epilogue = epilogue.arranged(|input| input.select(&axes.order));
    let mut own = vec![output.select(&axes.order), left.select(&axes.order)];

    let narrow = NarrowWeight::of(builder.graph(), node)
        .filter(|weight| builder.is_frozen(weight.dequantizer.results[0]));
    if let Some(weight) = narrow {
        let k = &left.shape[left.rank() - 1];
        let codes = weight.codes();
        contraction.weight_bits = Some(codes.map_or(16, |codes| codes.bits.next_power_of_two()));
        contraction.weight_levels = codes.and_then(|codes| codes.levels);
        own.extend(narrow_operands(builder, &weight, k));
    } else {
        let columns = axes.right_by_columns(&right);
        let (weight, scales) = prepack(builder, &columns, batch_axes + 1, &contraction);
        if let Some(mut scales) = scales {
            for rows in &own[0].shape[batch_axes..output.rank() - 1] {
                scales = scales.insert(scales.rank() - 1, rows, Dim::ZERO);
            }
            apply_scales(&mut contraction, &mut epilogue, scales);
        }
        own.push(weight);
    }

    if is_grouped {
        own.push(builder.operand(node, 2));
        return builder.emit(Compute::GroupedMatMul(contraction), own);
    }
    let operands;
    (contraction.epilogue, operands) = epilogue.attach(own);
    let matmul = MatMul {
        batch_axes,
        contraction,
    };
    builder.emit(Compute::MatMul(matmul), operands);
    output
}

/// Emits a [`Compute::Conv`] whose output and frozen filters have their channels innermost, and
/// returns where the result is.
pub fn lower_conv(
    builder: &mut SegmentBuilder,
    node: &Node,
    op: &ops::Conv,
    epilogue: Epilogue,
) -> View {
    let x = builder.operand(node, 0);
    lower_padded_conv(builder, node, op, epilogue, x, Vec::new())
}

/// As [`lower_conv`], for a kernel that reads `x` as if it had this [`padding`](Conv::padding).
pub fn lower_padded_conv(
    builder: &mut SegmentBuilder,
    node: &Node,
    op: &ops::Conv,
    mut epilogue: Epilogue,
    x: View,
    padding: Vec<[usize; 2]>,
) -> View {
    let filters = builder.operand(node, 1);
    let rank = x.rank();
    let output = builder.destination(epilogue.result, &channels_last(rank));
    let mut contraction = arithmetic(builder, node);

    let (packed, scales) = prepack(builder, &with_channels_last(&filters), 1, &contraction);
    if let Some(scales) = scales {
        let mut per_channel = scales.insert(0, &output.shape[0], Dim::ZERO);
        for size in &output.shape[2..] {
            per_channel = per_channel.insert(per_channel.rank(), size, Dim::ZERO);
        }
        apply_scales(&mut contraction, &mut epilogue, per_channel);
    }
    let mut channels_first = row_major(rank);
    channels_first[1..].rotate_right(1);

    let operands;
    (contraction.epilogue, operands) =
        epilogue.attach(vec![output, x, packed.select(&channels_first)]);
    let conv = Conv {
        op: op.clone(),
        is_depthwise: op.groups > 1 && filters.shape[1].is(1),
        padding,
        contraction,
    };
    builder.emit(Compute::Conv(conv), operands)
}

/// The `operands` of a convolution as those of a [`MatMul`] with one batch axis, the groups. Its
/// left operand is a view of overlapping windows, so no im2col buffer is made.
pub fn implicit_gemm(conv: &ops::Conv, operands: &[View]) -> Vec<View> {
    let [output, x, filters, epilogue @ ..] = operands else {
        panic!("a convolution has at least three operands");
    };
    let groups = Dim::from(conv.groups);
    let group_filters = filters.shape[0].floor_div(&groups);
    let like_output = |view: &View| by_group(view, &groups, &group_filters);
    let images = by_group(x, &groups, &filters.shape[1]);
    let mut gemm = vec![
        like_output(output),
        conv_windows(&images, conv, output, filters),
        with_channels_last(filters).split(0, &groups, &group_filters),
    ];
    gemm.extend(epilogue.iter().map(like_output));
    gemm
}

/// The arithmetic of `node`, as yet without an epilogue or narrow weights.
fn arithmetic(builder: &SegmentBuilder, node: &Node) -> Contraction {
    let Some(layer) = Layer::of(builder.graph(), node) else {
        return Contraction::default();
    };
    let precision = builder.precision();
    let format = precision.format_of(&layer, builder.backend());
    Contraction {
        format,
        keeps_range: format == Format::Fp16 && precision.requested(&layer) == Format::Auto,
        ..Contraction::default()
    }
}

/// The operands that stand for a narrow weight in a matmul over `k` terms.
fn narrow_operands(builder: &mut SegmentBuilder, weight: &NarrowWeight, k: &Dim) -> Vec<View> {
    let node = weight.dequantizer;
    if let Some(stored) = weight.codes() {
        // The matvecs take whole vectors of whole codes.
        let codes = if stored.has_groups() {
            builder.unpacked_codes(weight, 0)
        } else {
            builder.operand(node, 0)
        };
        let scales = stored_operand(builder, node, 1);
        return vec![codes, scales, stored_operand(builder, node, 2)];
    }
    let mut columns = builder.operand(node, 0);
    if !weight.is_transposed {
        columns = columns.select(&[1, 0]);
    }
    vec![lay_out(
        builder,
        &columns.slice(1, &Dim::ZERO, k, 1),
        Format::F32,
    )]
}

/// Operand `index` of `node`, from before its cast if it is stored as 16-bit floats.
fn stored_operand(builder: &mut SegmentBuilder, node: &Node, index: usize) -> View {
    let graph = builder.graph();
    if let Some(cast) = graph.producer(node.operands[index])
        && let Op::Cast(_) = cast.op
        && matches!(graph.ty(cast.operands[0]).dtype, DType::F16 | DType::BF16)
        // An elementwise result would be fused with its cast, and exist nowhere.
        && graph.producer(cast.operands[0]).is_some_and(|source| !source.op.is_elementwise())
    {
        return builder.operand(cast, 0);
    }
    builder.operand(node, index)
}

/// `weight` as `contraction` reads it, and the scales of its output channels if it needs any.
fn prepack(
    builder: &mut SegmentBuilder,
    weight: &View,
    channel_axes: usize,
    contraction: &Contraction,
) -> (View, Option<View>) {
    if !contraction.keeps_range || !builder.can_prepack(weight) {
        return (lay_out(builder, weight, contraction.format), None);
    }
    let scaled = scale_into_fp16(builder, weight, channel_axes);
    let weight = lay_out(builder, &scaled.weight, contraction.format);
    (weight, Some(scaled.scales))
}

/// Lets the epilogue begin by multiplying with `scales`, which have the shape of the output.
fn apply_scales(contraction: &mut Contraction, epilogue: &mut Epilogue, scales: View) {
    let sum = Source::Operand(0);
    let multiply = Instruction::binary(BinaryFn::Mul, DType::F32, sum, Source::Operand(1));
    epilogue.prepend(vec![multiply], vec![scales]);
    contraction.scaling_len = 1;
}
