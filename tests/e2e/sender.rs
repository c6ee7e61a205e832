//! The one HTTP sender, against local mocks and a resolver of the test's own.

use std::io::{BufRead as _, BufReader, Read as _, Write as _};
use std::net::{IpAddr, Shutdown, TcpListener, TcpStream};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use async_trait::async_trait;
use caddis::model::{CapabilityError, Http as _, HttpRequest, HttpResponse, Outcome, Reach};
use caddis::outbound::{Resolver, Sender};
use serde_json::json;

use crate::support::*;

/// Gives loopback for every name, and counts the questions.
#[derive(Default)]
struct Loopback(AtomicUsize);

#[async_trait]
impl Resolver for Loopback {
    async fn resolve(&self, _: &str) -> std::io::Result<Vec<IpAddr>> {
        self.0.fetch_add(1, SeqCst);
        Ok(vec![[127, 0, 0, 1].into()])
    }
}

fn get(sender: &Sender, url: &str, reach: Reach) -> Result<HttpResponse, CapabilityError> {
    send(sender, "GET", url, reach)
}

fn send(
    sender: &Sender,
    method: &str,
    url: &str,
    reach: Reach,
) -> Result<HttpResponse, CapabilityError> {
    let request = HttpRequest {
        method: method.into(),
        url: url.parse().unwrap(),
        headers: Vec::new(),
        body: "".into(),
        reach,
        max_response_bytes: 99,
        room: None,
    };
    RUNTIME.block_on(sender.send(request))
}

#[test]
fn a_wildcard_never_reaches_loopback_and_an_exact_origin_may() {
    let (mock, names) = (Mock::start(), Arc::new(Loopback::default()));
    let (sender, port) = (Sender::new(None, names.clone()).unwrap(), mock.port.number);
    let named = format!("http://api.shop.test:{port}/ok");
    assert_eq!(get(&sender, &named, Reach::Anywhere).unwrap().status, 200);
    assert_eq!(names.0.load(SeqCst), 1, "it connects to the address that it checked");

    for host in ["api.shop.test", "127.0.0.1", "2130706433", "[::ffff:127.0.0.1]"] {
        let result = get(&sender, &format!("http://{host}:{port}/ok"), Reach::PublicOnly);
        assert!(matches!(result, Err(CapabilityError::Denied(_))), "{host}: {result:?}");
    }
    assert_eq!(mock.calls(), 1);
}

#[test]
fn https_trusts_a_private_authority_only_when_told_to() {
    let (files, mut mock) = (Certificates::new(), Mock::stopped());
    mock.serve(Some(&files));
    let url = |host: &str| format!("https://{host}:{}/ok?key=hunter2", mock.port.number);
    let trusting =
        Sender::new(Some(Path::new(&files.path("ca"))), Arc::new(Loopback::default())).unwrap();
    assert_eq!(get(&trusting, &url("api.shop.test"), Reach::Anywhere).unwrap().status, 200);

    let wary = Sender::new(None, Arc::new(Loopback::default())).unwrap();
    for (sender, host) in [(&wary, "api.shop.test"), (&trusting, "other.shop.test")] {
        let error = get(sender, &url(host), Reach::Anywhere).unwrap_err();
        assert_has(&error, "certificate");
        assert_lacks(error, "hunter2");
    }
}

#[test]
fn a_damaged_block_does_not_cost_a_bundle_its_sound_authority() {
    let (files, mut mock) = (Certificates::new(), Mock::stopped());
    mock.serve(Some(&files));
    let (path, sound) = (files.path("bundle"), std::fs::read_to_string(files.path("ca")).unwrap());
    let load = |bundle: String| {
        std::fs::write(&path, bundle).unwrap();
        Sender::new(Some(Path::new(&path)), Arc::new(Loopback::default()))
    };
    let url = format!("https://api.shop.test:{}/ok", mock.port.number);
    for damaged in [sound.replacen("MI", "!!", 1), format!("{}\n", &sound[..99])] {
        let sender = load(format!("{damaged}{sound}{damaged}")).unwrap();
        assert_eq!(get(&sender, &url, Reach::Anywhere).unwrap().status, 200);
        assert_has(load(damaged).err().unwrap(), "holds no PEM certificate");
    }
}

