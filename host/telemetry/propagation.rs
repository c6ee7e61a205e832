//! Reads a trace's context from a message's headers, and writes it for the next service.

use std::collections::HashMap;

use opentelemetry::Context;
use opentelemetry::propagation::TextMapPropagator as _;
use opentelemetry::trace::{
    SpanContext, SpanId, TraceContextExt as _, TraceFlags, TraceId, TraceState,
};
use opentelemetry_sdk::propagation::TraceContextPropagator;

use crate::model::Header;
use crate::model::headers::{BAGGAGE, find};

const W3C: [&str; 2] = ["traceparent", "tracestate"];
/// The most baggage that the W3C standard has every service carry.
const MAX_VALUE_BYTES: usize = 8_192;

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::EnumString)]
#[strum(ascii_case_insensitive)]
enum Format {
    TraceContext,
    Baggage,
    B3,
    B3Multi,
    None,
}

/// The formats that `OTEL_PROPAGATORS` names.
#[derive(Clone, Debug)]
pub struct Propagators(Vec<Format>);

/// Marks a context that came with B3's debug flag, which goes on with it.
struct B3Debug;

impl Propagators {
    pub fn new(list: &str) -> Self {
        let mut formats = Vec::new();
        for name in list.split(',').map(str::trim).filter(|name| !name.is_empty()) {
            match name.parse() {
                Ok(format) if formats.contains(&format) => {}
                Ok(format) => formats.push(format),
                Err(_) => tracing::warn!(
                    "ignoring {name:?} in OTEL_PROPAGATORS; use tracecontext, baggage, b3, b3multi or none"
                ),
            }
        }
        Self(if formats.is_empty() { vec![Format::TraceContext, Format::Baggage] } else { formats })
    }

    /// A quick look, which allocates nothing.
    pub fn may_find(headers: &[Header]) -> bool {
        let names = ["traceparent", BAGGAGE, "b3", "x-b3-traceid"];
        headers.iter().any(|header| names.iter().any(|name| header.name.eq_ignore_ascii_case(name)))
    }

    /// Where several formats have a context, the last one counts.
    pub fn extract(&self, headers: &[Header]) -> Context {
        self.0.iter().fold(Context::new(), |context, format| match format {
            Format::TraceContext => {
                let found = W3C.map(|name| (name.to_owned(), joined(headers, name)));
                TraceContextPropagator::new().extract_with_context(&context, &HashMap::from(found))
            }
            Format::B3 | Format::B3Multi => extract_b3(headers).unwrap_or(context),
            Format::Baggage | Format::None => context,
        })
    }

    /// The headers that carry `context` on, and last the baggage of `input`.
    pub fn inject(&self, context: &Context, input: &[Header]) -> Vec<Header> {
        let (span, mut headers) = (context.span(), Vec::new());
        let span = span.span_context();
        let (trace_id, span_id) = (span.trace_id(), span.span_id());
        let (sampling_header, value, letter) = match context.get::<B3Debug>() {
            Some(_) => ("x-b3-flags", "1", "d"),
            None if span.is_sampled() => ("x-b3-sampled", "1", "1"),
            None => ("x-b3-sampled", "0", "0"),
        };
        for format in self.0.iter().filter(|_| span.is_valid()) {
            match format {
                Format::TraceContext => {
                    let mut carrier = HashMap::new();
                    TraceContextPropagator::new().inject_context(context, &mut carrier);
                    let take = |name| Header::new(name, carrier.remove(name).unwrap_or_default());
                    headers.extend(W3C.map(take));
                }
                Format::B3 => {
                    headers.push(Header::new("b3", format!("{trace_id}-{span_id}-{letter}")));
                }
                Format::B3Multi => headers.extend([
                    Header::new("x-b3-traceid", trace_id.to_string()),
                    Header::new("x-b3-spanid", span_id.to_string()),
                    Header::new(sampling_header, value),
                ]),
                Format::Baggage | Format::None => {}
            }
        }
        if self.0.contains(&Format::Baggage) {
            // As text, since the library's parser cuts a value at its `=`, and decodes its `%`.
            headers.push(Header::new(BAGGAGE, joined(input, BAGGAGE)));
        }
        // What a sender got wrong must not make an HTTP request invalid.
        headers.retain(|Header { value, .. }| {
            (1..=MAX_VALUE_BYTES).contains(&value.len())
                && value.bytes().all(|byte| byte.is_ascii_graphic() || b" \t".contains(&byte))
        });
        headers
    }
}

