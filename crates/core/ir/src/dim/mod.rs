//! Symbolic dims: integer polynomials over symbols, floor division, min, max and broadcast.
//!
//! A [`Dim`] is always in a normal form, so `==` means "provably equal". Sizes that differ in form
//! may still be equal at run time; a [`Requirement`](crate::Requirement) says that they must be.

mod arithmetic;
mod print;

use std::fmt;
use std::sync::Arc;

use crate::text::Word;

/// The largest value of a symbol. Exporters write this number, or a larger one, for "to the end".
pub const MAX_SIZE: i64 = i32::MAX as i64;

/// A size that is known only at run time, between 0 and [`MAX_SIZE`].
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Symbol(Arc<str>);

impl Symbol {
    /// The symbol of this name.
    pub fn new(name: &str) -> Self {
        Self(name.into())
    }

    /// Its name.
    pub fn name(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for Symbol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Word(&self.0).fmt(f)
    }
}

/// The values of symbols in one run. A model has a handful, so a list beats a map.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Sizes(smallvec::SmallVec<[(Symbol, i64); 8]>);

impl Sizes {
    /// The value of `symbol`, if it is bound.
    pub fn get(&self, symbol: &Symbol) -> Option<i64> {
        self.0
            .iter()
            .find(|(bound, _)| bound == symbol)
            .map(|&(_, value)| value)
    }

    /// Binds `symbol`, replacing an earlier value.
    pub fn set(&mut self, symbol: &Symbol, value: i64) {
        match self.0.iter_mut().find(|(bound, _)| bound == symbol) {
            Some(entry) => entry.1 = value,
            None => self.0.push((symbol.clone(), value)),
        }
    }

    /// Unbinds `symbol`.
    pub fn forget(&mut self, symbol: &Symbol) {
        self.0.retain(|(bound, _)| bound != symbol);
    }

    /// Binds the free symbols that stand alone in `dims` to `shape`, and says whether the two then
    /// agree.
    pub fn unify(&mut self, dims: &[Dim], shape: &[usize]) -> bool {
        dims.len() == shape.len()
            && dims
                .iter()
                .zip(shape)
                .all(|(dim, &size)| match dim.as_symbol() {
                    Some(symbol) if self.get(symbol).is_none() => {
                        self.set(symbol, size as i64);
                        size as u64 <= MAX_SIZE as u64
                    }
                    _ => dim.eval(self) == Some(size as i64),
                })
    }
}

/// An integer that may depend on symbols.
#[derive(Clone, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Dim {
    /// Sorted by [`Term::order`], with no zero coefficient. `None` for a constant, which must not
    /// allocate.
    terms: Option<Arc<[Term]>>,
    constant: i64,
}

#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
struct Term {
    /// Sorted factors.
    atoms: Vec<Atom>,
    coefficient: i64,
}

#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
enum Atom {
    Symbol(Symbol),
    FloorDiv(Dim, Dim),
    /// At least two sorted, distinct candidates.
    Choice(Choice, Vec<Dim>),
}

/// An associative, commutative and idempotent way to pick one of several sizes.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
enum Choice {
    Min,
    Max,
    /// The candidate that is not 1.
    Broadcast,
}

impl Choice {
    fn pick(self, a: i64, b: i64) -> i64 {
        match self {
            Self::Min => a.min(b),
            Self::Broadcast if a == 1 => b,
            Self::Broadcast if b == 1 => a,
            Self::Max | Self::Broadcast => a.max(b),
        }
    }

    /// Whether `b` can never change the pick once `a` is a candidate.
    fn absorbs(self, a: &Dim, b: &Dim) -> bool {
        match self {
            Self::Min => a.is_at_most(b),
            Self::Max => b.is_at_most(a),
            Self::Broadcast => a == b || b.is(1),
        }
    }
}

impl Term {
    /// A monomial order: multiplying two terms by a third keeps their order, as long division
    /// needs.
    fn order(&self) -> (usize, &[Atom]) {
        (self.atoms.len(), &self.atoms)
    }

    /// An interval that holds every value of the term.
    fn bounds(&self) -> (i128, i128) {
        let mut low = i128::from(self.coefficient);
        let mut high = low;
        for atom in &self.atoms {
            let (atom_low, atom_high) = atom.bounds();
            let corners = [
                low.saturating_mul(atom_low),
                low.saturating_mul(atom_high),
                high.saturating_mul(atom_low),
                high.saturating_mul(atom_high),
            ];
            low = corners.into_iter().fold(i128::MAX, i128::min);
            high = corners.into_iter().fold(i128::MIN, i128::max);
        }
        (low, high)
    }

