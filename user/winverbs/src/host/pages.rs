//! Pinned memory, which the driver can reach.

use std::ptr::NonNull;
use std::sync::Arc;

use winverbs_abi::{OutOfBounds, Paging, PinPages, Span, Status};

use crate::host::session::Session;
use crate::host::{Failure, Overlapped};
use crate::{Error, ErrorKind, Result};

/// Pinned memory. Dropping it returns once the driver has let go.
///
/// Invariant: `length` bytes at `start` are mapped unless they are on demand, and writable if they are
/// the library's.
pub(crate) struct Pages {
    session: Arc<Session>,
    start: NonNull<u8>,
    length: usize,
    /// The unused bytes of the library's allocation before `start`.
    skew: usize,
    paging: Paging,
    pin_id: u64,
    pin: Option<Box<dyn Overlapped>>,
}

// SAFETY: this type only holds the address; those who use it say why they may.
unsafe impl Send for Pages {}
// SAFETY: as above.
unsafe impl Sync for Pages {}

impl Pages {
    /// Zeroed, and at least one byte.
    pub(crate) fn allocate(
        session: &Arc<Session>,
        action: &'static str,
        length: usize,
    ) -> Result<Self> {
        Self::allocate_for(session, action, length, 0)
    }

    /// The same for a region whose first byte the peer names by `remote_address`.
    pub(crate) fn allocate_for(
        session: &Arc<Session>,
        action: &'static str,
        length: usize,
        remote_address: u64,
    ) -> Result<Self> {
        let (length, skew) =
            (length.max(1), remote_address as usize % session.host.address_modulus());
        let start = session.host.allocate(length.saturating_add(skew)).ok_or_else(|| {
            Error::new(ErrorKind::OutOfResources, action, format!("no memory for {length} bytes"))
        })?;
        let pages = Self {
            session: session.clone(),
            // SAFETY: the allocation is longer than that.
            start: unsafe { start.add(skew) },
            length,
            skew,
            paging: Paging::Library,
            pin_id: 0,
            pin: None,
        };
        pages.pin(action, true)
    }

    /// # Safety
    /// The range must stay mapped, with the rights that it has now, until the result is dropped. With
    /// paging on demand, [`span`](Self::span) must not be called instead.
    pub(crate) unsafe fn borrow(
        session: &Arc<Session>,
        action: &'static str,
        start: NonNull<u8>,
        length: usize,
        (writable, paging): (bool, Paging),
    ) -> Result<Self> {
        let pages =
            Self { session: session.clone(), start, length, skew: 0, paging, pin_id: 0, pin: None };
        pages.pin(action, writable)
    }

    fn pin(mut self, action: &'static str, writable: bool) -> Result<Self> {
        self.pin_id = self.session.new_pin_id();
        let input = PinPages {
            pin: self.pin_id,
            address: self.address(),
            length: self.length as u64,
            writable: writable.into(),
            paging: self.paging as u8,
            ..PinPages::default()
        };
        // SAFETY: the memory outlives `self`, whose drop waits for the request to complete.
        let pin = unsafe { self.session.submit(input) };
        let pin = self.pin.insert(pin.map_err(|status| Error::driver(action, status))?);
        match pin.status() {
            Status::PENDING => Ok(self),
            status => Err(Error::driver(action, Failure { status, detail: pin.detail() })),
        }
    }

    pub(crate) fn pin_id(&self) -> u64 {
        self.pin_id
    }

    pub(crate) fn start(&self) -> NonNull<u8> {
        self.start
    }

    pub(crate) fn address(&self) -> u64 {
        self.start.as_ptr().expose_provenance() as u64
    }

    /// Not for the memory of buffers, which is lent as slices.
    #[inline]
    pub(crate) fn span(&self) -> Span<'_> {
        // SAFETY: the invariant covers the mapping, and no reference to such memory is ever made.
        unsafe { Span::new(self.start, self.length, self.paging == Paging::Library) }
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        if let Some(pin) = &self.pin {
            self.session.cancel(&**pin);
            if pin.status() == Status::PENDING {
                pin.sleep(None);
            }
        }
        if self.paging == Paging::Library {
            // SAFETY: `allocate` made it, and the driver has let go of it.
            unsafe { self.session.host.free(self.start.sub(self.skew), self.length + self.skew) };
        }
    }
}

/// For an access to memory that was allocated for it.
#[inline]
pub(crate) fn sized<T>(access: Result<T, OutOfBounds>) -> T {
    access.expect("the memory is sized for the limits that were checked")
}
