//! The data that a plan reads besides its inputs.

use std::collections::BTreeMap;

use bytes::Bytes;
use schwann_ir::{Name, Tensor};

use crate::{Order, PreparedKey};

/// A model's weights, and the buffers that prepacks have made of them. Clones share their memory.
#[derive(Clone, Debug, Default)]
pub struct WeightTable {
    /// The weights, by name.
    pub weights: BTreeMap<Name, Weight>,
    /// The prepared buffers. They can always be made again from the weights.
    pub prepared: BTreeMap<PreparedKey, Bytes>,
}

/// One weight.
#[derive(Clone, Debug)]
pub struct Weight {
    /// The weight's type and shape, with its elements in `order`, or else in row-major order.
    pub tensor: Tensor,
    /// Set where a packed copy has replaced the plain one. It must be a permutation.
    pub order: Option<Order>,
}

impl Weight {
    /// A weight whose elements are in row-major order.
    pub fn plain(tensor: Tensor) -> Self {
        Self {
            tensor,
            order: None,
        }
    }
}