    fn divide(&self, divisor: &Term) -> Option<Term> {
        let mut atoms = self.atoms.clone();
        for atom in &divisor.atoms {
            atoms.remove(atoms.iter().position(|own| own == atom)?);
        }
        (self.coefficient.checked_rem(divisor.coefficient)? == 0).then(|| Term {
            atoms,
            coefficient: self.coefficient / divisor.coefficient,
        })
    }
}

impl Dim {
    /// The size 0.
    pub const ZERO: Dim = Dim {
        terms: None,
        constant: 0,
    };
    /// The size 1.
    pub const ONE: Dim = Dim {
        terms: None,
        constant: 1,
    };

    /// The symbol of this name.
    pub fn symbol(name: &str) -> Self {
        Symbol::new(name).into()
    }

    /// The value, if no symbol is involved.
    pub fn as_const(&self) -> Option<i64> {
        self.terms.is_none().then_some(self.constant)
    }

    /// The value, if it is a constant that can be a size.
    pub fn as_size(&self) -> Option<usize> {
        self.as_const()
            .and_then(|value| usize::try_from(value).ok())
    }

    /// Whether this is the constant `value`.
    pub fn is(&self, value: i64) -> bool {
        self.as_const() == Some(value)
    }

    /// The symbol, if the size is a bare symbol.
    pub fn as_symbol(&self) -> Option<&Symbol> {
        match self.as_atom()? {
            Atom::Symbol(symbol) => Some(symbol),
            _ => None,
        }
    }

    /// Whether this is one symbol, division or choice, which [`Dim::replace`] can stand for.
    pub fn is_atom(&self) -> bool {
        self.as_atom().is_some()
    }

    /// The sizes that were broadcast together to give this one; just itself if it is not such a
    /// result.
    pub fn broadcast_sources(&self) -> &[Dim] {
        self.candidates(Choice::Broadcast)
    }

