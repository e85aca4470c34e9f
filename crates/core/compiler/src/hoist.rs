//! Moves the steps that depend only on frozen weights out of the run.
//!
//! Packing a matrix and folding a batch norm are ordinary steps; this is all that makes them happen
//! once.

use std::collections::{HashMap, HashSet};
use std::hash::{DefaultHasher, Hash, Hasher};

use schwann_cpu::Kernel;
use schwann_ir::{Dim, Name};

use crate::{Buffer, Key, Order, Recipe, Routine, Segment, Step, Storage};

#[derive(Default)]
pub(crate) struct Hoister {
    recipes: Vec<Recipe>,
    known: HashSet<Key>,
}

impl Hoister {
    /// `segment` without the steps that recipes now do. If it `may_not_run`, the steps that can
    /// fail stay.
    pub fn hoist(&mut self, segment: Segment, may_not_run: bool) -> Segment {
        let Segment {
            side,
            requirements,
            mut buffers,
            steps,
        } = segment;
        let mut is_frozen: Vec<bool> = buffers.iter().map(may_be_frozen).collect();
        let mut writers = vec![Vec::new(); buffers.len()];
        for (index, step) in steps.iter().enumerate() {
            let is_static = step
                .operands
                .iter()
                .flat_map(|view| view.dims())
                .all(|dim| dim.as_const().is_some());
            let is_free = |kernel: &dyn Kernel| {
                !(kernel.reads_sizes() || kernel.communicates() || may_not_run && kernel.can_fail())
            };
            let may_move =
                is_static && matches!(&step.kernel, Routine::Kernel(kernel) if is_free(&**kernel));
            is_frozen[step.operands[0].buffer] &=
                may_move && step.operands[1..].iter().all(|view| is_frozen[view.buffer]);
            writers[step.operands[0].buffer].push(index);
        }

        for (index, step) in steps.iter().enumerate() {
            let buffer = step.operands[0].buffer;
            if is_frozen[buffer] && writers[buffer].last() == Some(&index) {
                let recipe = recipe(extract(
                    &buffers,
                    writers[buffer].iter().map(|&writer| steps[writer].clone()),
                ));
                buffers[buffer].storage = Storage::Prepared(recipe.key);
                if self.known.insert(recipe.key) {
                    self.recipes.push(recipe);
                }
            }
        }
        let remaining = steps
            .into_iter()
            .filter(|step| !is_frozen[step.operands[0].buffer]);
        // An empty output has no step, and must still be made.
        let outputs = buffers
            .iter()
            .enumerate()
            .filter(|(_, buffer)| matches!(buffer.storage, Storage::Output(_)));
        Segment {
            side,
            requirements,
            ..extract_with(
                &buffers,
                outputs.map(|(index, _)| index).collect(),
                remaining,
            )
        }
    }

    pub fn into_recipes(self) -> Vec<Recipe> {
        self.recipes
    }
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

/// A segment of `steps` with only the buffers that they use, in the order of use.
fn extract(buffers: &[Buffer], steps: impl Iterator<Item = Step>) -> Segment {
    extract_with(buffers, Vec::new(), steps)
}

fn extract_with(
    buffers: &[Buffer],
    mut kept: Vec<usize>,
    steps: impl Iterator<Item = Step>,
) -> Segment {
    let mut places: HashMap<usize, usize> = kept.iter().copied().zip(0..).collect();
    let mut steps: Vec<Step> = steps.collect();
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

fn recipe(mut segment: Segment) -> Recipe {
    let mut hasher = DefaultHasher::new();
    for buffer in &segment.buffers {
        (&buffer.ty, format!("{:?}", buffer.storage)).hash(&mut hasher);
        if let Storage::Constant(value) = &buffer.storage {
            value.bytes().hash(&mut hasher);
        }
    }
    for step in segment.steps.iter() {
        (format!("{:?}", step.kernel), &step.operands).hash(&mut hasher);
    }
    let key = Key(hasher.finish());
    segment.buffers[0].storage = Storage::Prepared(key);
    let bytes = segment.buffers[0]
        .bytes()
        .as_size()
        .expect("a frozen buffer has a fixed size");
    Recipe {
        key,
        bytes,
        reorders: reordering(&segment),
        segment,
    }
}

fn reordering(segment: &Segment) -> Option<(Name, Order)> {
    let (
        [step],
        [
            output,
            Buffer {
                storage: Storage::Weight(name),
                ty,
            },
        ],
    ) = (&segment.steps[..], &segment.buffers[..])
    else {
        return None;
    };
    let [to, from] = &step.operands[..] else {
        return None;
    };
    let (to, from) = (to.select(&to.order()), from.select(&to.order()));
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
    let is_whole = to.is_dense()
        && output.bytes() == segment.buffers[1].bytes()
        && order.is_permutation_of(ty.count().as_size()?);
    (matches!(&step.kernel, Routine::Kernel(kernel) if kernel.is_copy()) && is_whole)
        .then(|| (name.clone(), order))
}
