//! Prints WGSL as CUDA C, through naga's IR.
//!
//! Functions become methods of one struct, whose fields hold the uniforms. Vectors and arrays both
//! become `Array`, and an operator on vectors is spelled out for each component. `cu/wgsl.cu` has
//! the types and the built-in functions.

use std::collections::HashSet;
use std::fmt::Write;

use naga::valid::{Capabilities, FunctionInfo, ValidationFlags, Validator};
use naga::{
    AddressSpace, Arena, ArraySize, BinaryOperator, Block, Expression, Function, GatherMode,
    Handle, Literal, Module, RelationalFunction, Scalar, ScalarKind, Statement, TypeInner,
    UnaryOperator,
};

/// The CUDA C for a WGSL module.
pub(super) struct Printed {
    /// The structs and the shared memory, which stand outside the kernel's struct.
    pub globals: String,
    /// The constants and the functions, as members of the kernel's struct.
    pub members: String,
}

/// Prints the functions of `wgsl` that are `roots`, and those that they call. A function that
/// `is_native` is left for other CUDA C to define.
///
/// # Panics
/// If the module is not valid, or uses more of WGSL than the shaders do.
pub(super) fn print(
    wgsl: &str,
    roots: &HashSet<&str>,
    is_native: impl Fn(&str) -> bool,
) -> Printed {
    let module = naga::front::wgsl::parse_str(wgsl)
        .unwrap_or_else(|error| panic!("{}", error.emit_to_string(wgsl)));
    let info = Validator::new(ValidationFlags::empty(), Capabilities::all())
        .validate(&module)
        .unwrap_or_else(|error| panic!("{}", error.emit_to_string(wgsl)));

    let mut members = String::new();
    for (_, constant) in module.constants.iter() {
        if let (Some(name), Expression::Literal(value)) =
            (&constant.name, &module.global_expressions[constant.init])
            && roots.contains(name.as_str())
        {
            _ = writeln!(
                members,
                "static constexpr auto {name} = {};",
                literal(*value)
            );
        }
    }
    // A function stands after those that it calls.
    let mut called = HashSet::new();
    for (handle, function) in module.functions.iter().rev() {
        let name = function_name(function);
        if (roots.contains(name) || called.contains(&handle)) && !is_native(name) {
            let mut printer = Printer {
                module: &module,
                function,
                info: &info[handle],
                named: HashSet::new(),
                called: &mut called,
                loops: Vec::new(),
                loop_count: 0,
                code: &mut members,
            };
            printer.function();
        }
    }
    Printed {
        globals: globals(&module),
        members,
    }
}

fn function_name(function: &Function) -> &str {
    function.name.as_deref().expect("WGSL names its functions")
}

fn globals(module: &Module) -> String {
    let mut code = String::new();
    for (handle, ty) in module.types.iter() {
        if let TypeInner::Struct { members, .. } = &ty.inner {
            _ = write!(code, "struct Struct{} {{", handle.index());
            for (index, member) in members.iter().enumerate() {
                _ = write!(code, " {} m{index};", type_name(module, member.ty));
            }
            code += " };\n";
        }
    }
    for (_, variable) in module.global_variables.iter() {
        if let (AddressSpace::WorkGroup, Some(name)) = (variable.space, &variable.name) {
            _ = writeln!(
                code,
                "__shared__ {} {name};",
                type_name(module, variable.ty)
            );
        }
    }
    code
}

fn scalar_name(scalar: Scalar) -> &'static str {
    match (scalar.kind, scalar.width) {
        (ScalarKind::Bool, _) => "bool",
        (ScalarKind::Float, 4) => "f32",
        (ScalarKind::Sint, 4) => "i32",
        (ScalarKind::Sint, 8) => "i64",
        (ScalarKind::Uint, 4) => "u32",
        (ScalarKind::Uint, 8) => "u64",
        _ => panic!("no shader has the type {scalar:?}"),
    }
}

fn type_name(module: &Module, ty: Handle<naga::Type>) -> String {
    match &module.types[ty].inner {
        TypeInner::Struct { .. } => format!("Struct{}", ty.index()),
        other => unnamed_type_name(module, other),
    }
}

fn unnamed_type_name(module: &Module, ty: &TypeInner) -> String {
    match *ty {
        TypeInner::Scalar(scalar) | TypeInner::Atomic(scalar) => scalar_name(scalar).into(),
        TypeInner::Vector { size, scalar } => {
            format!("Array<{}, {}>", scalar_name(scalar), size as u8)
        }
        TypeInner::Array {
            base,
            size: ArraySize::Constant(len),
            ..
        } => format!("Array<{}, {len}>", type_name(module, base)),
        TypeInner::Pointer { base, .. } => format!("{}&", type_name(module, base)),
        _ => panic!("no shader has the type {ty:?}"),
    }
}

