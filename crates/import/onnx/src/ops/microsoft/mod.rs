//! The operators of the domain `com.microsoft`, which ONNX Runtime's tools write into published
//! models.
//!
//! They mean what ONNX Runtime computes on a CPU.

mod attention;
mod fused;
mod matmul_nbits;
mod quantized;

use schwann_ir::ops::{BinaryFn, UnaryFn};

use super::{Table, activation, math, quantize, reduce, table, window};

pub const DOMAIN: &str = "com.microsoft";

pub const OPERATORS: Table = {
    use super::Lowering::{Many, One};

    table! {
        "Attention" => Many(attention::projected),
        "BiasGelu" | "Gelu" => One(|node| fused::gelu(node, false)),
        "DequantizeLinear" => One(quantize::dequantize),
        "DynamicQuantizeLSTM" => Many(quantized::lstm),
        "DynamicQuantizeMatMul" => One(quantized::dynamic_matmul),
        "EmbedLayerNormalization" => Many(fused::embed_norm),
        "FastGelu" => One(|node| fused::gelu(node, true)),
        "FusedConv" => One(fused::conv),
        "FusedGemm" => One(fused::gemm),
        "FusedMatMul" => One(fused::matmul),
        "GroupQueryAttention" => Many(attention::group_query),
        "MatMulIntegerToFloat" => One(quantized::matmul_to_float),
        "MatMulNBits" => One(matmul_nbits::matmul_nbits),
        "MultiHeadAttention" => Many(attention::multi_head),
        "QAttention" => Many(quantized::attention),
        "QGemm" => One(quantized::gemm),
        "QLinearAdd" => One(|node| quantized::standard(node, 2, |node| math::binary(node, BinaryFn::Add))),
        "QLinearAveragePool" => One(|node| quantized::pool(node, window::average_pool)),
        "QLinearConcat" => One(quantized::concat),
        "QLinearGlobalAveragePool" => One(|node| quantized::pool(node, |node| reduce::global_pool(node, reduce::mean))),
        "QLinearLeakyRelu" => One(|node| quantized::standard(node, 1, activation::leaky_relu)),
        "QLinearMul" => One(|node| quantized::standard(node, 2, |node| math::binary(node, BinaryFn::Mul))),
        "QLinearSigmoid" => One(|node| quantized::standard(node, 1, |node| Ok(node.input(0)?.unary(UnaryFn::Sigmoid)))),
        "QLinearSoftmax" => One(quantized::softmax),
        "QLinearWhere" => One(quantized::select),
        "QuantizeLinear" => One(quantize::quantize),
        "QuickGelu" => One(fused::quick_gelu),
        "RotaryEmbedding" => One(attention::rotary_embedding),
        "SkipLayerNormalization" => Many(|node| fused::skip_norm(node, true)),
        "SkipSimplifiedLayerNormalization" => Many(|node| fused::skip_norm(node, false)),
    }
};
