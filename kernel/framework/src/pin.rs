//! Locked pages of a caller.

use core::ptr::NonNull;
use core::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use winverbs_abi::ring::{Ring, Shape};
use winverbs_abi::{Span, Status};

use crate::{HostRequest, Lock, Passive, Platform, ReadGuard, Request, Shared};

/// Pages that stay locked while the request that named them is pending. They are used under a
/// shared hold of one lock, which may guard many pins, so that one hold serves a whole batch.
///
/// Invariant: while `guard` names a lock, that request has not completed.
pub struct Pin {
    start: NonNull<u8>,
    length: usize,
    writable: bool,
    /// The lock's identity, or 0 once the pin is revoked. It changes only under that lock.
    guard: AtomicUsize,
}

// SAFETY: `HostRequest` promises an address that any thread may use.
unsafe impl Send for Pin {}
// SAFETY: as above, and the bytes are reached only through a `Span`.
unsafe impl Sync for Pin {}

impl Pin {
    /// # Safety
    /// Once the pin has been shared, the request must not complete before [`revoke`](Self::revoke)
    /// has returned for the same `guard`.
    pub unsafe fn lock<P: Platform, T>(
        irql: &Passive,
        request: &mut Request<P>,
        guard: &Lock<P, T>,
        (address, length): (u64, u64),
        writable: bool,
    ) -> Result<Self, Status> {
        let fits = length != 0 && address.checked_add(length).is_some();
        let length = isize::try_from(length).ok().filter(|_| fits);
        let length = length.ok_or(Status::INVALID_PARAMETER)?.cast_unsigned();
        let start = request.host_mut().lock_pages(irql, address, length, writable)?;
        Ok(Self { start, length, writable, guard: AtomicUsize::new(guard.identity()) })
    }

    /// The offset and the length, if that range lies within the pin.
    pub fn check_range(&self, offset: u64, length: u64) -> Result<(usize, usize), Status> {
        let fits = offset.checked_add(length).is_some_and(|end| end <= self.length as u64);
        if fits { Ok((offset as usize, length as usize)) } else { Err(Status::INVALID_PARAMETER) }
    }

    pub fn is_writable(&self) -> bool {
        self.writable
    }

    /// `None` if the pin is revoked, or `hold` is of another lock.
    #[inline(always)]
    pub fn pages<'h, P: Platform, T>(&self, hold: &'h ReadGuard<'_, P, T>) -> Option<Span<'h>> {
        // SAFETY: by the invariant the pages are locked, and `revoke` waits for the hold.
        self.is_held(hold).then(|| unsafe { Span::new(self.start, self.length, self.writable) })
    }

    /// On return no access is in progress, and none can begin.
    pub fn revoke<P: Platform, T>(&self, guard: &Lock<P, T>) {
        let _exclusive = guard.lock();
        self.guard.store(0, Relaxed);
    }

    #[inline(always)]
    fn is_held<P: Platform, T>(&self, hold: &ReadGuard<'_, P, T>) -> bool {
        self.guard.load(Relaxed) == hold.lock_identity()
    }
}

/// A ring in a pin, whose place and geometry have been checked.
///
/// Invariant: `ring` lies in the pages of `pin`.
#[derive(Clone)]
pub struct PinnedRing {
    pin: Shared<Pin>,
    ring: Ring<'static>,
}

impl PinnedRing {
    pub fn new<P: Platform, T>(
        pin: Shared<Pin>,
        hold: &ReadGuard<'_, P, T>,
        offset: usize,
        shape: Shape,
    ) -> Option<Self> {
        let memory = pin.pages(hold)?.part(offset, shape.bytes().try_into().ok()?).ok()?;
        // SAFETY: `get` lends it only for as long as the pin would lend its pages.
        let ring = unsafe { Ring::new(memory, shape).ok()?.detach() };
        Some(Self { pin, ring })
    }

    #[inline(always)]
    pub fn depth(&self) -> u32 {
        self.ring.depth()
    }

    /// `None` if the pin is revoked.
    #[inline(always)]
    pub fn get<'h, P: Platform, T>(&self, hold: &'h ReadGuard<'_, P, T>) -> Option<Ring<'h>> {
        self.pin.is_held(hold).then_some(self.ring)
    }
}
