//! Memory-mapped files, and how to detect that one has been overwritten in place.

mod regions;
#[cfg(unix)]
mod sigbus;

use std::cell::RefCell;
use std::io;
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};

use memmap2::Mmap;
use regions::Region;
pub use regions::release;

use crate::fs::Stamp;

/// The number of bytes at the start of a file that are compared too, to catch a copy that keeps the
/// file's length and modification time. An artifact has its checksum there.
const HEAD: usize = 64;

/// The error for a file that has changed since it was mapped.
#[derive(Clone, Debug, thiserror::Error)]
#[error(
    "`{}` was overwritten while it was in use; open the model again, and replace such a file by renaming another over it, as `mv` does",
    .0.display()
)]
pub struct Overwritten(PathBuf);

/// The contents of a file, which are read only as they are touched.
///
/// If the file is overwritten they change with it, and what it no longer has reads as zeros. So
/// nothing that was made from them may be trusted before its [`Watch`] has been checked.
pub struct Mapping {
    memory: Arc<Memory>,
    watch: Watch,
}

struct Memory {
    /// Declared before `bytes`, so that the range is unlisted before it is unmapped.
    _region: Region,
    bytes: Mmap,
}

/// Detects that a mapped file has been overwritten. It keeps neither the file open nor its memory
/// mapped.
#[derive(Clone, Debug)]
pub struct Watch(Arc<Watched>);

#[derive(Debug)]
struct Watched {
    path: PathBuf,
    stamp: Stamp,
    head: Vec<u8>,
    memory: Weak<Memory>,
    /// Once set it stays so, since copies may have been made of the wrong contents.
    is_overwritten: Arc<AtomicBool>,
}

/// The watches of all files that one call of [`watching`] has mapped.
#[derive(Debug, Default)]
pub struct Watches(Vec<Watch>);

thread_local! {
    /// The files that this thread has mapped within [`watching`].
    static MAPPED: RefCell<Option<Watches>> = const { RefCell::new(None) };
}

/// Maps a regular file.
pub fn map(path: &Path) -> io::Result<Mapping> {
    let file = crate::open(path)?;
    let stamp = Stamp::of_open(&file)?;
    #[allow(unsafe_code)]
    // SAFETY: another process may change the bytes, which no mapping can prevent. They are only
    // ever read, the `Region` replaces pages that vanish, and the `Watch` keeps any result that was
    // made from them from being used.
    let bytes = unsafe { Mmap::map(&file)? };
    let is_overwritten = Arc::new(AtomicBool::new(false));
    let memory = Arc::new(Memory {
        _region: Region::new(&bytes, is_overwritten.clone()),
        bytes,
    });
    let watch = Watch(Arc::new(Watched {
        // The working directory, or the target of a link, may change later.
        path: path.canonicalize().unwrap_or_else(|_| path.into()),
        stamp,
        head: memory.bytes[..memory.bytes.len().min(HEAD)].into(),
        memory: Arc::downgrade(&memory),
        is_overwritten,
    }));
    MAPPED.with_borrow_mut(|mapped| {
        if let Some(Watches(watches)) = mapped {
            watches.push(watch.clone());
        }
    });
    Ok(Mapping { memory, watch })
}

/// Calls `work`, and returns its result with the watches of the files that it mapped on this
/// thread.
pub fn watching<R>(work: impl FnOnce() -> R) -> (R, Watches) {
    /// Puts back the list of an enclosing call, even after a panic.
    struct Enclosing(Option<Watches>);

    impl Drop for Enclosing {
        fn drop(&mut self) {
            MAPPED.set(self.0.take());
        }
    }

    let _enclosing = Enclosing(MAPPED.replace(Some(Watches::default())));
    let result = work();
    (result, MAPPED.take().unwrap_or_default())
}

impl Mapping {
    /// The watch that tells whether the file still has the contents that were mapped.
    pub fn watch(&self) -> &Watch {
        &self.watch
    }
}

impl Deref for Mapping {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.memory.bytes
    }
}

impl AsRef<[u8]> for Mapping {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl Watch {
    /// Whether the file's [`Mapping`] still exists.
    pub fn is_mapped(&self) -> bool {
        self.0.memory.strong_count() > 0
    }

