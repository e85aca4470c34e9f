//! The limits on types and graphs: what is within them is taken, and what is beyond is refused.

use schwann_ir::{Builder, DType, Dim, Graph, Type};

fn refusal(shape: impl IntoIterator<Item = Dim>) -> Option<String> {
    let builder = Builder::new();
    builder.output("y", builder.input("x", Type::new(DType::F32, shape)));
    builder.finish().err().map(|error| error.0)
}

#[track_caller]
fn assert_limit(limit: usize, cause: &str, refusal: impl Fn(usize) -> Option<String>) {
    assert_eq!(refusal(limit), None);
    let error = refusal(limit + 1).expect("it is beyond the limit");
    assert!(error.contains(cause), "{error}");
}

fn symbol(number: usize) -> Dim {
    Dim::symbol(&format!("n{number}"))
}

fn nested_divisions(depth: usize) -> Dim {
    (0..depth).fold(symbol(0), |size, level| size.floor_div(&symbol(level + 1)))
}

#[test]
fn rank() {
    assert_limit(32, "at most 32 axes", |rank| refusal(vec![Dim::ONE; rank]));
}

#[test]
fn elements_even_of_an_empty_tensor() {
    assert_limit(1 << 24, "2^48 elements", |size| {
        refusal([0, 1 << 24, size].map(Dim::from))
    });
}

#[test]
fn length_of_a_symbolic_dim() {
    let power = |exponent: usize| Dim::product(&vec![symbol(0); exponent]);
    assert_limit(10_000, "too long", |length| {
        refusal([power(length - 9_900) * Dim::product(&vec![power(100); 99])])
    });
}

#[test]
fn depth_of_a_symbolic_dim() {
    assert_limit(100, "too long", |depth| refusal([nested_divisions(depth)]));
}

#[test]
fn terms_of_an_element_count() {
    let sums = |count| {
        (0..count)
            .map(|axis| symbol(axis) + Dim::ONE)
            .collect::<Vec<_>>()
    };
    assert_limit(14, "too long", |rank| refusal(sums(rank)));
    assert!(refusal([Dim::product(&sums(32))]).is_some());
}

#[test]
fn products_in_the_text_form_are_not_multiplied_out_for_ever() {
    let factors: Vec<String> = (0..64)
        .map(|number| format!("min(n{number} + 1)"))
        .collect();
    let error = Graph::parse(&format!(
        "fn() {{ y = iota(len={}) return y = y }}",
        factors.join("*")
    ))
    .unwrap_err();
    assert!(error.to_string().contains("too long"), "{error}");
}

#[test]
fn the_deepest_symbolic_dim_parses_inside_the_deepest_region() {
    assert_limit(80, "nested more than 80 deep", |depth| {
        let leaf = "fn(c: bool[]) { return y = c }";
        let innermost = format!(
            "fn(c: bool[]) {{ z = iota(len={}) return y = c }}",
            nested_divisions(100)
        );
        let text = (1..depth).fold(innermost, |inner, _| {
            format!("fn(c: bool[]) {{ y = if(c, c, results=[bool[]], if_true={inner}, if_false={leaf}) return y = y }}")
        });
        Graph::parse(&text).err().map(|error| error.to_string())
    });
}

#[test]
fn operations() {
    let builder = Builder::literal();
    let last = (0..1_000_000).fold(builder.input("x", Type::new(DType::F32, [])), |x, _| -x);
    assert_eq!(builder.check(), Ok(()));
    builder.output("y", -last);
    assert!(
        builder
            .finish()
            .unwrap_err()
            .0
            .contains("more than 1000000 operations")
    );
}
