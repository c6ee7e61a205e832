//! Commands that reach outside the sandbox, or try to. Each has a result, which is echoed.

use caddis_sdk::http::Request;
use caddis_sdk::kv::Bucket;
use caddis_sdk::{Failure, Result, requests};
use serde_json::{Value, json};
use wasip2::http::outgoing_handler;
use wasip2::http::types::{
    ErrorCode, Fields, FutureIncomingResponse, Method, OutgoingBody, OutgoingRequest, Scheme,
};

use crate::{Words, with_secret};

pub fn obey(verb: &str, words: Words<'_>) -> Result<Option<Value>> {
    let (bucket, key, value) = (Bucket::new(words.text(0)), words.text(1), words.text(2));
    let url = with_secret(words.text(0));
    Ok(Some(match verb {
        "kv-get" => json!(
            bucket
                .get(key)?
                .map(|entry| (String::from_utf8_lossy(&entry.value).into_owned(), entry.revision))
        ),
        "kv-get-or-panic" => json!(bucket.get(key).expect("the bucket answers").is_some()),
        "kv-put" => json!(bucket.put(key, value)?),
        "kv-create" => json!(bucket.create(key, value)?),
        "kv-update" => json!(bucket.update(key, value, words.number(3).unwrap_or(0))?),
        "kv-delete" => json!(
            words.number(2).map_or_else(|| bucket.delete(key), |at| bucket.delete_at(key, at))?
        ),
        "kv-count" => json!(count(&bucket, key)?),
        "http" => {
            let request = words.0.split(' ').skip(1).filter_map(|header| header.split_once(':'));
            let response = request
                .fold(Request::post(url).body("ping"), |r, (name, value)| r.header(name, value))
                .send()?;
            json!([response.status, String::from_utf8_lossy(&response.body)])
        }
        "ask" => {
            let headers = words.0.split(' ').skip(2).filter_map(|header| header.split_once(':'));
            let request = requests::Request::new(url, vec![b'x'; words.number(1).unwrap_or(0)]);
            let reply = headers.fold(request, |r, (name, value)| r.header(name, value)).send()?;
            json!([reply.text()?, reply.header("Kind")])
        }
        "http-or-retry" => {
            let later = |_| {
                Failure::retry("no answer")
                    .after(std::time::Duration::from_millis(words.number(1).unwrap_or(0)))
            };
            json!(Request::get(url).send().map_err(later)?.status)
        }
        "http-forever" => loop {
            Request::get(&url).send()?;
        },
        "wasi-http" => wasi_post(&url, words.text(1)).map_err(Failure::reject)?,
        "wasi-http-unread" => json!(wasi_send(&url, "").map(std::mem::forget).is_ok()),
        "ambient" => json!({
            "environment": std::env::vars().count(),
            "arguments": std::env::args().count(),
            "file": std::fs::read(words.text(0)).is_ok(),
            "tcp": std::net::TcpStream::connect(words.text(1)).is_ok(),
            "udp": std::net::UdpSocket::bind("127.0.0.1:0").is_ok(),
            "lookup": std::net::ToSocketAddrs::to_socket_addrs("localhost:1").is_ok(),
        }),
        _ => return Ok(None),
    }))
}

/// Adds one by compare-and-set, through the raw calls.
fn count(bucket: &Bucket<'_>, key: &str) -> Result<u64> {
    loop {
        let (next, written) = match bucket.get(key)? {
            None => (1, bucket.create(key, "1")),
            Some(entry) => {
                let next = String::from_utf8(entry.value)?.parse::<u64>()? + 1;
                (next, bucket.update(key, next.to_string(), entry.revision))
            }
        };
        match written {
            Err(error) if error.kind() == caddis_sdk::ErrorKind::Conflict => {}
            written => return Ok(written.map(|_| next)?),
        }
    }
}

fn shown(error: ErrorCode) -> String {
    format!("{error:?}")
}

fn wasi_send(url: &str, header: &str) -> Result<FutureIncomingResponse, String> {
    let (authority, path) = url.trim_start_matches("http://").split_once('/').ok_or("no path")?;
    let header = header.split_once(':').map(|(name, value)| (name.into(), value.into()));
    let request = OutgoingRequest::new(Fields::from_list(header.as_slice()).unwrap());
    request.set_method(&Method::Post).and(request.set_scheme(Some(&Scheme::Http))).unwrap();
    request
        .set_authority(Some(authority))
        .and(request.set_path_with_query(Some(&format!("/{path}"))))
        .unwrap();
    let body = request.body().unwrap();
    let answer = outgoing_handler::handle(request, None).map_err(shown)?;
    body.write().unwrap().blocking_write_and_flush(b"ping").ok();
    OutgoingBody::finish(body, None).ok();
    Ok(answer)
}

fn wasi_post(url: &str, header: &str) -> Result<Value, String> {
    let answer = wasi_send(url, header)?;
    answer.subscribe().block();
    let response = answer.get().unwrap().unwrap().map_err(shown)?;
    let body = response.consume().unwrap();
    let text = body.stream().unwrap().blocking_read(1_000).unwrap_or_default();
    Ok(json!([response.status(), String::from_utf8_lossy(&text)]))
}
