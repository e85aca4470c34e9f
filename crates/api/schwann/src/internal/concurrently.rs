//! Whole runs or compilations side by side. They wait and use the pool themselves, so each takes a
//! thread of its own.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

/// The result of each of `parts`, in order, on up to `threads`. After a failure no more are begun.
pub fn concurrently<P: Sync, T: Send, E: Send>(
    parts: &[P],
    threads: usize,
    run: impl Fn(&P) -> Result<T, E> + Sync,
) -> Result<Vec<T>, E> {
    let next = AtomicUsize::new(0);
    let work = || {
        let claimed = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
        let run = |part| run(part).inspect_err(|_| next.store(parts.len(), Ordering::Relaxed));
        claimed
            .map_while(|place| Some((place, run(parts.get(place)?))))
            .collect::<Vec<_>>()
    };
    let mut results = thread::scope(|scope| {
        // If the system refuses a thread, the others do its share.
        let start = |_| {
            thread::Builder::new()
                .name("schwann".into())
                .spawn_scoped(scope, work)
                .ok()
        };
        let others: Vec<_> = (1..threads.min(parts.len())).filter_map(start).collect();
        let joined = |other: thread::ScopedJoinHandle<_>| {
            other
                .join()
                .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        };
        work()
            .into_iter()
            .chain(others.into_iter().flat_map(joined))
            .collect::<Vec<_>>()
    });
    results.sort_unstable_by_key(|&(place, _)| place);
    results.into_iter().map(|(_, result)| result).collect()
}
