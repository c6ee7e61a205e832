//! Checks a call's outputs and gives each its id. If one is wrong, none is sent.

use std::collections::HashMap;
use std::sync::Arc;

use smallvec::SmallVec;

use crate::config::Allow;
use crate::model::headers::{HOPS, add_trace, is_hosts};
use crate::model::{
    Cause, Failure, Header, Id, IdBuilder, Message, Namespace, Output, Route, SizeLimits, Stamp,
    Write, subject,
};
use crate::sandbox::Handler;

const MAX_OUTPUTS: usize = 10_000;

pub struct OutputRules {
    handler: Arc<Handler>,
    reserved: Vec<String>,
    /// Has taken in the namespace and the pipeline.
    ids: IdBuilder,
}

impl OutputRules {
    pub fn new(handler: Arc<Handler>, namespace: &Namespace, inbox_prefix: Option<String>) -> Self {
        let mut reserved = namespace.own_subjects();
        reserved.extend(inbox_prefix.map(|prefix| format!("{prefix}.>")));
        let ids = IdBuilder::default().bytes(namespace.as_str()).bytes(&*handler.settings.pipeline);
        Self { handler, reserved, ids }
    }

    /// Stored outputs come first, so that nothing unconfirmed goes out for a call that is not stored.
    pub fn check(
        &self,
        input: &Message,
        outputs: Vec<Output>,
        trace: &[Header],
        sizes: &SizeLimits,
    ) -> Result<Vec<Write>, Box<Failure>> {
        let fail = |code: &str, reason: String| Box::new(Failure::new(Cause::Output, code, reason));
        if outputs.len() > MAX_OUTPUTS {
            let reason = format!(
                "the handler returned {} outputs, and may return {MAX_OUTPUTS}",
                outputs.len()
            );
            return Err(fail("too-many", reason));
        }
        let hops = input.header(HOPS).and_then(|hops| hops.parse().ok()).unwrap_or(0_u32);
        if hops >= self.handler.settings.limits.hops && !outputs.is_empty() {
            let reason = format!(
                "the message has passed through {hops} pipelines, which looks like a loop; if it is not, raise limits.hops"
            );
            return Err(fail("hop-limit", reason));
        }
        let ids = output_ids(&self.ids, input, &outputs);
        let mut writes = Vec::with_capacity(outputs.len());
        for (Output { subject, mut headers, payload, .. }, id) in outputs.into_iter().zip(ids) {
            let about = |subject: &str, problem: &str| {
                format!("the output on `{}` {problem}", self.show(subject))
            };
            let route = self
                .route(&subject, input)
                .map_err(|(code, problem)| fail(code, about(&subject, &problem)))?;
            headers.retain(|header| !is_hosts(&header.name));
            if let Err(problem) = headers.iter().try_for_each(Header::validate) {
                return Err(fail("invalid", about(&subject, &format!("is invalid: {problem}"))));
            }
            headers.shrink_to(2 * headers.len());
            let mut write = Write {
                subject,
                headers,
                stamp: Some(Stamp { id, hops: hops + 1 }),
                payload: payload.into(),
                route,
            };
            if let Err(problem) = sizes.check(&write) {
                return Err(fail(
                    "too-large",
                    about(&write.subject, &format!("can never be stored: {problem}")),
                ));
            }
            if !trace.is_empty() {
                let own = write.headers.len();
                add_trace(&mut write.headers, trace);
                // An output matters more than its trace.
                if sizes.check(&write).is_err() {
                    write.headers.truncate(own);
                }
            }
            writes.push(write);
        }
        writes.sort_by_key(|write| write.route);
        Ok(writes)
    }

    fn route(&self, subject: &str, input: &Message) -> Result<Route, (&'static str, String)> {
        if input.reply_to.as_deref() == Some(subject) {
            return Ok(Route::Core);
        }
        let settings = &self.handler.settings;
        subject::validate(subject)
            .map_err(|problem| ("invalid", format!("has an invalid subject: {problem}")))?;
        if subject::is_reserved(subject, &self.reserved) {
            return Err(("denied", "is denied: the subject belongs to NATS or to Caddis".into()));
        }
        settings.allow.route(subject).ok_or_else(|| {
            let fix = Allow::how_to_grant(&settings.pipeline, "publish", &self.show(subject));
            ("denied", format!("is denied; {fix}"))
        })
    }

    fn show(&self, subject: &str) -> String {
        self.handler.settings.config.mask.head(subject, 300)
    }
}

/// Ids that a rerun repeats, even if it returns the outputs in another order.
fn output_ids(base: &IdBuilder, input: &Message, outputs: &[Output]) -> SmallVec<[Id; 4]> {
    let mut on_subject: HashMap<&str, usize> = HashMap::new();
    if outputs.len() > 1 {
        for output in outputs.iter().filter(|output| output.dedupe_id.is_none()) {
            *on_subject.entry(&output.subject).or_default() += 1;
        }
    }
    let mut occurrences: HashMap<(&str, &[u8]), u64> = HashMap::new();
    let ids = outputs.iter().map(|output| {
        let id = base.clone().bytes(&output.subject);
        if let Some(chosen) = &output.dedupe_id {
            return id.number(0).bytes(chosen).finish();
        }
        let id = id.number(1).id(input.id).number(input.replays.into());
        if on_subject.get(&*output.subject).is_none_or(|count| *count == 1) {
            return id.finish();
        }
        let occurrence = occurrences.entry((&output.subject, &output.payload)).or_default();
        *occurrence += 1;
        id.bytes(&output.payload).number(*occurrence).finish()
    });
    ids.collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Position;

    fn ids(sequence: u64, replays: u32, outputs: &[(&str, &str, Option<&str>)]) -> Vec<Id> {
        let position = Position { stream: "IN".into(), sequence, stored_at_ns: 1 };
        let input =
            Message { replays, ..Message::decode(Some(position), 1, b"in", "".into(), "".into()) };
        let outputs = outputs.iter().map(|(subject, payload, id)| Output {
            subject: subject.to_string(),
            headers: Vec::new(),
            payload: payload.as_bytes().to_vec(),
            dedupe_id: id.map(String::from),
        });
        output_ids(&IdBuilder::default(), &input, &outputs.collect::<Vec<_>>()).into_vec()
    }

    #[test]
    fn a_lone_output_keeps_its_id_when_its_payload_changes() {
        let first = ids(1, 0, &[("a", "at 10:00", None), ("b", "", None)]);
        assert_eq!(ids(1, 0, &[("a", "at 10:01", None)])[0], first[0]);
        assert_ne!(first[0], first[1]);
        assert_ne!(ids(2, 0, &[("a", "at 10:00", None)])[0], first[0]);
        assert_ne!(ids(1, 1, &[("a", "at 10:00", None)])[0], first[0]);
    }

    #[test]
    fn outputs_on_one_subject_keep_their_ids_in_any_order() {
        let [x, y, x2] = ids(1, 0, &[("a", "x", None), ("a", "y", None), ("a", "x", None)])[..]
        else {
            panic!()
        };
        assert_ne!(x, x2);
        assert_eq!(ids(1, 0, &[("a", "y", None), ("a", "x", None), ("a", "x", None)]), [y, x, x2]);
    }

    #[test]
    fn a_chosen_id_holds_across_inputs_but_not_subjects() {
        let first = ids(1, 0, &[("a", "x", Some("k")), ("b", "x", Some("k"))]);
        assert_eq!(ids(2, 3, &[("a", "y", Some("k"))])[0], first[0]);
        assert_ne!(first[0], first[1]);
    }
}
