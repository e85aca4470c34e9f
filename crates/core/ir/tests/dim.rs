//! The algebra of sizes, fuzzed against plain integers.

use fastrand::Rng;
use schwann_ir::{Builder, Dim, Graph, Relation, Requirement, Sizes, Symbol};

const NAMES: [&str; 3] = ["a", "b", "c"];
const ROUNDS: u64 = 3000;

type Point = [i64; 3];

/// A size, with its value by plain arithmetic at each of some points; `None` where it is not
/// defined.
struct Sample {
    dim: Dim,
    values: Vec<Option<i64>>,
}

/// Points where many symbols are 0, 1 or equal, since that is where rules break.
fn points(rng: &mut Rng) -> Vec<Point> {
    (0..12)
        .map(|_| {
            NAMES.map(|_| {
                if rng.bool() {
                    rng.i64(0..3)
                } else {
                    rng.i64(0..40)
                }
            })
        })
        .collect()
}

fn sizes_at(point: &Point) -> Sizes {
    let mut sizes = Sizes::default();
    for (name, &value) in NAMES.iter().zip(point) {
        sizes.set(&Symbol::new(name), value);
    }
    sizes
}

fn sample(rng: &mut Rng, points: &[Point], depth: usize) -> Sample {
    type Operation = (fn(&Dim, &Dim) -> Dim, fn(i64, i64) -> Option<i64>);
    const OPERATIONS: [Operation; 7] = [
        (|a, b| a + b, i64::checked_add),
        (|a, b| a - b, i64::checked_sub),
        (|a, b| a * b, i64::checked_mul),
        (Dim::floor_div, |a, b| {
            (b != 0).then(|| (a * b.signum()).div_euclid(b.abs()))
        }),
        (Dim::smaller, |a, b| Some(a.min(b))),
        (Dim::larger, |a, b| Some(a.max(b))),
        (Dim::broadcast, |a, b| {
            (a.min(b) >= 0 && (a == b || a == 1 || b == 1)).then_some(if a == 1 { b } else { a })
        }),
    ];
    if depth > 0 && rng.usize(..5) > 0 {
        let a = sample(rng, points, depth - 1);
        let b = sample(rng, points, depth - 1);
        let (symbolic, plain) = OPERATIONS[rng.usize(..OPERATIONS.len())];
        let values = a
            .values
            .iter()
            .zip(&b.values)
            .map(|(&a, &b)| plain(a?, b?))
            .collect();
        Sample {
            dim: symbolic(&a.dim, &b.dim),
            values,
        }
    } else if rng.bool() {
        let constant = rng.i64(-3..9);
        Sample {
            dim: constant.into(),
            values: vec![Some(constant); points.len()],
        }
    } else {
        let index = rng.usize(..NAMES.len());
        Sample {
            dim: Dim::symbol(NAMES[index]),
            values: points.iter().map(|point| Some(point[index])).collect(),
        }
    }
}

/// Calls `check` with two random sizes, and their values at each point where both are defined.
fn fuzz(depth: usize, check: impl Fn([&Dim; 2], &[(Point, [i64; 2])])) {
    for seed in 0..ROUNDS {
        let mut rng = Rng::with_seed(seed);
        let points = points(&mut rng);
        let a = sample(&mut rng, &points, depth);
        let b = sample(&mut rng, &points, depth - 1);
        let defined =
            (0..points.len()).filter_map(|at| Some((points[at], [a.values[at]?, b.values[at]?])));
        check([&a.dim, &b.dim], &defined.collect::<Vec<_>>());
    }
}

#[test]
fn arithmetic_agrees_with_integers() {
    fuzz(4, |[dim, _], values| {
        for (point, [value, _]) in values {
            assert_eq!(
                dim.eval(&sizes_at(point)),
                Some(*value),
                "{dim} at {point:?}"
            );
        }
    });
}

#[test]
fn exact_division_undoes_a_product() {
    fuzz(3, |[a, b], _| {
        assert_eq!(
            (a * b).exact_div(b).as_ref(),
            (!b.is(0)).then_some(a),
            "({a}) * ({b})"
        );
        if let Some(quotient) = a.exact_div(b) {
            assert_eq!(&(&quotient * b), a, "({a}) / ({b})");
        }
    });
}

#[test]
fn what_is_proved_holds() {
    fuzz(3, |[a, b], values| {
        assert!(
            !a.is_at_most(b) || values.iter().all(|(_, [a, b])| a <= b),
            "{a} <= {b}"
        );
        for relation in [Relation::Equal, Relation::BroadcastsTo, Relation::AtMost] {
            let requirement = Requirement {
                left: a.clone(),
                relation,
                right: b.clone(),
            };
            let Some(decided) = requirement.decide() else {
                continue;
            };
            let agrees = values
                .iter()
                .all(|(point, _)| requirement.holds(&sizes_at(point)) == Some(decided));
            assert!(agrees, "{a} {relation} {b}");
        }
    });
}

#[test]
fn replacing_symbols_is_evaluating_them() {
    fuzz(4, |[dim, _], values| {
        for (point, [value, _]) in values.iter().take(3) {
            let replaced = NAMES
                .iter()
                .zip(point)
                .fold(dim.clone(), |dim, (name, &value)| {
                    let replaced =
                        dim.replace(&|atom| (*atom == Dim::symbol(name)).then(|| value.into()));
                    assert!(!replaced.symbols().contains(&&Symbol::new(name)));
                    replaced
                });
            assert_eq!(replaced.as_const(), Some(*value), "{dim} at {point:?}");
        }
    });
}

#[test]
fn printed_sizes_parse_back() {
    fuzz(4, |[dim, _], _| {
        let builder = Builder::literal();
        builder.output("size", builder.sizes(std::slice::from_ref(dim)));
        let graph = builder.finish().unwrap();
        assert_eq!(
            Graph::parse(&graph.to_string()).unwrap().to_string(),
            graph.to_string()
        );
    });
}

#[test]
fn common_forms_simplify() {
    let n = Dim::symbol("n");
    let m = Dim::symbol("m");
    let number = |value: i64| Dim::from(value);
    assert_eq!(
        (&n * &m * number(768)).floor_div(&(&n * &m * number(64))),
        number(12)
    );
    assert_eq!(
        n.floor_div(&number(2)).floor_div(&number(3)),
        n.floor_div(&number(6))
    );
    assert_eq!(
        (&n * &number(2) + number(5)).floor_div(&number(2)),
        &n + &number(2)
    );
    assert_eq!(n.larger(&Dim::ZERO), n);
    assert_eq!(n.smaller(&(&n + &m)), n);
    assert_eq!(
        n.broadcast(&m).broadcast(&n).broadcast(&Dim::ONE),
        m.broadcast(&n)
    );
}

#[test]
fn overflow_has_no_value() {
    let n = Dim::symbol("a");
    assert_eq!(
        Dim::product([&n, &n, &n]).eval(&sizes_at(&[1 << 30, 0, 0])),
        None
    );
}
