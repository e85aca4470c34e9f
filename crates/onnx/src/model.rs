//! Lowers a whole model: checks its operators, declares its inputs, and gathers the module.

use std::collections::HashSet;
use std::path::Path;

use schwann_ir::ops::Operators;
use schwann_ir::{Builder, MAX_RANK, Module, Type};

use crate::error::{Outcome, ensure};
use crate::file::{self, Model};
use crate::proto::ValueInfoProto;
use crate::scope::{Scope, Shared};
use crate::symbols::Symbols;
use crate::tensor::{self, Store};
use crate::{ImportError, UnsupportedOperator, ops};

/// The module of `model`, whose external data is in `folder`.
pub fn lower(model: &Model, folder: Option<&Path>, operators: &Operators) -> Result<Module, ImportError> {
    check_operators(model, operators)?;
    if model.graph.output.is_empty() {
        return Err(ImportError::InvalidGraph("it has no outputs".into()));
    }
    let shared = Shared::new(model, Store::new(folder), operators);
    let builder = Builder::new();
    let mut scope = Scope::new(&shared, &builder);

    let initializers: HashSet<&str> = model.graph.initializer.iter().map(|tensor| tensor.name.as_str()).collect();
    for input in model.graph.input.iter().filter(|input| !initializers.contains(input.name.as_str())) {
        if scope.get(&input.name).is_ok() {
            return Err(ImportError::InvalidGraph(format!("it has two inputs named `{}`", input.name)));
        }
        let fail = |problem| ImportError::Input { name: input.name.clone(), problem };
        let ty = input_type(input, &mut shared.symbols.borrow_mut()).map_err(fail)?;
        scope.define(&input.name, builder.input(input.name.as_str(), ty));
        builder.check().map_err(|error| fail(error.0))?;
    }
    for (output, value) in model.graph.output.iter().zip(scope.lower(&model.graph)?) {
        builder.output(output.name.as_str(), value);
    }

    let graph = builder.finish().map_err(|error| ImportError::InvalidGraph(error.0))?;
    let weights = shared.store.into_inner().into_weights(&graph);
    let inputs = model.graph.input.iter().map(|input| input.name.as_str());
    let defaults = inputs.filter(|name| initializers.contains(name)).map(Into::into).collect();
    Ok(Module { graph, weights, axis_names: shared.symbols.into_inner().into_axis_names(), defaults })
}

fn check_operators(model: &Model, operators: &Operators) -> Result<(), ImportError> {
    let mut seen = HashSet::new();
    let mut unsupported = Vec::new();
    for node in model.all_nodes() {
        let (domain, opset) = (file::domain(&node.domain), model.opset(node));
        let is_known = ops::find(node, opset).is_some() || operators.get(domain, &node.op_type).is_some();
        if !is_known && seen.insert((domain, &node.op_type)) {
            let op_type = node.op_type.clone();
            unsupported.push(UnsupportedOperator { domain: domain.into(), op_type, opset, node: node.label() });
        }
    }
    if unsupported.is_empty() { Ok(()) } else { Err(ImportError::UnsupportedOperators(unsupported)) }
}

fn input_type(input: &ValueInfoProto, symbols: &mut Symbols) -> Outcome<Type> {
    let ty = input.r#type.as_ref().ok_or("its type is not given")?;
    let Some(declared) = &ty.tensor_type else { return ops::declared_container(ty) };
    let axes = &declared.shape.as_ref().ok_or("its rank is not given; export the model with input shapes")?.dim;
    ensure!(axes.len() <= MAX_RANK, "it has more than {MAX_RANK} axes");
    let shape = axes.iter().enumerate().map(|(axis, size)| symbols.input_axis(&input.name, axis, size));
    Ok(Type::new(tensor::dtype(declared.elem_type.into())?, shape))
}
