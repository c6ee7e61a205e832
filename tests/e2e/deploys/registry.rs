//! `caddis deploy` from a real OCI registry, and through a front that asks for tokens and redirects.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use axum::extract::Request;
use axum::http::StatusCode;
use axum::response::{IntoResponse as _, Redirect};
use base64::prelude::{BASE64_STANDARD, Engine as _};
use reqwest::blocking::Client as Http;
use serde_json::{Value, json};
use sha2::{Digest as _, Sha256};

use super::{DEPLOY, assert_versions, silent, wait_until_all_run};
use crate::support::*;

const PASSWORD: &str = "open sesame";
const HTPASSWD: &str = "ana:$2b$04$abcdefghijklmnopqrstuu/LVz6MZlItEy42I2juLihZ66HnQx/cy";
const WASM_CONFIG: &str = "application/vnd.wasm.config.v0+json";
const WASM: &str = "application/wasm";

struct Registry {
    _process: Process,
    files: Project,
    port: Port,
    address: String,
    http: Http,
}

impl Registry {
    fn start(needs_password: bool) -> Self {
        let found = Command::new(format!("{ROOT}/scripts/docker-registry")).output().unwrap();
        assert!(found.status.success(), "{}", String::from_utf8_lossy(&found.stderr));
        let (files, port) = (Project::new(""), Port::reserve());
        let address = format!("127.0.0.1:{}", port.number);
        let storage = json!({ "filesystem": { "rootdirectory": files.path("data") } });
        let mut config =
            json!({ "version": "0.1", "storage": storage, "http": { "addr": address } });
        if needs_password {
            files.write("htpasswd", HTPASSWD);
            config["auth"] = json!({ "htpasswd": { "realm": "test", "path": "htpasswd" } });
        }
        files.write("registry.yml", config.to_string());
        let mut command = files.command(String::from_utf8(found.stdout).unwrap().trim());
        let process = Process::spawn(command.args(["serve", "registry.yml"]));
        wait_for("the registry", || request(port.number, "GET /v2/", &[], ""));
        #[expect(deprecated, reason = "the product uses ring too")]
        let tls = rustls::ClientConfig::builder();
        let tls = tls.with_root_certificates(rustls::RootCertStore::empty()).with_no_client_auth();
        let http = Http::builder().tls_backend_preconfigured(tls).no_proxy().build().unwrap();
        Self { _process: process, files, port, address, http }
    }

    fn put(&self, url: String, media_type: &str, body: &[u8]) {
        let request = self.http.put(url).basic_auth("ana", Some(PASSWORD));
        let answer = request.header("content-type", media_type).body(body.to_vec()).send().unwrap();
        assert_eq!(answer.status(), 201, "{:?}", answer.text());
    }

    /// Returns its descriptor.
    fn push_blob(&self, media_type: &str, bytes: &[u8]) -> Value {
        let start = self.http.post(format!("http://{}/v2/shop/p/blobs/uploads/", self.address));
        let started = start.basic_auth("ana", Some(PASSWORD)).send().unwrap();
        let (url, digest) = (started.headers()["location"].to_str().unwrap(), digest_of(bytes));
        self.put(format!("{url}&digest=sha256:{digest}"), "application/octet-stream", bytes);
        json!({ "mediaType": media_type, "digest": format!("sha256:{digest}"), "size": bytes.len() })
    }

    /// Returns the manifest's digest.
    fn push_manifest(&self, tag: &str, config_type: &str, layers: &[Value]) -> String {
        let media_type = "application/vnd.oci.image.manifest.v1+json";
        let config = self.push_blob(config_type, b"{}");
        let manifest = json!({ "schemaVersion": 2, "mediaType": media_type, "config": config, "layers": layers });
        let url = format!("http://{}/v2/shop/p/manifests/{tag}", self.address);
        self.put(url, media_type, manifest.to_string().as_bytes());
        digest_of(manifest.to_string().as_bytes())
    }

    /// Pushes a new version. Returns its digest and its manifest's.
    fn push(&self, tag: &str) -> (String, String) {
        let digest = silent(&self.files, tag);
        let wasm = fs::read(self.files.path(&format!("{tag}.wasm"))).unwrap();
        (digest, self.push_manifest(tag, WASM_CONFIG, &[self.push_blob(WASM, &wasm)]))
    }

    fn stored(&self, digest: &str) -> PathBuf {
        self.files.path(&format!("data/docker/registry/v2/blobs/sha256/{digest:.2}/{digest}/data"))
    }

    fn deploy(&self, version: &str) -> String {
        format!("deploy p oci://{}/shop/p{version}", self.address)
    }
}

fn digest_of(bytes: &[u8]) -> String {
    hex::encode(Sha256::digest(bytes))
}

