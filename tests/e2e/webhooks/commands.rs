//! `check` and `dev`.

use serde_json::json;

use super::{PATH, Site};
use crate::support::*;

#[test]
fn check_wants_a_stream_and_says_how_long_repeats_are_known() {
    let config = "[ingress]\n[webhooks.w]\nsubject = 'in.w'\nid = 'json:/id'\nmax_body = '2MiB'\n\
                  verify = { scheme = 'stripe', secret.env = 'NOT_SET_ANYWHERE' }\n\
                  [webhooks.open]\nsubject = 'in.open'\nverify = 'none'";
    let rig = Rig::with_config(Version::Oldest, config);
    rig.caddis("check").fails(2, &["webhook `w`: no stream stores `in.w`"]);
    let hour = 3_600_000_000_000_u64;
    rig.nats.create_stream(json!({ "name": "IN", "subjects": ["in.>"], "duplicate_window": hour }));
    let shown = rig.caddis("check").text();
    for part in [
        "ok: webhook `w` stores POST /hooks/w on `in.w`",
        "NOT_SET_ANYWHERE is not set",
        "window of 1h; to catch later repeats, give its pipelines `dedupe` or `once` with the key \"json:/id\"",
        "over 1048576 bytes gets 413",
        "warning: webhook `open` has verify = \"none\"",
        "webhook `open` has no `id`",
    ] {
        assert_has(&shown, part);
    }
}

#[test]
fn the_permissions_that_check_prints_are_enough() {
    let mut site = Site::new(Version::Newest, "", "");
    site.run().stop();
    let config = format!("provision = false\n{AS_APP}{}", site.config("", ""));
    site.write("config.toml", config);
    let lines = site.caddis("check --offline --json").json();
    let needed = &lines.iter().find(|it| it["needs"].is_object()).unwrap()["needs"]["permissions"];
    let users = json!([
        { "user": "test", "password": "test" },
        { "user": "app", "password": "app", "permissions": needed },
    ]);
    site.rig.server.stop();
    site.server.configure(&format!("authorization {{ users: {users} }}\nno_auth_user: test"));
    site.rig.server.resume();
    let mut host = site.run();
    assert_eq!(site.post(&[], "").status, 202);
    assert_eq!(site.webhook_status()["state"], "running");
    host.stop();
    assert_lacks(site.server.process().log(), "Violation");

    site.server.reload(&denying("in.p"));
    site.caddis("check").fails(2, &["permission to publish to `in.p` is denied"]);
    let mut host = site.run();
    assert_eq!(site.ask(signed_request(PATH, &[], b"")).status, 503);
    assert_eq!(site.webhook_status()["hosts"][0]["blocker"]["kind"], "denied");

    // It might be an interest stream that keeps nothing.
    site.server.reload(&denying("$JS.API.STREAM.INFO.IN"));
    host.stop();
    let _host = site.run();
    assert_eq!(site.ask(signed_request(PATH, &[], b"")).status, 503);
    assert_has(&site.webhook_status()["detail"], "STREAM.INFO.IN");
}

#[test]
fn dev_prints_a_curl_line_that_works_for_each_scheme_with_no_secret_set() {
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let mut config = format!("[ingress]\nlisten = '{}'\n", taken.local_addr().unwrap());
    let webhooks = [
        ("scheme = 'github'", "header:X-GitHub-Delivery"),
        ("scheme = 'stripe'", "json:/it's/id"),
        ("scheme = 'standard'", "header:Webhook-Id"),
        ("scheme = 'hmac-sha256', header = 'X-Sig', prefix = 'v1='", "id"),
    ];
    for (number, (scheme, id)) in webhooks.iter().enumerate() {
        config += &format!(
            "[webhooks.w{number}]\nsubject = 'in.{number}'\nid = {id:?}\n\
             verify = {{ {scheme}, secret.env = 'NOT_SET_ANYWHERE' }}\n"
        );
    }
    let project =
        Project::new(&config).with("NATS_SERVER", Version::Newest.program().to_str().unwrap());
    let mut dev = project.spawn("dev");
    dev.wait_for_log("ready;");
    let log = dev.log();
    let lines = Vec::from_iter(log.lines().filter_map(|line| Some(&line[line.find("curl ")?..])));
    assert_eq!(lines.len(), webhooks.len());
    for line in lines {
        for end in ["stored\n", "under the same id\n"] {
            let ran =
                project.command("sh").env("no_proxy", "*").args(["-c", line]).output().unwrap();
            let printed = String::from_utf8_lossy(&ran.stdout);
            assert!(
                printed.starts_with("HTTP/1.1 202") && printed.ends_with(end),
                "{line}\n{printed}"
            );
        }
    }
    dev.wait_for_log("answered 202");
    dev.stop();
}
