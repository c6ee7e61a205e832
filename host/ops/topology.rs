//! How a config's streams and pipelines feed each other.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::OnceLock;

use crate::config::{Config, Mode, Pipeline};
use crate::model::subject;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Node<'a> {
    Stream(&'a str),
    /// One that a core pipeline reads, or that no known stream stores.
    Subject(&'a str),
    Pipeline(&'a str),
    Webhook(&'a str),
}

pub type Edges<'a> = BTreeSet<(Node<'a>, Node<'a>)>;

pub struct Topology<'a> {
    config: &'a Config,
    /// Where a published message can arrive, and under which filter.
    targets: Vec<(Node<'a>, &'a str)>,
    /// By a pipeline, those that can read its outputs.
    readers: OnceLock<BTreeMap<&'a str, Vec<&'a str>>>,
}

impl<'a> Topology<'a> {
    /// `foreign` has the subjects of streams that the config does not declare.
    pub fn new(config: &'a Config, foreign: &'a BTreeMap<String, Vec<String>>) -> Self {
        let mut targets: Vec<(Node<'_>, &str)> = Vec::new();
        for (name, stream) in &config.streams {
            targets.extend(stream.subjects.iter().map(|filter| (Node::Stream(name), &**filter)));
        }
        for (name, subjects) in foreign {
            targets.extend(subjects.iter().map(|filter| (Node::Stream(name), &**filter)));
        }
        for core in config.pipelines.values().filter(|pipeline| pipeline.mode == Mode::Core) {
            targets.extend(core.subjects.iter().map(|filter| (Node::Subject(filter), &**filter)));
        }
        Self { config, targets, readers: OnceLock::new() }
    }

    /// From what each pipeline reads to the pipeline, and from there to where its outputs go.
    pub fn edges(&self) -> Edges<'a> {
        let mut edges = Edges::new();
        for (name, pipeline) in &self.config.pipelines {
            let node = Node::Pipeline(name);
            edges.extend(sources(pipeline).into_iter().map(|source| (source, node)));
            edges.extend(self.arrivals(pipeline).into_iter().map(|(target, _)| (node, target)));
        }
        for (name, webhook) in &self.config.webhooks {
            let stores =
                |(_, filter): &&(Node<'_>, &str)| subject::any_covers(&[filter], &webhook.subject);
            let target = self.targets.iter().find(stores).map(|(target, _)| *target);
            edges.insert((Node::Webhook(name), target.unwrap_or(Node::Subject(&webhook.subject))));
        }
        edges
    }

    /// The pipelines on the shortest way by which a pipeline's outputs can come back to it.
    pub fn way_back(&self, start: &'a str) -> Option<Vec<&'a str>> {
        let readers = self.readers.get_or_init(|| self.find_readers());
        let (mut ways, mut seen) = (VecDeque::from([vec![start]]), BTreeSet::new());
        while let Some(way) = ways.pop_front() {
            for &name in readers.get(way.last()?)? {
                if name == start {
                    return Some(way);
                }
                if seen.insert(name) {
                    ways.push_back([&way[..], &[name]].concat());
                }
            }
        }
        None
    }

    fn find_readers(&self) -> BTreeMap<&'a str, Vec<&'a str>> {
        let pipelines = &self.config.pipelines;
        let readers_of = |writer| {
            let arrivals = self.arrivals(writer);
            let readers = pipelines.iter().filter(|(_, reader)| reads_any(reader, &arrivals));
            readers.map(|(name, _)| &**name).collect()
        };
        pipelines.iter().map(|(name, writer)| (&**name, readers_of(writer))).collect()
    }

    /// Where a pipeline's outputs can arrive, and the subjects that they can have there.
    fn arrivals(&self, writer: &'a Pipeline) -> Vec<(Node<'a>, String)> {
        let mut arrivals = Vec::new();
        for grant in writer.allow.publish.iter().chain(&writer.allow.publish_core) {
            let before = arrivals.len();
            for (target, filter) in &self.targets {
                arrivals.extend(subject::intersection(grant, filter).map(|both| (*target, both)));
            }
            if arrivals.len() == before {
                arrivals.push((Node::Subject(grant), grant.to_string()));
            }
        }
        arrivals
    }
}

fn sources(reader: &Pipeline) -> Vec<Node<'_>> {
    match reader.mode {
        Mode::Core => reader.subjects.iter().map(|filter| Node::Subject(filter)).collect(),
        _ => vec![Node::Stream(&reader.stream)],
    }
}

fn reads_any(reader: &Pipeline, arrivals: &[(Node<'_>, String)]) -> bool {
    let sources = sources(reader);
    arrivals.iter().any(|(target, filter)| {
        sources.contains(target)
            && (reader.subjects.is_empty() || subject::any_overlap(&reader.subjects, &[filter]))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_loop_may_pass_foreign_streams_and_core_subjects_but_no_filter() {
        let config = r#"
            streams.A.subjects = ["a.>"]
            pipelines.first = { handler = "", stream = "A", subjects = ["a.in"], allow.publish = ["b.x"] }
            pipelines.second = { handler = "", stream = "B", allow.publish_core = ["live.x"] }
            pipelines.third = { handler = "", mode = "core", subjects = ["live.*"], allow.publish = ["a.*"] }
            pipelines.apart = { handler = "", stream = "A", subjects = ["a.raw"], allow.publish = ["a.done"] }"#;
        let config = Config::parse("".as_ref(), config).unwrap();
        let foreign = BTreeMap::from([("B".into(), vec!["b.>".into()])]);
        let topology = Topology::new(&config, &foreign);
        assert_eq!(topology.way_back("first").unwrap(), ["first", "second", "third"]);
        assert_eq!(topology.way_back("apart"), None);
    }
}
