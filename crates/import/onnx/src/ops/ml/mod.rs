//! The operators of the domain `ai.onnx.ml`, which scikit-learn, XGBoost and LightGBM export, on
//! numbers.
//!
//! Where the specification leaves room, they mean what ONNX Runtime computes.

mod ensemble;
mod features;
mod forest;
mod linear;
mod scores;

use schwann_ir::{DType, Expr, Tensor};

use super::{Table, table, vector};
use crate::error::{Outcome, ensure};
use crate::node::{Node, missing};

pub const DOMAIN: &str = "ai.onnx.ml";

pub const OPERATORS: Table = {
    use super::Lowering::{Many, One};

    table! {
        "ArrayFeatureExtractor" => One(features::extract),
        "Binarizer" => One(features::binarize),
        "Imputer" => One(features::impute),
        "LabelEncoder" => One(features::encode_labels),
        "LinearClassifier" => Many(linear::classifier),
        "LinearRegressor" => One(linear::regressor),
        "Normalizer" => One(features::normalize),
        "OneHotEncoder" => One(features::one_hot),
        "Scaler" => One(features::scale),
        "TreeEnsemble" => One(ensemble::by_position),
        "TreeEnsembleClassifier" => Many(ensemble::classifier),
        "TreeEnsembleRegressor" => One(ensemble::regressor),
    }
};

/// The first input as `[samples, features]`. A vector is one sample.
fn samples<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let x = node.input(0)?;
    ensure!(
        matches!(x.rank(), 1 | 2),
        "expected a row of features for each sample, found {}",
        x.ty()
    );
    Ok(if x.rank() == 1 { x.unsqueeze(0) } else { x })
}

/// The attribute `name`, a list of floats, as a `float32` vector.
fn floats<'g>(node: &Node<'_, 'g>, name: &str) -> Outcome<Option<Expr<'g>>> {
    Ok(node
        .floats(name)?
        .map(|values| node.table(name, vector(values))))
}

/// Numbers that are in one of three attributes, whose names say how they are stored.
fn numbers(node: &Node<'_, '_>, stem: &str) -> Outcome<Tensor> {
    let ints = node.ints(&format!("{stem}_int64s"))?.map(vector);
    let floats = node.floats(&format!("{stem}_floats"))?.map(vector);
    let given = ints.or(floats).or(node.tensor(&format!("{stem}_tensor"))?);
    given.ok_or_else(|| {
        format!(
            "{}; strings are not supported",
            missing(&format!("{stem}_int64s"))
        )
    })
}

/// The type that comparisons with `x` are made in.
fn real_type(x: Expr<'_>) -> DType {
    if x.dtype() == DType::F64 {
        DType::F64
    } else {
        DType::F32
    }
}
