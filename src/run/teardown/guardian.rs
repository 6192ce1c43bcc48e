//! A detached process that outlives the client. It ends overdue pods, and sees the run through once the client has gone.

use std::time::Duration;

use crate::ledger::State;
use crate::run::{Role, RunHandle, supervise};
use crate::util::time::secs;

/// A living client gets to act first.
const LAG: Duration = secs(3);

/// `lock` resolves once no other process supervises the run. Returns when nothing of the run is left.
pub async fn guard<L>(
    handle: &RunHandle,
    lock: impl Future<Output = L>,
    may_rent: bool,
    after_supervising: impl FnOnce(),
) {
    let take_over = async {
        let lock = lock.await;
        let run = handle.refresh();
        if run.state == State::Running {
            // A client that was killed did not ask for more pods to be rented in its name.
            supervise(handle, Role::TakeOver { may_rent: may_rent && run.detached }).await;
            after_supervising();
        }
        lock
    };
    let (deadlines, take_over) =
        (std::pin::pin!(handle.teardown().keep_deadlines(LAG)), std::pin::pin!(take_over));
    match futures_util::future::select(take_over, deadlines).await {
        futures_util::future::Either::Left((lock, deadlines)) => {
            drop(lock);
            handle.refresh();
            deadlines.await;
        }
        // Our own supervising may be what closed the run, and it has its last steps to take.
        futures_util::future::Either::Right(((), take_over)) => {
            drop(tokio::time::timeout(secs(1), take_over).await)
        }
    }
}
