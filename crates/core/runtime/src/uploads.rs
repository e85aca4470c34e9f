//! The buffers that a [`Store`](crate::Store) has sent to a device.

use std::collections::HashMap;
use std::fmt;
use std::sync::{Arc, Weak};

use schwann_plan::Storage;

use crate::{Allocation, Device, RunError};

/// The device's memory for the weights, prepared buffers and constants of one plan.
pub(crate) type Constants = HashMap<Storage, Arc<dyn Allocation>>;

/// What has been uploaded for a model, so that all its plans share it.
#[derive(Clone, Default)]
pub(crate) struct Uploads {
    device: Option<Arc<dyn Device>>,
    /// A buffer lives as long as a segment that reads it, or a store with a weight in it.
    buffers: HashMap<Storage, Weak<dyn Allocation>>,
}

impl Uploads {
    /// No uploads yet, for `device`.
    pub fn to(device: Option<&Arc<dyn Device>>) -> Self {
        Self {
            device: device.cloned(),
            ..Self::default()
        }
    }

    pub fn are_on(&self, device: Option<&Arc<dyn Device>>) -> bool {
        match (&self.device, device) {
            (Some(own), Some(device)) => Arc::ptr_eq(own, device),
            (own, device) => own.is_none() && device.is_none(),
        }
    }

    /// The earlier upload of `storage`, if that is still alive.
    pub fn find(&self, storage: &Storage) -> Option<Arc<dyn Allocation>> {
        self.buffers.get(storage)?.upgrade()
    }

    /// Uploads `bytes` as the contents of `storage`, and adds the memory to `constants`.
    pub fn send(
        &mut self,
        storage: Storage,
        bytes: &[u8],
        constants: &mut Constants,
    ) -> Result<(), RunError> {
        let device = self.device.as_ref();
        let device = device.expect("the plan was made for a device");
        let memory = device.allocate_uninit(bytes.len())?;
        memory.write(bytes)?;
        schwann_os::release(bytes);
        self.buffers
            .insert(storage.clone(), Arc::downgrade(&memory));
        constants.insert(storage, memory);
        Ok(())
    }

    /// Takes over the buffers of `other`, unless they are on another device.
    pub fn share(&mut self, other: &Self) {
        if self.device.is_none() {
            self.device.clone_from(&other.device);
        }
        if self.are_on(other.device.as_ref()) {
            self.buffers.extend(other.buffers.clone());
        }
    }

    /// Forgets every buffer for which `keep` is false.
    pub fn retain(&mut self, keep: impl Fn(&Storage) -> bool) {
        self.buffers.retain(|storage, _| keep(storage));
    }
}

impl fmt::Debug for Uploads {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Uploads")
            .field("buffers", &self.buffers.len())
            .finish_non_exhaustive()
    }
}
