//! Where notifications are processed.

use windows_core::HRESULT;
use windows_sys::Win32::System::SystemInformation::GROUP_AFFINITY;
use windows_sys::Win32::System::Threading::{
    GetCurrentProcess, GetCurrentThread, GetProcessAffinityMask, GetThreadGroupAffinity,
};

use crate::call::{guard, put};
use crate::status::{Status, require};

/// The library's threads are not pinned, so this is every processor that the process may use.
///
/// # Safety
/// Each pointer must be null or writable.
pub(crate) unsafe fn report(group: *mut u16, affinity: *mut usize) -> HRESULT {
    guard(|| {
        require(!group.is_null() && !affinity.is_null(), Status::INVALID_PARAMETER)?;
        let (mut thread, mut process) = (GROUP_AFFINITY::default(), 0);
        // SAFETY: the results have room, and the caller answers for its own.
        unsafe {
            GetThreadGroupAffinity(GetCurrentThread(), &mut thread);
            GetProcessAffinityMask(GetCurrentProcess(), &mut process, &mut 0);
            put(group, thread.Group)?;
            // A process that spans several groups has no mask.
            put(affinity, if process == 0 { thread.Mask } else { process })
        }
    })
}
