//! Makes a module of `main`: its weights, its inputs and its outputs.

use std::collections::HashSet;

use schwann_ir::{Builder, Dim, Expr, Graph, Module, Name, Tensor, Type};

use crate::error::{Outcome, ensure};
use crate::scope::{Body, Shared};
use crate::syntax::{Attribute, Operation, Program, lookup};
use crate::{ImportError, idioms};

pub fn lower(program: &Program, weights: Vec<(Name, Tensor)>) -> Result<Module, ImportError> {
    let only = program
        .functions
        .values()
        .next()
        .filter(|_| program.functions.len() == 1);
    let Some(main) = program.functions.get("main").or(only) else {
        return Err(ImportError::Malformed {
            line: 1,
            problem: "the program has no function `@main`".into(),
        });
    };
    let shared = Shared::new(program);
    let graph = graph(&shared, main, weights).map_err(|fault| fault.at(main.name, main.line))?;
    let weights = shared.weights.into_inner().read_by(&graph);
    let axis_names = shared.assertions.into_inner().axis_names();
    Ok(Module {
        graph,
        weights,
        axis_names,
        ..Module::default()
    })
}

fn graph<'p>(
    shared: &'p Shared<'p>,
    main: &'p Operation<'p>,
    weights: Vec<(Name, Tensor)>,
) -> Outcome<Graph> {
    let builder = Builder::new();
    let declared = &main.regions[0].arguments;
    ensure!(
        weights.len() <= declared.len(),
        "it has {} arguments, for {} weights",
        declared.len(),
        weights.len()
    );
    let mut arguments = Vec::new();
    for ((name, tensor), argument) in weights.into_iter().zip(declared) {
        let fits = tensor.dtype() == argument.ty.dtype
            && argument.ty.static_shape().as_deref() == Some(tensor.shape());
        ensure!(
            fits,
            "weight `{name}` is {}, but its argument is {}",
            tensor.ty(),
            argument.ty
        );
        builder.set_origin(name.clone());
        arguments.push(shared.weights.borrow_mut().define(&builder, &name, tensor));
    }
    let mut inputs = Names::default();
    for (index, argument) in declared.iter().enumerate().skip(arguments.len()) {
        let name = inputs.unused(argument_name(shared.program, main, index), "arg");
        let size = |(axis, size): (usize, &Option<usize>)| {
            size.map_or_else(
                || shared.symbols.fresh(&format!("{name}.{axis}")).into(),
                Dim::from,
            )
        };
        let ty = Type::new(
            argument.ty.dtype,
            argument.ty.shape.iter().enumerate().map(size),
        );
        arguments.push(builder.input(name, ty));
    }

    let mut results: Vec<Expr> = Body::of_function(shared, main).lower(&builder, &arguments)?;
    let first = results.first_mut().ok_or("it returns nothing")?;
    *first = shared.assertions.borrow().attach(*first);
    let mut outputs = Names::default();
    for (index, result) in results.into_iter().enumerate() {
        builder.output(
            outputs.unused(attributed_name(main, "res_attrs", index), "result"),
            result,
        );
    }
    let graph = builder.finish()?.rewrite(&idioms::restore)?;
    // A size that only a region knows may have been asserted, or declared for its result.
    graph.verify().map_err(|error| error.to_string())?;
    Ok(graph)
}

/// JAX's `main` may only check sizes and call the function whose arguments have the names.
fn argument_name<'p>(
    program: &'p Program<'p>,
    main: &'p Operation<'p>,
    index: usize,
) -> Option<&'p str> {
    let own = |function: &'p Operation<'p>, index: usize| {
        let located = || program.name_at(&function.regions[0].arguments.get(index)?.location);
        attributed_name(function, "arg_attrs", index).or_else(located)
    };
    own(main, index).or_else(|| {
        let wrapped = program.functions.get("_wrapped_jax_export_main")?;
        let body = &main.regions[0];
        let from_the_end = body.arguments.len() - index;
        own(
            wrapped,
            wrapped.regions[0]
                .arguments
                .len()
                .checked_sub(from_the_end)?,
        )
    })
}

fn attributed_name<'p>(function: &'p Operation<'p>, list: &str, index: usize) -> Option<&'p str> {
    let attributes = lookup(&function.attributes, list)?.as_list()?.get(index)?;
    let path = || {
        attributes
            .field("tf_saved_model.index_path")?
            .as_list()?
            .last()
    };
    let name = attributes
        .field("jax.result_info")
        .or_else(|| attributes.field("jax.arg_info"))
        .or_else(path);
    name.and_then(Attribute::as_text)
}

/// The names of the inputs, or of the outputs.
#[derive(Default)]
struct Names(HashSet<String>);

impl Names {
    /// `wanted` if it is free, and else `kind` with the number of the port.
    fn unused(&mut self, wanted: Option<&str>, kind: &str) -> String {
        let numbered = (self.0.len()..).map(|number| format!("{kind}{number}"));
        let mut candidates = wanted
            .filter(|name| !name.is_empty())
            .map(String::from)
            .into_iter()
            .chain(numbered);
        candidates
            .find(|name| self.0.insert(name.clone()))
            .expect("the numbers do not run out")
    }
}
