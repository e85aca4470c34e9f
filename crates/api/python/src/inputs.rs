//! Texts and images from Python objects.

use std::fs;
use std::path::{Path, PathBuf};

use numpy::{PyUntypedArray, PyUntypedArrayMethods};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::{PyByteArray, PyBytes, PyList, PyMapping, PyString, PyTuple};
use schwann::{DType, Input};

use crate::arrays;
use crate::error::{failure, unsuitable};

/// An input that needs no GIL. A file has not been read yet.
pub enum Item {
    Input(Input),
    /// A path to an image, if the model reads images, and otherwise a text.
    Str(String),
    Path(PathBuf),
}

impl Item {
    /// Reads one text, pair of texts or image. `subject` is what errors call `value`.
    pub fn new(subject: &str, value: &Bound<PyAny>) -> PyResult<Self> {
        if value.is_instance_of::<PyString>() {
            return text(subject, value).map(Self::Str);
        }
        if let Ok(contents) = value.extract::<PyBackedBytes>() {
            return Ok(Self::Input(Input::image(&*contents)));
        }
        if let Ok(path) = value.extract() {
            return Ok(Self::Path(path));
        }
        let is_pair = value.is_instance_of::<PyTuple>() || value.is_instance_of::<PyList>();
        if let Some([first, second]) = value
            .extract::<[Bound<PyString>; 2]>()
            .ok()
            .filter(|_| is_pair)
        {
            return Ok(Self::Input(Input::pair(
                text(subject, &first)?,
                text(subject, &second)?,
            )));
        }
        let pixels = match value.cast::<PyUntypedArray>() {
            Ok(array) => from_array(subject, array),
            Err(_) if is_pil_image(value)? => from_array(subject, &from_pil(subject, value)?),
            Err(_) => Err(unsuitable(
                subject,
                "a str, a pair of them, a path, bytes, a PIL image or an array",
                value,
            )),
        };
        pixels.map(Self::Input)
    }

    /// Gives the input, after reading its file if it is one.
    pub fn load(&self, reads_images: bool) -> Result<Input, String> {
        match self {
            Self::Input(input) => Ok(input.clone()),
            Self::Str(path) if reads_images => read(path.as_ref()),
            Self::Str(text) => Ok(text.into()),
            Self::Path(path) => read(path),
        }
    }

    pub fn path(&self, reads_images: bool) -> Option<&Path> {
        match self {
            Self::Path(path) => Some(path),
            Self::Str(path) if reads_images => Some(path.as_ref()),
            _ => None,
        }
    }
}

fn read(path: &Path) -> Result<Input, String> {
    // Asked before opening, which would wait for ever on a pipe that has no writer.
    if path
        .metadata()
        .map_err(|error| error.to_string())?
        .is_file()
    {
        fs::read(path)
            .map(Input::image)
            .map_err(|error| error.to_string())
    } else {
        Err("it is not a regular file".into())
    }
}

/// Reads one item of `samples`. Samples are read for a model that does not exist yet, so a `str`
/// has to say by itself what it is.
pub fn sample(value: &Bound<PyAny>) -> PyResult<Input> {
    const EXTENSIONS: [&str; 6] = ["bmp", "gif", "jpeg", "jpg", "png", "webp"];
    let item = Item::new("it", value)?;
    let extension = item
        .path(true)
        .filter(|path| path.is_file())
        .and_then(Path::extension);
    let is_image = extension.is_some_and(|own| {
        EXTENSIONS
            .iter()
            .any(|known| own.eq_ignore_ascii_case(known))
    });
    item.load(is_image).map_err(failure)
}

/// The items of `value`, which must not be one input by itself.
pub fn list<'py>(parameter: &str, value: &Bound<'py, PyAny>) -> PyResult<Vec<Bound<'py, PyAny>>> {
    let is_bytes = value.is_instance_of::<PyBytes>() || value.is_instance_of::<PyByteArray>();
    let is_image = value
        .cast::<PyUntypedArray>()
        .is_ok_and(|array| array.ndim() == 3);
    if value.is_instance_of::<PyString>() || is_bytes || is_image || is_pil_image(value)? {
        return Err(failure(format!(
            "`{parameter}` must be a list; put a single one in brackets"
        )));
    }
    let items = value
        .try_iter()
        .ok()
        .filter(|_| value.cast::<PyMapping>().is_err());
    items
        .ok_or_else(|| unsuitable(format!("`{parameter}`"), "a list", value))?
        .collect()
}

pub fn text(subject: &str, value: &Bound<PyAny>) -> PyResult<String> {
    let text = value
        .cast::<PyString>()
        .map_err(|_| unsuitable(subject, "a str", value))?;
    text.extract::<String>().map_err(|error| {
        failure(format!(
            "{subject} is not valid Unicode: {}",
            error.value(value.py())
        ))
    })
}

/// Pillow is not imported for this: whoever has one of its images has imported it.
fn is_pil_image(value: &Bound<PyAny>) -> PyResult<bool> {
    let module = value
        .py()
        .import("sys")?
        .getattr("modules")?
        .call_method1("get", ("PIL.Image",))?;
    Ok(!module.is_none() && value.is_instance(&module.getattr("Image")?)?)
}

fn from_pil<'py>(subject: &str, image: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyUntypedArray>> {
    Ok(image
        .py()
        .import("schwann._images")?
        .call_method1("pixels", (subject, image))?
        .cast_into()?)
}

fn from_array(subject: &str, array: &Bound<PyUntypedArray>) -> PyResult<Input> {
    let wrong = || {
        let found = format!("{} of shape {:?}", array.dtype(), array.shape());
        failure(format!(
            "{subject} must be uint8 of [height, width] or [height, width, 1, 3 or 4], not {found}"
        ))
    };
    let tensor = arrays::to_tensor(subject, array)
        .ok()
        .filter(|tensor| tensor.dtype() == DType::U8)
        .ok_or_else(wrong)?;
    let (height, width, rgb) = match (tensor.shape(), tensor.as_bytes()) {
        (&[height, width, 3], rgb) => (height, width, rgb.to_vec()),
        (&[height, width] | &[height, width, 1], gray) => {
            (height, width, gray.iter().flat_map(|&y| [y; 3]).collect())
        }
        (&[height, width, 4], rgba) => (
            height,
            width,
            rgba.chunks(4)
                .flat_map(|pixel| &pixel[..3])
                .copied()
                .collect(),
        ),
        _ => return Err(wrong()),
    };
    Input::pixels(width, height, rgb)
        .map_err(|error| failure(format!("{subject} cannot be used: {error}")))
}
