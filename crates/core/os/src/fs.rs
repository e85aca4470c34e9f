//! Files and folders: identity, privacy, links and positioned I/O.

use std::fs::{DirBuilder, File, FileTimes, Metadata};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};
use std::{env, io};

/// Opens a regular file for reading.
pub fn open(path: &Path) -> io::Result<File> {
    // Checked before opening, which would wait for ever on a pipe that has no writer.
    ensure_regular(&path.metadata()?)?;
    File::open(path)
}

/// Whether `bytes` is the text that Git leaves in place of a large file that it has not fetched.
pub fn is_lfs_pointer(bytes: &[u8]) -> bool {
    bytes.starts_with(b"version https://git-lfs")
}

/// Creates a folder and its missing parents so that only this user can read them. A folder that
/// exists keeps its permissions. On Windows a new folder inherits those of its parent.
pub fn create_private_dir(path: &Path) -> io::Result<()> {
    let mut builder = DirBuilder::new();
    #[cfg(unix)]
    std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
    builder.recursive(true).create(path)
}

/// Whether `path` is a folder, not a link, that only this user can use. On Windows the access list
/// is not examined: the default [`shared_memory_dir`] lies in the user's own profile.
pub fn is_private_dir(path: &Path) -> io::Result<bool> {
    let metadata = path.symlink_metadata()?;
    Ok(metadata.is_dir() && sys::is_private(&metadata))
}

/// The folder for files that matter only until the machine restarts: `/dev/shm` where it exists,
/// and otherwise the folder for temporary files.
pub fn shared_memory_dir() -> PathBuf {
    let shm = Path::new("/dev/shm");
    if cfg!(unix) && shm.is_dir() {
        shm.into()
    } else {
        env::temp_dir()
    }
}

/// Creates a symbolic link to a file. Windows allows that only in developer mode or to an
/// administrator, so a caller needs a fallback.
pub fn symlink(target: &Path, link: &Path) -> io::Result<()> {
    sys::symlink(target, link)
}

/// Sets a file's access time to now, and leaves its modification time alone.
pub fn touch_accessed(path: &Path) -> io::Result<()> {
    sys::open_to_set_times(path)?.set_times(FileTimes::new().set_accessed(SystemTime::now()))
}

/// Fills `buffer` from `offset` on. The file's cursor may move.
pub fn read_exact_at(file: &File, buffer: &mut [u8], offset: u64) -> io::Result<()> {
    sys::read_exact_at(file, buffer, offset)
}

/// Writes all of `bytes` at `offset`. The file's cursor may move.
pub fn write_all_at(file: &File, bytes: &[u8], offset: u64) -> io::Result<()> {
    sys::write_all_at(file, bytes, offset)
}

/// The metadata that tells a file from every other file, and from itself after a change.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stamp {
    pub(crate) id: FileId,
    pub(crate) len: u64,
    pub(crate) modified: Option<SystemTime>,
    /// The ctime, since the Unix epoch. Unlike `modified`, copying tools do not set it back.
    changed: Duration,
}

/// A file's identity, which survives a rename.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct FileId {
    device: u64,
    pub(crate) inode: u64,
}

impl Stamp {
    /// The stamp of the regular file at `path`.
    pub fn of(path: &Path) -> io::Result<Self> {
        sys::stamp_of_path(path)
    }

    pub(crate) fn of_open(file: &File) -> io::Result<Self> {
        sys::stamp_of_file(file)
    }

    /// The file's size in bytes.
    pub fn size(&self) -> u64 {
        self.len
    }

    /// Whether any later change to the file will give it another stamp. A file system's clock
    /// advances in ticks, some of two seconds, and two changes within a tick get the same time.
    pub fn is_settled(&self) -> bool {
        let tick = if self.changed.subsec_nanos() == 0 {
            Duration::from_secs(2)
        } else {
            Duration::from_millis(20)
        };
        let changed = SystemTime::UNIX_EPOCH + self.changed;
        changed.elapsed().is_ok_and(|age| age > tick)
    }
}

fn ensure_regular(metadata: &Metadata) -> io::Result<()> {
    if metadata.is_file() {
        Ok(())
    } else {
        Err(io::Error::other("it is not a regular file"))
    }
}

#[cfg(unix)]
mod sys {
    pub use std::os::unix::fs::symlink;
    use std::os::unix::fs::{FileExt, MetadataExt};

