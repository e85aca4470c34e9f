//! Fused elementwise expressions, as WGSL functions that keep their intermediates in registers.

use std::collections::BTreeSet;
use std::fmt::Write;

use schwann_ir::ops::{BinaryFn, Reduction};
use schwann_ir::{DType, Op};
use schwann_plan::{Instruction, Source, View};

use super::access::vector;
use super::elements::{self, register};
use super::writer::{Writer, indices};

/// The operands that `instructions` read, besides operand 0.
pub(super) fn operands_read(instructions: &[Instruction]) -> BTreeSet<usize> {
    let mut read = BTreeSet::new();
    for (source, _) in instructions.iter().flat_map(|own| &own.sources) {
        if let Source::Operand(operand @ 1..) = source {
            read.insert(*operand);
        }
    }
    read
}

impl Writer {
    /// Defines `name(i0, i1, ..)`, whose indices count through the `axes` of each operand. An
    /// epilogue also takes its kernel's result, of type `accumulator`, in place of operand 0. With
    /// a `width`, the function takes and gives vectors, as [`Writer::vector_reader`] does.
    pub(super) fn fused_expression(
        &mut self,
        name: &str,
        instructions: &[Instruction],
        operands: &[View],
        accumulator: Option<DType>,
        axes: &[usize],
        width: Option<usize>,
    ) {
        let [parameters, arguments] = indices(axes.len());
        let mut loads = String::new();
        for operand in operands_read(instructions) {
            let reader = format!("{name}{operand}");
            match width {
                Some(width) => self.vector_reader(&reader, &operands[operand], axes, width),
                None => self.reader(&reader, &operands[operand], axes),
            }
            _ = writeln!(loads, "    let x{operand} = {reader}({arguments});");
        }

        let element = if width.is_some() { "[e]" } else { "" };
        let mut body = String::new();
        let mut result = (format!("x0{element}"), accumulator.unwrap_or(DType::F32));
        for (index, Instruction { op, sources }) in instructions.iter().enumerate() {
            let value = |(source, dtype): &(Source, DType)| match source {
                Source::Operand(operand) => (format!("x{operand}{element}"), *dtype),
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
            self.shader.has_math |= matches!(
                op,
                Op::Unary(_) | Op::Gelu(_) | Op::GeluDerivative(_) | Op::Swish(_)
            );
            self.shader.has_int64 |=
                dtype == DType::I64 || values.iter().any(|(_, dtype)| *dtype == DType::I64);
            _ = writeln!(body, "    let y{index} = {value};");
            result = (format!("y{index}"), dtype);
        }

        let (value, dtype) = result;
        let type_of = |dtype| width.map_or(register(dtype).into(), |width| vector(dtype, width));
        let result_type = type_of(dtype);
        let body = match width {
            None => format!("{body}    return {value};"),
            Some(width) => format!(
                "    var result: {result_type};\n    for (var e = 0u; e < {width}u; e++) {{\n\
                 {body}    result[e] = {value};\n    }}\n    return result;"
            ),
        };
        let accumulator = accumulator.map_or(String::new(), |own| format!("x0: {}", type_of(own)));
        self.add(format!(
            "fn {name}({parameters}{accumulator}) -> {result_type} {{\n{loads}{body}\n}}"
        ));
    }

    /// Defines `identity()` and `combine(a, b)`.
    pub(super) fn reduction(&mut self, reduction: Reduction, dtype: DType) {
        let identity = if (dtype, reduction) == (DType::Bool, Reduction::Max) {
            0.0
        } else {
            reduction.identity()
        };
        let element = register(dtype);
        let combined = elements::binary(reduction.combiner(), ["a", "b"], dtype);
        self.shader.has_int64 |= dtype == DType::I64;
        self.add(format!(
            "fn identity() -> {element} {{ return {}; }}",
            elements::number(dtype, identity)
        ));
        self.add(format!(
            "fn combine(a: {element}, b: {element}) -> {element} {{ return {combined}; }}"
        ));
    }
}
