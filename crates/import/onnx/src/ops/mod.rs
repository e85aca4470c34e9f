//! The table of operators. A lowering reads a [`Node`] and gives the values of its outputs.
//!
//! A module that shares its name with one of `schwann_decompose` reads nodes' arguments for those
//! decompositions, and re-exports them.
//!
//! After a type error the builder yields placeholders. So a lowering may index the shapes
//! of its inputs, once it has checked their ranks, but never the shape of a value that it has made.

mod activation;
mod attention;
mod bits;
mod control;
mod conv_transpose;
pub mod custom;
mod dynamic;
mod einsum;
mod fused;
mod gguf;
mod index;
mod layout;
mod linear_attention;
mod loss;
mod lp_norm;
mod math;
mod matmul;
mod matrix;
mod microsoft;
mod ml;
mod multi_head;
mod ngrams;
mod norm;
mod optimizer;
mod quantize;
mod random;
mod recurrent;
mod reduce;
mod region;
mod resize;
mod resize_scales;
mod sample;
mod select;
mod sequence;
mod signal;
mod slice;
mod source;
mod window;

use schwann_decompose::{axes, filter, loops, scale, widen};
use schwann_ir::ops::{BinaryFn, Comparison, Reduction, ScanReduction, UnaryFn};
use schwann_ir::{Element, Expr, Tensor};
pub use sequence::declared_container;

pub use self::dynamic::length;
use crate::error::Outcome;
use crate::file;
use crate::node::Node;
use crate::proto::NodeProto;

/// How an operator is lowered, by the number of its outputs.
#[derive(Clone, Copy)]
pub enum Lowering {
    One(for<'g> fn(&Node<'_, 'g>) -> Outcome<Expr<'g>>),
    Many(for<'g> fn(&Node<'_, 'g>) -> Outcome<Vec<Expr<'g>>>),
    /// A function of the only input, with no attributes.
    Map(for<'g> fn(Expr<'g>) -> Expr<'g>),
}

impl Lowering {
    pub fn apply<'g>(self, node: &Node<'_, 'g>) -> Outcome<Vec<Expr<'g>>> {
        match self {
            Self::One(lower) => Ok(vec![lower(node)?]),
            Self::Many(lower) => lower(node),
            Self::Map(function) => Ok(vec![function(node.input(0)?)]),
        }
    }
}

/// Before opset 7 these meant something else even without attributes. Other old forms show in their
/// attributes.
const REDEFINED_IN_OPSET_7: [&str; 3] = ["BatchNormalization", "Dropout", "PRelu"];

