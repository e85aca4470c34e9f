//! The emulator shows up the faults that it promises to. A real card would lose its context to
//! them, so there these tests pass idly.

use schwann_cuda::nvidia::{Error, KernelSource, LaunchConfig};

use crate::Gpu;

const WORDS: usize = 100;
const UNDEFINED: u32 = u32::MAX;

fn emulator() -> Option<Gpu> {
    Gpu::open().filter(|gpu| gpu.context.card().name == "Emulated GPU")
}

/// Runs `body` in one block of two warps, on [`WORDS`] words that are 7, and returns the first.
fn run(gpu: &Gpu, body: &str, overlaps: bool) -> Result<u32, Error> {
    let primitives = include_str!("../../src/kernels/cu/primitives.cu");
    let source = KernelSource {
        entry: "probe".into(),
        text: format!(
            r#"{primitives}
extern "C" __global__ void probe(u32* words) {{
    __shared__ __align__(16) u32 shared[64];
    u32 thread = threadIdx.x;
    {body}
}}
"#
        ),
        shared_bytes: 0,
    };
    let config = LaunchConfig {
        blocks: 1,
        threads: 64,
        shared_bytes: 0,
        overlaps,
    };
    let function = &gpu.context.functions(&[source]).unwrap()[0];
    let words = gpu.upload(&7_u32.to_ne_bytes().repeat(WORDS));
    let argument = words.address().to_ne_bytes();
    // SAFETY: the argument is the kernel's one pointer, and the emulator stops its bad accesses.
    gpu.run(false, || unsafe {
        gpu.stream.launch(function, &config, &argument)
    })?;
    let bytes = gpu.download(&words);
    Ok(u32::from_ne_bytes(*bytes.first_chunk().unwrap()))
}

#[test]
fn faults_fail_the_launch() {
    let Some(gpu) = emulator() else { return };
    // Each body is right with the first of its two values for `N`.
    let cases = [
        ("words[N] = 0;", 99, 100),
        ("words[0] = words[N];", 99, 128),
        ("shared[thread + N] = 0;", 0, 1),
        ("*(Chunk*)shared = *(Chunk*)(words + N);", 4, 2),
        ("copy_async(shared + N, words, true);", 60, 64),
        ("u32 m[4]; load_matrices(m, shared + N);", 4, 2),
        (
            "u32 m[4]; if (thread < N) load_matrices(m, shared);",
            32,
            31,
        ),
        ("if (thread < N) __syncwarp(); __syncthreads();", 32, 16),
    ];
    for (body, right, wrong) in cases {
        let with = |value: u32| run(&gpu, &format!("u32 N = {value}; {body}"), false);
        assert!(with(right).is_ok() && with(wrong).is_err(), "{body}");
    }
    assert!(run(&gpu, "wait_for_earlier_kernels();", true).is_ok());
    assert!(run(&gpu, "let_next_kernel_start();", true).is_err());
}

#[test]
fn a_missing_wait_reads_garbage() {
    let Some(gpu) = emulator() else { return };
    // Each body is right with its wait.
    let cases = [
        (
            "shared[thread] = 7; WAIT; if (thread == 0) words[0] = shared[63];",
            "__syncthreads()",
        ),
        (
            "if (thread > 0) return; copy_async(shared, words, true); commit_copies();
            wait_for_copies<1>(); WAIT; words[0] = shared[0];",
            "wait_for_copies<0>()",
        ),
    ];
    for (body, wait) in cases {
        let with = |wait| run(&gpu, &body.replace("WAIT", wait), false).unwrap();
        assert_eq!([with(wait), with("")], [7, UNDEFINED], "{body}");
    }
    assert_eq!(gpu.download(&gpu.allocate(4)), UNDEFINED.to_ne_bytes());
}

#[test]
fn a_wait_invalidates_a_capture() {
    let Some(gpu) = emulator() else { return };
    let captured = gpu.stream.capture(|| {
        assert!(gpu.stream.synchronize().is_err());
        Ok(())
    });
    assert!(captured.is_err());
}
