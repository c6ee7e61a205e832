//! Checks a call's outputs and gives each its id. If one is wrong, none is sent.

use std::collections::HashMap;

use smallvec::SmallVec;

use super::Settings;
use crate::config::{Allow, Limits};
use crate::model::headers::{add_trace, is_hosts};
use crate::model::{
    Cause, Failure, Header, Id, IdBuilder, KeyState, Message, Output, Route, SizeLimits, Stamp,
    Write, output_id, subject,
};
use crate::stored::record::MAX_KEY_BYTES;

pub const MAX_OUTPUTS: usize = 10_000;

/// The code and the reason of a broken rule.
pub type Breach = (&'static str, String);

/// For what a handler publishes for one message, at once or later.
pub struct OutputRules<'a> {
    pub settings: &'a Settings,
    pub input: &'a Message,
    pub sizes: &'a SizeLimits,
}

impl<'a> OutputRules<'a> {
    /// Stored outputs come first, so that nothing unconfirmed goes out for a call that is not stored.
    pub fn check(
        &self,
        outputs: Vec<Output>,
        trace: &[Header],
    ) -> Result<Vec<Write>, Box<Failure>> {
        let fail = |(code, reason): Breach| Box::new(Failure::new(Cause::Output, code, reason));
        if outputs.is_empty() {
            return Ok(Vec::new());
        }
        if outputs.len() > MAX_OUTPUTS {
            let reason = format!(
                "the handler returned {} outputs, and the limit is {MAX_OUTPUTS}",
                outputs.len()
            );
            return Err(fail(("too-many", reason)));
        }
        let hops = self.next_hop().map_err(fail)?;
        let ids = output_ids(&self.settings.ids, self.input, outputs.iter().map(identity));
        let mut writes = Vec::with_capacity(outputs.len());
        for (output, id) in outputs.into_iter().zip(ids) {
            let route = self.route("output", &output.subject).map_err(fail)?;
            let mut write =
                self.write("output", output, Stamp { id, hops }, route).map_err(fail)?;
            self.check_size("output", &write).map_err(fail)?;
            add_trace_if(&mut write, trace, |write| self.sizes.check(write).is_ok());
            writes.push(write);
        }
        writes.sort_by_key(|write| write.route);
        Ok(writes)
    }

    pub(super) fn next_hop(&self) -> Result<u32, Breach> {
        next_hop(self.input.hops(), &self.settings.limits)
    }

    pub(super) fn route(&self, kind: &str, subject: &str) -> Result<Route, Breach> {
        if self.input.reply_to.as_deref() == Some(subject) {
            return Ok(Route::Core);
        }
        let Settings { reserved, allow, pipeline, .. } = self.settings;
        let about = |problem: &str| self.about(kind, subject, problem);
        subject::validate(subject)
            .map_err(|problem| ("invalid", about(&format!("has an invalid subject: {problem}"))))?;
        if subject::is_reserved(subject, reserved) {
            return Err(("denied", about("is denied: the subject belongs to NATS or to Caddis")));
        }
        allow.route(subject).ok_or_else(|| {
            let fix = Allow::how_to_grant(pipeline, "publish", &self.show(subject));
            ("denied", about(&format!("is denied; {fix}")))
        })
    }

    pub(super) fn write(
        &self,
        kind: &str,
        Output { subject, mut headers, payload, .. }: Output,
        stamp: Stamp,
        route: Route,
    ) -> Result<Write, Breach> {
        headers.retain(|header| !is_hosts(&header.name));
        if let Err(problem) = headers.iter().try_for_each(Header::validate) {
            return Err(("invalid", self.about(kind, &subject, &format!("is invalid: {problem}"))));
        }
        headers.shrink_to(2 * headers.len());
        Ok(Write { subject, headers, stamp: Some(stamp), payload: payload.into(), route })
    }

    pub(super) fn check_size(&self, kind: &str, write: &Write) -> Result<(), Breach> {
        self.sizes.check(write).map_err(|problem| {
            let problem = format!("can never be stored: {problem}");
            ("too-large", self.about(kind, &write.subject, &problem))
        })
    }

    pub(super) fn need_key(&self, what: &str) -> Result<&'a KeyState, Breach> {
        self.input.state.as_deref().ok_or_else(|| match &self.settings.order_key {
            Some(key) => (
                "invalid",
                format!("{what} needs an order key, and this message has no `{key}` of up to {MAX_KEY_BYTES} bytes; send it with one"),
            ),
            None => {
                let pipeline = &self.settings.pipeline;
                let fix = "order = { key = \"json:/account\" }";
                ("denied", format!("{what} needs an order key; add one under [pipelines.{pipeline}], such as {fix}"))
            }
        })
    }

    fn about(&self, kind: &str, subject: &str, problem: &str) -> String {
        match subject {
            "" if kind != "output" => format!("the reminder {problem}"),
            _ => format!("the {kind} on `{}` {problem}", self.show(subject)),
        }
    }

    fn show(&self, subject: &str) -> String {
        self.settings.config.mask.head(subject, 300)
    }
}

pub fn next_hop(hops: u32, limits: &Limits) -> Result<u32, Breach> {
    if hops < limits.hops {
        return Ok(hops + 1);
    }
    let reason = format!(
        "the message has passed through {hops} pipelines, which looks like a loop; if it is not, raise limits.hops"
    );
    Err(("hop-limit", reason))
}

/// An output matters more than its trace.
pub fn add_trace_if(write: &mut Write, trace: &[Header], fits: impl Fn(&Write) -> bool) {
    if !trace.is_empty() {
        let own = write.headers.len();
        add_trace(&mut write.headers, trace);
        if !fits(write) {
            write.headers.truncate(own);
        }
    }
}

/// An output's subject, payload and chosen id.
type Identity<'a> = (&'a str, &'a [u8], Option<&'a str>);

fn identity(output: &Output) -> Identity<'_> {
    (&output.subject, &output.payload, output.dedupe_id.as_deref())
}

pub fn chosen_id(base: &IdBuilder, subject: &str, chosen: &str) -> Id {
    base.clone().bytes(subject).number(0).bytes(chosen).finish()
}

/// Ids that a rerun repeats, even if it returns the outputs in another order.
pub fn output_ids<'a>(
    base: &IdBuilder,
    input: &Message,
    outputs: impl Iterator<Item = Identity<'a>> + Clone,
) -> SmallVec<[Id; 4]> {
    let mut on_subject: HashMap<&str, usize> = HashMap::new();
    if outputs.clone().nth(1).is_some() {
        for (subject, ..) in outputs.clone().filter(|(.., chosen)| chosen.is_none()) {
            *on_subject.entry(subject).or_default() += 1;
        }
    }
    let mut occurrences: HashMap<(&str, &[u8]), u64> = HashMap::new();
    let ids = outputs.map(|(subject, payload, chosen)| {
        if let Some(chosen) = chosen {
            return chosen_id(base, subject, chosen);
        }
        let id = output_id::stem(base, input, subject);
        if on_subject.get(subject).is_none_or(|count| *count == 1) {
            return id.finish();
        }
        let occurrence = occurrences.entry((subject, payload)).or_default();
        *occurrence += 1;
        output_id::among_several(id, payload)(*occurrence)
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
        output_ids(&IdBuilder::default(), &input, Vec::from_iter(outputs).iter().map(identity))
            .into_vec()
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
