//! `IND2MemoryRegion` and `IND2MemoryWindow`.
//!
//! A remote token is the key in network byte order, so that its bytes can be sent as they are.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use windows_core::{HRESULT, implement};
use winverbs::raw::{self, Registration, WindowRange};
use winverbs::{Access, WindowKind};
use winverbs_locks::Mutex;

use crate::call::guard_status;
use crate::domain::Domain;
use crate::overlapped::{Requests, implement_overlapped};
use crate::spi::*;
use crate::status::{Result, Status, require};

/// Windows locks less than 4 GiB at a time.
pub(crate) const MAX_REGISTRATION: usize = 0xFFFF_0000;

#[implement(IND2MemoryRegion, Agile = false)]
pub(crate) struct MemoryRegion {
    requests: Requests,
    registered: Mutex<Option<Registered>>,
    /// Programs ask for it with every request that they post.
    local_key: AtomicU32,
    pub(crate) domain: Arc<Domain>,
}

struct Registered {
    registration: Registration,
    range: Range<usize>,
    access: Access,
    has_had_windows: bool,
}

implement_overlapped!(MemoryRegion_Impl);

impl MemoryRegion {
    pub(crate) fn new(domain: &Arc<Domain>, file: HANDLE) -> Result<Self> {
        let (registered, local_key) = Default::default();
        let requests = Requests::on(&domain.files, file)?;
        Ok(Self { requests, registered, local_key, domain: domain.clone() })
    }

    /// Checks that a window may show this part with these rights.
    pub(crate) fn part(&self, start: usize, length: usize, access: Access) -> Result<WindowRange> {
        let mut registered = self.registered.lock();
        let it = registered.as_mut().ok_or(Status::ACCESS_VIOLATION)?;
        let is_inside = it.range.contains(&start) && (1..=it.range.end - start).contains(&length);
        let is_allowed =
            it.access.contains(Access::LOCAL_WRITE) || !access.contains(Access::REMOTE_WRITE);
        require(is_inside && is_allowed, Status::ACCESS_VIOLATION)?;
        it.has_had_windows = true;
        let (region_key, address, length) =
            (it.registration.local_key(), start as u64, length as u64);
        Ok(WindowRange { region_key, address, length, is_zero_based: false })
    }
}

fn access_of(flags: u32) -> Result<Access> {
    const WRITTEN: u32 =
        ND_MR_FLAG_ALLOW_LOCAL_WRITE | ND_MR_FLAG_ALLOW_REMOTE_WRITE | ND_MR_FLAG_RDMA_READ_SINK;
    const KNOWN: u32 = WRITTEN | ND_MR_FLAG_ALLOW_REMOTE_READ | ND_MR_FLAG_DO_NOT_SECURE_VM;
    require(flags & !KNOWN == 0, Status::parameter(3))?;
    let mut access = Access::WINDOW_BIND;
    access.set(Access::LOCAL_WRITE, flags & WRITTEN != 0);
    access.set(Access::REMOTE_READ, flags & ND_MR_FLAG_ALLOW_REMOTE_READ != 0);
    access.set(Access::REMOTE_WRITE, flags & ND_MR_FLAG_ALLOW_REMOTE_WRITE != 0);
    Ok(access)
}

impl IND2MemoryRegion_Impl for MemoryRegion_Impl {
    unsafe fn Register(
        &self,
        buffer: *mut u8,
        length: usize,
        flags: u32,
        overlapped: *mut OVERLAPPED,
    ) -> HRESULT {
        guard_status(|| {
            let is_nothing = buffer.is_null() && length == 0;
            require(!is_nothing && length <= MAX_REGISTRATION, Status::INVALID_PARAMETER)?;
            require(length != 0, Status::INVALID_BUFFER_SIZE)?;
            let end = buffer.addr().checked_add(length).ok_or(Status::ACCESS_VIOLATION)?;
            let (range, access) = (buffer.addr()..end, access_of(flags)?);
            // SAFETY: by the contract.
            let request = unsafe { self.requests.prepare(overlapped) }?;
            let mut registered = self.registered.lock();
            require(registered.is_none(), Status::INVALID_DEVICE_STATE)?;
            let memory = std::ptr::slice_from_raw_parts_mut(buffer, length);
            // SAFETY: the memory is the program's, and no Rust reference covers it.
            let registration = unsafe { raw::register(&self.domain.pd, memory, access, None) }?;
            self.local_key.store(registration.local_key(), Relaxed);
            *registered = Some(Registered { registration, range, access, has_had_windows: false });
            drop(registered);
            Ok(request.succeed())
        })
    }

    unsafe fn Deregister(&self, overlapped: *mut OVERLAPPED) -> HRESULT {
        guard_status(|| {
            // SAFETY: by the contract.
            let request = unsafe { self.requests.prepare(overlapped) }?;
            let mut registered = self.registered.lock();
            let it = registered.as_ref().ok_or(Status::INVALID_DEVICE_STATE)?;
            // A driver that has been removed has no windows, and must not stop the cleanup.
            let is_busy = it.has_had_windows && it.registration.bound_windows().unwrap_or(0) > 0;
            require(!is_busy, Status::DEVICE_BUSY)?;
            self.local_key.store(0, Relaxed);
            *registered = None;
            drop(registered);
            Ok(request.succeed())
        })
    }

    unsafe fn GetLocalToken(&self) -> u32 {
        self.local_key.load(Relaxed)
    }

    unsafe fn GetRemoteToken(&self) -> u32 {
        self.registered.lock().as_ref().map_or(0, |it| it.registration.remote().key.to_be())
    }
}

#[implement(IND2MemoryWindow, Agile = false)]
pub(crate) struct MemoryWindow {
    _window: winverbs::MemoryWindow,
    /// That of the latest bind.
    key: AtomicU32,
    pub(crate) domain: Arc<Domain>,
}

impl MemoryWindow {
    pub(crate) fn new(domain: &Arc<Domain>) -> Result<Self> {
        let window = domain.pd.create_window(WindowKind::Two)?;
        Ok(Self { key: window.key().into(), _window: window, domain: domain.clone() })
    }

    pub(crate) fn key(&self) -> u32 {
        self.key.load(Relaxed)
    }

    /// Has `post` post a bind with a new key, so that the old token opens nothing.
    pub(crate) fn rebind(&self, post: impl FnOnce(u32) -> Result) -> Result {
        let key = self.key() & !0xFF | self.key().wrapping_add(1) & 0xFF;
        post(key).map(|()| self.key.store(key, Relaxed))
    }
}

impl IND2MemoryWindow_Impl for MemoryWindow_Impl {
    unsafe fn GetRemoteToken(&self) -> u32 {
        self.key().to_be()
    }
}