    use super::*;

    pub fn is_private(metadata: &Metadata) -> bool {
        metadata.uid() == rustix::process::geteuid().as_raw() && metadata.mode() & 0o077 == 0
    }

    pub fn open_to_set_times(path: &Path) -> io::Result<File> {
        File::open(path)
    }

    pub fn read_exact_at(file: &File, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        file.read_exact_at(buffer, offset)
    }

    pub fn write_all_at(file: &File, bytes: &[u8], offset: u64) -> io::Result<()> {
        file.write_all_at(bytes, offset)
    }

    pub fn stamp_of_path(path: &Path) -> io::Result<Stamp> {
        stamp(&path.metadata()?)
    }

    pub fn stamp_of_file(file: &File) -> io::Result<Stamp> {
        stamp(&file.metadata()?)
    }

    fn stamp(metadata: &Metadata) -> io::Result<Stamp> {
        ensure_regular(metadata)?;
        Ok(Stamp {
            id: FileId {
                device: metadata.dev(),
                inode: metadata.ino(),
            },
            len: metadata.len(),
            modified: metadata.modified().ok(),
            changed: Duration::new(metadata.ctime().max(0) as u64, metadata.ctime_nsec() as u32),
        })
    }
}

#[cfg(windows)]
#[allow(unsafe_code)]
mod sys {
    use std::io::{Read, Seek, SeekFrom, Write};
    use std::os::windows::fs::OpenOptionsExt;
    pub use std::os::windows::fs::symlink_file as symlink;
    use std::os::windows::io::AsRawHandle;

    use windows_sys::Win32::Storage::FileSystem::{
        BY_HANDLE_FILE_INFORMATION, FILE_BASIC_INFO, FILE_WRITE_ATTRIBUTES, FileBasicInfo,
        GetFileInformationByHandle, GetFileInformationByHandleEx,
    };

    use super::*;

    /// Windows counts time from the year 1601, in intervals of 100 ns.
    const UNIX_EPOCH_INTERVALS: i64 = 116_444_736_000_000_000;

    pub fn is_private(_: &Metadata) -> bool {
        true
    }

    pub fn open_to_set_times(path: &Path) -> io::Result<File> {
        File::options()
            .access_mode(FILE_WRITE_ATTRIBUTES)
            .open(path)
    }

    pub fn read_exact_at(mut file: &File, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        file.seek(SeekFrom::Start(offset))?;
        file.read_exact(buffer)
    }

    pub fn write_all_at(mut file: &File, bytes: &[u8], offset: u64) -> io::Result<()> {
        file.seek(SeekFrom::Start(offset))?;
        file.write_all(bytes)
    }

    pub fn stamp_of_path(path: &Path) -> io::Result<Stamp> {
        stamp_of_file(&open(path)?)
    }

    /// The standard library's accessors for a file's index and change time are unstable.
    pub fn stamp_of_file(file: &File) -> io::Result<Stamp> {
        let metadata = file.metadata()?;
        ensure_regular(&metadata)?;
        let handle = file.as_raw_handle();
        let mut identity = BY_HANDLE_FILE_INFORMATION::default();
        let mut times = FILE_BASIC_INFO::default();
        let times_size = size_of_val(&times) as u32;
        // SAFETY: the handle is open, and each call gets a structure of the type that it fills.
        let has_failed = unsafe {
            GetFileInformationByHandle(handle, &mut identity) == 0
                || GetFileInformationByHandleEx(
                    handle,
                    FileBasicInfo,
                    (&raw mut times).cast(),
                    times_size,
                ) == 0
        };
        if has_failed {
            return Err(io::Error::last_os_error());
        }
        // FAT keeps no change time, and reports 0.
        let changed = times.ChangeTime.max(times.LastWriteTime);
        let intervals = (changed.max(UNIX_EPOCH_INTERVALS) - UNIX_EPOCH_INTERVALS) as u64;
        Ok(Stamp {
            id: FileId {
                device: identity.dwVolumeSerialNumber.into(),
                inode: u64::from(identity.nFileIndexHigh) << 32 | u64::from(identity.nFileIndexLow),
            },
            len: metadata.len(),
            modified: metadata.modified().ok(),
            changed: Duration::from_nanos(intervals.saturating_mul(100)),
        })
    }
}
