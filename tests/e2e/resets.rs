//! After a reset, nothing of one call can be seen by the next.

use std::collections::HashSet;

use caddis::model::{Cause, Outcome};

use crate::support::*;

/// An export with a name that Caddis would add, so that the component runs exactly as it is written.
const POSING: &str = r#"(core module $m (func (export "f"))) (core instance $m (instantiate $m))
    (func $f (canon lift (core func $m "f"))) (export "caddis-restore" (func $f))"#;

/// The guest of `resets.wat`, with text in place of some of its marks.
fn probing(changes: &[(&str, &str)]) -> Vec<u8> {
    let text = include_str!("resets.wat").to_owned();
    let text =
        changes.iter().fold(text, |text, (mark, new)| text.replace(&format!(";; {mark}"), new));
    component_around(&text)
}

fn prober(changes: &[(&str, &str)]) -> Sandbox {
    let project = Project::new("");
    project.write("h.wasm", probing(changes));
    Sandbox::new(&format!("handler = {:?}", project.path("h.wasm")))
}

/// What the guest saw or how it failed, with the memory that it used.
type Seen = (Result<Vec<u8>, Cause>, usize);

/// Also says how many instances the call made.
fn look(sandbox: &mut Sandbox, commands: &str) -> (Seen, u32) {
    let (outcome, cost) = (sandbox.run(commands), sandbox.take_cost());
    let report = match outcome {
        Outcome::Outputs(writes, _) => Ok(writes[0].payload.to_vec()),
        Outcome::Failed(failure) => Err(failure.cause),
        other => panic!("{other:?}"),
    };
    ((report, cost.memory_bytes), cost.new_instances)
}

#[test]
fn each_kind_of_state_is_put_back_or_costs_the_instance() {
    let (original, grants) = (prober(&[]), Sandbox::grants());
    let untouched = prober(&[("BESIDE", POSING)]);
    for (spoil, then, is_reset) in [
        ("w1w~", "", true),
        ("z0", "", true),
        ("f~", "", true),
        ("g1", "", true),
        ("w1s0w~s0f1", "", true),
        ("r0i0", "", true),
        ("m1", "", false),
        ("m1", "p0", false),
        ("h0", "h0", false),
        ("l0", "l0", false),
        ("w1g1t0", "", false),
    ] {
        let (new, _) = look(&mut untouched.sibling(&grants), then);
        assert_eq!(new.0.is_ok(), then != "p0");
        let mut sandbox = original.sibling(&grants);
        _ = look(&mut sandbox, spoil);
        assert_eq!(look(&mut sandbox, then), (new, u32::from(!is_reset)), "{spoil}");
    }
}

#[test]
fn every_call_pays_the_same_fuel_for_the_start_function() {
    let mut sandbox = prober(&[("START", "(call $obey (i32.const 102) (i32.const 9))")]);
    let [new, reset] = [1, 0].map(|instances| {
        sandbox.outputs("");
        Some(sandbox.take_cost()).filter(|cost| cost.new_instances == instances).unwrap().fuel
    });
    assert_eq!(reset, new);
}

