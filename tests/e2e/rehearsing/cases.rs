use std::fs;

use crate::support::*;

fn project_with(cases: impl AsRef<[u8]>) -> Project {
    let settings = "allow.kv = [\"b\"]\nallow.http = [\"https://api.test\"]\nconfig.secret.env = \"UNSET\"\n[buckets.b]";
    let project = Project::new(&pipeline("p", settings));
    fs::create_dir(project.path("tests")).unwrap();
    project.write("tests/cases.toml", cases);
    project
}

const PASSING: &str = r#"
[[case]]
name = "outputs"
message.text = "output out.a 2; header Kind first; output out.b"
outputs = [{ subject = "out.a", text = "xx", headers.kind = "first" }, { base64 = "" }]

[[case]]
name = "JSON by value"
config.script = "forward out.copy"
message.json = '{ "b": null, "a": [1.0] }'
outputs = [{ json = '{"a":[1],"b":null}' }]

[[case]]
name = "buckets"
kv.b = { n = 41, kept = "text" }
message.text = "kv-count b n"
outputs = [{}]
kv_after.b = { n = 42, kept = "text" }

[[case]]
name = "an outage"
message.text = "http https://api.test/a; http https://api.test/a"
http = [
  { url = "https://api.test/a", method = "post", request.text = "ping", response.text = "pong" },
  { url = "https://api.test/a", status = 503 },
]
failure = { cause = "unavailable", code = "http-503" }

[[case]]
name = "a panic"
config.secret = "a stand-in"
message.text = "panic it is SECRET"
failure = { cause = "trap", reason = "is a stand-in" }
"#;

#[test]
fn passing_cases_need_no_broker_and_no_secret() {
    assert_has(project_with(PASSING).caddis("test").text(), "5 cases passed");
    let as_windows_saves_it = format!("\u{feff}{}", PASSING.replace('\n', "\r\n"));
    assert!(
        project_with(as_windows_saves_it)
            .caddis("test --json")
            .json()
            .iter()
            .map(|case| &case["passed"])
            .eq([true; 5].iter())
    );
}

#[test]
fn numbers_in_config_and_headers_are_what_was_typed() {
    let cases = r#"
        [[case]]
        name = "config"
        config.secret = +4930123
        message.text = "reject call SECRET"
        failure = { cause = "reject", reason = "call +4930123" }

        [[case]]
        name = "headers"
        message.text = "output out.a; header Version 1.10"
        outputs = [{ headers.Version = 1.10 }]
    "#;
    assert_has(project_with(cases).caddis("test").text(), "2 cases passed");
}

#[test]
fn each_kind_of_expectation_can_fail_and_says_how() {
    let project = project_with("");
    for (from, to, shown) in [
        (
            "text = \"xx\"",
            "text = \"xy\"",
            &["FAIL  outputs (tests/cases.toml:2)", "expected \"xy\"", "got      \"xx\""][..],
        ),
        ("subject = \"out.a\"", "subject = \"out.z\"", &["output 1 subject"]),
        ("kind = \"first\"", "kind = \"last\"", &["output 1 header kind"]),
        (", { base64 = \"\" }", "", &["output 2", "expected (nothing)", "got      out.b"]),
        ("\"a\":[1]", "\"a\":[2]", &["output 1 /a/0", "expected 2", "got      1.0"]),
        ("n = 42", "n = 43", &["kv b n"]),
        ("request.text = \"ping\"", "request.text = \"pang\"", &["POST https://api.test/a"]),
        (
            "a\", status = 503",
            "b\", status = 503",
            &["request", "got      POST https://api.test/a"],
        ),
        (
            "status = 503 },",
            "status = 503 }, { url = \"https://api.test/c\" }",
            &["expected https://api.test/c"],
        ),
        ("http-503", "http-502", &["got      unavailable [http-503]"]),
        ("is a stand-in", "is another", &["outcome", "explode"]),
    ] {
        assert!(PASSING.contains(from), "{from}");
        project.write("tests/cases.toml", PASSING.replace(from, to));
        project.caddis("test").fails(1, &[shown, &["1 of 5 cases failed"]].concat());
    }
}

#[test]
fn a_mistake_in_a_case_exits_2_and_names_its_line() {
    let project = project_with("");
    project.caddis("test").fails(2, &["has no cases"]);
    project.caddis("test absent.toml").fails(2, &["absent.toml: No such file"]);
    for (body, shown) in [
        ("message.text = \"ok\"", "either `outputs` or a `failure`"),
        ("output = []", "did you mean `outputs`?"),
        ("outputs = []\nkv_after.bb.n = 1", "may not use bucket `bb`"),
        ("outputs = []\nkv.b.\"a b\" = 1", "not a valid key"),
        ("outputs = []\nmessage.subject = \"in.q\"", "never gets a message on `in.q`"),
        ("[[case.http]]\nurl = \"https://api.test\"\noutputs = []", "move it above"),
        ("failure.cause = \"rejected\"", "did you mean `reject`?"),
        ("outputs = [{ text = \"a\", base64 = \"\" }]", "a body is given twice"),
        ("outputs = [{ json = \"a\" }]", "is not JSON"),
        ("outputs = [{ file = \"absent\" }]", "cannot read absent"),
    ] {
        project.write("tests/cases.toml", format!("[[case]]\nname = \"a\"\n{body}\n"));
        project.caddis("test").fails(2, &["tests/cases.toml:", shown]);
    }
}

#[test]
fn the_manuals_case_passes_on_the_checkout_plugin() {
    let block = |page: &str, mark: &str| {
        let text = fs::read_to_string(format!("{ROOT}/docs/{page}")).unwrap();
        let mut blocks =
            text.split("```toml\n").skip(1).map(|rest| rest.split("```").next().unwrap());
        blocks.find(|block| block.contains(mark)).unwrap().to_owned()
    };
    let config = block("examples.md", "pipelines.checkout");
    let project = Project::new(&config.replace(
        "target/wasm32-wasip2/release/checkout.wasm",
        guest("checkout").to_str().unwrap(),
    ));
    project.write("cases.toml", block("testing.md", "[[case]]"));
    assert_has(project.caddis("test cases.toml").text(), "2 cases passed");
}
