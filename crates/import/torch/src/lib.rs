//! Imports functional graphs of ATen operators, which `schwann.torch` captures and writes as JSON.
//!
//! PyTorch has worked out the type of every value. Lowerings take their result's type from there
//! rather than repeat PyTorch's rules of promotion and of sizes, and each result is checked against
//! it.
#![forbid(unsafe_code)]

mod call;
mod ops;
mod program;
mod scope;

pub use ops::supported_operators;
use program::{Node, Program};
use schwann_decompose::symbols::Symbols;
use schwann_decompose::weights::Weights;
use schwann_ir::{Builder, Module, Name, Tensor};
use scope::Scope;

/// The domain of the custom operators that stand for Python functions.
pub const CALLBACKS: &str = "python";

/// Why a graph could not be imported.
#[derive(Debug, thiserror::Error)]
#[error("cannot import the PyTorch graph: {0}")]
pub struct ImportError(String);

/// Imports the graph `text`, some of whose values are the frozen `weights`.
pub fn import(text: &str, weights: Vec<(Name, Tensor)>) -> Result<Module, ImportError> {
    let program = Program::parse(text)?;
    let builder = Builder::new();
    let symbols = Symbols::default();
    let mut scope = Scope::new(&program, &builder, &symbols);
    let mut stored = Weights::default();
    for input in &program.inputs {
        scope
            .define_input(input)
            .map_err(|problem| ImportError(format!("input `{}`: {problem}", input.name)))?;
    }
    scope.define_key();
    for (name, stored) in &program.variables {
        scope
            .define_variable(name, stored)
            .map_err(|problem| ImportError(format!("`{name}`: {problem}")))?;
    }
    for (name, tensor) in weights {
        builder.set_origin(name.clone());
        scope.define(&name, stored.define(&builder, &name, tensor));
    }
    for node in &program.nodes {
        let locate =
            |problem| ImportError(format!("`{}` ({}): {problem}", node.origin, node.operator));
        scope.lower(node).map_err(locate)?;
    }
    scope.define_outputs().map_err(ImportError)?;
    let graph = builder.finish().map_err(|error| ImportError(error.0))?;
    Ok(Module {
        weights: stored.read_by(&graph),
        graph,
        ..Module::default()
    })
}

/// For each node of the graph `text`, the reason if it cannot be imported. Nodes are tried one
/// by one, so no verdict depends on another.
pub fn obstacles(text: &str) -> Result<Vec<Option<String>>, ImportError> {
    let program = Program::parse(text)?;
    let attempt = |node: &Node| {
        let builder = Builder::new();
        let symbols = Symbols::default();
        let mut scope = Scope::new(&program, &builder, &symbols);
        for name in node
            .arguments
            .iter()
            .flat_map(|argument| argument.value.tensors())
        {
            scope.define(name, builder.input(name, program.type_of(name)?));
        }
        scope.define_key();
        scope.lower(node)
    };
    Ok(program
        .nodes
        .iter()
        .map(|node| attempt(node).err())
        .collect())
}
