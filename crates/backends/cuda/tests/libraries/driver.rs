//! The driver and NVRTC.

use std::sync::Arc;
use std::thread;

use schwann_cuda::nvidia::{
    Context, DeviceMemory, Error, Event, Function, KernelSource, LaunchConfig, PinnedMemory,
    Stream, cards, compile,
};
use schwann_runtime::ForeignMemory;

use crate::Gpu;

const THREADS: u32 = 64;
const BLOCKS: u32 = 3;
const LEN: usize = (THREADS * BLOCKS) as usize;
/// More than a kernel gets without asking.
const SHARED_BYTES: u32 = 64 << 10;

/// A kernel that sets each word to `3 * word + term`, by way of the end of its shared memory.
fn source(term: u32) -> KernelSource {
    let primitives = include_str!("../../src/kernels/cu/primitives.cu");
    let text = format!(
        r#"{primitives}
struct Kernel {{
    u32* words;
}};

extern "C" __global__ void advance(const __grid_constant__ Kernel kernel) {{
    let_next_kernel_start();
    wait_for_earlier_kernels();
    u32* shared = (u32*)(dynamic_shared() + {SHARED_BYTES}) - {THREADS};
    u32* word = kernel.words + blockIdx.x * {THREADS} + threadIdx.x;
    shared[threadIdx.x] = *word;
    __syncthreads();
    *word = 3 * shared[threadIdx.x] + {term};
}}
"#
    );
    KernelSource {
        entry: "advance".into(),
        text,
        shared_bytes: SHARED_BYTES,
    }
}

/// Launches each of `functions` on the [`LEN`] words at `address`.
fn advance(
    gpu: &Gpu,
    functions: &[Arc<Function>],
    address: u64,
    overlaps: bool,
) -> Result<(), Error> {
    let config = LaunchConfig {
        blocks: BLOCKS,
        threads: THREADS,
        shared_bytes: SHARED_BYTES,
        overlaps,
    };
    for function in functions {
        // SAFETY: the argument is the kernel's one pointer, and the callers' words outlive it.
        unsafe { gpu.stream.launch(function, &config, &address.to_ne_bytes()) }?;
    }
    Ok(())
}

/// The bytes of words that were zero, after the kernels with these terms.
fn advanced(terms: &[u32]) -> Vec<u8> {
    let step = |word: u32, term: &u32| word.wrapping_mul(3).wrapping_add(*term);
    terms.iter().fold(0, step).to_ne_bytes().repeat(LEN)
}

#[test]
fn cards_are_listed_and_opened_once() {
    let Some(gpu) = Gpu::open() else { return };
    let cards = cards().unwrap();
    let card = gpu.context.card();
    assert_eq!(card, &cards[0]);
    assert!(card.multiprocessors > 0 && card.shared_memory_per_block >= SHARED_BYTES);
    assert!((1..=card.total_memory).contains(&gpu.context.free_memory().unwrap()));
    assert!(Arc::ptr_eq(&gpu.context, &Context::open(0).unwrap()));
    let missing = Context::open(cards.len()).err().unwrap();
    assert!(matches!(missing, Error::NoSuchCard { .. }), "{missing}");
}

#[test]
fn bytes_are_copied_and_zeroed() {
    let Some(gpu) = Gpu::open() else { return };
    let memory = gpu.upload(&[1, 2, 3, 4, 5, 6, 7]);
    let empty = gpu.upload(&[]);
    let start = memory.address();
    // SAFETY: the ranges are within the allocations.
    unsafe {
        gpu.stream.copy(start + 4, start + 1, 3).unwrap();
        gpu.stream.zero(start + 1, 2).unwrap();
        gpu.stream.copy(empty.address(), start, 0).unwrap();
    }
    assert_eq!(gpu.download(&memory), [1, 0, 0, 4, 2, 3, 4]);
}

