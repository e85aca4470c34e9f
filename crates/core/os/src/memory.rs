//! Hints about pages and the allocator. Only Linux takes them, and none changes any contents.
#![allow(unsafe_code)]

/// The size of a transparent huge page.
pub const HUGE_PAGE: usize = 2 << 20;

#[derive(Clone, Copy)]
enum Advice {
    HugePages,
    SmallPages,
    Collapse,
}

/// Asks that the pages of `memory`, which starts on a page, be huge when they are first touched.
pub fn prefer_huge_pages(memory: &[u8]) {
    advise(memory, Advice::HugePages);
}

/// Asks that `memory`, which starts on a page, get no huge pages.
pub fn avoid_huge_pages(memory: &[u8]) {
    advise(memory, Advice::SmallPages);
}

/// Moves `memory`, which starts on a page, into huge pages now. That costs nothing if it is in huge
/// pages already. For a mapped file, every process that maps it gains.
pub fn collapse_into_huge_pages(memory: &[u8]) {
    advise(memory, Advice::HugePages);
    advise(memory, Advice::Collapse);
}

#[cfg(target_os = "linux")]
fn advise(memory: &[u8], advice: Advice) {
    /// Linux has it since 6.1, and not every C library names it.
    const MADV_COLLAPSE: i32 = 25;
    let advice = match advice {
        Advice::HugePages => libc::MADV_HUGEPAGE,
        Advice::SmallPages => libc::MADV_NOHUGEPAGE,
        Advice::Collapse => MADV_COLLAPSE,
    };
    // SAFETY: the range is mapped, and no such advice changes its contents. A failure is harmless.
    unsafe { libc::madvise(memory.as_ptr().cast_mut().cast(), memory.len(), advice) };
}

#[cfg(not(target_os = "linux"))]
fn advise(_: &[u8], _: Advice) {}

/// Limits glibc's malloc to one arena for every four cores, unless `MALLOC_ARENA_MAX` is set.
///
/// By default it spreads threads over eight arenas for each core, and each arena keeps the memory
/// of its largest request. A process whose threads come and go would grow until every arena had
/// served such a request.
pub fn limit_malloc_arenas() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    if std::env::var_os("MALLOC_ARENA_MAX").is_none() {
        const CORES_PER_ARENA: usize = 4;
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        // SAFETY: it takes two integers, and glibc locks its own state.
        unsafe { libc::mallopt(libc::M_ARENA_MAX, cores.div_ceil(CORES_PER_ARENA) as i32) };
    }
}
