//! Every way to reach a broker, and accounts that may do little.

use std::io::{BufRead as _, BufReader, Write as _};

use async_nats::ConnectOptions;
use nkeys::KeyPair;
use serde_json::{Value, json};

use crate::support::*;

const SECRET: &str = "hunter2-s3cret";

fn project(top: &str, nats: &str) -> Project {
    let settings = pipeline("p", "allow.kv = [\"b\"]");
    let config = format!("{top}\n[nats]\n{nats}\n[buckets.b]\n{STREAMS}{settings}");
    Project::new(&config).with("SECRET", SECRET).with("CADDIS_LOG", "trace")
}

/// Pulls, writes, uses a bucket, dead-letters and reports, and never shows the secret.
#[track_caller]
fn works(project: &Project) {
    let mut host = project.run();
    let before = project.status("p")["dead"].as_u64().unwrap() as usize;
    project
        .caddis_with_input("publish in.p --lines", b"kv-put b k v; kv-get b k\nreject no")
        .succeeded();
    assert_eq!(project.dead_letters(before + 1)[before]["reason"], "no");
    wait_until("everything to be settled", || project.status("p")["unacked"] == 0);
    assert_eq!(project.status("p")["state"], "running");
    assert_lacks(project.caddis("check").succeeded().all(), SECRET);
    host.stop();
    [SECRET, "blocked", "retrying"].iter().for_each(|part| assert_lacks(host.log(), part));
}

#[track_caller]
fn is_refused(project: &Project, reason: &str) {
    for command in ["run", "status"] {
        let run = project.caddis(command);
        run.fails(1, &[reason]);
        assert_lacks(run.all(), SECRET);
    }
}

fn url(server: &Server) -> String {
    format!("url = {:?}\n", server.url())
}

#[test]
fn token_from_the_environment_or_the_url() {
    let server = Server::start(Version::Oldest, &format!("authorization {{ token: {SECRET:?} }}"));
    works(&project("", &(url(&server) + "token = { env = \"SECRET\" }")));
    works(&project("", &url(&server).replace("//", &format!("//{SECRET}@"))));
    is_refused(
        &project("", &format!("{}token = \"{SECRET}-not\"", url(&server))),
        "denied the sign-in",
    );
    project("", "token = { env = \"UNSET\" }")
        .caddis("status")
        .fails(2, &["nats.token", "UNSET is not set"]);
}

#[test]
fn password_from_a_file_or_a_secret_url() {
    let mut server = Server::start(
        Version::Newest,
        &format!("authorization {{ user: app, password: {SECRET:?} }}"),
    );
    let from_file =
        project("", &(url(&server) + "user = \"app\"\npassword = { file = \"password\" }"));
    from_file.write("password", format!("\u{feff}{SECRET}\r\n"));
    works(&from_file);
    let with_login = server.url().replace("//", &format!("//app:{SECRET}@"));
    works(&project("", "url = { env = \"URL\" }").with("URL", &with_login));
    is_refused(
        &project("", "").with("NATS_URL", &with_login.replace("app", "nobody")),
        "denied the sign-in",
    );

    server.kill();
    let unreachable = project("", "").with("NATS_URL", &with_login);
    ["status", "status --help"]
        .iter()
        .for_each(|command| assert_lacks(unreachable.caddis(command).all(), SECRET));
}

#[test]
fn nkey() {
    let user = KeyPair::new_user();
    let server = Server::start(
        Version::Newest,
        &format!("authorization {{ users: [{{ nkey: {} }}] }}", user.public_key()),
    );
    let settings = url(&server) + "nkey = { env = \"SEED\" }";
    works(&project("", &settings).with("SEED", &user.seed().unwrap()));
    is_refused(&project("", &settings).with("SEED", SECRET), "not a user's seed");
}

#[test]
fn credentials_as_a_file_or_its_contents() {
    let issuer = Issuer::new();
    let server = Server::start(Version::Newest, &issuer.settings());
    let credentials = issuer.credentials(0);
    let from_file = project("", &(url(&server) + "credentials_file = \"app.creds\""));
    from_file.caddis("status").fails(2, &["nats.credentials_file", "cannot read app.creds"]);
    from_file.write("app.creds", &credentials);
    works(&from_file);
    works(
        &project("", &(url(&server) + "credentials = { env = \"CREDS\" }"))
            .with("CREDS", &credentials),
    );
    let mixed_up = project("", "credentials_file = { env = \"SECRET\" }").caddis("status");
    mixed_up.fails(2, &["a path, not the contents"]);
    assert_lacks(mixed_up.all(), SECRET);
}

