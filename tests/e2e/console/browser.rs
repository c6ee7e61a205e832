//! Headless Chromium, through chromedriver.

use std::process::Command;

use fantoccini::elements::Element;
use fantoccini::wd::WebDriverCompatibleCommand;
use fantoccini::{ClientBuilder, Locator};
use hyper_util::client::legacy::connect::HttpConnector;
use serde_json::{Value, json};
use url::Url;

use super::TOKEN;
use crate::support::*;

/// The controls that are under 44 pixels wide or high.
const TOO_SMALL: &str = "[...document.querySelectorAll(
        'button, .button, summary, select, input:not([type=checkbox]), label:has([type=checkbox]), nav a, tbody th a')]
    .filter((it) => it.checkVisibility() && Math.min(it.offsetWidth, it.offsetHeight) < 44)
    .map((it) => it.outerHTML)";

pub const DESKTOP: u64 = 1280;
pub const PHONE: u64 = 375;

pub struct Browser {
    client: fantoccini::Client,
    origin: String,
    width: u64,
    _driver: (Process, Port),
}

/// One of chromedriver's own calls, with its path and its body.
#[derive(Debug)]
struct Extra(&'static str, Value);

impl WebDriverCompatibleCommand for Extra {
    fn endpoint(&self, base: &Url, session: Option<&str>) -> Result<Url, url::ParseError> {
        base.join(&format!("session/{}/{}", session.unwrap(), self.0))
    }

    fn method_and_body(&self, _: &Url) -> (http::Method, Option<String>) {
        (http::Method::POST, Some(self.1.to_string()))
    }
}

impl Browser {
    pub fn start(site: &Port) -> Self {
        Self::at(format!("http://127.0.0.1:{}", site.number), DESKTOP)
    }

    pub fn signed_in(site: &Port, path: &str, width: u64) -> Self {
        let browser = Self::at(format!("http://127.0.0.1:{}", site.number), width);
        browser.open(path);
        browser.sign_in();
        browser
    }

    pub fn sign_in(&self) {
        self.fill("[name=token]", &format!("{TOKEN}\n"));
        self.wait_for(".top", "Sign out");
    }

    pub fn at(origin: String, width: u64) -> Self {
        let port = Port::reserve();
        let program = std::env::var("CHROMEDRIVER").unwrap_or("chromedriver".into());
        assert!(
            Command::new(&program).arg("--version").output().is_ok(),
            "install Chromium and chromedriver, or set CHROMEDRIVER"
        );
        let driver = Process::spawn(Command::new(program).arg(format!("--port={}", port.number)));
        driver.wait_for_log("started successfully");
        let mut flags = vec![
            "--headless",
            "--disable-gpu",
            "--disable-quic",
            "--no-first-run",
            "--disable-background-networking",
            "--disable-component-update",
            "--disable-sync",
            "--disable-dev-shm-usage",
            "--hide-scrollbars",
            // So that Back fetches a page again, as it does whenever that cache has let go of it.
            "--disable-features=BackForwardCache",
            "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        ];
        // Chromium does not start as root with its sandbox.
        flags.extend(rustix::process::geteuid().is_root().then_some("--no-sandbox"));
        let wanted = json!({ "acceptInsecureCerts": true, "goog:chromeOptions": { "args": flags }, "goog:loggingPrefs": { "browser": "ALL" } });
        let mut builder = ClientBuilder::new(HttpConnector::new());
        builder.capabilities(wanted.as_object().unwrap().clone());
        let client = RUNTIME
            .block_on(builder.connect(&format!("http://127.0.0.1:{}", port.number)))
            .unwrap();
        let browser = Self { client, origin, width, _driver: (driver, port) };
        browser.look_like(width, 860, "light");
        browser
    }

    pub fn devtools(&self, command: &str, parameters: Value) -> Value {
        RUNTIME
            .block_on(self.client.issue_cmd(Extra(
                "goog/cdp/execute",
                json!({ "cmd": command, "params": parameters }),
            )))
            .unwrap()
    }

    fn look_like(&self, width: u64, height: u64, scheme: &str) {
        let screen =
            json!({ "width": width, "height": height, "deviceScaleFactor": 1, "mobile": false });
        self.devtools("Emulation.setDeviceMetricsOverride", screen);
        self.devtools(
            "Emulation.setEmulatedMedia",
            json!({ "features": [{ "name": "prefers-color-scheme", "value": scheme }] }),
        );
    }

    pub fn open(&self, path: &str) {
        RUNTIME.block_on(self.client.goto(&format!("{}{path}", self.origin))).unwrap();
    }

    pub fn evaluate(&self, expression: &str) -> Value {
        RUNTIME
            .block_on(self.client.execute(&format!("return {expression}"), Vec::new()))
            .unwrap_or_default()
    }

    #[track_caller]
    fn find(&self, locator: Locator<'_>) -> Element {
        wait_for(&format!("{locator:?}"), || RUNTIME.block_on(self.client.find(locator)).ok())
    }

    /// The exact text of the first element that matches.
    pub fn text(&self, selector: &str) -> String {
        self.evaluate(&format!("document.querySelector({selector:?})?.textContent"))
            .as_str()
            .unwrap_or_default()
            .into()
    }

    #[track_caller]
    pub fn wait_for(&self, selector: &str, part: &str) {
        wait_until(&format!("{part:?} in {selector}"), || self.text(selector).contains(part));
    }

    /// Clicks the link or button of the page's content whose text begins so.
    #[track_caller]
    pub fn press(&self, label: &str) {
        let path = format!(
            "//main//*[self::a or self::button][starts-with(normalize-space(), '{label}')]"
        );
        self.click_on(Locator::XPath(&path));
    }

    #[track_caller]
    pub fn click(&self, selector: &str) {
        self.click_on(Locator::Css(selector));
    }

    /// A live page may replace an element between the search and the click.
    #[track_caller]
    fn click_on(&self, locator: Locator<'_>) {
        wait_until("a click", || match RUNTIME.block_on(self.find(locator).click()) {
            Err(error) if error.is_stale_element_reference() => false,
            clicked => clicked.map(|()| true).unwrap(),
        });
    }

    /// The second click comes while the first one's request is on its way, unless the answer is quicker.
    #[track_caller]
    pub fn double_click(&self, selector: &str) {
        self.wait_until_loaded();
        self.evaluate(&format!(
            "[0, 20].forEach((delay) => setTimeout(() => document.querySelector({selector:?}).click(), delay))"
        ));
    }

    /// The second half of a double click whose first half opened this page.
    pub fn end_double_click(&self, selector: &str) {
        self.wait_until_loaded();
        let place =
            self.evaluate(&format!("document.querySelector({selector:?}).getBoundingClientRect()"));
        let [x, y] = ["x", "y"].map(|axis| place[axis].as_f64().unwrap() + 10.0);
        for kind in ["mousePressed", "mouseReleased"] {
            let event = json!({ "type": kind, "x": x, "y": y, "button": "left", "clickCount": 2 });
            self.devtools("Input.dispatchMouseEvent", event);
        }
    }

    /// The script runs only after the page's text is there.
    #[track_caller]
    fn wait_until_loaded(&self) {
        wait_until("the page", || self.evaluate("document.readyState") == "complete");
    }

    pub fn back(&self) {
        RUNTIME.block_on(self.client.back()).unwrap();
    }

    #[track_caller]
    pub fn wait_for_address(&self, address: &str) {
        wait_until(address, || {
            self.evaluate(
                "document.readyState == 'complete' && location.pathname + location.search",
            ) == address
        });
    }

    /// Sends keys to whatever has the focus.
    pub fn keys(&self, keys: &str) {
        let send = || async { self.client.active_element().await?.send_keys(keys).await };
        wait_until("the keys", || match RUNTIME.block_on(send()) {
            Err(error) if error.is_stale_element_reference() => false,
            sent => sent.map(|()| true).unwrap(),
        });
    }

    /// Unlike [`Self::keys`], this works whatever has the focus.
    pub fn press_enter(&self) {
        for kind in ["keyDown", "keyUp"] {
            let key =
                json!({ "type": kind, "key": "Enter", "windowsVirtualKeyCode": 13, "text": "\r" });
            self.devtools("Input.dispatchKeyEvent", key);
        }
    }

    /// Presses Tab until the focus is on a control with this text, and then Enter.
    #[track_caller]
    pub fn tab_to(&self, label: &str) {
        let is_there = |_| {
            self.keys("\u{e004}");
            self.evaluate("document.activeElement.textContent.trim()") == label
        };
        assert!((0..60).any(is_there), "the keyboard does not reach {label}");
        self.keys("\u{e007}");
    }

    #[track_caller]
    pub fn fill(&self, selector: &str, text: &str) {
        let field = self.find(Locator::Css(selector));
        RUNTIME.block_on(async { field.clear().await.and(field.send_keys(text).await) }).unwrap();
    }

    /// Checks that the page fits a wide and a narrow screen, and that a finger can hit its controls.
    /// Saves a picture of each look in the build folder's `tmp/screenshots`.
    pub fn inspect(&self, name: &str) {
        let folder = format!("{SCRATCH}/screenshots");
        std::fs::create_dir_all(&folder).unwrap();
        let mut backgrounds = Vec::new();
        for (look, width, scheme) in
            [("narrow", PHONE, "light"), ("dark", DESKTOP, "dark"), ("light", DESKTOP, "light")]
        {
            self.look_like(width, 600, scheme);
            let size = self.evaluate(
                "[document.documentElement.scrollWidth, document.documentElement.scrollHeight]",
            );
            self.look_like(width, size[1].as_u64().unwrap().min(2_400), scheme);
            std::fs::write(
                format!("{folder}/{name}-{look}.png"),
                RUNTIME.block_on(self.client.screenshot()).unwrap(),
            )
            .unwrap();
            assert_eq!(size[0], width, "{name} overflows when {look}");
            if width == PHONE {
                assert_eq!(self.evaluate(TOO_SMALL), json!([]), "on {name}");
            }
            backgrounds.push(self.evaluate("getComputedStyle(document.body).backgroundColor"));
        }
        assert_ne!(backgrounds[1], backgrounds[2]);
        self.look_like(self.width, 860, "light");
    }

    /// Script errors, and whatever the content security policy had to block.
    pub fn complaints(&self) -> Vec<Value> {
        let log = RUNTIME
            .block_on(self.client.issue_cmd(Extra("se/log", json!({ "type": "browser" }))))
            .unwrap();
        log.as_array()
            .unwrap()
            .iter()
            .filter(|entry| entry["level"] == "SEVERE" && entry["source"] != "network")
            .cloned()
            .collect()
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!(
                "--- the page at {}\n{:.2000}",
                self.evaluate("location.href"),
                self.text("body")
            );
        }
        RUNTIME.block_on(self.client.clone().close()).ok();
    }
}
