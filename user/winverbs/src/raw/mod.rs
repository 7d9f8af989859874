//! The unsafe layer: memory that the application owns, and work that holds nothing alive.
//!
//! ```
//! use winverbs::{Access, SendWork, raw};
//! # let pd = winverbs::Provider::open()?.devices()?[0].create_pd()?;
//!
//! let mut data = vec![7_u8; 4096];
//! // SAFETY: `data` outlives the registration, and nothing writes to it.
//! let registration = unsafe { raw::register(&pd, &raw mut data[..], Access::empty(), None) }?;
//! let segments = [raw::Segment {
//!     address: registration.remote().address,
//!     length: 100,
//!     key: registration.local_key(),
//! }];
//! // SAFETY: the segment names `data`, which a send only reads.
//! let work = SendWork::send(unsafe { raw::segments(&segments) });
//! # Ok::<_, winverbs::Error>(())
//! ```

pub(crate) mod completion_ring;
mod shared_ring;
pub(crate) mod work_ring;

use std::ptr::NonNull;

pub use winverbs_abi::ring::Segment;
use winverbs_abi::ring::{SendOpcode, ZERO_BASED};
use winverbs_abi::{Access, Handle, MrQuery, Paging, Status};

use crate::host::pages::Pages;
use crate::memory::{REGISTER, Registered, Source};
use crate::{Error, Memory, ProtectionDomain, RemoteMemory, Result, SendWork};

// The rings, on which the safe queues and the C libraries both stand.
#[doc(hidden)]
pub use {
    completion_ring::{CompletionRing, failure},
    shared_ring::SharedRing,
    work_ring::{Entry, Header, Refusal, WorkRing, WorkRings},
};

/// The application's own memory, registered. Once it is dropped the driver makes no further
/// access, and work that still names it fails.
pub struct Registration(Registered, Paging);

/// Registers memory, which must be mapped with the rights asked for. Work, local and remote, names
/// its first byte by `address`, or by where it lies if that is `None`. On the system host, the two must
/// lie equally far into a page.
///
/// # Safety
/// The memory must stay mapped with those rights until the registration is dropped. No Rust
/// reference may cover bytes that the peer or posted work may write meanwhile.
pub unsafe fn register(
    pd: &ProtectionDomain,
    memory: *mut [u8],
    access: Access,
    address: Option<u64>,
) -> Result<Registration> {
    // SAFETY: the caller makes the same promise.
    unsafe { register_in_place_of(Handle::NONE, pd, (memory, Paging::Program), access, address) }
}

/// Registers addresses, which need not be mapped. Work reaches whatever is mapped there when it
/// runs, and fails if nothing is. Only a host with [`on_demand_paging`](crate::Limits) can do this.
///
/// # Safety
/// No Rust reference may cover bytes that the peer or posted work may write.
pub unsafe fn register_on_demand(
    pd: &ProtectionDomain,
    memory: *mut [u8],
    access: Access,
    address: Option<u64>,
) -> Result<Registration> {
    // SAFETY: the caller makes the same promise.
    unsafe { register_in_place_of(Handle::NONE, pd, (memory, Paging::OnDemand), access, address) }
}

/// # Safety
/// As for [`register`].
unsafe fn register_in_place_of(
    old: Handle,
    pd: &ProtectionDomain,
    (memory, paging): (*mut [u8], Paging),
    access: Access,
    address: Option<u64>,
) -> Result<Registration> {
    let (session, length) = (&pd.object().session, memory.len());
    let pages = match NonNull::new(memory.cast::<u8>()) {
        // An empty region needs a pin like any other, but must not depend on the pointer.
        _ if length == 0 => Pages::allocate(session, REGISTER, 0),
        // SAFETY: the caller keeps the memory mapped until the registration is dropped.
        Some(start) => unsafe {
            Pages::borrow(
                session,
                REGISTER,
                start,
                length,
                (access.contains(Access::LOCAL_WRITE), paging),
            )
        },
        None => Err(Error::driver(REGISTER, Status::ACCESS_VIOLATION)),
    };
    let address = address.unwrap_or(memory.addr() as u64);
    Registered::new(pd, pages?, length, access, Some(address), old)
        .map(|it| Registration(it, paging))
}

/// A scatter/gather list, which posting copies. The driver checks each segment against its key.
///
/// # Safety
/// Until the work has completed or its queue pair is dropped, no Rust reference may cover bytes
/// that it writes, and no mutable one bytes that it reads.
pub unsafe fn segments(segments: &[Segment]) -> Memory<'_> {
    Memory(Source::Raw(segments))
}

/// A part of a region, for a window to show.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct WindowRange {
    /// The region's local key.
    pub region_key: u32,
    /// The first byte, as the region names it.
    pub address: u64,
    /// 0 unbinds a window of type 1.
    pub length: u64,
    /// The peer names the first byte by 0. For type 2 only.
    pub is_zero_based: bool,
}

/// Work that binds the window whose key differs from `new_key` in the low byte at most.
pub fn bind(new_key: u32, range: WindowRange, access: Access) -> SendWork<'static> {
    let remote = RemoteMemory { address: range.address, key: new_key };
    SendWork {
        operand: access.bits() | if range.is_zero_based { ZERO_BASED } else { 0 },
        compare: range.length,
        swap_or_add: range.region_key.into(),
        ..SendWork::new(SendOpcode::BindWindow, Memory::default(), remote)
    }
}

impl Registration {
    /// Gives it another domain, memory or rights, and keeps its keys. Its windows are unbound, and it
    /// stays on demand if it was. A failure changes nothing.
    ///
    /// # Safety
    /// As for [`register`].
    pub unsafe fn change(
        &mut self,
        pd: &ProtectionDomain,
        memory: *mut [u8],
        access: Access,
        address: Option<u64>,
    ) -> Result<()> {
        let old = self.0.object.handle_in(&pd.object().session, REGISTER)?;
        // SAFETY: the caller makes the same promise.
        let new = unsafe { register_in_place_of(old, pd, (memory, self.1), access, address) }?;
        // The driver has destroyed it.
        std::mem::replace(self, new).0.object.handle = Handle::NONE;
        Ok(())
    }

    /// Asks the driver how many windows are bound to it. Dropping it unbinds them.
    pub fn bound_windows(&self) -> Result<usize> {
        let (session, region) = (&self.0.object.session, self.0.object.handle);
        Ok(session.call("query the region", MrQuery { region })?.bound_windows as usize)
    }

    /// The key for [`Segment`]s.
    pub fn local_key(&self) -> u32 {
        self.0.local_key
    }

    /// The address of the first byte, and the key for the peer.
    pub fn remote(&self) -> RemoteMemory {
        RemoteMemory { address: self.0.address, key: self.0.remote_key }
    }
}

debug_as!(Registration, |it| "Registration({} bytes at {:#x})", it.0.length, it.0.address);