#[test]
fn tls_and_mutual_tls() {
    let files = Certificates::new();
    let [ca, cert, key] = ["ca", "cert", "key"].map(|name| format!("{:?}", files.path(name)));
    let tls = |verify: bool| {
        format!("tls {{ cert_file: {cert}, key_file: {key}, ca_file: {ca}, verify: {verify} }}")
    };
    let server = Server::start(Version::Oldest, &tls(false));
    works(&project("", &format!("{}tls.ca = {ca}", url(&server))));
    works(&project("", &url(&server)).with("SSL_CERT_FILE", &files.path("ca")));
    is_refused(&project("", &url(&server)), "TLS with the broker");

    let mutual = Server::start(Version::Newest, &tls(true));
    works(&project(
        "",
        &format!("{}tls = {{ ca = {ca}, cert = {cert}, key = {key} }}", url(&mutual)),
    ));
    is_refused(&project("", &format!("{}tls.ca = {ca}", url(&mutual))), "TLS with the broker");

    let plain = Server::start(Version::Newest, "");
    project("", &format!("{}tls.ca = {ca}", url(&plain))).caddis("status").fails(1, &["TLS"]);
}

#[test]
fn a_list_of_urls_with_one_down() {
    let (server, down) = (Server::start(Version::Newest, ""), Port::reserve());
    works(&project("", &format!("url = [{:?}, {:?}]", down.url(), server.url())));
}

#[test]
fn a_domain_or_its_prefix_from_a_leaf_node() {
    let leaves = Port::reserve();
    let hub = format!(
        "jetstream {{ store_dir: STORE, domain: hub }}\nleafnodes {{ listen: 127.0.0.1:{} }}",
        leaves.number
    );
    let hub = Server::start(Version::Newest, &hub);
    let leaf = format!(
        "jetstream {{ store_dir: STORE, domain: edge }}\nleafnodes {{ remotes: [{{ url: {:?} }}] }}",
        leaves.url()
    );
    let leaf = Server::start(Version::Newest, &leaf);
    let by_domain = project("", &(url(&leaf) + "domain = \"hub\""));
    wait_until("the leaf to reach the hub", || by_domain.caddis("status").code == 0);
    works(&by_domain);
    works(&project("", &(url(&leaf) + "api_prefix = \"$JS.hub.API\"")));
    assert_eq!(Client::connect(&hub.url()).count("OUT"), 4);
    project("", &(url(&leaf) + "domain = \"absent\""))
        .caddis("status")
        .fails(1, &["JetStream does not answer", "`domain`"]);
}

#[test]
fn a_refused_sign_in_says_where_it_came_from() {
    let server = Server::start(Version::Newest, "authorization { user: app, password: p }");
    let at = |login: &str| server.url().replace("//", &format!("//{login}"));
    let (good, in_file) =
        (at("app:p@"), |password| format!("user = \"app\"\npassword = {password:?}"));
    // The file and NATS_URL, what is said of them, and both as that has them mended.
    for (file, address, advice, mended) in [
        (String::new(), at(""), "no credentials were given", (in_file("p"), at(""))),
        (String::new(), at("app:q@"), "came from the URL", (String::new(), good.clone())),
        (in_file("q"), good.clone(), "overrides those in the URL", (String::new(), good.clone())),
        (
            format!("url = {good:?}"),
            at(""),
            "so add them there",
            (format!("url = {good:?}"), good.clone()),
        ),
    ] {
        project("", &file).with("NATS_URL", &address).caddis("status").fails(1, &[advice]);
        let run = project("", &mended.0).with("NATS_URL", &mended.1).caddis("status").succeeded();
        assert_lacks(run.all(), "are not used");
    }
    let overruled = project("", &in_file("p")).with("NATS_URL", &at("other:q@"));
    assert_has(overruled.caddis("status").succeeded().all(), "credentials in the URL are not used");
    let two = project("", "").with("NATS_URL", &format!("{},{good}", at("other:q@")));
    two.caddis("status").fails(2, &["different credentials"]);
}

#[test]
fn a_frozen_server_is_not_taken_for_one_that_wants_tls() {
    let server = Server::start(Version::Newest, "");
    let project = project("", &url(&server));
    server.process().signal(rustix::process::Signal::STOP);
    let run = project.caddis("status");
    server.process().signal(rustix::process::Signal::CONT);
    run.fails(1, &["the server is not frozen"]);
    ["tls", "start nats-server"].iter().for_each(|wrong| assert_lacks(run.all(), wrong));
    project.caddis("status").succeeded();
}

