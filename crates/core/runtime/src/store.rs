//! A model's weights, and the buffers that prepacks have made of them.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ops::Range;

use bytes::Bytes;
use schwann_ir::{Dim, EvalError, Name, Sizes, Tensor, Type};
use schwann_plan::{
    Buffer, Plan, Prepack, PreparedKey, Segment, Step, Storage, View, Weight, WeightTable,
};

use crate::binding::Binding;
use crate::launch::Memory;
use crate::memory::{Block, Workspaces};
use crate::step_jobs::Kernels;
use crate::{Cancellation, Machine, RunError};

/// A model's weight table, with the means to prepare it for a plan. Clones share their memory.
#[derive(Clone, Debug, Default)]
pub struct Store {
    /// The weights and the prepared buffers.
    pub table: WeightTable,
    /// Whether the plain weights still point into a source file.
    is_borrowed: bool,
    /// The weights that [`Store::share`] has taken from another store, and that need no copy.
    shared: HashSet<Name>,
}

impl From<WeightTable> for Store {
    fn from(table: WeightTable) -> Self {
        Self {
            table,
            ..Self::default()
        }
    }
}

impl Store {
    /// A store of plain weights that point into their source file. Users export to the same path
    /// again while a model is alive, so the first [`Store::prepare`] copies those that it has not
    /// packed.
    pub fn borrowing(weights: BTreeMap<Name, Tensor>) -> Self {
        let weights = weights
            .into_iter()
            .map(|(name, tensor)| (name, Weight::plain(tensor)));
        let table = WeightTable {
            weights: weights.collect(),
            prepared: BTreeMap::new(),
        };
        Self {
            is_borrowed: true,
            ..table.into()
        }
    }

