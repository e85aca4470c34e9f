//! A model's weights, and the buffers that prepacks have made of them.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use schwann_ir::{DType, Dim, EvalError, Name, Sizes, Tensor, Type};
use schwann_plan::{
    Buffer, HeldWeight, Location, Order, Plan, Prepack, PreparedKey, Segment, Step, Storage, View,
    Weight, WeightTable,
};

use crate::binding::Binding;
use crate::launch::Memory;
use crate::memory::{Block, Workspaces};
use crate::step_jobs::Kernels;
use crate::uploads::{Constants, Uploads};
use crate::{Allocation, Cancellation, Device, Machine, RunError};

/// A model's weight table, with the means to prepare it for a plan. Clones share their memory.
///
/// A weight that a device holds whole, in any order, leaves the host unless the host reads it too.
/// It is downloaded for whatever needs it later.
#[derive(Clone, Debug, Default)]
pub struct Store {
    /// The weights and the prepared buffers on the host.
    pub table: WeightTable,
    /// The weights that only the device has.
    on_device: BTreeMap<Name, DeviceWeight>,
    uploads: Uploads,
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
            .names()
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
            let Some(theirs) = other.table.weights.get(name) else {
                continue;
            };
            // A plain copy can serve any plan.
            if self.shared.insert(name.clone()) || theirs.order.is_none() {
                self.table.weights.insert(name.clone(), theirs.clone());
            }
        }
        self.uploads.share(&other.uploads);
        for (&key, bytes) in &other.table.prepared {
            self.table
                .prepared
                .entry(key)
                .or_insert_with(|| bytes.clone());
        }
        Ok(())
    }

    /// Makes all that `plan`, which has no segment for a device, reads at run time. A weight that
    /// it reads only in another order is kept only so.
    pub fn prepare(&mut self, plan: &Plan, machine: Machine) -> Result<(), RunError> {
        self.prepare_on(plan, machine, None).map(drop)
    }

    /// Like [`Store::prepare`], and uploads what the plan reads on `device`. The host holds each of
    /// those buffers only while it is being sent.
    pub(crate) fn prepare_on(
        &mut self,
        plan: &Plan,
        machine: Machine,
        device: Option<&Arc<dyn Device>>,
    ) -> Result<Constants, RunError> {
        if !self.uploads.are_on(device) {
            self.download()?;
            self.uploads = Uploads::to(device);
        }
        let on_host = PlanReads::at(plan, Location::Host);
        let on_device = PlanReads::at(plan, Location::Device);
        let mut replacements = self.replacements(plan, &on_host)?;
        // An artifact stores a weight and a prepared buffer once only if they coincide.
        replacements.retain(|_, replacement| replacement.is_whole);
        let mut moves = self.replacements(plan, &on_device)?;
        for name in &on_device.weights {
            moves.insert(name.clone(), self.as_it_is(name)?);
        }
        moves.retain(|name, _| !on_host.weights.contains(name) && !replacements.contains_key(name));

        let mut constants = self.upload_what_exists(plan, machine)?;
        let mut unsent = on_device.prepared.clone();
        unsent.retain(|&key| !constants.contains_key(&Storage::Prepared(key)));
        let pending = self.missing_prepacks(plan, &on_host.prepared | &unsent);
        // No model depends on a new store yet, so a failure may leave it without those weights.
        let is_new = self.is_borrowed;
        let is_replaced =
            |name: &Name| is_new && (replacements.contains_key(name) || moves.contains_key(name));
        let destinations = Destinations {
            host: &on_host.prepared,
            device: &unsent,
            constants: &mut constants,
        };
        self.run_prepacks(&pending, destinations, is_replaced, machine)?;

        for name in on_host.weights {
            let weight = Weight::plain(self.plain(&name, machine)?);
            self.on_device.remove(&name);
            self.table.weights.insert(name, weight);
        }
        for (name, replacement) in replacements {
            let bytes = self.contents(&replacement.storage, machine)?;
            let weight = replacement.weight(bytes.expect("it has been prepared"))?;
            self.on_device.remove(&name);
            self.table.weights.insert(name, weight);
        }
        for (name, place) in moves {
            let memory = constants[&place.storage].clone();
            let weight = DeviceWeight { memory, place };
            self.table.weights.remove(&name);
            self.on_device.insert(name, weight);
        }
        for key in on_device.prepared.difference(&on_host.prepared) {
            self.table.prepared.remove(key);
        }
        if std::mem::take(&mut self.is_borrowed) {
            self.detach()?;
        }
        Ok(constants)
    }

    /// The device's memory for all that `plan` reads there, except what a prepack has yet to make.
    fn upload_what_exists(&mut self, plan: &Plan, machine: Machine) -> Result<Constants, RunError> {
        let mut constants = Constants::new();
        for buffer in buffers_at(plan, Location::Device) {
            let storage = &buffer.storage;
            if let Some(memory) = self.uploads.find(storage) {
                constants.insert(storage.clone(), memory);
                continue;
            }
            let Some(bytes) = self.contents(storage, machine)? else {
                continue;
            };
            // A stored buffer of the wrong size is made again.
            let is_stale = plan.prepacks.iter().any(|prepack| {
                *storage == Storage::Prepared(prepack.key) && prepack.bytes != bytes.len()
            });
            if !is_stale {
                self.uploads.send(storage.clone(), &bytes, &mut constants)?;
            }
            if let Storage::Weight(name) = storage {
                self.release(name);
            }
        }
        Ok(constants)
    }

    /// Brings the weights that only a device has back into [`Store::table`], in the device's order.
    pub fn download(&mut self) -> Result<(), RunError> {
        for (name, on_device) in &self.on_device {
            let weight = on_device.download()?;
            if let Storage::Prepared(key) = on_device.place.storage
                && on_device.place.is_whole
            {
                let bytes = weight.tensor.bytes().clone();
                self.table.prepared.insert(key, bytes);
            }
            self.table.weights.insert(name.clone(), weight);
        }
        self.on_device.clear();
        Ok(())
    }

    /// The bytes of the weights that only a device has.
    pub fn bytes_on_device(&self) -> usize {
        let weights = self.on_device.values();
        weights.map(|weight| weight.place.len()).sum()
    }

    /// The prepacks that have to run for the `needed` buffers to exist, in order.
    fn missing_prepacks<'p>(
        &self,
        plan: &'p Plan,
        mut needed: HashSet<PreparedKey>,
    ) -> Vec<&'p Prepack> {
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

    /// The weights that are among `reads` only as a packed copy, which can therefore replace them.
    fn replacements(
        &self,
        plan: &Plan,
        reads: &PlanReads,
    ) -> Result<HashMap<Name, Replacement>, RunError> {
        let mut replacements = HashMap::new();
        for prepack in &plan.prepacks {
            for HeldWeight { name, bytes, order } in &prepack.holds {
                if reads.prepared.contains(&prepack.key) && !reads.weights.contains(name) {
                    let replacement = Replacement {
                        storage: Storage::Prepared(prepack.key),
                        offset: bytes.start,
                        is_whole: bytes.len() == prepack.bytes,
                        order: Some(order.clone()),
                        ..self.as_it_is(name)?
                    };
                    replacements.insert(name.clone(), replacement);
                }
            }
        }
        Ok(replacements)
    }

    /// The weight `name` in a buffer of its own, in row-major order.
    fn as_it_is(&self, name: &Name) -> Result<Replacement, RunError> {
        let (dtype, shape) = match self.on_device.get(name) {
            Some(DeviceWeight { place, .. }) => (place.dtype, place.shape.clone()),
            None => {
                let tensor = self.weight(name)?.tensor;
                (tensor.dtype(), tensor.shape().to_vec())
            }
        };
        Ok(Replacement {
            storage: Storage::Weight(name.clone()),
            offset: 0,
            is_whole: true,
            order: None,
            dtype,
            shape,
        })
    }

    /// Drops the prepared buffers that `plan` does not read.
    pub fn retain_for(&mut self, plan: &Plan) {
        let reads = PlanReads::of(plan);
        self.table
            .prepared
            .retain(|key, _| reads.prepared.contains(key));
        self.uploads.retain(|storage| match storage {
            Storage::Prepared(key) => reads.prepared.contains(key),
            Storage::Weight(name) => reads.weights.contains(name),
            _ => true,
        });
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
        self.names()
            .map(|name| Ok((name.clone(), self.plain(name, machine)?)))
            .collect()
    }

    /// The weights that `plan` reads at run time as they are.
    pub fn read_plain(plan: &Plan) -> HashSet<Name> {
        PlanReads::of(plan).weights
    }

    /// The bytes of prepared buffers and plain weights that runs of `plan` read.
    pub fn bytes_read(plan: &Plan) -> BytesRead {
        Self::bytes_of(plan, PlanReads::of(plan))
    }

    /// The part of [`Store::bytes_read`] that the segments at `location` read.
    pub fn bytes_read_at(plan: &Plan, location: Location) -> BytesRead {
        Self::bytes_of(plan, PlanReads::at(plan, location))
    }

    fn bytes_of(plan: &Plan, mut reads: PlanReads) -> BytesRead {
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

    /// The names of all weights.
    fn names(&self) -> impl Iterator<Item = &Name> {
        self.table.weights.keys().chain(self.on_device.keys())
    }

    /// The weight as it is stored. It is downloaded if only the device has it.
    fn weight(&self, name: &Name) -> Result<Weight, RunError> {
        match (self.table.weights.get(name), self.on_device.get(name)) {
            (Some(weight), _) => Ok(weight.clone()),
            (None, Some(weight)) => weight.download(),
            (None, None) => Err(EvalError::MissingWeight(name.clone()).into()),
        }
    }

    /// Releases the mapped pages of a weight that has been read, unless it is a packed copy that
    /// runs on the host may read.
    fn release(&self, name: &Name) {
        let has_device = !self.uploads.are_on(None);
        if let Some(weight) = self.table.weights.get(name)
            && (weight.order.is_none() || has_device)
        {
            schwann_os::release(weight.tensor.bytes());
        }
    }

    /// The weight with its elements in row-major order.
    pub fn plain(&self, name: &Name, machine: Machine) -> Result<Tensor, RunError> {
        let Weight { tensor, order } = &self.weight(name)?;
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

    /// Runs `prepacks`. The results for the host share one block. A weight that
    /// `is_replaced` goes as soon as it has been read, so that a model never exists twice.
    fn run_prepacks(
        &mut self,
        prepacks: &[&Prepack],
        destinations: Destinations,
        is_replaced: impl Fn(&Name) -> bool,
        machine: Machine,
    ) -> Result<(), RunError> {
        let lasting = || {
            prepacks
                .iter()
                .filter(|prepack| destinations.host.contains(&prepack.key))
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
            if destinations.device.contains(&prepack.key) {
                let mut own = Block::new(prepack.bytes)?;
                interim.run_prepack(&prepack.segment, own.as_mut(), &workspaces, machine)?;
                let storage = Storage::Prepared(prepack.key);
                self.uploads
                    .send(storage, own.as_ref(), destinations.constants)?;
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
                interim.release(name);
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

/// Where the results of prepacks go.
struct Destinations<'a> {
    host: &'a HashSet<PreparedKey>,
    device: &'a HashSet<PreparedKey>,
    /// Receives the memory of those that go to the device.
    constants: &'a mut Constants,
}

/// A part of a buffer that holds a weight, as it is or in another order.
#[derive(Clone)]
struct Replacement {
    storage: Storage,
    /// Where the part starts, in bytes.
    offset: usize,
    /// Whether the part is all of the buffer.
    is_whole: bool,
    order: Option<Order>,
    dtype: DType,
    shape: Vec<usize>,
}

impl Replacement {
    fn len(&self) -> usize {
        self.shape.iter().product::<usize>() * self.dtype.size()
    }

    /// The weight, whose elements are `bytes`.
    fn weight(&self, bytes: Bytes) -> Result<Weight, RunError> {
        Ok(Weight {
            tensor: Tensor::from_bytes(self.dtype, &self.shape, bytes).map_err(invalid)?,
            order: self.order.clone(),
        })
    }
}

/// A weight of which the host has no copy.
#[derive(Clone)]
struct DeviceWeight {
    memory: Arc<dyn Allocation>,
    place: Replacement,
}

impl DeviceWeight {
    fn download(&self) -> Result<Weight, RunError> {
        let mut block = Block::new(self.place.len())?;
        self.memory.read(self.place.offset, block.as_mut())?;
        self.place.weight(block.freeze())
    }
}

impl fmt::Debug for DeviceWeight {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DeviceWeight")
            .field("storage", &self.place.storage)
            .finish_non_exhaustive()
    }
}

/// The prepared buffers and the plain weights that a run of a plan reads.
#[derive(Default)]
struct PlanReads {
    prepared: HashSet<PreparedKey>,
    weights: HashSet<Name>,
}

impl PlanReads {
    fn of(plan: &Plan) -> Self {
        Self::among(buffers_at(plan, Location::Host).chain(buffers_at(plan, Location::Device)))
    }

    fn at(plan: &Plan, location: Location) -> Self {
        Self::among(buffers_at(plan, location))
    }

    fn among<'p>(buffers: impl Iterator<Item = &'p Buffer>) -> Self {
        let mut reads = Self::default();
        for buffer in buffers {
            match &buffer.storage {
                Storage::Prepared(key) => _ = reads.prepared.insert(*key),
                Storage::Weight(name) => _ = reads.weights.insert(name.clone()),
                _ => {}
            }
        }
        reads
    }
}

/// The buffers of the segments of `plan` that run at `location`.
fn buffers_at(plan: &Plan, location: Location) -> impl Iterator<Item = &Buffer> {
    let segments = plan.program.segments().into_iter();
    segments
        .filter(move |segment| segment.location == location)
        .flat_map(|segment| &segment.buffers)
}
