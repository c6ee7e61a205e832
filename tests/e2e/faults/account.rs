//! Reads the streams and demands exactly one output or one dead letter for each input.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use crate::support::Client;

#[derive(Debug, Default)]
struct Fate {
    payload: Vec<u8>,
    outputs: u32,
    dead_letters: u32,
}

pub fn for_every_input(nats: &Client, published: usize) -> String {
    let mut fates: BTreeMap<u64, Fate> = BTreeMap::new();
    nats.read_each("IN", |sequence, input| {
        _ = fates.insert(sequence, Fate { payload: input.payload.into(), ..Fate::default() })
    });
    let distinct: BTreeSet<&[u8]> = fates.values().map(|fate| &*fate.payload).collect();
    assert_eq!(distinct.len(), published, "the broker lost confirmed inputs");

    nats.read_each("OUT", |_, output| {
        let echo: Value = serde_json::from_slice(&output.payload).unwrap();
        let fate = fates.get_mut(&echo["seq"].as_u64().unwrap()).unwrap();
        assert_eq!(echo["payload"].as_str().unwrap().as_bytes(), fate.payload);
        fate.outputs += 1;
    });
    nats.read_each("CADDIS_DLQ", |_, letter| {
        let sequence =
            letter.headers.unwrap().get("Caddis-Sequence").unwrap().as_str().parse().unwrap();
        let fate = fates.get_mut(&sequence).unwrap();
        assert_eq!(letter.payload, fate.payload);
        fate.dead_letters += 1;
    });

    let is_healthy = |fate: &Fate| !fate.payload.windows(6).any(|word| word == b"always");
    let count = |is: &dyn Fn(&Fate) -> bool| fates.values().filter(|fate| is(fate)).count();
    let lost = count(&|fate| fate.outputs + fate.dead_letters == 0);
    let doubled = count(&|fate| fate.outputs + fate.dead_letters > 1);
    let misjudged =
        count(&|fate| if is_healthy(fate) { fate.dead_letters > 0 } else { fate.outputs > 0 });
    let (outputs, dead) = (count(&|fate| fate.outputs > 0), count(&|fate| fate.dead_letters > 0));
    let tally = format!(
        "{} inputs, {outputs} outputs, {dead} dead letters, {lost} lost, {doubled} doubled, {misjudged} misjudged",
        fates.len()
    );
    let first = fates
        .iter()
        .find(|(_, fate)| fate.outputs + fate.dead_letters != 1)
        .map(|(sequence, _)| sequence);
    assert!(lost + doubled + misjudged == 0, "{tally}; the first is sequence {first:?}");
    tally
}
