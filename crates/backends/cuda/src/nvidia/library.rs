//! Finds NVIDIA's libraries, and calls into them.
//!
//! The types and signatures are cudarc's. Its loader is not used: that panics where a library is
//! missing, accepts any major version, and does not look in pip's folders.

use std::ffi::{CStr, c_char, c_void};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::{fs, ptr};

use parking_lot::Mutex;

use super::Error;

static FOLDERS: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

/// Adds a folder in which to look for the libraries that the system's loader does not find, such as
/// pip's `nvidia/cu13/lib`. This loads nothing.
pub fn add_library_folder(folder: PathBuf) {
    let mut folders = FOLDERS.lock();
    if !folders.contains(&folder) {
        folders.push(folder);
    }
}

/// One of NVIDIA's libraries. Once loaded, it stays.
pub(super) struct Library {
    file: &'static str,
    /// How the names begin of the files that the library loads by itself, but may not find.
    companions: &'static [&'static str],
    /// Turns a function's name and its nonzero status into an error.
    error: fn(&'static str, u32) -> Error,
    loaded: OnceLock<schwann_os::library::Library>,
}

pub(super) static DRIVER: Library = Library::new(["libcuda.so.1", "nvcuda.dll"], &[], driver_error);

impl Library {
    /// Describes a library, given its file names on Linux and on Windows.
    pub const fn new(
        [linux, windows]: [&'static str; 2],
        companions: &'static [&'static str],
        error: fn(&'static str, u32) -> Error,
    ) -> Self {
        Self {
            file: if cfg!(windows) { windows } else { linux },
            companions,
            error,
            loaded: OnceLock::new(),
        }
    }

    /// Loads the library, unless it is loaded. A failure is not remembered, since a folder may be
    /// added later.
    pub fn load(&self) -> Result<&schwann_os::library::Library, Error> {
        if let Some(loaded) = self.loaded.get() {
            return Ok(loaded);
        }
        // A bare name also finds the copy that PyTorch has loaded, wherever that came from.
        let mut found = open(Path::new(self.file));
        for folder in FOLDERS.lock().iter() {
            let path = folder.join(self.file);
            if found.is_err() && path.exists() {
                found = open(&path);
                self.load_companions(folder);
            }
        }
        let found = found.map_err(|error| self.missing(error.to_string()))?;
        Ok(self.loaded.get_or_init(|| found))
    }

    fn load_companions(&self, folder: &Path) {
        for file in fs::read_dir(folder).into_iter().flatten().flatten() {
            let name = file.file_name();
            let name = name.to_string_lossy();
            if self.companions.iter().any(|start| name.starts_with(start)) {
                // If this fails and the file is needed, the library says so itself.
                std::mem::forget(open(&file.path()));
            }
        }
    }

    fn missing(&self, cause: String) -> Error {
        if ptr::eq(self, &DRIVER) {
            return Error::NoDriver { cause };
        }
        let file = self.file;
        Error::MissingLibrary { file, cause }
    }

    /// The function `name`, which has the signature of `_declaration`. `cache` keeps its address.
    ///
    /// # Safety
    /// `_declaration` must be cudarc's declaration of `name`, and `cache` must serve no other name.
    pub unsafe fn function<D: Declaration>(
        &self,
        name: &str,
        cache: &OnceLock<usize>,
        _declaration: D,
    ) -> Result<D::Foreign, Error> {
        let address = match cache.get() {
            Some(address) => *address,
            None => {
                // SAFETY: any symbol can be read as an address.
                let symbol = unsafe { self.load()?.function::<*const c_void>(name) };
                let symbol = symbol.ok_or_else(|| self.missing(format!("it lacks {name}")))?;
                *cache.get_or_init(|| symbol.expose_provenance())
            }
        };
        let pointer = ptr::with_exposed_provenance::<c_void>(address);
        // SAFETY: `Foreign` is a function pointer, with the signature that the caller vouches for.
        Ok(unsafe { std::mem::transmute_copy(&pointer) })
    }

    /// Makes a result of the status that `function` returned.
    pub fn check(&self, function: &'static str, status: u32) -> Result<(), Error> {
        match status {
            0 => Ok(()),
            _ => Err((self.error)(function, status)),
        }
    }

    /// Describes a failed call. `namer` is the library's function from a status to a static string.
    pub fn failed_call(&self, namer: &str, function: &'static str, status: u32) -> Error {
        type Namer = unsafe extern "C" fn(u32) -> *const c_char;
        let loaded = self.loaded.get();
        // SAFETY: NVRTC, cuBLASLt and cuDNN each have such a function, which takes any number.
        let name = unsafe {
            let namer = loaded.and_then(|library| library.function::<Namer>(namer));
            status_name(namer.map_or(ptr::null(), |namer| namer(status)), status)
        };
        Error::Call {
            function,
            status: name,
        }
    }
}

fn open(path: &Path) -> std::io::Result<schwann_os::library::Library> {
    // SAFETY: NVIDIA's libraries are trusted, as is whoever chose the folders.
    unsafe { schwann_os::library::Library::load(path) }
}

/// # Safety
/// `name` must be null or a C string.
unsafe fn status_name(name: *const c_char, status: u32) -> String {
    if name.is_null() {
        return format!("status {status}");
    }
    // SAFETY: the caller vouches for the string.
    unsafe { CStr::from_ptr(name) }.to_string_lossy().into()
}

fn driver_error(function: &'static str, status: u32) -> Error {
    type Namer = unsafe extern "C" fn(u32, *mut *const c_char) -> u32;
    if status == cudarc::driver::sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY as u32 {
        return Error::OutOfMemory;
    }
    let mut name = ptr::null();
    let loaded = DRIVER.loaded.get();
    // SAFETY: `cuGetErrorName` takes any number, and gives a static string or null.
    let status = unsafe {
        if let Some(namer) = loaded.and_then(|driver| driver.function::<Namer>("cuGetErrorName")) {
            namer(status, &mut name);
        }
        status_name(name, status)
    };
    Error::Call { function, status }
}

/// The type of one of cudarc's functions.
pub(super) trait Declaration {
    /// The type of the C function behind it. The status is a number, because a newer library may
    /// return one that cudarc's enum lacks.
    type Foreign: Copy;
}

macro_rules! declarations {
    () => {};
    ($first:ident $($rest:ident)*) => {
        impl<Status, $first, $($rest),*> Declaration for unsafe fn($first, $($rest),*) -> Status {
            type Foreign = unsafe extern "C" fn($first, $($rest),*) -> u32;
        }
        declarations!($($rest)*);
    };
}
declarations!(A B C D E F G H I J K L M N O P);

/// An address on the card, as the pointer that cuBLASLt and cuDNN take it as.
pub(super) fn device_pointer(address: u64) -> *mut c_void {
    ptr::with_exposed_provenance_mut(address as usize)
}

/// A handle of NVIDIA's, or an address on the host.
#[derive(Clone, Copy, Debug)]
pub(super) struct Handle<T>(pub T);

// SAFETY: NVIDIA's handles belong to no thread. Where a library forbids concurrent calls on one,
// its wrapper holds a lock.
unsafe impl<T> Send for Handle<*mut T> {}
// SAFETY: as for `Send`.
unsafe impl<T> Sync for Handle<*mut T> {}

/// `status!(LIBRARY, name(arguments))` calls the function that the module `sys` in scope declares,
/// and gives its status. It fails only if the function does not load.
macro_rules! status {
    (@inferred $argument:expr) => { _ };
    ($library:expr, $name:ident($($argument:expr),* $(,)?)) => {{
        static ADDRESS: std::sync::OnceLock<usize> = std::sync::OnceLock::new();
        let declaration: unsafe fn($($crate::nvidia::library::status!(@inferred $argument)),*) -> _ =
            sys::$name;
        $library
            .function(stringify!($name), &ADDRESS, declaration)
            .map(|function| function($($argument),*))
    }};
}

/// Like [`status!`], but any status other than success is an error.
macro_rules! call {
    ($library:expr, $name:ident($($argument:expr),* $(,)?)) => {
        $crate::nvidia::library::status!($library, $name($($argument),*))
            .and_then(|status| $library.check(stringify!($name), status))
    };
}

pub(super) use {call, status};
