use crate::bindings::HostResult;
use crate::{HandlerResult, Result};

/// What a batch handler may return: a `Vec` with a [`HandlerResult`] for each message, in the same
/// order. Wrap it in a [`Result`] to use `?`: such a failure is that of every message.
#[diagnostic::on_unimplemented(
    message = "a batch handler cannot return `{Self}`",
    label = "expected a `Vec` with a `caddis_sdk::Result` for each message, or a `Result` of one"
)]
pub trait BatchResult {
    /// The results as the host receives them, for a batch of `count` messages.
    #[doc(hidden)]
    fn into_host_results(self, count: usize) -> Vec<HostResult>;
}

impl<R: HandlerResult> BatchResult for Vec<R> {
    fn into_host_results(self, _: usize) -> Vec<HostResult> {
        self.into_iter().map(|result| result.into_outputs().map_err(Into::into)).collect()
    }
}

impl<R: HandlerResult> BatchResult for Result<Vec<R>> {
    fn into_host_results(self, count: usize) -> Vec<HostResult> {
        match self {
            Ok(results) => results.into_host_results(count),
            Err(failure) => vec![Err(failure.into()); count],
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Failure;

    #[test]
    fn a_failure_of_the_whole_batch_is_that_of_each_message() {
        let down: Result<Vec<Result<()>>> = Err(Failure::unavailable("down"));
        assert_eq!(down.into_host_results(2), vec![Err(Failure::unavailable("down").into()); 2]);
        let mixed = Ok(vec![Ok(()), Err(Failure::reject("no"))]);
        assert_eq!(mixed.into_host_results(2), [Ok(Vec::new()), Err(Failure::reject("no").into())]);
    }
}
