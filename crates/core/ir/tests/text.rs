//! The text form, and the verifier.

use std::collections::HashSet;

use schwann_ir::ops::{self, BinaryFn, Comparison, UnaryFn};
use schwann_ir::{Builder, DType, Dim, Graph, Op, Tensor, Type};

/// One use of each operator, written as the printer writes it.
const EVERY_OPERATOR: &str = r#"fn(x: float32[n, 4], image: float32[n, 2, h, 5], flag: bool[]) {
  %3 = const(value=int64[2] [-1, 0])
  %4 = param(name=layer.gain, ty=float32[4], frozen=true)
  %5 = sizes(dtype=int64, shape=[], values=[floordiv(h + 1, 2) + 2*n - 3])
  %6 = iota(len=min(7, n))
  %7 = exp(x) @ "/encoder/Exp"
  %8 = add(%7, x)
  %9 = less(%8, x)
  %10 = select(%9, %8, x)
  %11 = cast(%10, to=bfloat16)
  %12 = reshape(%11, shape=[4*n])
  %13 = transpose(x, perm=[1, 0])
  %14 = broadcast(%4, shape=[n, 4])
  %15 = slice(%14, axis=1, start=3, len=2, step=-2)
  %16 = windows(%15, axis=1, size=2, stride=1, dilation=1)
  %17 = pad(%16, before=[0, n, 0], after=[0, 0, 1], fill=-inf)
  %18 = concat(%17, %17, axis=0)
  %19 = gather(%18, %3, axis=2)
  %20 = reduce(%19, reduction=max, axes=[0, 2])
  %21 = scan(%20, reduction=sum, axis=1)
  %22 = matmul(x, %13)
  %23 = param(name=filters, ty=float32[2, 1, 3, 3], frozen=false)
  %24 = conv(image, %23, strides=[2, 1], dilations=[1, 2], groups=2)
  %25 = gelu(%24, tanh=true)
  %26 = softmax(%22)
  %27 = norm(x, %4, %4, centered=false, eps=1e-12)
  %28 = attention(%27, x, x, %26, scale=0.125, causal=true, masking=false, empty_rows=zeros, sequences=dense)
  %29 = if(flag, x, results=[float32[k, 4]], if_true=fn(x: float32[n, 4]) {
    return y = x
  }, if_false=fn(x: float32[n, 4]) {
    %1 = concat(x, x, axis=0)
    return y = %1
  })
  %30, %31 = loop(%5, flag, %28, %29, flag, results=[float32[n, 4], float32[k, 4]], body=fn(round: int64[], v: float32[n, 4], v %2: float32[k, 4], more: bool[]) {
    %4 = neg(%2)
    return more = more, v = v, v = %4
  })
  %32 = cast(%6, to=bool)
  %33 = nonzero(%32, count=found)
  %34 = sequence_construct(%30, ty=sequence float32[rows, 4])
  %35 = sequence_append(%34, %31)
  %36 = sequence_at(%35, %5, shape=[picked, 4])
  %37 = sequence_length(%35)
  %38 = swish(x, hard=true)
  %39 = reinterpret(%38, to=int32)
  %40 = argsort(%39, descending=true)
  %41 = scatter(%33, %33, %33, axis=0, update=add)
  %42 = rng_counter()
  %43 = random(%5, %42, shape=[n, 2])
  %44 = sequence_insert(%35, x, %5)
  %45 = sequence_erase(%44, %5)
  %46 = concat_from_sequence(%45, axis=0, stacks=false, shape=[joined, 4])
  %47 = split_to_sequence(%46, %3, axis=0, unstacks=false)
  %48, %49 = bind_dims(%3, sizes=[first, second])
  %50 = const(value=float32[] [0.5])
  %51 = const(value=bool[2] [1, 0])
  %52 = non_max_suppression(%46, %51, %50, %5)
  %53 = const(value=uint8[2, 1] [7, 200])
  %54 = cast(%51, to=float32)
  %55 = dequantize(%53, %54, %54, bits=4)
  %56 = dequantize(%53, %54, %54, bits=4, levels=normal)
  return m = %55, n = %56, a = %12, b = %21, c = %25, d = %33, e = %36, f = %37, g = %40, h = %41, i = %43, j = %47, k = %49, l = %52
}"#;

