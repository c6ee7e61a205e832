//! A server takes its own domain's prefix off a subject before it checks permissions.

use crate::config::Connection;

const BUCKETS: &str = "$KV.";

fn is_domain(api_prefix: &str) -> bool {
    matches!(api_prefix.split('.').collect::<Vec<_>>()[..], ["$JS", _, "API"])
}

/// What a server of the domain checks in place of `subject`.
pub fn as_checked(api_prefix: &str, subject: &str) -> Option<String> {
    let rest = subject.strip_prefix(api_prefix).filter(|_| is_domain(api_prefix))?;
    Some(match rest.strip_prefix('.')? {
        write if write.starts_with(BUCKETS) => write.into(),
        call => format!("{}.{call}", Connection::DEFAULT_API_PREFIX),
    })
}

/// The subject that was sent, where a denial names the one that was checked.
pub fn as_sent(api_prefix: &str, checked: String) -> String {
    match checked.strip_prefix(Connection::DEFAULT_API_PREFIX) {
        _ if !is_domain(api_prefix) => checked,
        Some(call) if call.starts_with('.') => format!("{api_prefix}{call}"),
        _ if checked.starts_with(BUCKETS) => format!("{api_prefix}.{checked}"),
        _ => checked,
    }
}
