//! The size of the L2 cache, by which kernels block their loops.

use std::sync::LazyLock;

/// The size of one core's L2 cache, in bytes.
pub fn l2_cache_bytes() -> usize {
    const FALLBACK: usize = 512 << 10;
    // Asked once, since under a hypervisor the question takes microseconds.
    static BYTES: LazyLock<usize> = LazyLock::new(|| {
        #[cfg(target_arch = "x86_64")]
        if let kilobytes @ 128.. = std::arch::x86_64::__cpuid(0x8000_0006).ecx >> 16 {
            return kilobytes as usize * 1024;
        }
        FALLBACK
    });
    *BYTES
}
