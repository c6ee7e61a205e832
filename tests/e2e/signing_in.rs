//! Where credentials come from, where they may go, and their renewal under a running host.

use std::fs;
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine as _};
use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::support::*;

const SECRET: &str = "hunter2-s3cret";

fn project(nats: &str) -> Project {
    Project::new(&format!("[nats]\n{nats}\n{}", config_of_p("")))
}

/// A proxy, and the CONNECTs that have passed it in the clear.
fn watched(server: &Server) -> (Proxy, Arc<Mutex<Vec<Value>>>) {
    let connects = Arc::new(Mutex::new(Vec::new()));
    let seen = connects.clone();
    let proxy = Proxy::tapped(server.port.number, move |line| {
        seen.lock().extend(
            line.strip_prefix(b"CONNECT ").map(|it| serde_json::from_slice::<Value>(it).unwrap()),
        );
    });
    (proxy, connects)
}

#[track_caller]
fn handles_a_message(project: &Project, host: &Process) {
    let before = host.marks().len();
    project.caddis_with_input("publish in.p", b"mark").succeeded();
    wait_until("the host to handle it", || host.marks().len() > before);
}

fn tls_settings(files: &Certificates, more: &str) -> String {
    let [ca, cert, key] = ["ca", "cert", "key"].map(|name| files.path(name));
    format!("tls {{ cert_file: {cert:?}, key_file: {key:?}, ca_file: {ca:?}, {more} }}\n")
}

fn add_context(project: &Project, name: &str, context: Value) {
    fs::create_dir_all(project.path(".config/nats/context")).unwrap();
    project.write(&format!(".config/nats/context/{name}.json"), context.to_string());
    project.write(".config/nats/context.txt", format!("{name}\n"));
}

#[test]
fn another_url_does_not_turn_tls_off() {
    let (server, unused) = (Server::start(Version::Newest, ""), Port::reserve());
    let (proxy, connects) = watched(&server);
    let secure = unused.url().replace("nats:", "tls:");
    let in_context = project("").with("NATS_CONTEXT", "a");
    add_context(&in_context, "a", json!({ "url": secure, "token": SECRET }));
    for project in [
        project(&format!("url = {secure:?}\ntoken = {SECRET:?}")),
        project(&format!("url.env = \"URL\"\ntoken = {SECRET:?}")).with("URL", &secure),
        in_context,
    ] {
        project.with("NATS_URL", &proxy.url).caddis("status").fails(1, &["TLS with the broker"]);
    }
    let unknown = project(&format!("url.env = \"UNSET\"\ntoken = {SECRET:?}"));
    unknown.with("NATS_URL", &proxy.url).caddis("status").fails(2, &["UNSET is not set"]);
    assert_eq!(*connects.lock(), [] as [Value; 0]);
}

#[test]
fn a_server_that_stops_offering_tls_gets_no_sign_in() {
    let files = Certificates::new();
    let mut server = Server::start(Version::Newest, &tls_settings(&files, ""));
    let (proxy, connects) = watched(&server);
    let project = project(&format!("url = {:?}\ntoken = {SECRET:?}", proxy.url))
        .with("SSL_CERT_FILE", &files.path("ca"));
    let host = project.run();
    server.kill();
    server.configure("");
    server.resume();
    wait_until("the host to dial", || {
        assert_eq!(*connects.lock(), [] as [Value; 0]);
        host.log().contains("the server does not offer it")
    });
}

#[test]
fn expired_credentials_are_named_and_renewed_ones_taken_up() {
    let issuer = Issuer::new();
    let server = Server::start(Version::Oldest, &issuer.settings());
    let (proxy, connects) = watched(&server);
    let project = project(&format!("url = {:?}\ncredentials_file = \"app.creds\"", proxy.url));
    let lasting = issuer.credentials(0);
    project.write("app.creds", &lasting);
    let host = project.run();

    project.write("app.creds", &lasting[..100]);
    connects.lock().clear();
    proxy.drop_connections();
    host.wait_for_log("with the credentials that were read before");
    wait_until("the host to sign in again", || connects.lock().len() >= 3);

    project.write("app.creds", issuer.credentials(jiff::Timestamp::now().as_second() + 2));
    proxy.drop_connections();
    host.wait_for_log("denied the sign-in: the credentials expired at");
    project.caddis("status").fails(1, &["the credentials expired at"]);
    project.write("app.creds", issuer.credentials(0));
    handles_a_message(&project, &host);
}

