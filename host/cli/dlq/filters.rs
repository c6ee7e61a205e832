//! The options that choose dead letters.

use anyhow::bail;
use jiff::Timestamp;

use super::Letters;
use crate::config::{ConfigError, Filter, Name};
use crate::letter_store::Detail;
use crate::model::{Cause, Id};
use crate::ops::content::{Content, parse_digest, parse_id};
use crate::ops::dead_letters::{Listing, Selection, parse_time};
use crate::ops::matching::Match;

/// The letters that a command acts on. It never means all of them by omission.
#[derive(clap::Args)]
pub struct Choice {
    /// The numbers that `dlq list` shows
    #[arg(value_name = "SEQ", value_parser = clap::value_parser!(u64).range(1..))]
    pub sequences: Vec<u64>,
    /// Every dead letter that passes the filters, up to the latest one now
    #[arg(long, conflicts_with = "sequences")]
    all: bool,
    #[command(flatten)]
    filters: Filters,
}

impl Choice {
    pub async fn select<'a>(&self, letters: Letters<'a>) -> anyhow::Result<Listing<'a>> {
        if !self.all && self.sequences.is_empty() {
            bail!(ConfigError::plain(
                "no dead letter is named",
                "give their numbers, or --all for every one that passes the filters"
            ));
        }
        for sequence in &self.sequences {
            if let Ok(None) = letters.store.get(*sequence, Detail::Summary).await {
                bail!(
                    "there is no dead letter {sequence}; `caddis dlq list` shows those there are"
                );
            }
        }
        letters
            .select(Selection { sequences: self.sequences.clone(), ..self.filters.clone().into() })
            .await
    }
}

#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Filters")]
pub struct Filters {
    /// Only this pipeline's
    #[arg(long, value_parser = |name: &str| Name::try_from(name.to_owned()))]
    pipeline: Option<Name>,
    /// Only this cause, such as reject or timeout
    #[arg(long)]
    cause: Option<Cause>,
    /// Only this code
    #[arg(long)]
    code: Option<String>,
    /// Only original subjects that match; may hold wildcards
    #[arg(long, value_parser = |filter: &str| Filter::try_from(filter.to_owned()))]
    subject: Option<Filter>,
    /// Only those that failed from this time on: how long ago (2h), a date or a time (UTC unless it has a zone)
    #[arg(long, value_name = "WHEN", value_parser = parse_time)]
    since: Option<Timestamp>,
    /// Only those that failed before this time
    #[arg(long, value_name = "WHEN", value_parser = parse_time)]
    until: Option<Timestamp>,
    /// Only the message with this id, as its handler saw it
    #[arg(long, value_parser = parse_id)]
    id: Option<Id>,
    /// Only those that failed in this version of the handler; the digest's first digits are enough
    #[arg(long, value_name = "DIGEST", value_parser = parse_digest)]
    handler: Option<String>,
    /// Only messages with this key, such as json:/id=1234, header:Tenant=north or subject:2=eu
    #[arg(long = "match", value_name = "KEY=VALUE")]
    matching: Option<Match>,
    /// Only payloads that contain this text
    #[arg(long, value_name = "TEXT", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    contains: Option<String>,
    /// At most this many
    #[arg(long, value_name = "N")]
    limit: Option<u64>,
}

impl Filters {
    /// What to say if no letter passes.
    pub fn none_found(&self) -> &'static str {
        match self.matching.as_ref().is_some_and(Match::reads_json) {
            true => {
                "No dead letters found. A `json:` key never matches invalid JSON, so try --contains."
            }
            false => "No dead letters found.",
        }
    }
}

impl From<Filters> for Selection {
    fn from(filters: Filters) -> Self {
        let Filters { cause, code, since, until, id, handler, matching, contains, limit, .. } =
            filters;
        Self {
            sequences: Vec::new(),
            pipeline: filters.pipeline.map(|name| name.to_string()),
            cause,
            code,
            subject: filters.subject.map(|filter| filter.to_string()),
            since,
            until,
            content: Content { id, handler, matching, contains },
            limit,
        }
    }
}
