use rustix::process::Signal;

use super::{BEARER, Site, TOKEN, attribute};
use crate::support::*;

const PAGES: [&str; 8] = [
    "/",
    "/pipelines/p",
    "/letters",
    "/letters/1",
    "/letters/1/payload",
    "/letters/1/json",
    "/letters/1/edit",
    "/letters/confirm?action=drop&seq=1",
];
const CHANGES: [&str; 3] =
    ["/pipelines/p/pause", "/letters/confirm?action=drop&seq=1", "/letters/1/edit"];

#[test]
fn every_page_needs_the_token_which_is_never_logged() {
    let site = Site::with_letters(1);
    let cookie = site.sign_in();
    let altered = cookie.clone() + "0";
    for path in PAGES {
        for headers in [&[][..], &["Authorization: Bearer correct-horse"], &[&altered]] {
            let reply = site.send(&format!("GET {path}"), headers, "");
            assert_eq!(reply.status, 401, "{path}");
            assert_eq!(attribute(&reply.text(), "name=\"next\" value=\""), path);
        }
        for header in [BEARER, &cookie] {
            let reply = site.send(&format!("GET {path}"), &[header], "");
            assert_eq!(reply.status, 200, "{path}");
            assert_has(
                reply.header("content-security-policy"),
                "default-src 'none'; script-src 'self';",
            );
            assert_lacks(reply.text(), TOKEN);
        }
    }
    assert_eq!(site.send("POST /sign-in", &[], "token=wrong").status, 401);
    assert_eq!(site.send(&format!("GET /sign-in?token={TOKEN}"), &[], "").status, 401);
    assert_eq!(site.send("GET /metrics", &[], "").status, 200);
    assert_has(site.host.log(), "refused a wrong token");
    assert_lacks(site.host.log(), "correct-horse");
}

#[test]
fn guesses_are_throttled_in_every_form_and_lock_out_no_session() {
    let site = Site::with_letters(0);
    let cookie = site.sign_in();
    let forged = cookie.clone() + "0";
    assert_has(site.send("GET /", &[&forged], "").header("set-cookie"), "Max-Age=0");
    let guesses: [&dyn Fn() -> Reply; 3] = [
        &|| site.send("GET /", &[&forged], ""),
        &|| site.send("GET /", &["Authorization: Bearer wrong"], ""),
        &|| site.send("POST /sign-in", &[], "token=wrong"),
    ];
    for guess in guesses {
        let refusal = (0..200).map(|_| guess()).find(|reply| reply.status != 401).unwrap();
        assert_eq!((refusal.status, refusal.header("retry-after")), (429, "3"));
    }
    // The right token must not stand out among them.
    wait_until("the token to be refused too", || {
        guesses[1]().status == 429 && site.get("/").status == 429
    });
    assert_eq!(site.send("GET /", &[&cookie], "").status, 200);
    wait_until("the throttle to ease", || site.get("/").status == 200);
}

#[test]
fn a_session_that_has_signed_out_is_refused_on_every_host() {
    let mut site = Site::with_letters(0);
    let [first, second, third] = [(); 3].map(|()| site.sign_in());
    let sign_out = |site: &Site, cookie: &str| {
        let question = site.send("GET /sign-out", &[cookie], "").text();
        let proof = attribute(&question, "name=\"proof\" value=\"");
        site.send("POST /sign-out", &[cookie], &format!("proof={proof}"))
    };
    let status = |site: &Site, cookie: &str| site.send("GET /", &[cookie], "").status;
    let foreign = site.send("POST /sign-out", &[&first, "Sec-Fetch-Site: same-site"], "");
    assert_eq!((foreign.status, status(&site, &first)), (403, 200));
    // A tab from before the latest sign-in has no proof that still holds, and is asked again.
    let stale = site.send("POST /sign-out", &[&first], "proof=old");
    assert_eq!((stale.status, status(&site, &first)), (403, 200));
    assert_has(stale.text(), "href=\"/sign-out\"");
    assert_lacks(site.send("POST /sign-out", &[], "").head, "set-cookie");
    let next = sign_out(&site, &first).header("location").to_owned();
    assert_has(site.send(&format!("GET {next}"), &[], "").text(), "You are signed out.");
    assert_has(site.send("POST /sign-out", &[&first], "").text(), "You are signed out.");
    assert_eq!([&first, &second].map(|cookie| status(&site, cookie)), [401, 200]);

    site.rig.server.stop();
    assert_has(sign_out(&site, &second).text(), "signed out on this host");
    assert_eq!([&second, &third].map(|cookie| status(&site, cookie)), [401, 200]);
    site.rig.server.resume();
    let nats = Client::connect(&site.rig.server.url());
    wait_until("the broker to have both", || {
        nats.stream("KV_caddis_control")["state"]["last_seq"].as_u64() >= Some(3)
    });

    // A new host knows only what the broker tells it.
    site.host.stop();
    site.host = site.rig.run();
    assert_eq!([&first, &second, &third].map(|cookie| status(&site, cookie)), [401, 401, 200]);
}