#[test]
fn certificates_and_a_token_or_password_are_renewed_under_a_host() {
    let logins = [
        (Version::Oldest, "token", "token.file = \"secret\""),
        (Version::Newest, "user: app, password", "user = \"app\"\npassword.file = \"secret\""),
    ];
    side_by_side(logins, |(version, on_server, login)| {
        let settings = |files: &Certificates, secret: &str| {
            tls_settings(files, "verify: true, handshake_first: true")
                + &format!("authorization {{ {on_server}: {secret} }}")
        };
        let [old, new] = [Certificates::new(), Certificates::new()];
        let mut server = Server::start(version, &settings(&old, "old"));
        let tls = "tls = { ca = \"ca\", cert = \"cert\", key = \"key\", first = true }";
        let project = project(&format!("url = {:?}\n{login}\n{tls}", server.url()));
        let install = |files: &Certificates, names: &[&str]| {
            names
                .iter()
                .for_each(|name| _ = fs::copy(files.path(name), project.path(name)).unwrap());
        };
        install(&old, &["ca", "cert", "key"]);
        project.write("secret", "old");
        let host = project.run();

        server.stop();
        server.configure(&settings(&new, "new"));
        server.resume();
        host.wait_for_log("invalid peer certificate");
        install(&new, &["ca"]);
        host.wait_for_log("client certificate");
        install(&new, &["cert", "key"]);
        host.wait_for_log("denied the sign-in");
        project.write("secret", "new");
        handles_a_message(&project, &host);
    });
}

#[test]
fn a_handshake_in_the_wrong_order_names_its_setting() {
    let files = Certificates::new();
    side_by_side(
        [(true, "set `tls.first = true`"), (false, "remove `tls.first`")],
        |(first, fix)| {
            let settings = tls_settings(&files, &format!("handshake_first: {first}"));
            let server = Server::start(Version::Newest, &settings);
            let tls = format!("tls = {{ ca = {:?}, first = {} }}", files.path("ca"), !first);
            project(&tls).with("NATS_URL", &server.url()).caddis("status").fails(1, &[fix]);
        },
    );
}

#[test]
fn an_auth_callout_gets_credentials_with_a_token_or_password() {
    let issuer = Issuer::new();
    let server = Server::start(Version::Newest, &issuer.settings());
    let (proxy, connects) = watched(&server);
    for (login, field) in [("token", "auth_token"), ("user = \"app\"\npassword", "pass")] {
        let project = project(&format!("credentials_file = \"a.creds\"\n{login} = {SECRET:?}"));
        project.write("a.creds", issuer.credentials(0));
        project.with("NATS_URL", &proxy.url).caddis("status").succeeded();
        assert_eq!(connects.lock().pop().unwrap()[field], SECRET);
    }
}