    /// Takes over the memory of `other` for the weights that both have, and what it has prepared
    /// from them. It takes nothing unless all weights of one name are equal, since the key of a
    /// prepared buffer covers only their names.
    pub fn share(&mut self, other: &Self, machine: Machine) -> Result<(), RunError> {
        let common: Vec<&Name> = other
            .table
            .weights
            .keys()
            .filter(|&name| self.table.weights.contains_key(name))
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
            if self.shared.insert(name.clone()) || other.table.weights[name].order.is_none() {
                self.table
                    .weights
                    .insert(name.clone(), other.table.weights[name].clone());
            }
        }
        for (&key, bytes) in &other.table.prepared {
            self.table
                .prepared
                .entry(key)
                .or_insert_with(|| bytes.clone());
        }
        Ok(())
    }

    /// Makes all that `plan` reads at run time. A weight that it reads only in another order is
    /// kept only so.
    pub fn prepare(&mut self, plan: &Plan, machine: Machine) -> Result<(), RunError> {
        let (keys, plain) = reads(plan);
        let missing = |prepack: &&Prepack| {
            self.table
                .prepared
                .get(&prepack.key)
                .is_none_or(|bytes| bytes.len() != prepack.bytes)
        };
        let mut needed = keys.clone();
        let mut pending: Vec<&Prepack> = Vec::new();
        for prepack in plan.prepacks.iter().rev().filter(missing) {
            if needed.contains(&prepack.key) {
                needed.extend(prepared_inputs(prepack));
                pending.push(prepack);
            }
        }
        pending.reverse();

        let mut stand_ins = HashMap::new();
        for prepack in plan
            .prepacks
            .iter()
            .filter(|prepack| keys.contains(&prepack.key))
        {
            if let Some((name, order)) = prepack
                .reorders
                .as_ref()
                .filter(|(name, _)| !plain.contains(name))
            {
                let tensor = &self.weight(name)?.tensor;
                stand_ins.insert(
                    name,
                    (prepack.key, order, tensor.dtype(), tensor.shape().to_vec()),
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
            self.table
                .weights
                .insert(name.clone(), Weight::plain(tensor));
        }
        for (name, (key, order, dtype, shape)) in stand_ins {
            let tensor = Tensor::from_bytes(dtype, &shape, self.table.prepared[&key].clone())
                .map_err(invalid)?;
            self.table.weights.insert(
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
        self.table.prepared.retain(|key, _| keys.contains(key));
    }

    /// Drops the prepared buffers that do not stand in for a weight.
    pub fn retain_stand_ins(&mut self) {
        let weights: HashSet<*const u8> = self
            .table
            .weights
            .values()
            .map(|weight| weight.tensor.bytes().as_ptr())
            .collect();
        self.table
            .prepared
            .retain(|_, bytes| weights.contains(&bytes.as_ptr()));
    }

    /// All weights, with their elements in row-major order.
    pub fn plain_weights(&self, machine: Machine) -> Result<BTreeMap<Name, Tensor>, RunError> {
        self.table
            .weights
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
            .prepacks
            .iter()
            .filter(|prepack| keys.contains(&prepack.key));
        [
            prepared.map(|prepack| prepack.bytes).sum(),
            plain.filter_map(|buffer| buffer.bytes().as_size()).sum(),
        ]
    }

    /// Copies the plain weights into memory of its own. Each goes as soon as it has been copied.
    fn detach(&mut self) -> Result<(), RunError> {
        const PIECE: usize = 8 << 20;
        let is_borrowed =
            |name: &Name, weight: &Weight| weight.order.is_none() && !self.shared.contains(name);
        let borrowed: Vec<_> = self
            .table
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
            let tensor = Tensor::from_bytes(dtype, &shape, block.slice(place)).map_err(invalid)?;
            self.table.weights.insert(name, Weight::plain(tensor));
        }
        Ok(())
    }

    /// The bytes behind a buffer that no run gives or makes, after [`Store::prepare`].
    pub(crate) fn contents(
        &self,
        storage: &Storage,
        machine: Machine,
    ) -> Result<Option<Bytes>, RunError> {
        Ok(match storage {
            Storage::Constant(tensor) => Some(tensor.bytes().clone()),
            Storage::Weight(name) => Some(self.plain(name, machine)?.into_bytes()),
            Storage::Prepared(key) => self.table.prepared.get(key).cloned(),
            Storage::Input(_) | Storage::Output(_) | Storage::State(_) | Storage::Temporary => None,
        })
    }

    fn weight(&self, name: &Name) -> Result<&Weight, RunError> {
        self.table
            .weights
            .get(name)
            .ok_or_else(|| EvalError::MissingWeight(name.clone()).into())
    }

    /// The weight with its elements in row-major order.
    pub fn plain(&self, name: &Name, machine: Machine) -> Result<Tensor, RunError> {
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
        let restored = View {
            buffer: 0,
            strides: dims(&order.strides),
            ..stored.clone()
        };
        let buffer = |storage| Buffer {
            storage,
            ty: Type::new(tensor.dtype(), [tensor.len().into()]),
        };
        let segment = Segment {
            buffers: vec![
                buffer(Storage::Prepared(PreparedKey(0))),
                buffer(Storage::Constant(tensor.clone())),
            ],
            steps: vec![Step::copy(restored, stored)],
            ..Segment::default()
        };
        let mut block = Block::new(tensor.bytes().len())?;
        self.run_prepack(&segment, block.as_mut(), &Workspaces::default(), machine)?;
        with_elements(tensor, block.freeze())
    }

    /// Runs `prepacks`, and keeps the results in `kept`, which share one block. A weight that
    /// `is_replaced` goes as soon as it has been read, so that a model never exists twice.
    fn make(
        &mut self,
        prepacks: &[&Prepack],
        kept: &HashSet<PreparedKey>,
        is_replaced: impl Fn(&Name) -> bool,
        machine: Machine,
    ) -> Result<(), RunError> {
        let lasting = || {
            prepacks
                .iter()
                .filter(|prepack| kept.contains(&prepack.key))
        };
        let (mut block, starts) = Block::for_buffers(lasting().map(|prepack| prepack.bytes))?;
        let places: HashMap<PreparedKey, Range<usize>> = lasting()
            .zip(starts)
            .map(|(prepack, start)| (prepack.key, start..start + prepack.bytes))
            .collect();
        let last_reader: HashMap<PreparedKey, PreparedKey> = prepacks
            .iter()
            .flat_map(|prepack| prepared_inputs(prepack).map(|key| (key, prepack.key)))
            .collect();
        let last_user: HashMap<&Name, PreparedKey> = prepacks
            .iter()
            .flat_map(|prepack| weights_in(prepack).map(|name| (name, prepack.key)))
            .collect();

        // The block cannot be read while it is being filled, so the inputs of other prepacks get
        // memory of their own for a while.
        let mut interim = self.clone();
        let workspaces = Workspaces::default();
        for prepack in prepacks {
            if last_reader.contains_key(&prepack.key) {
                let mut own = zeroed(prepack.bytes)?;
                interim.run_prepack(&prepack.segment, &mut own, &workspaces, machine)?;
                interim.table.prepared.insert(prepack.key, own.into());
            }
            if let Some(place) = places.get(&prepack.key) {
                interim.run_prepack(
                    &prepack.segment,
                    &mut block.as_mut()[place.clone()],
                    &workspaces,
                    machine,
                )?;
            }
            for key in prepared_inputs(prepack).filter(|key| last_reader[key] == prepack.key) {
                _ = interim.table.prepared.remove(&key);
            }
            for name in weights_in(prepack) {
                if let Some(weight) = interim
                    .table
                    .weights
                    .get(name)
                    .filter(|weight| weight.order.is_none())
                {
                    schwann_os::release(weight.tensor.bytes());
                }
                if last_user[name] == prepack.key && is_replaced(name) {
                    interim.table.weights.remove(name);
                    self.table.weights.remove(name);
                }
            }
        }
        let block = block.freeze();
        self.table.prepared.extend(
            places
                .into_iter()
                .map(|(key, place)| (key, block.slice(place))),
        );
        Ok(())
    }

    /// Runs a segment without symbols, whose first buffer is `output` and whose others are in the
    /// store.
    fn run_prepack(
        &self,
        segment: &Segment,
        output: &mut [u8],
        workspaces: &Workspaces,
        machine: Machine,
    ) -> Result<(), RunError> {
        let inputs = segment.buffers[1..]
            .iter()
            .map(|buffer| self.contents(&buffer.storage, machine));
        let inputs = inputs.collect::<Result<Vec<_>, _>>()?;
        let inputs = inputs
            .iter()
            .map(|bytes| bytes.as_deref().map_or(Memory::Temporary, Memory::Read));
        let binding = Binding::new(
            segment,
            &Kernels::new(segment, machine, None),
            &Sizes::default(),
        )?;
        let memory = [Memory::Write(output)].into_iter().chain(inputs);
        let mut workspace = workspaces.lease();
        binding.launch(
            segment,
            memory,
            workspace.get(binding.workspace())?,
            |launch| launch.run(0..binding.calls.len(), &Cancellation::default()),
        )
    }
}

/// Zeroed memory from the allocator.
pub(crate) fn zeroed(bytes: usize) -> Result<Vec<u8>, EvalError> {
    bytemuck::try_zeroed_vec(bytes).map_err(|()| EvalError::OutOfMemory(bytes))
}

fn with_elements(tensor: &Tensor, bytes: Bytes) -> Result<Tensor, RunError> {
    Tensor::from_bytes(tensor.dtype(), tensor.shape(), bytes).map_err(invalid)
}

fn invalid(error: impl ToString) -> RunError {
    EvalError::WrongValue(error.to_string()).into()
}

fn weights_in(prepack: &Prepack) -> impl Iterator<Item = &Name> {
    prepack
        .segment
        .buffers
        .iter()
        .filter_map(|buffer| match &buffer.storage {
            Storage::Weight(name) => Some(name),
            _ => None,
        })
}

fn prepared_inputs(prepack: &Prepack) -> impl Iterator<Item = PreparedKey> {
    prepack.segment.buffers[1..]
        .iter()
        .filter_map(|buffer| match buffer.storage {
            Storage::Prepared(key) => Some(key),
            _ => None,
        })
}

/// The prepared buffers and the plain weights that a run of `plan` reads.
fn reads(plan: &Plan) -> (HashSet<PreparedKey>, HashSet<Name>) {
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