#[test]
fn a_change_needs_a_post_that_another_site_cannot_make() {
    let site = Site::with_letters(1);
    let cookie = site.sign_in();
    let proof =
        attribute(&site.send("GET /pipelines/p", &[&cookie], "").text(), "name=\"proof\" value=\"");
    let form = format!("payload=ok&proof={proof}");
    for path in CHANGES {
        let post =
            |headers: &[&str], body: &str| site.send(&format!("POST {path}"), headers, body).status;
        assert_eq!(post(&[], &form), 401);
        assert_eq!(post(&[&cookie], "payload=ok"), 403);
        assert_eq!(post(&[&cookie], &(form.clone() + "0")), 403);
        assert_eq!(post(&[&cookie, "Sec-Fetch-Site: same-site"], &form), 403);
        assert_eq!(post(&[BEARER, "Sec-Fetch-Site: cross-site"], &form), 403);
        site.send(&format!("GET {path}"), &[&cookie], "");
    }
    let status = site.rig.status("p");
    assert!(status["state"] == "running" && status["dead"] == 1, "{status}");
    assert_eq!(site.send("POST /pipelines/p/pause", &[&cookie], &form).status, 303);
    assert_eq!(site.rig.status("p")["state"], "paused");
    assert_has(site.host.log(), "console: pause peer=127.0.0.1:");
}

#[test]
fn requests_are_bounded_and_bad_ones_are_explained() {
    let site = Site::with_letters(1);
    assert_eq!(
        site.send("POST /letters/1/edit", &[BEARER], &"x".repeat((7 << 20) + 1)).status,
        413
    );
    assert_eq!(site.send("POST /sign-in", &[], &"x".repeat((64 << 10) + 1)).status, 413);
    for (path, status, part) in [
        ("/nowhere", 404, "no such page"),
        ("/pipelines/q", 404, "No host has such a pipeline"),
        ("/letters/99", 404, "no dead letter 99"),
        ("/letters/x", 404, "not a letter"),
        ("/letters?since=soon", 400, "Since: write how long ago"),
        ("/letters?from=x", 400, "malformed"),
        ("/letters/confirm?action=drop", 400, "Select from 1"),
        ("/jobs/0", 404, "does not know"),
    ] {
        let reply = site.get(path);
        assert_eq!(reply.status, status, "{path}");
        assert_has(reply.text(), part);
    }
    // A request that never ends is cut off.
    let mut idle = std::net::TcpStream::connect(("127.0.0.1", site.port.number)).unwrap();
    idle.set_read_timeout(Some(std::time::Duration::from_secs(60))).unwrap();
    assert_eq!(std::io::Read::read(&mut idle, &mut [0]).unwrap(), 0);
}

#[test]
fn a_reload_changes_the_token_or_takes_the_console_away() {
    let site = Site::with_letters(1);
    let (cookie, config) =
        (site.sign_in(), std::fs::read_to_string(site.rig.path("config.toml")).unwrap());
    for (token, status) in [("token = \"another-token-of-some-length\"", 401), ("", 404)] {
        site.rig.write("config.toml", config.replace("token.env = \"TOKEN\"", token));
        site.host.signal(Signal::HUP);
        wait_until("the reload", || site.get("/").status == status);
        assert_eq!(site.send("GET /", &[&cookie], "").status, status);
    }
    for path in PAGES.iter().chain(&["/sign-in", "/assets/console.js"]) {
        assert_eq!(
            site.send(&format!("GET {path}"), &["Authorization: Bearer "], "").status,
            404,
            "{path}"
        );
    }
    assert_eq!(site.send("GET /healthz", &[], "").status, 200);
}

#[test]
fn dev_prints_a_link_that_signs_in() {
    let project = Project::new(&pipeline("p", ""))
        .with("NATS_SERVER", Version::Newest.program().to_str().unwrap());
    let mut dev = project.spawn("dev");
    dev.wait_for_log("ready;");
    let log = dev.log();
    let (port, path) = log
        .split_once("console: http://127.0.0.1:")
        .unwrap()
        .1
        .lines()
        .next()
        .unwrap()
        .split_once('/')
        .unwrap();
    let get = |path: &str, headers: &[&str]| {
        request(port.parse().unwrap(), &format!("GET /{path}"), headers, "").unwrap()
    };
    assert_eq!((get("", &[]).status, get("sign-in?token=", &[]).status), (401, 401));
    let cookie = format!("Cookie: {}", get(path, &[]).header("set-cookie"));
    assert_has(get("", &[&cookie]).text(), "/pipelines/p");
    dev.stop();
}
