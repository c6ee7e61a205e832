//! Mistakes that no single value shows.

use std::time::Duration;

use super::diagnostic::closest;
use super::{
    Config, Filter, Mistake, Mode, Order, Period, Pipeline, Retention, Size, StateSettings, Stream,
    combinations, variables,
};
use crate::model::subject;

/// The shortest age limit and duplicate window that the broker takes.
const SHORTEST_AGE: Period = Period(Duration::from_millis(100));

pub(super) fn mistakes(config: &Config) -> Vec<Mistake> {
    let mut found = variables::mistakes(config.source.text());
    found.extend(config.nats.mistakes());
    found.extend(too_short(&["dlq", "max_age"], config.dlq.max_age, SHORTEST_AGE));
    found.extend(small_budget(config));
    found.extend(super::database::mistakes(config));
    for (name, bucket) in &config.buckets {
        found.extend(too_short(&["buckets", name, "ttl"], bucket.ttl, SHORTEST_AGE));
    }
    for (name, stream) in &config.streams {
        check_stream(config, name, stream, &mut found);
    }
    found.extend(config.cron.iter().flat_map(|(name, cron)| cron.mistakes(config, name)));
    found.extend(super::webhook::mistakes(config));
    for (name, pipeline) in &config.pipelines {
        let mut check = PipelineCheck { config, name, pipeline, found: &mut found };
        check.ranges();
        check.source();
        check.keys();
        check.state();
        check.neighbours();
        check.grants();
        found.extend(combinations::mistakes(config, name, pipeline));
        found.extend(super::partitions::mistake(name, pipeline));
    }
    found
}

pub(super) fn warnings(config: &Config) -> Vec<String> {
    let mut warnings = Vec::new();
    for (name, Pipeline { limits, .. }) in &config.pipelines {
        for (article, key, value) in [
            ("an", "http_timeout", limits.http_timeout),
            ("a", "request_timeout", limits.request_timeout),
        ] {
            if config.source.states(&["pipelines", name, "limits", key]) && value > limits.timeout {
                warnings.push(format!(
                    "pipeline `{name}` has {article} {key} of {value}, but its timeout of {} ends the call \
                     first, with cause `timeout`; raise `limits.timeout`, or lower `limits.{key}`",
                    limits.timeout
                ));
            }
        }
    }
    warnings
}

/// Calls get a little over two thirds of the budget, and one call must fit with its outputs.
fn small_budget(config: &Config) -> Option<Mistake> {
    let (name, largest) =
        config.pipelines.iter().max_by_key(|(_, pipeline)| pipeline.limits.memory)?;
    let (limit, budget) = (largest.limits.memory, config.memory_budget?);
    let least = Size((limit.0 / 2 * 3 + (64 << 20)).next_multiple_of(1 << 20));
    (budget < least).then(|| {
        Mistake::new(
            &["memory_budget"],
            format!(
                "{budget} is too small for even one call of pipeline `{name}`, whose \
                 limits.memory is {limit}"
            ),
            format!(
                "write \"{}MiB\" or more; the budget must be at least 1.5 times that limit, plus \
                 64 MiB",
                least.0 >> 20
            ),
        )
    })
}

pub(super) fn too_short(key: &[&str], value: Option<Period>, least: Period) -> Option<Mistake> {
    value.filter(|value| *value < least).map(|value| {
        Mistake::new(key, format!("{value} is too short"), format!("write \"{least}\" or more"))
    })
}

/// The broker refuses a list in which two filters overlap.
fn overlapping_pair(filters: &[Filter]) -> Option<String> {
    filters.iter().enumerate().find_map(|(index, a)| {
        let b = filters[..index].iter().find(|b| subject::overlap(a, b))?;
        Some(format!("`{b}` and `{a}` overlap"))
    })
}

fn check_stream(config: &Config, name: &str, stream: &Stream, found: &mut Vec<Mistake>) {
    let key = |last| ["streams", name, last];
    let namespace = &config.namespace;
    let mut subjects = |problem: String, help: &str| {
        found.push(Mistake::new(&key("subjects"), problem, help));
    };
    if stream.subjects.is_empty() {
        subjects("the list is empty".into(), "list what the stream stores, such as [\"orders.>\"]");
    }
    if let Some(problem) = overlapping_pair(&stream.subjects) {
        subjects(problem, "keep the wider one");
    }
    let own = namespace.own_subjects();
    if let Some(own) = own.iter().find(|own| subject::any_overlap(&stream.subjects, &[own])) {
        subjects(
            format!("the stream would capture `{own}`, which Caddis needs for itself"),
            "narrow the subjects, or set another `namespace`",
        );
    }
    let mut earlier = config.streams.iter().take_while(|(other, _)| &***other != name);
    if let Some((other, _)) =
        earlier.find(|(_, s)| subject::any_overlap(&s.subjects, &stream.subjects))
    {
        subjects(
            format!("they overlap those of stream {other}"),
            "narrow one of the two, since only one stream may store a subject",
        );
    }
    if namespace.is_own_stream(name) {
        found.push(Mistake::new(
            &["streams", name],
            "Caddis makes this stream itself",
            "set its limits under [dlq], or in its pipeline's settings",
        ));
    }
    found.extend(too_short(&key("max_age"), stream.max_age, SHORTEST_AGE));
    found.extend(too_short(&key("duplicate_window"), stream.duplicate_window, SHORTEST_AGE));
    if let Some((window, age)) = stream.duplicate_window.zip(stream.max_age)
        && window > age
    {
        let problem = format!("{window} is longer than max_age");
        found.push(Mistake::new(
            &key("duplicate_window"),
            problem,
            format!("write \"{age}\" or less"),
        ));
    }
}

