//! The manual's examples. Its Rust is run by the SDK's doctests, and its shell by `make webhooks`.

use std::fs;
use std::path::{Path, PathBuf};

use caddis::config::Config;

use crate::support::*;

fn pages() -> Vec<PathBuf> {
    let docs =
        fs::read_dir(Path::new(ROOT).join("docs")).unwrap().map(|entry| entry.unwrap().path());
    docs.filter(|path| path.extension() == Some("md".as_ref()))
        .chain([Path::new(ROOT).join("README.md")])
        .collect()
}

fn configs(page: &Path) -> Vec<String> {
    let text = fs::read_to_string(page).unwrap();
    let blocks =
        text.split("```toml\n").skip(1).map(|rest| rest.split("```").next().unwrap().to_owned());
    blocks.filter(|block| !block.contains("[dependencies]")).collect()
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
            let text = fs::read_to_string(&target)
                .unwrap_or_else(|_| panic!("{link} in {}", page.display()));
            let mut headings = text.lines().filter(|line| line.starts_with('#'));
            let slug = |line: &str| {
                line.trim_start_matches(['#', ' '])
                    .to_lowercase()
                    .replace(' ', "-")
                    .replace(['`', ','], "")
            };
            assert!(
                anchor.is_empty() || headings.any(|line| slug(line) == anchor),
                "{link} in {}",
                page.display()
            );
        }
    }
}

#[test]
fn the_readmes_config_prices_an_order() {
    let rig = Rig::with_config(Version::Newest, &configs(&Path::new(ROOT).join("README.md"))[0]);
    fs::copy(guest("price"), rig.path("price.wasm")).unwrap();
    fs::copy(format!("{ROOT}/samples/orders.jsonl"), rig.path("orders.jsonl")).unwrap();
    rig.caddis("check").succeeded();
    let _host = rig.run();
    rig.caddis("publish orders.new orders.jsonl --lines").succeeded();
    rig.nats.wait_until_settled("ORDERS", "price");
    assert_eq!(
        rig.nats.read("PRICED")[0].payload,
        r#"{"id":"A-1001","total_cents":2100,"currency":"EUR"}"#
    );
    assert_eq!(rig.dead_letters(1)[0]["code"], "empty-order");
}
