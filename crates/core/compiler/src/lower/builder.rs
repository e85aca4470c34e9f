//! The state of one segment while it is lowered.

use std::any::{Any, TypeId};
use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use schwann_ir::{Dim, Graph, Name, Node, Tensor, Type, Value};
use schwann_plan::{Buffer, Compute, Location, Segment, Step, Storage, View, row_major};

use super::layout::CopyKey;
use super::{GraphContext, Uses};
use crate::{Backend, Precision};

/// Collects the buffers and steps of a segment. A [`Backend`] lowers nodes through it.
pub struct SegmentBuilder<'a> {
    pub(super) context: GraphContext<'a>,
    pub(super) uses: Uses<'a>,
    pub(super) segment: Segment,
    /// Where the next steps run.
    pub(super) location: Location,
    /// What the next steps are attributed to in profiles and errors.
    pub(super) attribution: Attribution,
    /// Where each value is, once it has been lowered.
    views: HashMap<Value, View>,
    /// Where values should be written, as far as that has been decided.
    pub(super) destinations: HashMap<Value, View>,
    /// Copies that were made for one kernel, for others to share.
    pub(super) copies: HashMap<CopyKey, View>,
    /// The back ends' own caches of derived operands, by their type.
    caches: HashMap<TypeId, Box<dyn Any>>,
    /// The collectives that have started and not yet finished, by their result.
    pub(super) in_flight: HashMap<Value, &'a Node>,
    /// In a segment for a device, the buffers that the host fills before the first run.
    frozen: HashSet<usize>,
    /// Steps that compute the same share one kernel, and with equal layouts one binding.
    computes: HashSet<Arc<Compute>>,
}

/// The part of the graph that a step belongs to.
#[derive(Default)]
pub(super) struct Attribution {
    origins: Vec<Name>,
    shape: Vec<Dim>,
}

impl<'a> SegmentBuilder<'a> {
    pub(super) fn new(context: GraphContext<'a>, location: Location, uses: Uses<'a>) -> Self {
        Self {
            context,
            uses,
            segment: Segment {
                location,
                ..Segment::default()
            },
            location,
            attribution: Attribution::default(),
            views: HashMap::new(),
            destinations: HashMap::new(),
            copies: HashMap::new(),
            caches: HashMap::new(),
            in_flight: HashMap::new(),
            frozen: HashSet::new(),
            computes: HashSet::new(),
        }
    }

