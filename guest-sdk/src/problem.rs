use std::panic::Location;

use crate::bindings::caddis::handler::types::Problem as HostProblem;

/// What a [`Failure`](crate::Failure) says. Two are equal whatever their `place`.
#[derive(Clone, Debug, Eq)]
pub struct Problem {
    /// A short, stable label to group dead letters by. It may be empty.
    pub code: String,
    /// What went wrong, for people.
    pub reason: String,
    /// Replaces the next delay. Ignored on a reject.
    pub retry_after_ms: Option<u64>,
    /// The line that made the failure, or whose `?` did. The host gets it at the end of the reason.
    pub place: Option<&'static Location<'static>>,
}

impl Problem {
    #[track_caller]
    pub(crate) fn new(reason: String) -> Self {
        Self { code: String::new(), reason, retry_after_ms: None, place: Some(Location::caller()) }
    }

    pub(crate) fn for_host(self, handler: &Location<'_>) -> HostProblem {
        let Self { code, reason, retry_after_ms, place } = self;
        let reason = match place {
            // `map_err(Into::into)` converts in the standard library, which hides its caller.
            Some(place) if place.file().contains("library/core/src/") => {
                format!("{reason} (from the handler at {}:{})", handler.file(), handler.line())
            }
            Some(place) => format!("{reason} (at {}:{})", place.file(), place.line()),
            None => reason,
        };
        HostProblem { code, reason, retry_after_ms }
    }
}

impl PartialEq for Problem {
    fn eq(&self, other: &Self) -> bool {
        (&self.code, &self.reason, self.retry_after_ms)
            == (&other.code, &other.reason, other.retry_after_ms)
    }
}
