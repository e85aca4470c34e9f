//! A model's weights, and the buffers that recipes have made of them.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use bytes::Bytes;
use schwann_compiler::{Buffer, Key, Order, Plan, Recipe, Segment, Step, Storage, View};
use schwann_ir::{Dim, EvalError, Name, Sizes, Tensor, Type};
use schwann_kernels::Map;

use crate::Machine;
use crate::binding::{Binding, Memory};
use crate::memory::{Block, Workspaces};

/// One weight.
#[derive(Clone, Debug)]
pub struct Weight {
    /// Its type, shape and elements; the elements in `order`, if there is one.
    pub tensor: Tensor,
    /// Set where a packed copy has taken the place of the plain one. It must be a permutation of the elements.
    pub order: Option<Order>,
}

/// Weights and prepared buffers. Clones share their memory.
#[derive(Clone, Debug, Default)]
pub struct Store {
    /// The weights, by name.
    pub weights: BTreeMap<Name, Weight>,
    /// What can be made again from the weights.
    pub prepared: BTreeMap<Key, Bytes>,
    /// Whether the plain weights still point into a source file.
    is_borrowed: bool,
}

impl Store {
    /// A store of plain weights that point into their source file. Users export to the same path again while a
    /// model is alive, so the first [`Store::prepare`] copies those that it has not packed.
    pub fn borrowing(weights: BTreeMap<Name, Tensor>) -> Self {
        let weights = weights.into_iter().map(|(name, tensor)| (name, Weight { tensor, order: None })).collect();
        Self { weights, prepared: BTreeMap::new(), is_borrowed: true }
    }

    /// Makes all that `plan` reads at run time. A weight that it reads only in another order is kept only so.
    pub fn prepare(&mut self, plan: &Plan, machine: Machine) -> Result<(), EvalError> {
        let (keys, plain) = reads(plan);
        let missing = |recipe: &&Recipe| self.prepared.get(&recipe.key).is_none_or(|bytes| bytes.len() != recipe.bytes);
        let mut needed = keys.clone();
        let mut pending: Vec<&Recipe> = Vec::new();
        for recipe in plan.recipes.iter().rev().filter(missing) {
            if needed.contains(&recipe.key) {
                needed.extend(ingredients(recipe));
                pending.push(recipe);
            }
        }
        pending.reverse();
        self.cook(&pending, &keys, machine)?;

        for name in &plain {
            let tensor = self.plain(name, machine)?;
            self.weights.insert(name.clone(), Weight { tensor, order: None });
        }
        for recipe in plan.recipes.iter().filter(|recipe| keys.contains(&recipe.key)) {
            let Some((name, order)) = recipe.reorders.as_ref().filter(|(name, _)| !plain.contains(name)) else {
                continue;
            };
            let tensor = with_elements(&self.weight(name)?.tensor, self.prepared[&recipe.key].clone())?;
            self.weights.insert(name.clone(), Weight { tensor, order: Some(order.clone()) });
        }
        if std::mem::take(&mut self.is_borrowed) { self.detach() } else { Ok(()) }
    }

    /// Drops the prepared buffers that `plan` does not read.
    pub fn retain_for(&mut self, plan: &Plan) {
        let (keys, _) = reads(plan);
        self.prepared.retain(|key, _| keys.contains(key));
    }

    /// The weights that `plan` reads at run time as they are.
    pub fn read_plain(plan: &Plan) -> HashSet<Name> {
        reads(plan).1
    }

    /// Copies the plain weights into memory of its own.
    fn detach(&mut self) -> Result<(), EvalError> {
        let mut plain: Vec<&mut Weight> = self.weights.values_mut().filter(|weight| weight.order.is_none()).collect();
        let (mut block, starts) = Block::for_buffers(plain.iter().map(|weight| weight.tensor.bytes().len()))?;
        for (weight, &start) in plain.iter().zip(&starts) {
            block.as_mut()[start..][..weight.tensor.bytes().len()].copy_from_slice(weight.tensor.bytes());
        }
        let block = block.freeze();
        for (weight, start) in plain.iter_mut().zip(starts) {
            weight.tensor = with_elements(&weight.tensor, block.slice(start..start + weight.tensor.bytes().len()))?;
        }
        Ok(())
    }

    /// The bytes behind a buffer that no run gives or makes, after [`Store::prepare`].
    pub(crate) fn contents(&self, storage: &Storage, machine: Machine) -> Result<Option<Bytes>, EvalError> {
        Ok(match storage {
            Storage::Constant(tensor) => Some(tensor.bytes().clone()),
            Storage::Weight { name, .. } => Some(self.plain(name, machine)?.into_bytes()),
            Storage::Prepared(key) => self.prepared.get(key).cloned(),
            Storage::Input(_) | Storage::Output(_) | Storage::Temporary => None,
        })
    }

    fn weight(&self, name: &Name) -> Result<&Weight, EvalError> {
        self.weights.get(name).ok_or_else(|| EvalError::MissingWeight(name.clone()))
    }

