//! Handlers in WebAssembly's text format, for what no compiler would write.

/// A handler that returns no outputs, with more in its core module and beside it.
pub fn component(in_module: &str, beside: &str) -> Vec<u8> {
    component_around(&format!(
        r#"{beside}
        (core module $code
            (memory (export "memory") 1)
            (func (export "realloc") (param i32 i32 i32 i32) (result i32) i32.const 1024)
            (func (export "handle") (param i32) (result i32) i32.const 0)
            {in_module})
        (core instance $core (instantiate $code))"#
    ))
}

/// `core` must make an instance `$core` that exports `memory`, `realloc` and `handle`.
pub fn component_around(core: &str) -> Vec<u8> {
    let text = format!(
        r#"(component
            {core}
            (type $header (record (field "name" string) (field "value" string)))
            (type $position (record (field "stream-name" string) (field "sequence" u64) (field "stored-at-ns" u64)))
            (type $message (record (field "id" string) (field "subject" string) (field "headers" (list $header))
                (field "payload" (list u8)) (field "position" (option $position)) (field "reply-to" (option string))
                (field "attempt" u32) (field "replays" u32)))
            (type $output (record (field "subject" string) (field "headers" (list $header)) (field "payload" (list u8))
                (field "dedupe-id" (option string))))
            (type $problem (record (field "code" string) (field "reason" string) (field "retry-after-ms" (option u64))))
            (type $failure (variant (case "retry" $problem) (case "unavailable" $problem) (case "reject" $problem)))
            (func $handle (param "message" $message) (result (result (list $output) (error $failure)))
                (canon lift (core func $core "handle") (memory (core memory $core "memory")) (realloc (core func $core "realloc"))))
            (instance $handler
                (export "header" (type $header)) (export "position" (type $position)) (export "message" (type $message))
                (export "output" (type $output)) (export "problem" (type $problem)) (export "failure" (type $failure))
                (export "handle" (func $handle)))
            (export "caddis:handler/handler@0.1.0" (instance $handler)))"#
    );
    wat::parse_str(text).unwrap()
}
