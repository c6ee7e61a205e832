//! Hand-written workers on async-nats. Each runs as a process of its own, as Caddis does.

use async_nats::jetstream::{self, consumer::PullConsumer};
use async_nats::{Client, HeaderMap, Message, Subject, header};
use bytes::Bytes;
use caddis::model::{IdBuilder, Position};
use futures_util::{FutureExt as _, StreamExt as _};
use serde::Deserialize;
use tokio::task::coop::unconstrained;

use crate::call::{BUCKET, Call};
use crate::work::{OUTPUT_SUBJECT, total};

pub const FLAG: &str = "--worker";

const IN_FLIGHT: usize = 2_000;
const PULL: usize = IN_FLIGHT / 4;
/// Caddis's default `concurrency`.
const BUCKET_CALLS: usize = 16;

pub const REQUEST_SUBJECT: &str = "ask.transform";

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::EnumString, strum::IntoStaticStr)]
pub enum Kind {
    #[strum(serialize = "Rust, one at a time")]
    Tutorial,
    #[strum(serialize = "Rust, tuned")]
    Pipelined,
    #[strum(serialize = "native client")]
    BucketClient,
    #[strum(serialize = "native responder")]
    Responder,
    #[strum(serialize = "native worker")]
    Inserter,
    #[strum(serialize = "native worker with keys")]
    InserterOnce,
}

pub fn run(kind: Kind) {
    let connect = async { async_nats::connect(std::env::var("NATS_URL").unwrap()).await.unwrap() };
    match kind {
        Kind::Tutorial => tokio::runtime::Runtime::new()
            .unwrap()
            .block_on(async { tutorial(connect.await).await }),
        Kind::Pipelined => on_one_thread(async { pipelined(connect.await).await }),
        Kind::BucketClient => on_one_thread(async { bucket_client(connect.await).await }),
        Kind::Inserter | Kind::InserterOnce => on_one_thread(async move {
            crate::sql::inserter(connect.await, kind == Kind::InserterOnce).await
        }),
        Kind::Responder => on_one_thread(async { responder(connect.await).await }),
    }
}

/// One thread is the faster here: the broker needs the other core.
pub fn on_one_thread<T: Send + 'static>(work: impl Future<Output = T> + Send + 'static) -> T {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(runtime.spawn(work)).unwrap()
}

#[derive(Deserialize)]
struct Confirmation {
    seq: u64,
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

/// Sends what a key-value client sends: a direct get, or a publish that awaits its confirmation.
async fn bucket_client(client: Client) {
    let jetstream = jetstream::new(client.clone());
    let consumer: PullConsumer = jetstream.get_consumer_from_stream("p", "IN").await.unwrap();
    let messages = consumer.stream().max_messages_per_batch(PULL).messages().await.unwrap();
    let client = &client;
    let handle = |message: jetstream::Message| async move {
        let Call { is_put, key, bytes } = Call::of(&message.subject, &message.payload);
        let subject = format!("$KV.{BUCKET}.{key}");
        if is_put {
            let answer = client.request(subject, vec![b'x'; bytes].into()).await.unwrap();
            assert!(serde_json::from_slice::<Confirmation>(&answer.payload).unwrap().seq > 0);
        } else {
            let get = format!("$JS.API.DIRECT.GET.KV_{BUCKET}.{subject}");
            assert_eq!(client.request(get, Bytes::new()).await.unwrap().payload.len(), bytes);
        }
        message.ack().await.unwrap();
    };
    messages.map(Result::unwrap).for_each_concurrent(BUCKET_CALLS, handle).await;
}

async fn responder(client: Client) {
    let mut requests = client.queue_subscribe(REQUEST_SUBJECT, "p".into()).await.unwrap();
    while let Some(Message { subject, payload, reply, .. }) = requests.next().await {
        let output = total(&subject, &payload).unwrap().unwrap();
        client.publish(reply.unwrap(), output.into()).await.unwrap();
    }
}
