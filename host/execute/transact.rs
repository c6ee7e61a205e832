//! A call in a pipeline with a database: from the claim of its keys to its commit or rollback.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::{Runner, trace};
use crate::flow::transaction::{self, Ending};
use crate::model::{Cause, Handled, HostFault, Message, Outcome, Outcomes, SizeLimits, SqlError};
use crate::sandbox::{REASON_BYTES, Transactions, Uncommitted};
use crate::stored::handled;
use crate::telemetry::Span;

/// One message's part in a call.
#[derive(Default)]
struct Part {
    claim: Option<Handled>,
    /// Present before the call if the message needs none.
    outcome: Option<Outcome>,
}

impl Runner {
    /// `None` asks for the batch to be split. Nothing is left open either way.
    pub(super) async fn transact(
        &mut self,
        transactions: &Transactions,
        messages: &[Arc<Message>],
        spans: &[Span],
        sizes: &Arc<SizeLimits>,
    ) -> Option<Outcomes> {
        loop {
            transactions.begin_call().await;
            let may_be_leak = self.sandbox.is_reusing();
            let outcomes = self.try_transact(transactions, messages, spans, sizes).await;
            transactions.roll_back().await.ok();
            match outcomes.as_deref() {
                // Only a fresh instance can tell, and it needs a fresh transaction.
                Some([Outcome::Failed(it)]) if it.cause == Cause::Memory && may_be_leak => {}
                _ => return outcomes,
            }
        }
    }

    async fn try_transact(
        &mut self,
        transactions: &Transactions,
        messages: &[Arc<Message>],
        spans: &[Span],
        sizes: &Arc<SizeLimits>,
    ) -> Option<Outcomes> {
        let mut parts = self.claim(transactions, messages).await?;
        let due = Vec::from_iter((0..parts.len()).filter(|at| parts[*at].outcome.is_none()));
        let called = Vec::from_iter(due.iter().map(|at| messages[*at].clone()));
        if !due.is_empty() {
            let span = |index: usize| spans.get(due[index]);
            let unchecked = self.sandbox.call(&called, trace(span(0), due.len()), sizes).await;
            let checked = self.check_all(&called, unchecked, span, sizes)?;
            let claims = due.iter().map(|at| parts[*at].claim.take()).collect();
            let outcomes = self.end(transactions, checked, claims).await?;
            due.iter().zip(outcomes).for_each(|(at, outcome)| parts[*at].outcome = Some(outcome));
        }
        Some(parts.into_iter().filter_map(|part| part.outcome).collect())
    }

    async fn claim(
        &self,
        transactions: &Transactions,
        messages: &[Arc<Message>],
    ) -> Option<Vec<Part>> {
        let (handler, mut places) = (&self.plan.handler, BTreeMap::new());
        let mut parts = Vec::from_iter(messages.iter().map(|_| Part::default()));
        let Some(key) = &self.plan.once else { return Some(parts) };
        for (place, (part, message)) in parts.iter_mut().zip(messages).enumerate() {
            match transaction::claim(key, message) {
                Err(failure) => part.outcome = Some(Outcome::Failed(failure)),
                // The second of two with one key must wait for how the first ends.
                Ok(claim) if places.insert(claim.key.clone(), place).is_some() => return None,
                Ok(claim) => part.claim = Some(claim),
            }
        }
        if places.is_empty() || handler.settings.is_rehearsal {
            return Some(parts);
        }
        let claims = Vec::from_iter(parts.iter().filter_map(|part| part.claim.clone()));
        let room = self.sandbox.room();
        match transactions.claim(&claims, &room).await {
            Ok(found) => {
                for found in found {
                    let Some(part) = places.get(&found.key).map(|at| &mut parts[*at]) else {
                        continue;
                    };
                    part.outcome = part
                        .claim
                        .take()
                        .map(|claim| self.hold(transaction::recall(&claim, &found)));
                }
            }
            Err(error) => {
                let outcome = self.lost(&error, false);
                if !outcome.is_outage() && messages.len() > 1 {
                    return None;
                }
                places.values().for_each(|at| parts[*at].outcome = Some(outcome.clone()));
            }
        }
        Some(parts)
    }

    /// Commits if it can, and gives the outcomes that stand.
    async fn end(
        &self,
        transactions: &Transactions,
        mut outcomes: Outcomes,
        claims: Vec<Option<Handled>>,
    ) -> Option<Outcomes> {
        let has_begun = transactions.has_begun().await;
        if let Some(error) = transactions.fatal_error() {
            outcomes.fill(self.lost(&error, false));
        }
        if transaction::ending(&outcomes, has_begun) == Ending::Commit {
            let committed = match with_outputs(claims, &outcomes) {
                _ if has_begun && !self.fence.is_open() => Err(Outcome::HostFault(HostFault(
                    "this host no longer holds the pipeline's leader lease".into(),
                ))),
                Err(error) => Err(Outcome::HostFault(HostFault(error.to_string()))),
                Ok(rows) => transactions.commit(&rows).await.map_err(
                    |Uncommitted { error, may_have_committed }| {
                        self.lost(&error, may_have_committed)
                    },
                ),
            };
            let Err(outcome) = committed else { return Some(outcomes) };
            outcomes.fill(outcome);
        }
        // The call ran out of time because its database had stopped answering.
        if let Err(outage) = transactions.roll_back().await {
            outcomes.fill(self.lost(&outage, false));
        }
        (transaction::ending(&outcomes, has_begun) != Ending::Split).then_some(outcomes)
    }

    /// The database's words may repeat a secret that the handler gave it.
    fn lost(&self, error: &SqlError, may_have_committed: bool) -> Outcome {
        let mut outcome = transaction::lost(error, may_have_committed);
        if let Outcome::Failed(failure) | Outcome::Unavailable(failure) = &mut outcome {
            failure.reason =
                self.plan.handler.settings.config.mask.head(&failure.reason, REASON_BYTES);
        }
        outcome
    }
}

/// The claimed rows whose calls have left something to store.
fn with_outputs(
    claims: Vec<Option<Handled>>,
    outcomes: &[Outcome],
) -> postcard::Result<Vec<Handled>> {
    let mut rows = Vec::new();
    for (claim, outcome) in claims.into_iter().zip(outcomes) {
        if let (Some(claim), Outcome::Outputs(writes, changes)) = (claim, outcome)
            && let Some(outputs) = handled::encode(writes, changes.as_deref())?
        {
            rows.push(Handled { outputs: Some(outputs), ..claim });
        }
    }
    Ok(rows)
}
