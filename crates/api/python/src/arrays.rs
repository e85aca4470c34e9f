//! Converts between NumPy arrays and tensors, without a copy where the layout allows. No value is
//! ever changed.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::{ptr, slice};

use numpy::npyffi::{self, NPY_ARRAY_WRITEABLE, NpyTypes, PY_ARRAY_API, npy_intp};
use numpy::{PyArrayDescr, PyArrayDescrMethods, PyUntypedArray, PyUntypedArrayMethods};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::IntoPyDict;
use schwann::{DType, Tensor};

use crate::error::{failure, unsuitable};

const _: () = assert!(
    cfg!(target_endian = "little"),
    "native arrays are taken to be little-endian, like tensors"
);

/// Up to this size, copying an output is cheaper than making an object to own it.
const MAX_COPIED_BYTES: usize = 1024;

/// The elements of a C-contiguous array, which this keeps alive.
struct Borrowed {
    _array: Py<PyUntypedArray>,
    start: *const u8,
    length: usize,
}

// SAFETY: the pointer is tied to no thread, and `Py` may be dropped on any thread.
unsafe impl Send for Borrowed {}

impl AsRef<[u8]> for Borrowed {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: a contiguous array has `length` bytes at a pointer that is not null even if it is
        // empty, and NumPy will not resize it while it is referenced. Callers of `run` are told not
        // to write to it meanwhile.
        unsafe { slice::from_raw_parts(self.start, self.length) }
    }
}

/// The elements of a C-contiguous array that the trainer writes to.
pub struct Shared(Borrowed);

impl Shared {
    /// The memory of `array`, which must be contiguous and writable.
    pub fn new(name: &str, array: &Bound<PyUntypedArray>) -> PyResult<Self> {
        if !array.is_c_contiguous() || !array.getattr("flags")?.getattr("writeable")?.is_truthy()? {
            return Err(failure(format!("`{name}` must be contiguous and writable")));
        }
        let length = array.len() * array.dtype().itemsize();
        Ok(Self(Borrowed {
            start: data(array),
            length,
            _array: array.clone().unbind(),
        }))
    }
}

impl AsRef<[u8]> for Shared {
    fn as_ref(&self) -> &[u8] {
        self.0.as_ref()
    }
}

impl AsMut<[u8]> for Shared {
    fn as_mut(&mut self) -> &mut [u8] {
        // SAFETY: as for reading, and the array is writable. The trainer shares no two arrays that
        // overlap, and its users are told to leave them alone during a step.
        unsafe { slice::from_raw_parts_mut(self.0.start.cast_mut(), self.0.length) }
    }
}

/// The base object of an output array, which frees its elements.
#[pyclass(frozen, module = "schwann._native")]
struct Storage {
    _bytes: Vec<u8>,
}

/// Converts the input called `name`, which is an array or a NumPy scalar.
pub fn to_tensor(name: &str, value: &Bound<PyAny>) -> PyResult<Tensor> {
    let array = match value.cast::<PyUntypedArray>() {
        Ok(array)
            if array.is_c_contiguous() && array.dtype().is_native_byteorder() != Some(false) =>
        {
            array.clone()
        }
        _ => plain_copy(name, value)?,
    };
    let descriptor = array.dtype();
    let dtype = element_type(&descriptor).ok_or_else(|| {
        failure(format!(
            "input `{name}` is {descriptor}, which no model can take; convert it first"
        ))
    })?;
    let borrowed = Borrowed {
        start: data(&array),
        length: array.shape().iter().product::<usize>() * dtype.size(),
        _array: array.clone().unbind(),
    };
    Tensor::from_bytes(dtype, array.shape(), borrowed).map_err(failure)
}

