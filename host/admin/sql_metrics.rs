//! The databases' part of a scrape.

use std::sync::Arc;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::registry::Registry;

use super::scrape::Gauges;
use crate::pipeline::{Labels, Pipeline};

pub fn register(pipelines: &[Arc<Pipeline>], registry: &mut Registry) {
    if !pipelines.iter().any(|pipeline| pipeline.settings.has_databases()) {
        return;
    }
    let [connections, most, waiting] = [
        ("sql_connections", "Open connections to a database"),
        ("sql_max_connections", "The pipeline's share of max_connections"),
        ("sql_waiting_calls", "Calls that wait for a connection"),
    ]
    .map(|(name, help)| {
        let family = Gauges::default();
        registry.register(name, help, family.clone());
        family
    });
    let [statements, refused, transactions] = [
        ("sql_statements", "Statements that handlers sent"),
        ("sql_refused_statements", "Statements and commits that the database refused"),
        ("sql_transactions", "Transactions, by how they ended"),
    ]
    .map(|(name, help)| {
        let family = Family::<Labels, Counter>::default();
        registry.register(name, help, family.clone());
        family
    });
    for pipeline in pipelines {
        for pool in pipeline.health.status("").databases {
            let labels = &vec![("pipeline", pipeline.name.clone()), ("database", pool.database)];
            let with = |name, value: &str| [&labels[..], &[(name, value.to_owned())]].concat();
            for (state, count) in [("busy", pool.in_use), ("idle", pool.connections - pool.in_use)]
            {
                connections.get_or_create(&with("state", state)).set(count as f64);
            }
            most.get_or_create(labels).set(pool.max_connections as f64);
            waiting.get_or_create(labels).set(pool.waiting as f64);
            statements.get_or_create(labels).inc_by(pool.statements);
            refused.get_or_create(labels).inc_by(pool.refused);
            for (outcome, count) in [
                ("committed", pool.committed),
                ("rolled-back", pool.rolled_back),
                ("in-doubt", pool.in_doubt),
            ] {
                transactions.get_or_create(&with("outcome", outcome)).inc_by(count);
            }
        }
    }
}
