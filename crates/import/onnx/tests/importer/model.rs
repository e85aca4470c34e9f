//! A short way to write ONNX models and to run them.

use prost::Message;
use schwann_ir::{DType, Datum, EvalError, Module, Sizes, Tensor, evaluate};

use crate::proto::*;

pub fn floats(shape: &[usize], values: &[f32]) -> Tensor {
    Tensor::new(shape, values.to_vec()).unwrap()
}

pub fn ints(shape: &[usize], values: &[i64]) -> Tensor {
    Tensor::new(shape, values.to_vec()).unwrap()
}

pub fn list(values: &[i64]) -> Tensor {
    ints(&[values.len()], values)
}

/// The floats 0, 1, 2 and so on.
pub fn counting(shape: &[usize]) -> Tensor {
    Tensor::from_ints(
        DType::F32,
        shape,
        0..shape.iter().product::<usize>() as i128,
    )
}

pub fn type_code(dtype: DType) -> i32 {
    use DType::*;
    let codes = [
        (F32, 1),
        (I8, 3),
        (I32, 6),
        (I64, 7),
        (Bool, 9),
        (F16, 10),
        (F64, 11),
        (U32, 12),
        (BF16, 16),
    ];
    codes
        .into_iter()
        .find(|&(listed, _)| listed == dtype)
        .expect("a type that the tests use")
        .1
}

pub fn stored(name: &str, tensor: &Tensor) -> TensorProto {
    TensorProto {
        name: name.into(),
        dims: tensor.shape().iter().map(|&size| size as i64).collect(),
        data_type: type_code(tensor.dtype()),
        raw_data: tensor.bytes().clone(),
        ..Default::default()
    }
}

fn attribute(name: &str, ty: AttributeType) -> AttributeProto {
    AttributeProto {
        name: name.into(),
        r#type: ty.into(),
        ..Default::default()
    }
}

pub fn int(name: &str, i: i64) -> AttributeProto {
    AttributeProto {
        i,
        ..attribute(name, AttributeType::Int)
    }
}

pub fn int_list(name: &str, values: &[i64]) -> AttributeProto {
    AttributeProto {
        ints: values.to_vec(),
        ..attribute(name, AttributeType::Ints)
    }
}

pub fn float(name: &str, f: f32) -> AttributeProto {
    AttributeProto {
        f,
        ..attribute(name, AttributeType::Float)
    }
}

pub fn text(name: &str, value: &str) -> AttributeProto {
    AttributeProto {
        s: value.into(),
        ..attribute(name, AttributeType::String)
    }
}

pub fn tensor(name: &str, value: &Tensor) -> AttributeProto {
    AttributeProto {
        t: Some(stored("", value).into()),
        ..attribute(name, AttributeType::Tensor)
    }
}

pub fn subgraph(name: &str, model: Model) -> AttributeProto {
    AttributeProto {
        g: Some(model.graph.into()),
        ..attribute(name, AttributeType::Graph)
    }
}

#[derive(Clone)]
pub struct Model {
    pub graph: GraphProto,
    pub opsets: Vec<OperatorSetIdProto>,
    pub functions: Vec<FunctionProto>,
}

impl Model {
    pub fn new(opset: i64) -> Self {
        Self {
            graph: GraphProto::default(),
            opsets: vec![OperatorSetIdProto {
                domain: String::new(),
                version: opset,
            }],
            functions: Vec::new(),
        }
    }

    /// Each axis is a number or a name.
    pub fn input(mut self, name: &str, dtype: DType, axes: &[&str]) -> Self {
        let axis = |text: &&str| match text.parse() {
            Ok(dim_value) => DimensionProto {
                dim_value,
                ..Default::default()
            },
            Err(_) => DimensionProto {
                dim_param: text.to_string(),
                ..Default::default()
            },
        };
        let shape = Some(TensorShapeProto {
            dim: axes.iter().map(axis).collect(),
        });
        let ty = TypeProto {
            tensor_type: Some(TensorTypeProto {
                elem_type: type_code(dtype),
                shape,
            }),
            ..Default::default()
        };
        self.graph.input.push(ValueInfoProto {
            name: name.into(),
            r#type: Some(ty),
        });
        self
    }

