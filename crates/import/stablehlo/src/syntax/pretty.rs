//! The pretty forms of operations, which are brought into the generic one.
//!
//! Most are a run of operands, keywords and `name = value` pairs, and then types.

use super::{Argument, Attribute, Block, Cursor, Location, Operation, Parsed, ValueName};

/// The generic name of an attribute that the pretty form of `operation` abbreviates.
fn generic_name<'t>(operation: &str, short: &'t str) -> &'t str {
    match (operation.trim_start_matches("stablehlo."), short) {
        ("broadcast_in_dim" | "dynamic_broadcast_in_dim", "dims") => "broadcast_dimensions",
        ("transpose", "dims") => "permutation",
        (_, "dims") => "dimensions",
        ("iota" | "dynamic_iota", "dim") => "iota_dimension",
        (_, "dim") => "dimension",
        ("dynamic_slice", "sizes") => "slice_sizes",
        (_, "low") => "edge_padding_low",
        (_, "high") => "edge_padding_high",
        (_, "interior") => "interior_padding",
        (_, "precision") => "precision_config",
        (_, "stride") => "window_strides",
        (_, "pad") => "padding",
        (_, "lhs_dilate") => "lhs_dilation",
        (_, "rhs_dilate") => "rhs_dilation",
        (_, "reverse") => "window_reversal",
        _ => short,
    }
}

/// The attributes that the pretty form of `operation` gives without their names, in order.
fn unnamed(operation: &str) -> &'static [&'static str] {
    match operation {
        "func.call" => &["callee"],
        "stablehlo.compare" => &["comparison_direction", "compare_type"],
        "stablehlo.composite" => &["name"],
        "stablehlo.custom_call" => &["call_target_name"],
        "sdy.sharding_constraint" => &["sharding"],
        _ => &[],
    }
}

impl<'t> Cursor<'t> {
    /// What follows the name of `operation`.
    pub fn pretty(&mut self, operation: &mut Operation<'t>) -> Parsed<()> {
        operation.name = match operation.name {
            "module" => "builtin.module",
            "call" => "func.call",
            "return" => "func.return",
            name => name,
        };
        match operation.name {
            "builtin.module" => self.module(operation),
            "func.func" => self.function(operation),
            "func.return" | "stablehlo.return" if !self.sees("%") => Ok(()),
            "sdy.mesh" => self.mesh(),
            "stablehlo.constant" => self.constant(operation),
            "stablehlo.reduce" => self.reduce(operation),
            "stablehlo.while" => self.while_loop(operation),
            _ => self.items(operation),
        }
    }

    fn keyword_attributes(&mut self, operation: &mut Operation<'t>) -> Parsed<()> {
        if self.eat("attributes") {
            operation.extend(self.dictionary()?);
        }
        Ok(())
    }

    fn module(&mut self, operation: &mut Operation<'t>) -> Parsed<()> {
        if self.sees("@") {
            self.symbol()?;
        }
        self.keyword_attributes(operation)?;
        operation.regions.push(self.region(Vec::new())?);
        Ok(())
    }

    fn mesh(&mut self) -> Parsed<()> {
        self.symbol()?;
        self.expect("=")?;
        self.attribute()?;
        self.optional_dictionary().map(drop)
    }

    fn function(&mut self, operation: &mut Operation<'t>) -> Parsed<()> {
        _ = self.eat("public") || self.eat("private");
        let name = self.symbol()?;
        self.expect("(")?;
        let (arguments, argument_attributes): (Vec<_>, Vec<_>) =
            self.until(")", Self::argument)?.into_iter().unzip();
        let mut result_attributes = Vec::new();
        if self.eat("->") {
            if self.eat("(") {
                result_attributes = self.until(")", |cursor| {
                    cursor.ty().and_then(|_| cursor.optional_dictionary())
                })?;
            } else {
                self.ty()?;
            }
        }
        let list = |attributes: Vec<_>| {
            Attribute::List(attributes.into_iter().map(Attribute::Fields).collect())
        };
        operation.attributes = vec![
            ("sym_name", Attribute::Text(name)),
            ("arg_attrs", list(argument_attributes)),
            ("res_attrs", list(result_attributes)),
        ];
        self.keyword_attributes(operation)?;
        operation.regions.push(self.region(arguments)?);
        Ok(())
    }

    fn constant(&mut self, operation: &mut Operation<'t>) -> Parsed<()> {
        operation.extend(self.optional_dictionary()?);
        let before = self.clone();
        let Attribute::Dense(dense) = self.attribute()? else {
            return before.expected("`dense<`");
        };
        operation.result_types.push(dense.ty.clone());
        operation
            .attributes
            .push(("value", Attribute::Dense(dense)));
        Ok(())
    }

