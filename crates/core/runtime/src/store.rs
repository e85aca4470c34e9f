//! A model's weights, and the buffers that recipes have made of them.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ops::Range;

use bytes::Bytes;
use schwann_compiler::{
    Buffer, Key, Order, Plan, Recipe, Routine, Segment, Side, Step, Storage, View,
};
use schwann_ir::{Dim, EvalError, Name, Sizes, Tensor, Type};

use crate::binding::Binding;
use crate::launch::Memory;
use crate::memory::{Block, Workspaces};
use crate::{Limits, Machine};

/// One weight.
#[derive(Clone, Debug)]
pub struct Weight {
    /// Its type, shape and elements; the elements in `order`, if there is one.
    pub tensor: Tensor,
    /// Set where a packed copy has taken the place of the plain one. It must be a permutation of
    /// the elements.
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
    /// The weights that [`Store::share`] has taken from another store, and that need no copy.
    shared: HashSet<Name>,
}

impl Store {
    /// A store of plain weights that point into their source file. Users export to the same path
    /// again while a model is alive, so the first [`Store::prepare`] copies those that it has not
    /// packed.
    pub fn borrowing(weights: BTreeMap<Name, Tensor>) -> Self {
        let weights = weights
            .into_iter()
            .map(|(name, tensor)| {
                (
                    name,
                    Weight {
                        tensor,
                        order: None,
                    },
                )
            })
            .collect();
        Self {
            weights,
            is_borrowed: true,
            ..Self::default()
        }
    }

    /// Takes over the memory of `other` for the weights that both have, and what it has prepared
    /// from them. It takes nothing unless all weights of one name are equal, since the key of a
    /// prepared buffer covers only their names.
    pub fn share(&mut self, other: &Self, machine: Machine) -> Result<(), EvalError> {
        let common: Vec<&Name> = other
            .weights
            .keys()
            .filter(|&name| self.weights.contains_key(name))
            .collect();
        for &name in &common {
            let ours = self.plain(name, machine)?;
            let theirs = other.plain(name, machine)?;
            if ours.ty() != theirs.ty() || ours.bytes() != theirs.bytes() {
                return Ok(());
            }
        }
        for name in common {
            // A plain copy can serve any plan.
            if self.shared.insert(name.clone()) || other.weights[name].order.is_none() {
                self.weights
                    .insert(name.clone(), other.weights[name].clone());
            }
        }
        for (&key, bytes) in &other.prepared {
            self.prepared.entry(key).or_insert_with(|| bytes.clone());
        }
        Ok(())
    }

    /// Makes all that `plan` reads at run time. A weight that it reads only in another order is
    /// kept only so.
    pub fn prepare(&mut self, plan: &Plan, machine: Machine) -> Result<(), EvalError> {
        let (keys, plain) = reads(plan);
        let missing = |recipe: &&Recipe| {
            self.prepared
                .get(&recipe.key)
                .is_none_or(|bytes| bytes.len() != recipe.bytes)
        };
        let mut needed = keys.clone();
        let mut pending: Vec<&Recipe> = Vec::new();
        for recipe in plan.recipes.iter().rev().filter(missing) {
            if needed.contains(&recipe.key) {
                needed.extend(ingredients(recipe));
                pending.push(recipe);
            }
        }
        pending.reverse();

        let mut stand_ins = HashMap::new();
        for recipe in plan
            .recipes
            .iter()
            .filter(|recipe| keys.contains(&recipe.key))
        {
            if let Some((name, order)) = recipe
                .reorders
                .as_ref()
                .filter(|(name, _)| !plain.contains(name))
            {
                let tensor = &self.weight(name)?.tensor;
                stand_ins.insert(
                    name,
                    (recipe.key, order, tensor.dtype(), tensor.shape().to_vec()),
                );
            }
        }
        // No model depends on a new store yet, so a failure may leave it without those weights.
        let is_new = self.is_borrowed;
        self.make(
            &pending,
            &keys,
            |name| is_new && stand_ins.contains_key(name),
            machine,
        )?;

        for name in &plain {
            let tensor = self.plain(name, machine)?;
            self.weights.insert(
                name.clone(),
                Weight {
                    tensor,
                    order: None,
                },
            );
        }
        for (name, (key, order, dtype, shape)) in stand_ins {
            let tensor =
                Tensor::from_bytes(dtype, &shape, self.prepared[&key].clone()).map_err(misfit)?;
            self.weights.insert(
                name.clone(),
                Weight {
                    tensor,
                    order: Some(order.clone()),
                },
            );
        }
        if std::mem::take(&mut self.is_borrowed) {
            self.detach()
        } else {
            Ok(())
        }
    }

    /// Drops the prepared buffers that `plan` does not read.
    pub fn retain_for(&mut self, plan: &Plan) {
        let (keys, _) = reads(plan);
        self.prepared.retain(|key, _| keys.contains(key));
    }

    /// Drops the prepared buffers that do not stand in for a weight.
    pub fn retain_stand_ins(&mut self) {
        let weights: HashSet<*const u8> = self
            .weights
            .values()
            .map(|weight| weight.tensor.bytes().as_ptr())
            .collect();
        self.prepared
            .retain(|_, bytes| weights.contains(&bytes.as_ptr()));
    }

