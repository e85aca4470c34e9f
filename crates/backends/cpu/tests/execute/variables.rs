//! Weights that a run updates in place.

use std::collections::BTreeMap;

use schwann_ir::ops::{self, Reduction, UnaryFn};
use schwann_ir::probe::distance;
use schwann_ir::{DType, Datum, Dim, Expr, Tensor, Type, evaluate};
use schwann_runtime::RunControl;

use crate::contexts;
use crate::harness::{Case, Sample};

const SIDE: usize = 20;

fn variable<'g>(case: &'g Case, name: &str) -> Expr<'g> {
    case.builder
        .variable(name, Type::new(DType::F32, [SIDE, SIDE].map(Dim::from)))
}

/// Checks a run's outputs and updates against the reference, and gives the names of its kernels.
fn check(case: Case) -> Vec<String> {
    let values: Vec<Tensor> = (0..4)
        .map(|_| case.random(DType::F32, &[SIDE, SIDE].map(Dim::from)))
        .collect();
    let sample: Sample = case.finish();
    let graph = &sample.graph;
    let variables = sample.graph.variables();
    let weights = variables
        .iter()
        .map(|variable| variable.name.clone())
        .zip(values.clone())
        .collect::<BTreeMap<_, _>>();
    let expected = graph
        .outputs()
        .iter()
        .zip(evaluate(graph, &sample.inputs, &sample.sizes, &weights).unwrap());

    let executable = sample.executable(contexts::best(2));
    let mut memory: Vec<Vec<u8>> = values.iter().map(|value| value.bytes().to_vec()).collect();
    let mut state: Vec<&mut [u8]> = memory.iter_mut().map(Vec::as_mut_slice).collect();
    let control = RunControl {
        state: &mut state,
        ..RunControl::default()
    };
    let mut outputs = executable
        .run_with(&sample.inputs, &sample.sizes, control)
        .unwrap()
        .into_iter();
    for (port, expected) in expected {
        let held = |place: usize| {
            Datum::Tensor(
                Tensor::from_bytes(DType::F32, &[SIDE, SIDE], memory[place].clone()).unwrap(),
            )
        };
        let place = variables
            .iter()
            .position(|variable| variable.name == port.name);
        let found = place.map(held).or_else(|| outputs.next()).unwrap();
        assert!(
            distance(&found, &expected) < 1e-4,
            "`{}` of {graph}",
            port.name
        );
    }
    for ((variable, memory), value) in variables.iter().zip(&memory).zip(&values) {
        assert!(
            variable.update.is_some() || memory[..] == value.bytes()[..],
            "`{}` of {graph}",
            variable.name
        );
    }
    contexts::kernels(executable.plan())
}

#[test]
fn a_fused_expression_updates_its_variable_without_a_copy_after_its_last_reader() {
    let case = Case::new(0);
    let mean = variable(&case, "mean");
    let weight = variable(&case, "weight");
    let x = case.input(DType::F32, &[SIDE, SIDE].map(Dim::from));
    let next_mean = mean + x;
    case.builder.output("mean", next_mean);
    case.builder.output("weight", weight - next_mean);
    case.builder
        .output("y", weight.reduce(Reduction::Sum, &[1]));
    assert_eq!(check(case), ["add", "reduce_sum", "sub"]);
}

#[test]
fn any_updates_see_the_values_from_before_the_run() {
    for seed in contexts::seeds(300) {
        let case = Case::new(seed);
        let names = ["a", "b", "c"];
        let mut values = names.map(|name| variable(&case, name)).to_vec();
        for turn in 0..case.pick(&[0, 2, 5, 9]) {
            let a = case.pick(&values);
            let b = case.pick(&values);
            values.push(match case.pick(&[0, 1, 2, 3, 4, 5]) {
                0 => a + b,
                1 => a.unary(UnaryFn::Tanh) * b,
                2 => a.transpose_matrix(),
                3 => a.matmul(b) * 0.1,
                4 => a.reduce(Reduction::Max, &[0]) + b,
                // A new segment begins after it.
                _ => {
                    let count = Dim::symbol(&format!("count{turn}"));
                    let places = case.builder.apply(
                        ops::NonZero { count },
                        &[a.is_nan().reshape(&[a.ty().count()])],
                    );
                    b + case.builder.size(&places.dim(0)).cast(DType::F32)
                }
            });
        }
        for name in names.into_iter().filter(|_| case.flip()) {
            case.builder.output(name, case.pick(&values));
        }
        case.builder.output("y", values[0] + values[1] + values[2]);
        case.builder.output("z", case.pick(&values));
        check(case);
    }
}
