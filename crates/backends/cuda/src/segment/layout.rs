//! Memory planning: where each buffer of a binding is.
//!
//! The arena begins with the small outputs, the fault record and the small inputs. One transfer then
//! clears the record and brings the inputs, and one takes the outputs and the record back. The
//! other buffers follow, and share memory if they are never alive together.

use std::ops::Range;

use schwann_ir::Sizes;
use schwann_runtime::{Access, Arena, DeviceBuffer};

use super::LoadedSegment;
use super::launch::Launch;
use crate::kernels::ExtraBuffer;
use crate::staging::Mailbox;

/// That of every buffer in the arena.
pub(super) const ALIGNMENT: usize = 256;

/// A larger buffer is worth a transfer of its own, which several threads stage.
const MOST_MAILED: usize = 256 << 10;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Place {
    /// At this offset in the arena.
    Arena(usize),
    /// At this address.
    Constant(u64),
    /// In the run's resident buffer with this index.
    Resident(usize),
    Counters,
    /// No launch touches it.
    Unused,
}

impl Place {
    /// The offset from the start of `range` of the arena, if the place is there.
    pub fn offset_in(self, range: &Range<usize>) -> Option<usize> {
        match self {
            Self::Arena(offset) if range.contains(&offset) => Some(offset - range.start),
            _ => None,
        }
    }
}

pub(super) struct Layout {
    /// For each of the segment's buffers, and then each extra one.
    pub places: Vec<Place>,
    /// The parts of the arena that pass through the mailbox.
    pub sent: Range<usize>,
    pub fetched: Range<usize>,
    /// The offsets of the fault record and of the libraries' workspace.
    pub fault: usize,
    pub workspace: usize,
    /// The size of the arena.
    pub len: usize,
}

impl Layout {
    pub fn has_inputs_in_mailbox(&self) -> bool {
        self.sent.len() > ALIGNMENT
    }
}

fn aligned(len: usize) -> Option<usize> {
    len.max(1).checked_next_multiple_of(ALIGNMENT)
}

impl LoadedSegment {
    /// The layout for `launches`, or `None` if its size overflows.
    pub(super) fn lay_out(
        &self,
        launches: &[Launch],
        buffers: &[DeviceBuffer],
        sizes: &Sizes,
    ) -> Option<Layout> {
        let mut lens: Vec<usize> = buffers.iter().map(|buffer| buffer.len).collect();
        let constants = self.constants.iter().map(Option::as_ref);
        let mut places: Vec<Place> = constants
            .map(|own| own.map_or(Place::Unused, |&(address, _)| Place::Constant(address)))
            .collect();
        for extra in &self.extra_buffers {
            let (len, place) = match extra {
                ExtraBuffer::Scratch(len) => (len.eval(sizes)?.try_into().ok()?, Place::Unused),
                ExtraBuffer::Counters => (0, Place::Counters),
            };
            lens.push(len);
            places.push(place);
        }
        let with_access = |has: fn(&Access) -> bool| -> Vec<usize> {
            let external = self.external.iter().copied();
            external.filter(|&own| has(&buffers[own].access)).collect()
        };
        let uploads = with_access(|access| matches!(access, Access::Upload(_)));
        let downloads = with_access(|access| matches!(access, Access::Download(_)));
        let resident = with_access(|access| matches!(access, Access::Resident(_)));
        for (index, &buffer) in resident.iter().enumerate() {
            places[buffer] = Place::Resident(index);
        }

        let mut planner = Planner {
            arena: Arena::default(),
            places,
            lens,
        };
        planner.place_mailed(&downloads)?;
        let fault = planner.arena.allocate(ALIGNMENT)?;
        planner.place_mailed(&uploads)?;
        let mailed = planner.arena.len;
        planner.place_by_life(launches, &uploads, &downloads)?;

        let workspace = planner.arena.len;
        let workspace_bytes = launches
            .iter()
            .map(|launch| launch.call.workspace_bytes())
            .max();
        Some(Layout {
            places: planner.places,
            sent: fault..mailed,
            fetched: 0..fault + ALIGNMENT,
            fault,
            workspace,
            len: workspace.checked_add(workspace_bytes.unwrap_or(0))?,
        })
    }
}

struct Planner {
    arena: Arena,
    places: Vec<Place>,
    lens: Vec<usize>,
}

impl Planner {
    /// Gives `buffer` memory, unless it has some.
    fn place(&mut self, buffer: usize) -> Option<()> {
        if self.places[buffer] == Place::Unused {
            let offset = self.arena.allocate(aligned(self.lens[buffer])?)?;
            self.places[buffer] = Place::Arena(offset);
        }
        Some(())
    }

    /// Places those of `buffers` that the mailbox has room for, beside the fault record.
    fn place_mailed(&mut self, buffers: &[usize]) -> Option<()> {
        let end = self.arena.len + Mailbox::BYTES - ALIGNMENT;
        for &buffer in buffers {
            let len = aligned(self.lens[buffer])?;
            if len <= MOST_MAILED && self.arena.len + len <= end {
                self.place(buffer)?;
            }
        }
        Some(())
    }

    /// Places the other buffers. Each lives from its first use to its last, or from the start if
    /// it is among the `uploads`, or to the end if it is among the `downloads`.
    fn place_by_life(
        &mut self,
        launches: &[Launch],
        uploads: &[usize],
        downloads: &[usize],
    ) -> Option<()> {
        let used: Vec<Vec<usize>> = launches
            .iter()
            .map(|launch| launch.call.buffers())
            .collect();
        let mut last_use = vec![None; self.places.len()];
        for (index, buffers) in used.iter().enumerate() {
            for &buffer in buffers {
                if self.places[buffer] == Place::Unused {
                    last_use[buffer] = Some(index);
                }
            }
        }
        for &buffer in downloads {
            last_use[buffer] = None;
        }

        for &buffer in uploads {
            self.place(buffer)?;
        }
        for (index, buffers) in used.iter().enumerate() {
            for &buffer in buffers {
                self.place(buffer)?;
            }
            for &buffer in buffers {
                if last_use[buffer].take_if(|last| *last == index).is_some()
                    && let Place::Arena(start) = self.places[buffer]
                {
                    self.arena
                        .release(start..start + aligned(self.lens[buffer])?);
                }
            }
        }
        downloads.iter().try_for_each(|&buffer| self.place(buffer))
    }
}
