//! Runs and trains on memory and streams that belong to the caller, on a card or on its emulator.
//!
//! Without a driver these tests pass idly, unless `SCHWANN_TEST_CUDA` is set.
#![allow(unsafe_code)]

use std::sync::{Arc, Mutex};

use schwann::cuda::{Argument, CudaOutputs, CudaTensor};
use schwann::train::{CudaBatch, Objective, Optimizer, Parallelism, ParamGroup, Trainer};
use schwann::{DType, ErrorKind, Model, OperatorError, Options, Tensor, Value};
use schwann_cuda::nvidia::{Context, DeviceMemory, Error, Stream};
use serde_json::json;

/// Plays the part of PyTorch, which has its own memory and its own stream.
struct Caller {
    context: Arc<Context>,
    stream: Stream,
    /// What runs have asked for, which is only the second output.
    outputs: Mutex<Vec<Arc<DeviceMemory>>>,
}

impl Caller {
    fn new() -> Option<Self> {
        let context = match Context::open(0) {
            Err(Error::NoDriver { .. }) if std::env::var_os("SCHWANN_TEST_CUDA").is_none() => {
                eprintln!("skipped: there is no CUDA driver");
                return None;
            }
            context => context.unwrap(),
        };
        Some(Self {
            stream: Stream::new(&context).unwrap(),
            context,
            outputs: Mutex::default(),
        })
    }

    fn allocate(&self, shape: &[usize]) -> Arc<DeviceMemory> {
        let len = shape.iter().product::<usize>() * size_of::<f32>();
        Arc::new(DeviceMemory::new(&self.context, len).unwrap())
    }

    /// Fills `memory` by a copy on the card, which is still pending when this returns. The result
    /// is its source, which has to outlive it.
    #[must_use]
    fn write_late(&self, memory: &DeviceMemory, values: &[f32]) -> Arc<DeviceMemory> {
        let source = self.allocate(&[values.len()]);
        let len = size_of_val(values);
        assert_eq!(len, memory.len());
        // SAFETY: all three ranges are that long, and outlive their copies.
        unsafe {
            let bytes = values.as_ptr().cast();
            self.stream.upload(source.address(), bytes, len).unwrap();
            self.stream.synchronize().unwrap();
            let to = memory.address();
            self.stream.copy(to, source.address(), len).unwrap();
        }
        source
    }

    fn read(&self, memory: &DeviceMemory) -> Vec<f32> {
        let mut values = vec![0.0_f32; memory.len() / size_of::<f32>()];
        let to = values.as_mut_ptr().cast();
        // SAFETY: both ranges are that long, and outlive the copy.
        unsafe { self.stream.download(to, memory.address(), memory.len()) }.unwrap();
        self.stream.synchronize().unwrap();
        values
    }
}

impl CudaOutputs for Caller {
    fn wants(&self, output: usize) -> bool {
        output == 1
    }

    fn allocate(&self, _: usize, _: DType, shape: &[usize]) -> Result<CudaTensor, OperatorError> {
        let memory = self.allocate(shape);
        self.outputs.lock().unwrap().push(memory.clone());
        Ok(floats_in(&memory, 0, shape))
    }
}

fn floats_in(memory: &Arc<DeviceMemory>, offset: usize, shape: &[usize]) -> CudaTensor {
    assert!(offset + shape.iter().product::<usize>() * size_of::<f32>() <= memory.len());
    let address = memory.address() as usize + offset;
    // SAFETY: the elements lie within `memory`, which is freed only after the card's work is done.
    unsafe { CudaTensor::new(DType::F32, shape, 0, address, memory.clone()) }
}

fn digits(device: &str) -> Model {
    let options = Options::new().device(device).cache(false);
    schwann::compile("../../../examples/digits/model.onnx", &options).unwrap()
}

