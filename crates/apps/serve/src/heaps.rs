//! Bounds the memory that the allocator holds back.

/// glibc deals threads out among eight heaps for each core, and each heap keeps what its largest
/// request needed. A server's threads come and go, so its memory would grow until every heap had
/// seen one.
pub fn limit() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    if std::env::var_os("MALLOC_ARENA_MAX").is_none() {
        const CORES_FOR_A_HEAP: usize = 4;
        let heaps = std::thread::available_parallelism()
            .map_or(1, |cores| cores.get().div_ceil(CORES_FOR_A_HEAP));
        #[allow(unsafe_code)]
        // SAFETY: it takes two integers, and glibc locks its own state.
        unsafe {
            libc::mallopt(libc::M_ARENA_MAX, heaps as i32);
        }
    }
}
