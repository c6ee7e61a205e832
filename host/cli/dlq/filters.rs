//! The options that choose dead letters.

use jiff::Timestamp;
use jiff::civil::DateTime;
use jiff::tz::TimeZone;

use crate::config::{Filter, Name, Period};
use crate::model::Cause;
use crate::ops::dead_letters::Selection;

#[derive(clap::Args)]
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
    /// At most this many
    #[arg(long, value_name = "N")]
    limit: Option<u64>,
}

fn parse_time(written: &str) -> Result<Timestamp, &'static str> {
    let in_utc =
        || Some(written.parse::<DateTime>().ok()?.to_zoned(TimeZone::UTC).ok()?.timestamp());
    let ago =
        || Timestamp::now().checked_sub(Period::try_from(toml::Value::from(written)).ok()?.0).ok();
    written
        .parse()
        .ok()
        .or_else(in_utc)
        .or_else(ago)
        .ok_or("write how long ago, such as 2h, or a time such as 2026-01-31T09:00:00Z")
}

impl From<Filters> for Selection {
    fn from(Filters { pipeline, cause, code, subject, since, until, limit }: Filters) -> Self {
        let (pipeline, subject) =
            (pipeline.map(|name| name.to_string()), subject.map(|filter| filter.to_string()));
        Self { pipeline, cause, code, subject, since, until, limit }
    }
}
