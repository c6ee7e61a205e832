//! The stream that stores a cron's ticks, or a webhook's requests.

use super::Visit;
use super::source::check_confirms;
use crate::broker::StreamInfo;
use crate::model::{Blocker, BlockerKind, subject};

impl Visit<'_> {
    /// Refuses a stream that would not keep a message on the subject.
    pub async fn keeping_stream(&self, subject: &str) -> Result<StreamInfo, Blocker> {
        let stream = self.streams_storing(subject).await?.pop().ok_or_else(|| {
            BlockerKind::Missing.because(format!(
                "no stream stores `{subject}`; declare one under [streams], or create it"
            ))
        })?;
        check_confirms(&stream.config, "")?;
        if self.read_subjects(&stream).await?.is_some_and(|it| !subject::any_covers(&it, subject)) {
            return Err(BlockerKind::Missing.because(format!(
                "interest stream {} has no consumer for `{subject}`, so it would keep nothing; create one",
                stream.config.name
            )));
        }
        Ok(stream)
    }
}
