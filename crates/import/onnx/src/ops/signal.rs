//! Fourier transforms, and the windows and filter banks that go with them.
//!
//! A transform is a matmul, so its cost is quadratic in its length. That suits the frames
//! of audio models.

use std::f64::consts::TAU;

use schwann_ir::ops::{BinaryFn, Comparison, UnaryFn};
use schwann_ir::{DType, Dim, Expr};

use super::index::checked;
use super::slice::part;
use super::{axes, dynamic, widen};
use crate::error::{Outcome, ensure};
use crate::node::Node;
use crate::tensor;

/// The factors of the cosines of 0, 1, 2.. times the angle, which goes round once over a window.
pub const HANN: &[f64] = &[0.5, -0.5];
pub const BLACKMAN: &[f64] = &[0.42, -0.5, 0.08];

/// The mel scale is about linear below this many hertz, and logarithmic above.
const MEL_CORNER: f64 = 700.0;

struct Fourier {
    len: Dim,
    is_inverse: bool,
    /// Whether the spectrum, be it the result or the input, lacks the half that mirrors the other.
    is_one_sided: bool,
}

impl Fourier {
    /// Transforms `[.., entries, parts]`, whose parts are a real one and perhaps an imaginary one.
    /// Missing entries count as zeros, and those beyond the length are ignored.
    fn apply<'g>(&self, input: Expr<'g>) -> Expr<'g> {
        let x = widen(input);
        let axis = input.rank().saturating_sub(2);
        let two = Dim::from(2_i64);
        let whole = self.len.clone();
        let half = half_spectrum(&self.len);
        let (read, written) = match (self.is_one_sided, self.is_inverse) {
            (false, _) => (whole.clone(), [whole, two]),
            (true, false) => (whole, [half, two]),
            (true, true) => (half, [whole, Dim::ONE]),
        };
        let read = [read.smaller(&x.dim(axis)), x.dim(axis + 1)];
        let rows = axes::merge(part(x, axis, &Dim::ZERO, &read[0]), axis..axis + 2);
        let mut sums = rows.matmul(self.matrix(x, &read, &written));
        if self.is_inverse {
            sums = sums / x.builder().size(&self.len).cast(x.dtype());
        }
        axes::regroup(sums, axis..axis + 1, &written).cast(input.dtype())
    }

    /// `read` and `written` are the entries and the parts that its rows and its columns stand for.
    fn matrix<'g>(&self, x: Expr<'g>, read: &[Dim; 2], written: &[Dim; 2]) -> Expr<'g> {
        let builder = x.builder();
        let along = |axis, size: &Dim| axes::align(builder.iota(size), axis, 4);
        // The slice requires at most two parts.
        let read_parts = axes::align(
            part(builder.iota(&2_i64.into()), 0, &Dim::ZERO, &read[1]),
            1,
            4,
        );
        let len = builder.size(&self.len);
        let entries = along(0, &read[0]);

        // Angles are whole numbers of steps, so they wrap exactly. A sine is a cosine a quarter
        // turn, `len` steps, on.
        let turn = &self.len * &4_i64.into();
        let cosines = angles(builder.iota(&turn), &turn).unary(UnaryFn::Cos);
        let quarters =
            (along(3, &written[1]) - read_parts) * if self.is_inverse { -1.0 } else { 1.0 };
        let steps = (entries * 4.0 * along(2, &written[0]) + quarters * len)
            .binary(BinaryFn::Rem, builder.size(&turn));
        let mut matrix = cosines.cast(x.dtype()).gather(0, steps);
        if self.is_inverse && self.is_one_sided {
            let has_mirror_image = (entries * 2.0).binary(BinaryFn::Rem, len).cast(DType::Bool);
            matrix = has_mirror_image.select(matrix * 2.0, matrix);
        }
        matrix.reshape(&[Dim::product(read), Dim::product(written)])
    }
}

fn half_spectrum(len: &Dim) -> Dim {
    len.floor_div(&2_i64.into()) + Dim::ONE
}

/// `steps` in radians, where a full turn has `turn` of them.
fn angles<'g>(steps: Expr<'g>, turn: &Dim) -> Expr<'g> {
    steps.cast(DType::F64) * TAU / steps.builder().size(turn).cast(DType::F64)
}

fn optional_size(node: &Node<'_, '_>, index: usize) -> Outcome<Option<Dim>> {
    node.optional_input(index)
        .map(|size| node.bind_dim(size))
        .transpose()
}

