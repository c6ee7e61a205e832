//! Logins and TLS.

use serde_json::json;

use super::*;

#[test]
fn each_sslmode_and_login_does_what_it_does_in_libpq() {
    let (own, foreign) = (Certificates::new(), Certificates::new());
    let logins = "hostssl all secure 127.0.0.1/32 scram-sha-256
        hostnossl all open 127.0.0.1/32 password
        hostssl all signed 127.0.0.1/32 trust clientcert=verify-ca
        host all app,old 127.0.0.1/32 md5";
    let database = Postgres::start_with("", logins, Some(&own));
    let role = |name| format!("CREATE ROLE {name} LOGIN PASSWORD '{PASSWORD}';");
    let roles = ["secure", "open", "signed"].map(role).concat();
    database.run_as_admin(&format!("{roles} SET password_encryption = md5; {}", role("old")));
    let (port, closed) = (database.port.number, Port::reserve());
    let (ca, other_ca) = (own.path("ca"), foreign.path("ca"));
    let identity = format!("sslcert={}&sslkey={}", own.path("cert"), own.path("key"));
    let socket = format!("host={}", database.socket_folder().display());
    let failover = format!("host=127.0.0.1,127.0.0.1&port={},{port}", closed.number);
    let standby = "target_session_attrs=read-write&options=-c%20default_transaction_read_only%3Don";

    // Each gives whether it is encrypted, or a part of its problem.
    for (user, query, expected) in [
        ("app", "", Ok(true)),
        ("app", "sslmode=disable", Ok(false)),
        ("app", "sslmode=allow", Ok(false)),
        ("secure", "sslmode=allow", Ok(true)),
        ("secure", "sslmode=disable", Err("no pg_hba.conf entry")),
        ("open", "sslmode=prefer", Ok(false)),
        ("open", "sslmode=require", Err("no pg_hba.conf entry")),
        ("old", "sslmode=require", Ok(true)),
        ("app", &format!("sslmode=require&sslrootcert={other_ca}"), Err("TLS failed")),
        ("app", &format!("sslmode=verify-ca&sslrootcert={ca}&host=localhost"), Ok(true)),
        (
            "app",
            &format!("sslmode=verify-full&sslrootcert={ca}&host=localhost"),
            Err("not valid for name"),
        ),
        ("app", &format!("sslmode=verify-full&sslrootcert={ca}"), Ok(true)),
        ("app", &format!("sslrootcert={other_ca}"), Err("TLS failed")),
        ("app", "sslmode=verify-full", Err("UnknownIssuer")),
        ("app", "channel_binding=require", Ok(true)),
        ("old", "channel_binding=require", Err("SCRAM-SHA-256-PLUS")),
        ("signed", &identity, Ok(true)),
        ("signed", "sslmode=require", Err("client certificate")),
        ("app", "password=wrong", Err("password authentication failed")),
        ("app", &socket, Ok(false)),
        ("app", &failover, Ok(true)),
        ("app", standby, Err("takes no writes")),
    ] {
        let url = format!("postgres://{user}:{PASSWORD}@127.0.0.1:{port}/app?{query}");
        let mut sandbox = sandbox_at(&url, AT_LEAST_ONCE);
        let script = "query select ssl from pg_stat_ssl where pid = pg_backend_pid()";
        match expected {
            Ok(is_encrypted) => {
                assert_eq!(
                    answers(&mut sandbox, script)[0]["rows"],
                    json!([[is_encrypted]]),
                    "{url}"
                );
            }
            Err(problem) => {
                let reason = outage(sandbox.run(script)).reason;
                assert_has(&reason, problem);
                assert_lacks(reason, PASSWORD);
            }
        }
    }
}

#[test]
fn the_servers_own_encoding_and_styles_do_not_show() {
    let database =
        Postgres::start("client_encoding = LATIN1\ndatestyle = 'SQL, DMY'\nextra_float_digits = 0");
    let pooler = PgBouncer::start(&database, 1);
    for port in [&database.port, &pooler.port] {
        let mut sandbox = sandbox_at(&url_at(port.number), AT_LEAST_ONCE);
        for _ in 0..3 {
            let script = r#"query select length($1), chr(233), '1/2/2026'::date, 0.1::float8 + 0.2 | ["é€"]"#;
            let expected = json!([[2, "é", "2026-02-01", 0.30000000000000004]]);
            assert_eq!(answers(&mut sandbox, script)[0]["rows"], expected);
        }
    }
    let mut sandbox = sandbox_at(&format!("{}?sslmode=require", database.url()), AT_LEAST_ONCE);
    assert_has(outage(sandbox.run("sql select 1")).reason, "offers no TLS");
}