#[test]
fn only_a_safe_request_is_sent_again_when_its_connection_closes_and_only_once() {
    // How many requests each connection answers, before it closes on the next.
    for (method, answers, is_answered) in
        [("GET", &[1, 1][..], true), ("GET", &[1, 0], false), ("POST", &[1], false)]
    {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}/", listener.local_addr().unwrap());
        let server = std::thread::spawn(move || {
            for (&answers, socket) in answers.iter().zip(listener.incoming()) {
                let socket = socket.unwrap();
                let lines = BufReader::new(&socket).lines().map_while(Result::ok);
                for (number, _) in lines.filter(String::is_empty).enumerate() {
                    if number == answers {
                        break;
                    }
                    (&socket).write_all(b"HTTP/1.1 204 No Content\r\n\r\n").unwrap();
                }
            }
            listener
        });
        let sender = Sender::new(None, Arc::new(Loopback::default())).unwrap();
        send(&sender, method, &url, Reach::Anywhere).unwrap();
        let second = send(&sender, method, &url, Reach::Anywhere);
        assert_eq!(second.is_ok(), is_answered, "{method} {answers:?}: {second:?}");
        drop(sender);
        let listener = server.join().unwrap();
        listener.set_nonblocking(true).unwrap();
        assert!(listener.accept().is_err(), "{method} {answers:?} was sent once too often");
    }
}

#[test]
fn a_connection_that_the_server_closed_while_idle_is_closed_and_costs_no_request() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}/", listener.local_addr().unwrap());
    let sender = Sender::new(None, Arc::new(Loopback::default())).unwrap();
    for _ in 0..2 {
        let mut socket = std::thread::scope(|scope| {
            let asking = scope.spawn(|| send(&sender, "POST", &url, Reach::Anywhere));
            let socket = listener.accept().unwrap().0;
            answer_one(&socket);
            assert_eq!(asking.join().unwrap().unwrap().status, 204);
            socket
        });
        socket.shutdown(Shutdown::Write).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        assert_eq!(socket.read(&mut [0]).unwrap(), 0);
    }
}

/// Returns the head of the request.
fn answer_one(mut socket: &TcpStream) -> Vec<String> {
    let lines = BufReader::new(socket).lines().map(Result::unwrap);
    let head = lines.take_while(|line| !line.is_empty()).collect();
    socket.write_all(b"HTTP/1.1 204 No Content\r\n\r\n").unwrap();
    head
}

#[test]
fn a_request_names_its_host_and_carries_the_login_of_its_url() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    let server = std::thread::spawn(move || answer_one(&listener.accept().unwrap().0));
    let sender = Sender::new(None, Arc::new(Loopback::default())).unwrap();
    get(&sender, &format!("http://ann:a%40b@{address}/a b?c=d#e"), Reach::Anywhere).unwrap();
    let mut head = server.join().unwrap();
    head.sort();
    let expected = [
        "GET /a%20b?c=d HTTP/1.1",
        "accept: */*",
        "authorization: Basic YW5uOmFAYg==",
        &format!("host: {address}"),
        concat!("user-agent: caddis/", env!("CARGO_PKG_VERSION")),
    ];
    assert_eq!(head, expected);
}

#[test]
fn a_request_whose_connection_does_not_open_takes_one_that_comes_free() {
    /// Answers its first question only.
    struct Once(Arc<Loopback>);

    #[async_trait]
    impl Resolver for Once {
        async fn resolve(&self, name: &str) -> std::io::Result<Vec<IpAddr>> {
            let found = self.0.resolve(name).await;
            if self.0.0.load(SeqCst) > 1 { std::future::pending().await } else { found }
        }
    }

    let (listener, names) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::<Loopback>::default());
    let url = format!("http://api.shop.test:{}/", listener.local_addr().unwrap().port());
    let sender = Arc::new(Sender::new(None, Arc::new(Once(names.clone()))).unwrap());
    let ask = || {
        let (sender, url) = (sender.clone(), url.clone());
        std::thread::spawn(move || get(&sender, &url, Reach::Anywhere))
    };
    let (first, socket, second) = (ask(), listener.accept().unwrap().0, ask());
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    wait_until("a second lookup", || names.0.load(SeqCst) == 2);
    for asking in [first, second] {
        answer_one(&socket);
        assert_eq!(asking.join().unwrap().unwrap().status, 204);
    }
}

