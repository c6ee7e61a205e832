//! What a committed call has left to store on the broker, as the column `outputs` of
//! `caddis_handled` holds it. The row's `version` is that of this format.

use serde::{Deserialize, Serialize};

use crate::model::{Changes, Id, Timer, Write};

pub const VERSION: i64 = 1;

/// In postcard.
#[derive(Serialize, Deserialize)]
struct Stored {
    outputs: Vec<Write>,
    cancelled: Vec<String>,
    timers: Vec<StoredTimer>,
}

#[derive(Serialize, Deserialize)]
struct StoredTimer {
    id: Id,
    due: jiff::Timestamp,
    name: Option<String>,
    output: Write,
}

/// `None` for a call that has left nothing. A pipeline with `once` has no state, so no value is kept.
pub fn encode(outputs: &[Write], changes: Option<&Changes>) -> postcard::Result<Option<Vec<u8>>> {
    if outputs.is_empty() && changes.is_none() {
        return Ok(None);
    }
    let Changes { cancelled, timers, .. } = changes.cloned().unwrap_or_default();
    let timer = |Timer { id, due, name, output }| StoredTimer { id, due, name, output };
    let timers = timers.into_iter().map(timer).collect();
    postcard::to_allocvec(&Stored { outputs: outputs.to_vec(), cancelled, timers }).map(Some)
}

/// `None` for a newer version, or for bytes that are damaged.
pub fn decode(version: i64, bytes: Option<&[u8]>) -> Option<(Vec<Write>, Option<Box<Changes>>)> {
    let Some(bytes) = (version == VERSION).then_some(bytes)? else {
        return Some((Vec::new(), None));
    };
    let Stored { outputs, cancelled, timers } = postcard::from_bytes(bytes).ok()?;
    let timer = |StoredTimer { id, due, name, output }| Timer { id, due, name, output };
    let changes =
        Changes { value: None, cancelled, timers: timers.into_iter().map(timer).collect() };
    Some((outputs, (changes != Changes::default()).then(|| Box::new(changes))))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{Header, Route, Stamp};

    const SAMPLE: &[u8] = include_bytes!("../../tests/stored/handled-v1.bin");

    #[test]
    fn the_first_version_still_opens() {
        let id = "07".repeat(16).parse().unwrap();
        let output =
            Write::new("out.a".into(), vec![Header::new("K", "v")], "x".into(), Route::Stored);
        let output = Write { stamp: Some(Stamp { id, hops: 1 }), ..output };
        let due = "2026-01-01T00:00:00Z".parse().unwrap();
        let timer = Timer { id, due, name: Some("new".into()), output: output.clone() };
        let changes = Changes { value: None, cancelled: vec!["old".into()], timers: vec![timer] };
        let outputs = vec![output];
        assert_eq!(encode(&outputs, Some(&changes)).unwrap().unwrap(), SAMPLE);
        assert_eq!(decode(1, Some(SAMPLE)), Some((outputs, Some(Box::new(changes)))));
        assert_eq!(decode(2, None), None);
    }

    #[test]
    fn fuzz_what_opens_can_be_stored_again() {
        crate::fuzz::bytes(&[SAMPLE], |bytes| {
            let Some((outputs, changes)) = decode(VERSION, Some(bytes)) else { return };
            let again = encode(&outputs, changes.as_deref()).unwrap();
            assert_eq!(decode(VERSION, again.as_deref()), Some((outputs, changes)));
        });
    }
}
