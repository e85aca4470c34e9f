//! What a model takes and gives, in the two forms that clients ask for.

use schwann::TensorInfo;
use serde_json::{Value, json};

use super::{VERSION, datatype};
use crate::batching::BatchedModel;

const PLATFORM: &str = "schwann";
/// A size that may vary.
const FREE: i64 = -1;

pub struct Signature {
    inputs: Vec<Port>,
    outputs: Vec<Port>,
    /// Whether requests are batched along the first axis.
    is_batched: bool,
}

struct Port {
    name: String,
    datatype: String,
    shape: Vec<i64>,
}

impl Signature {
    pub fn new(model: &BatchedModel) -> Self {
        let port = |info: &TensorInfo| {
            let shape = info
                .shape
                .iter()
                .map(|label| label.parse().unwrap_or(FREE))
                .collect();
            let datatype = datatype::name_of(info.dtype).unwrap_or(info.dtype.name());
            Port {
                name: info.name.clone(),
                datatype: datatype.into(),
                shape,
            }
        };
        Self {
            inputs: model.description.inputs.iter().map(port).collect(),
            outputs: model.description.outputs.iter().map(port).collect(),
            is_batched: model.model.max_batch_rows() > 1,
        }
    }

    /// KServe's model metadata.
    pub fn metadata(&self, name: &str) -> Value {
        let port = |port: &Port| {
            json!({
                "name": port.name,
                "datatype": port.datatype,
                "shape": port.shape,
            })
        };
        json!({
            "name": name,
            "versions": [VERSION],
            "platform": PLATFORM,
            "inputs": self.inputs.iter().map(port).collect::<Value>(),
            "outputs": self.outputs.iter().map(port).collect::<Value>(),
        })
    }

    /// Triton's model configuration. With a `max_batch_size` of 0, shapes are given in full and a
    /// request may have any number of rows.
    pub fn config(&self, name: &str) -> Value {
        let port = |port: &Port| {
            json!({
                "name": port.name,
                "data_type": format!("TYPE_{}", port.datatype),
                "dims": port.shape,
            })
        };
        let mut config = json!({
            "name": name,
            "platform": PLATFORM,
            "max_batch_size": 0,
            "input": self.inputs.iter().map(port).collect::<Value>(),
            "output": self.outputs.iter().map(port).collect::<Value>(),
        });
        if self.is_batched {
            config["dynamic_batching"] = json!({});
        }
        config
    }
}
