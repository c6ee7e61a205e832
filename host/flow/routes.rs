//! What is known of the streams that store a pipeline's outputs.

use std::collections::{BTreeMap, BTreeSet};

use super::Settings;
use crate::model::{Blocker, Keeper, SizeLimits, Write, WriteId, subject};

/// Tells a stream that is away from a subject that no stream was ever meant to store.
#[derive(Default)]
pub struct Routes {
    /// The subjects of every stream that was declared or seen.
    filters: Vec<String>,
    /// Subjects outside those on which a stream has confirmed a write.
    confirmed: BTreeSet<String>,
    /// The filters of every consumer that was seen on an interest stream behind the grants.
    pub once_read: Vec<String>,
    /// Writes that found no stream, by the subject that is being looked up.
    pub in_question: BTreeMap<String, Vec<(WriteId, Blocker)>>,
    /// The host's own, where that is known.
    pub domain: Option<String>,
    /// The names and subjects of its streams behind the grants, as last seen.
    streams: Vec<(String, Vec<String>)>,
    /// The prefix and the name of each stream that holds records or timers.
    own: Vec<(String, String)>,
    /// Writes that a stream has confirmed which is not theirs.
    pub stored_elsewhere: BTreeMap<WriteId, Keeper>,
}

impl Routes {
    pub const MAX_REMEMBERED: usize = 1_000;

    pub fn new(settings: &Settings) -> Self {
        let (mut routes, Settings { namespace, name, pipeline, .. }) = (Self::default(), settings);
        if pipeline.has_records() {
            routes.own.push((namespace.state_subject(name, ""), namespace.state_stream(name)));
        }
        if pipeline.timers.is_some() {
            routes.own.push((namespace.timer_subject(name, ""), namespace.timer_stream(name)));
        }
        routes.learn(&settings.declared_subjects, settings);
        routes
    }

    /// The stream for a write that is a record or a timer.
    pub fn own_stream(&self, write: &Write) -> Option<&str> {
        let mut own = self.own.iter().filter(|_| write.stamp.is_none());
        own.find(|(prefix, _)| write.subject.starts_with(prefix)).map(|(_, stream)| &**stream)
    }

    pub fn learn(&mut self, stored: &[String], settings: &Settings) {
        for filter in stored {
            if self.filters.len() < Self::MAX_REMEMBERED
                && subject::any_overlap(&[filter], &settings.pipeline.allow.publish)
                && !subject::any_covers(&self.filters, filter)
            {
                self.filters.push(filter.clone());
            }
        }
    }

    pub fn learn_readers(&mut self, sizes: &SizeLimits) {
        for filter in sizes.streams.iter().filter_map(|it| it.read.as_ref()).flatten() {
            if self.once_read.len() < Self::MAX_REMEMBERED
                && !subject::any_covers(&self.once_read, filter)
            {
                self.once_read.push(filter.clone());
            }
        }
    }

    pub fn follow(
        &mut self,
        domain: Option<String>,
        streams: Option<Vec<(String, Vec<String>)>>,
        settings: &Settings,
    ) {
        self.domain = domain;
        if let Some(streams) = streams {
            streams.iter().for_each(|(_, subjects)| self.learn(subjects, settings));
            self.streams = streams;
        }
    }

    /// An output may be meant for another domain, but only if the host's own has no stream for it.
    pub fn expects(&self, keeper: &Keeper, subject: &str) -> bool {
        if !keeper.is_in(self.domain.as_deref()) {
            return !subject::any_covers(&self.filters, subject);
        }
        self.streams.iter().any(|(name, _)| keeper.is_named(name))
            || !self.streams.iter().any(|(_, subjects)| subject::any_covers(subjects, subject))
    }

    pub fn knows(&self, subject: &str) -> bool {
        subject::any_covers(&self.filters, subject) || self.confirmed.contains(subject)
    }

    pub fn confirm(&mut self, subject: &str) {
        if self.confirmed.len() < Self::MAX_REMEMBERED && !self.knows(subject) {
            self.confirmed.insert(subject.into());
        }
    }
}
