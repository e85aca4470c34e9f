//! Steps that take several launches, which pass their results on in scratch memory.

use schwann_ir::{Dim, Type};
use schwann_plan::{Compute, View};

use super::attention::Flash;
use super::{Shader, SizeLimit, Target, scan, shaders, sort};

/// One way to compute a step.
pub struct Variant {
    /// The name in profiles.
    pub name: String,
    /// The sizes that the variant is restricted to, if any.
    pub limit: Option<SizeLimit>,
    /// The arithmetic in its matmuls.
    pub multiply_adds: Dim,
    /// The launches, in order. At some sizes a pass has no workgroups, and is left out.
    pub passes: Vec<Shader>,
}

/// Gives a dense view of a new buffer, which lives only while one variant runs.
pub type Scratch<'a> = &'a mut dyn FnMut(&Type) -> View;

impl From<Shader> for Variant {
    fn from(shader: Shader) -> Self {
        Self::of_passes(vec![shader])
    }
}

impl Variant {
    /// The variant with the name and the limit of the last of its `passes`.
    pub(super) fn of_passes(passes: Vec<Shader>) -> Self {
        let last = passes.last().expect("a variant has a pass");
        Self {
            name: last.name.clone(),
            limit: last.limit.clone(),
            multiply_adds: passes
                .iter()
                .fold(Dim::ZERO, |sum, pass| &sum + &pass.multiply_adds),
            passes,
        }
    }
}

/// The ways to do `compute` on `operands`. A run takes the first that suits its sizes; the last
/// suits all.
pub fn variants(
    target: Target,
    compute: &Compute,
    operands: &[View],
    scratch: Scratch,
) -> Vec<Variant> {
    match compute {
        &Compute::ArgSort { descending } => sort::variants(target, descending, operands, scratch),
        &Compute::Scan(reduction) => scan::variants(target, reduction, operands, scratch),
        Compute::Attention(attention) => Flash::new(target, attention, operands).variants(scratch),
        _ => {
            let all = shaders(target, compute, operands);
            all.into_iter().map(Variant::from).collect()
        }
    }
}

/// The variants for rows of length `len`: `short` up to the length `max`, and `long` beyond it.
pub(super) fn by_length(
    len: &Dim,
    max: usize,
    short: impl FnOnce() -> Shader,
    long: impl FnOnce() -> Vec<Shader>,
) -> Vec<Variant> {
    match len.as_size() {
        Some(len) if len <= max => vec![short().into()],
        Some(_) => vec![Variant::of_passes(long())],
        None => vec![
            short().limited(len.clone(), max.into()).into(),
            Variant::of_passes(long()),
        ],
    }
}