/// The axis may be data, so the sizes around it are picked by graph operations. For a constant
/// these fold away.
pub fn dft<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let x = node.input(0)?;
    let builder = node.builder;
    let is_inverse = node.flag("inverse", false)?;
    let is_one_sided = node.flag("onesided", false)?;
    let shape = x.shape();
    ensure!(
        shape.len() >= 2 && x.dtype().is_float(),
        "expected signals of floats, found {}",
        x.ty()
    );
    let default_axis = builder.size(
        &node
            .int("axis", if node.opset < 20 { 1 } else { -2 })?
            .into(),
    );
    let axis = node
        .optional_input(2)
        .map_or(default_axis, |axis| axis.reshape(&[]));
    if let Some(axis) = axis.as_scalar() {
        ensure!(
            axes::resolve(axis as i64, x.rank())? < x.last_axis(),
            "the last axis cannot be transformed"
        );
    }
    let parts = &shape[x.last_axis()];
    let positions = builder.iota(&x.last_axis().into());
    let axis = positions.gather(0, checked(axis, &x.rank().into()));
    let around = dynamic::around_axis(node, x, axis)?;
    let entries = around.dim(1);

    let natural_len = if is_inverse && is_one_sided {
        (&entries - &Dim::ONE) * 2_i64.into()
    } else {
        entries.clone()
    };
    let fourier = Fourier {
        len: optional_size(node, 1)?.unwrap_or(natural_len),
        is_inverse,
        is_one_sided,
    };
    let signals = axes::regroup(
        around,
        2..3,
        &[around.dim(2).floor_div(parts), parts.clone()],
    )
    .move_axis(1, 2);
    let spectra = fourier.apply(signals).move_axis(2, 1);
    let sizes = builder.sizes(&shape[..x.last_axis()]);
    let new_sizes = positions
        .compare(Comparison::Equal, axis)
        .select(builder.size(&spectra.dim(1)), sizes);
    Ok(axes::regroup(spectra, 0..3, &node.bind_dims(new_sizes)?))
}

pub fn stft<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let signal = node.input(0)?;
    let window = node.optional_input(2);
    let builder = node.builder;
    // PyTorch leaves out the axis of parts.
    let signal = if signal.rank() == 2 {
        signal.unsqueeze(2)
    } else {
        signal
    };
    ensure!(
        signal.rank() == 3 && signal.dtype().is_float(),
        "expected signals of floats, found {}",
        signal.ty()
    );
    let step = node.bind_dim(node.input(1)?)?;
    let len = optional_size(node, 3)?
        .or(window.map(|window| window.dim(0)))
        .unwrap_or_else(|| signal.dim(1));

    let mut frames = match (len.as_size(), step.as_size()) {
        (Some(len), Some(step)) => signal.windows(1, len, step, 1).transpose_matrix(),
        _ => {
            let last_start = &signal.dim(1) - &len;
            // The slice requires a frame to fit, and the division by the step fails if that is 0.
            let within = part(builder.iota(&signal.dim(1)), 0, &Dim::ZERO, &len);
            let count =
                node.bind_dim(builder.sizes(&[last_start]) / builder.size(&step))? + Dim::ONE;
            signal.gather(
                1,
                (builder.iota(&count) * builder.size(&step)).unsqueeze(1) + within,
            )
        }
    };
    if let Some(window) = window {
        frames = frames * window.reshape(&[len.clone(), Dim::ONE]);
    }
    Ok(Fourier {
        len,
        is_inverse: false,
        is_one_sided: node.flag("onesided", true)?,
    }
    .apply(frames))
}

fn output_type(node: &Node<'_, '_>) -> Outcome<DType> {
    tensor::dtype(node.int("output_datatype", 1)?)
}

pub fn window<'g>(node: &Node<'_, 'g>, factors: &[f64]) -> Outcome<Expr<'g>> {
    let len = node.bind_dim(node.input(0)?)?;
    let turn = if node.flag("periodic", true)? {
        len.clone()
    } else {
        &len - &Dim::ONE
    };
    let angles = angles(node.builder.iota(&len), &turn);
    let sum = factors
        .iter()
        .enumerate()
        .fold(angles.scalar(0.0), |sum, (multiple, &factor)| {
            sum + (angles * multiple as f64).unary(UnaryFn::Cos) * factor
        });
    Ok(sum.cast(output_type(node)?))
}

pub fn hamming_window<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let [alpha, beta] = if node.opset < 29 {
        [25.0 / 46.0, 21.0 / 46.0]
    } else {
        [0.54, 0.46]
    };
    window(
        node,
        &[node.float("alpha", alpha)?, -node.float("beta", beta)?],
    )
}

/// Triangles whose corners are evenly spaced in mels, and then rounded down to bins of the
/// spectrum.
pub fn mel_weights<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let bands = node.bind_dim(node.input(0)?)?;
    let len = node.bind_dim(node.input(1)?)?;
    let real = |index| {
        node.input(index)
            .map(|input| input.reshape(&[]).cast(DType::F64))
    };
    let counting = |len: &Dim| node.builder.iota(len).cast(DType::F64);
    let mels = |index| real(index).map(|hertz| (hertz / MEL_CORNER + 1.0).unary(UnaryFn::Log));
    let lowest = mels(3)?;
    let highest = mels(4)?;

    let spaced =
        counting(&(&bands + &2_i64.into())) * (highest - lowest) / (real(0)? + 2.0) + lowest;
    let hertz = (spaced.unary(UnaryFn::Exp) - 1.0) * MEL_CORNER;
    let corners = (hertz * (real(1)? + 1.0) / real(2)?).unary(UnaryFn::Floor);
    let [left, peak, right] = [0_i64, 1, 2].map(|first| part(corners, 0, &first.into(), &bands));
    let past_peak = counting(&half_spectrum(&len)).unsqueeze(1) - peak;
    let one = peak.scalar(1.0);
    let drop = (past_peak / (right - peak).max(one)).max(-past_peak / (peak - left).max(one));
    Ok((one - drop).max(one.scalar(0.0)).cast(output_type(node)?))
}