    pub fn weight(self, name: &str, tensor: &Tensor) -> Self {
        self.initializer(stored(name, tensor))
    }

    pub fn initializer(mut self, proto: TensorProto) -> Self {
        self.graph.initializer.push(proto);
        self
    }

    /// Adds a node that is written as `outputs = Operator inputs`, with spaces between names.
    pub fn node(mut self, line: &str, attributes: &[AttributeProto]) -> Self {
        let (outputs, call) = line.split_once(" = ").unwrap();
        let mut words = call.split(' ').map(String::from);
        self.graph.node.push(NodeProto {
            op_type: words.next().unwrap(),
            input: words.collect(),
            output: outputs.split(' ').map(String::from).collect(),
            attribute: attributes.to_vec(),
            ..Default::default()
        });
        self
    }

    pub fn output(mut self, name: &str) -> Self {
        self.graph.output.push(ValueInfoProto {
            name: name.into(),
            r#type: None,
        });
        self
    }

    pub fn bytes(&self) -> Vec<u8> {
        ModelProto {
            graph: Some(self.graph.clone()),
            opset_import: self.opsets.clone(),
            functions: self.functions.clone(),
        }
        .encode_to_vec()
    }

    #[track_caller]
    pub fn import(&self) -> Module {
        let module = schwann_onnx::import_bytes(self.bytes().into(), None).unwrap();
        module.graph.verify().unwrap();
        module
    }

    #[track_caller]
    pub fn error(&self) -> String {
        schwann_onnx::import_bytes(self.bytes().into(), None)
            .unwrap_err()
            .to_string()
    }

    #[track_caller]
    pub fn run(&self, inputs: &[&Tensor]) -> Vec<Tensor> {
        run(&self.import(), inputs).unwrap()
    }
}

pub fn run(module: &Module, inputs: &[&Tensor]) -> Result<Vec<Tensor>, EvalError> {
    let inputs: Vec<Datum> = inputs
        .iter()
        .map(|&input| Datum::Tensor(input.clone()))
        .collect();
    let outputs = evaluate(&module.graph, &inputs, &Sizes::default(), &module.weights)?;
    outputs
        .iter()
        .map(|output| output.tensor().cloned())
        .collect()
}

/// One node, whose first input has the type of `x`, or free axes. Its other inputs are constants.
pub fn single(
    op_type: &str,
    opset: i64,
    (x, is_fixed): (&Tensor, bool),
    constants: &[Tensor],
    attributes: &[AttributeProto],
) -> Model {
    let axes: Vec<String> = x
        .shape()
        .iter()
        .map(|size| {
            if is_fixed {
                size.to_string()
            } else {
                "?".into()
            }
        })
        .collect();
    let mut model = Model::new(opset).input(
        "x",
        x.dtype(),
        &axes.iter().map(String::as_str).collect::<Vec<_>>(),
    );
    let mut line = format!("y = {op_type} x");
    for (index, constant) in constants.iter().enumerate() {
        model = model.weight(&format!("c{index}"), constant);
        line += &format!(" c{index}");
    }
    model.node(&line, attributes).output("y")
}

/// The result of one node, which must be the same whether the axes of `x` are fixed or free.
#[track_caller]
pub fn apply(
    op_type: &str,
    opset: i64,
    x: &Tensor,
    constants: &[Tensor],
    attributes: &[AttributeProto],
) -> Tensor {
    let fixed = single(op_type, opset, (x, true), constants, attributes).run(&[x]);
    let mut free = single(op_type, opset, (x, false), constants, attributes).run(&[x]);
    assert_eq!(fixed, free);
    free.remove(0)
}

#[track_caller]
pub fn assert_close(actual: Tensor, expected: Tensor) {
    let distance = schwann_ir::probe::distance(
        &Datum::Tensor(actual.clone()),
        &Datum::Tensor(expected.clone()),
    );
    assert!(distance < 1e-5, "found {actual:?}, expected {expected:?}");
}

#[track_caller]
pub fn assert_mentions(message: &str, parts: &[&str]) {
    assert!(
        parts.iter().all(|part| message.contains(part)),
        "expected {parts:?} in: {message}"
    );
}
