//! Shares work among a few threads.

use std::sync::atomic::{AtomicUsize, Ordering};

/// The thread count is limited because each thread needs its own memory.
pub const MAX_THREADS: usize = 4;
/// Enough for native files, whose parsers do not recurse. Larger stacks would count against `ulimit -v`.
pub const SMALL_STACK: usize = 2 << 20;

/// Runs `work` on each item, on threads whose stacks are large enough to parse Python. The results come in any order.
pub fn in_parallel<T: Sync, R: Send>(items: &[T], work: impl Fn(&T) -> R + Sync) -> Vec<R> {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    on_threads(cores.min(MAX_THREADS), super::python::source::STACK_SIZE, items, work)
}

/// Runs `work` on each item, on as many of the threads as can be started. The results come in any order.
pub fn on_threads<T: Sync, R: Send>(
    threads: usize,
    stack_size: usize,
    items: &[T],
    work: impl Fn(&T) -> R + Sync,
) -> Vec<R> {
    let next = AtomicUsize::new(0);
    let share = || {
        std::iter::from_fn(|| items.get(next.fetch_add(1, Ordering::Relaxed)))
            .map(&work)
            .collect::<Vec<R>>()
    };
    std::thread::scope(|scope| {
        let worker = || std::thread::Builder::new().stack_size(stack_size);
        let workers: Vec<_> = (0..threads.min(items.len()))
            .map_while(|_| worker().spawn_scoped(scope, share).ok())
            .collect();
        if workers.is_empty() {
            return share();
        }
        workers
            .into_iter()
            .flat_map(|worker| {
                worker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
            })
            .collect()
    })
}
