//! Reads the streams and demands exactly one output or one dead letter for each input.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use serde_json::Value;

use super::Pattern;
use crate::support::Client;

#[derive(Debug, Default)]
struct Fate {
    subject: String,
    payload: Vec<u8>,
    outputs: u32,
    dead_letters: u32,
}

impl Fate {
    fn is_healthy(&self) -> bool {
        !self.payload.windows(6).any(|word| word == b"always")
    }
}

pub fn for_every_input(nats: &Client, pattern: Pattern, published: usize) -> String {
    let mut fates: BTreeMap<u64, Fate> = BTreeMap::new();
    nats.read_each("IN", |sequence, input| {
        fates.insert(
            sequence,
            Fate {
                subject: input.subject.to_string(),
                payload: input.payload.into(),
                ..Fate::default()
            },
        );
    });
    let distinct: BTreeSet<&[u8]> = fates.values().map(|fate| &*fate.payload).collect();
    assert_eq!(distinct.len(), published, "the broker lost confirmed inputs");

    let (mut latest, mut most_in_a_batch) = (HashMap::new(), 0);
    nats.read_each("OUT", |_, output| {
        let echo: Value = serde_json::from_slice(&output.payload).unwrap();
        let sequence = echo["seq"].as_u64().unwrap();
        let fate = fates.get_mut(&sequence).unwrap();
        assert_eq!(echo["payload"].as_str().unwrap().as_bytes(), fate.payload);
        fate.outputs += 1;
        most_in_a_batch = most_in_a_batch.max(echo["batch"].as_u64().unwrap());
        if pattern == Pattern::Ordered {
            let before = latest.insert(fate.subject.clone(), sequence);
            assert!(
                before < Some(sequence),
                "on {}, {sequence} came after {before:?}",
                fate.subject
            );
        }
    });
    assert_eq!(most_in_a_batch, if pattern == Pattern::Batch { 20 } else { 0 });
    nats.read_each("CADDIS_DLQ", |_, letter| {
        let sequence =
            letter.headers.unwrap().get("Caddis-Sequence").unwrap().as_str().parse().unwrap();
        let fate = fates.get_mut(&sequence).unwrap();
        assert_eq!(letter.payload, fate.payload);
        fate.dead_letters += 1;
    });

    let (outputs, dead) =
        fates.values().fold((0, 0), |sum, fate| (sum.0 + fate.outputs, sum.1 + fate.dead_letters));
    let inputs = fates.len();
    if pattern == Pattern::Dedupe {
        fates = by_key(fates);
    }
    let count = |is: &dyn Fn(&Fate) -> bool| fates.values().filter(|fate| is(fate)).count();
    let lost = count(&|fate| fate.outputs + fate.dead_letters == 0);
    let doubled = count(&|fate| fate.outputs + fate.dead_letters > 1);
    let misjudged =
        count(&|fate| if fate.is_healthy() { fate.dead_letters > 0 } else { fate.outputs > 0 });
    let tally = format!(
        "{inputs} inputs, {outputs} outputs, {dead} dead letters, {lost} lost, {doubled} doubled, {misjudged} misjudged"
    );
    let first = fates
        .iter()
        .find(|(_, fate)| fate.outputs + fate.dead_letters != 1)
        .map(|(sequence, _)| sequence);
    assert!(lost + doubled + misjudged == 0, "{tally}; the first is sequence {first:?}");
    tally
}

/// One fate for each key. A dead letter frees its key, so a failing twin may have one of its own.
fn by_key(fates: BTreeMap<u64, Fate>) -> BTreeMap<u64, Fate> {
    let mut keys: HashMap<String, (u64, Fate)> = HashMap::new();
    for (sequence, fate) in fates {
        if let Some((_, first)) = keys.get_mut(&fate.subject) {
            (first.outputs, first.dead_letters) =
                (first.outputs + fate.outputs, first.dead_letters.max(fate.dead_letters));
        } else {
            keys.insert(fate.subject.clone(), (sequence, fate));
        }
    }
    keys.into_values().collect()
}
