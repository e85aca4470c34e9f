//! Which graphs are proved to keep the entries of a batch apart.

use std::collections::BTreeMap;

use schwann_compiler::BatchIndependence;
use schwann_ir::Graph;

/// `steps` make `y` of `x`, whose first axis is `batch`.
fn is_proved(batch: &str, steps: &str) -> bool {
    let text = format!(
        "fn(x: float32[N, 4]) {{\n{}\nreturn y = y\n}}",
        steps.replace("; ", "\n")
    )
    .replace('N', batch);
    BatchIndependence::prove(&Graph::parse(&text).expect(&text), &BTreeMap::new()).is_some()
}

/// `y` is the flattened `x` at `entry * stride + place`.
fn lookup(stride: usize) -> String {
    format!(
        "a = iota(len=N); b = reshape(a, shape=[N, 1]); entry = broadcast(b, shape=[N, 4]); \
         c = const(value=int64[] [{stride}]); stride = broadcast(c, shape=[N, 4]); start = mul(entry, stride); \
         d = iota(len=4); place = broadcast(d, shape=[N, 4]); index = add(start, place); \
         flat = reshape(x, shape=[4*N]); y = gather(flat, index, axis=0)"
    )
}

#[test]
fn rows_may_be_flattened_moved_and_combined_with_what_all_share() {
    let cases = [
        "y = softmax(x)",
        "w = param(name=w, ty=float32[4, 4], frozen=true); y = matmul(x, w)",
        "a = reshape(x, shape=[2*N, 2]); b = softmax(a); y = reshape(b, shape=[N, 4])",
        "a = transpose(x, perm=[1, 0]); b = reduce(a, reduction=sum, axes=[0]); y = reshape(b, shape=[N])",
        "a = iota(len=4); b = cast(a, to=float32); c = broadcast(b, shape=[N, 4]); y = add(x, c)",
    ];
    for steps in cases {
        assert!(is_proved("n", steps) && is_proved("4", steps), "{steps}");
    }
    assert!(is_proved("n", &lookup(4)));
}

#[test]
fn neighbours_and_places_must_not_matter() {
    let cases = [
        "a = reduce(x, reduction=sum, axes=[0]); b = broadcast(a, shape=[N, 4]); y = sub(x, b)",
        "a = transpose(x, perm=[1, 0]); b = softmax(a); y = transpose(b, perm=[1, 0])",
        "a = transpose(x, perm=[1, 0]); y = reshape(a, shape=[N, 4])",
        "a = transpose(x, perm=[1, 0]); b = matmul(x, a); y = matmul(b, x)",
        "y = scan(x, reduction=sum, axis=0)",
        "y = slice(x, axis=0, start=N - 1, len=N, step=-1)",
        "a = iota(len=N); b = cast(a, to=float32); y = neg(b)",
        "y = concat(x, x, axis=0)",
        &lookup(2),
        &lookup(0),
    ];
    for steps in cases {
        assert!(!is_proved("n", steps) && !is_proved("4", steps), "{steps}");
    }
}

#[test]
fn the_size_of_the_batch_must_not_matter() {
    let scaled = "a = sizes(dtype=int64, shape=[], values=[N]); b = cast(a, to=float32); \
                  c = broadcast(b, shape=[N, 4]); y = div(x, c)";
    assert!(!is_proved("n", scaled));
    assert!(!is_proved(
        "n",
        "y = slice(x, axis=1, start=min(N, 3), len=1, step=1)"
    ));
}

#[test]
fn a_proof_covers_only_the_shapes_that_it_assumed() {
    let text = "fn(x: float32[a, b], y: float32[c, d]) {
        left = broadcast(x, shape=[broadcast(a, c), broadcast(b, d)])
        right = broadcast(y, shape=[broadcast(a, c), broadcast(b, d)])
        sum = add(left, right)
        return sum = sum
    }";
    let proof = BatchIndependence::prove(&Graph::parse(text).unwrap(), &BTreeMap::new()).unwrap();
    assert!(proof.covers(&[&[7, 3], &[7, 3]]));
    for other in [&[1, 3][..], &[7, 1], &[7], &[]] {
        assert!(
            !proof.covers(&[&[7, 3], other]) && !proof.covers(&[other, &[7, 3]]),
            "{other:?}"
        );
    }
}
