//! Lowers nodes one by one, keeping the value that each name stands for.

use std::collections::HashMap;

use schwann_decompose::math::is_positive;
use schwann_decompose::random::{KEY, RandomSource};
use schwann_decompose::slice::part;
use schwann_decompose::symbols::Symbols;
use schwann_decompose::{Outcome, ensure};
use schwann_ir::ops::{Assert, BinaryFn, Transpose};
use schwann_ir::{Builder, Dim, Expr, Type};

use crate::call::Call;
use crate::ops;
use crate::program::{Declared, Input, Node, Output, Program};

pub struct Scope<'g> {
    program: &'g Program,
    pub builder: &'g Builder,
    pub symbols: &'g Symbols,
    pub draws: Option<RandomSource<'g>>,
    values: HashMap<String, Expr<'g>>,
}

impl<'g> Scope<'g> {
    pub fn new(program: &'g Program, builder: &'g Builder, symbols: &'g Symbols) -> Self {
        Self {
            program,
            builder,
            symbols,
            draws: None,
            values: HashMap::new(),
        }
    }

    pub fn define(&mut self, name: &str, value: Expr<'g>) {
        self.register(&value.ty());
        self.values.insert(name.into(), value);
    }

    pub fn define_input(&mut self, input: &Input) -> Outcome<()> {
        let ty = self.program.type_of(&input.name)?;
        self.builder.set_origin(input.name.as_str());
        let order = Transpose {
            perm: input
                .order
                .clone()
                .unwrap_or_else(|| (0..ty.rank()).collect()),
        };
        let sizes = order.perm.iter().map(|&axis| input.shape[axis].dim());
        let given = self
            .builder
            .input(input.name.as_str(), ty.with_shape(sizes));
        self.register(&given.ty());
        self.define(
            &input.name,
            given.transpose(&order.inverse()).reshape(&ty.shape),
        );
        self.builder.check().map_err(|error| error.0)
    }

    /// Adds the RNG key input, which must come after the other inputs.
    pub fn define_key(&mut self) {
        self.draws = self
            .program
            .draws
            .then(|| RandomSource::new(self.builder, KEY, 0));
    }

    pub fn define_variable(&mut self, name: &str, stored: &Declared) -> Outcome<()> {
        self.builder.set_origin(name);
        let variable = self.builder.variable(name, stored.ty()?);
        self.define(
            name,
            self.program
                .type_of(name)
                .map_or(variable, |seen| variable.cast(seen.dtype)),
        );
        Ok(())
    }

    /// Adds the outputs. The first depends on all assertions, which would otherwise be dropped as
    /// dead work.
    pub fn define_outputs(&self) -> Outcome<()> {
        let mut passed = self.assertions()?;
        for output in &self.program.outputs {
            let value = self.output(output)?;
            self.builder.output(
                output.name.as_str(),
                passed
                    .take()
                    .map_or(value, |passed| passed.select(value, value)),
            );
        }
        if let Some(passed) = passed {
            self.builder.output("%passed", passed);
        }
        Ok(())
    }

    /// The value of an output. The update of a variable is cast to the variable's storage type.
    fn output(&self, output: &Output) -> Outcome<Expr<'g>> {
        let value = self.get(&output.value)?;
        let value = output
            .order
            .as_ref()
            .map_or(value, |order| value.transpose(order));
        match self
            .program
            .variables
            .iter()
            .find(|(name, _)| *name == output.name)
        {
            Some((_, stored)) => Ok(value.cast(stored.ty()?.dtype)),
            None => Ok(value),
        }
    }

    /// A scalar that fails unless all assertions and conditions hold, if there are any.
    fn assertions(&self) -> Outcome<Option<Expr<'g>>> {
        self.builder.set_origin("");
        let mut all = Vec::new();
        for condition in &self.program.conditions {
            let holds = is_positive(self.builder.size(&condition.margin.dim()));
            all.push(self.builder.apply(
                Assert {
                    message: condition.message.as_str().into(),
                },
                &[holds],
            ));
        }
        for name in &self.program.assertions {
            all.push(self.get(name)?);
        }
        // Assertions about constants have been checked by folding.
        all.retain(|passed| passed.as_const().is_none());
        Ok(all.into_iter().reduce(|a, b| a.binary(BinaryFn::And, b)))
    }

    /// A loop must know which symbols come from outside it.
    fn register(&self, ty: &Type) {
        for symbol in ty
            .shape
            .iter()
            .flat_map(Dim::symbols)
            .filter(|symbol| !self.symbols.has(symbol.name()))
        {
            self.symbols.fresh(symbol.name());
        }
    }

    pub fn get(&self, name: &str) -> Outcome<Expr<'g>> {
        self.values
            .get(name)
            .copied()
            .ok_or_else(|| format!("nothing defines the value `{name}`"))
    }

    pub fn lower(&mut self, node: &Node) -> Outcome<()> {
        let lowering = ops::find(&node.operator).ok_or("schwann lacks this operator")?;
        self.builder.check().map_err(|error| error.0)?;
        self.builder.set_origin(node.origin.as_str());
        let call = Call::new(self, node)?;
        let results = lowering.apply(&call);
        // A type error comes first: whatever else went wrong may be due to the placeholders that
        // followed it.
        self.builder.check().map_err(|error| error.0)?;
        let results = results?;
        let declared = call.finish()?;
        for (position, name) in &node.names {
            let pair = results.get(*position).zip(declared.get(*position));
            let (&result, declared) =
                pair.ok_or_else(|| format!("its result {position} is not supported"))?;
            self.define(name, conform(result, declared)?);
        }
        self.builder.check().map_err(|error| error.0)
    }
}

/// `value` with the type that PyTorch gives it. A size that the two only spell differently takes
/// PyTorch's spelling, in which later sizes are written.
fn conform<'g>(value: Expr<'g>, declared: &Type) -> Outcome<Expr<'g>> {
    let may_equal = |(ours, theirs): (&Dim, &Dim)| {
        (ours - theirs)
            .as_const()
            .is_none_or(|difference| difference == 0)
    };
    let agrees =
        value.rank() == declared.rank() && value.shape().iter().zip(&declared.shape).all(may_equal);
    ensure!(
        agrees,
        "it would give {}, where PyTorch has {declared}",
        value.ty()
    );
    let sizes = declared.shape.iter().enumerate();
    Ok(
        sizes.fold(value.cast(declared.dtype), |value, (axis, size)| {
            part(value, axis, &Dim::ZERO, size)
        }),
    )
}