fn literal(value: Literal) -> String {
    match value {
        Literal::Bool(value) => value.to_string(),
        Literal::F32(value) => format!("({value:e}f)"),
        Literal::U32(value) => format!("{value}u"),
        Literal::U64(value) => format!("{value}ull"),
        Literal::I32(value) => format!("((i32){}u)", value.cast_unsigned()),
        Literal::I64(value) => format!("((i64){}ull)", value.cast_unsigned()),
        _ => panic!("no shader has the literal {value:?}"),
    }
}

/// The value of type `ty` that is made of `parts`.
fn composed(module: &Module, ty: Handle<naga::Type>, parts: &[String]) -> String {
    let name = type_name(module, ty);
    match module.types[ty].inner {
        TypeInner::Struct { .. } => format!("{name}{{{}}}", parts.join(", ")),
        _ => format!("{name}{{{{{}}}}}", parts.join(", ")),
    }
}

/// The value of a constant, which naga has evaluated.
fn constant(
    module: &Module,
    expressions: &Arena<Expression>,
    handle: Handle<Expression>,
) -> String {
    match &expressions[handle] {
        Expression::Literal(value) => literal(*value),
        Expression::ZeroValue(ty) => format!("{}{{}}", type_name(module, *ty)),
        Expression::Constant(own) => constant(
            module,
            &module.global_expressions,
            module.constants[*own].init,
        ),
        Expression::Splat { size, value } => {
            format!(
                "splat<{}>({})",
                *size as u8,
                constant(module, expressions, *value)
            )
        }
        Expression::Compose { ty, components } => {
            let parts = components
                .iter()
                .map(|&own| constant(module, expressions, own));
            composed(module, *ty, &Vec::from_iter(parts))
        }
        other => panic!("{other:?} is not a constant"),
    }
}

/// Prints one function.
struct Printer<'a> {
    module: &'a Module,
    function: &'a Function,
    info: &'a FunctionInfo,
    /// The expressions that have been evaluated into a variable.
    named: HashSet<Handle<Expression>>,
    called: &'a mut HashSet<Handle<Function>>,
    /// The numbers of the loops around the next statement.
    loops: Vec<usize>,
    loop_count: usize,
    code: &'a mut String,
}