#[test]
fn a_server_before_2_10_is_refused() {
    let port = Port::reserve();
    let listener = std::net::TcpListener::bind(("127.0.0.1", port.number)).unwrap();
    let old_server = std::thread::spawn(move || {
        let mut socket = listener.accept().unwrap().0;
        socket
            .write_all(b"INFO {\"version\":\"2.9.10\",\"headers\":true,\"max_payload\":1024}\r\n")
            .unwrap();
        for _ in BufReader::new(socket.try_clone().unwrap())
            .lines()
            .map_while(Result::ok)
            .filter(|line| line == "PING")
        {
            socket.write_all(b"PONG\r\n").ok();
        }
    });
    project("", "")
        .with("NATS_URL", &port.url())
        .caddis("run")
        .fails(1, &["nats-server 2.9.10", "needs 2.10 or later"]);
    old_server.join().unwrap();
}

/// Has an administrator provide exactly what `check` asks for, less the permissions that `keep` drops.
fn restricted(version: Version, keep: impl Fn(&str) -> bool) -> (Server, Client, Project) {
    let mut server = Server::stopped(version, "");
    let login = "user = \"app\"\npassword = { env = \"SECRET\" }\ninbox_prefix = \"_INBOX_app\"";
    let project = project("provision = false", &(url(&server) + login));
    let needs = project
        .caddis("check --offline --json")
        .json()
        .into_iter()
        .find_map(|line| line.get("needs").cloned())
        .unwrap();
    let mut permissions = needs["permissions"].clone();
    for list in permissions.as_object_mut().unwrap().values_mut() {
        list.as_array_mut().unwrap().retain(|subject| keep(subject.as_str().unwrap()));
    }
    // The tests publish their inputs as this user too.
    permissions["publish"].as_array_mut().unwrap().push(json!("in.p"));
    let users = json!([{ "user": "admin", "password": "admin" }, { "user": "app", "password": SECRET, "permissions": permissions }]);
    server.configure(&format!("authorization {{ users: {users:#} }}"));
    server.resume();

    let admin = Client::connect_with(
        &server.url(),
        ConnectOptions::with_user_and_password("admin".into(), "admin".into()),
    );
    project.caddis("check").fails(2, &["an administrator provides", "permissions: {"]);
    needs["streams"]
        .as_array()
        .unwrap()
        .iter()
        .for_each(|stream| admin.create_stream(stream.clone()));
    for consumer in needs["consumers"].as_array().unwrap() {
        admin.put_consumer(consumer["stream"].as_str().unwrap(), consumer["config"].clone());
    }
    (server, admin, project)
}

#[test]
fn a_host_runs_with_exactly_what_check_lists() {
    for version in Version::BOTH {
        let (server, admin, project) = restricted(version, |_| true);
        works(&project);
        let _host = project.run();
        admin.publish("in.p", vec![0xff; (1 << 20) - 100]);
        assert_eq!(project.payload_of(&project.dead_letters(2)[1]).len(), (1 << 20) - 100);
        admin.api("CONSUMER.DELETE.IN.p", Value::Null);
        assert_has(project.wait_until_blocked("p", "missing"), "an administrator must create it");
        assert_lacks(server.process().log(), "Violation");
    }
}

#[test]
fn a_denied_call_is_reported_as_denied() {
    for missing in ["$JS.API.CONSUMER.INFO.", "$JS.API.CONSUMER.MSG.NEXT.", "$JS.ACK.", "out."] {
        let (_server, admin, project) =
            restricted(Version::Oldest, |subject| !subject.starts_with(missing));
        let host = project.run();
        admin.publish("in.p", "echo");
        host.wait_for_log(&format!("blocked: permission to publish to `{missing}"));
        assert_has(project.wait_until_blocked("p", "denied"), "is denied");
        assert_lacks(host.log(), "did not answer");
    }
}

#[test]
fn each_further_pipeline_costs_one_connection() {
    side_by_side([(1, 4), (3, 6)], |(count, allowed)| {
        let names = &["p", "q", "r"][..count];
        let pipelines: String =
            names.iter().map(|name| pipeline(name, "order.key = \"subject\"")).collect();
        let (monitor, server) = Monitor::with_server();
        let rig = Rig::on(server, &format!("{STREAMS}{pipelines}"));
        let _host = rig.run();
        for name in names {
            rig.nats.publish_numbered(&format!("in.{name}"), "echo", 20);
            rig.nats.wait_until_settled("IN", name);
        }
        // One is the test's own.
        let connections = monitor.get("/connz")["num_connections"].as_u64().unwrap() - 1;
        assert!(connections <= allowed, "{connections} connections");
    });
}