/// A list may be spread over several headers of one name. `traceparent` is no list.
fn joined(headers: &[Header], name: &str) -> String {
    let named = headers.iter().filter(|header| header.name.eq_ignore_ascii_case(name));
    let most = if name == "traceparent" { 1 } else { usize::MAX };
    named.take(most).map(|header| &*header.value).collect::<Vec<_>>().join(",")
}

/// Both B3 formats read either form, the single header first.
fn extract_b3(headers: &[Header]) -> Option<Context> {
    let single = find(headers, "b3").and_then(|value| {
        let mut parts = value.split('-');
        b3_context(parts.next()?, parts.next()?, parts.next())
    });
    single.or_else(|| {
        let debug = find(headers, "x-b3-flags").filter(|flags| *flags == "1").map(|_| "d");
        let sampling = debug.or(find(headers, "x-b3-sampled"));
        b3_context(find(headers, "x-b3-traceid")?, find(headers, "x-b3-spanid")?, sampling)
    })
}

fn b3_context(trace_id: &str, span_id: &str, sampling: Option<&str>) -> Option<Context> {
    // A sender that has not decided leaves it to the receiver, whose default is to sample.
    let flags = TraceFlags::default().with_sampled(!matches!(sampling, Some("0" | "false")));
    let ids = (TraceId::from_hex(trace_id).ok()?, SpanId::from_hex(span_id).ok()?);
    let span = SpanContext::new(ids.0, ids.1, flags, true, TraceState::NONE);
    let context = span.is_valid().then(|| Context::new().with_remote_span_context(span))?;
    Some(if sampling == Some("d") { context.with_value(B3Debug) } else { context })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::headers;

    /// `T` and `S` stand for a trace's id and a span's, and `|` parts the headers.
    fn parse(lines: &str) -> Vec<Header> {
        let lines = lines.replace('T', &"ab".repeat(16)).replace('S', &"cd".repeat(8));
        headers::parse(format!("NATS/1.0\n{}", lines.replace('|', "\n")).as_bytes()).unwrap()
    }

    #[test]
    fn carries_on_what_the_list_names() {
        let all = "traceparent: 00-T-S-01|tracestate: a=1|Baggage: k=YQ==|baggage: n=5%25;p";
        let multi = "x-b3-traceid: T|x-b3-spanid: S";
        for (list, input, onward) in [
            ("", all, "traceparent: 00-T-S-01|tracestate: a=1|baggage: k=YQ==,n=5%25;p"),
            ("unknown", "traceparent: 00-T-S-00|b3: T-S-1", "traceparent: 00-T-S-00"),
            ("none", all, ""),
            ("Baggage, baggage", all, "baggage: k=YQ==,n=5%25;p"),
            ("tracecontext,b3", all, "traceparent: 00-T-S-01|tracestate: a=1|b3: T-S-1"),
            ("b3,tracecontext", "b3: T-S-0-S", "b3: T-S-0|traceparent: 00-T-S-00"),
            ("b3multi", "b3: T-S-d", &format!("{multi}|x-b3-flags: 1")),
            ("b3multi", multi, &format!("{multi}|x-b3-sampled: 1")),
            ("b3", &format!("{multi}|x-b3-sampled: 1|b3: T-S-0"), "b3: T-S-0"),
            ("", "traceparent: 00-T-0-01|tracestate: a=1|baggage: k=\u{1}", ""),
            ("", &format!("baggage: k={}", "v".repeat(MAX_VALUE_BYTES)), ""),
        ] {
            let (propagators, input) = (Propagators::new(list), parse(input));
            assert!(Propagators::may_find(&input));
            let found = propagators.inject(&propagators.extract(&input), &input);
            assert_eq!(found, parse(onward), "{list}: {input:?}");
        }
    }
}
