//! A span for each attempt, exported over OTLP as the standard `OTEL_` variables say.

mod collector;
mod propagation;

use std::env;
use std::sync::Arc;
use std::time::{Duration, Instant};

use opentelemetry::trace::{
    SpanKind, Status, TraceContextExt as _, Tracer as _, TracerProvider as _,
};
use opentelemetry::{Context, KeyValue};
use opentelemetry_otlp::WithHttpConfig as _;
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::error::OTelSdkResult;
use opentelemetry_sdk::trace::{SdkTracer, SdkTracerProvider, SpanData, SpanExporter};
use parking_lot::Mutex;

use crate::config::ConfigError;
use crate::model::headers::BAGGAGE;
use crate::model::{Header, Message, Outcome};
use collector::Collector;
use propagation::Propagators;

#[derive(Clone)]
pub struct Tracer {
    propagators: Propagators,
    /// Without it no span is made, and an input's context goes on as it came.
    export: Option<(SdkTracerProvider, SdkTracer)>,
}

pub struct Span {
    context: Context,
    /// What carries this span to the next service.
    headers: Vec<Header>,
}

/// Says when spans cannot be exported. The library's own words could hold a header's secret.
#[derive(Debug)]
struct Exporter {
    otlp: opentelemetry_otlp::SpanExporter,
    warned_at: Mutex<Option<Instant>>,
}

impl SpanExporter for Exporter {
    async fn export(&self, batch: Vec<SpanData>) -> OTelSdkResult {
        self.otlp.export(batch).await.inspect_err(|_| {
            let mut warned_at = self.warned_at.lock();
            if warned_at.is_none_or(|at| at.elapsed() >= Duration::from_secs(60)) {
                *warned_at = Some(Instant::now());
                tracing::warn!("spans cannot be exported; check OTEL_EXPORTER_OTLP_ENDPOINT and its certificates");
            }
        })
    }

    fn set_resource(&mut self, resource: &Resource) {
        self.otlp.set_resource(resource);
    }
}

/// An empty one counts as unset.
fn variable(name: &str) -> Option<String> {
    env::var(format!("OTEL_{name}")).ok().filter(|value| !value.is_empty())
}

/// The one for traces, or else the one for all signals.
fn exporter_variable(name: &str) -> Option<String> {
    variable(&format!("EXPORTER_OTLP_TRACES_{name}")).or(variable(&format!("EXPORTER_OTLP_{name}")))
}

/// `None` unless an endpoint is set or `otlp` is asked for.
fn provider() -> Result<Option<SdkTracerProvider>, ConfigError> {
    let lower = |value: Option<String>| value.map(|value| value.to_lowercase());
    let wrong = |problem: &str| {
        ConfigError::plain(
            problem,
            "Caddis exports traces with `otlp` over `http/protobuf`, usually to port 4318",
        )
    };
    match lower(variable("TRACES_EXPORTER")).as_deref() {
        _ if lower(variable("SDK_DISABLED")).as_deref() == Some("true") => return Ok(None),
        Some("otlp") => {}
        None if exporter_variable("ENDPOINT").is_some() => {}
        None | Some("none") => return Ok(None),
        Some(other) => return Err(wrong(&format!("OTEL_TRACES_EXPORTER is `{other}`"))),
    }
    if let Some(other) = lower(exporter_variable("PROTOCOL")).filter(|it| it != "http/protobuf") {
        return Err(wrong(&format!("the OTLP protocol is set to `{other}`")));
    }
    let compression = lower(exporter_variable("COMPRESSION"));
    if let Some(other) = compression.filter(|name| name != "none" && name != "gzip") {
        let problem = format!("the OTLP compression is set to `{other}`");
        return Err(ConfigError::plain(&problem, "use `gzip` or `none`"));
    }
    let collector = Collector::from_environment().map_err(|error| {
        ConfigError::plain(&format!("{error:#}"), "each of these variables names a PEM file")
    })?;
    let exporter = opentelemetry_otlp::SpanExporter::builder().with_http();
    let exporter = exporter.with_http_client(collector).build();
    let exporter =
        exporter.map_err(|_| wrong("the OTLP exporter cannot start with these OTEL_ variables"))?;
    let mut resource = Resource::builder();
    if variable("SERVICE_NAME").is_none()
        && !variable("RESOURCE_ATTRIBUTES").is_some_and(|list| list.contains("service.name="))
    {
        resource = resource.with_service_name("caddis");
    }
    let provider = SdkTracerProvider::builder()
        .with_batch_exporter(Exporter { otlp: exporter, warned_at: Mutex::default() })
        .with_resource(resource.build());
    Ok(Some(provider.build()))
}

impl Tracer {
    pub fn from_environment() -> Result<Self, ConfigError> {
        Ok(Self {
            propagators: Propagators::new(&variable("PROPAGATORS").unwrap_or_default()),
            export: provider()?.map(|provider| (provider.clone(), provider.tracer("caddis"))),
        })
    }

    /// A span for each message, or none if there is nothing to export or to carry on.
    pub fn attempts(&self, pipeline: &str, messages: &[Arc<Message>]) -> Vec<Span> {
        if self.export.is_none() && !messages.iter().any(|it| Propagators::may_find(&it.headers)) {
            return Vec::new();
        }
        messages.iter().map(|message| self.attempt(pipeline, message)).collect()
    }

    fn attempt(&self, pipeline: &str, message: &Message) -> Span {
        let mut context = self.propagators.extract(&message.headers);
        if let Some((_, tracer)) = &self.export {
            let builder = tracer
                .span_builder(format!("process {pipeline}"))
                .with_kind(SpanKind::Consumer)
                .with_attributes([
                    KeyValue::new("messaging.system", "nats"),
                    KeyValue::new("messaging.operation.type", "process"),
                    KeyValue::new("messaging.destination.name", message.subject.clone()),
                    KeyValue::new("messaging.message.id", message.id.to_string()),
                    KeyValue::new("caddis.pipeline", pipeline.to_owned()),
                    KeyValue::new("caddis.attempt", i64::from(message.attempt)),
                    KeyValue::new("caddis.replays", i64::from(message.replays)),
                ]);
            context = context.with_span(builder.start_with_context(tracer, &context));
        }
        Span { headers: self.propagators.inject(&context, &message.headers), context }
    }

    /// Sends the spans that are left. It blocks for up to a second.
    pub fn flush(&self) {
        if let Some((provider, _)) = &self.export
            && provider.shutdown_with_timeout(Duration::from_secs(1)).is_err()
        {
            tracing::warn!("the last spans could not be exported");
        }
    }
}

impl Span {
    /// The headers for what is done on behalf of this many messages. One's baggage is not another's.
    pub fn headers(&self, messages: usize) -> &[Header] {
        match self.headers.split_last() {
            Some((last, context)) if messages > 1 && last.name == BAGGAGE => context,
            _ => &self.headers,
        }
    }

    pub fn end(&self, outcome: &Outcome) {
        let span = self.context.span();
        let error = match outcome {
            Outcome::Outputs(..) | Outcome::Duplicate => None,
            Outcome::Failed(failure) => Some((failure.cause.name(), &failure.reason)),
            Outcome::Unavailable(failure) => Some(("unavailable", &failure.reason)),
            Outcome::HostFault(fault) => Some(("host", &fault.0)),
        };
        if let Some((kind, reason)) = error {
            span.set_attribute(KeyValue::new("error.type", kind));
            span.set_status(Status::error(reason.clone()));
        }
        span.end();
    }
}
