//! Feeds a parser valid samples, mutations of them and random bytes.
//!
//! Every run is the same unless `FUZZ_SEED` is set. For a longer search:
//! `FUZZ_SEED=$RANDOM FUZZ_ROUNDS=1000000 cargo test --lib fuzz`.

use std::panic::{AssertUnwindSafe, catch_unwind};

use fastrand::Rng;

const DEFAULT_ROUNDS: u64 = 5_000;

/// Separators, escapes, broken and unusual UTF-8, and numbers at the edges of their types.
const TOKENS: &[u8] =
    b"\r\n|\r|\n| |\t|\0|:|.|*|>|/|~|~0|~1|%|%0A|%20|%ff|\"|\\|+|-|0|1|\xff|\xc3|\
    \xc3\xa9|\xc2\xa0|\xe2\x80\xa8|4294967295|4294967296|18446744073709551615|18446744073709551616";

/// Calls `check` with each sample and then with `FUZZ_ROUNDS` other inputs. If it panics, the test
/// fails with the seed and the input.
pub fn bytes(samples: &[impl AsRef<[u8]>], mut check: impl FnMut(&[u8])) {
    let (seed, rounds) = (setting("FUZZ_SEED", 1), setting("FUZZ_ROUNDS", DEFAULT_ROUNDS));
    let samples: Vec<&[u8]> = samples.iter().map(AsRef::as_ref).collect();
    let mut random = Rng::with_seed(seed);
    let generated = (0..rounds).map(|_| generate(&mut random, &samples));
    for (index, input) in samples.iter().map(|sample| sample.to_vec()).chain(generated).enumerate()
    {
        if catch_unwind(AssertUnwindSafe(|| check(&input))).is_err() {
            panic!("FUZZ_SEED={seed} failed at input {index}: b\"{}\"", input.escape_ascii());
        }
    }
}

/// The same, for a parser of text.
pub fn text(samples: &[impl AsRef<[u8]>], mut check: impl FnMut(&str)) {
    bytes(samples, |input| check(&String::from_utf8_lossy(input)));
}

/// For a check that builds its own input, and so runs fewer rounds by default.
pub fn rounds(mut check: impl FnMut(&mut Rng)) {
    let seed = setting("FUZZ_SEED", 1);
    let mut random = Rng::with_seed(seed);
    for round in 0..setting("FUZZ_ROUNDS", DEFAULT_ROUNDS / 5) {
        if catch_unwind(AssertUnwindSafe(|| check(&mut random))).is_err() {
            panic!("FUZZ_SEED={seed} failed in round {round}");
        }
    }
}

fn setting(name: &str, default: u64) -> u64 {
    let number = |value: String| value.parse().unwrap_or_else(|_| panic!("{name} is not a number"));
    std::env::var(name).map_or(default, number)
}

/// A mutation of one of the samples, or random bytes.
pub fn generate(random: &mut Rng, samples: &[&[u8]]) -> Vec<u8> {
    let tokens: &[&[u8]] = &TOKENS.split(|byte| *byte == b'|').collect::<Vec<_>>();
    if random.u8(..10) == 0 {
        return (0..random.usize(..64)).map(|_| random.u8(..)).collect();
    }
    let mut input = random.choice(samples).unwrap().to_vec();
    // Mostly few changes, since an input that is nearly valid gets furthest into a parser.
    for _ in 0..random.choice([1, 1, 1, 2, 3, 8]).unwrap() {
        let at = random.usize(..=input.len());
        let removed = random.choice([0, 0, 0, 1, 1, 4, 32, input.len()]).unwrap();
        let inserted = match random.u8(..16) {
            0..3 => Vec::new(),
            3..6 => vec![random.u8(..)],
            6..12 => random.choice(tokens).unwrap().to_vec(),
            12..15 => {
                let sample = *random.choice(samples).unwrap();
                piece(random, sample).to_vec()
            }
            _ => random.choice(tokens).unwrap().repeat(1 << random.u8(..12)),
        };
        input.splice(at..input.len().min(at + removed), inserted);
    }
    input
}

fn piece<'a>(random: &mut Rng, sample: &'a [u8]) -> &'a [u8] {
    let start = random.usize(..=sample.len());
    &sample[start..random.usize(start..=sample.len())]
}

#[test]
fn a_failure_names_its_seed_and_input() {
    let failure = catch_unwind(|| bytes(&["a.b"], |input| assert!(!input.starts_with(b"a\r\n"))));
    let report = failure.unwrap_err().downcast::<String>().unwrap();
    assert!(report.starts_with("FUZZ_SEED=") && report.contains(r#"b"a\r\n"#), "{report}");
}
