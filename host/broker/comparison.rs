//! Asks hosts whether they run the same settings, and answers for this one. [`Seal`] says how.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt as _;
use tokio::time::{Instant, timeout_at};

use super::Broker;
use crate::model::{Namespace, Seal};

const LONGEST_WAIT: Duration = Duration::from_secs(1);

/// A pipeline, and the tags of its hosts. Each host is compared with the first.
type Question = (String, Vec<String>);
/// A host's own tag, and its product with each of some others.
type Answer = (String, HashMap<String, String>);

impl Broker {
    /// Answers for as long as it is polled.
    pub async fn serve_comparisons(
        &self,
        namespace: &Namespace,
        seal_of: impl Fn(&str) -> Option<Arc<Seal>>,
    ) {
        let answer = |question: &[u8]| {
            let (pipeline, tags): Question = serde_json::from_slice(question).ok()?;
            let seal = seal_of(&pipeline).filter(|seal| tags.contains(&seal.tag))?;
            let (first, rest) = tags.split_at_checked(1)?;
            let others = if first.contains(&seal.tag) { rest } else { first };
            let products = others.iter().filter_map(|tag| Some((tag.clone(), seal.multiply(tag)?)));
            serde_json::to_vec::<Answer>(&(seal.tag.clone(), products.collect())).ok()
        };
        self.serve(namespace, "compare", |question| Vec::from_iter(answer(question))).await;
    }

    /// Whether any two of these tags of a pipeline's hosts are known to stand for different settings.
    pub async fn settings_differ(
        &self,
        namespace: &Namespace,
        pipeline: &str,
        tags: BTreeSet<String>,
    ) -> bool {
        let Some(first) = tags.first().filter(|_| tags.len() > 1) else { return false };
        let reply = super::status::reply_subject(namespace);
        let mut answers = self.subscribe(&reply, None);
        let question = serde_json::to_vec(&(pipeline, &tags)).unwrap_or_default();
        self.0.pool.control.publish(&namespace.status_subject("compare"), &reply, &question).ok();

        let (mut products, end) = (HashMap::new(), Instant::now() + LONGEST_WAIT);
        while products.len() < tags.len()
            && let Ok(Some(answer)) = timeout_at(end, answers.next()).await
        {
            let answer = serde_json::from_slice::<Answer>(&answer.payload).ok();
            products.extend(answer.filter(|(tag, _)| tags.contains(tag)));
        }
        let product = |own: &str, other: &str| products.get(own)?.get(other);
        tags.iter()
            .any(|tag| product(first, tag).zip(product(tag, first)).is_some_and(|(a, b)| a != b))
    }
}
