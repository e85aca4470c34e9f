//! The reference evaluator on dynamic operators and on faults, and the builder's folding.

use std::collections::BTreeMap;

use schwann_ir::ops::{BinaryFn, NonZero};
use schwann_ir::{Builder, DType, Datum, Dim, EvalError, Graph, Sizes, Tensor, Type, evaluate};

fn ints(shape: &[usize], values: &[i64]) -> Datum {
    Datum::Tensor(Tensor::new(shape, values.to_vec()).unwrap())
}

fn int(value: i64) -> Datum {
    ints(&[], &[value])
}

fn flags(shape: &[usize], values: &[bool]) -> Datum {
    Datum::Tensor(Tensor::new(shape, values.to_vec()).unwrap())
}

fn run_graph(graph: &Graph, inputs: &[Datum]) -> Result<Vec<Datum>, EvalError> {
    graph.verify().unwrap();
    evaluate(graph, inputs, &Sizes::default(), &BTreeMap::new())
}

fn run(text: &str, inputs: &[Datum]) -> Result<Vec<Datum>, EvalError> {
    run_graph(&Graph::parse(text).unwrap(), inputs)
}

#[test]
fn only_the_chosen_branch_runs_and_it_binds_the_size() {
    let text = "fn(c: bool[], x: int64[n]) {
      y = if(c, x, results=[int64[k]], if_true=fn(x: int64[n]) { y = concat(x, x, axis=0) return y = y },
             if_false=fn(x: int64[n]) { y = div(x, x) @ divide return y = y })
      size = sizes(dtype=int64, shape=[], values=[k])
      return y = y, size = size
    }";
    let branch = |condition, x| run(text, &[flags(&[], &[condition]), ints(&[2], x)]);
    assert_eq!(
        branch(true, &[0, 7]),
        Ok(vec![ints(&[4], &[0, 7, 0, 7]), int(4)])
    );
    assert_eq!(
        branch(false, &[3, 7]),
        Ok(vec![ints(&[2], &[1, 1]), int(2)])
    );
    assert_eq!(
        branch(false, &[0, 7]),
        Err(EvalError::DivisionByZero.at(&"divide".into()))
    );
}

#[test]
fn a_loop_grows_its_values_until_the_limit_or_the_condition() {
    let text = "fn(limit: int64[], start: bool[], x: int64[n], last: int64[]) {
      y = loop(limit, start, x, last, results=[int64[k]], body=fn(iteration: int64[], x: int64[m], last: int64[]) {
        entry = reshape(iteration, shape=[1])
        longer = concat(x, entry, axis=0)
        more = less(iteration, last)
        return more = more, x = longer
      })
      return y = y
    }";
    let iterate = |limit, start, last| {
        run(
            text,
            &[
                int(limit),
                flags(&[], &[start]),
                ints(&[1], &[9]),
                int(last),
            ],
        )
    };
    assert_eq!(iterate(3, true, 100), Ok(vec![ints(&[4], &[9, 0, 1, 2])]));
    assert_eq!(iterate(100, true, 1), Ok(vec![ints(&[3], &[9, 0, 1])]));
    assert_eq!(iterate(0, true, 100), Ok(vec![ints(&[1], &[9])]));
    assert_eq!(iterate(3, false, 100), Ok(vec![ints(&[1], &[9])]));
}

#[test]
fn nonzero_may_find_nothing() {
    let text = "fn(mask: bool[n]) { y = nonzero(mask, count=k) return y = y }";
    assert_eq!(
        run(text, &[flags(&[3], &[true, false, true])]),
        Ok(vec![ints(&[2], &[0, 2])])
    );
    assert_eq!(
        run(text, &[flags(&[2], &[false, false])]),
        Ok(vec![ints(&[0], &[])])
    );
}

#[test]
fn a_node_is_kept_when_only_its_size_is_used() {
    let builder = Builder::new();
    let mask = builder.input("mask", Type::new(DType::Bool, [Dim::symbol("n")]));
    let [used, _] = ["k", "unused"].map(|count| {
        builder.apply(
            NonZero {
                count: Dim::symbol(count),
            },
            &[mask],
        )
    });
    builder.output("count", builder.size(&used.dim(0)));
    let graph = builder.finish().unwrap();
    assert_eq!(graph.nodes().len(), 2);
    assert_eq!(
        run_graph(&graph, &[flags(&[3], &[true, false, true])]),
        Ok(vec![int(2)])
    );
}

