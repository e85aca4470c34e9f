//! Rounds a model's weights as a [`QuantizationPlan`] says.
//!
//! A *band* is as many rows of a weight as a vector has lanes. They are rounded side by side, so the
//! whole weight never exists as `f32`. `band` reads and writes them, `grid` finds each block's scale,
//! `factors` fits a rotation to its input, and `feedback` makes up for rounding errors.

mod band;
mod factors;
mod feedback;
mod grid;

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};

use band::Rounder;
use feedback::Feedback;
use half::bf16;
use schwann_compiler::{Blocks, InputStatistics, QuantizationPlan};
use schwann_ir::{DType, Graph, Name, Tensor};
use schwann_runtime::{Machine, for_each};

use crate::Isa;
use crate::simd::dispatch;

/// What the weights of a rotation are rounded with.
struct Basis {
    /// The factor of each channel of the input.
    factors: Vec<f32>,
    /// One for each window of channels, or none.
    feedback: Vec<Feedback>,
}

/// Converts the `weights` that `plan` names, and returns `graph` reading them so. `statistics` must
/// have an entry for each of its rotations. A weight that would not stay finite is left as it is.
pub fn quantize_weights(
    graph: &Graph,
    weights: &mut BTreeMap<Name, Tensor>,
    mut plan: QuantizationPlan,
    mut statistics: BTreeMap<Name, InputStatistics>,
    machine: Machine,
) -> Graph {
    let mut by_rotation = BTreeMap::<Option<Name>, Vec<Name>>::new();
    for (name, planned) in &plan.weights {
        let sharers = by_rotation.entry(planned.rotation.clone()).or_default();
        sharers.push(name.clone());
    }
    for (rotation, names) in by_rotation {
        let basis = rotation.map(|name| {
            let rotation = &plan.rotations[&name];
            let measured = statistics.remove(&name).expect("its input was measured");
            let matrix = |name: &Name| Some((&weights[name], plan.weights[name].blocks?));
            let matrices = Vec::from_iter(names.iter().filter_map(matrix));
            let factors = factors::fit(&matrices, &measured.squares, machine);
            let feedback = Feedback::of_windows(rotation, measured, &factors, machine);
            let stored = Tensor::new(&rotation.shape(), factors.clone());
            weights.insert(name, stored.expect("each channel has a factor"));
            Basis { factors, feedback }
        });
        for name in names {
            let weight = &weights[&name];
            let planned = &plan.weights[&name];
            let rounded = match planned.blocks {
                Some(blocks) => to_blocks(weight, blocks, basis.as_ref(), machine),
                None => to_bf16(weight).map(|rounded| vec![rounded]),
            };
            schwann_os::release(weight.bytes());
            let Some(rounded) = rounded else {
                plan.weights.remove(&name);
                continue;
            };
            for (part, tensor) in planned.parts.iter().zip(rounded) {
                weights.insert(part.name.clone(), tensor.off_heap());
            }
        }
    }
    plan.apply(graph)
}

/// `weight` as `bfloat16`. `None` if it is not `f32`, or if a finite value would become infinite.
fn to_bf16(weight: &Tensor) -> Option<Tensor> {
    let values = (weight.dtype() == DType::F32).then(|| weight.bytes().as_chunks().0)?;
    let round = |&bytes| {
        let value = f32::from_le_bytes(bytes);
        Some(bf16::from_f32(value)).filter(|rounded| rounded.is_finite() == value.is_finite())
    };
    let rounded = values.iter().map(round).collect::<Option<Vec<_>>>()?;
    Tensor::new(weight.shape(), rounded).ok()
}

/// The codes and the scales of `weight`. `None` unless all values are finite.
fn to_blocks(
    weight: &Tensor,
    blocks: Blocks,
    basis: Option<&Basis>,
    machine: Machine,
) -> Option<Vec<Tensor>> {
    let isa = Isa::of(machine);
    let band_rows = isa.target().lanes();
    let shape @ [rows, row_blocks, block_bytes] = blocks.shape();
    let mut codes = vec![0; rows * row_blocks * block_bytes];
    let mut scales = vec![bf16::ZERO; rows * row_blocks];
    let bands = codes
        .chunks_mut(band_rows * row_blocks * block_bytes)
        .zip(scales.chunks_mut(band_rows * row_blocks));
    let rounder = Rounder::new(weight, blocks, basis);
    let is_finite = AtomicBool::new(true);
    for_each(
        machine.threads,
        bands.enumerate(),
        |(band, (codes, scales))| {
            if !dispatch!(isa, |simd| rounder.round(
                simd,
                band * band_rows,
                codes,
                scales
            )) {
                is_finite.store(false, Ordering::Relaxed);
            }
        },
    );
    let parts = [Tensor::new(&shape, codes), Tensor::new(&shape[..2], scales)];
    let parts = parts.map(|part| part.expect("it has its shape"));
    is_finite.into_inner().then(|| parts.into())
}
