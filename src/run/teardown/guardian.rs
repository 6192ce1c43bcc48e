//! The guardian: a background process that outlives the client. It terminates overdue pods, and
//! supervises the run once the client has gone.

use std::pin::pin;
use std::time::Duration;

use futures_util::future::{Either, select};

use crate::ledger::State;
use crate::run::{Role, RunHandle, supervise};
use crate::util::time::secs;

/// How long the guardian waits after a deadline, so that a running client can act first.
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
            // A client that was killed did not ask the guardian to rent more pods.
            supervise(handle, Role::TakeOver { may_rent: may_rent && run.detached }).await;
            after_supervising();
        }
        lock
    };
    let deadlines = pin!(handle.teardown().keep_deadlines(LAG));
    let take_over = pin!(take_over);
    match select(take_over, deadlines).await {
        Either::Left((lock, deadlines)) => {
            drop(lock);
            handle.refresh();
            deadlines.await;
        }
        // This process's own supervisor may have closed the run, so let it finish.
        Either::Right(((), take_over)) => drop(tokio::time::timeout(secs(1), take_over).await),
    }
}
