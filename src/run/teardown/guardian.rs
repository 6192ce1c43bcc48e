//! The guardian: a background process that outlives the client. It terminates overdue pods, and
//! supervises the run once the client has gone, or is stopped or blocked.

use std::pin::pin;
use std::time::Duration;

use futures_util::future::{Either, select};

use crate::ledger::State;
use crate::run::supervisor::term::supervisor_stalls;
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
    let mut lock = pin!(lock);
    let take_over = async {
        let (role, held) = tokio::select! {
            biased;
            // A client that was killed did not ask the guardian to rent more pods.
            held = &mut lock => (Role::TakeOver { may_rent: may_rent && handle.refresh().detached }, Some(held)),
            () = supervisor_stalls(handle, may_rent) => (Role::Relieve { may_rent }, None),
        };
        if handle.refresh().state == State::Running {
            supervise(handle, role).await;
            after_supervising();
        }
        held
    };
    let deadlines = pin!(handle.teardown().keep_deadlines(LAG));
    let take_over = pin!(take_over);
    match select(take_over, deadlines).await {
        Either::Left((held, deadlines)) => {
            drop(held);
            handle.refresh();
            deadlines.await;
        }
        // This process's own supervisor may have closed the run, so let it finish.
        Either::Right(((), take_over)) => drop(tokio::time::timeout(secs(1), take_over).await),
    }
}