fn assert_round_trip(graph: &Graph) {
    graph.verify().unwrap();
    assert_eq!(&Graph::parse(&graph.to_string()).unwrap(), graph, "{graph}");
    assert_eq!(
        &Graph::parse(&format!("{graph:#}")).unwrap(),
        graph,
        "{graph:#}"
    );
}

#[test]
fn after_an_error_every_operator_still_yields_its_rank() {
    let graph = Graph::parse(EVERY_OPERATOR).unwrap();
    let builder = Builder::new();
    builder.fail("an earlier error");
    for node in graph
        .nodes()
        .iter()
        .filter(|node| node.results.len() == 1 && node.op.regions().is_empty())
    {
        let operands: Vec<_> = node
            .operands
            .iter()
            .map(|&value| builder.input("x", graph.ty(value).clone()))
            .collect();
        assert_eq!(
            builder.apply(node.op.clone(), &operands).rank(),
            graph.ty(node.results[0]).rank(),
            "{}",
            node.op
        );
    }
}

#[test]
fn every_operator_prints_as_it_was_written() {
    let graph = Graph::parse(EVERY_OPERATOR).unwrap();
    assert_eq!(graph.to_string(), EVERY_OPERATOR);
    assert_eq!(
        graph
            .nodes()
            .iter()
            .map(|node| node.op.name())
            .collect::<HashSet<_>>()
            .len(),
        45
    );
    assert_round_trip(&graph);
}

#[test]
fn every_elementwise_function_parses_back() {
    let unary = UnaryFn::ALL
        .iter()
        .map(|&function| (Op::from(ops::Unary { function }), 1));
    let binary = BinaryFn::ALL
        .iter()
        .map(|&function| (ops::Binary { function }.into(), 2));
    let compare = Comparison::ALL
        .iter()
        .map(|&comparison| (ops::Compare { comparison }.into(), 2));
    for (op, arity) in unary.chain(binary).chain(compare) {
        let apply = |dtype| {
            let builder = Builder::new();
            builder.output(
                "y",
                builder.apply(
                    op.clone(),
                    &vec![builder.input("x", Type::new(dtype, [])); arity],
                ),
            );
            builder.finish()
        };
        assert_round_trip(&apply(DType::F32).or_else(|_| apply(DType::Bool)).unwrap());
    }
}

#[test]
fn constants_keep_their_bits() {
    let floats = [
        0.1,
        -0.0,
        1e-40,
        5e-324,
        1e21,
        f64::MAX,
        f64::INFINITY,
        f64::NEG_INFINITY,
        f64::NAN,
    ];
    let ints = [0, 1, -1, i64::MIN.into(), i64::MAX.into()];
    let builder = Builder::new();
    for &dtype in DType::ALL {
        builder.output(
            "floats",
            builder.constant(Tensor::from_floats(dtype, &[3, 3], floats)),
        );
        builder.output(
            "ints",
            builder.constant(Tensor::from_ints(dtype, &[5], ints)),
        );
        builder.output(
            "empty",
            builder.constant(Tensor::from_ints(dtype, &[2, 0], [])),
        );
    }
    assert_round_trip(&builder.finish().unwrap());
}

