//! File locks that the standard library's do not cover. The system releases each of them however
//! its process ends.

use std::fs::File;
use std::io;
use std::path::Path;

/// An exclusive lock between the processes of all users, held until it is dropped.
///
/// On Unix it is a POSIX record lock, which names its holder and is not inherited by a forked
/// child. Such a lock belongs to the process, and closing *any* handle of the file releases it. So
/// a process must not call [`ProcessLock::holder`] on a file that it has locked or is locking.
pub struct ProcessLock {
    _file: File,
}

/// The process that holds a [`ProcessLock`].
#[derive(Clone, Copy, Debug)]
pub struct Holder {
    /// `None` for a process of another container, which has no id in this one.
    pub pid: Option<u32>,
}

impl ProcessLock {
    /// Locks the file at `path`, which is created if it is missing. Returns `None` if another
    /// process holds the lock.
    pub fn try_acquire(path: &Path) -> io::Result<Option<Self>> {
        Ok(sys::try_acquire(path)?.map(|file| Self { _file: file }))
    }

    /// The other process that holds the lock at `path`, if one does.
    pub fn holder(path: &Path) -> Option<Holder> {
        sys::holder(path)
    }
}

/// Opens a handle on which [`File::try_lock`] locks `folder` as a whole.
pub fn open_folder(folder: &Path) -> io::Result<File> {
    if cfg!(windows) {
        // Windows locks only files.
        let path = folder.join(".lock");
        File::options()
            .read(true)
            .append(true)
            .create(true)
            .open(path)
    } else {
        File::open(folder)
    }
}

#[cfg(unix)]
mod sys {
    use std::fs::Permissions;
    use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};

    use rustix::fs::{FlockOperation, fcntl_lock};
    use rustix::io::Errno;
    use rustix::process::{Flock, FlockType, fcntl_getlk};

    use super::*;

    pub fn try_acquire(path: &Path) -> io::Result<Option<File>> {
        // Creating is separate from opening, because Linux refuses `O_CREAT` on another user's file
        // in a shared folder.
        match File::create_new(path) {
            Ok(file) => file.set_permissions(Permissions::from_mode(0o666))?,
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
            Err(error) => return Err(error),
        }
        let file = open(path, true)?;
        match fcntl_lock(&file, FlockOperation::NonBlockingLockExclusive) {
            Ok(()) => Ok(Some(file)),
            Err(Errno::AGAIN | Errno::ACCESS) => Ok(None),
            Err(error) => Err(error.into()),
        }
    }

    pub fn holder(path: &Path) -> Option<Holder> {
        let file = open(path, false).ok()?;
        let lock = fcntl_getlk(file, &Flock::from(FlockType::WriteLock)).ok()??;
        let pid = lock.pid.map(|pid| pid.as_raw_nonzero().get() as u32);
        Some(Holder { pid })
    }

    /// The folder is shared, so anyone may have put a link or a pipe at `path`.
    fn open(path: &Path, writes: bool) -> io::Result<File> {
        File::options()
            .read(true)
            .write(writes)
            .custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK)
            .open(path)
    }
}

/// The holder keeps the file open for writing, lets others only read it, and writes its id there.
#[cfg(windows)]
mod sys {
    use std::io::Write;
    use std::os::windows::fs::OpenOptionsExt;

    use windows_sys::Win32::Foundation::ERROR_SHARING_VIOLATION;
    use windows_sys::Win32::Storage::FileSystem::FILE_SHARE_READ;

    use super::*;

    pub fn try_acquire(path: &Path) -> io::Result<Option<File>> {
        let opened = File::options()
            .write(true)
            .create(true)
            .truncate(true)
            .share_mode(FILE_SHARE_READ)
            .open(path);
        match opened {
            Ok(mut file) => {
                file.write_all(std::process::id().to_string().as_bytes())?;
                Ok(Some(file))
            }
            Err(error) if is_sharing_violation(&error) => Ok(None),
            Err(error) => Err(error),
        }
    }

    pub fn holder(path: &Path) -> Option<Holder> {
        let probe = File::options()
            .read(true)
            .share_mode(FILE_SHARE_READ)
            .open(path);
        if !probe.is_err_and(|error| is_sharing_violation(&error)) {
            return None;
        }
        let pid = std::fs::read_to_string(path).ok()?.parse().ok();
        Some(Holder { pid })
    }

    fn is_sharing_violation(error: &io::Error) -> bool {
        error.raw_os_error() == Some(ERROR_SHARING_VIOLATION as i32)
    }
}