struct PipelineCheck<'a> {
    config: &'a Config,
    name: &'a str,
    pipeline: &'a Pipeline,
    found: &'a mut Vec<Mistake>,
}

impl PipelineCheck<'_> {
    fn at(&mut self, key: &str, problem: impl AsRef<str>, help: impl AsRef<str>) {
        let key: Vec<&str> = ["pipelines", self.name].into_iter().chain(key.split('.')).collect();
        self.found.push(Mistake::new(&key, problem.as_ref(), help.as_ref()));
    }

    fn ranges(&mut self) {
        let Pipeline { limits, retry, .. } = self.pipeline;
        if let Some(redrive) = &self.pipeline.redrive {
            if redrive.causes.is_empty() {
                self.at("redrive.causes", "the list is empty", "name a cause, or remove `redrive`");
            }
            let key = ["pipelines", self.name, "redrive", "initial_delay"];
            self.found.extend(too_short(&key, Some(redrive.initial_delay), SHORTEST_AGE));
            let longest = Period(redrive.initial_delay.0.saturating_mul(1 << (redrive.rounds - 1)));
            if self.config.dlq.max_age.is_some_and(|age| age <= longest) {
                self.at(
                    "redrive",
                    format!(
                        "its last round waits {longest}, but dlq.max_age deletes the dead letter \
                         before that"
                    ),
                    "lower `rounds` or `initial_delay`, or raise dlq.max_age",
                );
            }
        }
        let ttl = self.pipeline.dedupe.as_ref().map(|dedupe| dedupe.ttl);
        self.found.extend(too_short(&["pipelines", self.name, "dedupe", "ttl"], ttl, SHORTEST_AGE));
        for (key, value, least_ms) in [
            (&["ack_wait"][..], self.pipeline.ack_wait, 100),
            (&["limits", "timeout"], limits.timeout, 1),
            (&["limits", "http_timeout"], limits.http_timeout, 1),
            (&["limits", "request_timeout"], limits.request_timeout, 1),
        ] {
            let key = [&["pipelines", self.name], key].concat();
            self.found.extend(too_short(
                &key,
                Some(value),
                Period(Duration::from_millis(least_ms)),
            ));
        }
        if !(1 << 16..=4 << 30).contains(&limits.memory.0) {
            let problem = format!("{} is outside 64 KiB to 4 GiB", limits.memory);
            self.at("limits.memory", problem, "write a size with its unit, such as \"128MiB\"");
        }
        if !(1.0..=1000.0).contains(&retry.factor) {
            self.at(
                "retry.factor",
                "it must be from 1 to 1000",
                "2.0 doubles each delay, and 1.0 keeps it",
            );
        }
        if !(0.0..=1.0).contains(&retry.jitter) {
            self.at(
                "retry.jitter",
                "it must be from 0 to 1",
                "0.2 shortens each delay by up to 20%",
            );
        }
        if retry.initial_delay > retry.max_delay {
            let problem = format!("it is longer than max_delay, which is {}", retry.max_delay);
            self.at("retry.initial_delay", problem, "raise `max_delay` too");
        }
    }

    fn source(&mut self) {
        let Pipeline { stream: name, subjects, .. } = self.pipeline;
        if let Some(problem) = overlapping_pair(subjects) {
            self.at("subjects", problem, "keep the wider one");
        }
        if self.pipeline.mode == Mode::Core {
            let own = self.config.namespace.own_subjects();
            if subjects.is_empty() {
                self.at("mode", "mode = \"core\" needs `subjects` to listen on", "add them");
            } else if subject::any_overlap(subjects, &own)
                || subject::any_overlap(subjects, &["_INBOX.>", "$JS.>"])
            {
                self.at(
                    "subjects",
                    "they also match subjects that NATS or Caddis uses for itself",
                    "begin each with a token of your own, not with a wildcard",
                );
            }
        } else if name.is_empty() {
            self.at(
                "stream",
                "the key `stream` is missing",
                "add a line `stream = \"NAME\"` to this table",
            );
        }
        let Some(stream) = self.config.streams.get(name) else {
            if let Some(meant) = self.config.streams.keys().find(|s| s.eq_ignore_ascii_case(name)) {
                self.at(
                    "stream",
                    "stream names are case-sensitive",
                    format!("did you mean `{meant}`?"),
                );
            }
            return;
        };
        for filter in subjects.iter().filter(|f| !subject::any_overlap(&stream.subjects, &[f])) {
            let stored: Vec<&str> = stream.subjects.iter().map(|subject| &**subject).collect();
            let problem = format!("stream {name} stores nothing on `{filter}`");
            self.at("subjects", problem, format!("its subjects are: {}", stored.join(", ")));
        }
    }

    fn keys(&mut self) {
        let declared = self.config.streams.get(&self.pipeline.stream);
        let stored = declared.map_or(vec![">"], |it| it.subjects.iter().map(|s| &**s).collect());
        for (setting, problem) in self.pipeline.keys_beyond(&stored) {
            self.at(setting, problem, "correct the number; the subject's tokens count from 1");
        }
    }

    fn state(&mut self) {
        let Some(state) = self.pipeline.state else { return };
        let example = "order = { key = \"json:/account\" }";
        match self.pipeline.order {
            Some(Order::By(_)) => {}
            Some(Order::Strict) => self.at(
                "state",
                "state is kept for each order key, and order = \"strict\" has none",
                format!("replace it with a key, such as `{example}`"),
            ),
            None => self.at(
                "state",
                "state is kept for each order key, and this pipeline has none",
                format!("add a line such as `{example}`"),
            ),
        }
        if state.max_value > StateSettings::LARGEST_VALUE {
            self.at(
                "state.max_value",
                format!("{} is over {}", state.max_value, StateSettings::LARGEST_VALUE),
                "write \"8MiB\" or less, and spread a larger value over several keys",
            );
        }
        if let Some(most) = state.max_bytes.filter(|most| *most < state.max_value) {
            self.at(
                "state.max_bytes",
                format!("{most} has no room for one value of {}", state.max_value),
                "write a size with its unit, such as \"1GiB\", or lower `max_value`",
            );
        }
        self.found.extend(too_short(
            &["pipelines", self.name, "state", "ttl"],
            state.ttl,
            SHORTEST_AGE,
        ));
    }

    fn neighbours(&mut self) {
        let (name, this) = (self.name, self.pipeline);
        let stream = &this.stream;
        let is_queue =
            self.config.streams.get(stream).and_then(|s| s.retention) == Some(Retention::Workqueue);
        let earlier = self.config.pipelines.iter().take_while(|(other, _)| &***other != name);
        for (other, that) in earlier.filter(|(_, that)| that.stream == *stream) {
            let consumer = this.consumer(name);
            let both = format!("pipelines `{other}` and `{name}` both");
            let whole = this.subjects.is_empty() || that.subjects.is_empty();
            let shares = if this.mode == Mode::Core {
                subject::any_overlap(&this.subjects, &that.subjects)
            } else {
                true
            };
            if shares && that.consumer(other) == consumer {
                self.at(
                    "consumer",
                    format!(
                        "{both} use consumer `{consumer}`, and would take each other's messages"
                    ),
                    "give each its own `consumer`",
                );
            } else if is_queue && (whole || subject::any_overlap(&this.subjects, &that.subjects)) {
                self.at(
                    "subjects",
                    format!("{both} read the same subjects of work queue {stream}, which gives a message to one reader"),
                    "give them separate `subjects`, or use retention = \"interest\"",
                );
            }
        }
    }

    fn grants(&mut self) {
        let allow = &self.pipeline.allow;
        let own = self.config.reserved_subjects();
        for (key, grants) in [
            ("allow.publish", &allow.publish),
            ("allow.publish_core", &allow.publish_core),
            ("allow.request", &allow.request),
        ] {
            for grant in grants.iter().filter(|grant| subject::is_reserved(grant, &own)) {
                self.at(
                    key,
                    format!("`{grant}` belongs to NATS or to Caddis, so no handler may use it"),
                    "remove it",
                );
            }
        }
        for barred in self.config.barred_requests(self.pipeline) {
            for grant in allow.request.iter().filter(|it| subject::covers(&barred.filter, it)) {
                let problem = format!("no request on `{grant}` can be sent: {}", barred.reason);
                self.at("allow.request", problem, "remove it");
            }
        }
        let namespace = &self.config.namespace;
        let is_own = |bucket: &str| {
            bucket == namespace.control_bucket() || bucket.starts_with(&namespace.dedupe_bucket(""))
        };
        for bucket in allow.kv.iter().filter(|bucket| is_own(bucket)) {
            self.at(
                "allow.kv",
                format!("bucket `{bucket}` belongs to Caddis"),
                "choose another name",
            );
        }
        let declared: Vec<&str> = self.config.buckets.keys().map(|name| &**name).collect();
        for bucket in allow.kv.iter().filter(|bucket| !declared.contains(&bucket.as_ref())) {
            let add = format!("add a table [buckets.{bucket}], even if the bucket exists already");
            let help = closest(bucket, &declared)
                .map_or(add.clone(), |meant| format!("did you mean `{meant}`? If not, {add}"));
            self.at("allow.kv", format!("bucket `{bucket}` is not declared"), help);
        }
    }
}
