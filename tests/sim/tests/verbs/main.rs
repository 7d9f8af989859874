//! The verbs beyond reliable sends, writes and reads.

mod atomics;
mod datagrams;
mod events;
mod limits;
mod unreliable;
mod windows;

use winverbs_interop::Captured;
use winverbs_sim::World;

/// The packets of a capture that are not the CM's.
fn linuxs(name: &str) -> Vec<Captured> {
    let path = format!("{}/../captures/{name}.pcap", env!("CARGO_MANIFEST_DIR"));
    let mut all = winverbs_interop::read_capture(path.as_ref()).unwrap();
    all.retain(|one| !winverbs_roce::cm::is_management(&one.check().unwrap().headers));
    all
}

/// Compares every byte but the ICRC, and those that are each stack's own: the numbers of queue
/// pairs, and the migration bit, which Soft-RoCE leaves clear.
#[track_caller]
fn assert_sent_as(world: &World, linux: &[&Captured]) {
    let comparable = |bytes: &[u8]| {
        let mut bytes = bytes[..bytes.len() - 4].to_vec();
        bytes[1] |= 0x40;
        if bytes[5..8] != [0xFF; 3] {
            bytes[5..8].fill(0);
        }
        if bytes[0] >> 5 == 3 {
            bytes[17..20].fill(0);
        }
        bytes
    };
    let ours: Vec<_> = world.take_log().iter().map(|one| comparable(&one.bytes)).collect();
    assert!(!linux.is_empty());
    assert_eq!(ours, linux.iter().map(|one| comparable(&one.bytes)).collect::<Vec<_>>());
}

/// Those of the side that speaks first.
fn first_speakers(all: &[Captured]) -> Vec<&Captured> {
    all.iter().filter(|one| one.flow.source == all[0].flow.source).collect()
}