    /// Fails if the file has been written to since it was mapped. A write sets the file's
    /// modification time before it changes a byte, so all that was read before a successful check
    /// is sound.
    pub fn check(&self) -> Result<(), Overwritten> {
        let before = &self.0.stamp;
        // Another file may have been renamed over the path, which leaves the mapped one as it is.
        if let Ok(now) = Stamp::of(&self.0.path)
            && now.id == before.id
            && (now.len != before.len || now.modified != before.modified)
        {
            self.0.is_overwritten.store(true, Ordering::SeqCst);
        }
        self.check_quickly()
    }

    /// The part of [`Watch::check`] that needs no system call. It misses a write that leaves the
    /// start of the file alone.
    pub fn check_quickly(&self) -> Result<(), Overwritten> {
        let Watched {
            path,
            head,
            memory,
            is_overwritten,
            ..
        } = &*self.0;
        if memory
            .upgrade()
            .is_some_and(|memory| !memory.bytes.starts_with(head))
        {
            is_overwritten.store(true, Ordering::SeqCst);
        }
        if is_overwritten.load(Ordering::SeqCst) {
            Err(Overwritten(path.clone()))
        } else {
            Ok(())
        }
    }
}

impl Watches {
    /// Fails if any of the files fails [`Watch::check`].
    pub fn check(&self) -> Result<(), Overwritten> {
        self.0.iter().try_for_each(Watch::check)
    }
}

#[cfg(test)]
mod tests {
    use std::fs::{self, File};
    use std::time::SystemTime;

    use super::*;
    use crate::fs::write_all_at;

    const LEN: usize = 1 << 20;

    fn open_to_write(path: &Path) -> File {
        File::options().write(true).open(path).unwrap()
    }

    /// A file of ones with an old modification time, and its mapping.
    fn mapped() -> (tempfile::TempDir, PathBuf, Mapping) {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("weights");
        fs::write(&path, vec![1; LEN]).unwrap();
        open_to_write(&path)
            .set_modified(SystemTime::UNIX_EPOCH)
            .unwrap();
        let mapping = map(&path).unwrap();
        assert!(mapping.watch().check().is_ok());
        (folder, path, mapping)
    }

    #[test]
    #[cfg_attr(windows, ignore = "Windows refuses to truncate a mapped file")]
    fn a_truncated_file_reads_as_zeros_and_fails_the_check() {
        let (_folder, path, mapping) = mapped();
        open_to_write(&path).set_len(4096).unwrap();
        assert_eq!(std::hint::black_box(&mapping)[LEN - 1], 0);
        assert!(mapping.watch().check_quickly().is_err());
    }

    #[test]
    fn a_write_in_the_middle_fails_the_check() {
        let (_folder, path, mapping) = mapped();
        write_all_at(&open_to_write(&path), &[2], 5000).unwrap();
        assert!(mapping.watch().check().is_err());
    }

    #[test]
    #[cfg_attr(windows, ignore = "Windows refuses to truncate a mapped file")]
    fn a_copy_that_keeps_length_and_time_fails_the_check() {
        let (_folder, path, mapping) = mapped();
        fs::write(&path, vec![2; LEN]).unwrap();
        open_to_write(&path)
            .set_modified(SystemTime::UNIX_EPOCH)
            .unwrap();
        assert!(mapping.watch().check().is_err());
    }

    #[test]
    #[cfg_attr(windows, ignore = "Windows may refuse to replace a mapped file")]
    fn a_file_may_be_replaced_removed_or_released() {
        let (_folder, path, mapping) = mapped();
        crate::write_atomically(&path, |file| write_all_at(file, &[2], 0)).unwrap();
        assert!(mapping.watch().check().is_ok());
        fs::remove_file(&path).unwrap();
        crate::release(&mapping[100..]);
        assert!(mapping.watch().check().is_ok() && mapping.iter().all(|&byte| byte == 1));
    }

    #[test]
    fn other_memory_is_not_released() {
        let ones = vec![1_u8; 4 * LEN];
        crate::release(&ones);
        assert!(ones.iter().all(|&byte| byte == 1));
    }

    #[test]
    fn a_file_is_watched_after_its_mapping_has_gone() {
        let ((_folder, path), files) = watching(|| {
            let (folder, path, _) = mapped();
            (folder, path)
        });
        assert!(files.check().is_ok());
        fs::write(path, [2]).unwrap();
        assert!(files.check().is_err());
    }
}
