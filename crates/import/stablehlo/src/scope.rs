//! Lowers a block, operation by operation, keeping the value that each name stands for.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;

use schwann_decompose::region::Region;
use schwann_decompose::symbols::Symbols;
use schwann_decompose::weights::Weights;
use schwann_ir::{Builder, Dim, Expr, Op};

use crate::error::{Outcome, UNSUPPORTED, ensure};
use crate::node::Node;
use crate::ops::{self, Assertions};
use crate::syntax::{Block, Declared, Operation, Program, ValueName};

/// Calls are inlined, so a short text can stand for any number of operations.
const MAX_OPERATIONS: usize = 2_000_000;

/// How deeply calls and regions may nest, since lowering them recurses.
const MAX_DEPTH: usize = 64;

/// What all blocks of a program have in common.
pub struct Shared<'p> {
    pub program: &'p Program<'p>,
    pub weights: RefCell<Weights>,
    pub symbols: Symbols,
    /// What each constant became, by the address of its operation, since a function may be inlined
    /// many times.
    pub constants: RefCell<HashMap<usize, Op>>,
    pub assertions: RefCell<Assertions>,
    /// The operands of the latest division of sizes.
    pub divided_sizes: RefCell<Option<(Dim, Dim)>>,
    operations: Cell<usize>,
    depth: Cell<usize>,
}

impl<'p> Shared<'p> {
    pub fn new(program: &'p Program<'p>) -> Self {
        Self {
            program,
            weights: RefCell::default(),
            constants: RefCell::default(),
            assertions: RefCell::default(),
            divided_sizes: RefCell::default(),
            symbols: Symbols::default(),
            operations: Cell::new(0),
            depth: Cell::new(0),
        }
    }

    /// Counts operations that are about to be lowered.
    pub fn spend(&self, operations: usize) -> Outcome<()> {
        self.operations
            .set(self.operations.get().saturating_add(operations));
        ensure!(
            self.operations.get() <= MAX_OPERATIONS,
            "the program expands to over {MAX_OPERATIONS} operations"
        );
        Ok(())
    }

    pub fn nested<T>(&self, lower: impl FnOnce() -> Outcome<T>) -> Outcome<T> {
        ensure!(
            self.depth.get() < MAX_DEPTH,
            "calls and regions recurse, or nest more than {MAX_DEPTH} deep"
        );
        self.depth.set(self.depth.get() + 1);
        let lowered = lower();
        self.depth.set(self.depth.get() - 1);
        lowered
    }
}

/// The values that the operations of a block can read.
pub struct Scope<'p, 'g> {
    pub shared: &'p Shared<'p>,
    pub builder: &'g Builder,
    values: HashMap<ValueName<'p>, Expr<'g>>,
}

impl<'p, 'g> Scope<'p, 'g> {
    pub fn get_all(&self, names: &[ValueName<'p>]) -> Outcome<Vec<Expr<'g>>> {
        let get = |name: &ValueName<'p>| {
            self.values
                .get(name)
                .ok_or_else(|| format!("nothing defines `%{}`", name.name))
        };
        names.iter().map(|name| Ok(*get(name)?)).collect()
    }

    fn lower(&mut self, operation: &'p Operation<'p>) -> Outcome<()> {
        self.shared.spend(1 + operation.operands.len())?;
        let node = Node::new(self, operation)?;
        node.set_origin();
        let results = ops::find(operation.name).ok_or(UNSUPPORTED)?.apply(&node);
        // A type error comes first: whatever else went wrong may be due to the placeholders that
        // followed it.
        self.builder.check()?;
        let results = results?;
        node.expect_all_read()?;
        let count = operation.results.len();
        ensure!(
            results.len() == count,
            "it gives {} results, not {count}",
            results.len()
        );
        for ((&name, result), ty) in operation
            .results
            .iter()
            .zip(results)
            .zip(&operation.result_types)
        {
            self.values.insert(name, as_declared(result, ty)?);
        }
        Ok(self.builder.check()?)
    }
}

/// `value`, with the fixed sizes of its declared type in the place of symbolic ones.
fn as_declared<'g>(value: Expr<'g>, declared: &Declared) -> Outcome<Expr<'g>> {
    let ty = value.ty();
    let sizes = || ty.shape.iter().zip(&declared.shape);
    let agree =
        sizes().all(|(found, declared)| found.as_size().zip(*declared).is_none_or(|(a, b)| a == b));
    let fits = agree && ty.dtype == declared.dtype && ty.rank() == declared.shape.len();
    ensure!(fits, "a value is {ty}, but is declared as {declared}");
    Ok(value.reshape(
        &sizes()
            .map(|(found, declared)| declared.map_or(found.clone(), Dim::from))
            .collect::<Vec<_>>(),
    ))
}

/// A block, with the outer values that it reads.
pub struct Body<'p, 'g> {
    pub block: &'p Block<'p>,
    shared: &'p Shared<'p>,
    captures: Vec<(ValueName<'p>, Expr<'g>)>,
}

impl<'p, 'g> Body<'p, 'g> {
    pub fn of_function(shared: &'p Shared<'p>, function: &'p Operation<'p>) -> Self {
        Self {
            block: &function.regions[0],
            shared,
            captures: Vec::new(),
        }
    }

    pub fn of_region(scope: &Scope<'p, 'g>, block: &'p Block<'p>) -> Outcome<Self> {
        let names: Vec<ValueName> = block.captures().into_iter().collect();
        let captures = names.iter().copied().zip(scope.get_all(&names)?).collect();
        Ok(Self {
            block,
            shared: scope.shared,
            captures,
        })
    }

    pub fn captures(&self) -> impl Iterator<Item = Expr<'g>> {
        self.captures.iter().map(|&(_, value)| value)
    }

    /// The same block, to be lowered in `region`.
    pub fn inside<'r>(&self, region: &Region<'r, 'g>) -> Body<'p, 'r> {
        let captures = self
            .captures
            .iter()
            .map(|&(name, outer)| (name, region.capture(name.name, outer)))
            .collect();
        Body {
            block: self.block,
            shared: self.shared,
            captures,
        }
    }

    /// Adds its operations to `builder`, which holds its captures, and gives what it returns.
    pub fn lower(&self, builder: &'g Builder, arguments: &[Expr<'g>]) -> Outcome<Vec<Expr<'g>>> {
        builder.check()?;
        let declared = &self.block.arguments;
        ensure!(
            declared.len() == arguments.len(),
            "a block takes {} values, not {}",
            declared.len(),
            arguments.len()
        );
        let mut scope = Scope {
            shared: self.shared,
            builder,
            values: self.captures.iter().copied().collect(),
        };
        for (argument, &value) in declared.iter().zip(arguments) {
            scope
                .values
                .insert(argument.value, as_declared(value, &argument.ty)?);
        }
        let returns = |last: &Operation| matches!(last.name, "func.return" | "stablehlo.return");
        let (last, operations) = self
            .block
            .operations
            .split_last()
            .filter(|(last, _)| returns(last))
            .ok_or("a block does not return")?;
        self.shared.nested(|| {
            for operation in operations {
                scope
                    .lower(operation)
                    .map_err(|fault| fault.at(operation.name, operation.line))?;
            }
            self.shared.spend(last.operands.len())?;
            Ok(scope
                .get_all(&last.operands)
                .map_err(|fault| fault.at(last.name, last.line))?)
        })
    }
}
