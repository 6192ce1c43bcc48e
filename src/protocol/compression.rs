//! Compresses the bodies of calls with zstd, where that helps. Each side does so only once the other has said that it can read them.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU64, Ordering};
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use http::{HeaderMap, HeaderValue};
use tokio::time::Instant;

use super::CHECKSUM_HEADER;
use crate::util::http::{Http, LARGEST_BODY, Request, Response, TransportError, header};

/// The level at which the sender wants bodies compressed. A proxy may act on the standard headers, so these are our own.
const ACCEPT_HEADER: &str = "x-gpudeploy-accept-zstd";
/// Marks a compressed body, and gives its size once it is decompressed.
const SIZE_HEADER: &str = "x-gpudeploy-zstd-size";
const SMALLEST_COMPRESSED: usize = 1 << 10;
const SAMPLES: usize = 8;
const SAMPLE_BYTES: usize = 4 << 10;
/// The time of a smaller call is mostly its round trip.
const SMALLEST_TIMED: usize = 64 << 10;
const FIRST_LEVEL: i32 = 7;
const FIRST_REPLY_LEVEL: i32 = 3;

/// A slower link leaves more time to compress. The rate is that of one of several parallel calls.
fn level_for(bytes_per_second: f64) -> i32 {
    match bytes_per_second {
        ..0.6e6 => 11,
        ..6e6 => FIRST_LEVEL,
        _ => 1,
    }
}

/// The time of a reply includes its compression, so a high level would make the link seem slower still.
fn reply_level_for(bytes_per_second: f64) -> i32 {
    match bytes_per_second {
        ..0.1e6 => FIRST_LEVEL,
        ..6e6 => FIRST_REPLY_LEVEL,
        _ => 1,
    }
}

/// `None` if it would save too little. Samples are tried first, since most large files are already compressed.
fn compress(body: &[u8], level: i32) -> Option<Vec<u8>> {
    let smaller = |data: &[u8], level| {
        zstd::bulk::compress(data, level).ok().filter(|small| small.len() < data.len() / 32 * 31)
    };
    if body.len() > 4 * SAMPLES * SAMPLE_BYTES {
        let samples: Vec<&[u8]> = body
            .chunks_exact(body.len() / SAMPLES)
            .map(|part| &part[part.len() - SAMPLE_BYTES..])
            .collect();
        smaller(&samples.concat(), 1)?;
    }
    smaller(body, level)
}

/// Compresses a body if the other side has asked for that with `level`.
async fn pack(headers: &mut HeaderMap, body: &mut Bytes, level: Option<i32>) {
    let Some(level) = level.filter(|_| body.len() >= SMALLEST_COMPRESSED) else { return };
    let plain = body.clone();
    if let Ok(Some(small)) = tokio::task::spawn_blocking(move || compress(&plain, level)).await {
        headers.insert(SIZE_HEADER, body.len().into());
        *body = small.into();
    }
}

/// A body that cannot be decompressed is left as it is, and then fails its checksum.
async fn unpack(headers: &HeaderMap, body: &mut Bytes) {
    let Some(size) = header(headers, SIZE_HEADER).and_then(|size| size.parse::<usize>().ok())
    else {
        return;
    };
    let small = body.clone();
    let decompress = move || zstd::bulk::decompress(&small, size.min(LARGEST_BODY));
    if let Ok(Ok(plain)) = tokio::task::spawn_blocking(decompress).await {
        *body = plain.into();
    }
}

/// The agent's side: answers a request that may be compressed, and compresses the reply if the client asks.
pub async fn serve<F: Future<Output = Response>>(
    request: Request,
    answer: impl FnOnce(Request) -> F,
) -> Response {
    let (head, mut body) = request.into_parts();
    let level = header(&head.headers, ACCEPT_HEADER).and_then(|level| level.parse().ok());
    unpack(&head.headers, &mut body).await;
    let (mut head, mut body) = answer(Request::from_parts(head, body)).await.into_parts();
    head.headers.insert(ACCEPT_HEADER, HeaderValue::from(FIRST_LEVEL));
    pack(&mut head.headers, &mut body, level).await;
    Response::from_parts(head, body)
}

/// The client's side: a transport that compresses the calls to one agent.
pub struct Compressing {
    http: Arc<dyn Http>,
    is_accepted: AtomicBool,
    /// For requests, and for replies. A home link is much slower up than down.
    levels: [AtomicI32; 2],
    /// The bytes of all requests so far, as they travelled.
    pub sent: AtomicU64,
}

impl Compressing {
    pub fn new(http: Arc<dyn Http>) -> Self {
        Self {
            http,
            is_accepted: AtomicBool::new(false),
            levels: [FIRST_LEVEL, FIRST_REPLY_LEVEL].map(AtomicI32::new),
            sent: AtomicU64::new(0),
        }
    }
}

#[async_trait]
impl Http for Compressing {
    async fn send(&self, request: Request, limit: Duration) -> Result<Response, TransportError> {
        let [up, down] = self.levels.each_ref().map(|level| level.load(Ordering::Relaxed));
        let (mut head, mut body) = request.into_parts();
        let may_compress =
            self.is_accepted.load(Ordering::Relaxed) && head.headers.contains_key(CHECKSUM_HEADER);
        pack(&mut head.headers, &mut body, may_compress.then_some(up)).await;
        head.headers.insert(ACCEPT_HEADER, down.into());
        let (sent, started) = (body.len(), Instant::now());
        let (head, mut body) =
            self.http.send(Request::from_parts(head, body), limit).await?.into_parts();
        self.sent.fetch_add(sent as u64, Ordering::Relaxed);
        let rate = |bytes: usize| {
            (bytes >= SMALLEST_TIMED).then(|| bytes as f64 / started.elapsed().as_secs_f64())
        };
        let next = [rate(sent).map(level_for), rate(body.len()).map(reply_level_for)];
        for (level, next) in self.levels.iter().zip(next) {
            next.into_iter().for_each(|next| level.store(next, Ordering::Relaxed));
        }
        self.is_accepted.fetch_or(head.headers.contains_key(ACCEPT_HEADER), Ordering::Relaxed);
        unpack(&head.headers, &mut body).await;
        Ok(Response::from_parts(head, body))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::transfer::rate::sample;

    #[tokio::test]
    async fn text_and_zeros_shrink_and_come_back_and_noise_is_left_alone() {
        let text: String = (0..50_000).map(|step| format!("step {step} loss 0.{step}\n")).collect();
        for (plain, most) in [
            (Bytes::from(text), 300_000),
            (vec![0; 4 << 20].into(), 500),
            (sample(1 << 20), 1 << 20),
        ] {
            let (mut headers, mut body) = (HeaderMap::new(), plain.clone());
            pack(&mut headers, &mut body, Some(1)).await;
            assert!(body.len() <= most, "{}", body.len());
            assert_eq!(headers.is_empty(), most == plain.len());
            unpack(&headers, &mut body).await;
            assert!(body == plain);
        }
    }

    #[tokio::test]
    async fn a_body_never_grows_past_its_stated_size() {
        let small = Bytes::from(compress(&[0; 1 << 20], 1).unwrap());
        let mut body = small.clone();
        unpack(&HeaderMap::from_iter([(SIZE_HEADER.parse().unwrap(), 1000.into())]), &mut body)
            .await;
        assert_eq!(body, small);
    }
}
