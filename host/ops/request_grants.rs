//! What `caddis check` says of the streams that lie under `allow.request`.

use super::check::Level;
use crate::broker::StreamInfo;
use crate::model::subject;

/// For a stream that stores some subjects of the grant.
pub fn finding(pipeline: &str, grant: &str, stream: &StreamInfo) -> Option<(Level, String)> {
    let (name, subjects) = (&stream.config.name, &stream.config.subjects);
    let about =
        format!("pipeline `{pipeline}` may send requests on `{grant}`, but stream {name} stores");
    stream.answers_requests().then(|| match subject::any_covers(subjects, grant) {
        true => (
            Level::Error,
            format!(
                "{about} those subjects, so each request is denied; narrow the stream, or use \
                 `allow.publish`"
            ),
        ),
        false => (
            Level::Warning,
            format!("{about} some of those subjects, and requests on them are denied"),
        ),
    })
}
