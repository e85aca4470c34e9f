//! Memory planning: lays the temporaries of a binding out in one workspace, so that those which are
//! never alive together share memory.

use schwann_plan::{Segment, Storage};

use crate::arena::{Arena, pack};
use crate::binding::{BoundBuffer, Call};
use crate::memory::ALIGNMENT;

/// Gives each temporary an offset, and returns the bytes that they need together.
pub(crate) fn place_temporaries(
    segment: &Segment,
    calls: &[Call],
    buffers: &mut [BoundBuffer],
) -> Option<usize> {
    /// A run that needs so much takes far longer than placing its buffers with more care.
    const LARGE: usize = 128 << 20;
    const MOST_REPACKED: usize = 1 << 13;
    let mut len = place_in_order(segment, calls, buffers)?;
    if len > LARGE && len < usize::MAX / MOST_REPACKED && buffers.len() <= MOST_REPACKED {
        len = repack(buffers, len);
    }
    // No call touches the remaining temporaries.
    for (declared, buffer) in segment.buffers.iter().zip(buffers) {
        if declared.storage == Storage::Temporary {
            buffer.offset.get_or_insert(0);
        }
    }
    Some(len)
}

/// Allocates each temporary at its first use, and frees it after its last.
fn place_in_order(segment: &Segment, calls: &[Call], buffers: &mut [BoundBuffer]) -> Option<usize> {
    let temporaries = |call: &Call| {
        let used = call.operands.clone().into_iter().map(|(buffer, _)| buffer);
        used.filter(|&buffer| segment.buffers[buffer].storage == Storage::Temporary)
    };
    let mut last_use = vec![None; buffers.len()];
    for (index, call) in calls.iter().enumerate() {
        for buffer in temporaries(call) {
            last_use[buffer] = Some(index);
        }
    }
    let mut arena = Arena::default();
    for (index, call) in calls.iter().enumerate() {
        for buffer in temporaries(call) {
            if buffers[buffer].offset.is_none() {
                buffers[buffer].offset = Some(arena.allocate(aligned_len(&buffers[buffer]))?);
                buffers[buffer].life = index..last_use[buffer]? + 1;
            }
        }
        for buffer in temporaries(call) {
            if last_use[buffer].take_if(|last| *last == index).is_some() {
                let start = buffers[buffer].offset?;
                arena.release(start..start + aligned_len(&buffers[buffer]));
            }
        }
    }
    Some(arena.len)
}

/// Places the temporaries again, the largest first, if that needs fewer than `len` bytes. Returns
/// the bytes that they need now.
fn repack(buffers: &mut [BoundBuffer], len: usize) -> usize {
    let mut placed: Vec<_> = buffers
        .iter_mut()
        .filter(|own| own.offset.is_some())
        .collect();
    let lives = placed
        .iter()
        .map(|own| (aligned_len(own), own.life.clone()));
    let (offsets, packed_len) = pack(&lives.collect::<Vec<_>>());
    if packed_len >= len {
        return len;
    }
    for (buffer, offset) in placed.iter_mut().zip(offsets) {
        buffer.offset = Some(offset);
    }
    packed_len
}

fn aligned_len(buffer: &BoundBuffer) -> usize {
    buffer.bytes.next_multiple_of(ALIGNMENT)
}