#[test]
fn odd_names_survive_everywhere() {
    let keywords = ["return", "fn", "min", "sequence", "axis", "float32", "NaN"];
    let odd = [
        "", " ", "0", "%1", "a b", "a\nb", "\"", "\\n", "// x", "past + 1", ", x", "}", "größe",
        "\r\t", "_a",
    ];
    for name in keywords.into_iter().chain(odd) {
        let ty = Type::new(DType::F32, [Dim::symbol(name)]);
        let inner = Builder::new();
        inner.set_origin(name);
        let weight = inner.param(name, Type::new(DType::F32, []));
        let x = inner.input(name, ty.clone());
        let twin = inner.input(name, ty.clone());
        inner.output(name, inner.concat(&[x, twin * weight], 0));
        let region = inner.finish().unwrap();

        let builder = Builder::new();
        builder.set_origin(name);
        let x = builder.input(name, ty.clone());
        let flag = builder.input("flag", Type::new(DType::Bool, []));
        let results = vec![region.ty(region.outputs()[0].value).clone()];
        let branch = ops::If {
            results,
            if_true: region.clone(),
            if_false: region,
        };
        builder.output(name, builder.apply(branch, &[flag, x, x]));
        assert_round_trip(&builder.finish().unwrap());
    }
}

#[test]
fn parse_errors_give_the_line_and_the_cause() {
    let cases = [
        ("y = frobnicate(x)", "unknown operator `frobnicate`"),
        ("y = exp(z)", "not defined"),
        ("y, z = exp(x)", "has 1 results, not 2"),
        ("y = transpose(x)", "expected `perm`"),
        ("y = transpose(x, perm=[1])", "is not an order of the axes"),
        ("y = cast(x, to=float7)", "`float7` is no element type"),
        (
            "y = const(value=int8[3] [1, 2])",
            "cannot be made from 2 bytes",
        ),
        ("y = iota(len=99999999999999999999)", "too large"),
        ("y = iota(len=sqrt(n))", "no function of sizes"),
        ("y = exp(x) @ \"open", "does not end"),
        (
            &format!("y = iota(len={}", "min(".repeat(10_000)),
            "nested more than",
        ),
    ];
    for (line, cause) in cases {
        let error = Graph::parse(&format!("fn(x: float32[n]) {{\n{line}\nreturn y = y }}"))
            .unwrap_err()
            .to_string();
        assert!(
            error.starts_with("line 2: ") && error.contains(cause),
            "{error}"
        );
    }
    assert!(
        Graph::parse("fn() { return } more")
            .unwrap_err()
            .to_string()
            .contains("expected the end")
    );
}

#[test]
fn damaged_text_never_panics() {
    for end in 0..EVERY_OPERATOR.len() {
        assert!(Graph::parse(&EVERY_OPERATOR[..end]).is_err());
    }
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..3000 {
        let mut text = EVERY_OPERATOR.to_string();
        let at = rng.usize(..text.len());
        let pieces = [
            "",
            "0",
            "1",
            "9",
            "-",
            ",",
            "n",
            "[",
            "%",
            "\"",
            "9223372036854775807",
        ];
        text.replace_range(at..=at, pieces[rng.usize(..pieces.len())]);
        if let Ok(graph) = Graph::parse(&text) {
            assert_eq!(
                Graph::parse(&graph.to_string()).unwrap().to_string(),
                graph.to_string()
            );
        }
    }
}

#[test]
fn the_verifier_finds_sizes_that_nothing_determines() {
    let texts = [
        "fn(x: float32[2*n]) { return y = x }",
        "fn() { y = iota(len=n) return y = y }",
        "fn(x: float32[m]) { y = sizes(dtype=int64, shape=[], values=[n]) return y = y }",
        "fn(x: float32[m]) { y = slice(x, axis=0, start=n, len=1, step=1) return y = y }",
        "fn(c: bool[]) {
           y = if(c, results=[int64[k]], if_true=fn() { y = iota(len=k) return y = y },
                  if_false=fn() { y = iota(len=1) return y = y })
           return y = y
         }",
    ];
    for text in texts {
        let error = Graph::parse(text)
            .unwrap()
            .verify()
            .expect_err(text)
            .to_string();
        assert!(error.contains("nothing determines the size"), "{error}");
    }
}