#[test]
fn a_compressed_answer_is_decoded_within_the_limit() {
    const PLAIN: &str = "plain plain plain plain";
    const GZIP: &str = "1f8b08000000000002032bc849cccc53284027010e3ded2717000000";
    const BROTLI_IN_GZIP: &str =
        "1f8b0800000000000003931663f8d11bb275bf5f727173b042a2a2bfcc035f0600fc47e33615000000";
    const TWO_ZSTD_FRAMES: &str =
        "28b52ffd200c610000706c61696e20706c61696e2028b52ffd200b590000706c61696e20706c61696e";
    const ZEROS_17_MIB: &str =
        "cbffff3f002400e2b14072effff8ffff078004401c1680eefd5ffdff3f000980382c00ddfb07";
    let mock = Mock::start();
    let mut sandbox = Sandbox::new(&mock.grant());
    let url = |status, coding, hex| format!("{}/encoded?{status}&{coding}&{hex}", mock.origin());
    let text = hex::encode(PLAIN);
    for verb in ["http", "wasi-http"] {
        for (coding, hex) in [
            ("gzip", GZIP),
            ("X-Gzip", GZIP),
            ("deflate", "789c2bc849cccc5328402701687308b1"),
            ("deflate", "2bc849cccc5328402701"),
            ("br", "1b1600f88d54b5bf4e637383532061214f1ce04d00"),
            ("zstd", "28b52ffd201765000030706c61696e200100994b11"),
            ("zstd", TWO_ZSTD_FRAMES),
            ("br,gzip", BROTLI_IN_GZIP),
            ("gzip", &text),
            ("utf-8", &text),
        ] {
            let echo = sandbox.echo(&format!("{verb} {}", url(200, coding, hex)));
            assert_eq!(echo["result"], json!([200, PLAIN]), "{verb} {coding}");
        }
        for (coding, hex, reason) in [
            ("br", ZEROS_17_MIB, "larger than 16.0 MiB"),
            ("br", "115e5800e03752d5fe3a8dcd0d4e8184853c71006f02", "window is too large"),
            ("gzip", &GZIP[..40], "does not match its Content-Encoding"),
        ] {
            assert_has(
                sandbox.failure(&format!("{verb} {}", url(200, coding, hex))).reason,
                reason,
            );
        }
        let echo = sandbox.echo(&format!("{verb} {}", url(404, "gzip", &GZIP[..40])));
        assert_eq!(echo["result"][0], 404);
    }
    let mut asking = |verb| {
        let script = format!("{verb} {} accept-encoding:gzip", url(200, "gzip", GZIP));
        sandbox.echo(&script)["result"][1].clone()
    };
    assert_eq!(asking("http"), PLAIN);
    assert_eq!(asking("wasi-http"), *String::from_utf8_lossy(&hex::decode(GZIP).unwrap()));
}

#[test]
fn both_interfaces_share_the_rules_and_the_connections() {
    let (mock, other) = (Mock::start(), Mock::start());
    let (mut sandbox, origin) = (Sandbox::new(&mock.grant()), mock.origin());
    for verb in ["http", "wasi-http"] {
        assert_eq!(
            sandbox.echo(&format!("{verb} {origin}/ok"))["result"],
            json!([200, "POST ping"])
        );
        assert_eq!(sandbox.echo(&format!("{verb} {origin}/redirect"))["result"][0], 307);
        let denied = sandbox.failure(&format!("{verb} {}/ok", other.origin()));
        assert_has(
            denied.guest_output,
            &format!("[pipelines.p.allow]: http = [{:?}]", other.origin()),
        );
    }
    assert_eq!((mock.calls(), mock.seen.lock().peers.len(), other.calls()), (4, 1, 0));
    for verb in ["http", "wasi-http"] {
        assert_has(
            sandbox.failure(&format!("{verb} {origin}/huge")).reason,
            "larger than 16.0 MiB",
        );
    }
}

#[test]
fn requests_are_bounded_in_time_count_and_form() {
    let mock = Mock::start();
    let origin = mock.origin();
    let outcome = Sandbox::new(&format!("{}limits.http_timeout = \"200ms\"", mock.grant()))
        .run(&format!("http {origin}/hang"));
    assert!(
        matches!(outcome, Outcome::Unavailable(failure) if failure.reason.contains("within 200ms"))
    );

    let mut sandbox = Sandbox::new(&mock.grant());
    for (script, reason) in [
        (format!("http-forever {origin}/ok"), "at most 1000 HTTP requests"),
        (format!("http {origin}/ok Host:inner.test"), "may be set only by Caddis"),
        (format!("http {origin}/ok A:b\r\nInjected:1"), "invalid value"),
        ("http file:///absent".into(), "must begin with http"),
    ] {
        assert_has(sandbox.failure(&script).reason, reason);
    }
}
