use super::replay::HISTORY_KEPT;
use super::*;
use crate::fuzz;
use crate::model::{Cause, Header, Namespace, Write, headers, subject};

fn random_letter(random: &mut fastrand::Rng, max_payload: usize) -> DeadLetter {
    let mut bytes = |most: usize| -> Vec<u8> {
        let length = [0, 1, random.usize(..=most), most - random.usize(..most.min(900)), most]
            [random.usize(..5)];
        (0..length).map(|_| *random.choice(b" %a\r\n\xff\xc3\xa9").unwrap()).collect()
    };
    let mut text = |most| String::from_utf8_lossy(&bytes(most)).into_owned();
    let failure = Failure {
        backtrace: text(4_000),
        guest_output: text(4_000),
        stored_outputs: vec![IdBuilder::default().finish(); text(3_000).len()],
        ..Failure::new(Cause::Trap, text(128), text(2_000))
    };
    let position = Position { stream: "IN é".into(), sequence: u64::MAX, stored_at_ns: u64::MAX };
    let message = Message::decode(
        Some(position),
        3,
        &bytes(4_000),
        bytes(max_payload.min(65_535)).into(),
        bytes(max_payload).into(),
    );
    let mut letter =
        DeadLetter::new("p", "c", &"d".repeat(64), &message, &failure, jiff::Timestamp::UNIX_EPOCH);
    letter.correct(bytes(max_payload).into());
    letter
}

#[test]
fn two_letters_of_one_delivery_share_no_parts() {
    let first = random_letter(&mut fastrand::Rng::with_seed(1), 2_048);
    let second = DeadLetter { failed_at: jiff::Timestamp::MAX, ..first.clone() };
    assert_ne!(first.parts_id(), second.parts_id());
}

#[test]
fn any_message_is_stored_within_the_limits_and_comes_back_whole() {
    let (mut random, namespace) = (fastrand::Rng::with_seed(11), Namespace::default());
    for max_payload in [2_048, 8_192, 100_000].into_iter().flat_map(|size| [size; 60]) {
        let letter = random_letter(&mut random, max_payload);
        let writes = letter.encode(&namespace, max_payload);
        assert!(writes.iter().all(|write| write.size() <= max_payload));
        assert!(block_of(writes.last().unwrap()).len() <= headers::MAX_BLOCK_BYTES);
        let parts = (writes.len() > 1).then(|| letter.parts_id());
        assert_eq!(read_back(&writes), DeadLetter { parts, ..letter });
    }
}

fn block_of(write: &Write) -> String {
    let lines: String =
        write.headers.iter().map(|h| format!("{}: {}\r\n", h.name, h.value)).collect();
    format!("NATS/1.0\r\n{lines}\r\n")
}

/// What a reader gets once these writes are stored.
fn read_back(writes: &[Write]) -> DeadLetter {
    let last = writes.last().unwrap();
    let (mut letter, parts) =
        DeadLetter::decode(block_of(last).as_bytes(), &last.payload, Detail::Whole).unwrap();
    for Parts { field, key, count } in parts {
        let part = |index| {
            writes.iter().find(|w| w.subject == format!("caddis.parts.{key}.{index}")).unwrap()
        };
        field.set(&mut letter, (0..count).flat_map(|index| part(index).payload.clone()).collect());
    }
    letter
}

fn delivered(block: &[u8], payload: Bytes) -> Message {
    Message::decode(None, 2, b"caddis.replay.p", Bytes::copy_from_slice(block), payload)
}

/// A plain letter, one with the longest history, and one whose payload needs parts.
fn sample_letters() -> [DeadLetter; 3] {
    let position = Position { stream: "IN".into(), sequence: 7, stored_at_ns: 9 };
    let message =
        Message::decode(Some(position), 3, b"in.p", "NATS/1.0\r\nA: 1\r\n\r\n".into(), "x".into());
    let failure = Failure::new(Cause::Reject, "code", "100% wrong\n");
    let plain = DeadLetter::new("p", "c", "digest", &message, &failure, Timestamp::UNIX_EPOCH);
    let past = plain.clone().into_replayed(&message).replayed.unwrap().history[0].clone();
    let old = DeadLetter { history: vec![past; HISTORY_KEPT], position: None, ..plain.clone() };
    let large = DeadLetter { payload: vec![0; 10_000].into(), ..plain.clone() };
    [plain, old, large]
}

/// Anyone who may publish to the dead-letter stream decides what is read, and then replayed.
#[test]
fn fuzz_a_letter_that_reads_is_replayed_unchanged_in_valid_writes() {
    let namespace = Namespace::default();
    let samples =
        sample_letters().map(|letter| block_of(letter.encode(&namespace, 4_096).last().unwrap()));
    fuzz::bytes(&samples, |block| {
        let Ok((letter, parts)) = DeadLetter::decode(block, &"x".into(), Detail::Whole) else {
            return;
        };
        for Parts { key, .. } in parts {
            let subject = namespace.parts_subject(&format!("{key}.0"));
            assert_eq!(subject::validate(&subject), Ok(()));
            assert!(key.starts_with(&letter.parts.unwrap().to_string()), "its parts can be freed");
        }
        let writes = letter.encode_replay(5, "run", &namespace, 1 << 20);
        for write in &writes {
            assert_eq!(subject::validate(&write.subject), Ok(()));
            assert_eq!(write.headers.iter().try_for_each(Header::validate), Ok(()));
        }
        let replay = delivered(block_of(writes.last().unwrap()).as_bytes(), "x".into());
        assert_eq!(DeadLetter::origin_of(&replay), (5, &*letter.key));
        let read = read_back(&writes);
        assert_eq!(read.key, letter.claim_id(5).to_string());
        assert_eq!(DeadLetter { key: letter.key.clone(), parts: letter.parts, ..read }, letter);
    });
}

#[test]
fn fuzz_a_replay_that_fails_again_is_a_readable_letter_with_a_bounded_history() {
    let namespace = Namespace::default();
    let samples = sample_letters()
        .map(|letter| block_of(letter.encode_replay(5, "run", &namespace, 4_096).last().unwrap()));
    fuzz::bytes(&samples, |block| {
        let Ok((letter, _)) = DeadLetter::decode(block, &"x".into(), Detail::Whole) else { return };
        let message = letter.clone().into_replayed(&delivered(block, "x".into()));
        let failure = Failure::new(Cause::Trap, "", "again");
        let again = DeadLetter::new("p", "c", "digest", &message, &failure, Timestamp::UNIX_EPOCH);
        let read = read_back(&again.encode(&namespace, 1 << 20));
        assert_eq!(read.history.len(), HISTORY_KEPT.min(letter.history.len() + 1));
        assert_eq!(read.history.last().unwrap().cause, letter.cause);
        assert_eq!((read.attempts, read.replays), (2, letter.replays.saturating_add(1)));
        assert_eq!(
            (read.subject, read.header_block, read.payload, read.position),
            (letter.subject, letter.header_block, letter.payload, letter.position)
        );
    });
}
