//! An interpreter is compiled once for all versions of its handler, which then run as the file says.

use std::fs;

use serde_json::Value;
use wasm_encoder::{CodeSection, Component, Module, ModuleSection, RawSection};
use wasmparser::{Parser, Payload};

use crate::support::*;

/// Rejects with the text in its data, after adding one to its first byte and putting the number of
/// its pages in its last.
fn handler(text: &str, pages: u32, more: &str) -> Vec<u8> {
    as_interpreter(&component_around(&format!(
        r#"(core module $code
            (memory (export "memory") {pages})
            (data (i32.const 0) "\01\00\00\00\00\00\00\00\02")
            (data (i32.const 24) "\40\00\00\00\06")
            (data (i32.const 64) "{text}")
            (func (export "realloc") (param i32 i32 i32 i32) (result i32) i32.const 1024)
            (func (export "handle") (param i32) (result i32)
                (i32.store8 (i32.const 64) (i32.add (i32.load8_u (i32.const 64)) (i32.const 1)))
                (i32.store8 (i32.const 69) (i32.add (memory.size) (i32.const 48)))
                i32.const 0)
            {more})
        (core instance $core (instantiate $code))"#
    )))
}

/// Gives the first function as much code as an interpreter has, after its return.
fn as_interpreter(wasm: &[u8]) -> Vec<u8> {
    const RETURN_NOP_END: [u8; 3] = [0x0f, 0x01, 0x0b];
    let (mut component, mut module, mut depth) = (Component::new(), Module::new(), 0);
    for payload in Parser::new(0).parse_all(wasm).map(Result::unwrap) {
        let raw = payload.as_section().map(|(id, range)| RawSection { id, data: &wasm[range] });
        match (payload, raw) {
            (Payload::Version { .. }, _) => depth += 1,
            (Payload::End(_), _) => {
                depth -= 1;
                (depth == 1).then(|| component.section(&ModuleSection(&module)));
            }
            (Payload::CodeSectionStart { .. }, Some(raw)) => {
                let reader = wasmparser::BinaryReader::new(raw.data, 0);
                let (mut code, [leave, nop, end]) = (CodeSection::new(), RETURN_NOP_END);
                for body in wasmparser::CodeSectionReader::new(reader).unwrap() {
                    let body = body.unwrap().as_bytes();
                    let padding = vec![nop; if code.is_empty() { 4 << 20 } else { 0 }];
                    code.raw(&[&body[..body.len() - 1], &[leave], &padding, &[end]].concat());
                }
                module.section(&code);
            }
            (Payload::ModuleSection { .. }, _) | (_, None) => {}
            (_, Some(raw)) if depth == 1 => _ = component.section(&raw),
            (_, Some(raw)) => _ = module.section(&raw),
        }
    }
    component.finish()
}

fn project() -> Project {
    let config = pipeline("p", "handler = \"h.wasm\"\nconcurrency = 1");
    Project::new(&format!("cache_dir = \"cache\"\n{STREAMS}{config}"))
        .with("NATS_SERVER", Version::Newest.program().to_str().unwrap())
}

fn entries(project: &Project) -> usize {
    fs::read_dir(project.path("cache")).unwrap().count()
}

#[test]
fn an_edit_to_data_or_to_the_size_of_memory_leaves_the_interpreter_compiled() {
    let project = project();
    // With no cache, a component is compiled whole.
    let uncached = Project::new("").with("XDG_CACHE_HOME", "/dev/null/none");
    let invoke = |project: &Project, wasm: &[u8]| {
        project.write("h.wasm", wasm);
        project.caddis_with_input("invoke h.wasm --json", b"")
    };
    let reason = |wasm: Vec<u8>| {
        let [apart, whole] = [&project, &uncached].map(|project| {
            let report: Value = serde_json::from_slice(&invoke(project, &wasm).stdout).unwrap();
            ["reason", "fuel", "memory_bytes"].map(|field| report[field].clone())
        });
        assert_eq!(apart, whole);
        (apart[0].as_str().unwrap().to_owned(), entries(&project))
    };
    // Each version has an entry, and the interpreter has one.
    assert_eq!(reason(handler("rame ?", 1, "")), ("same 1".into(), 2));
    assert_eq!(reason(handler("ddit ?", 3, "")), ("edit 3".into(), 3));

    invoke(&project, &handler("", 4_000, "")).fails(2, &["starts with 250.0 MiB of memory"]);
    assert_eq!(entries(&project), 4);

    // Code that names a data segment cannot be parted from it.
    let copies = "(func (memory.init 2 (i32.const 0) (i32.const 0) (i32.const 0)))";
    assert_eq!(reason(handler("vhole?", 2, copies)), ("whole2".into(), 5));
}

#[test]
fn dev_keeps_the_interpreter_and_no_other_host_uses_its_code() {
    let project = project();
    project.write("h.wasm", handler("eirst?", 1, ""));
    let mut dev = project.spawn("dev");
    dev.wait_for_log("ready;");
    project.write("next.wasm", handler("kater?", 2, ""));
    fs::rename(project.path("next.wasm"), project.path("h.wasm")).unwrap();
    dev.wait_for_log(" reloaded ");
    assert_eq!(entries(&project), 3);

    project.caddis_with_input("publish in.p --lines", b"a\nb\nc").succeeded();
    wait_until("three like calls", || dev.log().matches(": later2").count() >= 3);
    assert!(!dev.log().contains("needs a new instance"));
    dev.stop();
    assert_has(project.caddis("check --offline").succeeded().stderr, "compiling");
}
