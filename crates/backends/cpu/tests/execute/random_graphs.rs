//! Random graphs, for what passes, fusion, placement and memory planning do in combination.

use schwann_compiler::optimize;
use schwann_ir::ops::{self, Reduction, UnaryFn};
use schwann_ir::probe::distance;
use schwann_ir::{DType, Dim, Expr, evaluate};

use crate::contexts;
use crate::harness::Case;

fn grow<'g>(case: &'g Case, values: &[Expr<'g>]) -> Expr<'g> {
    let x = if case.flip() {
        values[values.len() - 1]
    } else {
        case.pick(values)
    };
    let mut shape = x.shape();
    let axis = case.rng.borrow_mut().usize(..x.rank());
    let alike: Vec<Expr> = values
        .iter()
        .copied()
        .filter(|other| other.shape() == shape)
        .collect();
    let other = if case.flip() {
        case.pick(&alike)
    } else {
        case.floats(&shape)
    };
    let has_room = case.size_of(&x.ty().count()) < 500 && x.rank() < 5;
    let choice = case.rng.borrow_mut().u8(..18);
    match choice {
        0 => x + other,
        1 => (x * other).unary(UnaryFn::Tanh),
        2 => x.max(other) * 0.5 / 4.0,
        3 | 4 => x.move_axis(axis, case.pick(&[0, x.last_axis()])),
        5 if axis > 0 => {
            let merged = shape.remove(axis);
            shape[axis - 1] = &shape[axis - 1] * &merged;
            x.reshape(&shape)
        }
        6 => x.reshape(
            &case
                .pick(values)
                .shape()
                .into_iter()
                .filter(|dim| dim.is(1))
                .take(1)
                .chain(shape.into_iter().rev())
                .collect::<Vec<_>>(),
        ),
        7 if has_room => x
            .unsqueeze(0)
            .broadcast(&[vec![case.dim(2)], shape].concat()),
        8 => x.slice(
            axis,
            &Dim::ZERO,
            &shape[axis].floor_div(&2_i64.into()),
            case.pick(&[1, 2]),
        ),
        9 if has_room => case.builder.concat(&[other, x], axis),
        10 if has_room => x.pad(&vec![Dim::ONE; x.rank()], &vec![Dim::ZERO; x.rank()], 0.5),
        11 => x
            .reduce(case.pick(&[Reduction::Sum, Reduction::Max]), &[axis])
            .max(x.scalar(-9.0)),
        12 | 13 if x.rank() >= 2 => {
            x.matmul(case.floats(&[shape[x.last_axis()].clone(), case.any_dim(17)]) * 0.2)
        }
        14 => case.builder.apply(ops::Softmax {}, &[x]),
        15 => x.cast(DType::F64).cumsum(axis).cast(DType::F32),
        16 if x.rank() >= 2 && has_room => case
            .builder
            .apply(ops::Softmax {}, &[x.matmul(other.transpose_matrix()) * 0.1])
            .matmul(other),
        _ => x + case.builder.size(&shape[axis]).cast(DType::F32) * 0.1,
    }
}

#[test]
fn random_graphs_match_the_reference() {
    for seed in contexts::seeds(400) {
        let case = Case::new(seed);
        let shape: Vec<Dim> = (0..case.pick(&[1, 2, 3, 3]))
            .map(|_| case.dim(case.pick(&[0, 1, 2, 3, 3, 4, 5, 6, 8])))
            .collect();
        let mut values = vec![case.floats(&shape)];
        for _ in 0..12 {
            values.push(grow(&case, &values));
        }
        for (name, output) in [
            ("last", values[12]),
            ("any", case.pick(&values)),
            ("other", case.pick(&values)),
        ] {
            case.builder.output(name, output);
        }
        let sample = case.finish();
        let run = |graph| evaluate(graph, &sample.inputs, &sample.sizes, &sample.weights).unwrap();
        let optimized = optimize(&sample.graph).unwrap();
        for (actual, expected) in run(&optimized).iter().zip(&run(&sample.graph)) {
            assert!(
                distance(actual, expected) < 2e-5,
                "seed {seed}:\n{:#}\nbecame\n{optimized:#}",
                sample.graph
            );
        }
        sample.check(&format!("seed {seed}"));
    }
}
