//! A model's weights, and the buffers that prepacks have made of them.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ops::Range;

use bytes::Bytes;
use schwann_ir::{DType, Dim, EvalError, Name, Sizes, Tensor, Type};
use schwann_plan::{
    Buffer, Order, Plan, Prepack, PreparedKey, Segment, Step, Storage, View, Weight, WeightTable,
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
        let reads = PlanReads::of(plan);
        let pending = self.missing_prepacks(plan, &reads);
        let replacements = self.replacements(plan, &reads)?;
        // No model depends on a new store yet, so a failure may leave it without those weights.
        let is_new = self.is_borrowed;
        let is_replaced = |name: &Name| is_new && replacements.contains_key(name);
        self.run_prepacks(&pending, &reads.prepared, is_replaced, machine)?;

        for name in reads.weights {
            let weight = Weight::plain(self.plain(&name, machine)?);
            self.table.weights.insert(name, weight);
        }
        for (name, replacement) in replacements {
            let bytes = self.table.prepared[&replacement.key].clone();
            let tensor = Tensor::from_bytes(replacement.dtype, &replacement.shape, bytes);
            let weight = Weight {
                tensor: tensor.map_err(invalid)?,
                order: Some(replacement.order),
            };
            self.table.weights.insert(name, weight);
        }
        if std::mem::take(&mut self.is_borrowed) {
            self.detach()?;
        }
        Ok(())
    }

    /// The prepacks that have to run before `plan` can, in order.
    fn missing_prepacks<'p>(&self, plan: &'p Plan, reads: &PlanReads) -> Vec<&'p Prepack> {
        let mut needed = reads.prepared.clone();
        let mut missing = Vec::new();
        for prepack in plan.prepacks.iter().rev() {
            let prepared = self.table.prepared.get(&prepack.key);
            if needed.contains(&prepack.key)
                && prepared.is_none_or(|own| own.len() != prepack.bytes)
            {
                needed.extend(prepared_inputs(prepack));
                missing.push(prepack);
            }
        }
        missing.reverse();
        missing
    }

    /// The weights that `plan` reads only as a packed copy, which can therefore replace them.
    fn replacements(
        &self,
        plan: &Plan,
        reads: &PlanReads,
    ) -> Result<HashMap<Name, Replacement>, RunError> {
        let mut replacements = HashMap::new();
        for prepack in &plan.prepacks {
            if let Some((name, order)) = &prepack.reorders
                && reads.prepared.contains(&prepack.key)
                && !reads.weights.contains(name)
            {
                let tensor = &self.weight(name)?.tensor;
                let replacement = Replacement {
                    key: prepack.key,
                    order: order.clone(),
                    dtype: tensor.dtype(),
                    shape: tensor.shape().to_vec(),
                };
                replacements.insert(name.clone(), replacement);
            }
        }
        Ok(replacements)
    }

    /// Drops the prepared buffers that `plan` does not read.
    pub fn retain_for(&mut self, plan: &Plan) {
        let keys = PlanReads::of(plan).prepared;
        self.table.prepared.retain(|key, _| keys.contains(key));
    }

    /// Drops the prepared buffers that have not replaced a weight.
    pub fn retain_replacements(&mut self) {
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
        PlanReads::of(plan).weights
    }

    /// The bytes of prepared buffers and plain weights that runs of `plan` read.
    pub fn bytes_read(plan: &Plan) -> BytesRead {
        let mut reads = PlanReads::of(plan);
        let mut bytes = BytesRead::default();
        for prepack in &plan.prepacks {
            if reads.prepared.contains(&prepack.key) {
                bytes.prepared += prepack.bytes;
            }
        }
        for buffer in plan
            .program
            .segments()
            .into_iter()
            .flat_map(|segment| &segment.buffers)
        {
            if matches!(&buffer.storage, Storage::Weight(name) if reads.weights.remove(name)) {
                bytes.plain += buffer.bytes().as_size().unwrap_or(0);
            }
        }
        bytes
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
    fn run_prepacks(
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

/// The size of the weights that runs of a plan read.
#[derive(Clone, Copy, Debug, Default)]
pub struct BytesRead {
    /// The bytes of prepared buffers, such as packed matrices.
    pub prepared: usize,
    /// The bytes of weights that are read as the model has them, such as embedding tables.
    pub plain: usize,
}

impl BytesRead {
    /// The bytes of both kinds.
    pub fn total(self) -> usize {
        self.prepared + self.plain
    }
}

/// A prepared buffer that holds a whole weight in another order.
struct Replacement {
    key: PreparedKey,
    order: Order,
    dtype: DType,
    shape: Vec<usize>,
}

/// The prepared buffers and the plain weights that a run of a plan reads.
#[derive(Default)]
struct PlanReads {
    prepared: HashSet<PreparedKey>,
    weights: HashSet<Name>,
}

impl PlanReads {
    fn of(plan: &Plan) -> Self {
        let mut reads = Self::default();
        for segment in plan.program.segments() {
            for buffer in &segment.buffers {
                match &buffer.storage {
                    Storage::Prepared(key) => _ = reads.prepared.insert(*key),
                    Storage::Weight(name) => _ = reads.weights.insert(name.clone()),
                    _ => {}
                }
            }
        }
        reads
    }
}