#[test]
fn the_nats_commands_variables_sign_in_unless_the_file_does() {
    let (issuer, key) = (Issuer::new(), nkeys::KeyPair::new_user());
    let users = format!("{{ user: app, password: {SECRET:?} }}, {{ nkey: {} }}", key.public_key());
    let [with_users, with_token, with_jwts] = [
        format!("authorization {{ users: [{users}] }}"),
        format!("authorization {{ token: {SECRET:?} }}"),
        issuer.settings(),
    ]
    .map(|settings| Server::start(Version::Newest, &settings));
    let [(jwt, seed), (bearer, _)] =
        [issuer.user(0, json!({})), issuer.user(0, json!({ "bearer_token": true }))];
    let embedded = format!("data:;base64,{}", BASE64_STANDARD.encode(issuer.credentials(0)));
    let status = |server: &Server, nats: &str, variables: &[(&str, &str)]| {
        let project = project(&format!("url = {:?}\n{nats}", server.url()));
        project.write("app.creds", issuer.credentials(0));
        project.write("app.nk", key.seed().unwrap() + "\n");
        let home = project.path("").display().to_string();
        let project = variables.iter().fold(project, |it, (name, value)| it.with(name, value));
        let run = project.with("HOME", &home).caddis("status");
        assert_lacks(run.all(), SECRET);
        run
    };
    for (server, variables) in [
        (&with_users, &[("NATS_USER", "app"), ("NATS_PASSWORD", SECRET)][..]),
        (&with_users, &[("NATS_NKEY", "app.nk")]),
        (&with_token, &[("NATS_TOKEN", SECRET)]),
        (&with_token, &[("NATS_USER", SECRET)]),
        (&with_token, &[("NATS_TOKEN", "env://OTHER"), ("OTHER", SECRET)]),
        (&with_jwts, &[("NATS_CREDS", "~/app.creds")]),
        (&with_jwts, &[("NATS_CREDS", "file://${HOME}/$NAME.creds"), ("NAME", "app")]),
        (&with_jwts, &[("NATS_CREDS", &embedded)]),
        (&with_jwts, &[("NATS_JWT", &jwt), ("NATS_SEED", &seed)]),
        (&with_jwts, &[("NATS_JWT", &bearer)]),
    ] {
        status(server, "", variables).succeeded();
    }
    status(&with_token, "token = \"wrong\"", &[("NATS_TOKEN", SECRET)]).fails(1, &["under [nats]"]);
    status(&with_token, "", &[("NATS_TOKEN", "wrong")]).fails(1, &["the NATS_ variables"]);
    status(&with_jwts, "", &[("NATS_CREDS", SECRET)]).fails(2, &["NATS_CREDS: cannot read"]);
}

#[test]
fn a_context_leads_to_its_broker_and_its_credentials_to_no_other() {
    let files = Certificates::new();
    let settings = tls_settings(&files, "verify: true, handshake_first: true")
        + &format!(
            "authorization {{ token: {SECRET:?} }}\njetstream {{ store_dir: STORE, domain: hub }}"
        );
    let (mut server, other) =
        (Server::start(Version::Newest, &settings), Server::start(Version::Newest, ""));
    let (elsewhere, connects) = watched(&other);
    let context = json!({
        "description": "", "url": server.url(), "token": SECRET, "user": "", "tls_first": true,
        "ca": files.path("ca"), "cert": files.path("cert"), "key": files.path("key"),
        "jetstream_domain": "hub", "inbox_prefix": "_mine", "windows_ca_certs_match": null,
    });
    let with_context = |nats: &str| {
        let project = project(nats);
        add_context(&project, "prod", context.clone());
        project
    };
    with_context(&format!("url = {:?}", server.url())).caddis("status").succeeded();
    let for_another = with_context(&format!("url = {:?}", elsewhere.url));
    for_another.caddis("status").succeeded();
    assert!(connects.lock().drain(..).all(|connect| connect["auth_token"].is_null()));
    for_another.with("NATS_CONTEXT", "prod").caddis("status").fails(2, &["for another server"]);
    with_context("").with("NATS_CONTEXT", "absent").caddis("status").fails(2, &["`absent`"]);
    let locked_down = Project::new(&format!("provision = false\n{}", config_of_p("")));
    add_context(&locked_down, "prod", context.clone());
    let needs = locked_down.caddis("check --offline").text();
    ["$JS.hub.API.", "_mine.>"].iter().for_each(|part| assert_has(&needs, part));

    let project = with_context("");
    let host = project.run();
    assert_has(host.log(), "nats context `prod`");
    add_context(&project, "other", json!({ "url": elsewhere.url, "socks_proxy": "somewhere" }));
    project.caddis("status").fails(2, &["`socks_proxy`", "does not support"]);
    server.stop();
    server.resume();
    handles_a_message(&project.with("NATS_CONTEXT", "prod"), &host);
    assert_eq!(*connects.lock(), [] as [Value; 0]);
}

#[test]
fn the_nats_commands_certificates_are_not_for_a_file_that_signs_in() {
    let files = Certificates::new();
    let server = Server::start(Version::Newest, "authorization { token: abcdefgh }");
    let (url, port) = (server.url(), server.port.number);
    for nats in [
        format!("url = {url:?}\ntoken = \"abcdefgh\""),
        format!("url = \"nats://abcdefgh@127.0.0.1:{port}\""),
    ] {
        let project = project(&nats).with("NATS_CA", "ca");
        fs::copy(files.path("ca"), project.path("ca")).unwrap();
        project.caddis("check").succeeded();
    }
}
