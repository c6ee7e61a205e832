//! `new`, `schema` and `completions`, and how `dev` starts.

use std::fs;

use caddis::config::cases::Stored;
use serde_json::Value;

use crate::docs::{configs, pages};
use crate::support::*;

#[test]
fn new_overwrites_nothing_and_refuses_a_name_that_would_not_build() {
    let project = Project::new("");
    project.caddis("new nested/my-handler").succeeded();
    let config = fs::read_to_string(project.path("nested/my-handler/config.toml")).unwrap();
    ["[pipelines.my-handler]", "release/my_handler.wasm"]
        .iter()
        .for_each(|part| assert_has(&config, part));
    project.caddis("new nested").fails(2, &["exists already"]);
    project.caddis("new config.toml").fails(2, &["cannot name a project"]);
    for name in ["Greeter", "9lives", "serde"] {
        project.caddis(&format!("new {name}")).fails(2, &["cannot name a project"]);
        assert!(!project.path(name).exists());
    }
}

#[test]
fn the_schema_takes_the_manuals_configs_and_refuses_slips() {
    let schema = serde_json::from_str(&Project::new("").caddis("schema").text()).unwrap();
    let (mut schemas, mut compiler) = (boon::Schemas::new(), boon::Compiler::new());
    compiler.add_resource("urn:config", schema).unwrap();
    let index = compiler.compile("urn:config", &mut schemas).unwrap();
    let check = |config: &str| {
        // Like an editor, this takes a date for text.
        let Stored(json) = toml::from_str(config).unwrap();
        let config: Value = serde_json::from_str(&json).unwrap();
        schemas.validate(&config, index).map_err(|error| format!("{error:#}"))
    };
    pages()
        .iter()
        .flat_map(|page| configs(page))
        .for_each(|config| assert_eq!(check(&config), Ok(()), "{config}"));
    assert_eq!(check(&pipeline("p", "")), Ok(()));
    for slip in [
        "concurency = 1",
        "concurrency = 0",
        "mode = \"cor\"",
        "ack_wait = 30",
        "order.key = \"tenant\"",
        "retry.skip_retries_on = [\"reject\"]",
        "config.key.vault = \"a\"",
    ] {
        assert!(check(&pipeline("p", slip)).is_err(), "{slip}");
    }
}

#[test]
fn bash_completes_commands_and_flags() {
    let project = Project::new("");
    project.write("completions", project.caddis("completions bash").text());
    let script = "source completions; COMP_WORDS=(caddis dlq replay --r); COMP_CWORD=3; _caddis caddis --r replay; echo ${COMPREPLY[*]}";
    assert_eq!(project.command("bash").args(["-c", script]).output().unwrap().stdout, b"--rate\n");
}

#[test]
fn dev_waits_for_a_first_build_that_works_and_publish_waits_for_dev() {
    let config = format!(
        "dev.build = \"cp src/ready.wasm handler.wasm\"\n{STREAMS}{}",
        pipeline("p", "handler = \"handler.wasm\"")
    );
    let project =
        Project::new(&config).with("NATS_SERVER", Version::Newest.program().to_str().unwrap());
    let mut dev = project.spawn("dev");
    dev.wait_for_log("the build failed");
    project.write("message", "output out.a 2");
    let mut publish = project.spawn("publish in.p message");
    publish.wait_for_log("waiting for `caddis dev`");
    fs::create_dir(project.path("src")).unwrap();
    fs::copy(guest("unruly"), project.path("src/ready.wasm")).unwrap();
    project.write("src/note", "");
    dev.wait_for_log("p  output  out.a xx");
    assert_eq!(publish.exit_code(), Some(0));

    // No stream is declared for these grants, so a stand-in follows them.
    for (round, grant) in ["first", "second"].into_iter().enumerate() {
        project.write(
            "config.toml",
            config.replace("allow.publish = [\"out.>", &format!("allow.publish = [\"{grant}")),
        );
        wait_until(grant, || dev.log().matches(" reloaded ").count() > round);
        project
            .caddis_with_input("publish in.p", format!("output {grant} 1").as_bytes())
            .succeeded();
        dev.wait_for_log(&format!("output  {grant} x"));
    }
    fs::remove_file(project.path("src/ready.wasm")).unwrap();
    project.write("src/note", "changed");
    dev.wait_for_log("the old version keeps running");
    project.write("config.toml", config + "concurency = 1");
    dev.wait_for_log("the last build failed, so this reload keeps the old handler");
    dev.wait_for_log("the reload failed");
    project.caddis("status").fails(2, &["running", "the last reload failed"]);
    dev.stop();
}

#[test]
fn build_and_wrap_say_what_they_lack() {
    let project = Project::new(&config_of_p(""));
    project.caddis("build").fails(2, &["no `[dev]`"]);
    project.write("shell.wat", "(component (core module) (core instance (instantiate 0)))");
    project.write("needy.wasm", wat::parse_str(r#"(module (import "env" "f" (func)))"#).unwrap());
    project.caddis("wrap shell.wat needy.wasm -o out.wasm").fails(1, &["does not fit", "`env`"]);
    project.caddis("wrap shell.wat shell.wat -o out.wasm").fails(1, &["is not a core module"]);
    assert!(!project.path("out.wasm").exists());
}