#[test]
fn a_sequence_holds_tensors_of_different_sizes() {
    let text = "fn(a: int64[n], b: int64[m], index: int64[]) {
      one = sequence_construct(a, ty=sequence int64[any])
      two = sequence_append(one, b)
      picked = sequence_at(two, index, shape=[k])
      count = sequence_length(two)
      return picked = picked, count = count
    }";
    let pick = |index| run(text, &[ints(&[1], &[5]), ints(&[2], &[6, 7]), int(index)]);
    assert_eq!(pick(0), Ok(vec![ints(&[1], &[5]), int(2)]));
    assert_eq!(pick(-1), Ok(vec![ints(&[2], &[6, 7]), int(2)]));
    assert_eq!(
        pick(2),
        Err(EvalError::IndexOutOfRange { index: 2, size: 2 })
    );
}

#[test]
fn an_optional_may_be_absent() {
    let text =
        "fn(x: optional int64[n]) { count = sequence_length(x) return x = x, count = count }";
    assert_eq!(
        run(text, &[Datum::Container(Vec::new())]),
        Ok(vec![Datum::Container(Vec::new()), int(0)])
    );
    assert!(matches!(
        run(text, &[ints(&[1], &[5])]),
        Err(EvalError::WrongValue(_))
    ));
}

#[test]
fn an_unmet_requirement_names_the_node_and_the_sizes() {
    let text = "fn(a: int64[n], b: int64[m]) { y = add(a, b) @ sum return y = y }";
    let error = run(text, &[ints(&[1], &[5]), ints(&[2], &[6, 7])]).unwrap_err();
    assert_eq!(
        error.to_string(),
        "at node `sum`: the sizes do not fit: n = 1 must equal m = 2"
    );
}

#[test]
fn folded_shape_arithmetic_agrees_with_the_evaluator() {
    use BinaryFn::*;
    for function in [Add, Sub, Mul, Div, Rem, Max, Min] {
        let [folded, literal] = [Builder::new(), Builder::literal()].map(|builder| {
            let n = builder
                .input("x", Type::new(DType::I64, [Dim::symbol("n")]))
                .dim(0);
            let left = builder.sizes(&[&n - &7_i64.into(), n.clone(), -&n]);
            builder.output(
                "y",
                left.binary(
                    function,
                    builder.sizes(&[3_i64.into(), &n + &Dim::ONE, 2_i64.into()]),
                ),
            );
            builder.finish().unwrap()
        });
        assert_eq!(folded.nodes().len(), 1, "{folded}");
        for n in 0..12 {
            let inputs = [ints(&[n], &vec![0; n])];
            assert_eq!(
                run_graph(&folded, &inputs),
                run_graph(&literal, &inputs),
                "{function} at {n}"
            );
        }
    }
}

#[test]
fn folding_does_not_walk_the_long_axis_of_an_empty_tensor() {
    let builder = Builder::new();
    let empty = builder.constant(Tensor::from_ints(DType::I64, &[0, 1 << 40], []));
    assert_eq!(
        builder.concat(&[empty, empty], 1).dim(1),
        Dim::from(1_i64 << 41)
    );
}

#[test]
fn arithmetic_on_sizes_wraps_around_as_its_type_does() {
    let cases = [
        (DType::I32, i32::MAX.into()),
        (DType::I32, 1 << 40),
        (DType::I64, i64::MAX),
    ];
    for ((dtype, large), function) in cases
        .into_iter()
        .flat_map(|case| [(case, BinaryFn::Add), (case, BinaryFn::Mul)])
    {
        let [folded, literal] = [Builder::new(), Builder::literal()].map(|builder| {
            let n = builder
                .input("x", Type::new(DType::I64, [Dim::symbol("n")]))
                .dim(0);
            let operands = [
                [&n + &Dim::ONE, large.into()],
                [large.into(), &n + &Dim::ONE],
            ];
            let [left, right] = operands.map(|sizes| builder.sizes(&sizes).cast(dtype));
            builder.output("y", left.binary(function, right).cast(DType::I64));
            run_graph(&builder.finish().unwrap(), &[ints(&[1], &[0])]).unwrap()
        });
        assert_eq!(folded, literal, "{function} of {large} in {dtype}");
    }
}
