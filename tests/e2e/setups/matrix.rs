//! One test for each kind of broker.

use std::time::Duration;

use async_nats::ConnectOptions;
use serde_json::{Value, json};

use super::job::{Row, Site, logins, users};
use crate::support::*;

const STATE_AND_TIMERS: &str = "state = true\ntimers = true";

/// The tests' own client signs in as `admin` without saying so.
fn authorization(permissions: &Value) -> String {
    format!("authorization {{ {} }}\nno_auth_user: admin", users(permissions))
}

fn url(server: &Server) -> String {
    format!("url = {:?}", server.url())
}

fn alone(server: Server) -> Site {
    Site {
        admin: Client::connect(&server.url()),
        logins: logins(&url(&server)),
        servers: vec![server],
    }
}

#[test]
fn partitions_in_an_account_with_limits() {
    side_by_side(Version::BOTH, |version| {
        let row = Row { settings: "order.key = \"subject\"\npartitions = 3", ..Row::default() };
        row.passes(|permissions| {
            let limits = "max_file: 100MB, max_bytes_required: true, max_ack_pending: 500";
            let account = format!("A {{ jetstream {{ {limits} }}, {} }}", users(permissions));
            alone(Server::start(version, &format!("accounts {{ {account} }}\nno_auth_user: admin")))
        });
    });
}

#[test]
fn operator_mode_with_tiers_and_required_sizes() {
    side_by_side(Version::BOTH, |version| {
        Row::default().passes(|permissions| {
            let issuer = Issuer::new();
            let tier = json!({
                "mem_storage": 0, "disk_storage": 100 << 20, "disk_max_stream_bytes": 5 << 20,
                "max_bytes_required": true, "streams": 7, "consumer": 4, "max_ack_pending": 500,
            });
            let settings = issuer.settings_with(json!({ "tiered_limits": { "R1": tier } }));
            let server = Server::start(version, &settings);
            let credentials = [&json!({}), permissions].map(|may| {
                let (publish, subscribe) = (&may["publish"], &may["subscribe"]);
                issuer.credentials_with(
                    0,
                    json!({ "pub": { "allow": publish }, "sub": { "allow": subscribe } }),
                )
            });
            let admin = ConnectOptions::with_credentials(&credentials[0]).unwrap();
            Site {
                admin: Client::connect_with(&server.url(), admin),
                logins: credentials.map(|text| format!("{}\ncredentials = {text:?}", url(&server))),
                servers: vec![server],
            }
        });
    });
}

#[test]
fn mutual_tls_with_the_handshake_first() {
    let files = Certificates::new();
    let [ca, cert, key] = ["ca", "cert", "key"].map(|name| files.path(name));
    Row { stores: "state = true", ..Row::default() }.passes(|permissions| {
        let tls = format!(
            "tls {{ ca_file: {ca:?}, cert_file: {cert:?}, key_file: {key:?}, verify: true, handshake_first: true }}"
        );
        let server = Server::start(Version::Oldest, &format!("{tls}\n{}", authorization(permissions)));
        let tls = format!("tls = {{ ca = {ca:?}, cert = {cert:?}, key = {key:?}, first = true }}");
        let admin = ConnectOptions::new()
            .tls_first()
            .add_root_certificates(ca.into())
            .add_client_certificate(cert.into(), key.into());
        Site {
            admin: Client::connect_with(&server.url(), admin),
            logins: logins(&format!("{}\n{tls}", url(&server))),
            servers: vec![server],
        }
    });
}

#[test]
fn a_domain_on_its_own_server() {
    Row { api: "domain = \"hub\"", ..Row::default() }.passes(|permissions| {
        let jetstream = "jetstream { store_dir: STORE, domain: hub }";
        alone(Server::start(
            Version::Oldest,
            &format!("{jetstream}\n{}", authorization(permissions)),
        ))
    });
}

