//! Cuts a request's body into whole gRPC messages, each with its prefix.

use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use bytes::Bytes;
use futures::{Stream, stream};
use http_body_util::BodyExt;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::http::{Cause, Refusal};

/// A byte that says whether the message is compressed, and four for its length.
pub const PREFIX: usize = 5;
/// The bytes of all messages that are held at one time.
pub const BUDGET: usize = 16 << 20;
/// What gRPC servers accept by default.
const MAX_MESSAGE: u32 = 4 << 20;
/// From a message's first byte to its last.
const TIMEOUT: Duration = Duration::from_secs(5);

pub struct Messages {
    body: Body,
    unread: Bytes,
    budget: Arc<Semaphore>,
}

/// Counts against the budget until it has been sent on.
struct Charged {
    bytes: Vec<u8>,
    _charge: OwnedSemaphorePermit,
}

impl AsRef<[u8]> for Charged {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Messages {
    pub fn new(body: Body, budget: Arc<Semaphore>) -> Self {
        Self { body, unread: Bytes::new(), budget }
    }

    pub fn into_stream(self) -> impl Stream<Item = Result<Bytes, Refusal>> {
        stream::try_unfold(self, |mut messages| async move {
            Ok(messages.next().await?.map(|message| (message, messages)))
        })
    }

    /// The message of a call that must have exactly one.
    pub async fn only(mut self) -> Result<Bytes, Refusal> {
        let message = self.next().await?.ok_or_else(|| malformed("the call has no message"))?;
        if self.has_more().await? {
            return Err(malformed("the call has more than one message"));
        }
        Ok(message)
    }

    async fn next(&mut self) -> Result<Option<Bytes>, Refusal> {
        if !self.has_more().await? {
            return Ok(None);
        }
        let slow = |_| Refusal::new(Cause::BodyTimeout, format!("a message took over {TIMEOUT:?}"));
        tokio::time::timeout(TIMEOUT, self.read()).await.map_err(slow)?.map(Some)
    }

    async fn read(&mut self) -> Result<Bytes, Refusal> {
        let mut bytes = Vec::with_capacity(PREFIX);
        self.append(&mut bytes, PREFIX).await?;
        let length = bytes.last_chunk().map_or(u32::MAX, |length| u32::from_be_bytes(*length));
        if length > MAX_MESSAGE {
            let message = format!("the message is larger than {MAX_MESSAGE} bytes");
            return Err(Refusal::new(Cause::BodyTooLarge, message));
        }
        let charge = Arc::clone(&self.budget).try_acquire_many_owned(length).map_err(|_| {
            Refusal::new(Cause::Busy, format!("{BUDGET} bytes of messages are held; retry"))
        })?;
        self.append(&mut bytes, length as usize).await?;
        Ok(Bytes::from_owner(Charged { bytes, _charge: charge }))
    }

    async fn append(&mut self, bytes: &mut Vec<u8>, mut missing: usize) -> Result<(), Refusal> {
        bytes.reserve_exact(missing);
        while missing > 0 {
            if !self.has_more().await? {
                return Err(malformed("the message is truncated"));
            }
            let part = self.unread.split_to(missing.min(self.unread.len()));
            bytes.extend_from_slice(&part);
            missing -= part.len();
        }
        Ok(())
    }

    async fn has_more(&mut self) -> Result<bool, Refusal> {
        while self.unread.is_empty() {
            let Some(frame) = self.body.frame().await else { return Ok(false) };
            let frame = frame.map_err(|error| malformed(format!("the call broke off: {error}")))?;
            self.unread = frame.into_data().unwrap_or_default();
        }
        Ok(true)
    }
}

fn malformed(why: impl AsRef<str>) -> Refusal {
    Refusal::new(Cause::Malformed, why)
}

#[cfg(test)]
mod tests {
    use std::convert::Infallible;

    use futures::{StreamExt, TryStreamExt};

    use super::*;

    fn in_pieces(bytes: &[u8], size: usize, budget: usize) -> Messages {
        let pieces: Vec<_> = bytes.chunks(size).map(|p| Ok::<_, Infallible>(p.to_vec())).collect();
        Messages::new(Body::from_stream(stream::iter(pieces)), Arc::new(Semaphore::new(budget)))
    }

    #[tokio::test]
    async fn only_whole_messages_come_out_wherever_the_body_is_cut() {
        let sent: [&[u8]; 3] = [b"\0\0\0\0\x03abc", b"\0\0\0\0\0", b"\x01\0\0\0\x01z"];
        let (bytes, ends) = (sent.concat(), [8, 13, 19]);
        for (end, size) in (1..=19).flat_map(|end| (1..=end).map(move |size| (end, size))) {
            let messages = in_pieces(&bytes[..end], size, BUDGET).into_stream();
            let seen: Vec<_> = messages.map_err(|refusal| refusal.message).collect().await;

            let whole = ends.iter().filter(|whole| **whole <= end).count();
            let mut expected: Vec<_> = sent[..whole].iter().map(|m| Ok(Bytes::from(*m))).collect();
            if !ends.contains(&end) {
                expected.push(Err("the message is truncated".to_owned()));
            }
            assert_eq!(seen, expected, "{end} bytes in pieces of {size}");
        }
    }

    #[tokio::test]
    async fn a_message_counts_against_the_budget_until_it_is_dropped() {
        let mut messages = in_pieces(&b"\0\0\0\0\x03abc".repeat(3), 99, 5);

        drop(messages.next().await.unwrap());
        let _held = messages.next().await.unwrap();

        assert_eq!(messages.next().await.unwrap_err().cause, Cause::Busy);
    }
}
