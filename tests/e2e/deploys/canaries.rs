//! Canaries on three hosts under load.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::*;

/// A handler with this body. `$message` points at its message, and 0 and 64 at a success and a reject.
fn behaving(project: &Project, name: &str, body: &str) -> String {
    let wasm = component_around(&format!(
        r#"(core module $code
            (memory (export "memory") 1)
            (global $free (mut i32) (i32.const 1024))
            (data (i32.const 64) "\01") (data (i32.const 72) "\02")
            (func (export "realloc") (param i32 i32 i32 i32) (result i32)
                global.get $free
                (global.set $free (i32.add (global.get $free) (i32.const 1024))))
            (func (export "handle") (param $message i32) (result i32) {body}))
        (core instance $core (instantiate $code))"#
    ));
    write_version(project, name, &wasm)
}

/// Publishes until the command ends, and returns that and how many messages it was.
fn under_load(
    rig: &Rig,
    command: &str,
    script: impl Fn(usize) -> &'static str + Sync,
) -> (Run, usize) {
    let is_over = AtomicBool::new(false);
    std::thread::scope(|scope| {
        let publisher = scope.spawn(|| {
            let mut count = 0;
            while !is_over.load(Relaxed) && count < 100_000 {
                rig.nats
                    .publish_all((count..count + 40).map(|it| ("in.p".into(), script(it).into())));
                count += 40;
                std::thread::sleep(std::time::Duration::from_millis(50));
            }
            count
        });
        let run = rig.caddis(command);
        is_over.store(true, Relaxed);
        (run, publisher.join().unwrap())
    })
}

#[test]
fn a_bad_canary_is_rolled_back_and_leaves_no_dead_letter_and_no_spent_attempt() {
    let rig = Rig::new(&format!("{DEPLOY}\nretry.max_attempts = 1\nlimits.fuel = 200_000_000"));
    let _hosts = [rig.run(), rig.run(), rig.run()];
    let first_digit = "(i32.load8_u (i32.load (local.get $message)))";
    let sometimes = format!("(i32.mul (i32.const 64) (i32.eq {first_digit} (i32.const 48)))");
    let mut sent = 0;
    for (name, body, cause) in [
        ("rejects", "i32.const 64", "reject"),
        ("traps", "unreachable", "trap"),
        ("spins", "(loop br 0) unreachable", "fuel"),
        ("sometimes", &sometimes, "reject"),
    ] {
        let digest = behaving(&rig, name, body);
        let (run, count) =
            under_load(&rig, &format!("deploy p {name}.wasm --canary 10 --for 1m"), |_| "ok");
        run.fails(3, &["rolled back", "by itself", &format!("the last was {cause}")]);
        assert_eq!(versions(&rig)[0], (digest, "rolled-back".into()));
        sent += count as u64;
    }
    assert_eq!(rig.nats.wait_until_settled("IN", "p"), sent);
    assert_eq!(rig.nats.count("CADDIS_DLQ"), 0);
}

#[test]
fn a_sound_canary_is_promoted_beside_poison_and_one_with_no_messages_is_not() {
    let rig = Rig::new(DEPLOY);
    let _hosts = [rig.run(), rig.run(), rig.run()];
    let digest = unruly(&rig, "sound");
    rig.caddis("deploy p sound.wasm --canary 50 --for 1s")
        .fails(3, &["only 0 messages", "which needs 100"]);
    let script = |number: usize| if number.is_multiple_of(20) { "reject poison" } else { "ok" };
    let (run, count) = under_load(&rig, "deploy p sound.wasm --canary 50 --for 5s", script);
    run.succeeded();
    wait_until_all_run(&rig, &digest, 3);
    rig.nats.wait_until_settled("IN", "p");
    assert_eq!(rig.nats.count("CADDIS_DLQ"), count / 20);
}

#[test]
fn a_canary_whose_output_has_no_stream_holds_nothing_up() {
    let rig = Rig::new(&format!("{DEPLOY}\nhandler = 'silent.wasm'\nallow.publish = ['nowhere']"));
    behaving(&rig, "silent", "i32.const 0");
    let _host = rig.run();
    unruly(&rig, "next");
    let (run, sent) =
        under_load(&rig, "deploy p next.wasm --canary 50 --for 1m", |_| "output nowhere");
    run.fails(3, &["rolled back", "the last was output"]);
    assert_eq!(rig.nats.wait_until_settled("IN", "p"), sent as u64);
    assert_eq!(rig.nats.count("CADDIS_DLQ"), 0);
}

#[test]
fn a_reject_after_a_write_stands_and_the_hosts_rule_without_the_command() {
    let config =
        format!("{STREAMS}[buckets.b]\n{}", pipeline("p", &format!("{DEPLOY}\nallow.kv = ['b']")));
    let rig = Rig::with_config(Version::Newest, &config);
    let _host = rig.run();
    let digest = unruly(&rig, "next");
    let mut command = rig.spawn("deploy p next.wasm --canary 100 --for 10m");
    wait_until("the canary", || versions(&rig) == [(digest.clone(), "canary".into())]);
    command.kill();
    wait_until("the host to try it", || {
        rig.nats.publish("in.p", "kv-put b key value; reject no");
        rig.nats.wait_until_settled("IN", "p");
        versions(&rig) == [(digest.clone(), "rolled-back".into())]
    });
    let letters = rig.dead_letters(rig.nats.count("IN"));
    assert!(letters.iter().any(|letter| rig.whole(letter).to_string().contains(&digest)));
    assert_eq!(rig.nats.stream("KV_b")["state"]["last_seq"], letters.len());
}