    /// All weights, with their elements in row-major order.
    pub fn plain_weights(&self, machine: Machine) -> Result<BTreeMap<Name, Tensor>, EvalError> {
        self.weights
            .keys()
            .map(|name| Ok((name.clone(), self.plain(name, machine)?)))
            .collect()
    }

    /// The weights that `plan` reads at run time as they are.
    pub fn read_plain(plan: &Plan) -> HashSet<Name> {
        reads(plan).1
    }

    /// The bytes that runs of `plan` read: of prepared buffers, and of weights as they are.
    pub fn bytes_read(plan: &Plan) -> [usize; 2] {
        let (keys, mut names) = reads(plan);
        let buffers = plan
            .program
            .segments()
            .into_iter()
            .flat_map(|segment| &segment.buffers);
        let plain = buffers.filter(
            |buffer| matches!(&buffer.storage, Storage::Weight(name) if names.remove(name)),
        );
        let prepared = plan
            .recipes
            .iter()
            .filter(|recipe| keys.contains(&recipe.key));
        [
            prepared.map(|recipe| recipe.bytes).sum(),
            plain.filter_map(|buffer| buffer.bytes().as_size()).sum(),
        ]
    }

    /// Copies the plain weights into memory of its own. Each goes as soon as it has been copied.
    fn detach(&mut self) -> Result<(), EvalError> {
        const PIECE: usize = 8 << 20;
        let is_borrowed =
            |name: &Name, weight: &Weight| weight.order.is_none() && !self.shared.contains(name);
        let borrowed: Vec<_> = self
            .weights
            .extract_if(.., |name, weight| is_borrowed(name, weight))
            .collect();
        let (mut block, starts) = Block::for_buffers(
            borrowed
                .iter()
                .map(|(_, weight)| weight.tensor.bytes().len()),
        )?;
        let mut copies = Vec::new();
        for ((name, Weight { tensor, .. }), start) in borrowed.into_iter().zip(starts) {
            let place = start..start + tensor.bytes().len();
            for (to, from) in block.as_mut()[place.clone()]
                .chunks_mut(PIECE)
                .zip(tensor.bytes().chunks(PIECE))
            {
                to.copy_from_slice(from);
                schwann_os::release(from);
            }
            copies.push((name, tensor.dtype(), tensor.shape().to_vec(), place));
        }
        let block = block.freeze();
        for (name, dtype, shape, place) in copies {
            let tensor = Tensor::from_bytes(dtype, &shape, block.slice(place)).map_err(misfit)?;
            self.weights.insert(
                name,
                Weight {
                    tensor,
                    order: None,
                },
            );
        }
        Ok(())
    }

    /// The bytes behind a buffer that no run gives or makes, after [`Store::prepare`].
    pub(crate) fn contents(
        &self,
        storage: &Storage,
        machine: Machine,
    ) -> Result<Option<Bytes>, EvalError> {
        Ok(match storage {
            Storage::Constant(tensor) => Some(tensor.bytes().clone()),
            Storage::Weight(name) => Some(self.plain(name, machine)?.into_bytes()),
            Storage::Prepared(key) => self.prepared.get(key).cloned(),
            Storage::Input(_) | Storage::Output(_) | Storage::State(_) | Storage::Temporary => None,
        })
    }

    fn weight(&self, name: &Name) -> Result<&Weight, EvalError> {
        self.weights
            .get(name)
            .ok_or_else(|| EvalError::MissingWeight(name.clone()))
    }

    /// The weight with its elements in row-major order.
    pub fn plain(&self, name: &Name, machine: Machine) -> Result<Tensor, EvalError> {
        let Weight { tensor, order } = self.weight(name)?;
        let Some(order) = order else {
            return Ok(tensor.clone());
        };
        let dims = |sizes: &[usize]| {
            sizes
                .iter()
                .map(|&size| Dim::from(size))
                .collect::<Vec<_>>()
        };
        let stored = View::dense(1, tensor.dtype(), &dims(&order.shape));
        let operands = vec![
            View {
                buffer: 0,
                strides: dims(&order.strides),
                ..stored.clone()
            },
            stored,
        ];
        let buffer = |storage| Buffer {
            storage,
            ty: Type::new(tensor.dtype(), [tensor.len().into()]),
        };
        let segment = Segment {
            buffers: vec![
                buffer(Storage::Prepared(Key(0))),
                buffer(Storage::Constant(tensor.clone())),
            ],
            steps: vec![Step {
                kernel: Routine::copy(Side::Cpu),
                operands,
                shape: Vec::new(),
                origins: Vec::new(),
            }],
            ..Segment::default()
        };
        let mut block = Block::new(tensor.bytes().len())?;
        self.follow(&segment, block.as_mut(), &Workspaces::default(), machine)?;
        with_elements(tensor, block.freeze())
    }

