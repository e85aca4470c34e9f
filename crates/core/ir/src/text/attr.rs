//! Attributes: how each kind prints and parses, and the macros that derive that for an operator.

use super::{ParseError, Parser, Word};
use crate::{Container, DType, Dim, Graph, Name, Tensor, Type};

/// The value of one attribute.
pub(crate) trait Attr: Sized {
    fn write(&self, out: &mut String);
    fn parse(parser: &mut Parser) -> Result<Self, ParseError>;
    fn map_dims(&mut self, _map: &dyn Fn(&Dim) -> Dim) {}
}

/// The attributes of an operator.
pub(crate) trait Attrs: Sized {
    const NAME: &str;
    /// Appends `, name=value` for each.
    fn write(&self, out: &mut String);
    fn parse(parser: &mut Parser) -> Result<Self, ParseError>;
    fn map_dims(&mut self, map: &dyn Fn(&Dim) -> Dim);
}

/// Gives an operator its name and the order of its attributes. The `optional` ones come last, and
/// are left out where they are `None`.
macro_rules! attrs {
    ($op:ident $name:literal { $($field:ident),* } $(optional { $($optional:ident),* })?) => {
        // By the text form, since some attributes are floats.
        impl std::hash::Hash for $op {
            fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
                let mut text = String::new();
                $crate::text::Attrs::write(self, &mut text);
                text.hash(state);
            }
        }

        impl $crate::text::Attrs for $op {
            const NAME: &str = $name;

            fn write(&self, _out: &mut String) {
                $(
                    _out.push_str(concat!(", ", stringify!($field), "="));
                    $crate::text::Attr::write(&self.$field, _out);
                )*
                $($(if let Some(value) = &self.$optional {
                    _out.push_str(concat!(", ", stringify!($optional), "="));
                    $crate::text::Attr::write(value, _out);
                })*)?
            }

            fn parse(_parser: &mut $crate::text::Parser) -> Result<Self, $crate::ParseError> {
                Ok(Self {
                    $($field: _parser.attribute(stringify!($field))?,)*
                    $($($optional: _parser.optional_attribute(stringify!($optional))?,)*)?
                })
            }

            fn map_dims(&mut self, _map: &dyn Fn(&$crate::Dim) -> $crate::Dim) {
                $($crate::text::Attr::map_dims(&mut self.$field, _map);)*
                $($(if let Some(value) = &mut self.$optional {
                    $crate::text::Attr::map_dims(value, _map);
                })*)?
            }
        }
    };
}
pub(crate) use attrs;

/// Declares an enum whose variants are written as words.
macro_rules! keywords {
    ($(#[$doc:meta])* pub enum $name:ident { $($(#[$variant_doc:meta])* $variant:ident = $word:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum $name {
            $($(#[$variant_doc])* $variant,)*
        }

        impl $name {
            /// Every variant.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// The word in the text form.
            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => $word,)* }
            }

            pub(crate) fn from_name(name: &str) -> Option<Self> {
                Self::ALL.iter().copied().find(|variant| variant.name() == name)
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.write_str(self.name())
            }
        }

        impl $crate::text::Attr for $name {
            fn write(&self, out: &mut String) {
                out.push_str(self.name());
            }

            fn parse(parser: &mut $crate::text::Parser) -> Result<Self, $crate::ParseError> {
                parser.keyword(stringify!($name), Self::from_name)
            }
        }
    };
}
pub(crate) use keywords;

macro_rules! literals {
    ($($ty:ty),*) => {
        $(impl Attr for $ty {
            fn write(&self, out: &mut String) {
                out.push_str(&self.to_string());
            }

            fn parse(parser: &mut Parser) -> Result<Self, ParseError> {
                parser.literal()
            }
        })*
    };
}

literals!(bool, usize, i64, i128);

impl Attr for f64 {
    /// The debug form is the shortest that parses back to the same bits, but leaves out the sign of
    /// a NaN.
    fn write(&self, out: &mut String) {
        out.push_str(&format!(
            "{}{self:?}",
            if self.is_nan() && self.is_sign_negative() {
                "-"
            } else {
                ""
            }
        ));
    }

    fn parse(parser: &mut Parser) -> Result<Self, ParseError> {
        parser.literal()
    }
}

impl Attr for Name {
    fn write(&self, out: &mut String) {
        out.push_str(&Word(self).to_string());
    }

    fn parse(parser: &mut Parser) -> Result<Self, ParseError> {
        parser.name().map(Name::from)
    }
}

impl Attr for DType {
    fn write(&self, out: &mut String) {
        out.push_str(self.name());
    }

    fn parse(parser: &mut Parser) -> Result<Self, ParseError> {
        parser.keyword("element type", DType::from_name)
    }
}

impl Attr for Dim {
    fn write(&self, out: &mut String) {
        out.push_str(&self.to_string());
    }

    fn parse(parser: &mut Parser) -> Result<Self, ParseError> {
        parser.dim()
    }

    fn map_dims(&mut self, map: &dyn Fn(&Dim) -> Dim) {
        *self = map(self);
    }
}

impl<T: Attr> Attr for Vec<T> {
    fn write(&self, out: &mut String) {
        out.push('[');
        for (index, item) in self.iter().enumerate() {
            out.push_str(if index > 0 { ", " } else { "" });
            item.write(out);
        }
        out.push(']');
    }

    fn parse(parser: &mut Parser) -> Result<Self, ParseError> {
        parser.list("[", "]", T::parse)
    }

    fn map_dims(&mut self, map: &dyn Fn(&Dim) -> Dim) {
        for item in self.iter_mut() {
            item.map_dims(map);
        }
    }
}

impl Attr for Type {
    fn write(&self, out: &mut String) {
        out.push_str(&self.to_string());
    }

    fn parse(parser: &mut Parser) -> Result<Self, ParseError> {
        let containers = [
            ("sequence ", Container::Sequence),
            ("optional ", Container::Optional),
        ];
        let container = containers
            .into_iter()
            .find(|(word, _)| parser.eat(word))
            .map(|(_, container)| container);
        Ok(Type {
            container,
            dtype: DType::parse(parser)?,
            shape: Vec::parse(parser)?,
        })
    }

    fn map_dims(&mut self, map: &dyn Fn(&Dim) -> Dim) {
        self.shape.map_dims(map);
    }
}

impl Attr for Tensor {
    fn write(&self, out: &mut String) {
        self.ty().write(out);
        out.push(' ');
        if self.dtype().is_float() {
            self.floats().write(out)
        } else {
            self.ints().write(out)
        }
    }

    fn parse(parser: &mut Parser) -> Result<Self, ParseError> {
        let dtype = DType::parse(parser)?;
        let shape = Vec::<usize>::parse(parser)?;
        let flat = if dtype.is_float() {
            Vec::parse(parser).map(|values| Tensor::from_floats(dtype, &[values.len()], values))?
        } else {
            Vec::parse(parser).map(|values| Tensor::from_ints(dtype, &[values.len()], values))?
        };
        Tensor::from_bytes(dtype, &shape, flat.into_bytes())
            .map_err(|error| parser.error(error.to_string()))
    }
}

impl Attr for Graph {
    fn write(&self, out: &mut String) {
        out.push_str(&self.to_string().replace('\n', "\n  "));
    }

    fn parse(parser: &mut Parser) -> Result<Self, ParseError> {
        parser.graph()
    }

    fn map_dims(&mut self, map: &dyn Fn(&Dim) -> Dim) {
        Graph::map_dims(self, map);
    }
}
