//! One open handle to the machine's devices.

mod events;
mod ioctl;
mod objects;

use std::ptr::NonNull;
use std::sync::Arc;

use rustix::event::epoll;
use winverbs_abi::{Handle, Status};

use crate::cm::Manager;
use crate::device::list::Devices;
use crate::failure::{Failure, Result};
use crate::ffi::id::EventChannel;
use crate::ffi::libraries;
use crate::memory::{Window, pages};
use crate::operation::Operation;
use crate::queue::{AddressHandle, CompletionQueue, QpShape, QueuePair, SharedQueue};
pub use events::EventThread;
use objects::Objects;

/// The library's host. Its operations end only while its [`EventThread`] runs.
pub struct System {
    shared: Arc<Shared>,
    /// The child of a fork shares the kernel's objects with its parent, and must leave them alone.
    process: u32,
}

struct Shared {
    objects: Objects,
    manager: Arc<Manager>,
    /// Ends the thread.
    stop: std::os::fd::OwnedFd,
}

impl System {
    /// Or why the machine has no device to use.
    pub fn open() -> Result<(Self, EventThread), String> {
        // Most machines have no device, and then loading the libraries would only cost time.
        if !std::path::Path::new("/dev/infiniband").exists() {
            return Err("this machine has no RDMA device".into());
        }
        let libraries = libraries()?;
        let system_error = |errno: rustix::io::Errno| format!("cannot wait for events: {errno}");
        let devices = Devices::new(
            libraries,
            epoll::create(epoll::CreateFlags::CLOEXEC).map_err(system_error)?,
        );
        let failure = devices.open_new().into_iter().find_map(|failure| failure.detail);
        if devices.all().is_empty() {
            let absence = "libibverbs lists no device; its providers may be missing, or the right to use /dev/infiniband";
            return Err(failure.map_or(absence.into(), Into::into));
        }
        let channel = EventChannel::new(libraries).map_err(|errno| {
            let error = std::io::Error::from_raw_os_error(errno);
            format!(
                "the kernel's connection manager cannot be opened: {error}; try `modprobe rdma_ucm`"
            )
        })?;
        let manager = Arc::new(Manager { devices, channel });
        let stop = events::prepare(&manager).map_err(system_error)?;
        let shared = Arc::new(Shared { objects: Objects::default(), manager, stop });
        Ok((Self { shared: shared.clone(), process: std::process::id() }, EventThread(shared)))
    }

    /// The name of a device with a port that is up.
    pub fn active_device(&self) -> Option<String> {
        let mut active =
            self.shared.manager.devices.all().into_iter().filter(|device| device.is_active());
        active.next().map(|device| device.name.clone())
    }

    /// Whether this is the child of a fork.
    pub fn is_inherited(&self) -> bool {
        self.process != std::process::id()
    }

    fn shared(&self) -> Result<&Shared> {
        if self.is_inherited() { Err(Status::FORKED.into()) } else { Ok(&self.shared) }
    }

    /// An ioctl that never pends. Returns the length of its output.
    pub fn call(&self, code: u32, input: &[u8], output: &mut [u8]) -> Result<usize> {
        self.shared()?.call(code, input, output)
    }

    /// # Safety
    /// If the ioctl locks pages, they must stay mapped with their rights until it completes.
    pub unsafe fn submit(&self, code: u32, input: &[u8]) -> Result<Arc<Operation>> {
        Ok(self.shared()?.submit(code, input))
    }

    /// The end of a pin deregisters its regions first.
    pub fn cancel(&self, operation: &Operation) {
        if let (Ok(shared), Some(pin)) = (self.shared(), operation.pin) {
            shared.objects.unpin(pin);
        }
        operation.end(Err(Status::CANCELLED.into()));
    }

    /// A region's remote address must lie as far into a page of this size as its memory does.
    pub fn page_bytes(&self) -> usize {
        rustix::param::page_size()
    }

    /// Zeroed memory to register.
    pub fn allocate(&self, bytes: usize) -> Option<NonNull<u8>> {
        pages::allocate(bytes)
    }

    /// # Safety
    /// The arguments must be those of one `allocate`, and nothing may use the memory again.
    pub unsafe fn free(&self, start: NonNull<u8>, bytes: usize) {
        // The child of a fork has not inherited it, and may have something else there.
        if !self.is_inherited() {
            // SAFETY: as the caller promises.
            unsafe { pages::free(start, bytes) };
        }
    }

    pub fn create_cq(
        &self,
        device: Handle,
        depth: usize,
    ) -> Result<(Handle, Arc<CompletionQueue>)> {
        let objects = &self.shared()?.objects;
        objects
            .add(|handle| CompletionQueue::new(objects.get(device)?, handle, depth).map(Arc::new))
    }

    pub fn create_srq(
        &self,
        pd: Handle,
        depth: usize,
        segments: usize,
    ) -> Result<(Handle, Arc<SharedQueue>)> {
        let objects = &self.shared()?.objects;
        objects
            .add(|handle| SharedQueue::new(objects.get(pd)?, handle, depth, segments).map(Arc::new))
    }

    /// Destroying the handle destroys the device's queue pair at once.
    pub fn create_qp(&self, pd: Handle, shape: &QpShape<'_>) -> Result<(Handle, Arc<QueuePair>)> {
        let objects = &self.shared()?.objects;
        objects.add(|handle| QueuePair::new(objects.get(pd)?, handle, shape).map(Arc::new))
    }

    pub fn window(&self, window: Handle) -> Result<Arc<Window>> {
        self.shared()?.objects.get(window)
    }

    /// What a datagram names an address handle by, until that is destroyed.
    pub fn address_of(&self, address_handle: Handle) -> Result<u64, Failure> {
        Ok(self.shared()?.objects.get::<AddressHandle>(address_handle)?.raw.0.expose_provenance()
            as u64)
    }
}

impl Drop for System {
    fn drop(&mut self) {
        // In the child of a fork, the absent thread's share keeps all objects from being destroyed.
        if !self.is_inherited() {
            let _ = rustix::io::write(&self.shared.stop, &1_u64.to_ne_bytes());
        }
    }
}
