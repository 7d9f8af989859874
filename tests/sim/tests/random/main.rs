//! Several nodes of the real driver under a random workload and random faults, checked against a
//! plain model. One seed decides everything.
//!
//! `WINVERBS_SEEDS=A..B` runs those seeds in place of the first few hundred. One seed alone
//! also prints its packets.

mod end;
mod mail;
mod memory;
mod resend;
mod run;
mod talk;
mod traffic;

use std::ops::Range;
use std::panic::catch_unwind;

use winverbs_sim::heap;

use run::Seen;

#[global_allocator]
static ALLOCATOR: heap::Allocator = heap::Allocator;

fn seeds() -> Range<u64> {
    let Ok(text) = std::env::var("WINVERBS_SEEDS") else { return 0..500 };
    let bounds = text.split_once("..").and_then(|(a, b)| Some(a.parse().ok()?..b.parse().ok()?));
    bounds.unwrap_or_else(|| panic!("WINVERBS_SEEDS is {text:?}; it must be like 7..8"))
}

/// Returns a digest of every packet and its time, or else the seed.
fn run_seed(seed: u64, seen: &Seen, is_traced: bool) -> Result<u64, u64> {
    let outcome = catch_unwind(|| {
        let before = heap::live_bytes();
        let digest = run::run(seed, seen, is_traced);
        assert_eq!(heap::live_bytes(), before, "memory remains after the drivers have gone");
        digest
    });
    outcome
        .map_err(|_| seed)
        .inspect_err(|_| println!("replay: WINVERBS_SEEDS={seed}..{}", seed + 1))
}

#[test]
fn the_driver_agrees_with_the_model() {
    let (seen, seeds) = (&Seen::default(), seeds());
    let (threads, is_alone) =
        (std::thread::available_parallelism().map_or(1, usize::from), seeds.end == seeds.start + 1);
    let failed: Vec<_> = std::thread::scope(|scope| {
        let spawn = |first| {
            let own = seeds.clone().skip(first).step_by(threads);
            let failures = own.filter_map(move |seed| run_seed(seed, seen, is_alone).err());
            scope.spawn(|| failures.take(10).collect::<Vec<_>>())
        };
        let all: Vec<_> = (0..threads).map(spawn).collect();
        all.into_iter().flat_map(|thread| thread.join().unwrap()).collect()
    });
    assert_eq!(failed, [0; 0], "these seeds fail");
    println!("seeds {seeds:?}: {seen}");
    if seeds.count() >= 500 {
        assert_eq!(seen.never(), [""; 0], "the workload no longer reaches these");
    }
}

#[test]
fn rds_delivers_once_what_a_peer_sends_again() {
    // These runs have few outcomes, so a tenth of the seeds is enough.
    let seeds = seeds().step_by(10);
    let (runs, duplicates) = (seeds.clone().count(), seeds.map(resend::run).sum::<usize>());
    assert!(runs < 50 || duplicates > runs, "the workload no longer makes duplicates");
}

#[test]
fn a_read_that_is_refused_in_its_last_piece_fills_only_its_own_buffer() {
    run_seed(28_556, &Seen::default(), false).unwrap();
}

#[test]
fn a_seed_replays_exactly() {
    let digests =
        || (0..20).map(|seed| run_seed(seed, &Seen::default(), false).unwrap()).collect::<Vec<_>>();
    let first = digests();
    assert!(first == digests() && first[0] != first[1]);
}
