use schwann_stablehlo::import;

fn error(text: &str) -> String {
    import(text, Vec::new()).unwrap_err().to_string()
}

/// A program whose second line is `line`.
fn around(line: &str) -> String {
    format!(
        "func.func @main(%x: tensor<2xf32>) -> tensor<2xf32> {{\n{line}\nreturn %x : tensor<2xf32>\n}}"
    )
}

#[test]
fn errors_have_their_line() {
    let cases = [
        (
            "%0 = stablehlo.cholesky %x, lower = true : tensor<2xf32>",
            "not supported",
        ),
        (
            "%0 = stablehlo.rng %x, %x, distribution = UNIFORM ^ : tensor<2xf32>",
            "not supported",
        ),
        (
            "%0 = \"tf.Relu\"(%x) : (tensor<2xf32>) -> tensor<2xf32>",
            "`tf.Relu`",
        ),
        (
            "%0 = stablehlo.custom_call @lapack(%x) : (tensor<2xf32>) -> tensor<2xf32>",
            "`lapack` is not supported",
        ),
        (
            "%0 = stablehlo.abs %x {saturate = true} : tensor<2xf32>",
            "`saturate` is not supported",
        ),
        (
            "%0 = stablehlo.abs %y : tensor<2xf32>",
            "nothing defines `%y`",
        ),
        (
            "%0 = stablehlo.add %x : tensor<2xf32>",
            "expected 2 operands, found 1",
        ),
        (
            "%0 = stablehlo.abs %x : tensor<3xf32>",
            "is float32[2], but is declared as float32[3]",
        ),
        (
            "%0 = stablehlo.abs %x : tensor<2xcomplex<f32>>",
            "found `complex<f32>>`",
        ),
        ("%0 = stablehlo.abs %x ; tensor<2xf32>", "found `;`"),
        (
            "%0:99999999999 = stablehlo.abs %x : tensor<2xf32>",
            "types for fewer",
        ),
        (
            "%0 = stablehlo.reverse %x, dims = [1] : tensor<2xf32>",
            "distinct axes below 1",
        ),
        (
            "%0 = stablehlo.slice %x [1:3] : (tensor<2xf32>) -> tensor<2xf32>",
            "must be at most 2",
        ),
        (
            "%0 = stablehlo.constant dense<[1.0]> : tensor<2xf32>",
            "do not make a float32[2]",
        ),
        (
            "%0 = stablehlo.constant dense<300> : tensor<i8>",
            "`300` is not a int8",
        ),
        (
            "%0 = stablehlo.constant dense_resource<__elided__> : tensor<2xf32>",
            "print them in place",
        ),
        (
            "%0 = stablehlo.abs %x : tensor<2xf32> loc(\"open)",
            "does not end",
        ),
        (
            "%0 = call @absent(%x) : (tensor<2xf32>) -> tensor<2xf32>",
            "nothing defines `@absent`",
        ),
        (
            "%0 = call @main(%x) : (tensor<2xf32>) -> tensor<2xf32>",
            "recurse",
        ),
    ];
    for (line, expected) in cases {
        let error = error(&around(line));
        assert!(
            error.contains("line 2 of") && error.contains(expected),
            "{line}: {error}"
        );
    }
    assert!(error("").contains("no function `@main`"));
}

#[test]
fn an_error_in_a_called_function_has_the_inner_line() {
    let inner = around("%0 = stablehlo.not %x : tensor<2xf32>").replace("main", "inner");
    let error = error(&format!(
        "{}\n{inner}",
        around("%0 = call @inner(%x) : (tensor<2xf32>) -> tensor<2xf32>")
    ));
    assert!(
        error.starts_with("cannot import `stablehlo.not` in line 6"),
        "{error}"
    );
}

#[test]
fn nesting_is_limited() {
    let deep = |opening: &str| {
        error(&around(&format!(
            "%0 = \"a.b\"() {}",
            opening.repeat(100_000)
        )))
    };
    assert!(
        deep("({ \"a.b\"() ").contains("nest more than")
            && deep("{a = [").contains("nest more than")
    );

    let recursive = "%0 = stablehlo.while(%y = %x) : tensor<2xf32> cond { stablehlo.return } do {
        %1 = call @main(%y) : (tensor<2xf32>) -> tensor<2xf32>
        stablehlo.return %1 : tensor<2xf32>
    }";
    assert!(error(&around(recursive)).contains("recurse"));
}

#[test]
fn calls_cannot_multiply_without_end() {
    let operands = ["%x"; 1000].join(", ");
    let function = |level: usize| {
        let call = format!(
            "call @f{}(%x) : (tensor<2xf32>) -> tensor<2xf32>",
            level + 1
        );
        around(&format!("%0 = {call}\n%1 = {call}")).replace("main", &format!("f{level}"))
    };
    let last = around(&format!(
        "%0:1000 = stablehlo.optimization_barrier {operands} : {}",
        ["tensor<2xf32>"; 1000].join(", ")
    ));
    let text = (0..40)
        .map(function)
        .collect::<String>()
        .replace("@f0", "@main")
        + &last.replace("main", "f40");
    assert!(error(&text).contains("expands to over"));
}
