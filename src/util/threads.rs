//! Shares work among a few threads.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

/// The thread count is limited because each thread needs its own memory.
pub const MAX_THREADS: usize = 4;
/// Enough for work that does not recurse. Larger stacks would count against `ulimit -v`.
pub const SMALL_STACK: usize = 2 << 20;

/// One thread for each core, up to the limit.
pub static ONE_PER_CORE: LazyLock<usize> =
    LazyLock::new(|| thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS));

/// Runs `work` on each item, and returns the results in the items' order.
pub fn in_parallel<T: Sync, R: Send>(items: &[T], work: impl Fn(&T) -> R + Sync) -> Vec<R> {
    let threads = if items.len() > 1 { *ONE_PER_CORE } else { 0 };
    on_threads(threads, SMALL_STACK, items, work)
}

/// Like [`in_parallel`], on as many of the threads as can be started. With none, the caller does the work.
pub fn on_threads<T: Sync, R: Send>(
    threads: usize,
    stack_size: usize,
    items: &[T],
    work: impl Fn(&T) -> R + Sync,
) -> Vec<R> {
    let next = AtomicUsize::new(0);
    let take_one = || {
        let index = next.fetch_add(1, Ordering::Relaxed);
        Some((index, work(items.get(index)?)))
    };
    let share = || std::iter::from_fn(take_one).collect::<Vec<_>>();
    let mut results: Vec<Option<R>> = items.iter().map(|_| None).collect();
    thread::scope(|scope| {
        let start =
            |_| thread::Builder::new().stack_size(stack_size).spawn_scoped(scope, share).ok();
        let workers: Vec<_> = (0..threads.min(items.len())).map_while(start).collect();
        let own_share = workers.is_empty().then(share);
        let shares = workers
            .into_iter()
            .map(|worker| worker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
        for (index, result) in shares.chain(own_share).flatten() {
            results[index] = Some(result);
        }
    });
    results.into_iter().flatten().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn results_keep_the_order_of_their_items_on_any_number_of_threads() {
        let items: Vec<usize> = (0..1000).collect();
        for threads in [0, 1, 4] {
            let same = |item: &usize| {
                thread::yield_now();
                *item
            };
            assert_eq!(on_threads(threads, SMALL_STACK, &items, same), items);
        }
    }
}
