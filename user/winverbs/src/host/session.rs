//! Typed ioctls on an open handle, and the ownership of the driver's objects.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use winverbs_abi::{
    Count, DestroyMany, Handle, Hello, HelloReply, Immediate, Ioctl, Listing, Pended, PinPages,
    Status,
};
use winverbs_locks::Mutex;
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use crate::error::is_lack_of_room;
use crate::host::dispatcher::Dispatcher;
use crate::host::{Failure, Host, Overlapped};
use crate::{Error, Result};

pub(crate) struct Session {
    pub(crate) host: Box<dyn Host>,
    pub(crate) limits: HelloReply,
    pub(crate) dispatcher: Dispatcher,

    pub(crate) counts: CallCounts<AtomicU64>,
    last_pin: AtomicU64,
    /// Objects that the next destroy takes along, children first. Its lock is held until the
    /// driver has destroyed them, so that no parent overtakes a child.
    dropped: Mutex<Vec<Handle>>,
}

/// What a provider has asked of the driver, doorbells aside.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, Default)]
pub struct CallCounts<T = u64> {
    pub ioctls: T,
    /// Of pending ioctls. Giving registered memory back takes one.
    pub cancels: T,
    /// Lookups that the cache of the partition table has answered, each in place of an ioctl.
    pub pkey_cache_hits: T,
}

impl Session {
    pub(crate) fn new(host: Box<dyn Host>) -> Result<Arc<Self>> {
        let (limits, dispatcher, counts, last_pin, dropped) = Default::default();
        let mut session = Self { host, limits, dispatcher, counts, last_pin, dropped };
        let hello = Hello { version: winverbs_abi::VERSION, ..Hello::default() };
        session.limits = session.call("open the driver", hello)?;
        Ok(Arc::new(session))
    }

    #[inline]
    pub(crate) fn call<I: Immediate>(&self, action: &'static str, input: I) -> Result<I::Output> {
        let mut result = self.issue(input);
        if result.as_ref().is_err_and(|failure| self.makes_room_after(failure.status)) {
            result = self.issue(input);
        }
        result.map_err(|failure| Error::driver(action, failure))
    }

    /// An ioctl whose failure may be no error, and so is not logged.
    #[inline]
    pub(crate) fn issue<I: Immediate>(&self, input: I) -> Result<I::Output, Failure> {
        let mut output = I::Output::new_zeroed();
        self.counts.ioctls.fetch_add(1, Relaxed);
        self.host.call(I::CODE, input.as_bytes(), output.as_mut_bytes()).map(|_| output)
    }

    /// One ioctl, unless there are more than `expected` entries.
    pub(crate) fn list<I: Listing>(
        &self,
        action: &'static str,
        input: I,
        mut expected: usize,
    ) -> Result<Vec<I::Entry>> {
        loop {
            let mut output = vec![0; size_of::<Count>() + expected * size_of::<I::Entry>()];
            self.counts.ioctls.fetch_add(1, Relaxed);
            let result = self.host.call(I::CODE, input.as_bytes(), &mut output);
            result.map_err(|failure| Error::driver(action, failure))?;
            let (count, entries) = Count::read_from_prefix(&output).expect("room for the count");
            if count.total as usize <= expected {
                let entries =
                    entries.chunks_exact(size_of::<I::Entry>()).take(count.total as usize);
                return Ok(entries
                    .filter_map(|bytes| I::Entry::read_from_bytes(bytes).ok())
                    .collect());
            }
            expected = count.total as usize;
        }
    }

    pub(crate) fn start<I: Pended>(&self, input: I) -> Result<Box<dyn Overlapped>, Status> {
        const { assert!(I::CODE != PinPages::CODE) };
        // SAFETY: only `PinPages` locks pages.
        unsafe { self.submit(input) }
    }

    /// # Safety
    /// As for [`Host::submit`].
    pub(super) unsafe fn submit<I: Pended>(&self, input: I) -> Result<Box<dyn Overlapped>, Status> {
        let submit = || {
            self.counts.ioctls.fetch_add(1, Relaxed);
            // SAFETY: the caller makes the same promise.
            unsafe { self.host.submit(I::CODE, input.as_bytes(), size_of::<I::Output>()) }
        };
        let started = submit()?;
        if self.makes_room_after(started.status()) { submit() } else { Ok(started) }
    }

    /// Asks for an operation to end, unless it has.
    pub(crate) fn cancel(&self, operation: &dyn Overlapped) {
        if operation.status() == Status::PENDING {
            self.counts.cancels.fetch_add(1, Relaxed);
            operation.cancel();
        }
    }

    /// Dropped objects count against the quotas, so destroys them if that may be why a call has
    /// failed. Tells whether there were any.
    fn makes_room_after(&self, status: Status) -> bool {
        is_lack_of_room(status) && self.destroy(Handle::NONE)
    }

    /// Destroys the dropped objects and then `last`, and tells whether there was anything.
    fn destroy(&self, last: Handle) -> bool {
        let (mut dropped, mut all) = (self.dropped.lock(), DestroyMany::default());
        let count = dropped.len();
        all.objects[..count].copy_from_slice(&dropped);
        all.objects[count] = last;
        dropped.clear();
        let _order = (count > 0).then_some(dropped);
        let is_any = count > 0 || last != Handle::NONE;
        // Children go first, so this fails only where the driver no longer has the object.
        let _ = is_any.then(|| self.issue(all));
        is_any
    }

    pub(crate) fn new_pin_id(&self) -> u64 {
        self.last_pin.fetch_add(1, Relaxed) + 1
    }

    pub(crate) fn own(self: &Arc<Self>, handle: Handle) -> Object {
        Object { session: self.clone(), handle }
    }
}

/// Destroys its object when dropped. An owner declares it before its parents and its memory, so
/// that it goes first.
pub(crate) struct Object {
    pub(crate) session: Arc<Session>,
    pub(crate) handle: Handle,
}

impl Object {
    /// The handle, unless it would name something else in `session`.
    pub(crate) fn handle_in(&self, session: &Arc<Session>, action: &'static str) -> Result<Handle> {
        if Arc::ptr_eq(&self.session, session) {
            return Ok(self.handle);
        }
        Err(Error::new(
            crate::ErrorKind::InvalidInput,
            action,
            "the objects belong to different providers",
        ))
    }

    pub(crate) fn destroy(&mut self) {
        let object = std::mem::take(&mut self.handle);
        if object != Handle::NONE {
            self.session.destroy(object);
        }
    }

    /// Leaves it to the next destroy, which saves an ioctl. Only for an object that has no requests
    /// pending, and that neither the program nor a peer can notice any more.
    pub(crate) fn destroy_later(&mut self) {
        let mut dropped = self.session.dropped.lock();
        if self.handle != Handle::NONE && dropped.len() + 1 < DestroyMany::default().objects.len() {
            dropped.push(std::mem::take(&mut self.handle));
        }
    }
}

impl Drop for Object {
    fn drop(&mut self) {
        self.destroy();
    }
}