    /// The weight with its elements in row-major order.
    fn plain(&self, name: &Name, machine: Machine) -> Result<Tensor, EvalError> {
        let Weight { tensor, order } = self.weight(name)?;
        let Some(order) = order else { return Ok(tensor.clone()) };
        let dims = |sizes: &[usize]| sizes.iter().map(|&size| Dim::from(size)).collect::<Vec<_>>();
        let stored = View::dense(1, tensor.dtype(), &dims(&order.shape));
        let operands = vec![View { buffer: 0, strides: dims(&order.strides), ..stored.clone() }, stored];
        let buffer = |storage| Buffer { storage, ty: Type::new(tensor.dtype(), [tensor.len().into()]) };
        let segment = Segment {
            requirements: Vec::new(),
            buffers: vec![buffer(Storage::Prepared(Key(0))), buffer(Storage::Constant(tensor.clone()))],
            steps: vec![Step { kernel: Arc::new(Map::Copy), operands, origins: Vec::new() }],
        };
        let mut block = Block::new(tensor.bytes().len())?;
        let inputs = [Memory::Read(tensor.bytes())].into_iter();
        fill(&segment, block.as_mut(), inputs, &Workspaces::default(), machine)?;
        with_elements(tensor, block.freeze())
    }

    /// Runs `recipes`. The results in `kept` share one block; the others live only until their last use.
    fn cook(&mut self, recipes: &[&Recipe], kept: &HashSet<Key>, machine: Machine) -> Result<(), EvalError> {
        let lasting: Vec<&Recipe> = recipes.iter().copied().filter(|recipe| kept.contains(&recipe.key)).collect();
        let (mut block, starts) = Block::for_buffers(lasting.iter().map(|recipe| recipe.bytes))?;
        let places: HashMap<Key, _> =
            lasting.iter().zip(starts).map(|(recipe, start)| (recipe.key, start..start + recipe.bytes)).collect();
        let last_use: HashMap<Key, usize> = recipes
            .iter()
            .enumerate()
            .flat_map(|(index, recipe)| ingredients(recipe).map(move |key| (key, index)))
            .collect();

        let (workspaces, mut passing) = (Workspaces::default(), HashMap::<Key, Bytes>::new());
        for (index, recipe) in recipes.iter().enumerate() {
            let contents = |buffer: &Buffer| match &buffer.storage {
                Storage::Prepared(key) if passing.contains_key(key) => Ok(passing.get(key).cloned()),
                storage => self.contents(storage, machine),
            };
            let inputs = recipe.segment.buffers[1..].iter().map(contents).collect::<Result<Vec<_>, _>>()?;
            let inputs = inputs.iter().map(|bytes| bytes.as_deref().map_or(Memory::Temporary, Memory::Read));
            if last_use.contains_key(&recipe.key) {
                let mut own = zeroed(recipe.bytes)?;
                fill(&recipe.segment, &mut own, inputs, &workspaces, machine)?;
                if let Some(place) = places.get(&recipe.key) {
                    block.as_mut()[place.clone()].copy_from_slice(&own);
                }
                passing.insert(recipe.key, own.into());
            } else {
                fill(&recipe.segment, &mut block.as_mut()[places[&recipe.key].clone()], inputs, &workspaces, machine)?;
            }
            ingredients(recipe).filter(|key| last_use[key] == index).for_each(|key| _ = passing.remove(&key));
        }
        let block = block.freeze();
        self.prepared.extend(places.into_iter().map(|(key, place)| (key, block.slice(place))));
        Ok(())
    }
}

/// Zeroed memory from the allocator.
pub(crate) fn zeroed(bytes: usize) -> Result<Vec<u8>, EvalError> {
    bytemuck::try_zeroed_vec(bytes).map_err(|()| EvalError::OutOfMemory(bytes))
}

/// Runs a segment without symbols whose first buffer is its output.
fn fill<'a>(
    segment: &Segment,
    output: &'a mut [u8],
    inputs: impl Iterator<Item = Memory<'a>>,
    workspaces: &Workspaces,
    machine: Machine,
) -> Result<(), EvalError> {
    let binding = Binding::new(segment, &Sizes::default(), machine)?;
    let memory = [Memory::Write(output)].into_iter().chain(inputs);
    workspaces.with(binding.workspace(), |workspace| binding.run(segment, memory, workspace, None))?
}

fn with_elements(tensor: &Tensor, bytes: Bytes) -> Result<Tensor, EvalError> {
    Tensor::from_bytes(tensor.dtype(), tensor.shape(), bytes).map_err(|error| EvalError::WrongValue(error.to_string()))
}

fn ingredients(recipe: &Recipe) -> impl Iterator<Item = Key> {
    recipe.segment.buffers[1..].iter().filter_map(|buffer| match buffer.storage {
        Storage::Prepared(key) => Some(key),
        _ => None,
    })
}

/// The prepared buffers and the plain weights that a run of `plan` reads.
fn reads(plan: &Plan) -> (HashSet<Key>, HashSet<Name>) {
    let (mut keys, mut names) = (HashSet::new(), HashSet::new());
    for buffer in plan.program.segments().into_iter().flat_map(|segment| &segment.buffers) {
        match &buffer.storage {
            Storage::Prepared(key) => _ = keys.insert(*key),
            Storage::Weight { name, .. } => _ = names.insert(name.clone()),
            _ => {}
        }
    }
    (keys, names)
}
