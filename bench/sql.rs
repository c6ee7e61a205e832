//! One insert for each message, from a handler and from a native worker with the same transactions.

#[path = "sql-guest/src/insert.rs"]
mod insert;

use async_nats::jetstream::{self, consumer::PullConsumer};
use futures_util::StreamExt as _;
use tokio_postgres::NoTls;

use crate::comparison::Comparison;
use crate::native::Kind;
use crate::stage::{Stage, Worker, scaled};
use crate::support::*;
use caddis::model::Position;
use caddis::postgres::Ledger;

/// Caddis's default `concurrency`.
const CONNECTIONS: usize = 16;
const URL: &str = "BENCH_DATABASE_URL";
const CLAIM: &str = "INSERT INTO caddis_handled (pipeline, key, message, version) \
    VALUES ('caddis.p', $1, $1, 1) ON CONFLICT DO NOTHING";

pub fn inserts() {
    let database = Postgres::start(
        "fsync = on\nshared_buffers = 256MB\nmax_wal_size = 2GB\nmin_wal_size = 256MB",
    );
    database.run("CREATE TABLE orders (id bigserial PRIMARY KEY, subject text, body text)");
    database.run(&Ledger::CREATE.join(";"));
    let mut stage = Stage::new("insert", scaled(20_000), 260);
    stage.rig.project.environment.push((URL.into(), database.url()));
    for (once, kind) in [(false, Kind::Inserter), (true, Kind::InserterOnce)] {
        let settings =
            format!("handler = {:?}\nallow.sql = [\"main\"]\nonce = {once}", guest("inserts"));
        let workers =
            [Worker::Native(kind), Worker::Caddis("Caddis", (settings + &database.table()).leak())];
        let lap = |worker| {
            database.run_as_admin("TRUNCATE orders, caddis_handled; CHECKPOINT");
            let lap = stage.lap(worker, stage.messages, "");
            assert_eq!(database.count("orders"), stage.messages, "{worker:?} lost rows");
            assert_eq!(database.count("caddis_handled"), if once { stage.messages } else { 0 });
            lap
        };
        Comparison::of(&workers, lap).print(&format!("One insert, once = {once}"), &workers[..1]);
    }
}

/// Each connection takes one message at a time, with prepared statements and no reset.
pub async fn inserter(client: async_nats::Client, once: bool) {
    let consumer: PullConsumer =
        jetstream::new(client).get_consumer_from_stream("p", "IN").await.unwrap();
    let messages = consumer.stream().max_messages_per_batch(500).messages().await.unwrap();
    let messages = tokio::sync::Mutex::new(messages);
    let work = async |_| {
        let (mut database, connection) =
            tokio_postgres::connect(&std::env::var(URL).unwrap(), NoTls).await.unwrap();
        tokio::spawn(connection);
        let (claim, insert) = (
            database.prepare(CLAIM).await.unwrap(),
            database.prepare(insert::INSERT).await.unwrap(),
        );
        loop {
            let message = messages.lock().await.next().await.unwrap().unwrap();
            let transaction = database.transaction().await.unwrap();
            let sequence = message.info().unwrap().stream_sequence;
            let id =
                || Position { stream: "IN".into(), sequence, stored_at_ns: 0 }.id().to_string();
            if !once || transaction.execute(&claim, &[&id()]).await.unwrap() == 1 {
                let (subject, body) =
                    (message.subject.as_str(), str::from_utf8(&message.payload).unwrap());
                transaction.execute(&insert, &[&subject, &body]).await.unwrap();
            }
            transaction.commit().await.unwrap();
            message.ack().await.unwrap();
        }
    };
    futures_util::future::join_all((0..CONNECTIONS).map(work)).await;
}
