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

    /// For state that lives in `memory`, on the device. The host's memory may have any contents.
    pub fn of_device(memory: Arc<dyn Allocation>) -> Self {
        Self {
            copy: Some(memory),
            latest: Latest::Device,
        }
    }

    /// Whether the device has contents that the host lacks.
    pub fn is_on_device(&self) -> bool {
        self.latest == Latest::Device
    }

    /// Brings the device's copy up to date, if there is one.
    pub fn flush(&mut self, host: &[u8]) -> Result<(), RunError> {
        if let Some(copy) = self.copy.as_ref().filter(|_| self.latest == Latest::Host) {
            copy.write(host)?;
            self.latest = Latest::Both;
        }
        Ok(())
    }

    /// Brings the `host`'s memory up to date.
    pub fn fetch(&mut self, host: &mut [u8]) -> Result<(), RunError> {
        if let Some(copy) = self.copy.as_ref().filter(|_| self.latest == Latest::Device) {
            copy.read(0, host)?;
            self.latest = Latest::Both;
        }
        Ok(())
    }

    /// Notes that the host has changed its memory, which was up to date.
    pub fn outdate(&mut self) {
        self.latest = Latest::Host;
    }

    /// Makes a [copy](Allocation::copy_within) on the device, and in the `host`'s memory unless
    /// that is out of date.
    pub fn copy_within(
        &mut self,
        host: &mut [u8],
        pairs: &[[usize; 2]],
        len: usize,
    ) -> Result<(), RunError> {
        if !self.is_on_device() {
            for &[from, to] in pairs {
                host.copy_within(from..from + len, to);
            }
        }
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
        let copy = match &self.copy {
            Some(copy) => copy.clone(),
            None if self.latest == Latest::Host => device.allocate_uninit(host.len())?,
            None => device.allocate(host.len())?,
        };
        if copy.size() < host.len() {
            return Err(RunError::wrong_size());
        }
        self.copy = Some(copy.clone());
        self.flush(host)?;
        if writes {
            self.latest = Latest::Device;
        }
        Ok(copy)
    }
}
