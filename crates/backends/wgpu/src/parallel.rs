//! Spreads the compilation of shaders over the host's cores.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

/// Shader compilers recurse deeply, and expect the stack of a main thread.
const STACK_BYTES: usize = 8 << 20;

/// `work` of each of `items`, or the error of the first that fails.
pub(crate) fn try_map<T: Sync, U: Send + Sync, E: Send + Sync>(
    items: &[T],
    work: impl Fn(&T) -> Result<U, E> + Sync,
) -> Result<Vec<U>, E> {
    let results: Vec<OnceLock<_>> = items.iter().map(|_| OnceLock::new()).collect();
    let next = AtomicUsize::new(0);
    let take_items = || {
        loop {
            let index = next.fetch_add(1, Ordering::Relaxed);
            let Some(item) = items.get(index) else {
                break;
            };
            if results[index].get_or_init(|| work(item)).is_err() {
                next.store(items.len(), Ordering::Relaxed);
            }
        }
    };
    let cores = thread::available_parallelism().map_or(1, usize::from);
    thread::scope(|scope| {
        for _ in 1..cores.min(items.len()) {
            // If a thread cannot be started, the others do its share.
            _ = thread::Builder::new()
                .stack_size(STACK_BYTES)
                .spawn_scoped(scope, take_items);
        }
        take_items();
    });
    // Only items after an error lack a result.
    results
        .into_iter()
        .filter_map(OnceLock::into_inner)
        .collect()
}

#[cfg(test)]
mod tests {
    use super::try_map;

    #[test]
    fn results_keep_their_order_and_the_first_error_wins() {
        let items: Vec<usize> = (0..1000).collect();
        let below = |end| {
            try_map(
                &items,
                |&item| if item < end { Ok(item) } else { Err(item) },
            )
        };
        assert_eq!(below(1000), Ok(items.clone()));
        assert_eq!(below(300), Err(300));
    }
}
