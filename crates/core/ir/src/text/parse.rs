//! Parses graphs.

use std::collections::HashMap;
use std::str::FromStr;

use super::Attr;
use super::print::is_word_char;
use crate::limits::{self, MAX_DIM_DEPTH};
use crate::ops::{self, BinaryFn, Comparison, UnaryFn};
use crate::{Builder, Dim, Expr, Graph, Op, Type};

/// How deeply regions may nest, so that no text can overflow the stack. An imported model stays
/// below it.
const MAX_REGION_DEPTH: usize = 80;

/// Why a text is not a graph.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("line {line}: {message}")]
pub struct ParseError {
    line: usize,
    message: String,
}

impl Graph {
    /// The inverse of `to_string`.
    pub fn parse(text: &str) -> Result<Graph, ParseError> {
        let mut parser = Parser {
            text,
            rest: text,
            depth: 0,
        };
        let graph = parser.graph()?;
        parser.skip_blanks();
        if parser.rest.is_empty() {
            Ok(graph)
        } else {
            Err(parser.error("expected the end of the text"))
        }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Parser<'a> {
    text: &'a str,
    rest: &'a str,
    depth: usize,
}

/// How the text refers to a value. Numbers and names are separate, so that they cannot clash.
#[derive(PartialEq, Eq, Hash)]
enum Label {
    Numbered(usize),
    Named(String),
}

type Scope<'g> = HashMap<Label, Expr<'g>>;

/// Tokens.
impl<'a> Parser<'a> {
    pub fn error(&self, message: impl Into<String>) -> ParseError {
        let line = self.text[..self.text.len() - self.rest.len()]
            .matches('\n')
            .count()
            + 1;
        ParseError {
            line,
            message: message.into(),
        }
    }

    fn skip_blanks(&mut self) {
        self.rest = self.rest.trim_start();
        while self.rest.starts_with("//") {
            self.rest = self
                .rest
                .split_once('\n')
                .map_or("", |(_, rest)| rest.trim_start());
        }
    }

    fn sees(&mut self, token: &str) -> bool {
        self.skip_blanks();
        self.rest.starts_with(token)
    }

    pub fn eat(&mut self, token: &str) -> bool {
        let found = self.sees(token);
        if found {
            self.rest = &self.rest[token.len()..];
        }
        found
    }

    fn expect(&mut self, token: &str) -> Result<(), ParseError> {
        if self.eat(token) {
            Ok(())
        } else {
            Err(self.error(format!("expected `{token}`")))
        }
    }

    fn take_while(&mut self, accept: impl Fn(char) -> bool) -> &'a str {
        self.skip_blanks();
        let (token, rest) = self
            .rest
            .split_at(self.rest.find(|c| !accept(c)).unwrap_or(self.rest.len()));
        self.rest = rest;
        token
    }

    pub fn keyword<T>(
        &mut self,
        kind: &str,
        lookup: impl Fn(&str) -> Option<T>,
    ) -> Result<T, ParseError> {
        let word = self.take_while(is_word_char);
        lookup(word).ok_or_else(|| self.error(format!("`{word}` is no {kind}")))
    }

    pub fn literal<T: FromStr>(&mut self) -> Result<T, ParseError> {
        let token = self.take_while(|c| is_word_char(c) || c == '-');
        token
            .parse()
            .map_err(|_| self.error(format!("`{token}` is no {}", std::any::type_name::<T>())))
    }

    pub fn name(&mut self) -> Result<String, ParseError> {
        if !self.eat("\"") {
            return self.keyword("name", |word| (!word.is_empty()).then(|| word.to_string()));
        }
        let mut name = String::new();
        let mut chars = self.rest.chars();
        loop {
            match chars.next() {
                None => return Err(self.error("a quoted name does not end")),
                Some('"') => break,
                Some('\\') => name.extend(chars.next().map(|c| if c == 'n' { '\n' } else { c })),
                Some(c) => name.push(c),
            }
        }
        self.rest = chars.as_str();
        Ok(name)
    }

    pub fn list<T>(
        &mut self,
        open: &str,
        close: &str,
        mut item: impl FnMut(&mut Self) -> Result<T, ParseError>,
    ) -> Result<Vec<T>, ParseError> {
        self.expect(open)?;
        let mut items = Vec::new();
        while !self.eat(close) {
            if !items.is_empty() {
                self.expect(",")?;
            }
            items.push(item(self)?);
        }
        Ok(items)
    }

    fn nested<T>(
        &mut self,
        max_depth: usize,
        parse: impl FnOnce(&mut Self) -> Result<T, ParseError>,
    ) -> Result<T, ParseError> {
        if self.depth == max_depth {
            return Err(self.error(format!("nested more than {max_depth} deep")));
        }
        self.depth += 1;
        let parsed = parse(self);
        self.depth -= 1;
        parsed
    }
}