/// The operators of one domain: each lowering, with the names that it serves.
type Table = &'static [(&'static [&'static str], Lowering)];

/// A [`Table`], written like the arms of a `match`.
macro_rules! table {
    ($($($name:literal)|+ => $lowering:expr,)*) => {
        &[$((&[$($name),+], $lowering)),*]
    };
}
use table;

const DOMAINS: &[(&str, Table)] = &[
    (file::STANDARD_DOMAIN, STANDARD),
    (microsoft::DOMAIN, microsoft::OPERATORS),
    (ml::DOMAIN, ml::OPERATORS),
    (optimizer::DOMAIN, optimizer::OPERATORS),
    (
        "ai.onnx.preview",
        table! { "FlexAttention" => Lowering::One(attention::flex_attention), },
    ),
];

/// The domain and the name of every operator that can be imported, in order.
pub fn supported_operators() -> Vec<(&'static str, &'static str)> {
    let mut operators = Vec::new();
    for &(domain, table) in DOMAINS {
        operators.extend(
            table
                .iter()
                .flat_map(|&(names, _)| names)
                .map(|&name| (domain, name)),
        );
    }
    operators.sort_unstable();
    operators
}

/// The lowering of the operator of `node`, if there is one.
pub fn find(node: &NodeProto, opset: i64) -> Option<Lowering> {
    let domain = file::domain(&node.domain);
    let op_type = node.op_type.as_str();
    if domain == file::STANDARD_DOMAIN && opset < 7 && REDEFINED_IN_OPSET_7.contains(&op_type) {
        return None;
    }
    let (_, table) = DOMAINS.iter().find(|&&(name, _)| name == domain)?;
    table
        .iter()
        .find(|(names, _)| names.contains(&op_type))
        .map(|&(_, lowering)| lowering)
}

const STANDARD: Table = {
    use Lowering::{Many, Map, One};

    table! {
        "Abs" => Map(|x| x.unary(UnaryFn::Abs)),
        "Acos" => Map(|x| x.unary(UnaryFn::Acos)),
        "Acosh" => Map(math::acosh),
        "Add" => One(|node| math::binary(node, BinaryFn::Add)),
        "AffineGrid" => One(sample::affine_grid),
        "And" | "BitwiseAnd" => One(|node| math::binary(node, BinaryFn::And)),
        "ArgMax" => One(|node| reduce::arg_reduce(node, Reduction::Max)),
        "ArgMin" => One(|node| reduce::arg_reduce(node, Reduction::Min)),
        "Asin" => Map(|x| x.unary(UnaryFn::Asin)),
        "Asinh" => Map(math::asinh),
        "Atan" => Map(|x| x.unary(UnaryFn::Atan)),
        "Atanh" => Map(math::atanh),
        "Attention" => Many(attention::attention),
        "AveragePool" => One(window::average_pool),
        "BatchNormalization" => Many(norm::batch),
        "Bernoulli" => One(random::bernoulli),
        "BitCast" => One(math::bit_cast),
        "BitShift" => One(bits::shift),
        "BitwiseNot" => Map(math::bitwise_not),
        "BlackmanWindow" => One(|node| signal::window(node, signal::BLACKMAN)),
        "Cast" => One(math::cast),
        "CastLike" => One(math::cast_like),
        "CausalConvWithState" => Many(fused::causal_conv),
        "Ceil" => Map(|x| x.unary(UnaryFn::Ceil)),
        "Celu" => One(activation::celu),
        "CenterCropPad" => One(slice::center_crop_pad),
        "Clip" => One(activation::clip),
        "Col2Im" => One(conv_transpose::col2im),
        "Compress" => One(select::compress),
        "Concat" => One(layout::concat),
        "ConcatFromSequence" => One(sequence::concat),
        "Constant" => One(source::constant),
        "ConstantOfShape" => One(source::constant_of_shape),
        "Conv" => One(window::conv),
        "ConvInteger" => One(quantize::conv_integer),
        "ConvTranspose" => One(conv_transpose::conv),
        "Cos" => Map(|x| x.unary(UnaryFn::Cos)),
        "Cosh" => Map(math::cosh),
        "CumProd" => One(|node| reduce::scan(node, ScanReduction::Product)),
        "CumSum" => One(|node| reduce::scan(node, ScanReduction::Sum)),
        "DFT" => One(signal::dft),
        "DeformConv" => One(sample::deformable_conv),
        "DepthToSpace" => One(layout::depth_to_space),
        "DequantizeLinear" => One(quantize::dequantize),
        "DequantizePacked" => One(gguf::dequantize),
        "Det" => One(matrix::determinant),
        "Div" => One(|node| math::binary(node, BinaryFn::Div)),
        "Dropout" => Many(random::dropout),
        "DynamicQuantizeLinear" => Many(|node| Ok(quantize::quantize_dynamically(node.input(0)?).into())),
        "Einsum" => One(einsum::einsum),
        "Elu" => One(activation::elu),
        "Equal" => One(|node| math::compare(node, Comparison::Equal, [0, 1])),
        "Erf" => Map(|x| x.unary(UnaryFn::Erf)),
        "Exp" => Map(|x| x.unary(UnaryFn::Exp)),
        "Expand" => One(layout::expand),
        "Expm1" => Map(math::expm1),
        "EyeLike" => One(matrix::eye_like),
        "Flatten" => One(layout::flatten),
        "Floor" => Map(|x| x.unary(UnaryFn::Floor)),
        "GRU" => Many(recurrent::gru),
        "Gather" => One(index::gather),
        "GatherElements" => One(index::gather_elements),
        "GatherND" => One(index::gather_nd),
        "GeGLU" => One(fused::geglu),
        "Gelu" => One(activation::gelu),
        "Gemm" => One(matmul::gemm),
        "GlobalAveragePool" => One(|node| reduce::global_pool(node, reduce::mean)),
        "GlobalLpPool" => One(lp_norm::global_lp_pool),
        "GlobalMaxPool" => One(|node| reduce::global_pool(node, reduce::max)),
        "Greater" => One(|node| math::compare(node, Comparison::Less, [1, 0])),
        "GreaterOrEqual" => One(|node| math::compare(node, Comparison::AtMost, [1, 0])),
        "GridSample" => One(sample::grid_sample),
        "GroupNormalization" => One(norm::group),
        "GroupedMatMul" => One(fused::grouped_matmul),
        "HammingWindow" => One(signal::hamming_window),
        "HannWindow" => One(|node| signal::window(node, signal::HANN)),
        "HardSigmoid" => One(activation::hard_sigmoid),
        "HardSwish" => Map(activation::hard_swish),
        "Hardmax" => One(norm::hardmax),
        "Identity" => Map(|x| x),
        "If" => Many(control::branch),
        "InstanceNormalization" => One(norm::instance),
        "IsInf" => One(math::is_inf),
        "IsNaN" => Map(|x| x.is_nan()),
        "LRN" => One(lp_norm::local_response_norm),
        "LSTM" => Many(recurrent::lstm),
        "LayerNormalization" => Many(norm::layer),
        "LeakyRelu" => One(activation::leaky_relu),
        "Less" => One(|node| math::compare(node, Comparison::Less, [0, 1])),
        "LessOrEqual" => One(|node| math::compare(node, Comparison::AtMost, [0, 1])),
        "LinearAttention" => Many(linear_attention::attention),
        "Log" => Map(|x| x.unary(UnaryFn::Log)),
        "Log1p" => Map(math::log1p),
        "LogCumSumExp" => One(reduce::cumulative_log_sum_exp),
        "LogSoftmax" => One(norm::log_softmax),
        "Loop" => Many(control::while_loop),
        "LpNormalization" => One(lp_norm::lp_normalize),
        "LpPool" => One(lp_norm::lp_pool),
        "MatMul" => One(matmul::matmul),
        "MatMulInteger" => One(quantize::matmul_integer),
        "Max" => One(|node| math::variadic(node, BinaryFn::Max)),
        "MaxPool" => Many(window::max_pool),
        "MaxUnpool" => One(index::max_unpool),
        "Mean" => One(math::mean),
        "MeanVarianceNormalization" => One(lp_norm::mean_variance_norm),
        "MelWeightMatrix" => One(signal::mel_weights),
        "Min" => One(|node| math::variadic(node, BinaryFn::Min)),
        "Mish" => Map(|x| x * activation::softplus(x).unary(UnaryFn::Tanh)),
        "Mod" => One(math::modulo),
        "Mul" => One(|node| math::binary(node, BinaryFn::Mul)),
        "Multinomial" => One(random::multinomial),
        "Neg" => Map(|x| -x),
        "NegativeLogLikelihoodLoss" => One(loss::negative_log_likelihood),
        "NonMaxSuppression" => One(select::non_max_suppression),
        "NonZero" => One(index::nonzero),
        "Not" => Map(|x| x.unary(UnaryFn::Not)),
        "OneHot" => One(matrix::one_hot),
        "Optional" => One(sequence::optional),
        "OptionalGetElement" => One(sequence::get_element),
        "OptionalHasElement" => One(sequence::has_element),
        "Or" | "BitwiseOr" => One(|node| math::binary(node, BinaryFn::Or)),
        "PRelu" => One(activation::prelu),
        "Pack" => One(bits::pack),
        "Pad" => One(slice::pad),
        "Pow" => One(math::pow),
        "QLinearConv" => One(quantize::linear_conv),
        "QLinearMatMul" => One(quantize::linear_matmul),
        "QuantizeLinear" => One(quantize::quantize),
        "RMSNormalization" | "SimplifiedLayerNormalization" => Many(norm::root_mean_square),
        "RNN" => Many(recurrent::rnn),
        "RandomNormal" | "RandomNormalLike" => One(random::normal),
        "RandomUniform" | "RandomUniformLike" => One(random::uniform),
        "Range" => One(source::range),
        "Reciprocal" => Map(math::reciprocal),
        "ReduceL1" => One(|node| reduce::over_axes(node, |x, axes| reduce::sum(x.unary(UnaryFn::Abs), axes))),
        "ReduceL2" => One(|node| reduce::over_axes(node, reduce::l2_norm)),
        "ReduceLogSum" => One(|node| reduce::over_axes(node, reduce::log_sum)),
        "ReduceLogSumExp" => One(|node| reduce::over_axes(node, reduce::log_sum_exp)),
        "ReduceMax" => One(|node| reduce::over_axes(node, reduce::max)),
        "ReduceMean" => One(|node| reduce::over_axes(node, reduce::mean)),
        "ReduceMin" => One(|node| reduce::over_axes(node, |x, axes| x.reduce(Reduction::Min, axes))),
        "ReduceProd" => One(|node| reduce::over_axes(node, |x, axes| x.reduce(Reduction::Product, axes))),
        "ReduceSum" => One(|node| reduce::over_axes(node, reduce::sum)),
        "ReduceSumSquare" => One(|node| reduce::over_axes(node, |x, axes| reduce::sum(x * x, axes))),
        "Relu" => Map(|x| x.max(x.scalar(0.0))),
        "Reshape" => One(layout::reshape),
        "Resize" => One(resize::resize),
        "ReverseSequence" => One(index::reverse_sequence),
        "RoiAlign" => One(sample::roi_align),
        "RotaryEmbedding" => One(attention::rotary_embedding),
        "Round" => Map(|x| x.unary(UnaryFn::Round)),
        "STFT" => One(signal::stft),
        "Scan" => Many(control::scan),
        "Scatter" | "ScatterElements" => One(index::scatter_elements),
        "ScatterND" => One(index::scatter_nd),
        "Selu" => One(activation::selu),
        "SequenceAt" => One(sequence::at),
        "SequenceConstruct" => One(sequence::construct),
        "SequenceEmpty" => One(sequence::empty),
        "SequenceErase" => One(sequence::erase),
        "SequenceInsert" => One(sequence::insert),
        "SequenceLength" => Map(sequence::length),
        "SequenceMap" => Many(sequence::map),
        "Shape" => One(source::shape),
        "Shrink" => One(activation::shrink),
        "Sigmoid" => Map(|x| x.unary(UnaryFn::Sigmoid)),
        "Sign" => Map(math::sign),
        "Sin" => Map(|x| x.unary(UnaryFn::Sin)),
        "Sinh" => Map(math::sinh),
        "Size" => Map(|x| x.builder().size(&x.ty().count())),
        "Slice" => One(slice::slice),
        "Softmax" => One(norm::softmax),
        "SoftmaxCrossEntropyLoss" => Many(loss::softmax_cross_entropy),
        "Softplus" => Map(activation::softplus),
        "Softsign" => Map(|x| x / (x.unary(UnaryFn::Abs) + 1.0)),
        "SpaceToDepth" => One(layout::space_to_depth),
        "Split" => Many(slice::split),
        "SplitToSequence" => One(sequence::split),
        "Sqrt" => Map(|x| x.unary(UnaryFn::Sqrt)),
        "Squeeze" => One(layout::squeeze),
        "Sub" => One(|node| math::binary(node, BinaryFn::Sub)),
        "Sum" => One(|node| math::variadic(node, BinaryFn::Add)),
        "SwiGLU" => One(fused::swiglu),
        "Swish" => One(activation::swish),
        "Tan" => Map(|x| x.unary(UnaryFn::Sin) / x.unary(UnaryFn::Cos)),
        "Tanh" => Map(|x| x.unary(UnaryFn::Tanh)),
        "TensorScatter" => One(index::tensor_scatter),
        "TfIdfVectorizer" => One(ngrams::vectorize),
        "ThresholdedRelu" => One(activation::thresholded_relu),
        "Tile" => One(layout::tile),
        "TopK" => Many(select::top_k),
        "Transpose" => One(layout::transpose),
        "Trilu" => One(index::trilu),
        "Unique" => Many(select::unique),
        "Unpack" => One(bits::unpack),
        "Unsqueeze" => One(layout::unsqueeze),
        "Upsample" => One(resize::upsample),
        "Where" => One(|node| Ok(node.input(0)?.select(node.input(1)?, node.input(2)?))),
        "Xor" | "BitwiseXor" => One(|node| math::binary(node, BinaryFn::Xor)),
    }
};

fn vector<T: Element>(values: &[T]) -> Tensor {
    Tensor::new(&[values.len()], values.to_vec()).expect("the shape is the length")
}