#[test]
fn running_out_of_memory_does_no_harm() {
    let Some(gpu) = Gpu::open() else { return };
    let too_much = 2 * gpu.context.card().total_memory as usize;
    let error = DeviceMemory::new(&gpu.context, too_much).err().unwrap();
    assert!(matches!(error, Error::OutOfMemory), "{error}");
    assert_eq!(gpu.download(&gpu.upload(&[7])), [7]);
}

#[test]
fn launches_keep_their_order_when_they_overlap_or_are_replayed() {
    let Some(gpu) = Gpu::open() else { return };
    let terms = [1, 2, 2, 1, 5, 1];
    let functions = gpu.context.functions(&terms.map(source)).unwrap();
    assert!(Arc::ptr_eq(&functions[1], &functions[2]));
    for overlaps in [false, true] {
        let words = gpu.upload(&[0xff; 4 * LEN]);
        // SAFETY: the range is the allocation.
        let zero = || unsafe { gpu.stream.zero(words.address(), words.len()) };
        let launch = || advance(&gpu, &functions, words.address(), overlaps);
        for captures in [false, true] {
            gpu.run(captures, || zero().and_then(|()| launch()))
                .unwrap();
            assert_eq!(gpu.download(&words), advanced(&terms));
        }

        zero().unwrap();
        let graph = gpu.stream.capture(launch).unwrap();
        assert_eq!(gpu.download(&words), advanced(&[]));
        for _ in 0..3 {
            // SAFETY: the words outlive the wait below.
            unsafe { gpu.stream.replay(&graph) }.unwrap();
        }
        assert_eq!(gpu.download(&words), advanced(&terms.repeat(3)));
    }
}

#[test]
fn kernels_use_pinned_memory() {
    let Some(gpu) = Gpu::open() else { return };
    let functions = gpu.context.functions(&[source(1), source(2)]).unwrap();
    let pinned = PinnedMemory::new(&gpu.context, 4 * LEN).unwrap();
    // SAFETY: the memory is that long, and no kernel uses it yet.
    unsafe { pinned.as_ptr().write_bytes(0, pinned.len()) };
    gpu.run(true, || {
        advance(&gpu, &functions, pinned.device_address(), true)
    })
    .unwrap();
    // SAFETY: the memory is that long, and the kernels have ended.
    let bytes = unsafe { std::slice::from_raw_parts(pinned.as_ptr(), pinned.len()) };
    assert_eq!(bytes, advanced(&[1, 2]));
}

#[test]
fn a_failed_capture_leaves_the_stream_usable() {
    let Some(gpu) = Gpu::open() else { return };
    let failed = gpu.stream.capture(|| Err(Error::OutOfMemory));
    assert!(matches!(failed, Err(Error::OutOfMemory)));
    gpu.run(true, || Ok(())).unwrap();
    assert_eq!(gpu.download(&gpu.upload(&[7])), [7]);
}

#[test]
fn other_threads_work_during_a_capture() {
    let Some(gpu) = Gpu::open() else { return };
    let functions = gpu.context.functions(&[source(1)]).unwrap();
    let words = gpu.upload(&advanced(&[]));
    let elsewhere = || {
        let other = Gpu::open().unwrap();
        other.context.functions(&[source(77)]).unwrap();
        other.download(&other.upload(&[7]))
    };
    gpu.run(true, || {
        assert_eq!(thread::spawn(elsewhere).join().unwrap(), [7]);
        advance(&gpu, &functions, words.address(), false)
    })
    .unwrap();
    assert_eq!(gpu.download(&words), advanced(&[1]));
}

