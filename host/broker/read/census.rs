//! Tells which messages a stream has, where possible without reading them.

use futures_util::future::try_join_all;
use serde_json::json;

use super::{Lookup, Need};
use crate::broker::{Broker, StreamInfo};
use crate::config::Retention;
use crate::model::{Blocker, BlockerKind};

/// A list of this many gaps costs about as much as a request.
const FEW_GAPS: u64 = 1_000;
/// A read of one message costs about as much as this many gaps in a list, or headers in a scan.
const COST_OF_A_READ: u64 = 10;
/// For fewer messages than this, a scan reads them one by one too.
const WORTH_A_SCAN: usize = 64;

impl Broker {
    /// Those of these ascending sequences that the stream has now, by its leader's word.
    pub async fn existing(&self, stream: &str, sequences: &[u64]) -> Result<Vec<u64>, Blocker> {
        if sequences.is_empty() {
            return Ok(Vec::new());
        }
        let info = self.led_stream(stream).await?;
        let mut sequences = sequences.to_vec();
        sequences.retain(|it| (info.state.first_seq..=info.state.last_seq).contains(it));
        if let Some(stored) = self.stored_among(&info, &sequences).await? {
            sequences.retain(|it| stored.binary_search(it).is_ok());
            return Ok(sequences);
        }
        let read = |at: &u64| self.read_in_turn(stream, Lookup::Sequence(*at), Need::HEAD);
        match try_join_all(sequences.iter().map(read)).await {
            Ok(found) => Ok(found.into_iter().flatten().map(|it| it.sequence).collect()),
            Err(blocker) if blocker.kind == BlockerKind::Conflict => {
                self.without_gaps(stream, sequences).await
            }
            Err(blocker) => Err(blocker),
        }
    }

    /// Every message from the first of these sequences to the last, if that costs less to learn than
    /// a read of each of them.
    pub(in crate::broker) async fn stored_among(
        &self,
        info: &StreamInfo,
        sequences: &[u64],
    ) -> Result<Option<Vec<u64>>, Blocker> {
        let (Some(&first), Some(&last)) = (sequences.first(), sequences.last()) else {
            return Ok(Some(Vec::new()));
        };
        let (stream, budget) = (&info.config.name, sequences.len() as u64 * COST_OF_A_READ);
        if last - first > FEW_GAPS + budget {
            return Ok(None);
        }
        if let Some(listed) = self.listed(info, (first..=last).collect(), FEW_GAPS + budget).await?
        {
            return Ok(Some(listed));
        }
        if sequences.len() < WORTH_A_SCAN || info.config.retention != Retention::Limits {
            return Ok(None);
        }
        let (mut scan, mut stored) = (self.scan(stream, ">", (first, last), true), Vec::new());
        while let Some(message) = scan.next().await? {
            stored.push(message.sequence);
        }
        Ok(Some(stored))
    }

    /// Whether the stream has this message, if its state tells at little cost.
    pub(super) async fn is_listed(
        &self,
        info: &StreamInfo,
        sequence: u64,
    ) -> Result<Option<bool>, Blocker> {
        Ok(self.listed(info, vec![sequence], FEW_GAPS).await?.map(|it| !it.is_empty()))
    }

    async fn listed(
        &self,
        info: &StreamInfo,
        mut sequences: Vec<u64>,
        most_gaps: u64,
    ) -> Result<Option<Vec<u64>>, Blocker> {
        let state = &info.state;
        sequences
            .retain(|it| state.messages > 0 && (state.first_seq..=state.last_seq).contains(it));
        let gaps = (state.last_seq + 1).saturating_sub(state.first_seq + state.messages);
        if !info.has_leader() || gaps > most_gaps && !sequences.is_empty() {
            return Ok(None);
        }
        if gaps == 0 || sequences.is_empty() {
            return Ok(Some(sequences));
        }
        match self.without_gaps(&info.config.name, sequences).await {
            Err(blocker) if blocker.kind == BlockerKind::Conflict => Ok(None),
            result => result.map(Some),
        }
    }

    async fn without_gaps(
        &self,
        stream: &str,
        mut sequences: Vec<u64>,
    ) -> Result<Vec<u64>, Blocker> {
        let mut state = led(stream, self.stream_with_gaps(stream).await?)?.state;
        state.deleted.sort_unstable();
        sequences.retain(|it| *it >= state.first_seq && state.deleted.binary_search(it).is_err());
        Ok(sequences)
    }

    /// Whether any message matches.
    pub(in crate::broker) async fn has_subject(
        &self,
        stream: &str,
        filter: &str,
    ) -> Result<bool, Blocker> {
        let (call, query) = (format!("STREAM.INFO.{stream}"), json!({ "subjects_filter": filter }));
        Ok(!led(stream, self.call(&call, &query).await?)?.state.subjects.is_empty())
    }

    /// A stream that exists, as its leader sees it.
    pub async fn led_stream(&self, stream: &str) -> Result<StreamInfo, Blocker> {
        led(stream, self.stream(stream).await?)
    }
}

fn led(stream: &str, info: Option<StreamInfo>) -> Result<StreamInfo, Blocker> {
    match info {
        Some(info) if info.has_leader() => Ok(info),
        Some(_) => Err(BlockerKind::Broker.because(format!("stream {stream} has no leader"))),
        None => Err(BlockerKind::Missing.because(format!("stream {stream} does not exist"))),
    }
}
