//! Reads request bodies within a limit for each, and a memory budget for all.

use std::ops::Deref;
use std::time::Duration;

use axum::body::{Body, HttpBody};
use http_body_util::BodyExt;
use tokio::sync::{Semaphore, SemaphorePermit};

use super::{Cause, Refusal};

const TIMEOUT: Duration = Duration::from_secs(5);
/// Nearly every real review is smaller than this. Such bodies have a budget of their own, so
/// that large ones cannot crowd them out.
const SMALL_BODY: usize = 64 << 10;
const BUDGET_EACH: usize = 24 << 20;

pub struct BodyBudget {
    small: Semaphore,
    large: Semaphore,
}

/// A body, which counts against the budget until it is dropped.
pub struct Buffered<'a> {
    bytes: Vec<u8>,
    charge: Option<SemaphorePermit<'a>>,
}

impl Default for BodyBudget {
    fn default() -> Self {
        Self { small: Semaphore::new(BUDGET_EACH), large: Semaphore::new(BUDGET_EACH) }
    }
}

impl BodyBudget {
    pub async fn read(&self, body: Body, limit: usize) -> Result<Buffered<'_>, Refusal> {
        tokio::time::timeout(TIMEOUT, self.collect(body, limit)).await.unwrap_or_else(|_| {
            Err(Refusal::new(
                Cause::BodyTimeout,
                format!("the body took over {TIMEOUT:?} to arrive"),
            ))
        })
    }

    async fn collect(&self, mut body: Body, limit: usize) -> Result<Buffered<'_>, Refusal> {
        let too_large =
            || Refusal::new(Cause::BodyTooLarge, format!("the body is larger than {limit} bytes"));
        let declared = usize::try_from(body.size_hint().lower()).unwrap_or(usize::MAX);
        if declared > limit {
            return Err(too_large());
        }
        let mut buffered = Buffered { bytes: Vec::new(), charge: None };
        while let Some(frame) = body.frame().await {
            let frame = frame.map_err(|error| {
                Refusal::new(Cause::Malformed, format!("the body broke off: {error}"))
            })?;
            let Some(data) = frame.data_ref() else { continue };
            let needed = buffered.bytes.len() + data.len();
            if needed > limit {
                return Err(too_large());
            }
            if needed > buffered.bytes.capacity() {
                // Only bytes that have arrived earn room: a declared length costs nothing to send.
                let whole = if declared >= needed { declared } else { limit };
                self.grow(&mut buffered, (needed * 2).min(whole))?;
            }
            buffered.bytes.extend_from_slice(data);
        }
        Ok(buffered)
    }

    fn grow<'a>(&'a self, buffered: &mut Buffered<'a>, capacity: usize) -> Result<(), Refusal> {
        let budget = if capacity <= SMALL_BODY { &self.small } else { &self.large };
        buffered.charge = None;
        let charge = u32::try_from(capacity).ok().and_then(|n| budget.try_acquire_many(n).ok());
        let busy = || Refusal::new(Cause::Busy, "too many request bodies are being read; retry");
        buffered.charge = Some(charge.ok_or_else(busy)?);
        buffered.bytes.reserve_exact(capacity - buffered.bytes.len());
        Ok(())
    }
}

impl Deref for Buffered<'_> {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes
    }
}
