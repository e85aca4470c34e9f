//! Keeps an artifact in huge pages where the system can. Weights in small pages make large matmuls
//! stall on TLB misses.
//!
//! The page cache uses a huge page for data that is written in one aligned piece, or that is read
//! after `MADV_HUGEPAGE`. Anything else, such as a fresh copy of the file, has to be collapsed into
//! huge pages.

use std::io::{self, Write};
use std::ops::Range;

use bytes::Bytes;
use schwann_os::memory::{HUGE_PAGE, collapse_into_huge_pages};

/// Writes `parts` one after the other, a whole page at a time.
pub fn write(parts: &[Bytes], mut file: impl Write) -> io::Result<()> {
    let mut page = Vec::with_capacity(HUGE_PAGE);
    for mut rest in parts.iter().map(|part| &part[..]) {
        while !rest.is_empty() {
            let taken;
            (taken, rest) = rest.split_at(rest.len().min(HUGE_PAGE - page.len()));
            page.extend_from_slice(taken);
            if page.len() == HUGE_PAGE {
                file.write_all(&page)?;
                page.clear();
            }
        }
    }
    file.write_all(&page)?;
    file.flush()
}

/// Asks the kernel to back the aligned 2 MiB blocks within `span` with huge pages. That costs
/// nothing if they are already, and it benefits every process that maps the file.
pub fn collapse(mapping: &[u8], span: Range<usize>) {
    let pages =
        mapping.get(span.start.next_multiple_of(HUGE_PAGE)..span.end / HUGE_PAGE * HUGE_PAGE);
    if let Some(pages) = pages {
        collapse_into_huge_pages(pages);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Writes(Vec<Vec<u8>>);

    impl Write for &mut Writes {
        fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
            self.0.push(bytes.into());
            Ok(bytes.len())
        }

        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }
    }

    #[test]
    fn all_writes_but_the_last_are_whole_pages() {
        let parts = [100, 0, 2 * HUGE_PAGE, 7]
            .map(|len| (0..len).map(|at| (at % 251) as u8).collect::<Bytes>());
        let mut writes = Writes(Vec::new());
        write(&parts, &mut writes).unwrap();
        assert_eq!(
            writes.0.iter().map(Vec::len).collect::<Vec<_>>(),
            [HUGE_PAGE, HUGE_PAGE, 107]
        );
        assert!(writes.0.concat() == parts.concat());
    }
}
