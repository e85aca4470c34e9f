//! One run of a plan: statement by statement, and each long segment through all stages of its
//! pipeline.

use std::ops::Range;
use std::time::Instant;

use rustc_hash::FxHashMap;
use schwann_ir::ops::Custom;
use schwann_ir::{Datum, Name, Node, Op, Sizes, Tensor, Value};
use schwann_plan::{Program, Segment, Statement, Storage};

use crate::binding::Binding;
use crate::executable::{HostSegment, LoadedStatement};
use crate::launch::{Launch, Memory};
use crate::memory::Workspace;
use crate::outputs::Outputs;
use crate::placement::PlacementGuard;
use crate::{
    Cancellation, DeviceOutputs, DeviceTensor, ExecutionContext, HostBuffer, Mirror, RunError,
    StepTime,
};

/// What a run holds from its start to its end.
pub(crate) struct Run<'a, 'c, 's> {
    pub context: &'a ExecutionContext,
    pub workspace: Workspace<'a>,
    pub driver: Driver<'a, 'c>,
    pub state: &'c mut [&'s mut [u8]],
    /// One for each of `state`, if there is a device.
    pub mirrors: Vec<&'c mut Mirror>,
}

/// Takes a run through the stages of its pipeline, and times, checks or cancels its steps.
pub(crate) struct Driver<'a, 'c> {
    pub placement: PlacementGuard<'a>,
    pub times: Option<&'c mut Vec<StepTime>>,
    pub cancellation: Cancellation<'c>,
    pub finds_nan: bool,
    pub stream: Option<usize>,
}

/// The values of one call of a program or a region.
pub(crate) struct Frame<'f> {
    pub sizes: Sizes,
    /// The values on the host. A loop fills this map in each iteration, so its hash must be quick.
    pub values: FxHashMap<Value, Datum>,
    /// The values on the device.
    pub resident: FxHashMap<Value, DeviceTensor>,
    outputs: &'f [Value],
    /// The caller's memory for some of the `outputs`.
    output_buffers: &'f mut [Option<Box<dyn HostBuffer>>],
    /// The `outputs` that the caller wants on the device.
    pub device_outputs: Option<DeviceOutputs<'f>>,
    /// Those of them that the device has computed in place, by their index.
    pub computed_in_place: FxHashMap<usize, DeviceTensor>,
}

impl<'f> Frame<'f> {
    /// A frame without values, for a call of `program` with so many `inputs`.
    pub fn new(
        program: &'f Program,
        inputs: usize,
        sizes: Sizes,
        output_buffers: &'f mut [Option<Box<dyn HostBuffer>>],
    ) -> Self {
        assert_eq!(inputs, program.inputs.len(), "one value for each input");
        let mut values = FxHashMap::default();
        values.reserve(inputs + program.outputs.len());
        Self {
            sizes,
            values,
            resident: FxHashMap::default(),
            outputs: &program.outputs,
            output_buffers,
            device_outputs: None,
            computed_in_place: FxHashMap::default(),
        }
    }

    /// The caller's memory for `value`, if there is any with `len` bytes.
    pub fn take_output_buffer(&mut self, value: Value, len: usize) -> Option<Box<dyn HostBuffer>> {
        let buffers = self.output_buffers.iter_mut().zip(self.outputs);
        buffers
            .filter(|(_, output)| **output == value)
            .find_map(|(buffer, _)| buffer.take_if(|buffer| (**buffer).as_ref().len() >= len))
    }
}

