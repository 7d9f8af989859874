//! Typed ioctls on an open handle, and the ownership of the driver's objects.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use winverbs_abi::{
    Count, Destroy, Handle, Hello, HelloReply, Immediate, Listing, Pended, PinPages, Status,
};
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use crate::host::dispatcher::Dispatcher;
use crate::host::{Host, Overlapped};
use crate::{Error, Result};

pub(crate) struct Session {
    pub(crate) host: Box<dyn Host>,
    pub(crate) limits: HelloReply,
    pub(crate) dispatcher: Dispatcher,

    last_pin: AtomicU64,
}

impl Session {
    pub(crate) fn new(host: Box<dyn Host>) -> Result<Arc<Self>> {
        let (limits, dispatcher, last_pin) = Default::default();
        let mut session = Self { host, limits, dispatcher, last_pin };
        let hello = Hello { version: winverbs_abi::VERSION, ..Hello::default() };
        session.limits = session.call("open the driver", hello)?;
        Ok(Arc::new(session))
    }

    #[inline]
    pub(crate) fn call<I: Immediate>(&self, action: &'static str, input: I) -> Result<I::Output> {
        let mut output = I::Output::new_zeroed();
        let result = self.host.call(I::CODE, input.as_bytes(), output.as_mut_bytes());
        result.map(|_| output).map_err(|status| Error::driver(action, status))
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
            let result = self.host.call(I::CODE, input.as_bytes(), &mut output);
            result.map_err(|status| Error::driver(action, status))?;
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
        const { assert!(I::CODE != <PinPages as winverbs_abi::Ioctl>::CODE) };
        // SAFETY: only `PinPages` locks pages.
        unsafe { self.host.submit(I::CODE, input.as_bytes(), size_of::<I::Output>()) }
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
            // Children go first, so this fails only where the driver no longer has the object.
            let _ = self.session.call("destroy an object", Destroy { object });
        }
    }
}

impl Drop for Object {
    fn drop(&mut self) {
        self.destroy();
    }
}
