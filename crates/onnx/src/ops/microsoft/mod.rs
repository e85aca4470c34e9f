//! The operators of the domain `com.microsoft`, which ONNX Runtime's optimizers write into published models.
//!
//! They mean what ONNX Runtime computes on a CPU.

mod attention;
mod bits;
mod fused;

use super::{Table, table};

pub const DOMAIN: &str = "com.microsoft";

pub const OPERATORS: Table = {
    use super::Lowering::{Many, One};

    table! {
        "Attention" => Many(attention::projected),
        "BiasGelu" | "Gelu" => One(|node| fused::gelu(node, false)),
        "EmbedLayerNormalization" => Many(fused::embed_norm),
        "FastGelu" => One(|node| fused::gelu(node, true)),
        "FusedConv" => One(fused::conv),
        "FusedGemm" => One(fused::gemm),
        "FusedMatMul" => One(fused::matmul),
        "GroupQueryAttention" => Many(attention::group_query),
        "MatMulNBits" => One(bits::matmul_bits),
        "MultiHeadAttention" => Many(attention::multi_head),
        "QuickGelu" => One(fused::quick_gelu),
        "RotaryEmbedding" => One(attention::rotary_embedding),
        "SkipLayerNormalization" => Many(|node| fused::skip_norm(node, true)),
        "SkipSimplifiedLayerNormalization" => Many(|node| fused::skip_norm(node, false)),
    }
};
