//! The host's side of `caddis:handler`.

use tracing::Level;

use super::bindings::{config, headers_in, headers_out, http, kv, log, state, timers, types};
use super::bodies::Bodies;
use super::drafts::{Drafts, unknown_id};
use super::encoding;
use super::outputs::Breach;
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

impl State {
    /// Works on the call's drafts, if the pipeline has this setting. A denial is also logged.
    fn draft<T>(
        &mut self,
        (setting, is_on): (&str, bool),
        id: &str,
        work: impl FnOnce(&mut Drafts) -> Result<T, Breach>,
    ) -> Result<T, Breach> {
        let result = match &mut self.drafts {
            _ if !is_on => {
                let table = format!("[pipelines.{}]", self.settings().pipeline);
                Err((
                    "denied",
                    format!(
                        "`{setting}` is off; to turn it on, add under {table}: {setting} = true"
                    ),
                ))
            }
            Some(drafts) => work(drafts),
            None => Err(unknown_id(&self.calls, id)),
        };
        if let Err(("denied", denial)) = &result {
            self.calls.transcript.deny(denial);
        }
        result
    }
}

impl state::Host for State {
    fn get(&mut self, id: String) -> Result<Option<Vec<u8>>, state::Error> {
        let setting = ("state", self.settings().max_value.is_some());
        Ok(self.draft(setting, &id, |drafts| drafts.get(&id))?)
    }

    fn set(&mut self, id: String, value: Option<Vec<u8>>) -> Result<(), state::Error> {
        let setting = ("state", self.settings().max_value.is_some());
        Ok(self.draft(setting, &id, |drafts| drafts.set(&id, value))?)
    }
}

impl timers::Host for State {
    fn set(
        &mut self,
        id: String,
        output: types::Output,
        due_ms: u64,
        name: Option<String>,
    ) -> Result<(), timers::Error> {
        let setting = ("timers", self.settings().has_timers);
        Ok(self.draft(setting, &id, |drafts| drafts.set_timer(&id, output.into(), due_ms, name))?)
    }

    fn cancel(&mut self, id: String, name: String) -> Result<(), timers::Error> {
        let setting = ("timers", self.settings().has_timers);
        Ok(self.draft(setting, &id, |drafts| drafts.cancel(&id, name))?)
    }
}
