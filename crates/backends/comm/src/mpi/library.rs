//! The few functions of the MPI 5 standard ABI that are needed, from a library that is found at run
//! time.

use std::env;
use std::ffi::{c_char, c_int, c_void};
use std::path::PathBuf;

use schwann_os::library::{Library, file_name};

use super::LIBRARY;
use crate::Error;

/// An MPI handle of any kind. The predefined ones are small numbers.
pub type Handle = usize;
pub const WORLD: Handle = 0x101;
pub const ERRORS_RETURN: Handle = 0x143;
pub const BYTE: Handle = 0x247;
pub const ANY_SOURCE: c_int = -1;
pub const THREAD_SERIALIZED: c_int = 2048;

#[derive(Default)]
#[repr(C)]
pub struct Status {
    pub source: c_int,
    rest: [c_int; 7],
}

macro_rules! functions {
    ($($field:ident = $name:literal ($($parameter:ty),*);)*) => {
        /// The library's functions. Each returns 0 or an error code.
        pub struct Functions {
            $(pub $field: unsafe extern "C" fn($($parameter),*) -> c_int,)*
        }

        impl Functions {
            fn of(library: &'static Library) -> Result<Self, &'static str> {
                // SAFETY: these are the signatures that the standard ABI gives the names.
                unsafe { Ok(Self { $($field: library.function($name).ok_or($name)?,)* }) }
            }
        }
    };
}

functions! {
    abi_version = "MPI_Abi_get_version" (&mut c_int, &mut c_int);
    initialized = "MPI_Initialized" (&mut c_int);
    init = "MPI_Init_thread" (*mut c_int, *mut c_void, c_int, &mut c_int);
    finalize = "MPI_Finalize" ();
    abort = "MPI_Abort" (Handle, c_int);
    set_error_handler = "MPI_Comm_set_errhandler" (Handle, Handle);
    error_string = "MPI_Error_string" (c_int, *mut c_char, &mut c_int);
    rank = "MPI_Comm_rank" (Handle, &mut c_int);
    size = "MPI_Comm_size" (Handle, &mut c_int);
    send = "MPI_Isend_c" (*const u8, i64, Handle, c_int, c_int, Handle, &mut Handle);
    probe = "MPI_Improbe" (c_int, c_int, Handle, &mut c_int, &mut Handle, &mut Status);
    count = "MPI_Get_count_c" (&Status, Handle, &mut i64);
    receive = "MPI_Imrecv_c" (*mut u8, i64, Handle, &mut Handle, &mut Handle);
    test = "MPI_Test" (&mut Handle, &mut c_int, &mut Status);
}

impl Functions {
    /// Loads the library that the environment names; or else the one beside `mpiexec`, or the
    /// system's.
    pub fn load() -> Result<Self, Error> {
        let file = file_name("mpi_abi", 1);
        let named = env::var_os(LIBRARY)
            .filter(|path| !path.is_empty())
            .map(PathBuf::from);
        let path = named.unwrap_or_else(|| {
            // The launcher is usually the parent process, and Python's own path leads to its
            // virtual environment.
            let launcher = schwann_os::process::parent_executable();
            let programs = launcher
                .into_iter()
                .chain(env::args_os().take(1).map(PathBuf::from));
            let own = programs.filter_map(|program| Some(program.parent()?.into()));
            let folders = own.chain(
                env::split_paths(&env::var_os("PATH").unwrap_or_default()).collect::<Vec<_>>(),
            );
            let mut beside = folders
                .filter(|folder| folder.join("mpiexec").exists())
                .flat_map(|folder| {
                    ["../lib", "../lib64"].map(|libraries| folder.join(libraries).join(&file))
                });
            beside
                .find(|path| path.exists())
                .unwrap_or(PathBuf::from(&file))
        });
        let unsuitable =
            |problem: String| Error::Library(format!("`{}` {problem}", path.display()));
        // SAFETY: the user has asked for MPI to run in this process. It is never unloaded.
        let library = unsafe { Library::load(&path) }
            .map_err(|error| unsuitable(format!("cannot be loaded ({error})")))?;
        let functions = Self::of(Box::leak(Box::new(library)))
            .map_err(|name| unsuitable(format!("lacks {name}")))?;
        let mut major = 0;
        let mut minor = 0;
        // SAFETY: it may be called at any time. A library with an ABI of its own gives -1.
        unsafe { (functions.abi_version)(&mut major, &mut minor) };
        if major == 1 {
            Ok(functions)
        } else {
            Err(unsuitable(
                "does not have version 1 of the standard ABI".into(),
            ))
        }
    }

    pub fn check(&self, code: c_int) -> Result<(), Error> {
        if code == 0 {
            return Ok(());
        }
        let mut text = [0_u8; 512];
        let mut len = 0;
        // SAFETY: the text has the largest length that the standard allows.
        unsafe { (self.error_string)(code, text.as_mut_ptr().cast(), &mut len) };
        Err(Error::Transport(
            String::from_utf8_lossy(text.get(..len as usize).unwrap_or_default())
                .replace('\n', " "),
        ))
    }
}