    /// The product of `dims`.
    pub fn product<'a>(dims: impl IntoIterator<Item = &'a Dim>) -> Dim {
        dims.into_iter()
            .fold(Dim::ONE, |product, dim| &product * dim)
    }

    /// The smaller of the two.
    pub fn smaller(&self, other: &Dim) -> Dim {
        Self::choose(Choice::Min, [self, other])
    }

    /// The larger of the two.
    pub fn larger(&self, other: &Dim) -> Dim {
        Self::choose(Choice::Max, [self, other])
    }

    /// The size that the two broadcast to, provided that they do.
    pub fn broadcast(&self, other: &Dim) -> Dim {
        // A constant other than 1 is the only result that can satisfy both.
        match [self, other]
            .into_iter()
            .find(|dim| dim.as_const().is_some_and(|value| value != 1))
        {
            Some(constant) => constant.clone(),
            None => Self::choose(Choice::Broadcast, [self, other]),
        }
    }

    /// Division that rounds down. Where the divisor is zero the result is some number, never a
    /// fault.
    pub fn floor_div(&self, divisor: &Dim) -> Dim {
        if let Some(quotient) = self.exact_div(divisor) {
            return quotient;
        }
        match (self.as_const(), divisor.as_const()) {
            (Some(a), Some(b)) => floor_div(a, b).into(),
            (None, Some(b)) if b > 0 => self.floor_div_by(b),
            _ => Atom::FloorDiv(self.clone(), divisor.clone()).into(),
        }
    }

    /// The quotient, if `divisor` divides this as a polynomial.
    pub fn exact_div(&self, divisor: &Dim) -> Option<Dim> {
        /// Far above the terms of any real size; it ends the loop when coefficients saturate.
        const MAX_STEPS: usize = 64;
        let leading = divisor.all_terms().last()?;
        let mut quotient = Dim::ZERO;
        let mut rest = self.clone();
        for _ in 0..MAX_STEPS {
            let Some(top) = rest.all_terms().last() else {
                return Some(quotient);
            };
            let part = Dim::from_terms([top.divide(&leading)?]);
            rest = &rest - &(&part * divisor);
            quotient = &quotient + &part;
        }
        None
    }

    /// Whether this is provably no greater than `other`.
    pub fn is_at_most(&self, other: &Dim) -> bool {
        (other - self).bounds().0 >= 0
    }

    /// The value under `sizes`; `None` if a symbol is unbound or the arithmetic overflows.
    pub fn eval(&self, sizes: &Sizes) -> Option<i64> {
        self.terms().iter().try_fold(self.constant, |sum, term| {
            let product = term
                .atoms
                .iter()
                .try_fold(term.coefficient, |product, atom| {
                    product.checked_mul(atom.eval(sizes)?)
                });
            sum.checked_add(product?)
        })
    }

    /// Rewrites the atoms for which `replacement` has an answer, innermost first.
    pub fn replace(&self, replacement: &impl Fn(&Dim) -> Option<Dim>) -> Dim {
        let replace_atom = |atom: &Atom| {
            let rebuilt = match atom {
                Atom::Symbol(_) => atom.clone().into(),
                Atom::FloorDiv(a, b) => a.replace(replacement).floor_div(&b.replace(replacement)),
                Atom::Choice(choice, dims) => {
                    let dims = dims.iter().map(|dim| dim.replace(replacement));
                    let pair = |a: Dim, b: Dim| match choice {
                        Choice::Broadcast => a.broadcast(&b),
                        _ => Self::choose(*choice, [&a, &b]),
                    };
                    dims.reduce(pair).unwrap_or_default()
                }
            };
            replacement(&rebuilt).unwrap_or(rebuilt)
        };
        let mut sum = Dim::from(self.constant);
        for term in self.terms() {
            let mut product = Dim::from(term.coefficient);
            for atom in &term.atoms {
                product = product * replace_atom(atom);
            }
            sum = sum + product;
        }
        sum
    }

    /// The number of symbols and function calls in the expression.
    pub fn complexity(&self) -> usize {
        let inside = |atom: &Atom| match atom {
            Atom::Symbol(_) => 0,
            Atom::FloorDiv(a, b) => a.complexity() + b.complexity(),
            Atom::Choice(_, dims) => dims.iter().map(Dim::complexity).sum(),
        };
        self.terms()
            .iter()
            .flat_map(|term| &term.atoms)
            .map(|atom| 1 + inside(atom))
            .sum()
    }

    /// How deeply the function calls in the expression nest.
    pub(crate) fn depth(&self) -> usize {
        let depth = |atom: &Atom| match atom {
            Atom::Symbol(_) => 0,
            Atom::FloorDiv(a, b) => 1 + a.depth().max(b.depth()),
            Atom::Choice(_, dims) => 1 + dims.iter().map(Dim::depth).max().unwrap_or(0),
        };
        self.terms()
            .iter()
            .flat_map(|term| &term.atoms)
            .map(depth)
            .max()
            .unwrap_or(0)
    }

    /// The number of terms in the polynomial.
    pub(crate) fn term_count(&self) -> usize {
        (self.terms().len() + usize::from(self.constant != 0)).max(1)
    }

    /// The sum of the absolute values of the constant and the coefficients.
    pub(crate) fn magnitude(&self) -> u64 {
        let coefficients = self
            .terms()
            .iter()
            .map(|term| term.coefficient.unsigned_abs());
        coefficients.fold(self.constant.unsigned_abs(), u64::saturating_add)
    }

    /// The symbols in this size, with repeats.
    pub fn symbols(&self) -> Vec<&Symbol> {
        let atoms = self.terms().iter().flat_map(|term| &term.atoms);
        atoms
            .flat_map(|atom| match atom {
                Atom::Symbol(symbol) => vec![symbol],
                Atom::FloorDiv(a, b) => [a.symbols(), b.symbols()].concat(),
                Atom::Choice(_, dims) => dims.iter().flat_map(Dim::symbols).collect(),
            })
            .collect()
    }

    fn terms(&self) -> &[Term] {
        self.terms.as_deref().unwrap_or_default()
    }

    /// The terms in ascending order, the constant among them.
    fn all_terms(&self) -> impl Iterator<Item = Term> {
        let constant = (self.constant != 0).then(|| Term {
            atoms: Vec::new(),
            coefficient: self.constant,
        });
        constant.into_iter().chain(self.terms().iter().cloned())
    }

    fn from_terms(terms: impl IntoIterator<Item = Term>) -> Dim {
        let mut terms: Vec<Term> = terms.into_iter().collect();
        terms.sort_by(|a, b| a.order().cmp(&b.order()));
        terms.dedup_by(|next, kept| {
            let alike = next.atoms == kept.atoms;
            if alike {
                kept.coefficient = kept.coefficient.saturating_add(next.coefficient);
            }
            alike
        });
        let constant = terms
            .first()
            .filter(|term| term.atoms.is_empty())
            .map_or(0, |term| term.coefficient);
        terms.retain(|term| term.coefficient != 0 && !term.atoms.is_empty());
        Dim {
            terms: (!terms.is_empty()).then(|| terms.into()),
            constant,
        }
    }

    fn as_atom(&self) -> Option<&Atom> {
        match (self.terms(), self.constant) {
            (
                [
                    Term {
                        atoms,
                        coefficient: 1,
                    },
                ],
                0,
            ) if atoms.len() == 1 => atoms.first(),
            _ => None,
        }
    }

    fn candidates(&self, choice: Choice) -> &[Dim] {
        match self.as_atom() {
            Some(Atom::Choice(own, dims)) if *own == choice => dims,
            _ => std::slice::from_ref(self),
        }
    }

    fn choose(choice: Choice, pair: [&Dim; 2]) -> Dim {
        let [left, right] = pair.map(|dim| dim.candidates(choice));
        let (more, fewer) = if left.len() >= right.len() {
            (left, right)
        } else {
            (right, left)
        };
        // The candidates of one side are in normal form already: none absorbs another.
        let mut kept = more.to_vec();
        for dim in fewer {
            if !kept.iter().any(|other| choice.absorbs(other, dim)) {
                kept.retain(|other| !choice.absorbs(dim, other));
                kept.push(dim.clone());
            }
        }
        kept.sort();
        if kept.len() == 1 {
            kept.remove(0)
        } else {
            Atom::Choice(choice, kept).into()
        }
    }

    /// Floor division by a positive constant, taking out of the division all that it divides.
    fn floor_div_by(&self, divisor: i64) -> Dim {
        let (whole, parts): (Vec<Term>, Vec<Term>) = self
            .terms()
            .iter()
            .cloned()
            .partition(|term| term.coefficient % divisor == 0);
        let whole = whole.into_iter().map(|term| Term {
            coefficient: term.coefficient / divisor,
            ..term
        });
        let quotient = Dim::from_terms(whole) + Dim::from(self.constant.div_euclid(divisor));
        let rest = Dim::from_terms(parts);
        let offset = Dim::from(self.constant.rem_euclid(divisor));
        match rest.as_atom() {
            // Strided layers nest divisions; flat ones stay short and compare equal.
            Some(Atom::FloorDiv(inner, by)) if by.as_const().is_some_and(|by| by > 0) => {
                quotient + (inner + &(&offset * by)).floor_div(&(by * &divisor.into()))
            }
            _ if rest.is(0) => quotient,
            _ => quotient + Dim::from(Atom::FloorDiv(rest + offset, divisor.into())),
        }
    }

    /// An interval that holds every value.
    fn bounds(&self) -> (i128, i128) {
        let mut low = i128::from(self.constant);
        let mut high = low;
        for term in self.terms() {
            let (term_low, term_high) = term.bounds();
            low = low.saturating_add(term_low);
            high = high.saturating_add(term_high);
        }
        (low, high)
    }
}

