//! `caddis state`

use super::{STREAM, settings};
use crate::support::*;

#[test]
fn values_are_set_read_listed_and_deleted_before_any_host_has_run() {
    side_by_side(Version::BOTH, |version| {
        let rig = Rig::with_config(version, &config_of_p(&settings("state.max_value = \"3MiB\"")));
        rig.caddis("state get p a").fails(1, &["`a` has no value"]);
        assert_eq!(rig.caddis("state list p --json").text(), "");
        let large: Vec<u8> = (0..2_500_000_u32).map(|it| (it % 251) as u8).collect();
        rig.caddis("state set p a -5").succeeded();
        rig.caddis_with_input("state set p b\x1b[2J", b"\x1b[2J").succeeded();
        rig.caddis_with_input("state set p large", &large).succeeded();
        assert_eq!(rig.caddis("state get p a").text(), "-5");
        assert!(rig.caddis("state get p large").succeeded().stdout == large);

        let listed = rig.caddis("state list p").text();
        assert_has(&listed, r"b\u{1b}[2J");
        assert_lacks(&listed, "\x1b");
        assert_eq!(rig.caddis("state list p --json --limit 2").json().len(), 2);
        assert_eq!(rig.caddis("state list p --json --prefix a").json()[0]["value"], "-5");

        assert_eq!(rig.caddis("state delete p large --json").json()[0]["had_value"], true);
        assert_eq!(rig.caddis("state delete p never --json").json()[0]["had_value"], false);
        rig.caddis("state get p large").fails(1, &["no value"]);
        assert_eq!(rig.nats.count(STREAM), 3);
        assert_eq!(rig.status("p")["state_keys"], 3);
    });
}

#[test]
fn a_wrong_call_is_explained() {
    let config = config_of_p(&settings("state.max_value = 4")) + &pipeline("plain", "");
    let rig = Rig::with_config(Version::Newest, &config);
    rig.caddis("state set p a 12345").fails(2, &["state.max_value"]);
    rig.caddis_with_input("state set p a", b"12345").fails(2, &["state.max_value"]);
    rig.caddis(&format!("state set p {} 1", "k".repeat(1_025))).fails(2, &["1 to 1024"]);
    rig.caddis("state list plain").fails(2, &["`state = true` under [pipelines.plain]"]);
    rig.caddis("timers list p").fails(2, &["`timers = true` under [pipelines.p]"]);
    rig.caddis("state list plan").fails(2, &["did you mean `plain`"]);
}

#[test]
fn a_sweep_takes_what_is_cleared_or_expired_and_nothing_else() {
    side_by_side(Version::BOTH, |version| {
        let short_lived = "subjects = [\"in.q.*\"]\norder.key = \"subject\"\nstate.ttl = \"2s\"";
        let config = config_of_p(&settings("ack_wait = \"1s\""))
            + &pipeline("q", &format!("{short_lived}\nack_wait = \"1s\""));
        let rig = Rig::with_config(version, &config);
        let _host = rig.run();
        let hash = "0".repeat(32);
        rig.caddis("state set p kept 0").succeeded();
        let subject = rig.nats.read(STREAM)[0].subject.replace(".key.", ".part.");
        for index in 0..2 {
            rig.nats.publish(&format!("{subject}.{hash}.{index}"), "left over");
            // The second may belong to a commit that is still to come.
            if index == 0 {
                rig.caddis("state set p kept 1").succeeded();
            }
        }
        for command in ["set p cleared 1", "delete p cleared", "set q expired 1"] {
            rig.caddis(&format!("state {command}")).succeeded();
        }
        wait_until("the value to expire", || rig.caddis("state get q expired").code == 1);
        wait_until("the sweeps", || {
            rig.nats.count(STREAM) <= 2 && rig.nats.count("CADDIS_STATE_q") == 0
        });
        assert_eq!(rig.caddis("state get p kept").text(), "1");
        assert!(rig.nats.read(STREAM)[1].subject.ends_with(&format!("{hash}.1")));
    });
}
