//! Reads MLIR text into a tree. An operation looks the same in it whichever form it was written in.

mod attribute;
mod cursor;
mod dense;
mod operation;
mod pretty;
mod types;

use std::collections::{BTreeSet, HashMap};

pub use attribute::{Attribute, Attributes, lookup};
use cursor::Cursor;
pub use dense::Dense;
pub use types::Declared;

use crate::ImportError;

type Parsed<T> = Result<T, ImportError>;

/// `%name#index`.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ValueName<'t> {
    pub name: &'t str,
    pub index: usize,
}

/// What is kept of a `loc(..)`.
#[derive(Clone, Default)]
pub enum Location<'t> {
    #[default]
    Unnamed,
    Named(String),
    Alias(&'t str),
}

#[derive(Default)]
pub struct Operation<'t> {
    pub name: &'t str,
    pub line: usize,
    pub results: Vec<ValueName<'t>>,
    pub operands: Vec<ValueName<'t>>,
    /// By their names in the generic form. The fields of dimension numbers stand among them.
    pub attributes: Attributes<'t>,
    pub regions: Vec<Block<'t>>,
    pub result_types: Vec<Declared>,
    pub location: Location<'t>,
}

#[derive(Clone)]
pub struct Argument<'t> {
    pub value: ValueName<'t>,
    pub ty: Declared,
    pub location: Location<'t>,
}

/// The one block of a region.
pub struct Block<'t> {
    pub arguments: Vec<Argument<'t>>,
    pub operations: Vec<Operation<'t>>,
}

impl<'t> Block<'t> {
    /// The values that it reads from its surroundings.
    pub fn captures(&self) -> BTreeSet<ValueName<'t>> {
        let mut read = BTreeSet::new();
        for operation in self.operations.iter().rev() {
            for result in operation.results.iter() {
                read.remove(result);
            }
            read.extend(&operation.operands);
            read.extend(operation.regions.iter().flat_map(Block::captures));
        }
        for argument in self.arguments.iter() {
            read.remove(&argument.value);
        }
        read
    }

    /// The values that it returns.
    pub fn returned(&self) -> &[ValueName<'t>] {
        self.operations.last().map_or(&[], |last| &last.operands)
    }
}

#[derive(Default)]
pub struct Program<'t> {
    /// Each has one region.
    pub functions: HashMap<String, Operation<'t>>,
    locations: HashMap<&'t str, Location<'t>>,
}

impl<'t> Program<'t> {
    /// The name that the framework gave to what is at `location`.
    pub fn name_at<'p>(&'p self, location: &'p Location<'t>) -> Option<&'p str> {
        let resolved = if let Location::Alias(alias) = location {
            self.locations.get(alias)?
        } else {
            location
        };
        if let Location::Named(name) = resolved {
            Some(name)
        } else {
            None
        }
    }

    fn add(&mut self, operation: Operation<'t>) -> Parsed<()> {
        let malformed = |problem| {
            Err(ImportError::Malformed {
                line: operation.line,
                problem,
            })
        };
        match (
            operation.name,
            lookup(&operation.attributes, "sym_name").and_then(Attribute::as_text),
        ) {
            ("builtin.module", _) => operation
                .regions
                .into_iter()
                .flat_map(|block| block.operations)
                .try_for_each(|inner| self.add(inner)),
            ("func.func", Some(name)) if self.functions.contains_key(name) => {
                malformed(format!("there are two functions `@{name}`"))
            }
            ("func.func", Some(name)) if operation.regions.len() == 1 => {
                self.functions.insert(name.into(), operation);
                Ok(())
            }
            // It lays out devices, which changes no result.
            ("sdy.mesh", _) => Ok(()),
            (name, _) => malformed(format!(
                "expected a function with a name and a body, found `{name}`"
            )),
        }
    }
}

pub fn parse(text: &str) -> Parsed<Program<'_>> {
    let mut cursor = Cursor::new(text);
    let mut program = Program::default();
    while cursor.peek().is_some() {
        if cursor.eat("#") {
            let alias = cursor.word()?;
            cursor.expect("=")?;
            if !cursor.sees("loc(") {
                return cursor.expected("`loc(`");
            }
            program.locations.insert(alias, cursor.location()?);
        } else {
            program.add(cursor.operation()?)?;
        }
    }
    Ok(program)
}
