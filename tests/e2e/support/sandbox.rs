//! Runs calls on the production path, with no broker.

use std::path::Path;
use std::sync::Arc;

use async_trait::async_trait;
use caddis::config::{Config, ConfigError};
use caddis::execute::{Plan, Purpose, Runner};
use caddis::model::{
    CapabilityError, Cost, Failure, Fence, KeyValue, KvEntry, KvExpect, Message, Outcome, Write,
};
use caddis::outbound::{Sender, SystemResolver};
use caddis::rehearse::Canned;
use caddis::sandbox::{Budget, Compiler, Grants, GuestRuntime};
use caddis::telemetry::Tracer;
use serde_json::Value;

use super::{CADDIS, RUNTIME, SCRATCH, pipeline};

pub struct Sandbox {
    runner: Option<Runner>,
    plan: Arc<Plan>,
    pub guests: Arc<GuestRuntime>,
}

/// Bucket `hung` never answers, and any other is down.
struct BrokenBuckets;

#[async_trait]
impl KeyValue for BrokenBuckets {
    async fn get(&self, bucket: &str, _: &str) -> Result<Option<KvEntry>, CapabilityError> {
        if bucket == "hung" {
            std::future::pending::<()>().await;
        }
        Err(CapabilityError::Unavailable("the bucket is down".into()))
    }

    async fn write(
        &self,
        bucket: &str,
        key: &str,
        _: Option<bytes::Bytes>,
        _: KvExpect,
    ) -> Result<u64, CapabilityError> {
        self.get(bucket, key).await.map(|_| 0)
    }
}

impl Sandbox {
    pub fn new(settings: &str) -> Self {
        Self::with_grants(settings, Self::grants())
    }

    pub fn grants() -> Grants {
        Grants {
            kv: Arc::new(BrokenBuckets),
            http: Arc::new(Sender::new(None, Arc::new(SystemResolver)).unwrap()),
            requests: Arc::new(Canned::default()),
            fence: Fence::default(),
            clock: None,
            sql: None,
        }
    }

    pub fn with_grants(settings: &str, grants: Grants) -> Self {
        let compiler = Compiler::new(CADDIS.into())
            .with_cache(format!("{SCRATCH}/cache/caddis").into())
            .unwrap();
        Self::build(settings, &compiler, grants).unwrap_or_else(|error| panic!("{error}"))
    }

    pub fn load(settings: &str, compiler: &Compiler) -> Result<Self, ConfigError> {
        Self::build(settings, compiler, Self::grants())
    }

    fn build(settings: &str, compiler: &Compiler, grants: Grants) -> Result<Self, ConfigError> {
        let config = Config::parse(Path::new("config.toml"), &pipeline("p", settings))?;
        let guests = Arc::new(GuestRuntime::new(Budget::new(config.memory_budget)).unwrap());
        let plan = RUNTIME.block_on(Plan::load(
            &config,
            "p",
            config.guest_config("p")?,
            Purpose::Production,
            compiler,
            &guests,
        ))?;
        let plan = Arc::new(plan);
        let grants = Grants { sql: plan.transactions(), ..grants };
        Ok(Self { runner: Some(Runner::new(plan.clone(), grants, None)), plan, guests })
    }

    /// Another for the same handler, whose first call gets a new instance.
    pub fn sibling(&self, grants: &Grants) -> Self {
        let grants = Grants { sql: self.plan.transactions(), ..grants.clone() };
        let runner = Some(Runner::new(self.plan.clone(), grants, None));
        Self { runner, plan: self.plan.clone(), guests: self.guests.clone() }
    }

    pub fn with_tracer(self) -> Self {
        let tracer = Some(Tracer::from_environment().unwrap());
        Self { runner: Some(Runner::new(self.plan.clone(), Self::grants(), tracer)), ..self }
    }

    pub fn take_cost(&mut self) -> Cost {
        self.runner.as_mut().unwrap().take_cost()
    }

    pub fn run_batch(&mut self, scripts: &[&str]) -> Vec<Outcome> {
        let message = |script: &&str| {
            Arc::new(Message::decode(None, 1, b"in.p", "".into(), script.to_string().into()))
        };
        self.run_messages(scripts.iter().map(message).collect())
    }

    pub fn run_messages(&mut self, messages: Vec<Arc<Message>>) -> Vec<Outcome> {
        let mut runner = self.runner.take().unwrap();
        let call = self
            .guests
            .spawn(async move { (runner.run(&messages, &Arc::default()).await, runner) });
        let (outcomes, runner) = RUNTIME.block_on(call).unwrap();
        self.runner = Some(runner);
        outcomes.into_vec()
    }

    pub fn run(&mut self, script: &str) -> Outcome {
        self.run_batch(&[script]).remove(0)
    }

    #[track_caller]
    pub fn failure(&mut self, script: &str) -> Failure {
        match self.run(script) {
            Outcome::Failed(failure) => *failure,
            other => panic!("`{script}` gave {:.600}", format!("{other:?}")),
        }
    }

    #[track_caller]
    pub fn outputs(&mut self, script: &str) -> Vec<Write> {
        match self.run(script) {
            Outcome::Outputs(writes, _) => writes,
            other => panic!("`{script}` gave {other:?}"),
        }
    }

    #[track_caller]
    pub fn echo(&mut self, script: &str) -> Value {
        serde_json::from_slice(&self.outputs(script)[0].payload).unwrap()
    }
}
