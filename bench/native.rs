//! Hand-written workers on async-nats. Each runs as a process of its own, as Caddis does.

use async_nats::jetstream::{self, consumer::PullConsumer};
use async_nats::{Client, HeaderMap, Message, Subject, header};
use bytes::Bytes;
use caddis::model::{IdBuilder, Position};
use futures_util::{FutureExt as _, StreamExt as _};
use serde::Deserialize;
use tokio::task::coop::unconstrained;

use crate::work::{OUTPUT_SUBJECT, total};

pub const FLAG: &str = "--worker";

const IN_FLIGHT: usize = 2_000;
const PULL: usize = IN_FLIGHT / 4;

pub fn run(kind: &str) {
    let connect = async { async_nats::connect(std::env::var("NATS_URL").unwrap()).await.unwrap() };
    match kind {
        "tutorial" => tokio::runtime::Runtime::new()
            .unwrap()
            .block_on(async { tutorial(connect.await).await }),
        // One thread is the faster here: the broker needs the other core.
        _ => {
            let runtime =
                tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
            runtime.block_on(async { tokio::spawn(pipelined(connect.await)).await.unwrap() });
        }
    }
}

/// An output id made as Caddis makes it.
fn headers(base: &IdBuilder, position: &Position) -> HeaderMap {
    let id = base.clone().bytes(OUTPUT_SUBJECT).number(1).id(position.id()).number(0).finish();
    let mut headers = HeaderMap::new();
    headers.insert(header::NATS_MESSAGE_ID, id.to_string());
    headers
}

/// One message at a time.
async fn tutorial(client: Client) {
    let jetstream = jetstream::new(client);
    let consumer: PullConsumer = jetstream.get_consumer_from_stream("p", "IN").await.unwrap();
    let mut messages = consumer.messages().await.unwrap();
    while let Some(message) = messages.next().await {
        let message = message.unwrap();
        if let Some(output) = total(&message.subject, &message.payload).unwrap() {
            let sequence = message.info().unwrap().stream_sequence;
            let headers = headers(
                &IdBuilder::default(),
                &Position { stream: "IN".into(), sequence, stored_at_ns: 0 },
            );
            jetstream
                .publish_with_headers(OUTPUT_SUBJECT, headers, output.into())
                .await
                .unwrap()
                .await
                .unwrap();
        }
        message.ack().await.unwrap();
    }
}

/// As fast as we can make it: raw pulls, one reply inbox, a ring of pending acks, and no task,
/// future or timer for any message. It has no leases, retries, limits or recovery.
async fn pipelined(client: Client) {
    #[derive(Deserialize)]
    struct Confirmation {
        seq: u64,
    }
    let (inbox, replies) = (client.new_inbox(), client.new_inbox() + ".");
    let mut deliveries = client.subscribe(inbox.clone()).await.unwrap();
    let mut confirmations = client.subscribe(format!("{replies}*")).await.unwrap();
    let (base, stream): (_, std::sync::Arc<str>) =
        (IdBuilder::default().bytes("caddis").bytes("p"), "IN".into());
    let mut unconfirmed: Vec<Option<Subject>> = vec![None; 2 * IN_FLIGHT];
    let (mut sent, mut open) = (0, 0);
    loop {
        while open + PULL <= IN_FLIGHT {
            let request = format!(r#"{{"batch":{PULL}}}"#);
            client
                .publish_with_reply("$JS.API.CONSUMER.MSG.NEXT.IN.p", inbox.clone(), request.into())
                .await
                .unwrap();
            open += PULL;
        }
        let (mut delivery, mut confirmation) = tokio::select! {
            delivery = deliveries.next() => (delivery, None),
            confirmation = confirmations.next() => (None, confirmation),
        };
        while let Some(Message { subject, payload, .. }) = confirmation {
            assert!(serde_json::from_slice::<Confirmation>(&payload).unwrap().seq > 0);
            let ack =
                unconfirmed[subject[replies.len()..].parse::<usize>().unwrap()].take().unwrap();
            client.publish(ack, Bytes::new()).await.unwrap();
            open -= 1;
            confirmation = unconstrained(confirmations.next()).now_or_never().flatten();
        }
        while let Some(Message { subject, payload, reply: Some(ack), .. }) = delivery {
            if let Some(output) = total(&subject, &payload).unwrap() {
                let mut numbers =
                    ack.split('.').skip(5).step_by(2).map(|token| token.parse().unwrap());
                let position = Position {
                    stream: stream.clone(),
                    sequence: numbers.next().unwrap(),
                    stored_at_ns: numbers.next().unwrap(),
                };
                sent = (sent + 1) % unconfirmed.len();
                let (subject, headers) =
                    (Subject::from_static(OUTPUT_SUBJECT), headers(&base, &position));
                client
                    .publish_with_reply_and_headers(
                        subject,
                        format!("{replies}{sent}"),
                        headers,
                        output.into(),
                    )
                    .await
                    .unwrap();
                unconfirmed[sent] = Some(ack);
            } else {
                client.publish(ack, Bytes::new()).await.unwrap();
                open -= 1;
            }
            delivery = unconstrained(deliveries.next()).now_or_never().flatten();
        }
    }
}
