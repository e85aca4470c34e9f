//! Borrows the elements of PyTorch's tensors through DLPack's exchange API. That takes no call into
//! Python, which matters when hundreds of weights are passed in every run.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::slice;

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::IntoPyDict;
use pyo3::{ffi, intern};
use schwann::cuda::{Argument, CudaTensor};
use schwann::{DType, Tensor, Value};

use crate::error::{failure, unsuitable};

const MAJOR_VERSION: u32 = 1;
const CPU: i32 = 1;
const CUDA: i32 = 2;

/// DLPack's `DLTensor`.
#[repr(C)]
struct DlTensor {
    data: *const u8,
    device_type: i32,
    device_id: i32,
    rank: i32,
    type_code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

type Describe = unsafe extern "C" fn(*mut ffi::PyObject, *mut DlTensor) -> c_int;

/// DLPack's `DLPackExchangeAPI`, up to the function that is used here.
#[repr(C)]
struct ExchangeApi {
    version: [u32; 2],
    earlier_fields: [*const c_void; 4],
    describe: Option<Describe>,
}

/// The class `torch.Tensor`, and the function that describes its instances.
struct Exchange {
    class: Py<PyAny>,
    describe: Describe,
}

impl Exchange {
    fn find(py: Python) -> PyResult<Self> {
        let class = py.import("torch")?.getattr("Tensor")?;
        let capsule = class.getattr("__dlpack_c_exchange_api__")?;
        // SAFETY: the call takes any object, and gives null with an exception unless that is a
        // capsule of this name.
        let api =
            unsafe { ffi::PyCapsule_GetPointer(capsule.as_ptr(), c"dlpack_exchange_api".as_ptr()) };
        if api.is_null() {
            return Err(PyErr::fetch(py));
        }
        // SAFETY: the table lasts as long as the process. Every version begins with its number, and
        // this one has this layout.
        let describe = unsafe {
            if *api.cast::<u32>() == MAJOR_VERSION {
                (*api.cast::<ExchangeApi>()).describe
            } else {
                None
            }
        };
        let describe = describe
            .ok_or_else(|| failure("this PyTorch has another DLPack interface; update schwann"))?;
        Ok(Self {
            class: class.unbind(),
            describe,
        })
    }
}

/// The elements of a contiguous tensor, which this keeps alive.
struct Borrowed {
    _tensor: Py<PyAny>,
    start: *const u8,
    length: usize,
}

// SAFETY: the pointer is tied to no thread, and `Py` may be dropped on any thread.
unsafe impl Send for Borrowed {}

impl AsRef<[u8]> for Borrowed {
    fn as_ref(&self) -> &[u8] {
        if self.length == 0 {
            return &[];
        }
        // SAFETY: a contiguous tensor has `length` bytes there. As during PyTorch's own operators,
        // no other thread may resize or write it meanwhile.
        unsafe { slice::from_raw_parts(self.start, self.length) }
    }
}

/// Converts the input called `name`, which must be in the CPU's memory.
pub fn to_tensor(name: &str, value: &Bound<PyAny>) -> PyResult<Tensor> {
    match to_argument(name, value)? {
        Argument::Host(Value::Tensor(tensor)) => Ok(tensor),
        _ => Err(failure(format!(
            "input `{name}` is on a GPU, but was on the CPU when the model was compiled; move it"
        ))),
    }
}

/// Converts the input called `name`. PyTorch copies it only if it is not contiguous, or is on a GPU
/// and not aligned.
pub fn to_argument(name: &str, value: &Bound<PyAny>) -> PyResult<Argument> {
    if let Some(argument) = borrow(name, value)? {
        return Ok(argument);
    }
    let py = value.py();
    let format = py.import("torch")?.getattr("contiguous_format")?;
    let keywords = [("memory_format", format)].into_py_dict(py)?;
    let detached = value.call_method0(intern!(py, "detach"))?;
    let copy = detached.call_method(intern!(py, "clone"), (), Some(&keywords))?;
    borrow(name, &copy)?.ok_or_else(|| {
        failure(format!(
            "input `{name}` has no elements in the memory of the CPU or of a CUDA device"
        ))
    })
}

/// Borrows the CUDA tensor called `name`, which is to be written.
pub fn in_place(name: &str, value: &Bound<PyAny>) -> PyResult<CudaTensor> {
    match borrow(name, value)? {
        Some(Argument::Cuda(tensor)) => Ok(tensor),
        _ => Err(failure(format!(
            "`{name}` must be contiguous, aligned and on a CUDA device"
        ))),
    }
}

/// Borrows a tensor's elements, or gives `None` unless they lie in row-major order in the CPU's
/// memory, or aligned in that of a CUDA device.
fn borrow(name: &str, value: &Bound<PyAny>) -> PyResult<Option<Argument>> {
    static EXCHANGE: PyOnceLock<Exchange> = PyOnceLock::new();
    let py = value.py();
    let exchange = EXCHANGE.get_or_try_init(py, || Exchange::find(py))?;
    if !value.get_type().is_subclass(exchange.class.bind(py))? {
        return Err(unsuitable(format!("input `{name}`"), "a tensor", value));
    }
    let mut description = MaybeUninit::<DlTensor>::uninit();
    // SAFETY: the object is a tensor, and the GIL is held. The call fills in the description, or
    // sets an exception.
    let description = unsafe {
        if (exchange.describe)(value.as_ptr(), description.as_mut_ptr()) != 0 {
            return Err(PyErr::fetch(py));
        }
        description.assume_init()
    };
    let for_each_axis = |numbers: *const i64| match description.rank {
        0 => &[][..],
        // SAFETY: both lists have a number for each axis, and stay as they are until Python runs
        // again.
        rank => unsafe { slice::from_raw_parts(numbers, rank as usize) },
    };
    let shape: Vec<usize> = for_each_axis(description.shape)
        .iter()
        .map(|&size| size as usize)
        .collect();
    let dtype = element_type(&description).ok_or_else(|| {
        failure(format!(
            "input `{name}` has a dtype that no model can take; convert it first"
        ))
    })?;

    let mut count = 1;
    let mut is_contiguous = true;
    for (&size, &stride) in shape.iter().zip(for_each_axis(description.strides)).rev() {
        is_contiguous &= size == 1 || stride as usize == count;
        count *= size;
    }
    let start = description
        .data
        .wrapping_add(description.byte_offset as usize);
    let is_usable = match description.device_type {
        CPU => true,
        CUDA => start.addr().is_multiple_of(CudaTensor::ALIGNMENT),
        _ => false,
    };
    if count > 0 && !(is_usable && is_contiguous && !description.data.is_null()) {
        return Ok(None);
    }
    if description.device_type == CUDA {
        let ordinal = description.device_id as usize;
        let address = if count == 0 { 0 } else { start.addr() };
        let owner = value.clone().unbind();
        // SAFETY: PyTorch uses the primary context, and a contiguous tensor has all its elements
        // there. Its allocator reuses memory only in the order of the stream, as for its own
        // operators.
        let tensor = unsafe { CudaTensor::new(dtype, &shape, ordinal, address, owner) };
        return Ok(Some(Argument::Cuda(tensor)));
    }
    let borrowed = Borrowed {
        _tensor: value.clone().unbind(),
        start,
        length: count * dtype.size(),
    };
    let tensor = Tensor::from_bytes(dtype, &shape, borrowed).map_err(failure)?;
    Ok(Some(Argument::Host(Value::Tensor(tensor))))
}

fn element_type(description: &DlTensor) -> Option<DType> {
    use DType::*;
    let family: &[DType] = match description.type_code {
        0 => &[I64, I32, I16, I8],
        1 => &[U8, U16, U32, U64],
        2 => &[F32, F64, F16],
        4 => &[BF16],
        6 => &[Bool],
        _ => &[],
    };
    family
        .iter()
        .copied()
        .find(|dtype| description.lanes == 1 && dtype.size() * 8 == usize::from(description.bits))
}
