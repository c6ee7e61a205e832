//! Spans, against a local OTLP receiver.

use std::sync::Arc;

use bytes::Bytes;
use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;
use opentelemetry_proto::tonic::trace::v1::Span;
use parking_lot::Mutex;
use prost::Message as _;
use tokio::net::TcpListener;
use tokio_util::task::AbortOnDropHandle;

use crate::support::*;

const TRACE: &str = "4bf92f3577b34da6a3ce929d0e0e4736";
const PARENT: &str = "00f067aa0ba902b7";

fn receive_spans(port: &Port, spans: Arc<Mutex<Vec<Span>>>) -> AbortOnDropHandle<()> {
    let receive = move |body: Bytes| {
        let resources = ExportTraceServiceRequest::decode(body).unwrap().resource_spans;
        let scopes = resources.into_iter().flat_map(|resource| resource.scope_spans);
        spans.lock().extend(scopes.flat_map(|scope| scope.spans));
        async {}
    };
    let routes = axum::Router::new().route("/v1/traces", axum::routing::post(receive));
    let listener = RUNTIME.block_on(TcpListener::bind(("127.0.0.1", port.number))).unwrap();
    AbortOnDropHandle::new(RUNTIME.spawn(async { axum::serve(listener, routes).await.unwrap() }))
}

#[test]
fn each_attempt_is_a_span_in_the_trace_of_its_input() {
    let (mock, port, spans) = (Mock::start(), Port::reserve(), Arc::default());
    let _receiver = receive_spans(&port, Arc::clone(&spans));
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
fn an_exporter_that_cannot_work_is_refused() {
    let project = Project::new(&pipeline("p", ""))
        .with("OTEL_TRACES_EXPORTER", "otlp")
        .with("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc");
    project.caddis("run").fails(2, &["`grpc`", "http/protobuf"]);
}
