//! Builds when a source changes, and asks for a reload when the config or a handler does.
//!
//! It polls, which also works in containers and on shared folders, where no events come.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use tokio::sync::Notify;
use tokio::time::sleep;
use walkdir::{DirEntry, WalkDir};

use crate::cli::build::build;
use crate::config::{Config, Dev};

const LOOK_EVERY: Duration = Duration::from_millis(100);
const MAX_FILES: usize = 20_000;
/// What builds and tests leave among the sources.
const LITTER: [&str; 3] = ["target", "node_modules", "__pycache__"];

type Stamps = Vec<(PathBuf, u64, Option<SystemTime>)>;

pub struct Watcher {
    /// The last one that was valid.
    config: Config,
    built: (Option<Dev>, Stamps),
    is_build_broken: bool,
    loaded: Stamps,
}

impl Watcher {
    pub fn new(config: Config) -> Self {
        Self { config, built: Default::default(), is_build_broken: false, loaded: Vec::new() }
    }

    pub async fn build_until_it_works(&mut self) {
        while self.config.dev.is_some() && !self.build("fix it, and save the file").await {
            while self.sources() == self.built {
                sleep(LOOK_EVERY).await;
                self.reread();
            }
        }
        self.loaded = self.products();
    }

    /// Never returns.
    pub async fn watch(mut self, reload: Arc<Notify>) {
        let mut seen = Default::default();
        loop {
            sleep(LOOK_EVERY).await;
            let before = std::mem::replace(&mut seen, (self.sources(), self.products()));
            // An editor or a compiler may still be writing.
            if seen != before {
                continue;
            }
            if seen.0 != self.built {
                // A build that has ended is writing nothing more.
                if !self.build("the old version keeps running").await
                    || self.sources() != self.built
                {
                    continue;
                }
            }
            if self.products() != self.loaded {
                self.reread();
                self.loaded = self.products();
                if self.is_build_broken && self.config.dev.is_some() {
                    tracing::warn!("the last build failed, so this reload keeps the old handler");
                }
                reload.notify_one();
            }
        }
    }

    fn reread(&mut self) {
        if let Ok(config) = Config::load(self.config.path()) {
            self.config = config;
        }
    }

    async fn build(&mut self, otherwise: &str) -> bool {
        self.built = self.sources();
        let built = build(&self.config).await;
        self.is_build_broken =
            built.inspect_err(|error| tracing::error!("{error:#}; {otherwise}")).is_err();
        !self.is_build_broken
    }

    fn handlers(&self) -> impl Iterator<Item = PathBuf> {
        self.config.pipelines.values().filter_map(|pipeline| self.config.handler_file(pipeline))
    }

    fn products(&self) -> Stamps {
        self.handlers().chain([self.config.path().to_owned()]).filter_map(stamp).collect()
    }

    fn sources(&self) -> (Option<Dev>, Stamps) {
        let is_source = |entry: &DirEntry| {
            let name = entry.file_name().to_string_lossy();
            let is_litter =
                name.starts_with('.') || name.ends_with('~') || LITTER.contains(&&*name);
            entry.depth() == 0
                || !(is_litter || Path::new(&*name).extension() == Some("wasm".as_ref()))
        };
        let roots = self.config.dev.iter().flat_map(|dev| &dev.watch);
        let entries = roots.flat_map(|root| {
            // `*.go` stands for every such file in and below its folder.
            let ending = root.extension().filter(|_| root.file_stem() == Some("*".as_ref()));
            let start = if ending.is_some() { root.with_file_name(".") } else { root.clone() };
            WalkDir::new(self.config.locate(&start))
                .sort_by_file_name()
                .into_iter()
                .filter_entry(is_source)
                .flatten()
                .take(MAX_FILES)
                .filter(move |entry| ending.is_none() || entry.path().extension() == ending)
        });
        let files = entries.take(MAX_FILES).filter_map(|entry| stamp(entry.into_path()));
        (self.config.dev.clone(), files.collect())
    }
}

fn stamp(path: PathBuf) -> Option<(PathBuf, u64, Option<SystemTime>)> {
    let file = path.metadata().ok().filter(|file| file.is_file())?;
    Some((path, file.len(), file.modified().ok()))
}
