//! Learns a server's own limits, which no call reports.
//!
//! The API has no dry run. So each request here has a deliberate mistake, one that the server looks
//! for after its limits. It always refuses, and any other complaint is about the real request.

use async_nats::jetstream::ErrorCode;
use serde::de::IgnoredAny;
use serde_json::json;

use crate::broker::resources::{ConsumerConfig, StreamConfig, nanoseconds};
use crate::broker::{ApiError, Broker};
use crate::model::Blocker;

const INVALID_SAMPLING: ErrorCode = ErrorCode(10095);
const NO_ROOM: [ErrorCode; 2] =
    [ErrorCode::STORAGE_RESOURCES_EXCEEDED, ErrorCode::MEMORY_RESOURCES_EXCEEDED];

impl Broker {
    /// Why the broker would refuse to `CREATE` or `UPDATE` the stream.
    pub(super) async fn try_stream(
        &self,
        verb: &str,
        config: &StreamConfig,
    ) -> Result<Option<ApiError>, Blocker> {
        let Some(own_subject) = config.subjects.first() else { return Ok(None) };
        let mut body = json!(config);
        body["republish"] = json!({ "src": own_subject, "dest": own_subject });
        let call = format!("STREAM.{verb}.{}", config.name);
        let refusal = self.call_raw::<IgnoredAny>(&call, &body).await?.err();
        Ok(refusal.filter(|error| !error.description.contains("republish destination")))
    }

    /// Why the broker would refuse the consumer. It tells nothing until the stream exists.
    pub(super) async fn try_consumer(
        &self,
        stream: &str,
        config: &ConsumerConfig,
    ) -> Result<Option<ApiError>, Blocker> {
        let mut body = json!({ "stream_name": stream, "config": config, "action": "update" });
        body["config"]["sample_freq"] = json!("dry run");
        let call = format!("CONSUMER.CREATE.{stream}.{}", config.name);
        let refusal = self.call_raw::<IgnoredAny>(&call, &body).await?.err();
        let expected =
            [INVALID_SAMPLING, ErrorCode::STREAM_NOT_FOUND, ErrorCode::CONSUMER_DOES_NOT_EXIST];
        Ok(refusal.filter(|error| !expected.contains(&error.err_code)))
    }

    /// The largest size, up to `most`, that a new stream like this one could have. A cluster looks
    /// at sizes only when it places a stream, so there the answer is `most`.
    pub(super) async fn room_for(&self, stream: &StreamConfig, most: u64) -> Result<u64, Blocker> {
        let (mut fits, mut too_large, mut size) = (0, most + 1, most);
        while size > fits {
            let sized = StreamConfig { max_bytes: size as i64, ..stream.clone() };
            match self.try_stream("CREATE", &sized).await? {
                Some(error) if NO_ROOM.contains(&error.err_code) => too_large = size,
                _ => fits = size,
            }
            size = fits.midpoint(too_large);
        }
        Ok(fits)
    }
}

impl ApiError {
    /// The server's longest duplicate window, if that is what it complains of.
    pub(super) fn window_limit(&self) -> Option<i64> {
        let written = self.description.split_once("server limit of ")?.1;
        let window: jiff::SignedDuration = written.parse().ok()?;
        Some(nanoseconds(window.unsigned_abs()))
    }

    /// The highest `max_ack_pending`, if that is what the server complains of.
    pub(super) fn pending_limit(&self) -> Option<i64> {
        let last_word = self.description.rsplit(' ').next()?;
        last_word
            .parse()
            .ok()
            .filter(|_| self.err_code == ErrorCode::CONSUMER_MAX_PENDING_ACK_EXCESS)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_a_window_as_the_server_writes_it() {
        for (written, millis) in
            [("5m0s", 300_000), ("1h0m0s", 3_600_000), ("1m1.5s", 61_500), ("200ms", 200)]
        {
            let description = format!("over the server limit of {written}");
            let error = ApiError { err_code: ErrorCode::default(), description };
            assert_eq!(error.window_limit(), Some(millis * 1_000_000));
        }
    }
}