#[test]
fn a_run_works_in_the_callers_memory_and_on_its_stream() {
    let Some(caller) = Caller::new() else { return };
    let on_cpu = digits("cpu");
    let on_card = digits("cuda");
    let shape = [3, 1, 8, 8];
    // The shape repeats at new addresses, which a captured graph must not mistake for the old.
    let inputs = [(); 4].map(|()| caller.allocate(&shape));
    for (run, input) in inputs.iter().enumerate() {
        let pixels: Vec<f32> = (0..192).map(|at| (at % (run + 7)) as f32 / 10.0).collect();
        let _source = caller.write_late(input, &pixels);
        let image = Argument::Cuda(floats_in(input, 0, &shape));
        let results = on_card.run_on_stream([("image", image)], &caller, caller.stream.handle());
        let [(_, Some(Value::Tensor(digit))), (_, None)] = &results.unwrap()[..] else {
            panic!("only the first output comes to the host");
        };

        let image = Tensor::new(&shape, pixels).unwrap();
        let expected = on_cpu.run([("image", &image)]).unwrap();
        assert_eq!(digit.as_bytes(), expected.get("digit").unwrap().as_bytes());
        let expected = expected.get("probabilities").unwrap().to_vec::<f32>();
        let found = caller.read(&caller.outputs.lock().unwrap()[run]);
        assert_eq!(found.len(), 30);
        for (found, expected) in found.iter().zip(expected.unwrap()) {
            assert!((found - expected).abs() < 1e-5, "{found} for {expected}");
        }
    }
}

#[test]
fn a_tensor_that_is_misaligned_or_elsewhere_is_refused() {
    let Some(caller) = Caller::new() else { return };
    let memory = caller.allocate(&[65]);
    for (device, offset, remedy) in [("cuda", 4, "copy it first"), ("cpu", 0, "move the tensor")] {
        let image = Argument::Cuda(floats_in(&memory, offset, &[1, 1, 8, 8]));
        let stream = caller.stream.handle();
        let outcome = digits(device).run_on_stream([("image", image)], &caller, stream);
        let error = outcome.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Input);
        assert!(error.to_string().contains(remedy), "{error}");
    }
}

/// The loss is the variable `w` times the input `x`.
fn product() -> Objective {
    let scalar = json!({"dtype": "float32", "shape": []});
    let argument = |name, of| json!({"name": name, "value": {"tensor": of}, "is_default": false});
    let program = json!({
        "types": {"w": scalar, "x": scalar},
        "inputs": [{"name": "x", "shape": [], "order": null}],
        "variables": [["w", scalar]],
        "draws": false,
        "assertions": [],
        "conditions": [],
        "nodes": [{
            "operator": "aten.mul.Tensor",
            "origin": "product",
            "arguments": [argument("self", "w"), argument("other", "x")],
            "results": [scalar],
            "names": [[0, "loss"]],
        }],
        "outputs": [{"name": "loss", "value": "loss", "order": null}],
    });
    Objective::new(program.to_string()).parameter("w", 0)
}

#[test]
fn training_updates_the_callers_memory_and_follows_its_changes() {
    let Some(caller) = Caller::new() else { return };
    let stream = caller.stream.handle();
    let options = Options::new().device("cuda");
    let mut trainer = Trainer::new(0, &Parallelism::new(), &options).unwrap();
    let objective = trainer.add_objective(product()).unwrap();
    let [w, x] = [(); 2].map(|()| caller.allocate(&[]));
    let weight = floats_in(&w, 0, &[]);
    trainer.lend_cuda("w", &weight, stream).unwrap();
    let error = trainer.lend_cuda("twin", &weight, stream).unwrap_err();
    assert!(error.to_string().contains("overlap"), "{error}");

    let _input = caller.write_late(&x, &[2.0]);
    let batches = [CudaBatch {
        inputs: vec![Argument::Cuda(floats_in(&x, 0, &[]))],
        weight: 1.0,
    }];
    for (step, start) in (1..).zip([5.0, -3.0, 8.0]) {
        let _weight = caller.write_late(&w, &[start]);
        let group = ParamGroup {
            optimizer: Optimizer::Sgd {
                momentum: 0.0,
                dampening: 0.0,
                nesterov: false,
            },
            learning_rate: 0.25,
            weight_decay: 0.0,
            step,
        };
        let output = trainer.step_on_stream(objective, &batches, Some(&[group]), stream);
        let loss = output.unwrap().outputs[0][0].to_vec::<f32>().unwrap();
        assert_eq!(loss, [2.0 * start]);
        assert_eq!(caller.read(&w), [start - 0.5]);
    }
}
