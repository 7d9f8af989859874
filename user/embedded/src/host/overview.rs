//! The overview of a user's providers, which here lie in many instances.

use winverbs_abi::{Count, EntryKind, OverviewEntry, Status};
use winverbs_driver::Driver;
use winverbs_framework::Opener;
use zerocopy::IntoBytes;

use super::Embedded;

/// An instance has one user, so it needs no name for it.
pub(crate) fn this_process() -> Opener {
    let mut opener = Opener { process: std::process::id(), ..Opener::UNKNOWN };
    let path = std::env::current_exe().unwrap_or_default();
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let kept = name.floor_char_boundary(opener.program.len());
    opener.program[..kept].copy_from_slice(&name.as_bytes()[..kept]);
    opener
}

pub(crate) fn of_instance(driver: &Driver<Embedded>) -> Vec<u8> {
    let mut bytes = Vec::new();
    driver.overview(&mut |entry| bytes.extend_from_slice(entry.as_bytes()));
    bytes
}

/// Adds the other instances to the driver's own listing, which takes `length` bytes of `output`.
pub(crate) fn add_others(
    driver: &Driver<Embedded>,
    output: &mut [u8],
    mut length: usize,
) -> Result<usize, Status> {
    let count = output.first_chunk().ok_or(Status::BUFFER_TOO_SMALL)?;
    let mut count: Count = zerocopy::transmute!(*count as [u8; size_of::<Count>()]);
    for answer in driver.host().network.ask_others() {
        let (kind, instance, process) = (EntryKind::Silent as u8, answer.slot, answer.process);
        let silent = OverviewEntry { kind, instance, process, ..OverviewEntry::default() };
        let entries = answer.bytes.as_deref().unwrap_or(silent.as_bytes());
        for entry in entries.chunks_exact(size_of::<OverviewEntry>()) {
            count.total += 1;
            length += entry.write_to_prefix(&mut output[length..]).map_or(0, |()| entry.len());
        }
    }
    count.write_to_prefix(output).map_or(Err(Status::BUFFER_TOO_SMALL), |()| Ok(length))
}
