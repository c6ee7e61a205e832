//! Every message that the broker accepted can be dead-lettered, whole.

use std::io::{BufRead as _, BufReader, Write as _};
use std::net::TcpStream;

use base64::prelude::{BASE64_STANDARD, Engine as _};
use serde_json::{Value, json};

use crate::support::*;

/// Stores bytes that a client library would refuse to send.
pub fn publish_raw(server: &Server, subject: &[u8], headers: &[u8], payload: &[u8]) {
    let mut socket = TcpStream::connect(("127.0.0.1", server.port.number)).unwrap();
    let sizes = format!(" reply {} {}\r\n", headers.len(), headers.len() + payload.len());
    let opening = b"CONNECT {\"verbose\":false,\"headers\":true}\r\nSUB reply 1\r\nHPUB ";
    socket
        .write_all(&[opening, subject, sizes.as_bytes(), headers, payload, b"\r\n"].concat())
        .unwrap();
    let mut lines = BufReader::new(socket).lines().map(Result::unwrap);
    assert_lacks(lines.find(|line| line.starts_with('{')).unwrap(), "error");
}

fn decoded(letter: &Value, field: &str) -> Vec<u8> {
    BASE64_STANDARD.decode(letter[field].as_str().unwrap()).unwrap()
}

#[test]
fn the_largest_messages_come_back_whole() {
    for version in Version::BOTH {
        let rig = Rig::with_config(version, &format!("{STREAMS}{}", pipeline("p", "")));
        let _host = rig.run();
        let mut random = fastrand::Rng::with_seed(5);
        let mut noise = |length: usize| (0..length).map(|_| random.u8(..)).collect::<Vec<u8>>();
        let block = format!("NATS/1.0\r\nBig: {}\r\n\r\n", "h".repeat(65_535 - 19)).into_bytes();
        assert_eq!(block.len(), 65_535);
        let steering = b"NATS/1.0\r\nNats-Expected-Stream: IN\r\nNats-Msg-Id: a\r\n\r\n".to_vec();
        let messages = [
            (vec![], noise(1 << 20)),
            (block.clone(), noise(9)),
            (block, noise((1 << 20) - 65_535)),
            (steering, noise(9)),
            (vec![], vec![]),
        ];
        for (index, (headers, payload)) in messages.iter().enumerate() {
            publish_raw(&rig.server, b"in.p", headers, payload);
            let letter = &rig.dead_letters(index + 1)[index];
            assert!(rig.payload_of(letter) == *payload, "the payload of message {index} differs");
            assert!(
                decoded(&rig.whole(letter), "header_block_base64") == *headers,
                "the headers of message {index} differ"
            );
        }
        assert_eq!(rig.nats.wait_until_settled("IN", "p"), 5);
        assert_eq!(
            rig.nats.read("CADDIS_DLQ")[1].payload,
            messages[1].1,
            "a payload that fits stays in its letter"
        );
    }
}

#[test]
fn malformed_messages_become_dead_letters_and_disturb_nothing() {
    let malformed: [(&[u8], &[u8]); 6] = [
        (b"in.caf\xe9", b""),
        (b"in.p", b"NATS/1.0\r\nName: caf\xe9\r\n\r\n"),
        (b"in.p", b"NATS/1.0\r\nName: a\rb\r\n\r\n"),
        (b"in.p", b"NATS/1.0\r\nTwo words: a\r\n\r\n"),
        (b"in.p", b"NATS/1.0\r\nno colon\r\n\r\n"),
        (b"in.p", b"Name: a\r\n\r\n"),
    ];
    for version in Version::BOTH {
        let pipelines = pipeline("p", "subjects = []") + &pipeline("other", "");
        let rig = Rig::with_config(version, &format!("{STREAMS}{pipelines}"));
        let host = rig.run();
        for (index, (subject, headers)) in malformed.iter().enumerate() {
            publish_raw(&rig.server, subject, headers, format!("echo #{index}").as_bytes());
            rig.nats.publish("in.other", "echo");
        }
        publish_raw(&rig.server, b"in.p", b"NATS/1.0 409 Consumer Deleted\r\n\r\n", b"echo");
        assert_eq!(
            (rig.nats.wait_until_settled("IN", "p"), rig.nats.wait_until_settled("IN", "other")),
            (13, 6)
        );
        assert_eq!(rig.nats.count("OUT"), 13);

        let letters = rig.dead_letters(6);
        for (index, (subject, headers)) in malformed.iter().enumerate() {
            let letter = rig.whole(&letters[index]);
            assert_eq!(
                (&letter["cause"], rig.payload_of(&letter)),
                (&json!("malformed"), format!("echo #{index}").into())
            );
            assert_eq!(
                (&*decoded(&letter, "subject_base64"), &*decoded(&letter, "header_block_base64")),
                (*subject, *headers)
            );
        }
        assert_has(rig.caddis("dlq show 1").text(), r"in.caf\xe9");
        assert_lacks(host.log(), "blocked");
    }
}

/// The sample is what version 1 of the format stores. It must stay readable, so never edit it.
#[test]
fn a_stored_sample_of_format_1_opens() {
    let rig = Rig::new("");
    rig.run().stop();
    let sample = store_sample(&rig, include_str!("../stored/dead-letters-v1.json"));
    let expected: Vec<&Value> =
        sample.iter().filter_map(|message| message.get("opens_as")).collect();
    let opened: Vec<Value> = rig.dead_letters(2).iter().map(|letter| rig.whole(letter)).collect();
    assert_eq!(opened.len(), expected.len());
    for (opened, expected) in opened.iter().zip(expected) {
        expected
            .as_object()
            .unwrap()
            .iter()
            .for_each(|(field, value)| assert_eq!(&opened[field], value, "{field}"));
    }
}

/// The sample's command died before it could delete the letter.
#[test]
fn a_replay_stored_in_format_1_runs_and_takes_its_letter_with_it() {
    let rig = Rig::new("");
    rig.run().stop();
    store_sample(&rig, include_str!("../stored/replay-v1.json"));
    let letter = rig.whole(&rig.dead_letters(1)[0]);
    assert_eq!((&letter["replays"], &letter["history"][0]["code"]), (&json!(1), &json!("asked")));
    rig.write("other", "ok");
    rig.caddis("dlq replay 1 --yes --payload other").fails(1, &["is waiting already"]);
    assert_eq!(rig.nats.count("CADDIS_DLQ"), 1);
    let _host = rig.run();
    let echo = &rig.nats.echoes(1)[0];
    assert_eq!((&echo["id"], &echo["payload"]), (&letter["id"], &json!("echo")));
    assert_eq!(rig.nats.count("CADDIS_DLQ"), 0);
}

pub fn store_sample(rig: &Rig, sample: &str) -> Vec<Value> {
    let sample: Vec<Value> = serde_json::from_str(sample).unwrap();
    for message in &sample {
        let [subject, headers, payload] = ["subject", "headers", "payload"]
            .map(|field| message[field].as_str().unwrap().as_bytes());
        publish_raw(&rig.server, subject, headers, payload);
    }
    sample
}

#[test]
fn a_stranger_in_the_stream_hides_no_dead_letter() {
    let rig = Rig::new("");
    let _host = rig.run();
    publish_raw(&rig.server, b"caddis.dlq.p", b"NATS/1.0\r\nCaddis-Version: 99\r\n\r\n", b"");
    rig.nats.publish("in.p", "reject no");
    assert_eq!(rig.dead_letters(1)[0]["seq"], 2);
    assert_has(rig.caddis("dlq list").stderr, "upgrade Caddis");
    rig.caddis("dlq show 1").fails(1, &["format version 99"]);
}