impl Printer<'_> {
    fn line(&mut self, line: impl AsRef<str>) {
        self.code.extend([line.as_ref(), "\n"]);
    }

    fn function(&mut self) {
        let (module, function) = (self.module, self.function);
        let result = function.result.as_ref();
        let result = result.map_or("void".into(), |result| type_name(module, result.ty));
        let mut parameters = Vec::new();
        for (index, argument) in function.arguments.iter().enumerate() {
            parameters.push(format!("{} a{index}", type_name(module, argument.ty)));
        }
        let name = function_name(function);
        self.line(format!(
            "DEVICE {result} {name}({}) const {{",
            parameters.join(", ")
        ));
        for (handle, variable) in function.local_variables.iter() {
            let value = variable
                .init
                .map_or("{}".into(), |init| self.expression(init));
            let ty = type_name(module, variable.ty);
            self.line(format!("{ty} v{} = {value};", handle.index()));
        }
        self.block(&function.body);
        self.line("}");
    }

    fn block(&mut self, block: &Block) {
        for statement in block {
            self.statement(statement);
        }
    }

    fn braced(&mut self, opening: &str, block: &Block) {
        self.line(format!("{opening}{{"));
        self.block(block);
        self.line("}");
    }

    /// Evaluates an expression here, to `value`.
    fn name(&mut self, handle: Handle<Expression>, value: &str) {
        let ty = self.type_name_of(handle);
        self.line(format!("const {ty} e{} = {value};", handle.index()));
        self.named.insert(handle);
    }

    fn statement(&mut self, statement: &Statement) {
        match statement {
            Statement::Emit(range) => {
                for handle in range.clone() {
                    if self.type_of(handle).pointer_space().is_none() {
                        self.name(handle, &self.expression(handle));
                    }
                }
            }
            Statement::Block(block) => self.braced("", block),
            Statement::If {
                condition,
                accept,
                reject,
            } => {
                self.braced(&format!("if ({}) ", self.expression(*condition)), accept);
                if !reject.is_empty() {
                    self.braced("else ", reject);
                }
            }
            Statement::Loop {
                body,
                continuing,
                break_if: None,
            } => self.repeat(body, continuing),
            Statement::Break => self.line("break;"),
            Statement::Continue => {
                let number = self.loops.last().expect("`continue` is in a loop");
                self.line(format!("goto continuing{number};"));
            }
            Statement::Return { value } => {
                let value = value.map(|value| self.expression(value));
                self.line(format!("return {};", value.unwrap_or_default()));
            }
            Statement::ControlBarrier(_) => self.line("__syncthreads();"),
            Statement::Store { pointer, value } => {
                let target = self.expression(*pointer);
                self.line(format!("{target} = {};", self.expression(*value)));
            }
            Statement::Call {
                function,
                arguments,
                result,
            } => {
                self.called.insert(*function);
                let name = function_name(&self.module.functions[*function]);
                let arguments = arguments.iter().map(|&own| self.expression(own));
                let call = format!("{name}({})", Vec::from_iter(arguments).join(", "));
                match result {
                    Some(result) => self.name(*result, &call),
                    None => self.line(call + ";"),
                }
            }
            Statement::SubgroupGather {
                mode: GatherMode::ShuffleXor(mask),
                argument,
                result,
            } => {
                let value = self.each_component(*result, &[*argument, *mask], |own| {
                    format!("shuffle_xor({}, {})", own[0], own[1])
                });
                self.name(*result, &value);
            }
            other => panic!("no shader has the statement {other:?}"),
        }
    }

    fn repeat(&mut self, body: &Block, continuing: &Block) {
        let number = self.loop_count;
        self.loop_count += 1;
        self.loops.push(number);
        if self.is_short_loop(body) {
            self.line("#pragma unroll");
        }
        self.line("for (;;) {");
        self.braced("", body);
        self.braced(&format!("continuing{number}: "), continuing);
        self.line("}");
        self.loops.pop();
    }

    /// Whether a loop with this `body` counts up to a small constant. Such a loop must be unrolled
    /// for the arrays that it indexes to stay in registers.
    fn is_short_loop(&self, body: &Block) -> bool {
        const SHORT: u32 = 32;
        let expressions = &self.function.expressions;
        let test = body.iter().find(|own| !matches!(own, Statement::Emit(_)));
        let Some(Statement::If { condition, .. }) = test else {
            return false;
        };
        let Expression::Binary { right, .. } = expressions[*condition] else {
            return false;
        };
        let end = match expressions[right] {
            Expression::Constant(own) => {
                &self.module.global_expressions[self.module.constants[own].init]
            }
            ref other => other,
        };
        matches!(end, Expression::Literal(Literal::U32(1..=SHORT)))
    }

    fn type_of(&self, handle: Handle<Expression>) -> &TypeInner {
        self.info[handle].ty.inner_with(&self.module.types)
    }

    fn type_name_of(&self, handle: Handle<Expression>) -> String {
        match self.info[handle].ty.handle() {
            Some(ty) => type_name(self.module, ty),
            None => unnamed_type_name(self.module, self.type_of(handle)),
        }
    }

    /// The components of a vector, or any other value by itself.
    fn components(&self, handle: Handle<Expression>) -> Vec<String> {
        let value = self.expression(handle);
        match *self.type_of(handle) {
            TypeInner::Vector { size, .. } => (0..size as u8)
                .map(|index| format!("{value}.v[{index}]"))
                .collect(),
            _ => vec![value],
        }
    }

    /// The value of `result`, each of whose components is `apply` of those of the `operands`.
    fn each_component(
        &self,
        result: Handle<Expression>,
        operands: &[Handle<Expression>],
        apply: impl Fn(&[&str]) -> String,
    ) -> String {
        let operands: Vec<Vec<String>> = operands.iter().map(|&own| self.components(own)).collect();
        let component = |index: usize| {
            let own = operands.iter().map(|all| all[index % all.len()].as_str());
            apply(&Vec::from_iter(own))
        };
        let ty = self.type_name_of(result);
        match *self.type_of(result) {
            TypeInner::Vector { size, scalar } => {
                let scalar = scalar_name(scalar);
                let parts = (0..size as usize).map(|own| format!("({scalar})({})", component(own)));
                format!("{ty}{{{{{}}}}}", Vec::from_iter(parts).join(", "))
            }
            _ => format!("({ty})({})", component(0)),
        }
    }

    fn expression(&self, handle: Handle<Expression>) -> String {
        if self.named.contains(&handle) {
            return format!("e{}", handle.index());
        }
        let module = self.module;
        let scalar = || scalar_name(self.type_of(handle).scalar().expect("it has components"));
        match self.function.expressions[handle] {
            Expression::Literal(_) | Expression::Constant(_) | Expression::ZeroValue(_) => {
                constant(module, &self.function.expressions, handle)
            }
            Expression::FunctionArgument(index) => format!("a{index}"),
            Expression::LocalVariable(variable) => format!("v{}", variable.index()),
            Expression::GlobalVariable(variable) => {
                let name = module.global_variables[variable].name.clone();
                name.expect("WGSL names its variables")
            }
            Expression::Load { pointer } => self.expression(pointer),
            Expression::Access { base, index } => {
                format!("{}.v[{}]", self.expression(base), self.expression(index))
            }
            Expression::AccessIndex { base, index } => {
                let ty = match *self.type_of(base) {
                    TypeInner::Pointer { base, .. } => &module.types[base].inner,
                    ref other => other,
                };
                match ty {
                    TypeInner::Struct { .. } => format!("{}.m{index}", self.expression(base)),
                    _ => format!("{}.v[{index}]", self.expression(base)),
                }
            }
            Expression::Compose { ty, ref components } => {
                let mut parts = Vec::new();
                for &component in components {
                    match module.types[ty].inner {
                        TypeInner::Vector { .. } => parts.extend(self.components(component)),
                        _ => parts.push(self.expression(component)),
                    }
                }
                composed(module, ty, &parts)
            }
            Expression::Splat { size, value } => {
                format!("splat<{}>({})", size as u8, self.expression(value))
            }
            Expression::Swizzle {
                size,
                vector,
                pattern,
            } => {
                let all = self.components(vector);
                let parts = pattern[..size as usize]
                    .iter()
                    .map(|&own| &*all[own as usize]);
                let parts = Vec::from_iter(parts).join(", ");
                format!("{}{{{{{parts}}}}}", self.type_name_of(handle))
            }
            Expression::Unary { op, expr } => self.each_component(handle, &[expr], |x| match op {
                UnaryOperator::Negate => format!("-{}", x[0]),
                UnaryOperator::LogicalNot => format!("!{}", x[0]),
                UnaryOperator::BitwiseNot => format!("~{}", x[0]),
            }),
            Expression::Binary { op, left, right } => {
                let operands = self.type_of(left).scalar().expect("it has components");
                self.each_component(handle, &[left, right], |x| binary(op, x[0], x[1], operands))
            }
            Expression::Select {
                condition,
                accept,
                reject,
            } => self.each_component(handle, &[condition, accept, reject], |x| {
                format!("{} ? {} : {}", x[0], x[1], x[2])
            }),
            Expression::Relational { fun, argument } => {
                let separator = match fun {
                    RelationalFunction::All => " && ",
                    RelationalFunction::Any => " || ",
                    _ => panic!("no shader calls {fun:?}"),
                };
                format!("({})", self.components(argument).join(separator))
            }
            Expression::Math {
                fun,
                arg,
                arg1,
                arg2,
                ..
            } => {
                let operands = Vec::from_iter([Some(arg), arg1, arg2].into_iter().flatten());
                let name = format!("wgsl_{fun:?}").to_lowercase();
                self.each_component(handle, &operands, |x| format!("{name}({})", x.join(", ")))
            }
            Expression::As { expr, .. } => self.each_component(handle, &[expr], |x| x[0].into()),
            Expression::Bitcast { expr, .. } => self.each_component(handle, &[expr], |x| {
                format!("bitcast<{}>({})", scalar(), x[0])
            }),
            ref other => panic!("no shader has the expression {other:?}"),
        }
    }
}

/// `a op b` as WGSL defines it, in which integers wrap and nothing is undefined.
fn binary(op: BinaryOperator, a: &str, b: &str, operands: Scalar) -> String {
    use BinaryOperator::*;
    let unsigned = if operands.width == 8 { "u64" } else { "u32" };
    let last_bit = 8 * operands.width - 1;
    let symbol = match op {
        Divide => return format!("wgsl_divide({a}, {b})"),
        Modulo => return format!("wgsl_modulo({a}, {b})"),
        ShiftLeft => return format!("({unsigned}){a} << ({b} & {last_bit})"),
        ShiftRight => return format!("{a} >> ({b} & {last_bit})"),
        Add => "+",
        Subtract => "-",
        Multiply => "*",
        Equal => "==",
        NotEqual => "!=",
        Less => "<",
        LessEqual => "<=",
        Greater => ">",
        GreaterEqual => ">=",
        And | LogicalAnd => "&",
        InclusiveOr | LogicalOr => "|",
        ExclusiveOr => "^",
    };
    if operands.kind == ScalarKind::Sint && matches!(op, Add | Subtract | Multiply) {
        format!("({unsigned}){a} {symbol} ({unsigned}){b}")
    } else {
        format!("{a} {symbol} {b}")
    }
}
