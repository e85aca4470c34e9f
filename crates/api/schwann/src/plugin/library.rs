//! Opens a library and calls its operators.

use std::ffi::{CStr, CString, c_char, c_void};
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use schwann_ir::Tensor;
use schwann_ir::ops::{Custom, Implementation, Operators, ShapeAndType};
use schwann_os::library::Library;

use crate::plugin::{SchwannCall, SchwannOperator, SchwannTensor, SchwannWork};

const ENTRY: &str = "schwann_operators_v1";

type Function = unsafe extern "C" fn(*const SchwannCall) -> *const c_char;

/// An operator of a shared library.
struct LibraryOperator {
    shape: Function,
    compute: Function,
    /// An address that only the operator uses.
    context: usize,
    /// Keeps the functions mapped.
    _library: Arc<Library>,
}

/// Runs the code of the library at `path`, and adds its operators. A failure says what is wrong
/// with the file.
pub(crate) fn load(path: &Path, operators: &mut Operators) -> Result<(), String> {
    // SAFETY: the user has named this library, and so vouches for its code.
    let library = unsafe { Library::load_file(path) };
    let library = Arc::new(library.map_err(|error| error.to_string())?);
    // SAFETY: the header gives the function this type.
    let entry =
        unsafe { library.function::<unsafe extern "C" fn() -> *const SchwannOperator>(ENTRY) };
    let entry =
        entry.ok_or_else(|| format!("it does not define `{ENTRY}`, as schwann.h declares it"))?;
    // SAFETY: the function takes no arguments, and the library is trusted.
    let first = unsafe { entry() };
    let table = (0..).map_while(|index| {
        // SAFETY: by the header, the table goes on up to an entry without a name.
        unsafe { first.add(index).as_ref() }.filter(|entry| !entry.name.is_null())
    });
    for operator in table {
        // SAFETY: both fields are null or C strings.
        let [domain, name] = [operator.domain, operator.name]
            .map(|text| unsafe { text_at(text) }.unwrap_or_default());
        let (Some(shape), Some(compute)) = (operator.shape, operator.compute) else {
            return Err(format!("`{name}` lacks a function"));
        };
        operators.insert(
            &domain,
            &name,
            Arc::new(LibraryOperator {
                shape,
                compute,
                context: operator.context.expose_provenance(),
                _library: library.clone(),
            }),
        );
    }
    Ok(())
}

impl Implementation for LibraryOperator {
    fn infer_shapes(
        &self,
        op: &Custom,
        inputs: &[ShapeAndType],
        count: usize,
    ) -> Result<Vec<ShapeAndType>, String> {
        let inputs: Vec<_> = inputs
            .iter()
            .map(|(dtype, shape)| SchwannTensor::describing(*dtype, shape.clone()))
            .collect();
        let mut outputs = vec![SchwannTensor::BLANK; count];
        NodeContext::new(op, self.context)?.call(self.shape, &inputs, &mut outputs, 1)?;
        outputs
            .iter()
            .map(|output| output.shape_and_type().map_err(misdescribed))
            .collect()
    }

    fn run(&self, op: &Custom, inputs: &[Tensor], threads: usize) -> Result<Vec<Tensor>, String> {
        let node = NodeContext::new(op, self.context)?;
        let inputs = inputs.iter().map(aligned).collect::<Result<Vec<_>, _>>()?;
        let views: Vec<_> = inputs.iter().map(view).collect();
        let mut outputs = vec![SchwannTensor::BLANK; op.results.len()];
        node.call(self.shape, &views, &mut outputs, 1)?;
        let mut results = Vec::new();
        for output in &mut outputs {
            let (dtype, shape, bytes) = output.extent().map_err(misdescribed)?;
            let mut memory = AlignedBuffer::new(bytes)?;
            output.data = memory.bytes.as_mut_ptr().wrapping_add(memory.start).cast();
            output.bytes = bytes;
            results.push((dtype, shape, memory));
        }
        node.call(self.compute, &views, &mut outputs, threads)?;
        let tensors = results
            .into_iter()
            .map(|(dtype, shape, memory)| Tensor::from_bytes(dtype, &shape, memory.freeze()));
        tensors
            .collect::<Result<_, _>>()
            .map_err(|error| error.to_string())
    }
}

