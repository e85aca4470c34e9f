//! Spreads memory over NUMA nodes. Only Linux does it, and it changes no contents.
#![allow(unsafe_code)]

use crate::memory::HUGE_PAGE;

/// Moves the pages of `memory` to the nodes with these `ids` in turn, a huge page at a time. Pages
/// that are not resident, or that another process has mapped too, stay where they are.
///
/// A policy would not do: it leaves the pages that are on any of the nodes already, and it does not
/// apply to a mapped file.
pub fn interleave(memory: &[u8], ids: &[usize]) {
    const PAGE: usize = 4096;
    /// Bounds the lists of pages.
    const BATCH: usize = 32 * HUGE_PAGE;
    if ids.is_empty() {
        return;
    }
    for batch in memory.chunks(BATCH) {
        let pages = Vec::from_iter(batch.chunks(PAGE).map(<[u8]>::as_ptr));
        let node = |page: &*const u8| ids[page.addr() / HUGE_PAGE % ids.len()] as i32;
        move_pages(&pages, &Vec::from_iter(pages.iter().map(node)));
    }
}

#[cfg(target_os = "linux")]
fn move_pages(pages: &[*const u8], nodes: &[i32]) {
    const THIS_PROCESS: libc::c_long = 0;
    const MPOL_MF_MOVE: libc::c_long = 2;
    let mut outcomes = vec![0_i32; pages.len()];
    // SAFETY: the three lists are equally long, and a page keeps its contents. A failure is harmless.
    unsafe {
        libc::syscall(
            libc::SYS_move_pages,
            THIS_PROCESS,
            pages.len(),
            pages.as_ptr(),
            nodes.as_ptr(),
            outcomes.as_mut_ptr(),
            MPOL_MF_MOVE,
        )
    };
}

#[cfg(not(target_os = "linux"))]
fn move_pages(_: &[*const u8], _: &[i32]) {}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn contents_stay_even_if_a_node_does_not_exist() {
        let bytes = || Vec::from_iter((0..3 * HUGE_PAGE + 5).map(|at| (at % 251) as u8));
        let memory = bytes();
        for ids in [&[][..], &[0], &[0, 1000]] {
            interleave(&memory[1..], ids);
        }
        assert!(memory == bytes());
    }
}
