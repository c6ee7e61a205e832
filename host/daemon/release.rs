//! One reading of the config, with its handlers compiled and its secrets read.

use std::sync::Arc;

use super::Loader;
use crate::config::ConfigError;
use crate::execute::Plan;
use crate::model::Secret;
use crate::pipeline::{Metrics, Pipeline, Roster, Services};

const SHORTEST_SAFE_TOKEN: usize = 16;

pub struct Release {
    pub loader: Arc<Loader>,
    pub pipelines: Vec<Loaded>,
    console_token: Option<Secret>,
}

#[derive(Clone)]
pub struct Loaded {
    pub pipeline: Arc<Pipeline>,
    pub plan: Result<Arc<Plan>, ConfigError>,
}

impl Release {
    /// Pipelines that are `running` already keep their health and counts.
    pub async fn load(
        loader: Loader,
        running: &[Arc<Pipeline>],
        metrics: &Metrics,
    ) -> Result<Self, ConfigError> {
        let config = loader.config.clone();
        config.require_pipelines()?;
        let console_token = config.admin_token()?;
        if console_token.as_ref().is_some_and(|token| token.expose().len() < SHORTEST_SAFE_TOKEN) {
            tracing::warn!(
                "admin.token is short enough to guess; make one with `openssl rand -hex 24`"
            );
        }
        let mut pipelines = Vec::new();
        for (name, settings) in &config.pipelines {
            let pipeline = match running.iter().find(|pipeline| pipeline.name == **name) {
                Some(pipeline) => pipeline.with_settings(settings.clone()),
                None => {
                    let meters = config.has_admin().then(|| metrics.for_pipeline(name));
                    Pipeline::new(name, settings.clone(), meters)
                }
            };
            pipelines.push(Loaded { pipeline: Arc::new(pipeline), plan: loader.load(name).await });
        }
        Ok(Self { loader: Arc::new(loader), pipelines, console_token })
    }

    pub fn roster(&self, services: Option<Arc<Services>>) -> Roster {
        Roster {
            config: self.loader.config.clone(),
            pipelines: self.pipelines.iter().map(|loaded| loaded.pipeline.clone()).collect(),
            console_token: self.console_token.clone(),
            services,
        }
    }
}
