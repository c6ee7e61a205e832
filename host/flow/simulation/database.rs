//! A database behind the handler, which now and then loses a commit or its answer.
//!
//! Each commit has a number, which its run's outputs carry. The worker's part follows
//! `execute/transact.rs`, and makes its decisions with the same functions.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::account::{Invariant, Violation};
use super::world::{self, Sabotage, World};
use super::{COMBINATIONS, run, setting, world_of};
use crate::config::Mode;
use crate::flow::Call;
use crate::flow::transaction::{self, Ending};
use crate::model::{Handled, HostFault, Message, Outcome, SqlError};
use crate::stored::handled;

#[derive(Default)]
pub struct Database {
    handled: BTreeMap<String, Handled>,
    commits: u32,
    /// The items with a commit whose answer was lost.
    in_doubt: BTreeSet<usize>,
    recalls: u32,
}

impl World {
    /// The outcomes of a call that ends now.
    pub fn transact(
        &mut self,
        call: &Call,
        messages: &[Arc<Message>],
        may_act: bool,
    ) -> Vec<Outcome> {
        self.try_transact(call, messages, may_act).unwrap_or_else(|| {
            let (first, second) = messages.split_at(messages.len() / 2);
            [first, second].map(|half| self.transact(call, half, may_act)).concat()
        })
    }

    fn try_transact(
        &mut self,
        call: &Call,
        messages: &[Arc<Message>],
        may_act: bool,
    ) -> Option<Vec<Outcome>> {
        let once = self.settings.pipeline.once.clone();
        let claim = |message: &Arc<Message>| {
            Some(transaction::claim(&once.as_ref()?.key, message).unwrap())
        };
        let claims = Vec::from_iter(messages.iter().map(claim));
        let keys = Vec::from_iter(claims.iter().flatten().map(|claim| &claim.key));
        if BTreeSet::from_iter(&keys).len() < keys.len() {
            return None;
        }
        let is_readable = !self.service_is_down && self.sabotage != Some(Sabotage::ForgetKeys);
        let recall = |claim: &Option<Handled>| {
            let claim = claim.as_ref().filter(|_| is_readable)?;
            Some(transaction::recall(claim, self.database.handled.get(&claim.key)?))
        };
        let mut known = Vec::from_iter(claims.iter().map(recall));
        let is_recalled = |it: &&Option<Outcome>| matches!(it, Some(Outcome::Outputs(..)));
        self.database.recalls += known.iter().filter(is_recalled).count() as u32;
        let due = Vec::from_iter((0..messages.len()).filter(|at| known[*at].is_none()));
        let items = Vec::from_iter(due.iter().map(|at| self.broker.ids[&messages[*at].id]));
        let run =
            |at: &usize| self.flawed_outcome(call).unwrap_or_else(|| self.outcome(&messages[*at]));
        let mut outcomes = Vec::from_iter(due.iter().map(run));

        match transaction::ending(&outcomes, true) {
            Ending::Split => return None,
            Ending::RollBack => {}
            Ending::Commit if !may_act => {
                outcomes.fill(Outcome::HostFault(HostFault("fenced".into())))
            }
            Ending::Commit => {
                let is_lost = self.service_is_down || !self.is_healed && self.random.u8(..12) == 0;
                if !is_lost || !self.service_is_down && self.random.bool() {
                    for ((at, item), outcome) in due.iter().zip(&items).zip(&mut outcomes) {
                        self.commit_run(*item, claims[*at].clone(), outcome);
                    }
                }
                if is_lost {
                    outcomes.fill(transaction::lost(&SqlError::InDoubt(String::new()), true));
                    self.database.in_doubt.extend(&items);
                    items.iter().for_each(|item| self.broker.account.items[*item].failures += 1);
                }
            }
        }
        due.into_iter().zip(outcomes).for_each(|(at, outcome)| known[at] = Some(outcome));
        known.into_iter().collect()
    }

    fn commit_run(&mut self, index: usize, claim: Option<Handled>, outcome: &mut Outcome) {
        let Outcome::Outputs(outputs, changes) = outcome else { return };
        self.database.commits += 1;
        let (run, account) = (self.database.commits, &mut self.broker.account);
        for output in outputs.iter_mut() {
            output.payload = [&run.to_le_bytes(), &output.payload[4..]].concat().into();
        }
        let is_first = account.items[index].applied.replace(run).is_none();
        let holds = match claim {
            // A redelivery or a record's conflict may repeat it, but not a canary's refused output.
            None => {
                let item = &account.items[index];
                let may_repeat =
                    item.deliveries > 1 || item.copies > 0 || item.is_disturbed || item.is_excused;
                is_first
                    || may_repeat
                    || account.settings.has_records()
                    || self.database.in_doubt.contains(&index)
            }
            Some(claim) => {
                let outputs = handled::encode(outputs, changes.as_deref()).unwrap();
                self.database.handled.insert(claim.key.clone(), Handled { outputs, ..claim });
                is_first && !account.has_committed_twin(index)
            }
        };
        account.check_item(Invariant::Exact, holds, index, "was committed twice");
    }
}

const ONCE: [&str; 3] = ["once = true", "once.key = 'subject:3'", "once = false"];

/// The seed's usual world, with a database, if its settings go with one.
fn world_with_database(seed: u64) -> Option<World> {
    let mut world = world_of(seed);
    let once = ONCE[fastrand::Rng::with_seed(seed).usize(..ONCE.len())];
    let settings = format!("allow.sql = ['a']\n{once}\n[databases.a]\nurl.env = 'A'");
    let settings = world::parse(&settings).unwrap();
    for pipeline in [&mut world.settings.pipeline, &mut world.broker.account.settings] {
        pipeline.allow.sql.clone_from(&settings.allow.sql);
        pipeline.once.clone_from(&settings.once);
    }
    let pipeline = &world.settings.pipeline;
    let fits =
        pipeline.state.is_none() && pipeline.has_retries() && pipeline.mode != Mode::Ephemeral;
    fits.then_some(world)
}

#[test]
fn each_key_commits_once_and_only_that_run_has_outputs() {
    let (first, count) = (setting("SIM_FIRST", 0), setting("SIM_SEEDS", 1_000).div_ceil(3));
    let (mut failures, mut recalls) = (Vec::new(), 0);
    for (seed, mut world) in
        (first..first + count).filter_map(|it| Some((it, world_with_database(it)?)))
    {
        world.is_traced = count == 1;
        if let Err(Violation(invariant, what)) = run(&mut world) {
            let settings = &COMBINATIONS[seed as usize % COMBINATIONS.len()].0;
            let once = &world.settings.pipeline.once;
            failures.push(format!(
                "SIM_FIRST={seed} [{settings}] {once:?} breaks {invariant:?}: {what}"
            ));
        }
        recalls += world.database.recalls;
    }
    assert!(failures.is_empty(), "{}", failures[..failures.len().min(10)].join("\n"));
    assert!(count < 100 || recalls > 0, "no message came again after its commit");
}

#[test]
fn a_database_that_forgets_its_keys_is_caught() {
    let worlds = (0..300).filter_map(world_with_database);
    assert!(worlds.filter(|world| world.settings.pipeline.once.is_some()).any(|mut world| {
        world.sabotage = Some(Sabotage::ForgetKeys);
        run(&mut world).is_err_and(|violation| violation.0 == Invariant::Exact)
    }));
}
