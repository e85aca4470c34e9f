//! Reads the bodies of requests, within limits on each and on all together.

use std::time::Duration;

use axum::body::{BodyDataStream, HttpBody};
use axum::http::StatusCode;
use bytes::Bytes;
use futures_util::StreamExt;
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::timeout;

use crate::{ApiError, Settings};

/// How many bodies of the largest size may be held at once.
const LARGEST_AT_ONCE: usize = 16;
/// The start of each body needs no room, so that large requests cannot keep small ones out.
const FREE_BYTES: usize = 128 << 10;

pub struct BodyReader {
    limit: usize,
    timeout: Duration,
    /// The bytes that all bodies together may still take.
    room: Semaphore,
}

/// The bytes that one body holds of the limit on all together.
pub type Reservation<'a> = Option<SemaphorePermit<'a>>;

impl BodyReader {
    pub fn new(settings: &Settings) -> Self {
        let room = settings
            .max_body
            .saturating_mul(LARGEST_AT_ONCE)
            .clamp(64 << 20, Semaphore::MAX_PERMITS);
        Self {
            limit: settings.max_body,
            timeout: settings.client_timeout,
            room: Semaphore::new(room),
        }
    }

    pub async fn read(
        &self,
        body: &mut BodyDataStream,
    ) -> Result<(Bytes, Reservation<'_>), ApiError> {
        timeout(self.timeout, self.collect(body))
            .await
            .unwrap_or_else(|_| {
                let message = format!(
                    "the body did not arrive within {:?}, which is `--client-timeout`",
                    self.timeout
                );
                Err(ApiError::new(StatusCode::REQUEST_TIMEOUT, message))
            })
    }

    /// Reads and drops the body of a refused request. Most clients read no answer until they have
    /// sent everything, and would only see their connection break.
    pub fn discard(&self, body: BodyDataStream) {
        tokio::spawn(timeout(
            self.timeout,
            body.all(|part| std::future::ready(part.is_ok())),
        ));
    }

    async fn collect(
        &self,
        body: &mut BodyDataStream,
    ) -> Result<(Bytes, Reservation<'_>), ApiError> {
        self.check(body.size_hint().lower())?;
        let mut bytes = Vec::new();
        let mut reservation = Reservation::None;
        while let Some(part) = body.next().await {
            let part =
                part.map_err(|error| ApiError::invalid(format!("cannot read the body: {error}")))?;
            self.check((bytes.len() + part.len()) as u64)?;
            let charged = (bytes.len() + part.len())
                .saturating_sub(FREE_BYTES)
                .min(part.len());
            let more = self.room.try_acquire_many(charged as u32);
            let more =
                more.map_err(|_| ApiError::overloaded("the server holds too many large requests"))?;
            match &mut reservation {
                Some(reservation) => reservation.merge(more),
                None => reservation = Some(more),
            }
            bytes.extend_from_slice(&part);
        }
        Ok((bytes.into(), reservation))
    }

    fn check(&self, size: u64) -> Result<(), ApiError> {
        if size <= self.limit as u64 {
            return Ok(());
        }
        let message = format!(
            "the body has more than {} bytes; send less, or raise `--max-body`",
            self.limit
        );
        Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, message))
    }
}
