//! The config of databases, and what `caddis check` finds in them.

use super::*;

#[test]
fn settings_that_cannot_work_are_refused_without_showing_the_password() {
    let table = |name: &str, url: &str| format!("\n[databases.{name}]\nurl = \"{url}\"\n");
    let (port, once) = (Port::reserve(), "allow.sql = [\"main\"]\nonce = true\n");
    let main = table("main", &url_at(port.number));
    let two =
        format!("allow.sql = [\"main\", \"b\"]\nonce = true{}", table("b", &url_at(port.number)));
    for (settings, database, problem) in [
        ("allow.sql = [\"main\"]", &main, "must set `once`"),
        ("allow.sql = [\"mian\"]\nonce = false", &main, "did you mean `main`?"),
        ("once = true", &main, "names none"),
        (&two, &main, "two databases"),
        (
            &format!("{once}order.key = \"subject\"\nstate = true"),
            &main,
            "`state` is kept on the broker",
        ),
        (&format!("{once}ack = \"none\""), &main, "never gets a message again"),
        (
            &format!("{once}{}", pipeline("q", once)),
            &format!("{main}max_connections = 1"),
            "each needs a connection",
        ),
        (once, &table("main", &format!("postgres://app:{PASSWORD}/x@127.0.0.1/app")), "%2F"),
        (once, &table("main", &format!("host=127.0.0.1 password={PASSWORD}")), "must begin with"),
        (once, &format!("{main}pasword = \"{PASSWORD}\""), "did you mean `password`?"),
    ] {
        let run =
            Project::at(&port.url(), &(config_of_p(settings) + database)).caddis("check --offline");
        run.fails(2, &[problem]);
        assert_lacks(run.all(), PASSWORD);
    }
}

#[test]
fn check_names_what_a_role_lacks_and_its_advice_works() {
    let database = database();
    database.run_as_admin(&format!(
        "CREATE ROLE worker LOGIN PASSWORD '{PASSWORD}' CONNECTION LIMIT 5"
    ));
    database.run_as_admin("REVOKE CREATE ON SCHEMA public FROM PUBLIC");
    let url = format!("postgres://worker@127.0.0.1:{}/app", database.port.number);
    let table = format!("[databases.main]\nurl = \"{url}\"\npassword.file = \"password\"");
    let rig = Rig::new(&format!("{BY_ID}{table}"));
    let check = |code, parts: &[&str]| {
        let run = rig.caddis("check");
        run.fails(code, parts);
        assert_lacks(run.all(), PASSWORD);
        run.all().lines().find_map(|line| Some(line.split_once("run: ")?.1.to_owned()))
    };
    rig.write("password", format!("{PASSWORD}x"));
    check(2, &["password authentication failed", "check `databases.main.password`"]);
    rig.write("password", PASSWORD);
    let advice = check(
        2,
        &["as worker without TLS", "lacks the privilege CREATE", "takes only 5 connections"],
    );
    assert_eq!(database.run("SELECT to_regclass('caddis_handled')"), ["NULL"]);

    let _host = rig.run();
    rig.nats.publish("in.p", r#"{"id": 1, "script": "echo"}"#);
    assert_has(
        rig.wait_until_blocked("p", "unavailable"),
        "cannot create the table caddis_handled",
    );
    database.run(&advice.unwrap());
    rig.nats.echoes(1);
    database.run("REVOKE UPDATE, DELETE ON caddis_handled FROM worker");
    rig.nats.publish("in.p", r#"{"id": 2, "script": "echo"}"#);
    assert_has(
        rig.wait_until_blocked("p", "unavailable"),
        "permission denied for table caddis_handled",
    );
    database.run(&check(2, &["denies UPDATE, DELETE on public.caddis_handled"]).unwrap());
    assert_eq!(check(0, &["is valid"]), None);
    rig.nats.echoes(2);
}
