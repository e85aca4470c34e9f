//! Attributes and locations.

use super::{Cursor, Dense, Location, Parsed};

const ELIDED_CONSTANT: &str =
    "the elements of a constant are left out or kept as a resource; print them in place";

pub enum Attribute<'t> {
    /// A number, a boolean or a case of an enumeration.
    Word(&'t str),
    /// A string or a symbol.
    Text(String),
    List(Vec<Attribute<'t>>),
    Fields(Attributes<'t>),
    Dense(Dense<'t>),
    /// Something that no lowering reads, such as a sharding.
    Opaque,
}

pub type Attributes<'t> = Vec<(&'t str, Attribute<'t>)>;

pub fn lookup<'a, 't>(attributes: &'a Attributes<'t>, name: &str) -> Option<&'a Attribute<'t>> {
    attributes
        .iter()
        .find(|(own, _)| *own == name)
        .map(|(_, value)| value)
}

impl<'t> Attribute<'t> {
    pub fn as_text(&self) -> Option<&str> {
        match self {
            Self::Word(word) => Some(word),
            Self::Text(text) => Some(text),
            _ => None,
        }
    }

    pub fn as_list(&self) -> Option<&[Attribute<'t>]> {
        if let Self::List(items) = self {
            Some(items)
        } else {
            None
        }
    }

    pub fn field(&self, name: &str) -> Option<&Attribute<'t>> {
        if let Self::Fields(fields) = self {
            lookup(fields, name)
        } else {
            None
        }
    }

    /// All integers or booleans in it, however they are nested.
    pub fn as_ints(&self) -> Option<Vec<i64>> {
        match self {
            Self::Word("false") => Some(vec![0]),
            Self::Word("true") => Some(vec![1]),
            Self::Word(word) => Some(vec![word.parse().ok()?]),
            Self::List(items) => Some(
                items
                    .iter()
                    .map(Self::as_ints)
                    .collect::<Option<Vec<_>>>()?
                    .concat(),
            ),
            Self::Dense(dense) => dense.as_ints(),
            _ => None,
        }
    }
}

impl<'t> Cursor<'t> {
    pub fn attribute(&mut self) -> Parsed<Attribute<'t>> {
        self.nested(|cursor| match cursor.peek() {
            Some('"') => cursor.string().map(Attribute::Text),
            Some('@') => cursor.symbol().map(Attribute::Text),
            Some('{') => cursor.dictionary().map(Attribute::Fields),
            Some('(') => cursor.signature().map(|_| Attribute::Opaque),
            _ if cursor.eat("[") => cursor
                .until("]", Self::typed_attribute)
                .map(Attribute::List),
            _ if cursor.eat("#") => cursor.dialect_attribute(),
            _ if cursor.eat("dense<") => cursor.dense().map(Attribute::Dense),
            _ if cursor.sees("dense_resource<") => cursor.fail(ELIDED_CONSTANT.into()),
            _ if cursor.eat("array<") => {
                cursor.word()?;
                cursor.eat(":");
                cursor
                    .until(">", |cursor| cursor.word().map(Attribute::Word))
                    .map(Attribute::List)
            }
            _ if cursor.eat("<") => cursor.rest_of_brackets("<", ">").map(|_| Attribute::Opaque),
            _ => cursor.word().map(Attribute::Word),
        })
    }

    /// Inside brackets, a number may be followed by its type.
    fn typed_attribute(&mut self) -> Parsed<Attribute<'t>> {
        let attribute = self.attribute()?;
        if self.eat(":") {
            self.word()?;
        }
        Ok(attribute)
    }

    fn dialect_attribute(&mut self) -> Parsed<Attribute<'t>> {
        let name = self.word()?;
        self.expect("<")?;
        let attribute = match name {
            "stablehlo.gather" | "stablehlo.scatter" | "stablehlo.dot" => {
                return self.until(">", Self::field).map(Attribute::Fields);
            }
            "stablehlo.conv" => Attribute::Fields(self.convolution_layouts()?),
            "stablehlo" => self
                .word()
                .and_then(|_kind| self.word())
                .map(Attribute::Word)?,
            _ => return self.rest_of_brackets("<", ">").map(|_| Attribute::Opaque),
        };
        self.expect(">")?;
        Ok(attribute)
    }

    /// `[b, 0, f]x[0, i, o]->[b, 0, f]`.
    pub fn convolution_layouts(&mut self) -> Parsed<Attributes<'t>> {
        let layouts = [
            ("", "input_layout"),
            ("x", "kernel_layout"),
            ("->", "output_layout"),
        ];
        layouts
            .into_iter()
            .map(|(before, name)| {
                self.expect(before)
                    .and_then(|()| Ok((name, self.attribute()?)))
            })
            .collect()
    }

    pub fn dictionary(&mut self) -> Parsed<Attributes<'t>> {
        self.expect("{")?;
        self.until("}", Self::field)
    }

    pub fn optional_dictionary(&mut self) -> Parsed<Attributes<'t>> {
        if self.sees("{") {
            self.dictionary()
        } else {
            Ok(Vec::new())
        }
    }

    fn field(&mut self) -> Parsed<(&'t str, Attribute<'t>)> {
        let name = if self.sees("\"") {
            self.quoted()?
        } else {
            self.word()?
        };
        Ok((
            name,
            if self.eat("=") {
                self.typed_attribute()?
            } else {
                Attribute::Word("true")
            },
        ))
    }

    /// The `loc(..)` that follows, if one does.
    pub fn location(&mut self) -> Parsed<Location<'t>> {
        if !self.eat("loc(") {
            return Ok(Location::Unnamed);
        }
        let location = match self.peek() {
            // A file's name is followed by a line.
            Some('"') => Some(self.string()?)
                .filter(|_| !self.sees(":"))
                .map_or(Location::Unnamed, Location::Named),
            _ if self.eat("#") => Location::Alias(self.word()?),
            _ => Location::Unnamed,
        };
        self.rest_of_brackets("(", ")")?;
        Ok(location)
    }
}