fn misdescribed(problem: String) -> String {
    format!("an output of its shape function {problem}")
}

/// What all calls for one node share.
struct NodeContext {
    attributes: Vec<(CString, Tensor)>,
    context: usize,
}

impl NodeContext {
    fn new(op: &Custom, context: usize) -> Result<Self, String> {
        let mut attributes = Vec::new();
        for (key, value) in op.keys.iter().zip(&op.values) {
            let key = CString::new(key.as_bytes())
                .map_err(|_| "the name of an attribute holds a zero byte")?;
            attributes.push((key, aligned(value)?));
        }
        Ok(Self {
            attributes,
            context,
        })
    }

    fn call(
        &self,
        function: Function,
        inputs: &[SchwannTensor],
        outputs: &mut [SchwannTensor],
        threads: usize,
    ) -> Result<(), String> {
        let named: Vec<_> = self
            .attributes
            .iter()
            .map(|(key, value)| SchwannTensor {
                name: key.as_ptr(),
                ..view(value)
            })
            .collect();
        let call = SchwannCall {
            inputs: inputs.as_ptr(),
            input_count: inputs.len(),
            outputs: outputs.as_mut_ptr(),
            output_count: outputs.len(),
            attributes: named.as_ptr(),
            attribute_count: named.len(),
            parallel_for,
            threads,
            context: std::ptr::with_exposed_provenance_mut(self.context),
        };
        // SAFETY: all that `call` points to outlives it, and the function gives null or a C string.
        unsafe { text_at(function(&call)) }.map_or(Ok(()), Err)
    }
}

unsafe extern "C" fn parallel_for(
    call: *const SchwannCall,
    count: usize,
    grain: usize,
    work: SchwannWork,
    context: *mut c_void,
) {
    // SAFETY: the operator passes on the call that it was given.
    let threads = unsafe { (*call).threads };
    let grain = grain.max(1);
    let context = context.expose_provenance();
    schwann_runtime::for_each(threads, (0..count).step_by(grain), |begin| {
        // SAFETY: the operator has asked for its work to be done on several threads.
        unsafe {
            work(
                std::ptr::with_exposed_provenance_mut(context),
                begin,
                begin + grain.min(count - begin),
            )
        }
    });
}

/// # Safety
/// `text` must be null or a C string.
unsafe fn text_at(text: *const c_char) -> Option<String> {
    // SAFETY: the caller vouches for it.
    (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }.to_string_lossy().into())
}

fn view(tensor: &Tensor) -> SchwannTensor {
    let described = SchwannTensor::describing(
        tensor.dtype(),
        tensor.shape().iter().map(|&size| size as i64),
    );
    SchwannTensor {
        data: tensor.bytes().as_ptr().cast_mut().cast(),
        bytes: tensor.bytes().len(),
        ..described
    }
}

/// `tensor`, or a copy if its data is not aligned for its type. schwann's kernels read from any
/// address, but C may not.
fn aligned(tensor: &Tensor) -> Result<Tensor, String> {
    if tensor
        .bytes()
        .as_ptr()
        .addr()
        .is_multiple_of(tensor.dtype().size())
    {
        return Ok(tensor.clone());
    }
    let mut memory = AlignedBuffer::new(tensor.bytes().len())?;
    memory.bytes[memory.start..].copy_from_slice(tensor.bytes());
    Tensor::from_bytes(tensor.dtype(), tensor.shape(), memory.freeze())
        .map_err(|error| error.to_string())
}

/// Zeroed memory that starts on a cache line.
struct AlignedBuffer {
    bytes: Vec<u8>,
    start: usize,
}

impl AlignedBuffer {
    fn new(len: usize) -> Result<Self, String> {
        const LINE: usize = 64;
        let mut bytes = Vec::<u8>::new();
        bytes
            .try_reserve_exact(len.saturating_add(LINE))
            .map_err(|_| format!("cannot allocate {len} bytes"))?;
        let start = bytes.as_ptr().align_offset(LINE);
        bytes.resize(start + len, 0);
        Ok(Self { bytes, start })
    }

    fn freeze(self) -> Bytes {
        Bytes::from(self.bytes).slice(self.start..)
    }
}
