use jiff::Timestamp;

use super::*;
use crate::model::IdBuilder;

const SUBJECT: &str = "caddis.queue.p.3";

fn some_id(number: u64) -> Id {
    IdBuilder::default().number(number).finish()
}

fn message(subject: &[u8], block: &[u8], payload: Vec<u8>) -> Message {
    let position = Position { stream: "IN".into(), sequence: 7, stored_at_ns: 1 << 60 };
    Message::decode(Some(position), 2, subject, block.to_vec().into(), payload.into())
}

fn replay() -> Message {
    let past = PastFailure {
        seq: 4,
        cause: "reject".into(),
        code: "closed".into(),
        reason: "the account is closed".into(),
        attempts: 1,
        failed_at: Timestamp::UNIX_EPOCH,
        replay_run: some_id(1).to_string(),
    };
    let replayed = Replayed {
        delivery: some_id(2),
        history: vec![past],
        parts: Some(some_id(3)),
        stored_outputs: vec![some_id(4)],
        original_payload: Bytes::new(),
    };
    let original = message(b"in.a", b"NATS/1.0\r\nNats-Msg-Id: 1\r\n\r\n", b"{}".into());
    Message { replays: 1, replayed: Some(Arc::new(replayed)), ..original }
}

fn write(message: &Message, max_payload: usize) -> Vec<Write> {
    let parts = parts_needed(message, max_payload);
    encode(message, message.attempt, SUBJECT.into(), parts, || some_id(5))
}

fn delivered(payload: Bytes, attempt: u32) -> Message {
    Message::decode(None, attempt, SUBJECT.as_bytes(), Bytes::new(), payload)
}

fn read(writes: &[Write], attempt: u32) -> Message {
    let (last, rest) = writes.split_last().unwrap();
    let copy = delivered(last.payload.clone(), attempt);
    match decode(&copy) {
        Content::Whole(message) => *message,
        Content::InParts(parts) => {
            assert!(parts.subjects().eq(rest.iter().map(|part| part.subject.clone())));
            parts.join(&copy, &Vec::from_iter(rest.iter().map(|part| part.payload.clone())))
        }
        Content::Blank | Content::Pack(_) => panic!("it is not one message"),
    }
}

fn assert_same(left: &Message, right: &Message) {
    assert_eq!(format!("{left:?}"), format!("{right:?}"));
}

#[test]
fn every_kind_of_message_comes_back_whole() {
    let flawed = replay().with_flaw(Failure::new(Cause::MaxDeliveries, "gone", "it is gone"));
    for original in [
        message(b"in.a", b"", Vec::new()),
        message(b"in.\xff", b"no version", vec![0, 255]),
        message(b"$KV.b.k", b"NATS/1.0\r\nNats-Marker-Reason: MaxAge\r\n\r\n", Vec::new()),
        Message { position: None, ..message(b"", b"", b"x".into()) },
        replay(),
        flawed,
    ] {
        let writes = write(&original, 1 << 20);
        assert!(matches!(&writes[..], [only] if only.headers.is_empty()));
        assert_eq!(writes[0].size(), size(&original));
        assert_same(&read(&writes, 1), &original);
        assert_eq!(read(&writes, 5).attempt, 5);
    }
    assert!(matches!(decode(&delivered(blank(SUBJECT.into()).payload, 1)), Content::Blank));
}

#[test]
fn fuzz_no_write_is_too_large_for_the_broker_that_took_the_message() {
    crate::fuzz::rounds(|random| {
        let max_payload = 1 << random.usize(10..14);
        let payload = (0..max_payload - random.usize(..max_payload / 2)).map(|it| it as u8);
        let original = Message { payload: payload.collect(), ..replay() };
        let writes = write(&original, max_payload);
        assert!(writes.iter().all(|write| write.size() + 256 <= max_payload));
        assert_same(&read(&writes, 1), &original);
    });
}

#[test]
fn fuzz_any_payload_is_a_message_a_blank_or_bounded_parts() {
    let large = Message { payload: vec![7; 2_000].into(), ..replay() };
    let packed = vec![pack(&[&replay(), &replay()], SUBJECT.into())];
    let samples = [write(&replay(), 1 << 20), write(&large, 1 << 10), packed];
    let samples = samples.map(|mut writes| writes.pop().unwrap().payload);
    crate::fuzz::bytes(&samples, |bytes| match decode(&delivered(bytes.to_vec().into(), 1)) {
        Content::Whole(message) => {
            assert!(bytes.ends_with(&message.payload));
            assert_same(&read(&write(&message, 1 << 20), 1), &message);
        }
        Content::InParts(parts) => {
            assert!(parts.subjects().count() <= MAX_PARTS);
            crate::model::subject::validate(parts.filter().trim_end_matches(".*")).unwrap();
        }
        Content::Pack(pack) => {
            assert!(pack.messages(&delivered(Bytes::new(), 1)).count() <= MAX_PACKED)
        }
        Content::Blank => assert_eq!(bytes[..2], [VERSION, BLANK]),
    });
}

#[test]
fn a_pack_has_a_fixed_format_and_gives_each_member_back() {
    let single = include_bytes!("../../../tests/stored/copy-v1.bin");
    let body = &single[HEAD_BYTES..];
    let field = [&(body.len() as u32).to_be_bytes(), body].concat();
    let twice = pack(&[&replay(), &replay()], SUBJECT.into()).payload;
    assert_eq!(twice, [&[1, 3, 0, 0, 0, 1], &field[..], &field].concat());

    let members = [message(b"in.a", b"", Vec::new()), replay(), message(b"\xff", b"?", vec![0])];
    let copy = delivered(pack(&members.each_ref(), SUBJECT.into()).payload, 2);
    let Content::Pack(pack) = decode(&copy) else { panic!() };
    (0..3).for_each(|it| assert_same(&pack.select(&copy, Some(it)).unwrap(), &members[it]));
    assert!(pack.select(&copy, Some(3)).is_none());
}

#[test]
fn what_cannot_be_read_is_kept_for_a_dead_letter() {
    let Content::Whole(message) = decode(&delivered("\x02later".into(), 1)) else { panic!() };
    assert_eq!(message.payload, "\x02later");
    assert!(message.flaw.unwrap().failure.reason.contains("a newer version"));
}

#[test]
fn the_stored_sample_opens() {
    let sample = Bytes::from_static(include_bytes!("../../../tests/stored/copy-v1.bin"));
    assert_same(&read(&[stored(SUBJECT.into(), sample)], 1), &replay());
}
