//! Locked pages of a caller.

use core::ptr::NonNull;

use winverbs_abi::{Span, Status};

use crate::{HostRequest, Lock, Passive, Platform, Request};

/// Pages that stay locked while the request that named them is pending.
///
/// Invariant: while `pages` holds an address, that request has not completed.
pub struct Pin<P: Platform> {
    pages: Lock<P, Option<Pages>>,
    length: usize,
    writable: bool,
}

#[derive(Clone, Copy)]
struct Pages(NonNull<u8>);

// SAFETY: `HostRequest` promises an address that any thread may use.
unsafe impl Send for Pages {}
// SAFETY: as above, and the bytes are reached only through a `Span`.
unsafe impl Sync for Pages {}

impl<P: Platform> Pin<P> {
    /// # Safety
    /// Once the pin has been shared, the request must not complete before [`revoke`](Self::revoke)
    /// has returned.
    pub unsafe fn lock(
        irql: &Passive,
        request: &mut Request<P>,
        address: u64,
        length: u64,
        writable: bool,
    ) -> Result<Self, Status> {
        let fits = length != 0 && address.checked_add(length).is_some();
        let length = isize::try_from(length).ok().filter(|_| fits);
        let length = length.ok_or(Status::INVALID_PARAMETER)?.cast_unsigned();
        let start = request.host_mut().lock_pages(irql, address, length, writable)?;
        Ok(Self { pages: Lock::new(Some(Pages(start))), length, writable })
    }

    pub fn length(&self) -> usize {
        self.length
    }

    pub fn is_writable(&self) -> bool {
        self.writable
    }

    /// Lends the pages, unless they are revoked. `access` runs under a lock, so it must be short
    /// and must not use another pin.
    #[inline(always)]
    pub fn access<T>(&self, access: impl FnOnce(Span<'_>) -> T) -> Option<T> {
        let pages = self.pages.read();
        // SAFETY: by the invariant the pages are locked, and `revoke` waits for our guard.
        pages.map(|Pages(start)| access(unsafe { Span::new(start, self.length, self.writable) }))
    }

    /// Returns once every access that has begun has ended.
    pub fn drain(&self) {
        drop(self.pages.lock());
    }

    /// On return no access is in progress, and none can begin.
    pub fn revoke(&self) {
        *self.pages.lock() = None;
    }
}
