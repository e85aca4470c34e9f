//! Assumptions about sizes, and their guards.

use std::collections::BTreeMap;

use schwann_compiler::{Assumptions, Specialized, specialize};
use schwann_ir::probe::random_tensor;
use schwann_ir::{DType, Datum, Graph, Sizes, Symbol, evaluate};

/// Adds two matrices of which every axis is free, and the first rows of a table.
const GRAPH: &str = "fn(x: float32[a, b], y: float32[c, d], table: float32[3]) {
    rows = slice(table, axis=0, start=0, len=min(3, b), step=1)
    left = broadcast(x, shape=[broadcast(a, c), broadcast(b, d, min(3, b))])
    right = broadcast(y, shape=[broadcast(a, c), broadcast(b, d, min(3, b))])
    places = broadcast(rows, shape=[broadcast(a, c), broadcast(b, d, min(3, b))])
    sum = add(left, right)
    total = add(sum, places)
    return total = total
}";

fn sizes(values: &[(&str, usize)]) -> Sizes {
    let mut sizes = Sizes::default();
    for &(name, value) in values.iter() {
        sizes.set(&Symbol::new(name), value as i64);
    }
    sizes
}

fn specialized(fixed: &Sizes, witness: Option<&Sizes>) -> Specialized {
    let axis_names = [("a", "batch"), ("c", "batch")]
        .map(|(symbol, name)| (Symbol::new(symbol), name.into()))
        .into();
    specialize(
        &Graph::parse(GRAPH).unwrap(),
        Assumptions {
            axis_names: &axis_names,
            fixed,
            witness,
        },
    )
    .unwrap()
}

fn result_type(specialized: &Specialized) -> String {
    specialized
        .graph
        .ty(specialized.graph.outputs()[0].value)
        .to_string()
}

#[test]
fn names_and_broadcasts_become_equalities() {
    assert_eq!(
        result_type(&specialized(&Sizes::default(), None)),
        "float32[a, b]"
    );
    assert_eq!(
        result_type(&specialized(&sizes(&[("a", 4), ("c", 4)]), None)),
        "float32[4, b]"
    );
}

#[test]
fn a_graph_equals_its_specializations_wherever_their_guards_hold() {
    let all: Vec<[usize; 4]> = (0..81)
        .map(|code| [1, 3, 9, 27].map(|place| [0, 1, 3][code / place % 3]))
        .collect();
    let bind = |[a, b, c, d]: [usize; 4]| sizes(&[("a", a), ("b", b), ("c", c), ("d", d)]);
    let run = |graph: &Graph, [a, b, c, d]: [usize; 4]| {
        let mut rng = fastrand::Rng::with_seed(0);
        let inputs = [&[a, b][..], &[c, d], &[3]]
            .map(|shape| Datum::Tensor(random_tensor(DType::F32, shape, &mut rng)));
        evaluate(graph, &inputs, &bind([a, b, c, d]), &BTreeMap::new()).ok()
    };
    let general = Graph::parse(GRAPH).unwrap();
    let valid: Vec<[usize; 4]> = all
        .into_iter()
        .filter(|&shape| run(&general, shape).is_some())
        .collect();
    assert!(valid.len() > 20);
    for &witness in &valid {
        let variant = specialized(&Sizes::default(), Some(&bind(witness)));
        variant.graph.verify().unwrap();
        let admits = |shape| {
            variant
                .guards
                .iter()
                .all(|guard| guard.holds(&bind(shape)) == Some(true))
        };
        assert!(admits(witness), "{witness:?}");
        for &shape in valid.iter().filter(|&&shape| admits(shape)) {
            assert_eq!(
                run(&variant.graph, shape),
                run(&general, shape),
                "{witness:?} {shape:?}"
            );
        }
    }
}
