//! Opening and describing models.

use std::ffi::{CString, c_char, c_void};
use std::panic::resume_unwind;
use std::sync::Arc;
use std::thread;

use schwann::plugin::SchwannTensor;
use schwann::{Model, Options, TensorInfo};

use crate::options::{self, SchwannOption};
use crate::pointers::{self, items, reference, result};
use crate::status::{Failure, Outcome, SchwannStatus, c_string, guarded};

/// A model that is ready to run.
pub struct SchwannModel {
    pub(crate) model: Arc<Model>,
    inputs: Ports,
    outputs: Ports,
}

struct Ports {
    tensors: Vec<SchwannTensor>,
    _names: Vec<CString>,
}

impl Ports {
    fn new(ports: &[TensorInfo]) -> Outcome<Self> {
        if let Some(port) = ports.iter().find(|port| port.container.is_some()) {
            return Err(Failure(
                SchwannStatus::BadModel,
                format!("C passes only tensors, and the model has `{port}`"),
            ));
        }
        let names: Vec<_> = ports.iter().map(|port| c_string(&port.name)).collect();
        let tensors = ports.iter().zip(&names).map(|(port, name)| {
            let shape = port.shape.iter().map(|label| label.parse().unwrap_or(-1));
            SchwannTensor {
                name: name.as_ptr(),
                ..SchwannTensor::describing(port.dtype, shape)
            }
        });
        Ok(Self {
            tensors: tensors.collect(),
            _names: names,
        })
    }

    /// A null model has none.
    unsafe fn give(ports: Option<&Self>, count: *mut usize) -> *const SchwannTensor {
        let tensors = ports.map_or(&[][..], |ports| &ports.tensors);
        if !count.is_null() {
            // SAFETY: the caller vouches for it.
            unsafe { count.write(tensors.len()) };
        }
        tensors.as_ptr()
    }
}

/// `compile` runs on a thread of its own: the caller's may have a small stack, and Rust would leave
/// its record of the main thread behind for leak checkers to find.
unsafe fn open<S: Send + 'static>(
    source: S,
    compile: fn(S, &Options) -> Result<Model, schwann::Error>,
    (options, option_count): (*const SchwannOption, usize),
    handle: *mut *mut SchwannModel,
) -> Outcome {
    const STACK: usize = 8 << 20;
    // SAFETY: the caller vouches for the options.
    let handle = result(handle, "`model`")?;
    let options = unsafe { options::read(options, option_count) }?;
    let thread = thread::Builder::new()
        .stack_size(STACK)
        .spawn(move || compile(source, &options));
    let thread = thread.map_err(|error| {
        Failure(
            SchwannStatus::NoResource,
            format!("cannot start a thread: {error}"),
        )
    })?;
    let model = Arc::new(thread.join().unwrap_or_else(|panic| resume_unwind(panic))?);
    let description = model.describe();
    let inputs = Ports::new(&description.inputs)?;
    let outputs = Ports::new(&description.outputs)?;
    // SAFETY: the caller vouches for the place.
    unsafe {
        handle.write(Box::into_raw(Box::new(SchwannModel {
            model,
            inputs,
            outputs,
        })))
    };
    Ok(())
}

/// Opens an artifact, or compiles an ONNX file or the folder of an encoder through the cache.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn schwann_load(
    path: *const c_char,
    options: *const SchwannOption,
    option_count: usize,
    model: *mut *mut SchwannModel,
) -> SchwannStatus {
    // SAFETY: the caller vouches for its pointers.
    guarded(|| unsafe {
        open(
            pointers::path(path, "`path`")?.to_path_buf(),
            schwann::compile,
            (options, option_count),
            model,
        )
    })
}

/// Like `schwann_load`, for the contents of an artifact or an ONNX file. They may be freed
/// afterwards.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn schwann_load_bytes(
    data: *const c_void,
    bytes: usize,
    options: *const SchwannOption,
    option_count: usize,
    model: *mut *mut SchwannModel,
) -> SchwannStatus {
    // SAFETY: the caller vouches for its pointers.
    guarded(|| unsafe {
        open(
            items(data.cast::<u8>(), bytes, "`data`")?.to_vec(),
            schwann::compile_bytes,
            (options, option_count),
            model,
        )
    })
}

/// Writes the model as one artifact. An existing file is replaced in one step, or not at all.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn schwann_save(
    model: *const SchwannModel,
    path: *const c_char,
) -> SchwannStatus {
    // SAFETY: the caller vouches for its pointers.
    guarded(|| unsafe {
        Ok(reference(model, "`model`")?
            .model
            .save(pointers::path(path, "`path`")?)?)
    })
}

/// Frees a model that no call is using, or does nothing with null. Its submitted runs go on.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn schwann_unload(model: *mut SchwannModel) {
    // SAFETY: it came from `open`, and the caller gives it up.
    unsafe { pointers::free(model) }
}

/// The name, type and shape of each input, valid as long as the model is. Their number goes to
/// `count`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn schwann_inputs(
    model: *const SchwannModel,
    count: *mut usize,
) -> *const SchwannTensor {
    // SAFETY: the caller vouches for its pointers.
    unsafe { Ports::give(model.as_ref().map(|model| &model.inputs), count) }
}

/// The same for the outputs.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn schwann_outputs(
    model: *const SchwannModel,
    count: *mut usize,
) -> *const SchwannTensor {
    // SAFETY: the caller vouches for its pointers.
    unsafe { Ports::give(model.as_ref().map(|model| &model.outputs), count) }
}
