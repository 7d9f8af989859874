//! Whether a range of this process's memory can be used.

use std::sync::LazyLock;

use rustix::mm::{Advice, madvise};
use rustix::param::page_size;

/// Checks the mapping and its rights, and faults the pages in, as locking them would.
pub(crate) fn is_accessible(address: usize, length: usize, writable: bool) -> bool {
    static CAN_POPULATE: LazyLock<bool> =
        LazyLock::new(|| populate((&raw const CAN_POPULATE).addr(), 1, false));
    if address.checked_add(length).is_none() {
        false
    } else if *CAN_POPULATE {
        populate(address, length, writable)
    } else {
        is_in_maps(address, length, writable)
    }
}

fn populate(address: usize, length: usize, writable: bool) -> bool {
    let into_page = address % page_size();
    let start = std::ptr::without_provenance_mut(address - into_page);
    let advice = if writable { Advice::LinuxPopulateWrite } else { Advice::LinuxPopulateRead };
    // SAFETY: this advice changes no contents, and the system checks the range.
    unsafe { madvise(start, length + into_page, advice) }.is_ok()
}

/// For kernels before 5.14.
fn is_in_maps(address: usize, length: usize, writable: bool) -> bool {
    let maps = std::fs::read("/proc/self/maps").unwrap_or_default();
    let rights = if writable { "rw" } else { "r" };
    let usable = |line: &str| {
        let (range, _) = line.split_once(' ').filter(|(_, rest)| rest.starts_with(rights))?;
        let (start, end) = range.split_once('-')?;
        Some(usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?)
    };
    let covered = String::from_utf8_lossy(&maps)
        .lines()
        .filter_map(usable)
        .fold(address, |reached, range| if range.contains(&reached) { range.end } else { reached });
    covered >= address + length
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_ways_agree_on_rights_and_holes() {
        const PAGES: usize = 1 << 16;
        let (rights, flags) =
            (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANON);
        // SAFETY: a new mapping, of which only this test changes the rights.
        let start = unsafe {
            let start = libc::mmap(std::ptr::null_mut(), 3 * PAGES, rights, flags, -1, 0);
            libc::mprotect(start.byte_add(PAGES), PAGES, libc::PROT_READ);
            libc::mprotect(start.byte_add(2 * PAGES), PAGES, libc::PROT_NONE);
            start.addr()
        };
        for check in [is_accessible, is_in_maps] {
            assert!(check(start + 1, PAGES - 1, true) && check(start + 1, 2 * PAGES - 1, false));
            assert!(!check(start + 1, PAGES, true) && !check(start + 1, 2 * PAGES, false));
            assert!(!check(16, 1, false));
        }
    }
}
