//! Random networks on several ranks, with their gradients, against the reference evaluator on the
//! whole.

use std::collections::BTreeMap;
use std::thread;

use schwann_comm::Rank;
use schwann_compiler::{Precision, TensorPlan, TensorShard, shard};
use schwann_cpu::Isa;
use schwann_ir::ops::{self, Group, Reduction, UnaryFn};
use schwann_ir::probe::distance;
use schwann_ir::{Builder, DType, Datum, Dim, Expr, Graph, Op, Tensor, evaluate};
use schwann_runtime::{Executable, ExecutionContext, RunControl, Store};

use crate::harness::{Case, Sample};

/// Each value is `[rows, width]`.
fn grow<'g>(case: &'g Case, values: &[Expr<'g>]) -> Expr<'g> {
    let x = if case.pick(&[true, true, false]) {
        values[values.len() - 1]
    } else {
        case.pick(values)
    };
    let rows = x.dim(0);
    let width = x.dim(1).as_size().unwrap();
    let weight = |shape: &[usize]| {
        case.weight(
            DType::F32,
            &shape.iter().map(|&size| size.into()).collect::<Vec<_>>(),
        )
    };
    let alike: Vec<Expr> = values
        .iter()
        .copied()
        .filter(|other| other.shape() == x.shape())
        .collect();
    let columns = case.pick(&[6, 24, 36, 48]);
    let heads = case.pick(
        &(1..=width)
            .filter(|&heads| width.is_multiple_of(heads))
            .collect::<Vec<_>>(),
    );
    let by_head = |x: Expr<'g>| x.reshape(&[rows.clone(), heads.into(), (width / heads).into()]);
    match case.pick(&(0..12).collect::<Vec<_>>()) {
        0 | 1 => x.matmul(weight(&[width, columns])) * 0.2,
        2 | 3 => x.matmul(weight(&[columns, width]).transpose_matrix()) * 0.2 + weight(&[columns]),
        4 => (x * case.pick(&alike)).unary(UnaryFn::Tanh),
        5 => x + case.pick(&alike),
        6 => case.builder.apply(
            ops::Norm {
                centered: true,
                eps: 0.1,
            },
            &[x, weight(&[width]), weight(&[width])],
        ),
        7 if width > 2 => x.slice(
            1,
            &(case.pick(&[0, 1, 2]) * (width / 3)).into(),
            &(width / 3).into(),
            1,
        ),
        8 => {
            let [q, k, v] =
                [x, case.pick(&alike), case.pick(&alike)].map(|own| by_head(own).move_axis(1, 0));
            case.builder
                .apply(ops::Softmax {}, &[q.matmul(k.transpose_matrix()) * 0.1])
                .matmul(v)
                .move_axis(0, 1)
                .reshape(&x.shape())
        }
        9 => by_head(x).transpose_matrix().reshape(&x.shape()),
        10 => x + weight(&[columns, width]).gather(0, case.input(DType::I64, &[rows])),
        _ => {
            x + case.builder.apply(
                ops::CrossEntropy {},
                &[x, case.input(DType::I64, &[rows, Dim::ONE]) * 0.0],
            ) * 0.1
        }
    }
}

/// `graph` with the gradient of its output's squares for each variable, in the order of their
/// names.
fn with_gradients(graph: &Graph) -> Graph {
    let builder = Builder::new();
    let y = graph
        .inline(&builder, &graph.declare_inputs(&builder))
        .unwrap()[0];
    let leaves: Vec<Expr> = graph
        .variables()
        .into_iter()
        .map(|own| builder.variable(own.name, own.ty))
        .collect();
    let loss = (y * y).reduce(Reduction::Sum, &[0, 1]);
    builder.output("y", y);
    for (place, gradient) in schwann_autodiff::pull_back(loss, y.scalar(1.0).with_rank(2), &leaves)
        .unwrap()
        .into_iter()
        .enumerate()
    {
        builder.output(format!("gradient {place}"), gradient.unwrap());
    }
    builder.finish().unwrap()
}

/// Checks one rank, and tells whether it had less than all weights.
fn check(sample: &Sample, expected: &[Datum], plan: &TensorPlan, rank: Rank) -> bool {
    let group = Group {
        ranks: (0..rank.count()).collect(),
        place: rank.index(),
    };
    let own = shard(&sample.graph, &group, plan).unwrap();
    let machine = Isa::available()[0].machine(1);
    let variables = own.graph.variables();
    let part = |place: usize, whole: &Tensor| {
        let share = own
            .shards
            .get(&variables[place].name)
            .cloned()
            .unwrap_or(TensorShard::whole(whole.len()));
        share.taken_from(whole, &variables[place].ty.static_shape().unwrap())
    };
    let weights = variables.iter().enumerate().map(|(place, variable)| {
        part(place, &sample.weights[&variable.name])
            .bytes()
            .to_vec()
    });
    let mut weights: Vec<_> = weights.collect();
    let context = ExecutionContext {
        rank: Some(rank.into()),
        ..machine.into()
    };
    let executable = Executable::new(
        context.plan(&with_gradients(&own.graph), &Precision::default()),
        &mut Store::default(),
        context,
    );
    let control = RunControl {
        state: &mut weights
            .iter_mut()
            .map(Vec::as_mut_slice)
            .collect::<Vec<_>>(),
        ..RunControl::default()
    };
    let found = executable
        .unwrap()
        .run_with(&sample.inputs, &sample.sizes, control)
        .unwrap();

    assert!(distance(&found[0], &expected[0]) < 1e-4, "{:#}", own.graph);
    let largest = expected
        .iter()
        .flat_map(|whole| whole.tensor().unwrap().floats())
        .fold(1e-3, |most: f64, x| most.max(x.abs()));
    for (place, (found, whole)) in found[1..].iter().zip(&expected[1..]).enumerate() {
        let mut pairs = found
            .tensor()
            .unwrap()
            .floats()
            .into_iter()
            .zip(part(place, whole.tensor().unwrap()).floats());
        assert!(
            pairs.all(|(a, b)| (a - b).abs() < 1e-4 * largest),
            "gradient {place} of\n{:#}",
            own.graph
        );
    }
    !own.shards.is_empty()
}

#[test]
fn any_network_gives_its_own_results_and_gradients() {
    let mut split = BTreeMap::<bool, usize>::new();
    for seed in 0..300 {
        let case = Case::new(seed);
        let mut values = vec![case.input(
            DType::F32,
            &[case.dim(case.pick(&[1, 2, 5])), 24_usize.into()],
        )];
        for _ in 0..10 {
            values.push(grow(&case, &values));
        }
        case.builder.output("y", values[10]);
        let ranks = case.pick(&[2, 2, 3, 5]);
        let plan = TensorPlan {
            splits_tokens: case.flip(),
            ..TensorPlan::default()
        };
        let mut sample = case.finish();
        let trained = sample.graph.rewrite(&|x| match x.definition() {
            Some((Op::Param(param), _)) => x.builder().variable(param.name, param.ty),
            _ => x,
        });
        sample.graph = trained.unwrap();
        let expected = evaluate(
            &with_gradients(&sample.graph),
            &sample.inputs,
            &sample.sizes,
            &sample.weights,
        )
        .unwrap();
        thread::scope(|scope| {
            let spawn = |rank| {
                thread::Builder::new()
                    .name(format!("seed {seed}"))
                    .spawn_scoped(scope, || check(&sample, &expected, &plan, rank))
            };
            let threads: Vec<_> = Rank::in_process(ranks)
                .unwrap()
                .into_iter()
                .map(spawn)
                .collect();
            *split
                .entry(
                    threads
                        .into_iter()
                        .all(|thread| thread.unwrap().join().unwrap()),
                )
                .or_default() += 1;
        });
    }
    assert!(split[&true] > split[&false], "most are split: {split:?}");
}