/// A pipeline that runs, and a project whose folder is Docker's and is on PATH.
fn running_rig() -> (Rig, Process) {
    let mut rig = Rig::new(&format!("{DEPLOY}\nhandler = \"first.wasm\""));
    silent(&rig, "first");
    let folder = rig.path("").display().to_string();
    let path = format!("{folder}:{}", std::env::var("PATH").unwrap());
    rig.project.environment.extend([("DOCKER_CONFIG".into(), folder), ("PATH".into(), path)]);
    let host = rig.run();
    (rig, host)
}

fn encoded(password: &str) -> String {
    BASE64_STANDARD.encode(format!("ana:{password}"))
}

fn sign_in(project: &Project, address: &str, entry: Value) {
    project.write("config.json", json!({ "auths": { address: entry } }).to_string());
}

#[test]
fn a_component_is_deployed_by_its_tag_or_its_digest() {
    let (registry, (rig, _host)) = (Registry::start(false), running_rig());
    let ((one, _), (two, manifest)) = (registry.push("one"), registry.push("two"));
    rig.caddis(&registry.deploy(":one")).succeeded();
    wait_until_all_run(&rig, &one, 1);
    rig.caddis(&registry.deploy(&format!(":two --digest {one}"))).fails(2, &["--digest"]);
    rig.caddis(&registry.deploy(&format!(":one@sha256:{manifest}"))).succeeded();
    assert_versions(&rig, &[(&two, "live"), (&one, "previous")]);
}

#[test]
fn what_is_missing_altered_or_no_component_changes_nothing() {
    let (registry, (rig, _host)) = (Registry::start(false), running_rig());
    let fails = |version: &str, part| rig.caddis(&registry.deploy(version)).fails(1, &[part]);
    let (live, _) = registry.push("live");
    rig.caddis(&registry.deploy(":live")).succeeded();

    fails(":absent", "has no tag `absent` in shop/p");
    fails(&format!("@sha256:{live:.60}0000"), "has no manifest");
    let closed = Port::reserve();
    let run = rig.caddis(&format!("deploy p oci://127.0.0.1:{}/shop/p:live", closed.number));
    run.fails(1, &["cannot reach 127.0.0.1:", "refused"]);
    let run = rig.caddis(&format!("deploy p oci://ana:hunter2@{}/shop/p", registry.address));
    run.fails(2, &["Docker's config file", "oci://REGISTRY/REPOSITORY:TAG"]);
    assert_lacks(run.all(), "hunter2");

    let tar = registry.push_blob("application/vnd.oci.image.layer.v1.tar", b"files");
    let text = registry.push_blob(WASM, b"text");
    let mut huge = text.clone();
    huge["size"] = json!(1u64 << 40);
    for (config_type, layers, part) in [
        ("application/vnd.oci.image.config.v1+json", vec![tar.clone()], "is a container image"),
        (WASM_CONFIG, vec![tar.clone()], "and not application/wasm"),
        (WASM_CONFIG, vec![text.clone(), tar], "it has 2 layers"),
        (WASM_CONFIG, vec![huge], "larger than 128"),
    ] {
        registry.push_manifest("other", config_type, &layers);
        fails(":other", part);
    }
    registry.push_manifest("text", WASM_CONFIG, &[text]);
    rig.caddis(&registry.deploy(":text")).fails(2, &["shop/p:text"]);

    // Each altered layer but the short one is still a valid component.
    let (layer, manifest) = registry.push("next");
    let wasm = fs::read(registry.stored(&layer)).unwrap();
    let start = &wasm[..wasm.len() - 1];
    for (altered, part) in [
        ([start, b"?"].concat(), "does not have the manifest's digest"),
        ([&wasm[..], &[0, 1, 0]].concat(), "more than the manifest's"),
        (start.to_vec(), "cut short"),
    ] {
        fs::write(registry.stored(&layer), altered).unwrap();
        fails(":next", part);
    }
    fs::remove_file(registry.stored(&layer)).unwrap();
    fails(":next", "has lost its layer");
    fs::copy(registry.stored(&registry.push("evil").1), registry.stored(&manifest)).unwrap();
    fails(&format!("@sha256:{manifest}"), "its manifest was altered");
    assert_versions(&rig, &[(&live, "live")]);
}