    /// The graph that is being lowered.
    pub fn graph(&self) -> &'a Graph {
        self.context.graph
    }

    /// The precision that the graph is compiled in.
    pub fn precision(&self) -> &'a Precision {
        self.context.precision
    }

    /// The back end that the next steps are for.
    pub fn backend(&self) -> &'a dyn Backend {
        self.context.backends.at(self.location)
    }

    /// The readers of each value.
    pub fn uses(&self) -> &Uses<'a> {
        &self.uses
    }

    /// The type of the result of `node`.
    pub fn result_type(&self, node: &Node) -> &'a Type {
        self.graph().ty(node.results[0])
    }

    /// Where the memory of `view` comes from.
    pub fn storage(&self, view: &View) -> &Storage {
        &self.segment.buffers[view.buffer].storage
    }

    /// A cache for operands that a back end has derived, such as quantized rows, so that several
    /// nodes can share them. It is emptied where activations are recomputed.
    pub fn cache<T: Any + Default>(&mut self) -> &mut T {
        self.caches
            .entry(TypeId::of::<T>())
            .or_insert_with(|| Box::new(T::default()))
            .downcast_mut()
            .expect("a cache is stored under its own type")
    }

    /// Forgets all derived operands, which would otherwise stay alive until they are used again.
    pub(super) fn clear_caches(&mut self) {
        self.copies.clear();
        self.caches.clear();
    }

    /// Where operand `index` of `node` is.
    pub fn operand(&mut self, node: &Node, index: usize) -> View {
        self.view(node.operands[index])
    }

    pub(super) fn view(&mut self, value: Value) -> View {
        self.finish_communication(value);
        if let Some(view) = self.views.get(&value) {
            return view.clone();
        }
        let storage = match self.context.state.get(&value) {
            Some(&index) => Storage::State(index),
            None => Storage::Input(value),
        };
        let input = self.buffer(storage, self.graph().ty(value));
        self.views.insert(value, input.clone());
        input
    }

    /// Notes that `value` is in `view`, and copies it to the segment's output if it is one.
    pub(super) fn define(&mut self, value: Value, view: View) {
        if self.uses.is_output(value) {
            let output = self.destination(value, &row_major(view.rank()));
            self.copy(&output, &view);
        }
        self.views.insert(value, view);
    }

    /// A new buffer, in row-major order.
    pub(super) fn buffer(&mut self, storage: Storage, ty: &Type) -> View {
        let index = self.segment.buffers.len();
        if self.is_prepacking() {
            self.frozen.insert(index);
        }
        self.segment.buffers.push(Buffer {
            storage,
            ty: ty.clone(),
        });
        View::dense(index, ty.dtype, &ty.shape)
    }

    /// A new temporary, in row-major order.
    pub fn temporary(&mut self, ty: &Type) -> View {
        self.buffer(Storage::Temporary, ty)
    }

    /// A new buffer that holds `value`.
    pub fn constant(&mut self, value: Tensor) -> View {
        let ty = value.ty();
        self.buffer(Storage::Constant(value), &ty)
    }

    /// Adds a step, unless its output is always empty, and returns that output: operand 0.
    pub fn emit(&mut self, compute: Compute, operands: Vec<View>) -> View {
        let output = operands[0].clone();
        if output.shape.iter().any(|size| size.is(0)) {
            return output;
        }
        let compute = match self.computes.get(&compute) {
            Some(shared) => shared.clone(),
            None => {
                let compute = Arc::new(compute);
                self.computes.insert(compute.clone());
                compute
            }
        };
        self.segment.steps.push(Step {
            compute,
            operands,
            shape: self.attribution.shape.clone(),
            origins: self.attribution.origins.clone(),
        });
        output
    }

    /// Attributes the next steps to `nodes`, which compute `result`.
    pub(super) fn attribute_to<'n>(
        &mut self,
        result: Value,
        nodes: impl IntoIterator<Item = &'n Node>,
    ) {
        let mut origins: Vec<Name> = nodes.into_iter().map(|node| node.origin.clone()).collect();
        origins.retain(|origin| !origin.is_empty());
        origins.dedup();
        let shape = self.graph().ty(result).shape.clone();
        self.attribution = Attribution { origins, shape };
    }

    /// Lets `emit` add steps for `location`.
    pub(super) fn at<T>(&mut self, location: Location, emit: impl FnOnce(&mut Self) -> T) -> T {
        let previous = std::mem::replace(&mut self.location, location);
        let result = emit(self);
        self.location = previous;
        result
    }

    /// Whether the next steps are the host's, in a segment for a device.
    pub(super) fn is_prepacking(&self) -> bool {
        self.location != self.segment.location
    }

    /// In a segment for a device: whether the host computes `value` before the first run.
    pub fn is_frozen(&self, value: Value) -> bool {
        self.context.assignment.is_frozen(value)
    }

    /// In a segment for a device: whether [`Self::prepack`] may read `view`.
    pub fn can_prepack(&self, view: &View) -> bool {
        self.frozen.contains(&view.buffer) && view.dims().all(|dim| dim.as_const().is_some())
    }

    /// In a segment for a device: lets `emit` add steps that the host runs once, before the first
    /// run. They may read only their own results and views that [`Self::can_prepack`].
    pub fn prepack<T>(&mut self, emit: impl FnOnce(&mut Self) -> T) -> T {
        self.at(Location::Host, emit)
    }
}
