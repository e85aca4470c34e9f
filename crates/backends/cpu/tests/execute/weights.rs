//! Hoisting, and the store of prepared weights.

use schwann_compiler::{Backends, plan};
use schwann_cpu::{Isa, Target};
use schwann_ir::ops::UnaryFn;
use schwann_ir::probe::distance;
use schwann_ir::{DType, Dim, evaluate};
use schwann_runtime::{Executable, Store};

use crate::harness::{Case, Sample};

fn linear(columns: i64, prepare: impl Fn(schwann_ir::Expr) -> schwann_ir::Expr) -> Sample {
    let case = Case::new(0);
    let weights = case
        .weight(DType::F32, &[Dim::from(columns), 24_i64.into()])
        .transpose_matrix();
    case.builder.output(
        "y",
        case.input(DType::F32, &[case.symbol(5), 24_i64.into()])
            .matmul(prepare(weights)),
    );
    case.finish()
}

#[test]
fn work_on_frozen_weights_leaves_the_run() {
    assert_eq!(
        linear(70, |weights| (weights * 2.0).unary(UnaryFn::Tanh)).check("frozen"),
        ["matmul"]
    );
}

#[test]
fn a_packed_copy_replaces_the_plain_one_and_can_be_packed_again() {
    let sample = linear(128, |weights| weights);
    let expected = evaluate(
        &sample.graph,
        &sample.inputs,
        &sample.sizes,
        &sample.weights,
    )
    .unwrap();
    for (first, isa) in Target::ALL
        .into_iter()
        .flat_map(|target| Isa::available().into_iter().map(move |isa| (target, isa)))
    {
        let machine = isa.machine(2);
        let mut store = Store::borrowing(sample.weights.clone());
        store
            .prepare(
                &plan(
                    &sample.graph,
                    Backends::host_only(&first),
                    &sample.precision,
                ),
                machine,
            )
            .unwrap();
        let weight = &store.table.weights["w0"];
        let packed = store.table.prepared.values().next().unwrap();
        assert!(weight.order.is_some() && weight.tensor.bytes().as_ptr() == packed.as_ptr());

        store.table.prepared.clear();
        let executable = Executable::new(
            plan(
                &sample.graph,
                Backends::host_only(&isa.target()),
                &sample.precision,
            ),
            &mut store,
            machine,
        )
        .unwrap();
        assert!(
            distance(
                &executable.run(&sample.inputs, &sample.sizes).unwrap()[0],
                &expected[0]
            ) < 1e-6
        );
    }
}

#[test]
fn a_copy_that_pads_or_computes_keeps_the_plain_weight() {
    for sample in [
        linear(70, |weights| weights),
        linear(128, |weights| weights * 2.0),
    ] {
        let isa = Isa::available()[0];
        let mut store = Store::borrowing(sample.weights.clone());
        store
            .prepare(
                &plan(
                    &sample.graph,
                    Backends::host_only(&isa.target()),
                    &sample.precision,
                ),
                isa.machine(1),
            )
            .unwrap();
        assert_eq!(
            (
                &store.table.weights["w0"].tensor,
                store.table.prepared.len()
            ),
            (&sample.weights["w0"], 1)
        );
    }
}