#[test]
fn the_password_comes_from_dockers_config_file_or_its_helper() {
    let (registry, (rig, _host)) = (Registry::start(true), running_rig());
    let ((one, _), (two, _)) = (registry.push("one"), registry.push("two"));
    let (file, address) = (rig.path("config.json").display().to_string(), &registry.address);
    let fails = |part: &str| {
        let run = rig.caddis(&registry.deploy(":one"));
        run.fails(1, &[part, &file]);
        ["hunter2", &encoded("hunter2")].iter().for_each(|secret| assert_lacks(run.all(), secret));
    };
    fails(&format!("has none for it; run `docker login {address}` or `oras login {address}`"));
    sign_in(&rig, "other.test", json!({ "auth": encoded(PASSWORD) }));
    fails("needs a password");
    sign_in(&rig, address, json!({ "auth": encoded("hunter2") }));
    fails("refused the sign-in");
    rig.write("config.json", r#"{"auths": "hunter2"}"#);
    fails("is not a Docker config file");

    rig.write("config.json", json!({ "credHelpers": { address: "caddis-test" } }).to_string());
    fails("cannot run the credential helper");
    std::os::unix::fs::symlink("/bin/sh", rig.path("docker-credential-caddis-test")).unwrap();
    // The helper is run with the argument `get`, which the shell takes for a script.
    let helper = |script: &str| rig.write("get", format!("read -r server; {script}"));
    helper("echo hunter2; echo hunter2 >&2; exit 1");
    fails("failed");
    helper("echo credentials not found in native keychain; exit 1");
    fails("needs a password");
    assert_versions(&rig, &[]);

    helper(&format!("echo '{}'", json!({ "Username": "ana", "Secret": PASSWORD })));
    rig.caddis(&registry.deploy(":one")).succeeded();
    sign_in(&rig, address, json!({ "auth": encoded(PASSWORD) }));
    rig.caddis(&registry.deploy(":two")).succeeded();
    assert_versions(&rig, &[(&two, "live"), (&one, "previous")]);
}

/// As hosted registries do, the front speaks TLS, wants a token, and redirects to the bytes.
#[test]
fn a_token_goes_to_the_registry_and_not_to_where_it_redirects() {
    let (registry, (mut rig, _host)) = (Registry::start(false), running_rig());
    let ((one, _), (two, _)) = (registry.push("one"), registry.push("two"));
    let (certificates, front, relay) = (Certificates::new(), Port::reserve(), Port::reserve());
    let (front_port, relay_port, real_port) = (front.number, relay.number, registry.port.number);
    let onward = |port: u16, path: &str| {
        Redirect::temporary(&format!("http://127.0.0.1:{port}{path}")).into_response()
    };
    let relaying = axum::Router::new().fallback(move |request: Request| async move {
        match request.headers().get("authorization") {
            Some(_) => StatusCode::IM_A_TEAPOT.into_response(),
            None => onward(real_port, request.uri().path()),
        }
    });
    let guarding = axum::Router::new().fallback(move |request: Request| async move {
        let (head, body) = request.into_parts();
        let body = axum::body::to_bytes(body, 1000).await.unwrap();
        let fields = head.uri.query().unwrap_or(str::from_utf8(&body).unwrap());
        let given = head.headers.get("authorization").map_or("", |it| it.to_str().unwrap());
        let is_known = given == format!("Basic {}", encoded(PASSWORD))
            || fields.ends_with("refresh_token=lasting");
        let is_scoped = fields.starts_with("scope=repository%3Ashop%2Fp%3Apull&service=front");
        let challenge =
            format!(r#"Bearer realm="https://127.0.0.1:{front_port}/token",service="front""#);
        match head.uri.path() {
            "/token" if is_known && is_scoped => r#"{"token":"brief"}"#.into_response(),
            "/v2/shop/p/manifests/denied" => StatusCode::FORBIDDEN.into_response(),
            "/v2/shop/p/manifests/busy" => StatusCode::TOO_MANY_REQUESTS.into_response(),
            "/v2/shop/p/manifests/circle" => Redirect::temporary("circle").into_response(),
            path if given == "Bearer brief" => onward(relay_port, path),
            _ => (StatusCode::UNAUTHORIZED, [("www-authenticate", challenge)]).into_response(),
        }
    });
    let _relay = serve(&relay, None, Default::default(), relaying);
    let _front = serve(&front, Some(certificates.acceptor()), Default::default(), guarding);
    let address = format!("127.0.0.1:{front_port}");
    let deploy = |tag: &str| format!("deploy p oci://{address}/shop/p:{tag}");

    rig.caddis(&deploy("one")).fails(1, &["certificate", "SSL_CERT_FILE"]);
    rig.project.environment.push(("SSL_CERT_FILE".into(), certificates.path("ca")));
    rig.caddis(&deploy("one")).fails(1, &["needs a password"]);
    rig.caddis(&deploy("denied")).fails(1, &["refused with 403", "who may pull shop/p"]);
    rig.caddis(&deploy("busy")).fails(1, &["429", "try again later"]);
    rig.caddis(&deploy("circle")).fails(1, &["redirects too many times"]);
    sign_in(&rig, &address, json!({ "auth": encoded("hunter2") }));
    rig.caddis(&deploy("one")).fails(1, &["refused the sign-in"]);
    sign_in(&rig, &address, json!({ "auth": encoded(PASSWORD) }));
    rig.caddis(&deploy("one")).succeeded();
    sign_in(&rig, &address, json!({ "identitytoken": "lasting" }));
    rig.caddis(&deploy("two")).succeeded();
    assert_versions(&rig, &[(&two, "live"), (&one, "previous")]);
}
