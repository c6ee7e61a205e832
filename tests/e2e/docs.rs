//! The manual's examples. `tests/manual` runs its Rust, and `authoring` its tutorials.

use std::fs;
use std::path::{Path, PathBuf};

use caddis::config::{Config, Mode};
use serde_json::json;

use crate::support::*;

pub fn pages() -> Vec<PathBuf> {
    let docs =
        fs::read_dir(Path::new(ROOT).join("docs")).unwrap().map(|entry| entry.unwrap().path());
    docs.filter(|path| path.extension() == Some("md".as_ref()))
        .chain(["README.md", "CHANGELOG.md", "CONTRIBUTING.md"].map(|it| Path::new(ROOT).join(it)))
        .collect()
}

pub fn blocks(page: &Path, language: &str) -> Vec<String> {
    let (text, fence) = (fs::read_to_string(page).unwrap(), format!("```{language}\n"));
    text.split(&fence).skip(1).map(|rest| rest.split("```").next().unwrap().to_owned()).collect()
}

pub fn configs(page: &Path) -> Vec<String> {
    blocks(page, "toml").into_iter().filter(|block| !block.contains("[[case]]")).collect()
}

#[test]
fn every_config_in_the_manual_is_valid() {
    let mut count = 0;
    for page in pages() {
        for config in configs(&page) {
            Config::parse(&page, &config).unwrap_or_else(|error| panic!("{error}"));
            count += 1;
        }
    }
    assert!(count >= 4);
}

#[test]
fn every_link_in_the_manual_leads_somewhere() {
    for page in pages() {
        for link in fs::read_to_string(&page)
            .unwrap()
            .split("](")
            .skip(1)
            .map(|rest| rest.split(')').next().unwrap())
        {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            let bytes =
                fs::read(&target).unwrap_or_else(|_| panic!("{link} in {}", page.display()));
            let text = String::from_utf8_lossy(&bytes);
            let mut headings = text.lines().filter(|line| line.starts_with('#'));
            let slug = |line: &str| {
                line.trim_start_matches(['#', ' '])
                    .to_lowercase()
                    .replace(' ', "-")
                    .replace(['`', ',', '[', ']'], "")
            };
            assert!(
                anchor.is_empty() || headings.any(|line| slug(line) == anchor),
                "{link} in {}",
                page.display()
            );
        }
    }
}

/// The unruly guest stands in for each handler.
#[test]
fn every_recipe_of_the_cookbook_handles_a_message() {
    let recipes = configs(&Path::new(ROOT).join("docs/patterns.md"));
    assert!(!recipes.is_empty());
    for recipe in recipes {
        let (config, rig) = (
            Config::parse(Path::new(""), &recipe).unwrap(),
            Rig::with_config(Version::Newest, &recipe),
        );
        config.pipelines.values().for_each(|pipeline| {
            _ = fs::copy(
                guest("unruly"),
                rig.path(pipeline.handler.as_ref().unwrap().to_str().unwrap()),
            )
            .unwrap()
        });
        let pipeline = config.pipelines.values().next().unwrap();
        if pipeline.mode == Mode::Adopt {
            rig.nats.create_stream(json!({ "name": "ORDERS", "subjects": ["orders.>"] }));
            rig.nats.put_consumer(
                "ORDERS",
                json!({ "durable_name": "billing-worker", "ack_policy": "explicit" }),
            );
        }
        rig.caddis("check").succeeded();
        let host = rig.run();
        wait_until("it to run", || {
            rig.caddis("status --json").json().iter().all(|status| status["state"] == "running")
        });
        let root = if pipeline.mode == Mode::Core {
            "quotes".into()
        } else {
            pipeline.stream.to_lowercase()
        };
        rig.caddis_with_input(&format!("publish {root}.a"), b"mark").succeeded();
        wait_until("each pipeline to handle it", || host.marks().len() == config.pipelines.len());
    }
}

/// Its handler is compiled as a doctest, and the unruly guest stands in for it here.
#[test]
fn the_readmes_config_stores_what_its_handler_publishes() {
    let readme = Path::new(ROOT).join("README.md");
    let rig = Rig::with_config(Version::Newest, &configs(&readme)[0]);
    fs::copy(guest("unruly"), rig.path("sum.wasm")).unwrap();
    rig.caddis("check").succeeded();
    let _host = rig.run();
    let text = fs::read_to_string(readme).unwrap();
    let subject = text.split_once("Output::json(\"").unwrap().1.split('"').next().unwrap();
    rig.nats.publish("baskets.new", format!("output {subject}"));
    rig.nats.wait_for_count("TOTALS", 1);
}