    fn items(&mut self, operation: &mut Operation<'t>) -> Parsed<()> {
        let mut unnamed = unnamed(operation.name).iter();
        let mut is_open = false;
        while is_open || !self.eat(":") {
            if self.eat(if is_open { ")" } else { "(" }) {
                is_open = !is_open;
            } else if self.sees("%") {
                operation.operands.push(self.value()?);
            } else if self.sees("{") {
                operation.extend(self.dictionary()?);
            } else if operation.name == "stablehlo.slice" && self.eat("[") {
                self.ranges(operation)?;
            } else if !self.eat(",") {
                let before = self.clone();
                match self.attribute() {
                    Ok(Attribute::Word(name)) if self.eat("=") => self.named(operation, name)?,
                    value => match unnamed.next() {
                        Some(name) => operation.attributes.push((name, value?)),
                        None => return before.expected("an operand, an attribute or `:`"),
                    },
                }
            }
        }
        operation.result_types = self.signature()?;
        Ok(())
    }

    /// The value in `name = value`.
    fn named(&mut self, operation: &mut Operation<'t>, name: &'t str) -> Parsed<()> {
        let mut pair = |[left, right]: [&'t str; 2]| {
            let left = (left, self.attribute()?);
            self.expect("x")?;
            Ok(vec![left, (right, self.attribute()?)])
        };
        let attributes = match name {
            "batching_dims" => pair(["lhs_batching_dimensions", "rhs_batching_dimensions"])?,
            "contracting_dims" => {
                pair(["lhs_contracting_dimensions", "rhs_contracting_dimensions"])?
            }
            "dim_numbers" => self.convolution_layouts()?,
            "window" => self.dictionary()?,
            _ => vec![(name, self.attribute()?)],
        };
        let renamed = attributes
            .into_iter()
            .map(|(name, value)| (generic_name(operation.name, name), value));
        operation.attributes.extend(renamed);
        Ok(())
    }

    /// `start:limit:stride, ..]`.
    fn ranges(&mut self, operation: &mut Operation<'t>) -> Parsed<()> {
        let ranges = self.until("]", |cursor| {
            let start = cursor.word()?;
            cursor.expect(":")?;
            Ok([
                start,
                cursor.word()?,
                if cursor.eat(":") { cursor.word()? } else { "1" },
            ])
        })?;
        for (index, name) in ["start_indices", "limit_indices", "strides"]
            .into_iter()
            .enumerate()
        {
            let column = ranges.iter().map(|range| Attribute::Word(range[index]));
            operation
                .attributes
                .push((name, Attribute::List(column.collect())));
        }
        Ok(())
    }

    fn reduce(&mut self, operation: &mut Operation<'t>) -> Parsed<()> {
        let pairs = self.separated(|cursor| {
            let operand = cursor.expect("(").and_then(|()| cursor.value())?;
            let initial = cursor.expect("init:").and_then(|()| cursor.value())?;
            cursor.expect(")").map(|()| (operand, initial))
        })?;
        let (operands, initial): (Vec<_>, Vec<_>) = pairs.into_iter().unzip();
        operation.operands = [operands, initial].concat();
        let applied = if self.eat("applies") {
            Some(self.word()?)
        } else {
            None
        };
        self.expect("across")?;
        self.items(operation)?;
        if let Some(name) = applied {
            operation.regions.extend(applying(name, operation));
            return Ok(());
        }
        self.expect("reducer")?;
        let mut left = Vec::new();
        let mut right = Vec::new();
        while self.sees("(") {
            let Ok([a, b]) = <[_; 2]>::try_from(self.arguments()?) else {
                return self.fail("the arguments of a reducer come in pairs".into());
            };
            left.push(a);
            right.push(b);
        }
        operation.regions.push(self.region([left, right].concat())?);
        Ok(())
    }

    fn while_loop(&mut self, operation: &mut Operation<'t>) -> Parsed<()> {
        self.expect("(")?;
        let pairs = self.until(")", |cursor| {
            Ok((
                cursor.value()?,
                cursor.expect("=").and_then(|()| cursor.value())?,
            ))
        })?;
        if self.eat(":") {
            operation.result_types = self.separated(Self::ty)?;
        }
        self.keyword_attributes(operation)?;
        operation.operands = pairs.iter().map(|&(_, initial)| initial).collect();
        let carried = pairs.iter().zip(&operation.result_types);
        let arguments: Vec<Argument> = carried
            .map(|(&(value, _), ty)| Argument {
                value,
                ty: ty.clone(),
                location: Location::Unnamed,
            })
            .collect();
        for keyword in ["cond", "do"] {
            self.expect(keyword)?;
            operation.regions.push(self.region(arguments.clone())?);
        }
        Ok(())
    }
}

/// The region that `applies name` stands for in `reduce`.
fn applying<'t>(name: &'t str, reduce: &Operation<'t>) -> Option<Block<'t>> {
    let mut scalar = reduce.result_types.first()?.clone();
    scalar.shape.clear();
    let [left, right, result] =
        ["left", "right", "result"].map(|name| ValueName { name, index: 0 });
    let operation = |name, operands| Operation {
        name,
        line: reduce.line,
        operands,
        ..Operation::default()
    };
    Some(Block {
        arguments: [left, right]
            .map(|value| Argument {
                value,
                ty: scalar.clone(),
                location: Location::Unnamed,
            })
            .into(),
        operations: vec![
            Operation {
                results: vec![result],
                result_types: vec![scalar],
                ..operation(name, vec![left, right])
            },
            operation("stablehlo.return", vec![result]),
        ],
    })
}
