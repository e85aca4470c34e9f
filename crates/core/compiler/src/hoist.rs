//! Moves the steps that depend only on frozen weights out of the run.
//!
//! Packing a matrix and folding a batch norm are ordinary steps; this is all that makes them happen
//! once.

use std::collections::{HashMap, HashSet};
use std::hash::{DefaultHasher, Hash, Hasher};

use schwann_ir::Dim;
use schwann_plan::{
    Buffer, Compute, HeldWeight, Order, Prepack, PreparedKey, Segment, Step, Storage,
};

#[derive(Default)]
pub(crate) struct Hoister {
    prepacks: Vec<Prepack>,
    known: HashSet<PreparedKey>,
}

impl Hoister {
    /// `segment` without the steps that prepacks now do. If it `may_not_run`, the steps that can
    /// fail stay.
    pub fn hoist(&mut self, mut segment: Segment, may_not_run: bool) -> Segment {
        let is_frozen = frozen_buffers(&segment, may_not_run);
        let buffers = &mut segment.buffers;
        let mut writers = vec![Vec::new(); buffers.len()];
        for (index, step) in segment.steps.iter().enumerate() {
            writers[step.output().buffer].push(index);
        }

        for (index, step) in segment.steps.iter().enumerate() {
            let buffer = step.output().buffer;
            if is_frozen[buffer] && writers[buffer].last() == Some(&index) {
                let steps = writers[buffer]
                    .iter()
                    .map(|&writer| segment.steps[writer].clone());
                let prepack = prepack(extract(buffers, Vec::new(), steps.collect()));
                buffers[buffer].storage = Storage::Prepared(prepack.key);
                if self.known.insert(prepack.key) {
                    self.prepacks.push(prepack);
                }
            }
        }

        segment
            .steps
            .retain(|step| !is_frozen[step.output().buffer]);
        // An empty output has no step, and must still be made.
        let outputs = (0..buffers.len())
            .filter(|&index| matches!(buffers[index].storage, Storage::Output(_)))
            .collect();
        Segment {
            location: segment.location,
            requirements: segment.requirements,
            ..extract(buffers, outputs, segment.steps)
        }
    }

    pub fn into_prepacks(self) -> Vec<Prepack> {
        self.prepacks
    }
}

/// For each buffer of `segment`, whether it holds the same in every run, so that the steps which
/// write it are hoisted. If the segment `may_not_run`, no step that can fail is.
pub fn frozen_buffers(segment: &Segment, may_not_run: bool) -> Vec<bool> {
    let mut is_frozen: Vec<bool> = segment.buffers.iter().map(may_be_frozen).collect();
    for step in &segment.steps {
        let mut dims = step.operands.iter().flat_map(|view| view.dims());
        is_frozen[step.output().buffer] &= step.compute.is_pure()
            && !(may_not_run && step.compute.can_fail())
            && step.inputs().iter().all(|view| is_frozen[view.buffer])
            && dims.all(|dim| dim.as_const().is_some());
    }
    is_frozen
}

fn may_be_frozen(buffer: &Buffer) -> bool {
    match buffer.storage {
        Storage::Input(_) | Storage::Output(_) | Storage::State(_) => false,
        Storage::Weight(_) => true,
        Storage::Temporary | Storage::Constant(_) | Storage::Prepared(_) => {
            buffer.ty.static_shape().is_some()
        }
    }
}

/// A segment of `steps`. It has the buffers in `kept`, and then those that the steps use.
fn extract(buffers: &[Buffer], mut kept: Vec<usize>, mut steps: Vec<Step>) -> Segment {
    let mut places: HashMap<usize, usize> = kept.iter().copied().zip(0..).collect();
    for view in steps.iter_mut().flat_map(|step| &mut step.operands) {
        view.buffer = *places.entry(view.buffer).or_insert_with(|| {
            kept.push(view.buffer);
            kept.len() - 1
        });
    }
    Segment {
        buffers: kept
            .into_iter()
            .map(|index| buffers[index].clone())
            .collect(),
        steps,
        ..Segment::default()
    }
}

fn prepack(mut segment: Segment) -> Prepack {
    let mut hasher = DefaultHasher::new();
    for buffer in &segment.buffers {
        (&buffer.ty, &buffer.storage).hash(&mut hasher);
    }
    for step in &segment.steps {
        (&step.compute, &step.operands).hash(&mut hasher);
    }
    let key = PreparedKey(hasher.finish());
    segment.buffers[0].storage = Storage::Prepared(key);
    let bytes = segment.buffers[0]
        .bytes()
        .as_size()
        .expect("a frozen buffer has a fixed size");
    Prepack {
        key,
        bytes,
        holds: held_weights(&segment),
        segment,
    }
}

/// The weights that `segment` copies whole, if all it does is to fill each part of its result once.
fn held_weights(segment: &Segment) -> Vec<HeldWeight> {
    let mut written = Dim::ZERO;
    for step in &segment.steps {
        if !matches!(*step.compute, Compute::Copy) {
            return Vec::new();
        }
        let to = step.output();
        written = written + to.ty().count() * to.dtype.size().into();
    }
    if written != segment.buffers[0].bytes() {
        return Vec::new();
    }
    let steps = segment.steps.iter();
    steps
        .filter_map(|step| held_weight(segment, step))
        .collect()
}

/// The weight that the copy `step` only permutes, if that is all it does.
fn held_weight(segment: &Segment, step: &Step) -> Option<HeldWeight> {
    let source = &segment.buffers[step.inputs()[0].buffer];
    let Storage::Weight(name) = &source.storage else {
        return None;
    };
    let ty = &source.ty;
    let order = step.output().order();
    let to = step.output().select(&order);
    let from = step.inputs()[0].select(&order);
    let sizes = |dims: &[Dim]| dims.iter().map(Dim::as_size).collect::<Option<Vec<_>>>();
    let mut order = Order {
        shape: sizes(&from.shape)?,
        strides: sizes(&from.strides)?,
    };
    // The copy may move several elements as one.
    if let together @ 2.. = from.dtype.size() / ty.dtype.size() {
        order.shape.push(together);
        order.strides = order
            .strides
            .iter()
            .map(|stride| stride * together)
            .chain([1])
            .collect();
    }
    let start = to.offset.as_size()? * to.dtype.size();
    let is_whole = to.is_dense() && order.is_permutation_of(ty.count().as_size()?);
    is_whole.then_some(HeldWeight {
        name: name.clone(),
        bytes: start..start + source.bytes().as_size()?,
        order,
    })
}