/// Converts the output called `name` to a writable and aligned array that shares memory with
/// nothing.
pub fn to_array<'py>(
    py: Python<'py>,
    name: &str,
    tensor: Tensor,
) -> PyResult<Bound<'py, PyUntypedArray>> {
    let dtype = tensor.dtype();
    let mut shape = tensor
        .shape()
        .iter()
        .map(|&size| size as npy_intp)
        .collect::<Vec<_>>();
    let descriptor = descriptor(py, name, dtype)?;
    let mut bytes = tensor.into_bytes();
    let adopts =
        bytes.len() > MAX_COPIED_BYTES && bytes.as_ptr().addr().is_multiple_of(dtype.size());
    let (elements, flags) = if adopts {
        (bytes.as_mut_ptr(), NPY_ARRAY_WRITEABLE)
    } else {
        (ptr::null_mut(), 0)
    };
    // SAFETY: the call takes over the descriptor's reference and returns a new C-contiguous array
    // or null. `elements` is null, which makes NumPy allocate, or has the size of the shape and
    // stays alive as the array's base, below.
    let array: Bound<PyUntypedArray> = unsafe {
        let array = PY_ARRAY_API.PyArray_NewFromDescr(
            py,
            npyffi::get_type_object(py, NpyTypes::PyArray_Type),
            descriptor.into_dtype_ptr(),
            shape.len() as c_int,
            shape.as_mut_ptr(),
            ptr::null_mut(),
            elements.cast(),
            flags,
            ptr::null_mut(),
        );
        let array = Bound::from_owned_ptr_or_err(py, array);
        array
            .map_err(|error| failure(format!("NumPy cannot hold output `{name}`: {error}")))?
            .cast_into_unchecked()
    };
    if adopts {
        let storage = Bound::new(py, Storage { _bytes: bytes })?;
        // SAFETY: the call takes over the reference, and cannot fail on an array that has no base
        // yet.
        unsafe { PY_ARRAY_API.PyArray_SetBaseObject(py, array.as_array_ptr(), storage.into_ptr()) };
    } else {
        // SAFETY: NumPy has just allocated room for this shape and type, which is what `bytes`
        // holds.
        unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), data(&array), bytes.len()) };
    }
    Ok(array)
}

fn data(array: &Bound<PyUntypedArray>) -> *mut u8 {
    // SAFETY: the pointer is that of a live array.
    unsafe {
        (*npyffi::_PyArray_GET_ITEM_DATA(array.as_array_ptr()))
            .data
            .cast()
    }
}

/// Copies `value` into a C-contiguous array in native byte order.
fn plain_copy<'py>(name: &str, value: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyUntypedArray>> {
    let py = value.py();
    let subject = format!("input `{name}`");
    let numpy = py.import("numpy")?;
    // For a list or a Python number, NumPy would have to guess the dtype.
    if !value.is_instance_of::<PyUntypedArray>()
        && !value.is_instance(&numpy.getattr("generic")?)?
    {
        return Err(unsuitable(subject, "a NumPy array", value));
    }
    let copy = || {
        let native = value
            .getattr("dtype")?
            .call_method1("newbyteorder", ("=",))?;
        numpy.call_method(
            "array",
            (value, native),
            Some(&[("order", "C")].into_py_dict(py)?),
        )
    };
    Ok(copy()
        .map_err(|error| failure(format!("cannot copy {subject}: {error}")))?
        .cast_into()?)
}

fn element_type(descriptor: &Bound<PyArrayDescr>) -> Option<DType> {
    use DType::*;
    /// NumPy numbers the types of other packages from here.
    const FIRST_USER_TYPE: c_int = 256;
    let family: &[DType] = match descriptor.kind() {
        // The kinds that ml_dtypes gives its types do not tell them apart.
        _ if descriptor.num() >= FIRST_USER_TYPE => &[],
        b'f' => &[F32, F64, F16],
        b'i' => &[I64, I32, I16, I8],
        b'u' => &[U8, U16, U32, U64],
        b'b' => &[Bool],
        _ => &[],
    };
    let by_name = || DType::from_name(descriptor.typeobj().name().ok()?.to_cow().ok()?.as_ref());
    let has_size = |dtype: &DType| dtype.size() == descriptor.itemsize();
    family
        .iter()
        .copied()
        .find(has_size)
        .or_else(|| by_name().filter(has_size))
}

fn descriptor<'py>(
    py: Python<'py>,
    output: &str,
    dtype: DType,
) -> PyResult<Bound<'py, PyArrayDescr>> {
    static KNOWN: [PyOnceLock<Py<PyArrayDescr>>; DType::ALL.len()] =
        [const { PyOnceLock::new() }; DType::ALL.len()];
    let create = || {
        let from_ml_dtypes =
            |_| PyArrayDescr::new(py, py.import("ml_dtypes")?.getattr(dtype.name())?);
        PyArrayDescr::new(py, dtype.name())
            .or_else(from_ml_dtypes)
            .map(Bound::unbind)
            .map_err(|_: PyErr| {
                failure(format!(
                    "output `{output}` is {dtype}, which NumPy lacks; `pip install -U ml_dtypes`"
                ))
            })
    };
    Ok(KNOWN[dtype as usize]
        .get_or_try_init(py, create)?
        .bind(py)
        .clone())
}
