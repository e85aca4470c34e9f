//! The table of operators: Core ATen, and the larger ones that are worth keeping whole. PyTorch
//! decomposes what is not here.

mod attention;
mod backward;
mod index;
mod layout;
mod loss;
mod math;
mod matmul;
mod norm;
mod random;
mod recurrent;
mod reduce;
mod resize;
mod window;

use std::collections::BTreeMap;
use std::sync::LazyLock;

use schwann_decompose::filter::{CUBIC_SLOPE, Filter};
use schwann_decompose::random::RandomSource;
use schwann_decompose::slice::Border;
use schwann_decompose::{Outcome, activation, math as decomposed, reduce as reducer};
use schwann_ir::Expr;
use schwann_ir::ops::{BinaryFn, Comparison, Reduction, ScanReduction, UnaryFn, Update};

use crate::call::Call;

/// How an operator is lowered. Its results are converted to their declared types afterwards.
#[derive(Clone, Copy)]
pub enum Lowering {
    One(for<'g> fn(&Call<'_, 'g>) -> Outcome<Expr<'g>>),
    /// It may leave out the last results.
    Many(for<'g> fn(&Call<'_, 'g>) -> Outcome<Vec<Expr<'g>>>),
    /// A function of `self`, in the type of the arithmetic.
    Map(for<'g> fn(Expr<'g>) -> Expr<'g>),
}

impl Lowering {
    pub fn apply<'g>(self, call: &Call<'_, 'g>) -> Outcome<Vec<Expr<'g>>> {
        match self {
            Self::One(lower) => Ok(vec![lower(call)?]),
            Self::Many(lower) => lower(call),
            Self::Map(function) => Ok(vec![function(call.operand("self")?)]),
        }
    }
}

/// Each lowering by the full names of its overloads.
static OPERATORS: LazyLock<BTreeMap<String, Lowering>> = LazyLock::new(|| {
    let full = |name: &str| {
        format!(
            "aten.{name}{}",
            if name.contains('.') { "" } else { ".default" }
        )
    };
    let aten = ATEN
        .iter()
        .flat_map(|&(names, lowering)| names.iter().map(move |name| (full(name), lowering)));
    aten.chain(
        OWN.iter()
            .map(|&(name, lowering)| (format!("schwann.{name}.default"), lowering)),
    )
    .collect()
});

/// The name of every operator that can be imported, with its overload, in order.
pub fn supported_operators() -> Vec<&'static str> {
    OPERATORS.keys().map(String::as_str).collect()
}

pub fn find(operator: &str) -> Option<Lowering> {
    OPERATORS.get(operator).copied()
}

/// Lowerings with the names that they serve, written like the arms of a `match`.
macro_rules! table {
    ($($($name:literal)|+ => $lowering:expr,)*) => {
        &[$((&[$($name),+], $lowering)),*]
    };
}

/// The operators that the capture adds.
const OWN: &[(&str, Lowering)] = &[
    ("callback", Lowering::Many(backward::callback)),
    ("recurrent", Lowering::Many(recurrent::layers)),
    (
        "stop_gradient",
        Lowering::One(|call| Ok(call.tensor("input")?.detach())),
    ),
];