/// Sizes.
impl Parser<'_> {
    pub fn dim(&mut self) -> Result<Dim, ParseError> {
        let mut sum = Dim::ZERO;
        let mut negative = self.eat("-");
        loop {
            let mut product = self.factor(negative)?;
            while self.eat("*") {
                let factor = self.factor(false)?;
                product = self.limited(product * factor)?;
            }
            sum = self.limited(sum + product)?;
            negative = self.eat("-");
            if !negative && !self.eat("+") {
                return Ok(sum);
            }
        }
    }

    /// The sign comes first, because the lowest integer cannot be negated.
    fn factor(&mut self, negative: bool) -> Result<Dim, ParseError> {
        let digits = self.take_while(|c| c.is_ascii_digit());
        if !digits.is_empty() {
            let number = format!("{}{digits}", if negative { "-" } else { "" }).parse::<i64>();
            return number
                .map(Dim::from)
                .map_err(|_| self.error(format!("{digits} is too large for a size")));
        }
        let name = self.name()?;
        let max_depth = MAX_REGION_DEPTH + MAX_DIM_DEPTH;
        let atom = if self.sees("(") {
            self.nested(max_depth, |parser| parser.call(&name))?
        } else {
            Dim::symbol(&name)
        };
        Ok(if negative { -&atom } else { atom })
    }

    fn call(&mut self, function: &str) -> Result<Dim, ParseError> {
        let combine = match function {
            "floordiv" => Dim::floor_div,
            "min" => Dim::smaller,
            "max" => Dim::larger,
            "broadcast" => Dim::broadcast,
            _ => return Err(self.error(format!("`{function}` is no function of sizes"))),
        };
        let mut arguments = self.list("(", ")", Self::dim)?.into_iter();
        let first = arguments
            .next()
            .ok_or_else(|| self.error("expected a size"))?;
        arguments.try_fold(first, |a, b| self.limited(combine(&a, &b)))
    }

    fn limited(&self, size: Dim) -> Result<Dim, ParseError> {
        limits::check_dim(&size)
            .map(|()| size)
            .map_err(|error| self.error(error.0))
    }
}

/// Graphs.
impl Parser<'_> {
    pub fn graph(&mut self) -> Result<Graph, ParseError> {
        self.nested(MAX_REGION_DEPTH, |parser| {
            let builder = Builder::literal();
            parser.function(&builder)?;
            builder.finish().map_err(|error| parser.error(error.0))
        })
    }

    pub fn attribute<T: Attr>(&mut self, name: &str) -> Result<T, ParseError> {
        self.eat(",");
        self.expect(name)?;
        self.expect("=")?;
        T::parse(self)
    }

    pub fn optional_attribute<T: Attr>(&mut self, name: &str) -> Result<Option<T>, ParseError> {
        let mut ahead = *self;
        let is_present = ahead.eat(",") && ahead.eat(name) && ahead.eat("=");
        is_present.then(|| self.attribute(name)).transpose()
    }

    fn function(&mut self, builder: &Builder) -> Result<(), ParseError> {
        let mut scope = Scope::new();
        self.expect("fn")?;
        self.list("(", ")", |parser| {
            let name = parser.name()?;
            let label = if parser.sees("%") {
                parser.label()?
            } else {
                Label::Named(name.clone())
            };
            parser.expect(":")?;
            scope.insert(label, builder.input(name, Type::parse(parser)?));
            Ok(())
        })?;
        self.expect("{")?;
        while !self.sees("return") {
            self.node(builder, &mut scope)?;
        }
        self.list("return", "}", |parser| {
            let name = parser.name()?;
            parser.expect("=")?;
            parser
                .operand(&scope)
                .map(|value| builder.output(name, value))
        })?;
        Ok(())
    }

    fn node<'g>(&mut self, builder: &'g Builder, scope: &mut Scope<'g>) -> Result<(), ParseError> {
        let labels = self.list("", "=", Self::label)?;
        let name = self.take_while(is_word_char);
        self.expect("(")?;
        let mut operands = Vec::new();
        while !self.sees(")") && !self.sees_attribute() {
            operands.push(self.operand(scope)?);
            self.eat(",");
        }
        let function = UnaryFn::from_name(name)
            .map(|function| ops::Unary { function }.into())
            .or_else(|| BinaryFn::from_name(name).map(|function| ops::Binary { function }.into()))
            .or_else(|| {
                Comparison::from_name(name).map(|comparison| ops::Compare { comparison }.into())
            });
        let op: Op = function.map_or_else(|| Op::parse_attrs(name, self), Ok)?;
        self.expect(")")?;
        let after_call = *self;
        builder.set_origin(if self.eat("@") {
            self.name()?
        } else {
            String::new()
        });

        let results = builder.apply_all(op, &operands);
        builder.check().map_err(|error| after_call.error(error.0))?;
        if results.len() != labels.len() {
            return Err(after_call.error(format!(
                "`{name}` has {} results, not {}",
                results.len(),
                labels.len()
            )));
        }
        scope.extend(labels.into_iter().zip(results));
        Ok(())
    }

    fn sees_attribute(&self) -> bool {
        let mut ahead = *self;
        !ahead.take_while(is_word_char).is_empty() && ahead.eat("=")
    }

    fn label(&mut self) -> Result<Label, ParseError> {
        if self.eat("%") {
            self.literal().map(Label::Numbered)
        } else {
            self.name().map(Label::Named)
        }
    }

    fn operand<'g>(&mut self, scope: &Scope<'g>) -> Result<Expr<'g>, ParseError> {
        let label = self.label()?;
        scope
            .get(&label)
            .copied()
            .ok_or_else(|| self.error("this value is not defined"))
    }
}