    /// Runs `recipes`, and keeps the results in `kept`, which share one block. A weight that
    /// `is_replaced` goes as soon as it has been read, so that a model never exists twice.
    fn make(
        &mut self,
        recipes: &[&Recipe],
        kept: &HashSet<Key>,
        is_replaced: impl Fn(&Name) -> bool,
        machine: Machine,
    ) -> Result<(), EvalError> {
        let lasting = || recipes.iter().filter(|recipe| kept.contains(&recipe.key));
        let (mut block, starts) = Block::for_buffers(lasting().map(|recipe| recipe.bytes))?;
        let places: HashMap<Key, Range<usize>> = lasting()
            .zip(starts)
            .map(|(recipe, start)| (recipe.key, start..start + recipe.bytes))
            .collect();
        let last_reader: HashMap<Key, Key> = recipes
            .iter()
            .flat_map(|recipe| ingredients(recipe).map(|key| (key, recipe.key)))
            .collect();
        let last_user: HashMap<&Name, Key> = recipes
            .iter()
            .flat_map(|recipe| weights_in(recipe).map(|name| (name, recipe.key)))
            .collect();

        // The block cannot be read while it is being filled, so ingredients get memory of their own
        // for a while.
        let mut interim = self.clone();
        let workspaces = Workspaces::default();
        for recipe in recipes {
            if last_reader.contains_key(&recipe.key) {
                let mut own = zeroed(recipe.bytes)?;
                interim.follow(&recipe.segment, &mut own, &workspaces, machine)?;
                interim.prepared.insert(recipe.key, own.into());
            }
            if let Some(place) = places.get(&recipe.key) {
                interim.follow(
                    &recipe.segment,
                    &mut block.as_mut()[place.clone()],
                    &workspaces,
                    machine,
                )?;
            }
            for key in ingredients(recipe).filter(|key| last_reader[key] == recipe.key) {
                _ = interim.prepared.remove(&key);
            }
            for name in weights_in(recipe) {
                if let Some(weight) = interim
                    .weights
                    .get(name)
                    .filter(|weight| weight.order.is_none())
                {
                    schwann_os::release(weight.tensor.bytes());
                }
                if last_user[name] == recipe.key && is_replaced(name) {
                    interim.weights.remove(name);
                    self.weights.remove(name);
                }
            }
        }
        let block = block.freeze();
        self.prepared.extend(
            places
                .into_iter()
                .map(|(key, place)| (key, block.slice(place))),
        );
        Ok(())
    }

    /// Runs a segment without symbols, whose first buffer is `output` and whose others are in the
    /// store.
    fn follow(
        &self,
        segment: &Segment,
        output: &mut [u8],
        workspaces: &Workspaces,
        machine: Machine,
    ) -> Result<(), EvalError> {
        let inputs = segment.buffers[1..]
            .iter()
            .map(|buffer| self.contents(&buffer.storage, machine));
        let inputs = inputs.collect::<Result<Vec<_>, _>>()?;
        let inputs = inputs
            .iter()
            .map(|bytes| bytes.as_deref().map_or(Memory::Temporary, Memory::Read));
        let binding = Binding::new(segment, &Sizes::default(), machine, None)?;
        let memory = [Memory::Write(output)].into_iter().chain(inputs);
        let mut workspace = workspaces.lease();
        binding.launch(
            segment,
            memory,
            workspace.get(binding.workspace())?,
            |launch| launch.run(0..binding.calls.len(), &Limits::default()),
        )
    }
}

/// Zeroed memory from the allocator.
pub(crate) fn zeroed(bytes: usize) -> Result<Vec<u8>, EvalError> {
    bytemuck::try_zeroed_vec(bytes).map_err(|()| EvalError::OutOfMemory(bytes))
}

fn with_elements(tensor: &Tensor, bytes: Bytes) -> Result<Tensor, EvalError> {
    Tensor::from_bytes(tensor.dtype(), tensor.shape(), bytes).map_err(misfit)
}

fn misfit(error: impl ToString) -> EvalError {
    EvalError::WrongValue(error.to_string())
}

fn weights_in(recipe: &Recipe) -> impl Iterator<Item = &Name> {
    recipe
        .segment
        .buffers
        .iter()
        .filter_map(|buffer| match &buffer.storage {
            Storage::Weight(name) => Some(name),
            _ => None,
        })
}

fn ingredients(recipe: &Recipe) -> impl Iterator<Item = Key> {
    recipe.segment.buffers[1..]
        .iter()
        .filter_map(|buffer| match buffer.storage {
            Storage::Prepared(key) => Some(key),
            _ => None,
        })
}

/// The prepared buffers and the plain weights that a run of `plan` reads.
fn reads(plan: &Plan) -> (HashSet<Key>, HashSet<Name>) {
    let mut keys = HashSet::new();
    let mut names = HashSet::new();
    for buffer in plan
        .program
        .segments()
        .into_iter()
        .flat_map(|segment| &segment.buffers)
    {
        match &buffer.storage {
            Storage::Prepared(key) => _ = keys.insert(*key),
            Storage::Weight(name) => _ = names.insert(name.clone()),
            _ => {}
        }
    }
    (keys, names)
}
