//! Says how much of a model can be imported, and what stands in the way. The verdict is the
//! importer's own.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::path::Path;

use schwann_ir::ops::Operators;

use crate::{ImportError, file, model};

/// What a model asks of the importer.
#[derive(Clone, Debug, Default)]
pub struct Analysis {
    /// The operators of its graph and all subgraphs, the most used first.
    pub operators: Vec<OperatorUse>,
    /// Why it cannot be imported: every unsupported operator or, if there is none, the first other
    /// error.
    pub blockers: Vec<String>,
}

/// An operator that a model uses.
#[derive(Clone, Debug)]
pub struct OperatorUse {
    /// Its domain; `ai.onnx` for the standard one.
    pub domain: String,
    /// Its name.
    pub name: String,
    /// The version of the domain that the model imports.
    pub opset: i64,
    /// How many nodes use it.
    pub count: usize,
    /// Whether the importer knows it. A node may still use it in a way that is not supported.
    pub is_supported: bool,
}

/// Analyzes the model at `path`. It fails only if the file is not a model.
pub fn analyze(path: &Path, operators: &Operators) -> Result<Analysis, ImportError> {
    let model = crate::open(path, operators)?;
    let (blockers, unsupported) = match model::lower(&model, path.parent(), operators) {
        Ok(_) => (Vec::new(), Vec::new()),
        Err(ImportError::UnsupportedOperators(operators)) => (
            operators
                .iter()
                .map(|operator| format!("unsupported operator {operator}"))
                .collect(),
            operators,
        ),
        Err(error) => (vec![error.to_string()], Vec::new()),
    };
    let mut counts = BTreeMap::new();
    for node in model.all_nodes() {
        *counts
            .entry((
                file::domain(&node.domain),
                node.op_type.as_str(),
                model.opset(node),
            ))
            .or_default() += 1;
    }
    let operator_use = |((domain, name, opset), count): ((&str, &str, i64), usize)| OperatorUse {
        domain: domain.into(),
        name: name.into(),
        opset,
        count,
        is_supported: !unsupported
            .iter()
            .any(|operator| operator.domain == domain && operator.op_type == name),
    };
    let mut operators: Vec<_> = counts.into_iter().map(operator_use).collect();
    operators.sort_by_key(|operator| Reverse(operator.count));
    Ok(Analysis {
        operators,
        blockers,
    })
}
