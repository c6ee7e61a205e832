//! A span for each attempt, exported over OTLP as the standard `OTEL_` variables say.

use std::collections::HashMap;
use std::env;
use std::time::{Duration, Instant};

use opentelemetry::propagation::TextMapPropagator as _;
use opentelemetry::trace::{
    SpanKind, Status, TraceContextExt as _, Tracer as _, TracerProvider as _,
};
use opentelemetry::{Context, KeyValue};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::error::OTelSdkResult;
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::trace::{SdkTracer, SdkTracerProvider, SpanData, SpanExporter};
use parking_lot::Mutex;

use crate::config::ConfigError;
use crate::model::{Header, Message, Outcome};

const CONTEXT_HEADERS: [&str; 2] = ["traceparent", "tracestate"];

#[derive(Clone)]
pub struct Tracer {
    provider: SdkTracerProvider,
    tracer: SdkTracer,
}

pub struct Span {
    context: Context,
    /// What carries this span to the next service.
    pub headers: Vec<Header>,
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
                tracing::warn!("spans cannot be exported; check OTEL_EXPORTER_OTLP_ENDPOINT");
            }
        })
    }

    fn set_resource(&mut self, resource: &Resource) {
        self.otlp.set_resource(resource);
    }
}

impl Tracer {
    /// `None` unless an endpoint is set or `otlp` is asked for.
    pub fn from_environment() -> Result<Option<Self>, ConfigError> {
        let read = |name: &str| {
            env::var(format!("OTEL_{name}"))
                .ok()
                .filter(|value| !value.is_empty())
                .map(|value| value.to_lowercase())
        };
        let wrong = |problem: &str| {
            ConfigError::plain(
                problem,
                "Caddis exports traces with `otlp` over `http/protobuf`, usually to port 4318",
            )
        };
        let has_endpoint =
            read("EXPORTER_OTLP_TRACES_ENDPOINT").or(read("EXPORTER_OTLP_ENDPOINT")).is_some();
        match read("TRACES_EXPORTER").as_deref() {
            _ if read("SDK_DISABLED").as_deref() == Some("true") => return Ok(None),
            Some("otlp") => {}
            None if has_endpoint => {}
            None | Some("none") => return Ok(None),
            Some(other) => return Err(wrong(&format!("OTEL_TRACES_EXPORTER is `{other}`"))),
        }
        if let Some(other) = read("EXPORTER_OTLP_TRACES_PROTOCOL")
            .or(read("EXPORTER_OTLP_PROTOCOL"))
            .filter(|name| name != "http/protobuf")
        {
            return Err(wrong(&format!("the OTLP protocol is set to `{other}`")));
        }
        let compression =
            read("EXPORTER_OTLP_TRACES_COMPRESSION").or(read("EXPORTER_OTLP_COMPRESSION"));
        if compression.is_some_and(|name| name != "none") {
            return Err(ConfigError::plain(
                "spans cannot be compressed",
                "unset the OTLP compression",
            ));
        }
        // The exporter's HTTP client needs one. This fails only if it is installed already.
        #[expect(
            deprecated,
            reason = "ring lacks post-quantum key exchange, but builds with only a C compiler"
        )]
        rustls::crypto::ring::default_provider().install_default().ok();
        let exporter = opentelemetry_otlp::SpanExporter::builder().with_http().build();
        let exporter = exporter
            .map_err(|_| wrong("the OTLP exporter cannot start with these OTEL_ variables"))?;
        let mut resource = Resource::builder();
        if read("SERVICE_NAME").is_none()
            && !read("RESOURCE_ATTRIBUTES").is_some_and(|list| list.contains("service.name="))
        {
            resource = resource.with_service_name("caddis");
        }
        let provider = SdkTracerProvider::builder()
            .with_batch_exporter(Exporter { otlp: exporter, warned_at: Mutex::default() })
            .with_resource(resource.build())
            .build();
        Ok(Some(Self { tracer: provider.tracer("caddis"), provider }))
    }

    pub fn attempt(&self, pipeline: &str, message: &Message) -> Span {
        let found = CONTEXT_HEADERS
            .iter()
            .filter_map(|name| Some((name.to_string(), message.header(name)?.to_owned())));
        let parent = TraceContextPropagator::new().extract(&found.collect::<HashMap<_, _>>());
        let builder = self
            .tracer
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
        let context = parent.with_span(builder.start_with_context(&self.tracer, &parent));
        let mut carrier = HashMap::new();
        TraceContextPropagator::new().inject_context(&context, &mut carrier);
        let headers = CONTEXT_HEADERS
            .iter()
            .filter_map(|name| Some(Header::new(*name, carrier.remove(*name)?)));
        Span { headers: headers.filter(|header| !header.value.is_empty()).collect(), context }
    }

    /// Sends the spans that are left. It blocks for up to a second.
    pub fn flush(&self) {
        if self.provider.shutdown_with_timeout(Duration::from_secs(1)).is_err() {
            tracing::warn!("the last spans could not be exported");
        }
    }
}

impl Span {
    pub fn end(&self, outcome: &Outcome) {
        let span = self.context.span();
        let error = match outcome {
            Outcome::Outputs(_) => None,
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
