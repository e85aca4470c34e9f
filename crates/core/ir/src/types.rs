//! The types of graph values.

use std::fmt;

use crate::{DType, Dim, EvalError, Sizes};

/// The type of a value: a tensor of static rank, or a container of such tensors.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Type {
    /// The element type.
    pub dtype: DType,
    /// The size of each axis. In a container only the rank is binding: each tensor has its own
    /// sizes.
    pub shape: Vec<Dim>,
    /// What holds the tensor, if anything.
    pub container: Option<Container>,
}

/// A value that holds tensors.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Container {
    /// Any number of them, in order.
    Sequence,
    /// One or none.
    Optional,
}

/// Why an operator cannot take its operands.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{0}")]
pub struct TypeError(pub String);

/// Returns a [`TypeError`] unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($message:tt)*) => {
        if !$condition {
            return Err($crate::TypeError(format!($($message)*)));
        }
    };
}
pub(crate) use ensure;

impl Type {
    /// A tensor type.
    pub fn new(dtype: DType, shape: impl IntoIterator<Item = Dim>) -> Self {
        Self {
            dtype,
            shape: shape.into_iter().collect(),
            container: None,
        }
    }

    /// The number of axes.
    pub fn rank(&self) -> usize {
        self.shape.len()
    }

    /// The number of elements.
    pub fn count(&self) -> Dim {
        Dim::product(&self.shape)
    }

    /// The same element type in another shape.
    pub fn with_shape(&self, shape: impl IntoIterator<Item = Dim>) -> Self {
        Self::new(self.dtype, shape)
    }

    /// The same shape with another element type.
    pub fn with_dtype(&self, dtype: DType) -> Self {
        Self {
            dtype,
            ..self.clone()
        }
    }

    /// The shape, if no symbol is in it.
    pub fn static_shape(&self) -> Option<Vec<usize>> {
        self.shape.iter().map(Dim::as_size).collect()
    }

    /// The shape under `sizes`.
    pub fn eval_shape(&self, sizes: &Sizes) -> Result<Vec<usize>, EvalError> {
        let size = |dim: &Dim| dim.eval(sizes).and_then(|size| usize::try_from(size).ok());
        let shape: Option<Vec<usize>> = self.shape.iter().map(size).collect();
        let fits = |shape: &Vec<usize>| {
            let bytes = shape.iter().try_fold(self.dtype.size(), |bytes, &size| {
                bytes.checked_mul(size.max(1))
            });
            bytes.is_some_and(|bytes| bytes <= isize::MAX as usize)
        };
        shape
            .filter(fits)
            .ok_or_else(|| EvalError::ImpossibleShape(self.to_string()))
    }

    pub(crate) fn dim(&self, axis: usize) -> Result<&Dim, TypeError> {
        self.shape
            .get(axis)
            .ok_or_else(|| TypeError(format!("{self} has no axis {axis}")))
    }

    /// The leading axes and the last `N`.
    pub(crate) fn split_last<const N: usize>(&self) -> Result<(&[Dim], &[Dim; N]), TypeError> {
        self.shape
            .split_last_chunk()
            .ok_or_else(|| TypeError(format!("expected at least {N} axes, found {self}")))
    }

    pub(crate) fn expect_float(&self) -> Result<(), TypeError> {
        ensure!(
            self.dtype.is_float(),
            "expected a float tensor, found {self}"
        );
        Ok(())
    }

    pub(crate) fn expect_dtype(&self, dtype: DType) -> Result<(), TypeError> {
        ensure!(
            self.dtype == dtype,
            "expected a tensor of {dtype}, found {self}"
        );
        Ok(())
    }
}

impl fmt::Display for Type {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let prefix = match self.container {
            None => "",
            Some(Container::Sequence) => "sequence ",
            Some(Container::Optional) => "optional ",
        };
        write!(f, "{prefix}{}{}", self.dtype, List(&self.shape))
    }
}

/// Displays a slice as `[a, b]`.
pub struct List<'a, T>(pub &'a [T]);

impl<T: fmt::Display> fmt::Display for List<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("[")?;
        for (index, item) in self.0.iter().enumerate() {
            write!(f, "{}{item}", if index > 0 { ", " } else { "" })?;
        }
        f.write_str("]")
    }
}
