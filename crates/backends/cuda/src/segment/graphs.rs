//! Adds the work of a binding to the stream: launch by launch at first, and as a CUDA graph once
//! the addresses of a run repeat.

use super::binding::Binding;
use super::launch::{Addresses, Launch};
use super::layout::{Layout, Place};
use crate::device::Gpu;
use crate::nvidia::{Error, Graph};
use crate::queue::Queue;

/// PyTorch's allocator takes turns among a few addresses for the inputs and outputs of a loop.
const MOST_GRAPHS: usize = 16;

/// Another thread spoils a capture if it waits for the whole card meanwhile. Any other cause lasts.
const MOST_FAILED_CAPTURES: usize = 4;

#[derive(Default)]
pub(super) struct Graphs {
    /// The addresses of a binding's latest runs, the most recent first, each with its graph if they
    /// have come twice.
    latest: Vec<(Addresses, Option<Graph>)>,
    failed_captures: usize,
}

/// A binding's work at the addresses of one run.
pub(super) struct Work<'a> {
    pub gpu: &'a Gpu,
    pub launches: &'a [Launch],
    pub layout: &'a Layout,
    pub addresses: &'a Addresses,
}

impl Work<'_> {
    /// Clears the fault record, and brings the inputs from the mailbox.
    ///
    /// # Safety
    /// The addresses must have room for the layout until the work has run.
    pub unsafe fn begin(&self, queue: &Queue) -> Result<(), Error> {
        let sent = &self.layout.sent;
        let to = self.addresses.of(Place::Arena(sent.start));
        // SAFETY: the caller vouches for the arena.
        unsafe { queue.mailbox.send(&queue.stream, to, sent.len()) }
    }

    /// Takes the outputs and the fault record to the mailbox.
    ///
    /// # Safety
    /// As for [`Self::begin`].
    pub unsafe fn end(&self, queue: &Queue) -> Result<(), Error> {
        // SAFETY: the caller vouches for the arena.
        unsafe {
            queue.mailbox.fetch(
                &queue.stream,
                self.addresses.arena,
                self.layout.fetched.len(),
            )
        }
    }

    /// Adds `launches`, each of which may start while the one before it is ending.
    ///
    /// # Safety
    /// As for [`Self::begin`].
    pub unsafe fn launch(&self, queue: &Queue, launches: &[Launch]) -> Result<(), Error> {
        let mut follows_kernel = false;
        for Launch { call, .. } in launches {
            // SAFETY: the caller vouches for the addresses.
            unsafe {
                call.enqueue(
                    self.gpu,
                    &queue.stream,
                    self.layout,
                    self.addresses,
                    follows_kernel,
                )
            }?;
            follows_kernel |= !call.is_empty();
        }
        Ok(())
    }

    /// # Safety
    /// As for [`Self::begin`].
    unsafe fn all(&self, queue: &Queue) -> Result<(), Error> {
        // SAFETY: the caller vouches for the addresses.
        unsafe {
            self.begin(queue)?;
            self.launch(queue, self.launches)?;
            self.end(queue)
        }
    }
}

impl Binding {
    /// Adds all of the binding's work to the stream.
    ///
    /// # Safety
    /// `addresses` must have room for the layout until the work has run.
    pub unsafe fn enqueue(
        &mut self,
        gpu: &Gpu,
        queue: &Queue,
        addresses: &Addresses,
    ) -> Result<(), Error> {
        let work = Work {
            gpu,
            launches: &self.launches,
            layout: &self.layout,
            addresses,
        };
        // SAFETY: the caller vouches for the addresses.
        let enqueue = || unsafe { work.all(queue) };
        let graphs = &mut self.graphs.latest;
        let Some(index) = graphs.iter().position(|(known, _)| known == addresses) else {
            graphs.truncate(MOST_GRAPHS - 1);
            graphs.insert(0, (addresses.clone(), None));
            return enqueue();
        };
        graphs[..=index].rotate_right(1);
        let graph = &mut graphs[0].1;
        if graph.is_none() && self.graphs.failed_captures < MOST_FAILED_CAPTURES {
            *graph = queue.stream.capture(enqueue).ok();
            self.graphs.failed_captures += usize::from(graph.is_none());
        }
        match graph {
            // SAFETY: the graph was captured with these addresses.
            Some(graph) => unsafe { queue.stream.replay(graph) },
            None => enqueue(),
        }
    }
}
