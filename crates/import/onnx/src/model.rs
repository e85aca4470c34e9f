//! Lowers a whole model: checks its operators, declares its inputs, and gathers the module.

use std::collections::{BTreeMap, HashSet};
use std::path::Path;

use schwann_decompose::symbols::Symbols;
use schwann_ir::ops::Operators;
use schwann_ir::{Builder, Dim, MAX_RANK, Module, Symbol, Type};

use crate::error::{Outcome, ensure};
use crate::file::{self, Model};
use crate::proto::{DimensionProto, ValueInfoProto};
use crate::scope::{Scope, Shared};
use crate::tensor::{self, Store};
use crate::{ImportError, UnsupportedOperator, ops};

/// The module of `model`, whose external data is in `folder`.
pub fn lower(
    model: &Model,
    folder: Option<&Path>,
    operators: &Operators,
) -> Result<Module, ImportError> {
    check_operators(model, operators)?;
    if model.graph.output.is_empty() {
        return Err(ImportError::InvalidGraph("it has no outputs".into()));
    }
    let shared = Shared::new(model, Store::new(folder), operators);
    let builder = Builder::new();
    let mut scope = Scope::new(&shared, &builder);
    let mut axis_names = BTreeMap::new();

    let initializers: HashSet<&str> = model
        .graph
        .initializer
        .iter()
        .map(|tensor| tensor.name.as_str())
        .collect();
    for input in model
        .graph
        .input
        .iter()
        .filter(|input| !initializers.contains(input.name.as_str()))
    {
        if scope.get(&input.name).is_ok() {
            return Err(ImportError::InvalidGraph(format!(
                "it has two inputs named `{}`",
                input.name
            )));
        }
        let fail = |problem| ImportError::Input {
            name: input.name.clone(),
            problem,
        };
        let ty = input_type(input, &shared.symbols, &mut axis_names).map_err(fail)?;
        scope.define(&input.name, builder.input(input.name.as_str(), ty));
        builder.check().map_err(|error| fail(error.0))?;
    }
    for (output, value) in model.graph.output.iter().zip(scope.lower(&model.graph)?) {
        builder.output(output.name.as_str(), value);
    }

    let graph = builder
        .finish()
        .map_err(|error| ImportError::InvalidGraph(error.0))?;
    let weights = shared.store.into_inner().weights.read_by(&graph);
    let inputs = model.graph.input.iter().map(|input| input.name.as_str());
    let defaults = inputs
        .filter(|name| initializers.contains(name))
        .map(Into::into)
        .collect();
    Ok(Module {
        graph,
        weights,
        axis_names,
        defaults,
    })
}

fn check_operators(model: &Model, operators: &Operators) -> Result<(), ImportError> {
    let mut seen = HashSet::new();
    let mut unsupported = Vec::new();
    for node in model.all_nodes() {
        let domain = file::domain(&node.domain);
        let opset = model.opset(node);
        let is_known =
            ops::find(node, opset).is_some() || operators.get(domain, &node.op_type).is_some();
        if !is_known && seen.insert((domain, &node.op_type)) {
            let op_type = node.op_type.clone();
            unsupported.push(UnsupportedOperator {
                domain: domain.into(),
                op_type,
                opset,
                node: node.label(),
            });
        }
    }
    if unsupported.is_empty() {
        Ok(())
    } else {
        Err(ImportError::UnsupportedOperators(unsupported))
    }
}

fn input_type(
    input: &ValueInfoProto,
    symbols: &Symbols,
    axis_names: &mut BTreeMap<Symbol, String>,
) -> Outcome<Type> {
    let ty = input.r#type.as_ref().ok_or("its type is not given")?;
    let Some(declared) = &ty.tensor_type else {
        return ops::declared_container(ty);
    };
    let axes = &declared
        .shape
        .as_ref()
        .ok_or("its rank is not given; export the model with input shapes")?
        .dim;
    ensure!(axes.len() <= MAX_RANK, "it has more than {MAX_RANK} axes");
    let shape = axes
        .iter()
        .enumerate()
        .map(|(axis, size)| input_axis(&input.name, axis, size, symbols, axis_names));
    Ok(Type::new(tensor::dtype(declared.elem_type.into())?, shape))
}

/// A file's names for its axes are hints: exporters give one name to axes that differ, and `?` to
/// all of them. So no two axes share a symbol.
fn input_axis(
    input: &str,
    axis: usize,
    declared: &DimensionProto,
    symbols: &Symbols,
    axis_names: &mut BTreeMap<Symbol, String>,
) -> Dim {
    /// What exporters write for an axis that has no name.
    const PLACEHOLDERS: [&str; 4] = ["", "?", "None", "-1"];
    let name = declared.dim_param.as_str();
    if declared.dim_value > 0 {
        return declared.dim_value.into();
    }
    if PLACEHOLDERS.contains(&name) {
        return symbols.fresh(&format!("{input}.{axis}")).into();
    }
    let symbol = if symbols.has(name) {
        symbols.fresh(&format!("{input}.{name}"))
    } else {
        symbols.fresh(name)
    };
    axis_names.insert(symbol.clone(), name.into());
    symbol.into()
}
