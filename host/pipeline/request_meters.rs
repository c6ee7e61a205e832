//! Counts and times handlers' requests to NATS services.

use std::sync::Arc;

use async_trait::async_trait;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::registry::Registry;
use strum::VariantNames as _;

use super::metrics::{Histograms, Labels, seconds, with_result};
use crate::model::{NoReply, Requester, ServiceReply, ServiceRequest, clock};

const ANSWERED: &str = "answered";

#[derive(Clone)]
pub struct RequestMetrics {
    results: Family<Labels, Counter>,
    seconds: Histograms,
}

impl Default for RequestMetrics {
    fn default() -> Self {
        Self { results: Family::default(), seconds: Family::new_with_constructor(seconds) }
    }
}

fn each_result(labels: &Labels) -> impl Iterator<Item = Labels> {
    NoReply::VARIANTS.iter().chain(&[ANSWERED]).map(|result| with_result(labels, result))
}

impl RequestMetrics {
    pub fn register(self, registry: &mut Registry) {
        registry.register("service_requests", "Requests to NATS services, by result", self.results);
        let help = "The time until a NATS service replied";
        registry.register("service_request_duration_seconds", help, self.seconds);
    }

    /// The pipeline's series begin here, at zero.
    pub fn meter(&self, labels: &Labels, inner: Arc<dyn Requester>) -> Arc<dyn Requester> {
        each_result(labels).for_each(|labels| _ = self.results.get_or_create_owned(&labels));
        Arc::new(Metered { inner, metrics: self.clone(), labels: labels.clone() })
    }

    pub fn forget(&self, labels: &Labels) {
        each_result(labels).for_each(|labels| _ = self.results.remove(&labels));
        self.seconds.remove(labels);
    }
}

struct Metered {
    inner: Arc<dyn Requester>,
    metrics: RequestMetrics,
    labels: Labels,
}

#[async_trait]
impl Requester for Metered {
    async fn ask(&self, request: ServiceRequest) -> Result<ServiceReply, NoReply> {
        let (Self { inner, metrics, labels }, began) = (self, clock::now());
        let reply = inner.ask(request).await;
        if reply.is_ok() {
            metrics.seconds.get_or_create(labels).observe((clock::now() - began).as_secs_f64());
        }
        let result = reply.as_ref().map_or_else(Into::into, |_| ANSWERED);
        metrics.results.get_or_create(&with_result(labels, result)).inc();
        reply
    }
}
