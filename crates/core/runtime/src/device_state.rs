//! State that stays on a device between runs.

use std::sync::Arc;

use crate::{Allocation, Device, RunError};

/// The copy that a device has of some state. The contents are transferred only when the other side
/// needs them.
#[derive(Default)]
pub struct Mirror {
    copy: Option<Arc<dyn Allocation>>,
    latest: Latest,
}

/// Which side has the latest contents.
#[derive(Clone, Copy, Default, PartialEq)]
enum Latest {
    #[default]
    Host,
    Device,
    Both,
}

impl Mirror {
    /// For memory that holds only zeros, which are then never sent.
    pub fn of_zeros() -> Self {
        Self {
            copy: None,
            latest: Latest::Both,
        }
    }

    /// Brings the `host`'s memory up to date.
    pub fn fetch(&mut self, host: &mut [u8]) -> Result<(), RunError> {
        if let Some(copy) = self.copy.as_ref().filter(|_| self.latest == Latest::Device) {
            copy.read(host)?;
            self.latest = Latest::Both;
        }
        Ok(())
    }

    /// Notes that the host has changed its memory, which was up to date.
    pub fn outdate(&mut self) {
        self.latest = Latest::Host;
    }

    /// Repeats on the device a [copy](Allocation::copy_within) that the host has made in its
    /// memory.
    pub fn copy_within(&mut self, pairs: &[[usize; 2]], len: usize) -> Result<(), RunError> {
        self.copy
            .iter()
            .try_for_each(|copy| copy.copy_within(pairs, len))
    }

    /// The device's copy, brought up to date for a segment, which may be one that `writes` it.
    pub(crate) fn on(
        &mut self,
        device: &dyn Device,
        host: &[u8],
        writes: bool,
    ) -> Result<Arc<dyn Allocation>, RunError> {
        let copy = self
            .copy
            .clone()
            .map_or_else(|| device.allocate(host.len()), Ok)?;
        if self.latest == Latest::Host {
            copy.write(host)?;
            self.latest = Latest::Both;
        }
        if writes {
            self.latest = Latest::Device;
        }
        Ok(self.copy.insert(copy).clone())
    }
}
