//! Several vectors as one.

use super::{Vector, operators};

/// `N` vectors that go through each operation together. A long expression is one chain of dependent
/// instructions; interleaving several keeps the pipelines full.
#[derive(Clone, Copy)]
pub(crate) struct Group<V, const N: usize>(pub [V; N]);

/// The group whose member `$i` is `$member`. A closure would not inherit the instruction set.
macro_rules! each {
    ($group:ident, |$i:ident| $member:expr) => {{
        let mut result = $group;
        for $i in 0..N {
            result.0[$i] = $member;
        }
        result
    }};
}

operators!([V: Vector, const N: usize] Group<V, N>, |a, b| {
    add: each!(a, |i| a.0[i] + b.0[i]),
    sub: each!(a, |i| a.0[i] - b.0[i]),
    mul: each!(a, |i| a.0[i] * b.0[i]),
    div: each!(a, |i| a.0[i] / b.0[i])
});

macro_rules! forward {
    ($($method:ident($($argument:ident),*)),*) => {$(
        #[inline(always)]
        fn $method(self, $($argument: Self),*) -> Self {
            each!(self, |i| self.0[i].$method($($argument.0[i]),*))
        }
    )*};
}

impl<V: Vector, const N: usize> Vector for Group<V, N> {
    #[inline(always)]
    fn splat(self, value: f32) -> Self {
        Self([self.0[0].splat(value); N])
    }

    forward!(
        mul_add(factor, addend),
        at_least(floor),
        at_most(ceiling),
        or_nan_of(other),
        abs(),
        sqrt(),
        floor(),
        if_less(limit, then, otherwise),
        scale(exponent),
        round(),
        round_to_integers(),
        integers_as_floats(),
        add_integers(other),
        join_halves(upper)
    );
}
