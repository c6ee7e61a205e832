//! Sends the inputs as webhooks, and tries each again at any host until it gets 202.

use std::ops::Range;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use super::inputs::Inputs;
use super::site::Site;
use crate::support::*;

const SENDERS: usize = 8;
/// A round takes at least this long, so that its fault meets requests on their way.
const SHORTEST_ROUND: Duration = Duration::from_millis(800);
const ANSWER_WITHIN: Duration = Duration::from_secs(2);

/// The lines of a host's config.
pub fn settings(port: u16) -> String {
    format!(
        "[ingress]\nlisten = \"127.0.0.1:{port}\"\n[webhooks.w]\nsubject = \"in.w\"\n\
         id = \"header:Delivery\"\nverify = {{ scheme = \"github\", secret = {HOOK_SECRET:?} }}"
    )
}

pub struct Senders {
    ports: Vec<u16>,
    inputs: Inputs,
    patience: Duration,
    retries: AtomicUsize,
}

impl Senders {
    pub fn of(site: &Site, inputs: Inputs) -> Option<Self> {
        let ports = Vec::from_iter(site.ingress_ports.iter().map(|port| port.number));
        let (patience, retries) = (site.patience, AtomicUsize::new(0));
        (!ports.is_empty()).then_some(Self { ports, inputs, patience, retries })
    }

    pub fn post_round(&self, round: usize) {
        thread::scope(|scope| {
            for sender in 0..SENDERS {
                scope.spawn(move || self.post_share(sender, self.inputs.round(round)));
            }
        });
    }

    fn post_share(&self, sender: usize, round: Range<usize>) {
        let (began, mut host, mut poster) = (Instant::now(), sender, None);
        for number in round.clone().skip(sender).step_by(SENDERS) {
            let due = SHORTEST_ROUND.mul_f64((number - round.start) as f64 / round.len() as f64);
            sleep(due.saturating_sub(began.elapsed()));
            let (id, body) = (format!("Delivery: {number}"), self.inputs.payload(number));
            let request = signed_request("/hooks/w", &[&id], body.as_bytes());
            wait_up_to(self.patience, "a host to store a request", || {
                let port = self.ports[host % self.ports.len()];
                poster = poster.take().or_else(|| Poster::try_to(port, ANSWER_WITHIN));
                match poster.as_mut().and_then(|it| it.send(&request).then(|| it.reply())?) {
                    Some(reply) if reply.status == 202 => return Some(()),
                    // A frozen host finds, when it thaws, that a request took too long.
                    Some(reply) => assert!([408, 503].contains(&reply.status), "{}", reply.head),
                    None => {}
                }
                self.retries.fetch_add(1, Relaxed);
                poster = None;
                host += 1;
                None
            });
        }
    }

    /// Every input has had its 202 by now, so the stream must have each, and only once.
    pub fn sequences(&self, site: &Site) -> Vec<u64> {
        let mut sequences = vec![0; self.inputs.count()];
        site.stream("IN");
        site.nats.read_each("IN", |sequence, message| {
            let id = message.headers.as_ref().unwrap().get("delivery").unwrap();
            let number: usize = id.as_str().parse().unwrap();
            assert_eq!(message.payload, self.inputs.payload(number));
            assert_eq!(sequences[number], 0, "request {number} is stored twice");
            sequences[number] = sequence;
        });
        assert_eq!(sequences.iter().position(|it| *it == 0), None, "a request with 202 is lost");
        let retries = self.retries.load(Relaxed);
        assert!(retries > 0, "no fault met a request");
        println!("{}: {retries} tries got no 202", self.inputs.setup);
        sequences
    }
}
