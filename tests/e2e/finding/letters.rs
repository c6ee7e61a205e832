//! The filters that look into dead letters.

use serde_json::json;

use super::{VERSIONS, order};
use crate::support::*;

#[test]
fn letters_are_chosen_by_key_text_id_and_handler() {
    side_by_side(VERSIONS, |version| {
        let rig = Rig::with_config(version, &config_of_p("order = \"strict\""));
        let mut host = rig.run();
        rig.nats.publish_all((1..=50).map(|id| ("in.p".into(), order(id, "reject no").into())));
        // This letter's payload is stored in parts.
        let large = order(4, &format!("reject no #{} needle", "x".repeat((1 << 20) - 200)));
        rig.nats.publish("in.p", large);
        let whole = rig.whole(&rig.dead_letters(51)[8]);
        host.stop();
        let listed = |filters: &str| {
            let letters = rig.caddis(&format!("dlq list --json {filters}")).json();
            Vec::from_iter(letters.iter().map(|letter| letter["seq"].as_u64().unwrap()))
        };
        let [id, digest] = ["id", "handler_digest"].map(|field| whole[field].as_str().unwrap());
        assert_eq!(listed("--match json:/id=4"), [4, 51]);
        assert_eq!(listed("--match json:/id=4 --cause reject --limit 1"), [4]);
        assert_eq!(listed("--contains needle"), [51]);
        assert_has(rig.caddis("dlq list --match json:/id=99").stderr, "try --contains");
        assert_eq!(listed(&format!("--id {id}")), [9]);
        assert_eq!(listed(&format!("--handler sha256:{digest:.12}")).len(), 51);
        assert!(listed(&format!("--handler {}", &digest[1..])).is_empty());
        assert_eq!(rig.caddis("dlq summary --json --contains :4").json()[0]["count"], json!(12));
        assert_eq!(rig.caddis("dlq export --all --match json:/id=7").json().len(), 1);

        rig.caddis("dlq replay --all --yes --match json:/id=4").succeeded();
        rig.caddis("dlq drop 1 2 --yes --match json:/id=2").succeeded();
        rig.caddis(&format!("dlq drop --all --yes --id {id}")).succeeded();
        assert_eq!(rig.nats.count("CADDIS_REPLAY"), 2);
        assert_eq!(listed("--limit 7"), [1, 3, 5, 6, 7, 8, 10]);
        for wrong in ["--contains=", "--handler=", "--id=7", "--match=json:/id="] {
            rig.caddis(&format!("dlq drop --all --yes {wrong}")).fails(2, &[]);
        }
    });
}
