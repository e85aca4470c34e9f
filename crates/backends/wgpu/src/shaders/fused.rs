//! Fused elementwise expressions, as WGSL functions that keep their intermediates in registers.

use std::collections::BTreeSet;
use std::fmt::Write;

use schwann_ir::ops::{BinaryFn, Reduction};
use schwann_ir::{DType, Op};
use schwann_plan::{Instruction, Source, View};

use super::elements::{self, register};
use super::writer::{Writer, indices};

impl Writer {
    /// Defines `name(i0, i1, ..)`, whose indices count through the `axes` of each operand. An
    /// epilogue also takes its kernel's result, of type `accumulator`, in place of operand 0.
    pub fn fused_expression(
        &mut self,
        name: &str,
        instructions: &[Instruction],
        operands: &[View],
        accumulator: Option<DType>,
        axes: impl Fn(&View) -> Vec<usize>,
    ) {
        let [parameters, arguments] = indices(axes(&operands[0]).len());
        let mut body = String::new();
        let sources = instructions
            .iter()
            .flat_map(|instruction| &instruction.sources);
        let read = sources.filter_map(|(source, _)| {
            if let Source::Operand(operand @ 1..) = source {
                Some(*operand)
            } else {
                None
            }
        });
        for operand in read.collect::<BTreeSet<_>>() {
            self.reader(
                &format!("{name}{operand}"),
                &operands[operand],
                &axes(&operands[operand]),
            );
            _ = writeln!(body, "    let x{operand} = {name}{operand}({arguments});");
        }

        let mut result = (String::from("x0"), accumulator.unwrap_or(DType::F32));
        for (index, Instruction { op, sources }) in instructions.iter().enumerate() {
            let value = |(source, dtype): &(Source, DType)| match source {
                Source::Operand(operand) => (format!("x{operand}"), *dtype),
                Source::Result(earlier) => (format!("y{earlier}"), *dtype),
                Source::Constant(value) => (elements::constant(value), *dtype),
            };
            let values: Vec<_> = sources.iter().map(value).collect();
            if let (Op::Binary(binary), [_, (divisor, dtype)]) = (op, &values[..])
                && matches!(binary.function, BinaryFn::Div | BinaryFn::Rem)
                && dtype.is_integer()
            {
                _ = writeln!(
                    body,
                    "    if {divisor} == {}() {{ fail(DIVISION_BY_ZERO, vec2u(), 0u); }}",
                    register(*dtype)
                );
            }
            let (value, dtype) = elements::apply(op, &values);
            self.has_math |= matches!(
                op,
                Op::Unary(_) | Op::Gelu(_) | Op::GeluDerivative(_) | Op::Swish(_)
            );
            self.has_int64 |=
                dtype == DType::I64 || values.iter().any(|(_, dtype)| *dtype == DType::I64);
            _ = writeln!(body, "    let y{index} = {value};");
            result = (format!("y{index}"), dtype);
        }
        let accumulator = accumulator
            .map(|dtype| format!("x0: {}", register(dtype)))
            .unwrap_or_default();
        self.add(format!(
            "fn {name}({parameters}{accumulator}) -> {} {{\n{body}    return {};\n}}",
            register(result.1),
            result.0
        ));
    }

    /// Defines `identity()` and `combine(a, b)`.
    pub fn reduction(&mut self, reduction: Reduction, dtype: DType) {
        let identity = if (dtype, reduction) == (DType::Bool, Reduction::Max) {
            0.0
        } else {
            reduction.identity()
        };
        let element = register(dtype);
        let combined = elements::binary(reduction.combiner(), ["a", "b"], dtype);
        self.has_int64 |= dtype == DType::I64;
        self.add(format!(
            "fn identity() -> {element} {{ return {}; }}",
            elements::number(dtype, identity)
        ));
        self.add(format!(
            "fn combine(a: {element}, b: {element}) -> {element} {{ return {combined}; }}"
        ));
    }
}
