//! The memory of the values that leave a segment.

use bytes::Bytes;
use schwann_ir::{Datum, Tensor, Value};
use schwann_plan::{Segment, Storage};
use smallvec::SmallVec;

use crate::memory::Workspace;
use crate::run::Frame;
use crate::{HostBuffer, RunError};

/// The values that one run of a segment gives to the host.
#[derive(Default)]
pub(crate) struct Outputs(SmallVec<[Output; 4]>);

struct Output {
    /// The index of its buffer in the segment.
    buffer: usize,
    value: Value,
    memory: OutputMemory,
}

enum OutputMemory {
    Own(Vec<u8>),
    /// The caller's, of which so many bytes are used.
    Provided(Box<dyn HostBuffer>, usize),
}

impl Outputs {
    /// Memory for each output of `segment` to whose buffer `len` gives a size.
    pub fn new(
        segment: &Segment,
        len: impl Fn(usize) -> Option<usize>,
        workspace: &mut Workspace,
        frame: &mut Frame,
    ) -> Result<Self, RunError> {
        let mut outputs = Self::default();
        for (index, buffer) in segment.buffers.iter().enumerate() {
            if let Storage::Output(value) = buffer.storage
                && let Some(len) = len(index)
            {
                let memory = match frame.take_output_buffer(value, len) {
                    Some(provided) => OutputMemory::Provided(provided, len),
                    None => OutputMemory::Own(workspace.allocate(len)?),
                };
                outputs.0.push(Output {
                    buffer: index,
                    value,
                    memory,
                });
            }
        }
        Ok(outputs)
    }

    /// The memory of each output, in the order of the segment's buffers.
    pub fn memory(&mut self) -> impl Iterator<Item = &mut [u8]> {
        self.0.iter_mut().map(|output| match &mut output.memory {
            OutputMemory::Own(bytes) => bytes.as_mut_slice(),
            OutputMemory::Provided(memory, len) => &mut (**memory).as_mut()[..*len],
        })
    }

    /// Adds the outputs to `frame`, once they are filled. `shape` gives that of each buffer.
    pub fn finish<'a>(
        self,
        segment: &Segment,
        shape: impl Fn(usize) -> &'a [usize],
        frame: &mut Frame,
    ) {
        for output in self.0 {
            let bytes: Bytes = match output.memory {
                OutputMemory::Own(bytes) => bytes.into(),
                OutputMemory::Provided(memory, len) => memory.freeze().slice(..len),
            };
            let dtype = segment.buffers[output.buffer].ty.dtype;
            let tensor = Tensor::from_bytes(dtype, shape(output.buffer), bytes);
            let tensor = tensor.expect("the buffer was made for this shape");
            frame.values.insert(output.value, Datum::Tensor(tensor));
        }
    }
}
