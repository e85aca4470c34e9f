//! Tensor types.

use std::fmt;

use schwann_ir::{DType, List, MAX_RANK, MAX_SIZE};

use super::{Cursor, Parsed};

const ELEMENT_TYPES: [(&str, DType); 24] = {
    use DType::*;
    [
        ("i1", Bool),
        ("i2", I2),
        ("i4", I4),
        ("i8", I8),
        ("i16", I16),
        ("i32", I32),
        ("i64", I64),
        ("index", I64),
        ("ui2", U2),
        ("ui4", U4),
        ("ui8", U8),
        ("ui16", U16),
        ("ui32", U32),
        ("ui64", U64),
        ("f16", F16),
        ("bf16", BF16),
        ("f32", F32),
        ("f64", F64),
        ("f8E4M3FN", F8E4M3FN),
        ("f8E4M3FNUZ", F8E4M3FNUZ),
        ("f8E5M2", F8E5M2),
        ("f8E5M2FNUZ", F8E5M2FNUZ),
        ("f8E8M0FNU", F8E8M0FNU),
        ("f4E2M1FN", F4E2M1FN),
    ]
};

/// A type as the text gives it.
#[derive(Clone)]
pub struct Declared {
    pub dtype: DType,
    /// `None` for `?`.
    pub shape: Vec<Option<usize>>,
}

impl Declared {
    pub fn static_shape(&self) -> Option<Vec<usize>> {
        self.shape.iter().copied().collect()
    }
}

impl fmt::Display for Declared {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sizes = self
            .shape
            .iter()
            .map(|size| size.map_or("?".into(), |size| size.to_string()));
        write!(f, "{}{}", self.dtype, List(&sizes.collect::<Vec<String>>()))
    }
}

impl Cursor<'_> {
    pub fn ty(&mut self) -> Parsed<Declared> {
        if !self.eat("tensor<") {
            return self.expected("a tensor type");
        }
        let mut shape = Vec::new();
        while self.peek().is_some_and(|c| c == '?' || c.is_ascii_digit()) {
            let size = if self.eat("?") {
                None
            } else {
                Some(self.number()?)
            };
            if size > Some(MAX_SIZE as usize) || shape.len() == MAX_RANK {
                return self.fail(format!(
                    "a tensor may have at most {MAX_RANK} axes, of at most {MAX_SIZE} entries"
                ));
            }
            shape.push(size);
            self.expect("x")?;
        }
        let before = self.clone();
        let name = self.take_while(|c| c.is_ascii_alphanumeric());
        let Some(&(_, dtype)) = ELEMENT_TYPES.iter().find(|(known, _)| *known == name) else {
            return before.expected("a size, or a boolean, integer or float type");
        };
        self.expect(">")?;
        Ok(Declared { dtype, shape })
    }

    /// The types of the results in `operands -> results`, or all types of a plain list.
    pub fn signature(&mut self) -> Parsed<Vec<Declared>> {
        let types = if self.eat("(") {
            self.until(")", Self::ty)?
        } else {
            self.separated(Self::ty)?
        };
        if !self.eat("->") {
            return Ok(types);
        }
        if self.eat("(") {
            self.until(")", Self::ty)
        } else {
            Ok(vec![self.ty()?])
        }
    }
}
