use caddis_sdk::kv::{Bucket, MAX_MODIFY_TRIES};
use caddis_sdk::{ErrorKind, Failure, Result, testing};

const COUNTS: Bucket = Bucket::new("counts");

fn set(new: Option<u32>) -> Result<()> {
    COUNTS.modify("a", |value| {
        *value = new;
        Ok(())
    })
}

#[test]
fn revisions_guard_writes_and_deletes() -> Result<()> {
    assert_eq!(COUNTS.create("a", "1")?, 1);
    assert_eq!(COUNTS.put("b", "1")?, 2);
    assert_eq!(COUNTS.create("a", "2").unwrap_err().kind(), ErrorKind::Conflict);
    assert_eq!(COUNTS.update("a", "2", 1)?, 3);
    assert_eq!(COUNTS.delete_at("a", 1).unwrap_err().kind(), ErrorKind::Conflict);
    COUNTS.delete_at("a", 3)?;
    assert_eq!(COUNTS.get("a")?, None);
    assert_eq!(COUNTS.update("a", "3", 3).unwrap_err().kind(), ErrorKind::Conflict);
    assert_eq!(COUNTS.create("a", "3")?, 5);
    COUNTS.delete("a")?;
    assert_eq!(COUNTS.get("a")?, None);
    Ok(())
}

#[test]
fn keys_follow_the_rules() {
    assert!(COUNTS.put("aZ9-/_=.b", "").is_ok());
    for key in ["", ".a", "a.", "a..b", "a b", "a.*", ">", "é"] {
        assert_eq!(COUNTS.get(key).unwrap_err().code(), "kv-invalid", "{key:?}");
    }
}

#[test]
fn only_an_outage_is_unavailable() {
    COUNTS.put("a", "not JSON").unwrap();
    assert!(set(Some(1)).unwrap_err().is_retry());
    testing::kv::set_unavailable(true);
    assert!(set(Some(1)).unwrap_err().is_unavailable());
    testing::kv::deny("counts");
    let denied = set(Some(1)).unwrap_err();
    assert!(denied.is_retry());
    assert_eq!(denied.problem().code, "kv-denied");
}

#[test]
fn a_write_whose_reply_is_lost_still_happens() {
    testing::kv::lose_reply_after(1);
    set(Some(1)).unwrap();
    assert!(set(Some(2)).unwrap_err().is_unavailable());
    assert_eq!(COUNTS.get_json("a").unwrap(), Some(2));
    set(Some(3)).unwrap();
}

#[test]
fn modify_writes_only_a_successful_change() -> Result<()> {
    set(None)?;
    set(Some(1))?;
    set(Some(1))?;
    let refused = COUNTS.modify("a", |value| -> Result<()> {
        *value = Some(2);
        Err(Failure::reject("no"))
    });
    assert_eq!(refused, Err(Failure::reject("no")));
    assert_eq!(COUNTS.get("a")?.unwrap().revision, 1);
    set(None)?;
    assert_eq!(COUNTS.get("a")?, None);
    Ok(())
}

#[test]
fn modify_starts_again_after_a_lost_race() -> Result<()> {
    COUNTS.modify("a", |value: &mut Option<u32>| {
        if value.is_none() {
            COUNTS.put_json("a", &10)?;
        }
        *value.get_or_insert(0) += 1;
        Ok(())
    })?;
    assert_eq!(COUNTS.get_json("a")?, Some(11));
    Ok(())
}

#[test]
fn modify_gives_up_in_the_end() {
    let mut tries = 0;
    let result = COUNTS.modify("a", |value| {
        tries += 1;
        *value = Some(0);
        Ok(COUNTS.put_json("a", &tries)?)
    });
    assert_eq!(result.unwrap_err().problem().code, "kv-conflict");
    assert_eq!(tries, MAX_MODIFY_TRIES);
}
