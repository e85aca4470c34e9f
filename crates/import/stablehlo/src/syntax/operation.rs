//! What all operations share, and their generic form.

use super::{Argument, Attribute, Attributes, Block, Cursor, Operation, Parsed, ValueName};
use crate::error::{Fault, UNSUPPORTED};
use crate::{ImportError, ops};

impl<'t> Operation<'t> {
    /// Adds attributes. The fields of dimension numbers take the place of these.
    pub(super) fn extend(&mut self, attributes: Attributes<'t>) {
        for (name, value) in attributes {
            match value {
                Attribute::Fields(fields) if name.ends_with("dimension_numbers") => {
                    self.attributes.extend(fields)
                }
                _ => self.attributes.push((name, value)),
            }
        }
    }
}

impl<'t> Cursor<'t> {
    pub fn operation(&mut self) -> Parsed<Operation<'t>> {
        let mut operation = Operation {
            line: self.line(),
            ..Operation::default()
        };
        let groups = if self.sees("%") {
            self.result_groups()?
        } else {
            Vec::new()
        };
        if self.sees("\"") {
            operation.name = self.quoted()?;
            self.generic(&mut operation)?;
        } else {
            operation.name = self.word().or_else(|_| self.expected("an operation"))?;
            self.pretty(&mut operation).map_err(|error| {
                // Its syntax may be right, and only unknown here.
                let is_foreign = !groups.is_empty() && ops::find(operation.name).is_none();
                if is_foreign {
                    Fault::from(UNSUPPORTED).at(operation.name, operation.line)
                } else {
                    error
                }
            })?;
        }
        operation.location = self.location()?;

        // In a plain list of types, those of the results come last.
        let count = groups
            .iter()
            .fold(0, |count: usize, &(_, len)| count.saturating_add(len));
        let Some(first) = operation.result_types.len().checked_sub(count) else {
            let problem = format!(
                "`{}` has {count} results, and types for fewer",
                operation.name
            );
            return Err(ImportError::Malformed {
                line: operation.line,
                problem,
            });
        };
        operation.result_types.drain(..first);
        let results = groups
            .into_iter()
            .flat_map(|(name, len)| (0..len).map(move |index| ValueName { name, index }));
        Ok(Operation {
            results: results.collect(),
            ..operation
        })
    }

    /// `%a, %b:2 =`.
    fn result_groups(&mut self) -> Parsed<Vec<(&'t str, usize)>> {
        let groups = self.separated(|cursor| {
            Ok((
                cursor.value()?.name,
                if cursor.eat(":") { cursor.number()? } else { 1 },
            ))
        })?;
        self.expect("=")?;
        Ok(groups)
    }

    fn generic(&mut self, operation: &mut Operation<'t>) -> Parsed<()> {
        self.expect("(")?;
        operation.operands = self.until(")", Self::value)?;
        if self.eat("<") {
            operation.extend(self.dictionary()?);
            self.expect(">")?;
        }
        if self.eat("(") {
            operation.regions = self.until(")", |cursor| cursor.region(Vec::new()))?;
        }
        operation.extend(self.optional_dictionary()?);
        self.expect(":")?;
        operation.result_types = self.signature()?;
        Ok(())
    }

    pub fn value(&mut self) -> Parsed<ValueName<'t>> {
        self.expect("%")?;
        Ok(ValueName {
            name: self.word()?,
            index: if self.eat("#") { self.number()? } else { 0 },
        })
    }

    /// `%name: type {attributes} loc(..)`.
    pub fn argument(&mut self) -> Parsed<(Argument<'t>, Attributes<'t>)> {
        let value = self.value()?;
        self.expect(":")?;
        let ty = self.ty()?;
        let attributes = self.optional_dictionary()?;
        Ok((
            Argument {
                value,
                ty,
                location: self.location()?,
            },
            attributes,
        ))
    }

    /// `(%a: type, ..)`.
    pub fn arguments(&mut self) -> Parsed<Vec<Argument<'t>>> {
        self.expect("(")?;
        self.until(")", |cursor| Ok(cursor.argument()?.0))
    }

    /// A region, whose `arguments` came before it unless it opens with a label.
    pub fn region(&mut self, mut arguments: Vec<Argument<'t>>) -> Parsed<Block<'t>> {
        self.expect("{")?;
        if arguments.is_empty() && self.eat("^") {
            self.word()?;
            if self.sees("(") {
                arguments = self.arguments()?;
            }
            self.expect(":")?;
        }
        let mut operations = Vec::new();
        while !self.eat("}") {
            operations.push(self.nested(Self::operation)?);
        }
        Ok(Block {
            arguments,
            operations,
        })
    }
}