#[test]
fn a_hub_and_a_leaf_with_two_domains() {
    let cases = [(Version::Newest, "domain = \"hub\"", 0), (Version::Oldest, "", 1)];
    side_by_side(cases, |(version, api, home)| {
        let link = Port::reserve();
        let stores = if version == Version::Newest { STATE_AND_TIMERS } else { "" };
        let site = Row { api, stores, ..Row::default() }.passes(|permissions| {
            let start = |domain: &str, leafnodes: String| {
                let jetstream = format!("jetstream {{ store_dir: STORE, domain: {domain} }}");
                let users = authorization(permissions);
                Server::start(
                    version,
                    &format!("{jetstream}\nleafnodes {{ {leafnodes} }}\n{users}"),
                )
            };
            let remote = link.url().replace("//", "//admin:admin@");
            let servers = vec![
                start("hub", format!("listen: 127.0.0.1:{}", link.number)),
                start("edge", format!("remotes: [{{ url: {remote:?} }}]")),
            ];
            servers[1].process().wait_for_log("Leafnode connection created");
            Site {
                admin: Client::connect(&servers[home].url()),
                logins: logins(&url(&servers[1])),
                servers,
            }
        });
        let other = Client::connect(&site.servers[1 - home].url());
        assert_eq!(other.api("STREAM.NAMES", Value::Null)["total"], 0);
    });
}

#[test]
fn an_imported_api() {
    Row { api: "api_prefix = \"shared.api\"", stores: STATE_AND_TIMERS, ..Row::default() }.passes(|permissions| {
        let calls = ["INFO", "STREAM.>", "CONSUMER.>", "DIRECT.>"];
        let calls = calls.map(|call| (format!("$JS.API.{call}"), format!("shared.api.{call}")));
        let same = ["$JS.ACK.>", "out.>", "caddis.dlq.>", "caddis.parts.>", "caddis.replay.>"];
        let same = same.into_iter().chain(["caddis.state.>", "caddis.timers.>"]);
        let services = calls
            .into_iter()
            .chain([("$KV.>".into(), "shared.api.$KV.>".into())])
            .chain(same.map(|subject| (subject.into(), subject.into())));
        let (exports, imports): (Vec<Value>, Vec<Value>) = services
            .map(|(subject, to)| {
                let import = json!({ "service": { "account": "OWNER", "subject": subject }, "to": to });
                (json!({ "service": subject, "response": "stream" }), import)
            })
            .unzip();
        let (exports, imports) = (json!(exports), json!(imports));
        let settings = format!(
            "accounts {{
              OWNER {{ jetstream: enabled, users: [{{ user: owner, password: owner }}], exports: {exports:#} }}
              APP {{ {}, imports: {imports:#} }}
            }}
            no_auth_user: owner",
            users(permissions)
        );
        alone(Server::start(Version::Newest, &settings))
    });
}

#[test]
fn a_memory_only_account() {
    let site = Row { top: "storage = \"memory\"", ..Row::default() }.passes(|permissions| {
        let jetstream = "jetstream { max_file: 0, max_mem: 64MB }";
        let settings = format!(
            "accounts {{ A {{ {jetstream}, {} }} }}\nno_auth_user: admin",
            users(permissions)
        );
        alone(Server::start(Version::Oldest, &settings))
    });
    assert_eq!(site.admin.stream("CADDIS_DLQ")["config"]["storage"], "memory");
}

#[test]
fn a_cluster_behind_100_ms_of_delay() {
    let (mut roads, mut kept) = (Vec::new(), None);
    let site = Row { source: "replicas = 3", ..Row::default() }.passes(|permissions| {
        let cluster =
            kept.insert(Cluster::start_with(Version::Newest, 3, &authorization(permissions)));
        let admin = Client::connect(&cluster.urls());
        let servers = std::mem::take(&mut cluster.servers);
        roads
            .extend(servers.iter().map(|it| Delay::to(it.port.number, Duration::from_millis(100))));
        let urls: Vec<&String> = roads.iter().map(|road| &road.url).collect();
        Site { admin, logins: logins(&format!("url = {urls:?}")), servers }
    });
    assert_eq!(site.admin.stream("CADDIS_DLQ")["config"]["num_replicas"], 3);
}
