//! Turns kernels' text into functions on the card, through a cache in memory and one on disk.

use std::collections::HashMap;
use std::io::Write;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{fs, panic, ptr, thread};

use cudarc::driver::sys::{self, CUfunction_attribute};
use schwann_artifact::cache::{Cache, Folder, Key};

use super::library::{DRIVER, Handle, call};
use super::{Context, Error, nvrtc};

/// NVRTC recurses deeply on long expressions, so its threads get the stack of a main thread.
const COMPILER_STACK_BYTES: usize = 8 << 20;

/// A kernel to compile.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct KernelSource {
    /// The name of the `extern "C"` function to launch.
    pub entry: String,
    /// The whole translation unit.
    pub text: String,
    /// The most dynamic shared memory that any launch will ask for.
    pub shared_bytes: u32,
}

/// A kernel that is loaded on a card, where it stays until the process exits.
#[derive(Debug)]
pub struct Function {
    pub(super) handle: Handle<sys::CUfunction>,
}

/// A context's loaded modules, by their key in the cache.
pub(super) type Modules = HashMap<Key, Module>;

pub(super) struct Module {
    handle: Handle<sys::CUmodule>,
    /// Each entry's function, and the dynamic shared memory that it has been granted.
    entries: HashMap<String, (Arc<Function>, u32)>,
}

impl Context {
    /// A function for each of `sources`. Those in neither cache are compiled in parallel.
    pub fn functions(
        self: &Arc<Self>,
        sources: &[KernelSource],
    ) -> Result<Vec<Arc<Function>>, Error> {
        let _current = self.enter()?;
        let keys: Vec<_> = sources.iter().map(|source| self.key(source)).collect();
        let mut misses = HashMap::new();
        let modules = self.modules.lock();
        for (key, source) in keys.iter().zip(sources) {
            if !modules.contains_key(key) {
                misses.insert(*key, source);
            }
        }
        drop(modules);
        if !misses.is_empty() {
            self.load_in_parallel(misses.into_iter().collect())?;
        }

        let mut modules = self.modules.lock();
        let mut functions = Vec::with_capacity(sources.len());
        for (key, source) in keys.iter().zip(sources) {
            let module = modules.get_mut(key).expect("modules are never unloaded");
            functions.push(module.function(source)?);
        }
        Ok(functions)
    }

    /// The key leaves out NVRTC's version, so that a hit need not load NVRTC. Any version of it
    /// makes code that is right for the card.
    fn key(&self, source: &KernelSource) -> Key {
        let card = self.card();
        let options = nvrtc::options(card.capability).join(" ");
        let mut hasher = blake3::Hasher::new();
        hasher.update(format!("{}\n{options}\n", card.name).as_bytes());
        hasher.update(source.text.as_bytes()).finalize()
    }

    fn load_in_parallel(&self, mut misses: Vec<(Key, &KernelSource)>) -> Result<(), Error> {
        // The longest take longest, so they start first.
        misses.sort_by_key(|(_, source)| std::cmp::Reverse(source.text.len()));
        let cache = Cache::from_environment().ok();
        let folder = cache.map(|cache| cache.kernels());
        let folder = folder.filter(|folder| folder.limit > 0);
        let next = AtomicUsize::new(0);
        let work = || {
            while let Some((key, source)) = misses.get(next.fetch_add(1, Ordering::Relaxed)) {
                self.load(*key, source, folder.as_ref())?;
            }
            Ok(())
        };
        let cores = thread::available_parallelism().map_or(1, usize::from);
        thread::scope(|scope| {
            let mut workers = Vec::new();
            for _ in 0..cores.min(misses.len()) {
                let builder = thread::Builder::new().stack_size(COMPILER_STACK_BYTES);
                workers.extend(builder.spawn_scoped(scope, work));
            }
            for worker in workers {
                worker
                    .join()
                    .unwrap_or_else(|payload| panic::resume_unwind(payload))?;
            }
            // Something is left only if no thread could be started.
            work()
        })
    }

    fn load(&self, key: Key, source: &KernelSource, folder: Option<&Folder>) -> Result<(), Error> {
        let stored = folder.and_then(|folder| read_cubin(folder, key));
        // The driver may refuse what a much newer NVRTC has left in a shared cache.
        if stored.is_some_and(|cubin| self.load_module(key, &cubin).is_ok()) {
            return Ok(());
        }
        let cubin = nvrtc::compile(&source.text, self.card().capability)?.bytes;
        if let Some(folder) = folder {
            // A cache that is full or read-only only costs time.
            _ = write_cubin(folder, key, &source.entry, &cubin);
        }
        self.load_module(key, &cubin)
    }

    fn load_module(&self, key: Key, cubin: &[u8]) -> Result<(), Error> {
        let _current = self.enter()?;
        let mut modules = self.modules.lock();
        if modules.contains_key(&key) {
            return Ok(());
        }
        let mut handle = ptr::null_mut();
        // SAFETY: the image is whole, as NVRTC made it. The driver copies what it needs.
        unsafe { call!(DRIVER, cuModuleLoadData(&mut handle, cubin.as_ptr().cast())) }?;
        let module = Module {
            handle: Handle(handle),
            entries: HashMap::new(),
        };
        modules.insert(key, module);
        Ok(())
    }
}

impl Module {
    /// The module's context must be current.
    fn function(&mut self, source: &KernelSource) -> Result<Arc<Function>, Error> {
        if !self.entries.contains_key(&source.entry) {
            let name = nvrtc::c_string(&source.entry)?;
            let module = self.handle.0;
            let mut handle = ptr::null_mut();
            // SAFETY: the module is loaded, and the name is a C string.
            unsafe {
                call!(
                    DRIVER,
                    cuModuleGetFunction(&mut handle, module, name.as_ptr())
                )
            }?;
            let function = Arc::new(Function {
                handle: Handle(handle),
            });
            self.entries.insert(source.entry.clone(), (function, 0));
        }
        let (function, granted) = self.entries.get_mut(&source.entry).expect("just inserted");
        if source.shared_bytes > *granted {
            let limit = CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            let bytes = source.shared_bytes as i32;
            // SAFETY: the function is loaded.
            unsafe { call!(DRIVER, cuFuncSetAttribute(function.handle.0, limit, bytes)) }?;
            *granted = source.shared_bytes;
        }
        Ok(function.clone())
    }
}

/// An entry is a cubin followed by its digest. The driver trusts a cubin, so a damaged one must not
/// reach it.
fn read_cubin(folder: &Folder, key: Key) -> Option<Vec<u8>> {
    let mut bytes = fs::read(folder.find(key)?).ok()?;
    let digest = bytes.split_off(bytes.len().checked_sub(blake3::OUT_LEN)?);
    (blake3::keyed_hash(key.as_bytes(), &bytes) == *digest).then_some(bytes)
}

fn write_cubin(folder: &Folder, key: Key, label: &str, cubin: &[u8]) -> std::io::Result<()> {
    let len = cubin.len() + blake3::OUT_LEN;
    folder.insert(key, label, len as u64, |file| {
        file.write_all(cubin)?;
        file.write_all(blake3::keyed_hash(key.as_bytes(), cubin).as_bytes())
    })?;
    Ok(())
}
