//! This process and others: names, resource usage, the user, and the exit.

#[cfg_attr(target_os = "linux", path = "linux.rs")]
#[cfg_attr(not(target_os = "linux"), path = "other.rs")]
mod sys;

use std::path::PathBuf;

/// A process that may be asked about.
#[derive(Clone, Copy, Debug)]
pub enum Process {
    /// The calling process.
    Current,
    /// The process with this id.
    Id(u32),
}

/// When a process started, and what it has used since.
#[derive(Clone, Copy, Debug)]
pub struct ProcessStats {
    /// The start time, in the system's own unit. It tells apart processes that had the same id.
    pub start_time: u64,
    /// User and system time together.
    pub cpu_seconds: f64,
    /// The resident set size.
    pub resident_bytes: u64,
}

impl Process {
    /// The name of the process's program, without its arguments. `None` if there is no such
    /// process.
    pub fn name(self) -> Option<String> {
        sys::name(self)
    }

    /// The process's start time and usage. `None` if there is no such process.
    pub fn stats(self) -> Option<ProcessStats> {
        sys::stats(self)
    }
}

/// The path of the program that this process's parent runs.
pub fn parent_executable() -> Option<PathBuf> {
    sys::parent_executable()
}

/// The effective user, in a form that suits a file name: a number on Unix, a name on Windows.
pub fn user() -> String {
    #[cfg(unix)]
    return rustix::process::geteuid().as_raw().to_string();
    #[cfg(windows)]
    return std::env::var("USERNAME").unwrap_or_default();
}

/// Calls `handler` when the process exits, with whether its exit status is a failure. Only glibc
/// passes the status on; elsewhere the argument is always `false`.
///
/// The library that holds `handler` must stay loaded until then.
#[allow(unsafe_code)]
pub fn at_exit(handler: fn(has_failed: bool)) {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    {
        use std::ffi::{c_int, c_void};

        unsafe extern "C" {
            fn on_exit(function: extern "C" fn(c_int, *mut c_void), argument: *mut c_void)
            -> c_int;
        }
        extern "C" fn call(status: c_int, handler: *mut c_void) {
            // SAFETY: the argument is the function pointer that was registered below.
            let handler = unsafe { std::mem::transmute::<*mut c_void, fn(bool)>(handler) };
            handler(status != 0);
        }
        // SAFETY: `call` has the signature that glibc expects.
        unsafe { on_exit(call, handler as *mut c_void) };
    }
    #[cfg(not(all(target_os = "linux", target_env = "gnu")))]
    {
        use std::sync::Mutex;

        /// `atexit` passes no argument, and runs its functions last to first.
        static HANDLERS: Mutex<Vec<fn(bool)>> = Mutex::new(Vec::new());
        extern "C" fn call_last() {
            if let Some(handler) = HANDLERS.lock().ok().and_then(|mut all| all.pop()) {
                handler(false);
            }
        }
        if let Ok(mut handlers) = HANDLERS.lock() {
            handlers.push(handler);
            // SAFETY: `call_last` has the signature that the C library expects.
            unsafe { libc::atexit(call_last) };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn this_process_is_found_by_its_id() {
        let by_id = Process::Id(std::process::id());
        let stats = by_id.stats().unwrap();
        assert!(stats.resident_bytes > 0);
        assert_eq!(
            stats.start_time,
            Process::Current.stats().unwrap().start_time
        );
        assert_eq!(by_id.name().unwrap(), Process::Current.name().unwrap());
    }
}
