//! Spans, against a local OTLP receiver.

use std::io::Read as _;
use std::sync::Arc;

use axum::http::HeaderMap;
use bytes::Bytes;
use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;
use opentelemetry_proto::tonic::trace::v1::Span;
use parking_lot::Mutex;
use prost::Message as _;
use tokio_rustls::TlsAcceptor;
use tokio_util::task::AbortOnDropHandle;

use crate::support::*;

const TRACE: &str = "4bf92f3577b34da6a3ce929d0e0e4736";
const PARENT: &str = "00f067aa0ba902b7";

fn receive_spans(
    port: &Port,
    tls: Option<TlsAcceptor>,
    spans: Arc<Mutex<Vec<Span>>>,
) -> AbortOnDropHandle<()> {
    let receive = move |headers: HeaderMap, mut body: Bytes| {
        if headers.contains_key("content-encoding") {
            let mut plain = Vec::new();
            flate2::read::GzDecoder::new(&body[..]).read_to_end(&mut plain).unwrap();
            body = plain.into();
        }
        let resources = ExportTraceServiceRequest::decode(body).unwrap().resource_spans;
        let scopes = resources.into_iter().flat_map(|resource| resource.scope_spans);
        spans.lock().extend(scopes.flat_map(|scope| scope.spans));
        async {}
    };
    let routes = axum::Router::new().route("/v1/traces", axum::routing::post(receive));
    serve(port, tls, Arc::default(), routes)
}

#[test]
fn each_attempt_is_a_span_in_the_trace_of_its_input() {
    let (mock, port, spans) = (Mock::start(), Port::reserve(), Arc::default());
    let _receiver = receive_spans(&port, None, Arc::clone(&spans));
    let mut rig = Rig::new(&format!("retry.initial_delay = \"10ms\"\n{}", mock.grant()));
    let endpoint = format!("http://127.0.0.1:{}", port.number);
    rig.project.environment.push(("OTEL_EXPORTER_OTLP_ENDPOINT".into(), endpoint));
    rig.project.environment.push(("OTEL_BSP_SCHEDULE_DELAY".into(), "50".into()));
    let _host = rig.run();

    let publish = format!("publish in.p -H traceparent:00-{TRACE}-{PARENT}-01");
    rig.caddis_with_input(&publish, b"retry-until 2; reject no").succeeded();
    rig.dead_letters(1);
    rig.write("fixed", format!("http {}/ok", mock.origin()));
    rig.caddis("dlq replay 1 --yes --wait --payload fixed").succeeded();
    wait_until("three spans", || spans.lock().len() == 3);

    let spans = spans.lock();
    for span in spans.iter() {
        assert_eq!([&span.trace_id, &span.parent_span_id].map(hex::encode), [TRACE, PARENT]);
    }
    let errors = spans.iter().map(|span| span.status.clone().unwrap_or_default().message);
    assert_eq!(errors.collect::<Vec<_>>(), ["too early", "no", ""]);
    let onward = format!("00-{TRACE}-{}-01", hex::encode(&spans[2].span_id));
    assert_eq!(mock.seen.lock().requests[0].1["traceparent"], onward);
    let output = rig.nats.read("OUT").remove(0);
    assert_eq!(output.headers.unwrap().get("traceparent").unwrap().as_str(), onward);
}

#[test]
fn spans_reach_a_collector_over_mutual_tls_with_renewed_files() {
    let (files, stale) = (Certificates::new(), Certificates::new());
    let (port, spans) = (Port::reserve(), Arc::default());
    let _receiver = receive_spans(&port, Some(files.mutual_acceptor()), Arc::clone(&spans));
    let mut rig = Rig::new("");
    let variables = [
        ("EXPORTER_OTLP_ENDPOINT", format!("https://127.0.0.1:{}", port.number)),
        ("EXPORTER_OTLP_CERTIFICATE", stale.path("ca")),
        ("EXPORTER_OTLP_TRACES_CERTIFICATE", files.path("ca")),
        ("EXPORTER_OTLP_CLIENT_CERTIFICATE", stale.path("cert")),
        ("EXPORTER_OTLP_CLIENT_KEY", stale.path("key")),
        ("EXPORTER_OTLP_COMPRESSION", "gzip".into()),
        ("BSP_SCHEDULE_DELAY", "50".into()),
    ];
    rig.project.environment.extend(variables.map(|(name, value)| (format!("OTEL_{name}"), value)));
    let host = rig.run();
    rig.nats.publish("in.p", "ok");
    host.wait_for_log("spans cannot be exported");

    for name in ["cert", "key"] {
        std::fs::copy(files.path(name), stale.path(name)).unwrap();
    }
    rig.nats.publish("in.p", "ok");
    wait_until("a span", || !spans.lock().is_empty());
}

#[test]
fn without_an_exporter_context_and_baggage_go_on_as_they_came() {
    let mock = Mock::start();
    let rig = Rig::new(&mock.grant());
    let _host = rig.run();
    let parent = format!("00-{TRACE}-{PARENT}-01");
    let publish = format!("publish in.p -H traceparent:{parent} -H baggage:tenant=7");
    // The last output leaves room for the host's own headers, and none for a trace.
    let script =
        format!("output out.a; header baggage own=1; {}; output out.b 1048480", mock.call());
    rig.caddis_with_input(&publish, script.as_bytes()).succeeded();
    rig.nats.wait_for_count("OUT", 3);

    let request = mock.seen.lock().requests[0].1.clone();
    assert_eq!([&request["traceparent"], &request["baggage"]], [&parent, "tenant=7"]);
    let expected =
        [(Some(&*parent), Some("own=1")), (Some(&parent), Some("tenant=7")), (None, None)];
    for (output, expected) in rig.nats.read("OUT").into_iter().zip(expected) {
        let headers = output.headers.unwrap();
        let value = |name: &str| headers.get(name).map(|value| value.as_str());
        assert_eq!((value("traceparent"), value("baggage")), expected);
    }
}

#[test]
fn an_exporter_that_cannot_work_is_refused() {
    // A host that wrongly starts then dials only a port of this test's own.
    let port = Port::reserve();
    let address = format!("127.0.0.1:{}", port.number);
    let project = Project::at(&format!("nats://{address}"), &pipeline("p", ""))
        .with("OTEL_EXPORTER_OTLP_ENDPOINT", &format!("http://{address}"))
        .with("OTEL_TRACES_EXPORTER", "otlp")
        .with("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc");
    project.caddis("run").fails(2, &["`grpc`", "http/protobuf"]);
    let project = project
        .with("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "http/protobuf")
        .with("OTEL_EXPORTER_OTLP_CERTIFICATE", "config.toml");
    project.caddis("run").fails(2, &["OTEL_EXPORTER_OTLP_CERTIFICATE holds no certificate"]);
}
