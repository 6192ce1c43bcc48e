//! A stream's output, which is kept until the client says that it has arrived.

use std::collections::VecDeque;

use bytes::Bytes;

use crate::protocol::stream::{LARGEST_RECEIVE, StreamReply};

const LARGEST_CHUNK: usize = 32 << 10;

/// Numbered chunks of output. A chunk never changes once it has been read.
#[derive(Default)]
pub struct Buffer {
    /// The number of the first chunk in `chunks`.
    first: u64,
    /// Each with whether it is from stderr.
    chunks: VecDeque<(bool, Vec<u8>)>,
    bytes: u64,
    /// The number of the first chunk that no reply has had.
    unread: u64,
    pub end: Option<i32>,
}

impl Buffer {
    /// It holds one reply that is on its way, and the next.
    pub fn is_full(&self) -> bool {
        self.bytes >= 2 * LARGEST_RECEIVE
    }

    pub fn is_within(&self, bytes: u64) -> bool {
        self.bytes <= bytes
    }

    pub fn next(&self) -> u64 {
        self.first + self.chunks.len() as u64
    }

    pub fn push(&mut self, is_error: bool, data: &[u8]) {
        self.bytes += data.len() as u64;
        let may_grow = self.unread < self.next();
        match self.chunks.back_mut() {
            Some((kind, last)) if may_grow && *kind == is_error && last.len() < LARGEST_CHUNK => {
                last.extend(data)
            }
            _ => self.chunks.push_back((is_error, data.into())),
        }
    }

    pub fn drop_oldest(&mut self) {
        self.forget_before(self.first + 1);
    }

    /// Returns whether there was anything to forget.
    pub fn forget_before(&mut self, number: u64) -> bool {
        let count = number.min(self.next()).saturating_sub(self.first);
        self.bytes -=
            self.chunks.drain(..count as usize).map(|(_, data)| data.len() as u64).sum::<u64>();
        self.first += count;
        count > 0
    }

    pub fn has_news(&self, received: u64) -> bool {
        self.next() > received || self.end.is_some()
    }

    pub fn read(&mut self, received: u64, most: u64) -> (StreamReply, Bytes) {
        let mut reply = StreamReply { first: received.max(self.first), ..StreamReply::default() };
        let mut payload = Vec::new();
        for (is_error, data) in self.chunks.iter().skip((reply.first - self.first) as usize) {
            if payload.len() as u64 >= most.min(LARGEST_RECEIVE) {
                break;
            }
            reply.chunks.push((*is_error, data.len()));
            payload.extend(data);
        }
        let after = reply.first + reply.chunks.len() as u64;
        self.unread = self.unread.max(after);
        reply.end = self.end.filter(|_| after >= self.next());
        (reply, payload.into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_byte_arrives_once_and_in_order_whichever_replies_are_lost() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut buffer, mut sent, mut arrived, mut received) =
            (Buffer::default(), Vec::new(), Vec::new(), 0);
        for step in 0.. {
            if step < 2000 && random.bool() {
                let data = vec![random.u8(..); random.usize(1..9000)];
                buffer.push(random.u8(..4) == 0, &data);
                sent.extend(data);
                continue;
            }
            buffer.end = (step >= 2000).then_some(7);
            buffer.forget_before(received);
            let (reply, payload) = buffer.read(received, random.u64(1..50_000));
            if random.bool() {
                arrived.extend(payload);
                received = reply.first + reply.chunks.len() as u64;
                if reply.end == Some(7) {
                    break;
                }
            }
        }
        assert!(arrived == sent);
        buffer.forget_before(received);
        assert!(buffer.is_within(0));
    }
}