#[test]
fn events_order_and_time_streams() {
    let Some(gpu) = Gpu::open() else { return };
    let functions = gpu.context.functions(&[source(1), source(2)]).unwrap();
    let words = gpu.upload(&advanced(&[]));
    let default = Gpu {
        context: gpu.context.clone(),
        // SAFETY: every context has a default stream.
        stream: unsafe { Stream::borrowed(&gpu.context, 0) },
    };
    let [start, middle, end] =
        [true, false, true].map(|timing| Event::new(&gpu.context, timing).unwrap());
    gpu.stream.record(&start).unwrap();
    advance(&gpu, &functions[..1], words.address(), false).unwrap();
    gpu.stream.record(&middle).unwrap();
    default.stream.wait_for(&middle).unwrap();
    advance(&default, &functions[1..], words.address(), false).unwrap();
    default.stream.record(&end).unwrap();
    end.synchronize().unwrap();
    assert!(middle.is_done().unwrap() && gpu.stream.is_idle().unwrap());
    assert!((0.0..60.0).contains(&end.seconds_since(&start).unwrap()));
    assert_eq!(gpu.download(&words), advanced(&[1, 2]));
}

#[test]
fn a_bad_kernel_gives_the_compilers_log() {
    let Some(gpu) = Gpu::open() else { return };
    let mut bad = source(1);
    bad.text = bad.text.replace("3 * shared", "undeclared * shared");
    let error = gpu.context.functions(&[source(1), bad]).unwrap_err();
    assert!(
        matches!(&error, Error::Compile { log } if log.contains("undeclared")),
        "{error}"
    );
}

#[test]
fn a_card_that_nvrtc_does_not_know_needs_an_upgrade() {
    if Gpu::open().is_none() {
        return;
    }
    let error = compile("", (99, 0)).unwrap_err();
    assert!(matches!(error, Error::CardTooNew { .. }), "{error}");
}

/// Runs `kernels_use_pinned_memory` in new processes, which share only the cache on disk.
#[test]
fn the_disk_cache_is_used_and_repaired() {
    if Gpu::open().is_none() {
        return;
    }
    let cache = tempfile::tempdir().unwrap();
    let run = |size| {
        let output = std::process::Command::new(std::env::current_exe().unwrap())
            .arg("kernels_use_pinned_memory")
            .env("SCHWANN_CACHE_URL", cache.path())
            .env("SCHWANN_CACHE_SIZE", size)
            .output()
            .unwrap();
        assert!(output.status.success(), "{output:?}");
        let files = std::fs::read_dir(cache.path().join("kernels"))
            .into_iter()
            .flatten();
        let mut entries = Vec::new();
        for file in files.map(Result::unwrap) {
            if file.path().extension().unwrap() == "schwann" {
                entries.push((file.path(), file.metadata().unwrap().modified().unwrap()));
            }
        }
        entries.sort();
        entries
    };
    assert_eq!(run("0"), []);
    let written = run("1GB");
    assert_eq!(written.len(), 2);

    let damaged = &written[0].0;
    let bytes = std::fs::read(damaged).unwrap();
    std::fs::write(damaged, &bytes[..bytes.len() / 2]).unwrap();
    assert_eq!(run("1GB")[1], written[1]);
    assert!(std::fs::read(damaged).unwrap().len() > bytes.len() / 2);
}

#[test]
fn a_caller_that_captures_is_refused() {
    let Some(gpu) = Gpu::open() else { return };
    let device = schwann_cuda::open(0).unwrap();
    let memory = gpu.allocate(4);
    let foreign = ForeignMemory {
        address: memory.address() as usize,
        len: memory.len(),
        stream: gpu.stream.handle(),
        owner: Box::new(()),
    };
    // SAFETY: the memory and the stream outlive the allocation.
    let allocation = unsafe { device.wrap(foreign) }.unwrap();
    let capture = gpu.stream.capture(|| {
        let error = allocation.write(&[1, 2, 3, 4]).unwrap_err().to_string();
        assert!(error.contains("outside `torch.cuda.graph`"), "{error}");
        Ok(())
    });
    capture.unwrap();
    allocation.write(&[5, 6, 7, 8]).unwrap();
    assert_eq!(gpu.download(&memory), [5, 6, 7, 8]);
}
