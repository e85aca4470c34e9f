//! Runs the files in `passes/`. Each case is a graph, preceded by the operators that should remain
//! of it.
//!
//! Both graphs are verified and printed and parsed back, and their values compared on random
//! inputs.

use std::collections::BTreeMap;

use fastrand::Rng;
use schwann_compiler::optimize;
use schwann_ir::probe::{distance, random_inputs};
use schwann_ir::{Graph, Op, Sizes, evaluate};

fn check(file: &str) {
    let cases: Vec<&str> = file.split("// becomes:").skip(1).collect();
    assert!(!cases.is_empty());
    for (expected, text) in cases.into_iter().filter_map(|case| case.split_once('\n')) {
        let before = Graph::parse(text).unwrap_or_else(|error| panic!("{error}\n{text}"));
        let after = optimize(&before).unwrap();
        for graph in [&before, &after] {
            graph.verify().unwrap();
            assert_eq!(Graph::parse(&graph.to_string()).as_ref(), Ok(graph));
        }
        let computed = after
            .nodes()
            .iter()
            .filter(|node| !matches!(node.op, Op::Const(_) | Op::Broadcast(_)));
        let remaining: Vec<&str> = computed.map(|node| node.op.mnemonic()).collect();
        assert_eq!(
            remaining.join(" "),
            expected.trim(),
            "{text}\nbecame\n{after:#}"
        );

        let mut rng = Rng::with_seed(0);
        for _ in 0..12 {
            let inputs = random_inputs(&before, &mut rng, |rng| {
                rng.choice([0, 1, 2, 3, 5]).unwrap()
            });
            let run =
                |graph| evaluate(graph, &inputs, &Sizes::default(), &BTreeMap::new()).unwrap();
            for (actual, expected) in run(&after).iter().zip(&run(&before)) {
                assert!(
                    distance(actual, expected) < 1e-5,
                    "{text}\nbecame\n{after:#}"
                );
            }
        }
    }
}

macro_rules! files {
    ($($name:ident),*) => {
        $(#[test]
        fn $name() {
            check(include_str!(concat!("passes/", stringify!($name), ".ir")));
        })*
    };
}

files!(movement, arithmetic, gelu, swish, softmax, norm, attention);

#[test]
fn a_mask_of_known_size_is_seen_to_be_the_same_for_all_queries() {
    let text = "fn(keys: bool[n, 1, 3]) {
        queries = const(value=bool[3, 1] [1, 1, 1])
        a = broadcast(queries, shape=[n, 3, 3])
        b = broadcast(keys, shape=[n, 3, 3])
        mask = and(a, b)
        return mask = mask
    }";
    let after = optimize(&Graph::parse(text).unwrap()).unwrap();
    let computed = after
        .nodes()
        .iter()
        .find(|node| node.op.mnemonic() == "and")
        .unwrap();
    assert_eq!(after.ty(computed.results[0]).to_string(), "bool[n, 1, 3]");
}
