//! Inputs, outputs and weights that are on the device and not on the host.

use std::sync::{Arc, Mutex};

use schwann_compiler::Format;
use schwann_ir::probe::distance;
use schwann_ir::{DType, Datum, Dim, Sizes, evaluate};
use schwann_runtime::{
    Device, DeviceOutputs, DeviceTensor, Executable, ExecutionContext, Placed, RunControl,
    RunError, Store,
};
use schwann_wgpu::Restrictions;

use crate::contexts;
use crate::harness::{Case, Sample};

fn upload(device: &dyn Device, datum: &Datum) -> DeviceTensor {
    let tensor = datum.tensor().unwrap();
    let memory = device.allocate(tensor.bytes().len()).unwrap();
    memory.write(tensor.bytes()).unwrap();
    DeviceTensor {
        dtype: tensor.dtype(),
        shape: tensor.shape().to_vec(),
        memory,
    }
}

#[test]
fn any_input_and_any_output_may_be_on_the_device() {
    // The outputs are: read by both sides, made by the host, repeated, and an input.
    let text = "fn(x: float32[n, n], z: float32[n, n]) {
        a = matmul(x, x) b = atan(a) c = atan(z) d = add(b, c) e = matmul(d, a)
        return a = a, c = c, e = e, again = e, x = x
    }";
    let case = Case::new(0);
    let square = || case.random(DType::F32, &[20_i64.into(), 20_i64.into()]);
    let sample = Sample::parse(text, vec![square(), square()]);
    let device = contexts::restrict(Restrictions::default());
    let executable = sample.executable(contexts::best(1));
    let expected = executable.run(&sample.inputs, &sample.sizes).unwrap();

    for choice in 0..1 << 7 {
        let is_on_device: Vec<bool> = (0..7).map(|bit| choice >> bit & 1 == 1).collect();
        let (wanted, inputs_on_device) = is_on_device.split_at(5);
        let mut inputs = Vec::new();
        for (input, &is_on_device) in sample.inputs.iter().zip(inputs_on_device) {
            inputs.push(if is_on_device {
                Placed::Device(upload(&*device, input))
            } else {
                Placed::Host(input.clone())
            });
        }
        let given = Mutex::new(Vec::new());
        let allocate = |output: usize, dtype: DType, shape: &[usize]| {
            let memory = device.allocate(shape.iter().product::<usize>() * dtype.size())?;
            given.lock().unwrap().push((output, memory.clone()));
            Ok(memory)
        };
        let control = RunControl {
            device_outputs: Some(DeviceOutputs {
                wanted,
                allocate: &allocate,
            }),
            ..RunControl::default()
        };
        let outputs = executable.run_placed(&inputs, &Sizes::default(), control);
        let outputs = outputs.unwrap();

        let given = given.into_inner().unwrap();
        assert_eq!(given.len(), wanted.iter().filter(|&&own| own).count());
        for (output, memory) in given {
            assert!(matches!(
                &outputs[output],
                Placed::Device(tensor) if wanted[output] && Arc::ptr_eq(&tensor.memory, &memory)
            ));
        }
        for (found, expected) in outputs.iter().zip(&expected) {
            assert_eq!(found.to_host().unwrap(), *expected, "{choice:07b}");
        }
    }
}

#[test]
fn a_tensor_on_the_device_is_checked() {
    let x = Case::new(0).random(DType::F32, &[4_i64.into(), 4_i64.into()]);
    let sample = Sample::parse(
        "fn(x: float32[n, n]) { y = matmul(x, x) return y = y }",
        vec![x],
    );
    let device = contexts::restrict(Restrictions::default());
    let executable = sample.executable(contexts::best(1));
    let failure = |shape: [usize; 2]| -> RunError {
        let input = Placed::Device(DeviceTensor {
            shape: shape.to_vec(),
            ..upload(&*device, &sample.inputs[0])
        });
        let outcome = executable.run_placed(&[input], &Sizes::default(), RunControl::default());
        outcome.err().unwrap()
    };
    assert!(
        failure([2, 8])
            .to_string()
            .contains("expected float32[n, n]")
    );
    assert!(failure([5, 5]).to_string().contains("too few"));
}

#[test]
fn memory_is_read_from_any_offset() {
    let memory = contexts::restrict(Restrictions::default())
        .allocate(11)
        .unwrap();
    let bytes: Vec<u8> = (1..12).collect();
    memory.write(&bytes).unwrap();
    for offset in 0..11 {
        let mut found = vec![0; 11 - offset];
        memory.read(offset, &mut found).unwrap();
        assert_eq!(found, bytes[offset..]);
    }
    assert!(memory.read(8, &mut [0; 4]).is_err());
}

#[test]
fn copies_and_writes_keep_their_order() {
    let memory = contexts::restrict(Restrictions::default())
        .allocate(16)
        .unwrap();
    memory.write(&[1; 4]).unwrap();
    memory.copy_within(&[[0, 4]], 4).unwrap();
    memory.copy_within(&[[0, 8]], 8).unwrap();
    memory.write(&[2; 4]).unwrap();
    memory.copy_within(&[[0, 12]], 4).unwrap();
    let mut found = [0; 16];
    memory.read(0, &mut found).unwrap();
    assert_eq!(found, [[2; 4], [1; 4], [1; 4], [2; 4]].as_flattened());
    assert!(memory.write(&[0; 17]).is_err());
}

