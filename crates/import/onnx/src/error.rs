//! What can go wrong in an import.

use std::fmt;
use std::path::PathBuf;

pub(crate) use schwann_decompose::{Outcome, ensure};

/// Why a model could not be imported.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ImportError {
    /// The model's file cannot be opened.
    #[error("cannot read `{}`: {error}", path.display())]
    Unreadable {
        /// The file.
        path: PathBuf,
        /// The I/O error.
        error: std::io::Error,
    },
    /// The bytes are something else, or only a part of a model.
    #[error(
        "{} is not a whole ONNX model: {reason}",
        path.as_ref().map_or("the data".into(), |path| format!("`{}`", path.display()))
    )]
    NotAModel {
        /// The file, if they came from one.
        path: Option<PathBuf>,
        /// What they seem to be, and what to do.
        reason: String,
    },
    /// The file holds far more, or nests far deeper, than any real model.
    #[error("the model is beyond the limits of schwann: {0}; split it into smaller models")]
    BeyondLimits(String),
    /// Some operators have no lowering. All of them are listed.
    #[error(
        "the model uses operators that are not supported yet; export it without them, or bring them as custom operators:{}",
        .0.iter().map(|operator| format!("\n  {operator}")).collect::<String>()
    )]
    UnsupportedOperators(Vec<UnsupportedOperator>),
    /// The nodes do not form a graph.
    #[error("the model's graph is invalid: {0}; export the model again")]
    InvalidGraph(String),
    /// An input has a type that cannot be used.
    #[error("cannot import input `{name}`: {problem}")]
    Input {
        /// The input.
        name: String,
        /// What is wrong with it.
        problem: String,
    },
    /// A stored tensor, or the external file that holds it, cannot be used.
    #[error("cannot load weight `{name}`: {problem}")]
    Weight {
        /// The tensor.
        name: String,
        /// What is wrong with it.
        problem: String,
    },
    /// A node is invalid, or uses its operator in a way that is not supported.
    #[error("cannot import node `{name}` ({op_type}, opset {opset}): {problem}")]
    Node {
        /// The node.
        name: String,
        /// Its operator.
        op_type: String,
        /// The version of the operator's domain.
        opset: i64,
        /// What is wrong with it.
        problem: String,
    },
}

/// An operator that a model uses and the importer lacks.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct UnsupportedOperator {
    /// Its domain; `ai.onnx` for the standard one.
    pub domain: String,
    /// Its name.
    pub op_type: String,
    /// The version of the domain that the model imports.
    pub opset: i64,
    /// The first node that uses it.
    pub node: String,
}

impl fmt::Display for UnsupportedOperator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} (domain {}, opset {}), first at node `{}`",
            self.op_type, self.domain, self.opset, self.node
        )
    }
}
