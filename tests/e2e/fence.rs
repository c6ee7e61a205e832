//! A closed fence keeps a call from acting on the world. There is no broker here.

use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use caddis::model::{CapabilityError, Fence, KeyValue, KvEntry, KvExpect, Outcome, clock};
use caddis::outbound::{Resolver, Sender};
use caddis::sandbox::Grants;

use crate::support::*;

const AN_HOUR: Duration = Duration::from_secs(3_600);

/// Empty buckets that count their writes.
#[derive(Default)]
struct Writes(AtomicUsize);

#[async_trait]
impl KeyValue for Writes {
    async fn get(&self, _: &str, _: &str) -> Result<Option<KvEntry>, CapabilityError> {
        Ok(None)
    }

    async fn write(
        &self,
        _: &str,
        _: &str,
        _: Option<Bytes>,
        _: KvExpect,
    ) -> Result<u64, CapabilityError> {
        Ok(self.0.fetch_add(1, SeqCst) as u64 + 1)
    }
}

/// Gives loopback for every name, by which time the fence has closed.
struct TooLate(Fence);

#[async_trait]
impl Resolver for TooLate {
    async fn resolve(&self, _: &str) -> std::io::Result<Vec<IpAddr>> {
        self.0.close();
        Ok(vec![[127, 0, 0, 1].into()])
    }
}

#[track_caller]
fn assert_fenced(sandbox: &mut Sandbox, script: &str) {
    match sandbox.run(script) {
        Outcome::HostFault(fault) => assert_has(fault, "leader lease"),
        other => panic!("`{script}` gave {other:?}"),
    }
}

#[test]
fn a_closed_fence_ends_a_call_at_its_first_request_or_write() {
    for instance in ["fresh", "reuse"] {
        let (mock, writes, fence) = (Mock::start(), Arc::new(Writes::default()), Fence::default());
        let mut sandbox = Sandbox::with_grants(
            &format!("{}instance = {instance:?}\nallow.kv = [\"b\"]\n[buckets.b]", mock.grant()),
            Grants { kv: writes.clone(), fence: fence.clone(), ..Sandbox::grants() },
        );
        let requests = ["http", "http-or-retry", "wasi-http"]
            .map(|verb| format!("{verb} {}/ok", mock.origin()));
        let changes = ["kv-put b k v", "kv-create b k v", "kv-update b k v 1", "kv-delete b k"];
        for script in requests.iter().map(String::as_str).chain(changes) {
            fence.set(clock::now() + AN_HOUR);
            sandbox.outputs(script);
            fence.close();
            assert_fenced(&mut sandbox, script);
            sandbox.outputs("kv-get b k");

            fence.set(clock::now() + Duration::from_millis(20));
            assert_fenced(&mut sandbox, &format!("sleep 20; {script}"));
        }
        for then in ["spin", "sleep 600000"] {
            assert_fenced(&mut sandbox, &format!("wasi-http-unread {}/ok; {then}", mock.origin()));
        }
        assert_eq!((mock.calls(), writes.0.load(SeqCst)), (requests.len(), changes.len()));
    }
}

#[test]
fn a_closed_fence_stops_a_request_to_a_service() {
    let (canned, fence) = (Arc::new(caddis::rehearse::Canned::default()), Fence::default());
    let grants = Grants { requests: canned.clone(), fence: fence.clone(), ..Sandbox::grants() };
    let mut sandbox = Sandbox::with_grants("allow.request = [\"prices\"]", grants);
    fence.set(clock::now() + AN_HOUR);
    sandbox.run("ask prices");
    assert!(canned.take_record().unanswered.is_some());
    fence.close();
    assert_fenced(&mut sandbox, "ask prices");
    assert!(canned.take_record().unanswered.is_none());
}

#[test]
fn a_fence_that_closes_while_a_name_is_resolved_stops_the_request() {
    let (mock, fence) = (Mock::start(), Fence::default());
    let origin = format!("http://api.shop.test:{}", mock.port.number);
    for verb in ["http", "wasi-http"] {
        let http = Arc::new(Sender::new(None, Arc::new(TooLate(fence.clone()))).unwrap());
        let grants = Grants { http, fence: fence.clone(), ..Sandbox::grants() };
        let mut sandbox = Sandbox::with_grants(&format!("allow.http = [{origin:?}]"), grants);
        fence.set(clock::now() + AN_HOUR);
        assert_fenced(&mut sandbox, &format!("{verb} {origin}/ok"));
    }
    assert_eq!(mock.calls(), 0);
}