#[test]
fn a_value_between_segments_leaves_its_memory_to_the_next_run() {
    let text = "fn(x: float32[n, n]) {
        a = matmul(x, x) b = atan(a) y = matmul(b, a) return y = y
    }";
    let x = Case::new(0).random(DType::F32, &[20_i64.into(), 20_i64.into()]);
    let sample = Sample::parse(text, vec![x]);
    let device = contexts::restrict(Restrictions::default());
    let is_next_memory_new = || {
        let mut bytes = [0; 20 * 20 * 4];
        let memory = device.allocate_uninit(bytes.len()).unwrap();
        memory.read(0, &mut bytes).unwrap();
        bytes.iter().all(|&byte| byte == 0)
    };
    let executable = sample.executable(contexts::best(1));
    let run = || executable.run(&sample.inputs, &sample.sizes).unwrap();
    assert_eq!(run(), run());
    assert!(!is_next_memory_new());
    drop(executable);
    assert!(is_next_memory_new());
}

/// `x` times one weight that is transposed, plus another.
fn linear() -> Sample {
    let case = Case::new(0);
    let weights = case.weight(DType::F32, &[Dim::from(128_i64), 64_i64.into()]);
    let bias = case.weight(DType::F32, &[128_i64.into()]);
    let x = case.input(DType::F32, &[case.symbol(20), 64_i64.into()]);
    case.builder
        .output("y", x.matmul(weights.transpose_matrix()) + bias);
    case.finish()
}

fn load(sample: &Sample, store: &mut Store, context: ExecutionContext) -> Executable {
    let plan = context.plan(&sample.graph, &sample.precision);
    let executable = Executable::new(plan, store, context).unwrap();
    let found = executable.run(&sample.inputs, &sample.sizes).unwrap();
    let expected = evaluate(
        &sample.graph,
        &sample.inputs,
        &sample.sizes,
        &sample.weights,
    )
    .unwrap();
    assert!(distance(&found[0], &expected[0]) < sample.tolerance);
    executable
}

#[test]
fn weights_leave_the_host_and_come_back_for_other_plans() {
    let mut sample = linear();
    let context = contexts::best(1);
    let mut store = Store::borrowing(sample.weights.clone());
    let _first = load(&sample, &mut store, context.clone());
    assert!(store.table.weights.is_empty() && store.table.prepared.is_empty());
    assert_eq!(store.bytes_on_device(), 128 * 65 * 4);
    assert_eq!(
        store.plain_weights(context.machine).unwrap(),
        sample.weights
    );

    let mut on_host = store.clone();
    load(&sample, &mut on_host, context.machine.into());
    assert_eq!(on_host.bytes_on_device(), 0);

    let mut on_another_device = store.clone();
    contexts::restrict(Restrictions::default());
    load(&sample, &mut on_another_device, contexts::best(1));

    sample.precision.weighted = Format::Bf16;
    sample.tolerance = 2e-2;
    load(&sample, &mut store, context.clone());
    assert!(store.table.prepared.is_empty());
    assert_eq!(
        store.plain_weights(context.machine).unwrap(),
        sample.weights
    );
}

#[test]
fn concatenated_weights_leave_the_host_too() {
    let case = Case::new(0);
    let parts = [32_i64, 96].map(|rows| case.weight(DType::F32, &[rows.into(), 64_i64.into()]));
    let weights = case.builder.concat(&parts, 0).transpose_matrix();
    let x = case.input(DType::F32, &[case.symbol(20), 64_i64.into()]);
    case.builder.output("y", x.matmul(weights));
    let sample = case.finish();

    let context = contexts::best(1);
    let mut store = Store::borrowing(sample.weights.clone());
    load(&sample, &mut store, context.clone());
    assert!(store.table.weights.is_empty() && store.table.prepared.is_empty());
    assert_eq!(
        store.plain_weights(context.machine).unwrap(),
        sample.weights
    );
    load(&sample, &mut store, context.machine.into());
}

#[test]
fn plans_and_siblings_share_one_upload() {
    /// Counts the bytes that are allocated for uploads.
    struct Counting(Arc<dyn Device>, Mutex<usize>);

    impl Device for Counting {
        fn name(&self) -> String {
            self.0.name()
        }

        fn backend(&self) -> &dyn schwann_compiler::Backend {
            self.0.backend()
        }

        fn allocate(&self, len: usize) -> Result<Arc<dyn schwann_runtime::Allocation>, RunError> {
            *self.1.lock().unwrap() += len;
            self.0.allocate(len)
        }

        fn load(
            &self,
            segment: &schwann_plan::Segment,
            constants: &[Option<Arc<dyn schwann_runtime::Allocation>>],
        ) -> Result<Box<dyn schwann_runtime::DeviceSegment>, RunError> {
            self.0.load(segment, constants)
        }
    }

    let sample = linear();
    let mut context = contexts::best(1);
    let counting = Arc::new(Counting(context.device.unwrap(), Mutex::new(0)));
    context.device = Some(counting.clone());
    let mut store = Store::borrowing(sample.weights.clone());
    let _first = load(&sample, &mut store, context.clone());
    let uploaded = *counting.1.lock().unwrap();
    assert!(uploaded >= 128 * 65 * 4);

    load(&sample, &mut store.clone(), context.clone());
    let mut sibling = Store::borrowing(sample.weights.clone());
    sibling.share(&store, context.machine).unwrap();
    load(&sample, &mut sibling, context);
    assert_eq!(*counting.1.lock().unwrap(), uploaded);
    assert!(sibling.table.weights.is_empty());
}
