//! Imports small programs, and runs them with the reference evaluator.

mod damage;
mod errors;
mod meaning;

use std::path::{Path, PathBuf};

use schwann_ir::{Datum, EvalError, Module, Sizes, Tensor, evaluate};

fn programs() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/programs")
}

fn program(name: &str) -> Module {
    schwann_stablehlo::import_file(&programs().join(name)).unwrap()
}

/// The elements of each output, for inputs with these elements. Each input is a scalar, a vector,
/// or of fixed shape.
fn run(module: &Module, inputs: &[&[f64]]) -> Result<Vec<Vec<f64>>, EvalError> {
    let input = |(port, values): (&schwann_ir::Port, &&[f64])| {
        let ty = module.graph.ty(port.value);
        Datum::Tensor(Tensor::from_floats(
            ty.dtype,
            &ty.static_shape().unwrap_or(vec![values.len()]),
            values.to_vec(),
        ))
    };
    let inputs: Vec<Datum> = module
        .graph
        .inputs()
        .iter()
        .zip(inputs)
        .map(input)
        .collect();
    let outputs = evaluate(&module.graph, &inputs, &Sizes::default(), &module.weights)?;
    Ok(outputs
        .iter()
        .map(|output| output.tensor().unwrap().floats())
        .collect())
}
