//! Prepares frozen weights for a GPU. The host runs these steps once.

use schwann_compiler::lower::SegmentBuilder;
use schwann_ir::ops::{BinaryFn, Reduction, UnaryFn};
use schwann_ir::{DType, Dim, Type};
use schwann_plan::{Compute, Format, Instruction, Reduce, Source, View};

/// `weight` as a kernel reads it best, if it is frozen: dense, and rounded to `format`.
pub(crate) fn lay_out(builder: &mut SegmentBuilder, weight: &View, format: Format) -> View {
    if !builder.can_prepack(weight) {
        return weight.clone();
    }
    builder.prepack(|builder| {
        let dtype = match format {
            Format::Fp16 => DType::F16,
            Format::Bf16 => DType::BF16,
            Format::Fp8E4M3 => DType::F8E4M3FN,
            _ => return builder.densify(weight),
        };
        let rounded = builder.temporary(&weight.ty().with_dtype(dtype));
        builder.cast(&rounded, weight, &[dtype]);
        rounded
    })
}

/// A weight that has been divided by a scale for each of its output channels.
pub(crate) struct Scaled {
    pub weight: View,
    pub scales: View,
}

/// Scales a frozen `weight`, whose first `channel_axes` count its output channels, so that
/// `float16` holds it. The scale is 1 for a channel that it holds already.
pub(crate) fn scale_into_fp16(
    builder: &mut SegmentBuilder,
    weight: &View,
    channel_axes: usize,
) -> Scaled {
    let (channels, terms) = weight.shape.split_at(channel_axes);
    builder.prepack(|builder| {
        let needed = builder.temporary(&weight.ty());
        builder.emit(
            Compute::Fused(least_scale()),
            vec![needed.clone(), weight.clone()],
        );

        let scales = builder.temporary(&Type::new(DType::F32, channels.to_vec()));
        let largest = Reduce::new(Reduction::Max, DType::F32, Dim::product(terms));
        builder.emit(Compute::Reduce(largest), vec![scales.clone(), needed]);

        let mut repeated = scales.clone();
        for size in terms {
            repeated = repeated.insert(repeated.rank(), size, Dim::ZERO);
        }
        let divide = binary(BinaryFn::Div, Source::Operand(1), Source::Operand(2));
        let scaled = builder.temporary(&weight.ty());
        let operands = vec![scaled, weight.clone(), repeated];
        Scaled {
            weight: builder.emit(Compute::Fused(vec![divide]), operands),
            scales,
        }
    })
}

/// The expression for the scale that one element needs.
fn least_scale() -> Vec<Instruction> {
    use BinaryFn::{Max, Min, Mul};
    use Source::Result;
    /// Half of the range, which leaves room for rounding.
    const LARGEST: f64 = 32768.0;
    /// Below this a channel would lose digits among the subnormals.
    const SMALLEST: f64 = 1.0 / 512.0;
    vec![
        Instruction::unary(UnaryFn::Abs, DType::F32, Source::Operand(1)),
        // Neither zero nor infinity makes a scale.
        binary(Max, Result(0), Source::f32(f32::MIN_POSITIVE.into())),
        binary(Min, Result(1), Source::f32(f32::MAX.into())),
        binary(Mul, Result(2), Source::f32(1.0 / LARGEST)),
        binary(Min, Result(2), Source::f32(SMALLEST)),
        binary(Mul, Result(4), Source::f32(1.0 / SMALLEST)),
        binary(Max, Result(3), Result(5)),
    ]
}

fn binary(function: BinaryFn, a: Source, b: Source) -> Instruction {
    Instruction::binary(function, DType::F32, a, b)
}
