//! Shared libraries that are loaded at run time.
#![allow(unsafe_code)]

use std::error::Error;
use std::ffi::{CStr, c_void};
use std::io;
use std::path::Path;
use std::ptr::NonNull;

/// A loaded shared library. It is unloaded on drop.
pub struct Library(libloading::Library);

impl Library {
    /// Loads the library at `name`. The system searches its usual folders for a bare file name.
    ///
    /// # Safety
    /// The library's initializers run, so its code must be trusted.
    pub unsafe fn load(name: &Path) -> io::Result<Self> {
        // SAFETY: the caller trusts the library.
        let library = unsafe { libloading::Library::new(name) };
        library
            .map(Self)
            .map_err(|error| io::Error::other(cause(&error)))
    }

    /// Loads exactly the file at `path`, with no search, and fails if it needs a symbol that is
    /// missing. On Linux, a file that has been replaced since an earlier call is loaded afresh.
    ///
    /// # Safety
    /// The library's initializers run, so its code must be trusted.
    pub unsafe fn load_file(path: &Path) -> io::Result<Self> {
        let path = path.canonicalize()?;
        let stamp = crate::fs::Stamp::of(&path)?;
        // SAFETY: the caller trusts the library.
        unsafe { load_version(&path, stamp.id.inode) }
    }

    /// The function that the library exports as `name`.
    ///
    /// # Safety
    /// `F` must be a function pointer with that function's signature, and must not be called after
    /// the library is dropped.
    pub unsafe fn function<F: Copy>(&self, name: &str) -> Option<F> {
        // SAFETY: the caller vouches for the type.
        let symbol = unsafe { self.0.get::<F>(name) };
        symbol.ok().map(|symbol| *symbol)
    }
}

/// The file name of a major version of a library: `libz.so.1`, `libz.1.dylib` or `z.dll`.
pub fn file_name(name: &str, version: u32) -> String {
    if cfg!(windows) {
        format!("{name}.dll")
    } else if cfg!(target_os = "macos") {
        format!("lib{name}.{version}.dylib")
    } else {
        format!("lib{name}.so.{version}")
    }
}

/// The address of `name` among the symbols that this process has loaded globally.
#[cfg(unix)]
pub fn global_symbol(name: &CStr) -> Option<NonNull<c_void>> {
    // SAFETY: `name` is a C string.
    NonNull::new(unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) })
}

/// Always `None`: Windows has no global symbols.
#[cfg(windows)]
pub fn global_symbol(_name: &CStr) -> Option<NonNull<c_void>> {
    None
}

/// For a name that it has seen, `dlopen` returns the code that it has loaded, even if the file has
/// been rebuilt since. So the name spells out the inode, in path components that lead nowhere.
#[cfg(unix)]
unsafe fn load_version(path: &Path, inode: u64) -> io::Result<Library> {
    use libloading::os::unix::{self, RTLD_LOCAL, RTLD_NOW};

    let mut name = std::ffi::OsString::new();
    for bit in format!("{inode:b}").chars() {
        name.push(if bit == '1' { "//." } else { "/." });
    }
    name.push(path);
    // SAFETY: the caller trusts the library.
    match unsafe { unix::Library::open(Some(&name), RTLD_NOW | RTLD_LOCAL) } {
        Ok(library) => Ok(Library(library.into())),
        Err(error) => {
            let prefix = format!("{}: ", name.display());
            Err(io::Error::other(cause(&error).replace(&prefix, "")))
        }
    }
}

/// Windows binds all symbols at once, and does not let a loaded library be overwritten.
#[cfg(windows)]
unsafe fn load_version(path: &Path, _inode: u64) -> io::Result<Library> {
    // SAFETY: the caller trusts the library.
    unsafe { Library::load(path) }
}

/// The system loader's own message.
fn cause(error: &libloading::Error) -> String {
    match error.source() {
        Some(source) => source.to_string(),
        None => error.to_string(),
    }
}