impl Run<'_, '_, '_> {
    /// Runs `program`, whose statements have been `loaded`.
    pub fn program(
        &mut self,
        program: &Program,
        loaded: &[LoadedStatement],
        inputs: &[Datum],
        sizes: Sizes,
        output_buffers: &mut [Option<Box<dyn HostBuffer>>],
    ) -> Result<Vec<Datum>, RunError> {
        let mut frame = Frame::new(program, inputs.len(), sizes, output_buffers);
        for ((value, ty), input) in program.inputs.iter().zip(inputs) {
            input.unify(ty, &mut frame.sizes)?;
            frame.values.insert(*value, input.clone());
        }
        self.statements(program, loaded, &mut frame)?;
        let outputs = program.outputs.iter();
        Ok(outputs.map(|output| frame.values[output].clone()).collect())
    }

    /// Runs the statements of `program` in a `frame` that has its inputs.
    pub fn statements(
        &mut self,
        program: &Program,
        loaded: &[LoadedStatement],
        frame: &mut Frame,
    ) -> Result<(), RunError> {
        self.driver.cancellation.check()?;
        for (index, (statement, loaded)) in program.statements.iter().zip(loaded).enumerate() {
            self.statement(statement, loaded, frame)?;
            for value in &program.last_uses[index] {
                frame.resident.remove(value);
                if let Some(Datum::Tensor(tensor)) = frame.values.remove(value) {
                    self.workspace.recycle(tensor.into_bytes());
                }
            }
            for symbol in &program.last_symbols[index] {
                frame.sizes.forget(symbol);
            }
        }
        Ok(())
    }

    fn statement(
        &mut self,
        statement: &Statement,
        loaded: &LoadedStatement,
        frame: &mut Frame,
    ) -> Result<(), RunError> {
        match (statement, loaded) {
            (Statement::Segment(segment), LoadedStatement::Host(loaded)) => {
                self.on_host(segment, loaded, frame)
            }
            (Statement::Segment(segment), LoadedStatement::Device(loaded)) => {
                self.on_device(segment, loaded, frame)
            }
            (
                Statement::Dynamic {
                    node,
                    types,
                    regions,
                },
                LoadedStatement::Regions(loaded),
            ) => {
                let results = self.dynamic(node, regions, loaded, frame);
                let results = results.map_err(|error| error.at(&node.origin))?;
                for ((value, ty), result) in node.results.iter().zip(types).zip(results) {
                    let unified = result.unify(ty, &mut frame.sizes);
                    unified.map_err(|error| error.at(&node.origin))?;
                    frame.values.insert(*value, result);
                }
                Ok(())
            }
            _ => unreachable!("each statement is loaded as what it is"),
        }
    }

    fn dynamic(
        &mut self,
        node: &Node,
        regions: &[Program],
        loaded: &[Vec<LoadedStatement>],
        frame: &Frame,
    ) -> Result<Vec<Datum>, RunError> {
        let operands = node
            .operands
            .iter()
            .map(|value| frame.values[value].clone());
        let operands: Vec<Datum> = operands.collect();
        if let Op::Custom(custom) = &node.op {
            return self.custom(custom, &operands, &node.origin);
        }
        let mut run_region = |region: usize, inputs: &[Datum]| {
            let sizes = frame.sizes.clone();
            self.program(&regions[region], &loaded[region], inputs, sizes, &mut [])
        };
        let results = node.op.run_dynamic(&operands, &mut run_region);
        results.expect("the operator is dynamic")
    }

    fn custom(
        &mut self,
        custom: &Custom,
        operands: &[Datum],
        origin: &Name,
    ) -> Result<Vec<Datum>, RunError> {
        let start = Instant::now();
        let results = custom.run(
            &self.context.operators,
            operands,
            self.context.machine.threads,
        )?;
        let time = start..Instant::now();

        let driver = &mut self.driver;
        let kernel = || format!("custom {}", custom.name);
        let tensors = || results.iter().flat_map(Datum::tensor);
        if driver.finds_nan && tensors().any(Tensor::has_nan) {
            return Err(RunError::NotANumber {
                kernel: kernel(),
                origins: vec![origin.clone()],
            });
        }
        if let Some(times) = &mut driver.times {
            let touched = tensors().chain(operands.iter().flat_map(Datum::tensor));
            times.push(StepTime {
                kernel: kernel(),
                shape: tensors().take(1).flat_map(Tensor::shape).copied().collect(),
                origins: vec![origin.clone()],
                flops: 0,
                bytes: touched.map(|tensor| tensor.bytes().len() as u64).sum(),
                stage: driver.placement.stage(),
                spans: vec![(0, time.clone())],
                time,
                chunks: Vec::new(),
                overlaps: false,
                temporaries: Vec::new(),
            });
        }
        driver.cancellation.check()?;
        Ok(results)
    }

    fn on_host(
        &mut self,
        segment: &Segment,
        loaded: &HostSegment,
        frame: &mut Frame,
    ) -> Result<(), RunError> {
        let binding = loaded.binding(segment, &frame.sizes)?;
        let len = |buffer: usize| Some(binding.buffers[buffer].bytes);
        let mut outputs = Outputs::new(segment, len, &mut self.workspace, frame)?;
        if !self.mirrors.is_empty() {
            self.fetch_state(segment, &binding)?;
        }

        let mut output_memory = outputs.memory();
        let mut state: Vec<_> = self.state.iter_mut().map(Some).collect();
        // Memory that is missing is given as empty, which the launch then refuses.
        let buffers = segment.buffers.iter().zip(&loaded.contents);
        let memory = buffers.map(|(buffer, contents)| match (&buffer.storage, contents) {
            (_, Some(contents)) => Memory::Read(contents),
            (Storage::Input(value), _) => {
                Memory::Read(frame.values[value].tensor().map_or(&[], |own| own.bytes()))
            }
            (Storage::Output(_), _) => Memory::Write(output_memory.next().expect("made above")),
            (&Storage::State(index), _) => match state.get_mut(index).and_then(Option::take) {
                Some(bytes) => Memory::Write(bytes),
                None => Memory::Read(&[]),
            },
            _ => Memory::Temporary,
        });
        let workspace = self.workspace.get(binding.workspace())?;
        binding.launch(segment, memory, workspace, |launch| {
            self.driver.run_stages(launch, &frame.sizes)
        })?;
        drop(output_memory);

        self.context.meter.computed(binding.flops);
        outputs.finish(segment, |buffer| &binding.buffers[buffer].shape, frame);
        Ok(())
    }

    /// Fetches from the device the state that a host segment uses.
    fn fetch_state(&mut self, segment: &Segment, binding: &Binding) -> Result<(), RunError> {
        for (buffer, bound) in segment.buffers.iter().zip(&binding.buffers) {
            if let Storage::State(index) = buffer.storage
                && let Some(mirror) = self.mirrors.get_mut(index)
                && let Some(host) = self.state.get_mut(index)
            {
                mirror.fetch(host)?;
                if bound.is_written {
                    mirror.outdate();
                }
            }
        }
        Ok(())
    }
}

impl Driver<'_, '_> {
    fn run_stages(&mut self, launch: &mut Launch, sizes: &Sizes) -> Result<(), RunError> {
        let stages = launch.binding.stages(self.placement.stages());
        for (stage, calls) in stages.iter().cloned().enumerate() {
            if calls.is_empty() {
                continue;
            }
            if stages.len() > 1 {
                self.placement.go_to(stage, &self.cancellation)?;
            }
            if !self.finds_nan {
                self.run_calls(launch, calls, sizes)?;
                continue;
            }
            for call in calls {
                self.run_calls(launch, call..call + 1, sizes)?;
                if launch.gave_nan(call, sizes) {
                    return Err(RunError::nan_in(launch.step(call)));
                }
            }
        }
        Ok(())
    }

    fn run_calls(
        &mut self,
        launch: &mut Launch,
        calls: Range<usize>,
        sizes: &Sizes,
    ) -> Result<(), RunError> {
        let Some(times) = &mut self.times else {
            return launch.run(calls, &self.cancellation);
        };
        for mut time in launch.run_timed(calls, &self.cancellation, sizes)? {
            time.stage = self.placement.stage();
            times.push(time);
        }
        Ok(())
    }
}
