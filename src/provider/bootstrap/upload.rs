//! Uploads the agent to the bootstrap's receiver.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::failure::{disk_full, refused_by_agent};
use crate::protocol::bundle::{Archive, Bundle};
use crate::protocol::{AGENT_HEADER, Link, LinkError, Request, Status};
use crate::provider::{BootFailure, OnMessage};
use crate::util::time::secs;

const FIRST_PART: usize = 6 << 20;
const SMALLEST_PART: usize = 32 << 10;
/// How many archives are uploaded to the receiver before that route is given up.
const MAX_UPLOADS: u32 = 4;
const INSUFFICIENT_STORAGE: u16 = 507;

/// Uploads through the receiver. It also notices when the agent answers, whichever route uploaded it.
pub async fn through_receiver(
    link: &Link,
    agent: &Bundle,
    is_receiving: &AtomicBool,
    on_step: OnMessage<'_>,
) -> Result<(), BootFailure> {
    let mut since = Instant::now();
    let mut uploads = 0;
    loop {
        match link.call::<Status>(&Request::PING, &[]).await {
            Ok(_) => return Ok(()),
            Err(LinkError::Refused(why)) => return Err(refused_by_agent(&why)),
            Err(LinkError::NoAgent) if uploads < MAX_UPLOADS => {
                on_step("sending the agent");
                is_receiving.store(true, Ordering::Relaxed);
                let is_wanted = |archive: &&Archive| archive.data.len() == link.receiver_wants();
                send_parts(link, agent.archives().find(is_wanted).unwrap_or(&agent.program))
                    .await?;
                since = Instant::now();
                uploads += 1;
            }
            // Something in between damages or refuses the parts, so let exec try.
            Err(LinkError::NoAgent) => is_receiving.store(false, Ordering::Relaxed),
            Err(_) => {}
        }
        sleep((since.elapsed() / 8).clamp(Duration::from_millis(20), secs(1))).await;
    }
}

async fn send_parts(link: &Link, agent: &Archive) -> Result<(), BootFailure> {
    let size = agent.data.len();
    let mut offset = 0;
    let mut part = FIRST_PART;
    let mut failures = 0;
    while offset < size && failures < 12 {
        let end = size.min(offset + part);
        let headers = [("x-gpudeploy-offset", &*offset.to_string())];
        match link.post(&headers, agent.data.slice(offset..end), secs(60)).await {
            Ok(reply) if reply.headers().contains_key(AGENT_HEADER) => break,
            // The reply to the last part was lost, and the receiver now waits for the libraries.
            Ok(_) if link.receiver_wants() != size => break,
            Ok(reply) if reply.status() == INSUFFICIENT_STORAGE => {
                return Err(disk_full("there is no room for the agent's files"));
            }
            Ok(reply) if reply.status().is_success() => {
                offset = end;
                failures = 0;
            }
            // The last part may have arrived though its reply did not, and then the receiver is gone.
            Err(LinkError::Unreachable(_)) if end == size && failures > 1 => break,
            other => {
                if matches!(other, Err(LinkError::TooLarge)) || failures > 0 {
                    part = (part / 2).max(SMALLEST_PART);
                }
                failures += 1;
                sleep(Duration::from_millis(50) * failures).await;
            }
        }
    }
    Ok(())
}
