//! Lets buffers that are never alive together share memory.
//!
//! wgpu does not let a step read one part of a buffer while it writes another, so there is no
//! single block, as on the CPU. The slots do not depend on the sizes, so bindings outlast a change
//! of shape.

use schwann_ir::{Dim, Sizes, Type};
use schwann_plan::{Segment, Storage};

/// A buffer in which the passes of one step leave results for each other.
pub(crate) struct Scratch {
    pub step: usize,
    pub ty: Type,
}

/// The size of a buffer. The indices of `scratch` follow those of the segment's own buffers.
pub(crate) fn bytes_of(segment: &Segment, scratch: &[Scratch], buffer: usize) -> Dim {
    match buffer.checked_sub(segment.buffers.len()) {
        Some(own) => scratch[own].ty.count() * scratch[own].ty.dtype.size().into(),
        None => segment.buffers[buffer].bytes(),
    }
}

/// The slot of each input, output and temporary of `segment`, and then of each of `scratch`.
pub(crate) fn assign(segment: &Segment, scratch: &[Scratch]) -> Vec<Option<usize>> {
    /// The value assumed for a symbolic size. A wrong guess only costs memory.
    const TYPICAL: i64 = 61;
    let typical_len = |buffer: usize| {
        let bytes = bytes_of(segment, scratch, buffer);
        let mut sizes = Sizes::default();
        for symbol in bytes.symbols() {
            sizes.set(symbol, TYPICAL);
        }
        bytes.eval(&sizes).unwrap_or(i64::MAX).max(1) as f64
    };
    // The first and the last step that use each buffer.
    let mut lifetimes: Vec<Option<[usize; 2]>> = vec![None; segment.buffers.len()];
    for (index, step) in segment.steps.iter().enumerate() {
        for view in step.operands.iter() {
            lifetimes[view.buffer].get_or_insert([index; 2])[1] = index;
        }
    }
    let lifetimes = segment
        .buffers
        .iter()
        .zip(lifetimes)
        .enumerate()
        .filter_map(|(index, (buffer, life))| {
            let [first, last] = life.unwrap_or([0; 2]);
            match buffer.storage {
                Storage::Input(_) => Some((0, last, index)),
                Storage::Output(_) => Some((first, usize::MAX, index)),
                Storage::Temporary => Some((first, last, index)),
                _ => None,
            }
        });
    let mut lifetimes: Vec<_> = lifetimes.collect();
    for (own, buffer) in scratch.iter().zip(segment.buffers.len()..) {
        lifetimes.push((own.step, own.step, buffer));
    }
    lifetimes.sort_unstable();

    // For each slot, its typical size and the last step that uses it.
    let mut slots = Vec::<(f64, usize)>::new();
    let mut assigned = vec![None; segment.buffers.len() + scratch.len()];
    for (first, last, buffer) in lifetimes {
        let len = typical_len(buffer);
        // Growing a slot beats adding one, and a small buffer must not take a slot that a large one
        // will need.
        let misfit = |slot: &usize| (slots[*slot].0 / len).ln().abs();
        let free =
            (0..slots.len()).filter(|slot| slots[*slot].1 < first && slots[*slot].0 < 16.0 * len);
        let slot = free
            .min_by(|a, b| misfit(a).total_cmp(&misfit(b)))
            .unwrap_or(slots.len());
        slots.resize(slots.len().max(slot + 1), (len, last));
        slots[slot] = (slots[slot].0.max(len), last);
        assigned[buffer] = Some(slot);
    }
    assigned
}
