//! The host's side of `caddis:handler`.

use tracing::Level;

use super::bindings::{config, headers_in, headers_out, http, kv, log, state, timers, types};
use super::bodies::Bodies;
use super::encoding;
use super::state::State;
use crate::model::KvExpect;

impl types::Host for State {}

impl log::Host for State {
    fn write(&mut self, level: log::Level, text: String) {
        let level = match level {
            log::Level::Trace => Level::TRACE,
            log::Level::Debug => Level::DEBUG,
            log::Level::Info => Level::INFO,
            log::Level::Warn => Level::WARN,
            log::Level::Error => Level::ERROR,
        };
        self.calls.transcript.log(level, &text);
    }
}

impl config::Host for State {
    fn get(&mut self, key: String) -> Option<String> {
        self.settings().config.get(&key).map(str::to_owned)
    }
}

impl kv::Host for State {
    async fn get(&mut self, bucket: String, key: String) -> Result<Option<kv::Entry>, kv::Error> {
        let entry = self.calls.kv_get(&bucket, &key).await?;
        let bytes = entry.as_ref().map_or(0, |entry| entry.value.len());
        self.last_answer.insert(Bodies::new(&self.calls)).count(bytes);
        Ok(entry.map(|entry| kv::Entry { value: entry.value, revision: entry.revision }))
    }

    async fn put(&mut self, bucket: String, key: String, value: Vec<u8>) -> Result<u64, kv::Error> {
        Ok(self.calls.kv_write(&bucket, &key, Some(value), KvExpect::Anything).await?)
    }

    async fn create(
        &mut self,
        bucket: String,
        key: String,
        value: Vec<u8>,
    ) -> Result<u64, kv::Error> {
        Ok(self.calls.kv_write(&bucket, &key, Some(value), KvExpect::Absent).await?)
    }

    async fn update(
        &mut self,
        bucket: String,
        key: String,
        value: Vec<u8>,
        revision: u64,
    ) -> Result<u64, kv::Error> {
        Ok(self.calls.kv_write(&bucket, &key, Some(value), KvExpect::Revision(revision)).await?)
    }

    async fn delete(
        &mut self,
        bucket: String,
        key: String,
        revision: Option<u64>,
    ) -> Result<(), kv::Error> {
        let expect = revision.map_or(KvExpect::Anything, KvExpect::Revision);
        self.calls.kv_write(&bucket, &key, None, expect).await?;
        Ok(())
    }
}

impl http::Host for State {
    async fn send(&mut self, request: http::Request) -> Result<http::Response, http::Error> {
        let http::Request { method, url, headers, body } = request;
        let bodies = self.last_answer.insert(Bodies::new(&self.calls));
        bodies.count(body.len());
        let sending = self.calls.spawn_request(|calls| {
            let bodies = bodies.clone();
            async move {
                let response = calls.http(method, &url, headers_out(headers), body.into(), &bodies);
                encoding::decode(response.await?, &*bodies).await
            }
        });
        let response = sending.await?;
        Ok(http::Response {
            status: response.status,
            headers: headers_in(response.headers),
            body: response.body,
        })
    }
}

const NOT_KEPT: &str = "this host keeps no state and no timers";

impl state::Host for State {
    fn get(&mut self, _: String) -> Result<Option<Vec<u8>>, state::Error> {
        Err(state::Error::Denied(NOT_KEPT.into()))
    }

    fn set(&mut self, _: String, _: Option<Vec<u8>>) -> Result<(), state::Error> {
        Err(state::Error::Denied(NOT_KEPT.into()))
    }
}

impl timers::Host for State {
    fn set(
        &mut self,
        _: String,
        _: types::Output,
        _: u64,
        _: Option<String>,
    ) -> Result<(), timers::Error> {
        Err(timers::Error::Denied(NOT_KEPT.into()))
    }

    fn cancel(&mut self, _: String, _: String) -> Result<(), timers::Error> {
        Err(timers::Error::Denied(NOT_KEPT.into()))
    }
}
