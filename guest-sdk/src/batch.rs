use std::panic::Location;

use crate::bindings::HostResult;
use crate::{Failure, HandlerResult, Result};

/// The SDK's codes for a fault in one message, or in one key.
const ABOUT_ONE: [&str; 7] = [
    "state-",
    "timers-",
    "invalid-json",
    "invalid-text",
    "json-encode",
    "kv-invalid",
    "kv-conflict",
];

/// What a batch handler may return: a `Vec` with a [`HandlerResult`] for each message, in the same
/// order. Wrap it in a [`Result`] to use `?`: such a failure is that of every message, unless it
/// is the SDK's about one message or key. Then the host halves the batch.
#[diagnostic::on_unimplemented(
    message = "a batch handler cannot return `{Self}`",
    label = "expected a `Vec` with a `caddis_sdk::Result` for each message, or a `Result` of one"
)]
pub trait BatchResult {
    /// The results as the host receives them, for a batch of `count` messages.
    #[doc(hidden)]
    #[track_caller]
    fn into_host_results(self, count: usize) -> Vec<HostResult>;
}

impl<R: HandlerResult> BatchResult for Vec<R> {
    fn into_host_results(self, _: usize) -> Vec<HostResult> {
        let handler = Location::caller();
        let lower = |result: R| result.into_outputs().map_err(|failure| failure.for_host(handler));
        self.into_iter().map(lower).collect()
    }
}

impl<R: HandlerResult> BatchResult for Result<Vec<R>> {
    fn into_host_results(self, count: usize) -> Vec<HostResult> {
        match self {
            Ok(results) => results.into_host_results(count),
            // With too few results, the host halves the batch.
            Err(failure) if count > 1 && is_about_one(&failure) => Vec::new(),
            Err(failure) => vec![Err(failure.into()); count],
        }
    }
}

fn is_about_one(failure: &Failure) -> bool {
    ABOUT_ONE.iter().any(|start| failure.problem().code.starts_with(start))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failure_of_the_whole_batch_is_that_of_each_message() {
        let (down, no) = (Failure::unavailable("down"), Failure::reject("no"));
        let shared: Result<Vec<Result<()>>> = Err(down.clone());
        assert_eq!(shared.into_host_results(2), vec![Err(down.into()); 2]);
        let mixed = Ok(vec![Ok(()), Err(no.clone())]);
        assert_eq!(mixed.into_host_results(2), [Ok(Vec::new()), Err(no.into())]);
    }
}