const ATEN: &[(&[&str], Lowering)] = {
    use Lowering::{Many, Map, One};
    table! {
        "_adaptive_avg_pool2d" | "adaptive_avg_pool2d" => One(|call| window::adaptive_average(call, 2)),
        "_adaptive_avg_pool3d" => One(|call| window::adaptive_average(call, 3)),
        "_assert_async" | "_assert_async.msg" => One(math::assertion),
        "_log_softmax" => One(norm::log_softmax),
        "_native_batch_norm_legit_functional" | "_native_batch_norm_legit.no_stats" => Many(norm::batch),
        "_native_batch_norm_legit_no_training" => Many(norm::batch),
        "_scaled_dot_product_flash_attention_for_cpu" | "scaled_dot_product_attention" => Many(attention::attend),
        "_scaled_dot_product_flash_attention_for_cpu_backward" => Many(backward::attention),
        "_softmax" => One(norm::softmax),
        "_to_copy" => One(|call| call.stored("self")),
        "alias" | "clone" | "detach" | "lift_fresh_copy" => One(|call| call.tensor("self")),
        "_upsample_bicubic2d_aa" | "_upsample_bicubic2d_aa.vec" => One(|call| resize::interpolate(call, resize::SMOOTH_CUBIC, true)),
        "_upsample_bilinear2d_aa" | "_upsample_bilinear2d_aa.vec" => One(|call| resize::interpolate(call, Filter::Linear, true)),
        "_upsample_nearest_exact1d.vec" | "_upsample_nearest_exact2d.vec" | "_upsample_nearest_exact3d.vec" => One(|call| resize::nearest(call, 0.5)),
        "abs" => Map(|x| x.unary(UnaryFn::Abs)),
        "acos" => Map(|x| x.unary(UnaryFn::Acos)),
        "acosh" => Map(decomposed::acosh),
        "add.Tensor" | "add.Scalar" => One(|call| math::scaled(call, BinaryFn::Add)),
        "addmm" => One(|call| matmul::addmm(call, "mat1", "mat2")),
        "all" | "all.dim" | "all.dims" => One(|call| reduce::logical(call, Reduction::Min)),
        "amax" | "max" => One(|call| reduce::over_axes(call, reducer::max)),
        "amin" | "min" => One(|call| reduce::over_axes(call, |x, axes| x.reduce(Reduction::Min, axes))),
        "any" | "any.dim" | "any.dims" => One(|call| reduce::logical(call, Reduction::Max)),
        "arange" | "arange.start" | "arange.start_step" => One(layout::range),
        "argmax" => One(|call| reduce::arg_reduce(call, Reduction::Max)),
        "argmin" => One(|call| reduce::arg_reduce(call, Reduction::Min)),
        "as_strided" => One(index::as_strided),
        "asin" => Map(|x| x.unary(UnaryFn::Asin)),
        "asinh" => Map(decomposed::asinh),
        "atan" => Map(|x| x.unary(UnaryFn::Atan)),
        "atan2" => One(math::arctan2),
        "atanh" => Map(decomposed::atanh),
        "avg_pool2d" => One(|call| window::average_pool(call, 2)),
        "avg_pool3d" => One(|call| window::average_pool(call, 3)),
        "baddbmm" => One(|call| matmul::addmm(call, "batch1", "batch2")),
        "bernoulli" | "bernoulli.p" => One(random::bernoulli),
        "bitwise_and.Tensor" | "bitwise_and.Scalar" => One(|call| math::bitwise(call, BinaryFn::And)),
        "bitwise_not" => One(|call| call.stored("self").map(decomposed::bitwise_not)),
        "bitwise_or.Tensor" | "bitwise_or.Scalar" => One(|call| math::bitwise(call, BinaryFn::Or)),
        "bitwise_xor.Tensor" | "bitwise_xor.Scalar" => One(|call| math::bitwise(call, BinaryFn::Xor)),
        "bmm" | "mm" => One(|call| matmul::matmul(call, "mat2")),
        "cat" => One(layout::concatenate),
        "ceil" => Map(|x| math::whole(x, UnaryFn::Ceil)),
        "clamp" | "clamp.Tensor" => One(|call| math::clamp(call, "min", "max")),
        "constant_pad_nd" => One(layout::pad),
        "convolution" => One(window::convolve),
        "convolution_backward" => Many(backward::convolution),
        "copy" => One(layout::copy),
        "cos" => Map(|x| x.unary(UnaryFn::Cos)),
        "cosh" => Map(decomposed::cosh),
        "cross_entropy_loss" => One(loss::cross_entropy),
        "cumprod" => One(|call| reduce::scan(call, ScanReduction::Product)),
        "cumsum" => One(|call| reduce::scan(call, ScanReduction::Sum)),
        "diagonal" => One(index::diagonal),
        "div.Tensor" | "div.Scalar" | "div.Tensor_mode" | "div.Scalar_mode" => One(math::divide),
        "elu" => One(math::exponential_linear),
        "embedding" => One(index::embedding),
        "empty.memory_format" | "empty_permuted" | "empty_strided" => One(layout::empty),
        "eq.Tensor" | "eq.Scalar" => One(|call| math::compare(call, Comparison::Equal, ["self", "other"])),
        "erf" => Map(|x| x.unary(UnaryFn::Erf)),
        "exp" => Map(|x| x.unary(UnaryFn::Exp)),
        "exp2" => Map(|x| x.scalar(2.0).binary(BinaryFn::Pow, x)),
        "expand" => One(layout::expand),
        "expm1" => Map(decomposed::expm1),
        "flip" => One(layout::flip),
        "floor" => Map(|x| math::whole(x, UnaryFn::Floor)),
        "fmod.Tensor" | "fmod.Scalar" => One(|call| math::binary(call, BinaryFn::Rem)),
        "full" | "full_like" => One(|call| layout::fill(call, "fill_value")),
        "gather" => One(index::gather),
        "ge.Tensor" | "ge.Scalar" => One(|call| math::compare(call, Comparison::AtMost, ["other", "self"])),
        "gelu" => One(math::gelu),
        "gt.Tensor" | "gt.Scalar" => One(|call| math::compare(call, Comparison::Less, ["other", "self"])),
        "hardsigmoid" => Map(|x| activation::ramp(x, 1.0 / 6.0, 0.5)),
        "hardswish" => Map(activation::hard_swish),
        "hardtanh" => One(|call| math::clamp(call, "min_val", "max_val")),
        "index.Tensor" | "_unsafe_index.Tensor" => One(index::advanced_index),
        "index_put" => One(index::index_put),
        "index_select" => One(index::index_select),
        "isinf" => One(math::is_infinite),
        "isnan" => One(|call| Ok(call.tensor("self")?.is_nan())),
        "le.Tensor" | "le.Scalar" => One(|call| math::compare(call, Comparison::AtMost, ["self", "other"])),
        "leaky_relu" => One(math::leaky_relu),
        "linalg_vector_norm" => One(reduce::vector_norm),
        "linear" => One(matmul::linear),
        "log" => Map(|x| x.unary(UnaryFn::Log)),
        "log10" => Map(|x| decomposed::logarithm(x, 10.0)),
        "log1p" => Map(decomposed::log1p),
        "log2" => Map(|x| decomposed::logarithm(x, 2.0)),
        "logical_and" => One(|call| math::bitwise(call, BinaryFn::And)),
        "logical_not" => One(|call| call.stored("self").map(decomposed::bitwise_not)),
        "logical_or" => One(|call| math::bitwise(call, BinaryFn::Or)),
        "logical_xor" => One(|call| math::bitwise(call, BinaryFn::Xor)),
        "logsumexp" => One(|call| reduce::over_axes(call, reducer::log_sum_exp)),
        "lt.Tensor" | "lt.Scalar" => One(|call| math::compare(call, Comparison::Less, ["self", "other"])),
        "matmul" => One(|call| matmul::matmul(call, "other")),
        "max.dim" => Many(|call| reduce::extreme(call, Reduction::Max)),
        "max_pool2d_with_indices" => Many(|call| window::max_pool(call, 2)),
        "max_pool3d_with_indices" => Many(|call| window::max_pool(call, 3)),
        "maximum" => One(|call| math::binary(call, BinaryFn::Max)),
        "mean" | "mean.dim" => One(|call| reduce::over_axes(call, reducer::mean)),
        "min.dim" => Many(|call| reduce::extreme(call, Reduction::Min)),
        "minimum" => One(|call| math::binary(call, BinaryFn::Min)),
        "mul.Tensor" | "mul.Scalar" => One(|call| math::binary(call, BinaryFn::Mul)),
        "native_dropout" => Many(random::dropout),
        "native_group_norm" => Many(norm::group),
        "native_layer_norm" => Many(norm::layer),
        "native_layer_norm_backward" => Many(backward::layer_norm),
        "ne.Tensor" | "ne.Scalar" => One(|call| Ok(math::compare(call, Comparison::Equal, ["self", "other"])?.unary(UnaryFn::Not))),
        "neg" => Map(|x| -x),
        "permute" => One(layout::permute),
        "pow.Tensor_Scalar" | "pow.Tensor_Tensor" | "pow.Scalar" => One(math::power),
        "prod" | "prod.dim_int" => One(|call| reduce::over_axes(call, |x, axes| x.reduce(Reduction::Product, axes))),
        "rand" | "rand_like" => One(|call| random::fill(call, RandomSource::uniform)),
        "randn" | "randn_like" => One(|call| random::fill(call, RandomSource::normal)),
        "reciprocal" => Map(decomposed::reciprocal),
        "reflection_pad1d" | "reflection_pad2d" | "reflection_pad3d" => One(|call| layout::extend(call, Border::Reflect)),
        "relu" => Map(|x| x.max(x.scalar(0.0))),
        "remainder.Tensor" | "remainder.Scalar" => One(|call| Ok(decomposed::floored_remainder(call.operand("self")?, call.operand("other")?))),
        "repeat" => One(layout::repeat),
        "replication_pad1d" | "replication_pad2d" | "replication_pad3d" => One(|call| layout::extend(call, Border::Edge)),
        "rms_norm" => One(norm::root_mean_square),
        "roll" => One(layout::roll),
        "round" => Map(|x| math::whole(x, UnaryFn::Round)),
        "rsqrt" => Map(decomposed::rsqrt),
        "scalar_tensor" => One(|call| layout::fill(call, "s")),
        "scatter.src" | "scatter.value" => One(|call| index::scatter(call, Update::Replace)),
        "scatter_add" => One(|call| index::scatter(call, Update::Add)),
        "scatter_reduce.two" => One(index::scatter_reduce),
        "select.int" => One(layout::select),
        "select_scatter" => One(index::select_scatter),
        "sigmoid" => Map(|x| x.unary(UnaryFn::Sigmoid)),
        "sign" => Map(|x| x.is_nan().select(x.scalar(0.0), decomposed::sign(x))),
        "silu" => Map(|x| x * x.unary(UnaryFn::Sigmoid)),
        "sin" => Map(|x| x.unary(UnaryFn::Sin)),
        "sinh" => Map(decomposed::sinh),
        "slice.Tensor" => One(layout::slice),
        "slice_scatter" => One(index::slice_scatter),
        "sort" | "sort.stable" => Many(|call| reduce::sorted(call, "descending")),
        "split_with_sizes" | "split.Tensor" => Many(layout::split),
        "sqrt" => Map(|x| x.unary(UnaryFn::Sqrt)),
        "sub.Tensor" | "sub.Scalar" => One(|call| math::scaled(call, BinaryFn::Sub)),
        "sum" | "sum.dim_IntList" => One(|call| reduce::over_axes(call, reducer::sum)),
        "tan" => Map(|x| x.unary(UnaryFn::Sin) / x.unary(UnaryFn::Cos)),
        "tanh" => Map(|x| x.unary(UnaryFn::Tanh)),
        "topk" => Many(|call| reduce::sorted(call, "largest")),
        "trunc" => Map(math::truncate),
        "unfold" => One(layout::unfold),
        "upsample_bicubic2d.vec" => One(|call| resize::interpolate(call, Filter::Cubic { slope: CUBIC_SLOPE.into() }, false)),
        "upsample_linear1d.vec" | "upsample_bilinear2d.vec" | "upsample_trilinear3d.vec" => One(|call| resize::interpolate(call, Filter::Linear, false)),
        "upsample_nearest1d.vec" | "upsample_nearest2d.vec" | "upsample_nearest3d.vec" => One(|call| resize::nearest(call, 0.0)),
        "var.correction" | "var_mean.correction" => Many(reduce::variance),
        "view" | "_unsafe_view" | "squeeze.dim" | "squeeze.dims" | "unsqueeze" => One(layout::reshape),
        "where.self" => One(|call| Ok(call.tensor("condition")?.select(call.stored("self")?, call.stored("other")?))),
    }
};