#[test]
fn a_component_with_state_that_cannot_be_put_back_gets_new_instances() {
    let own_resource = [
        ("BESIDE", "(type $own (resource (rep i32))) (core func $new (canon resource.new $own))"),
        ("IMPORTS", r#"(import "host" "new" (func $new (param i32) (result i32)))"#),
        ("EXPORTS", r#"(export "new" (func $new))"#),
        ("COMMAND", "(call $see32 (call $new (i32.const 0)))"),
    ];
    let composed = "(component $c (core module $m) (core instance (instantiate $m))) (instance (instantiate $c))";
    let one = "(i32.const 0) (i32.const 0) (i32.const 1)";
    let drop_data = format!("(memory.init $passive {one}) (data.drop $passive)");
    let fill_table = format!("(table.init $table $elements {one})");
    let copy_table = format!("(table.copy $table $table {one})");
    for changes in [
        &[("COMMAND", "(table.set $table (i32.const 0) (ref.func $start))")][..],
        &[("COMMAND", "(table.fill $table (i32.const 0) (ref.func $start) (i32.const 1))")],
        &[("COMMAND", "(drop (table.grow $table (ref.null func) (i32.const 1)))")],
        &[("COMMAND", &drop_data)],
        &[("COMMAND", &fill_table)],
        &[("COMMAND", &copy_table)],
        &[("COMMAND", "(elem.drop $elements)")],
        &[("BESIDE", composed)],
        &[("BESIDE", POSING)],
        &own_resource,
    ] {
        let mut sandbox = prober(changes);
        let first = look(&mut sandbox, "g1");
        assert!(first.0.0.is_ok(), "{changes:?}");
        assert_eq!(look(&mut sandbox, "g1"), first, "{changes:?}");
    }
}

#[test]
fn random_numbers_never_repeat_even_if_they_are_taken_at_the_start() {
    let seeding = [("START", "(global.set $seen (call $insecure))")];
    for (changes, commands, instances) in
        [(&[][..], "r0", 1), (&[], "i0", 1), (&[], "e0", 1), (&seeding, "", 20)]
    {
        let mut sandbox = prober(changes);
        let (seen, made): (HashSet<_>, Vec<_>) = (0..20)
            .map(|_| look(&mut sandbox, commands))
            .map(|(seen, made)| (seen.0.unwrap(), made))
            .unzip();
        assert_eq!((seen.len(), made.iter().sum::<u32>()), (20, instances), "{commands}");
    }
}

#[test]
fn the_log_says_once_that_a_start_function_rules_out_resets() {
    for (start, lines) in [("", 0), ("(global.set $seen (call $insecure))", 1)] {
        let rig = Rig::new("handler = \"h.wasm\"");
        rig.write("h.wasm", probing(&[("START", start)]));
        let host = rig.run();
        rig.nats.publish_numbered("in.p", "", 5);
        rig.nats.wait_for_count("OUT", 5);
        assert_eq!(host.log().matches("since its start-up code").count(), lines);
    }
}

#[test]
fn a_seed_for_hash_tables_may_be_taken_at_the_start() {
    let mut sandbox = prober(&[("START", "(call $seed (i32.const 0))")]);
    assert_eq!([(); 3].map(|()| look(&mut sandbox, "g1").1), [1, 0, 0]);
}

#[test]
fn a_reset_instance_behaves_as_a_new_one_after_any_calls() {
    let (original, grants) = (prober(&[]), Sandbox::grants());
    let untouched = prober(&[("BESIDE", POSING)]);
    // Side by side, so that calls which spin do change threads.
    side_by_side(0..3, |seed| {
        let (mut random, mut sandbox) = (fastrand::Rng::with_seed(seed), original.sibling(&grants));
        let (calls, mut instances) = (400, 0);
        for call in 0..calls {
            let command = |random: &mut fastrand::Rng| {
                let verbs = match random.u8(..100) {
                    0 => "mphlt",
                    1..4 => "fs",
                    _ => "wwwwgz",
                };
                [random.choice(verbs.chars().collect::<Vec<_>>()).unwrap(), random.char('!'..='~')]
            };
            let commands: String = (0..random.u8(..4)).flat_map(|_| command(&mut random)).collect();
            let (seen, made) = look(&mut sandbox, &commands);
            let (new, _) = look(&mut untouched.sibling(&grants), &commands);
            assert_eq!(seen, new, "seed {seed}, call {call}: {commands}");
            instances += made;
        }
        assert!(instances < calls / 10, "seed {seed}: {instances} instances");
    });
}

#[test]
fn a_rust_handler_needs_one_instance_for_small_and_large_messages() {
    let mut sandbox = Sandbox::new("");
    for padding in [0, 10_000, 300_000, 0] {
        assert_eq!(sandbox.echo(&format!("log hello; echo #{}", "x".repeat(padding)))["calls"], 1);
    }
    assert_eq!(sandbox.take_cost().new_instances, 1);
}
