//! Writes the updates of a graph's variables into their own memory.
//!
//! An update is lowered like any output. Where the old value is no longer needed by then, it is
//! computed straight into its variable, so a step of training holds its weights once and copies
//! none.

use std::collections::{HashMap, HashSet};

use schwann_ir::{Type, Value};

use crate::{Buffer, Routine, Segment, Step, Storage, View};

/// The next value of some state.
pub(crate) struct Update {
    /// As in [`Storage::State`].
    pub state: usize,
    pub value: Value,
    pub ty: Type,
}

/// The last `segment` of a program, changed to make the `updates`. The values that are `given_out`
/// stay outputs.
pub(crate) fn commit(
    mut segment: Segment,
    updates: &[Update],
    given_out: &HashSet<Value>,
) -> Segment {
    let pairs = buffers_of(&mut segment.buffers, updates);
    let Segment {
        side,
        buffers,
        steps,
        ..
    } = &mut segment;
    let mut readers = vec![Vec::new(); buffers.len()];
    let mut writers = vec![Vec::new(); buffers.len()];
    for (index, step) in steps.iter().enumerate() {
        writers[step.operands[0].buffer].push(index);
        for input in step.operands[1..].iter() {
            readers[input.buffer].push(index);
        }
    }
    let changing: HashSet<usize> = pairs.iter().map(|&[state, _]| state).collect();

    // Each step comes after the one whose index it has here.
    let mut turns: Vec<(usize, bool)> = (0..steps.len()).map(|index| (index, false)).collect();
    let mut homes: HashMap<usize, usize> = HashMap::new();
    for (&[state, next], update) in pairs.iter().zip(updates) {
        if buffers[next].storage == Storage::Output(update.value)
            && !given_out.contains(&update.value)
        {
            buffers[next].storage = Storage::Temporary;
        }
        let first = writers[next]
            .first()
            .copied()
            .filter(|_| buffers[next].storage == Storage::Temporary);
        let first = first
            .filter(|&first| !homes.contains_key(&next) && may_overwrite(&steps[first], state));
        let last_other = readers[state]
            .iter()
            .copied()
            .rfind(|&reader| Some(reader) != first);
        let is_free = |writer: usize| {
            let reads_others = steps[writer]
                .operands
                .iter()
                .any(|view| view.buffer != state && changing.contains(&view.buffer));
            writers[next].len() == 1 && readers[next].is_empty() && !reads_others
        };
        match (first, last_other) {
            (Some(first), last) if last.is_none_or(|last| last < first) => {
                _ = homes.insert(next, state)
            }
            (Some(first), Some(last)) if is_free(first) => {
                turns[first] = (last, true);
                homes.insert(next, state);
            }
            _ => {
                let operands = [state, next]
                    .map(|buffer| View::dense(buffer, update.ty.dtype, &update.ty.shape))
                    .into();
                let shape = update.ty.shape.clone();
                let origins = Vec::new();
                let written = writers[next].last().map(|&writer| turns[writer].0);
                turns.push((
                    written.max(readers[state].last().copied()).unwrap_or(0),
                    true,
                ));
                readers[next].push(steps.len());
                steps.push(Step {
                    kernel: Routine::copy(*side),
                    operands,
                    shape,
                    origins,
                });
            }
        }
    }

    for view in steps.iter_mut().flat_map(|step| &mut step.operands) {
        view.buffer = homes.get(&view.buffer).copied().unwrap_or(view.buffer);
    }
    let mut ordered: Vec<_> = turns.into_iter().zip(std::mem::take(steps)).collect();
    ordered.sort_by_key(|&(turn, _)| turn);
    steps.extend(ordered.into_iter().map(|(_, step)| step));
    segment
}

/// For each update, the buffer of its state and that of its value. Those that the segment lacks are
/// added.
fn buffers_of(buffers: &mut Vec<Buffer>, updates: &[Update]) -> Vec<[usize; 2]> {
    let mut states = HashMap::new();
    let mut values = HashMap::new();
    for (index, buffer) in buffers.iter().enumerate() {
        match buffer.storage {
            Storage::State(state) => states.insert(state, index),
            Storage::Input(value) | Storage::Output(value) => values.insert(value, index),
            _ => None,
        };
    }
    let pair = |Update { state, value, ty }: &Update| {
        let mut add = |storage| {
            buffers.push(Buffer {
                storage,
                ty: ty.clone(),
            });
            buffers.len() - 1
        };
        let own = states
            .get(state)
            .copied()
            .unwrap_or_else(|| add(Storage::State(*state)));
        [
            own,
            *values
                .entry(*value)
                .or_insert_with(|| add(Storage::Input(*value))),
        ]
    };
    updates.iter().map(pair).collect()
}

/// Whether `step` could write into the buffer `state`, which has the layout of its own output.
fn may_overwrite(step: &Step, state: usize) -> bool {
    let mut moved = step.clone();
    moved.operands[0].buffer = state;
    !moved.overwrites_an_input()
}