fn floor_div(a: i64, b: i64) -> i64 {
    let Some(truncated) = a.checked_div(b) else {
        return 0;
    };
    truncated - i64::from(a % b != 0 && (a < 0) != (b < 0))
}

impl Atom {
    fn eval(&self, sizes: &Sizes) -> Option<i64> {
        match self {
            Self::Symbol(symbol) => sizes.get(symbol),
            Self::FloorDiv(a, b) => Some(floor_div(a.eval(sizes)?, b.eval(sizes)?)),
            Self::Choice(choice, dims) => dims
                .iter()
                .map(|dim| dim.eval(sizes))
                .reduce(|a, b| Some(choice.pick(a?, b?)))?,
        }
    }

    fn bounds(&self) -> (i128, i128) {
        match self {
            Self::Symbol(_) => (0, MAX_SIZE.into()),
            Self::FloorDiv(a, b) => {
                let (low, high) = a.bounds();
                match b.as_const().map(i128::from) {
                    Some(by) if by > 0 => (low.div_euclid(by), high.div_euclid(by)),
                    _ if low >= 0 && b.bounds().0 >= 0 => (0, high),
                    _ => (i64::MIN.into(), i64::MAX.into()),
                }
            }
            Self::Choice(choice, dims) => {
                let merge = |a: (i128, i128), b: (i128, i128)| match choice {
                    Choice::Min => (a.0.min(b.0), a.1.min(b.1)),
                    Choice::Max => (a.0.max(b.0), a.1.max(b.1)),
                    Choice::Broadcast => (a.0.min(b.0), a.1.max(b.1)),
                };
                dims.iter()
                    .map(Dim::bounds)
                    .reduce(merge)
                    .unwrap_or_default()
            }
        }
    }
}

impl From<i64> for Dim {
    fn from(constant: i64) -> Self {
        Self {
            terms: None,
            constant,
        }
    }
}

impl From<usize> for Dim {
    fn from(size: usize) -> Self {
        i64::try_from(size).unwrap_or(i64::MAX).into()
    }
}

impl From<Symbol> for Dim {
    fn from(symbol: Symbol) -> Self {
        Atom::Symbol(symbol).into()
    }
}

impl From<Atom> for Dim {
    fn from(atom: Atom) -> Self {
        Self {
            terms: Some(
                [Term {
                    atoms: vec![atom],
                    coefficient: 1,
                }]
                .into(),
            ),
            constant: 0,
        }
    }
}
