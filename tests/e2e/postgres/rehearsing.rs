//! `invoke`, `test` and `diff` never commit.

use serde_json::json;

use super::*;

#[test]
fn invoke_and_diff_run_on_the_real_database_and_roll_back() {
    let mut database = database();
    database.run(
        "INSERT INTO t VALUES (1); CREATE TABLE late (n int UNIQUE DEFERRABLE INITIALLY DEFERRED)",
    );
    let rig =
        rig(&database, "allow.sql = [\"main\"]\nonce = true\nconfig.secret.file = \"secret\"");
    rig.write("secret", "hunter2");
    let invoke = |flags: &str, script: &str| {
        rig.caddis_with_input(&format!("invoke --pipeline p{flags}"), script.as_bytes())
    };
    let script = r#"try insert into t values (1); sql insert into t values (2, $1) | ["SECRET"]; query select count(*) from t"#;
    let report = invoke(" --json", script).json().remove(0);
    assert_has(&report["outputs"][0]["payload"], "[[2]]");
    assert_eq!(report["statements"][0]["sqlstate"], "23505");
    assert_has(
        invoke("", script).text(),
        "main: insert into t values (2, $1) [\"[secret]\"]\n         1 row, rolled back",
    );
    invoke("", "sql insert into late values (1), (1)").fails(1, &["sql-23505"]);

    rig.nats.create_stream(json!({ "name": "IN", "subjects": ["in.>"] }));
    rig.nats.publish("in.p", "sql insert into t values (3)");
    rig.nats.publish("in.p", "sql insert into t values (4, 'NONCE')");
    let diff = || rig.caddis(&format!("diff p {} --json", guest("unruly").display())).json();
    let found = diff();
    assert_eq!(
        (&found[0]["seq"], &found[0]["changes"][0]["at"]),
        (&json!(2), &json!("statement 1"))
    );
    assert_eq!((&found[1]["same"], &found[1]["changed_outputs"]), (&json!(1), &json!(1)));
    assert_eq!(numbers(&database), "1");
    assert_eq!(database.run("SELECT to_regclass('caddis_handled')"), ["NULL"]);
    database.kill();
    assert_eq!(diff()[0]["not_compared"], 2);
}

#[test]
fn a_case_gives_canned_answers_and_needs_no_database() {
    let config = config_of_p(&format!("{AT_LEAST_ONCE}[databases.main]\nurl.env = \"NOT_SET\""));
    let port = Port::reserve();
    let project = Project::at(&port.url(), &config);
    let test = |case: &str| {
        project.write("case.toml", format!("[[case]]\nname = \"x\"\n{case}"));
        project.caddis("test case.toml")
    };
    let insert = "message.text = 'sql INSERT  into t values ($1, $2, $3) | [1, null, [255]]'\n";
    let expect =
        |more: &str| format!("{insert}sql = [{{ statement = 'insert into t', {more} }}]\n");
    test(&(expect("parameters = [1, {}, { hex = 'ff' }]") + "outputs = []")).succeeded();
    test(&(expect("sqlstate = '23505'") + "failure = { cause = 'reject', code = 'sql-23505' }"))
        .succeeded();
    test(&(expect("no_answer = true") + "failure.cause = 'unavailable'")).succeeded();
    test(&(expect("parameters = [2]") + "outputs = []"))
        .fails(1, &["parameters of insert into t", "[1, null, \\xff]"]);
    test(&format!("{insert}outputs = []")).fails(1, &["INSERT  into t"]);
    test("message.text = 'ok'\noutputs = []\nsql = [{ statement = 'unused' }]")
        .fails(1, &["unused"]);
    test(&(expect("rows = [[1]]") + "outputs = []")).fails(2, &["does not fit `columns`"]);
    let answer = "sql = [{ statement = 'select', columns = ['n'], rows = [[7]] }]";
    test(&format!("message.text = 'query select'\n{answer}\noutputs = []")).fails(1, &["out.echo"]);
}

#[test]
fn a_case_on_a_real_database_sees_its_earlier_steps_and_leaves_nothing() {
    let (database, port) = (database(), Port::reserve());
    let project =
        Project::at(&port.url(), &config_of_p(&format!("{AT_LEAST_ONCE}{}", database.table())));
    let case = r#"[[case]]
        name = "steps"
        database = true
        sql_before = [{ statement = "insert into t values (1)" }]
        [[case.step]]
        message.text = "sql insert into t values (2); try insert into t values (1); sql set search_path = none"
        [[case.step]]
        message.text = "sql insert into t values (3); sql insert into t values (2)"
        failure = { cause = "reject", code = "sql-23505" }
        sql_after = [{ statement = "select n, note from t order by n", rows = [[1, {}], [2, {}]] }]
        "#;
    project.write("case.toml", case.repeat(2));
    assert_has(project.caddis("test case.toml").text(), "2 cases passed");
    project.write("case.toml", case.replace("[2, {}]]", "[3, {}]]"));
    project.caddis("test case.toml").fails(1, &["[[1, null], [2, null]]"]);
    let broken = case.replace("sql insert into t values (3);", "sql select repeat('x', 20000000);");
    project.write("case.toml", broken.replace(r#""reject", code = "sql-23505""#, r#""retry""#));
    project.caddis("test case.toml").fails(1, &["an earlier statement was interrupted"]);
    assert_eq!(numbers(&database), "");
}
