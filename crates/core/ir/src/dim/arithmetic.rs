//! Sums and products of sizes.
//!
//! They saturate: a coefficient that overflows stays at the end of its range, and a product with
//! too many terms is the largest constant. No tensor may have a shape that needs either.

use std::ops::{Add, Mul, Neg, Sub};

use super::{Dim, Term};
use crate::limits::MAX_TERMS;

impl Add for &Dim {
    type Output = Dim;

    fn add(self, other: &Dim) -> Dim {
        match (&self.terms, &other.terms) {
            (terms, None) | (None, terms) => Dim {
                terms: terms.clone(),
                constant: self.constant.saturating_add(other.constant),
            },
            _ => Dim::from_terms(self.all_terms().chain(other.all_terms())),
        }
    }
}

impl Mul for &Dim {
    type Output = Dim;

    fn mul(self, other: &Dim) -> Dim {
        match (self.as_const(), other.as_const()) {
            (Some(a), Some(b)) => a.saturating_mul(b).into(),
            (Some(1), _) => other.clone(),
            (_, Some(1)) => self.clone(),
            (None, None) if self.term_count() * other.term_count() > MAX_TERMS => i64::MAX.into(),
            _ => Dim::from_terms(self.all_terms().flat_map(|a| {
                other.all_terms().map(move |mut b| {
                    b.atoms.extend_from_slice(&a.atoms);
                    b.atoms.sort();
                    Term {
                        atoms: b.atoms,
                        coefficient: a.coefficient.saturating_mul(b.coefficient),
                    }
                })
            })),
        }
    }
}

impl Neg for &Dim {
    type Output = Dim;

    fn neg(self) -> Dim {
        self * &Dim::from(-1_i64)
    }
}

impl Sub for &Dim {
    type Output = Dim;

    fn sub(self, other: &Dim) -> Dim {
        self + &-other
    }
}

macro_rules! by_value {
    ($($trait:ident $method:ident),*) => {
        $(impl $trait for Dim {
            type Output = Dim;

            fn $method(self, other: Dim) -> Dim {
                (&self).$method(&other)
            }
        })*
    };
}

by_value!(Add add, Sub sub, Mul mul);
