//! The system thread that steps the driver and follows the machine's interfaces.

use core::ptr::null_mut;
use core::sync::atomic::Ordering::SeqCst;
use core::time::Duration;

use wdk_sys::{OBJ_KERNEL_HANDLE, OBJECT_ATTRIBUTES, PVOID, SYNCHRONIZE, ntddk};
use winverbs_abi::Status;
use winverbs_driver::Driver;
use winverbs_framework::{Instant, Passive, Platform, Shared};

use crate::host::Kernel;
use crate::network::interfaces::{self, Subscription};
use crate::object::{Handle, check, size};

/// How soon to read the interfaces again after failing to.
const RETRY: Duration = Duration::from_millis(200);

/// A running thread. Its owner must [`stop`](Self::stop) it.
pub(crate) struct Engine {
    thread: Handle<core::ffi::c_void>,
    subscription: Subscription,
    /// The thread borrows this.
    driver: Shared<Driver<Kernel>>,
}

impl Engine {
    pub(crate) fn start(irql: &Passive, driver: &Shared<Driver<Kernel>>) -> Result<Self, Status> {
        let wakeup = &driver.host().wakeup;
        let subscription = Subscription::new(irql, wakeup)?;
        // Early in a boot the network stack may not answer yet.
        if interfaces::publish(irql, &driver.host().network, driver).is_err() {
            wakeup.note_interface_change();
        }
        let mut attributes = OBJECT_ATTRIBUTES {
            Length: size::<OBJECT_ATTRIBUTES>(),
            Attributes: OBJ_KERNEL_HANDLE,
            ..Default::default()
        };
        let (mut thread, context) = (null_mut(), driver.as_ptr().cast_mut().cast());
        // SAFETY: at passive level, and `stop` keeps the driver until the thread has ended.
        check(unsafe {
            let (process, id) = (null_mut(), null_mut());
            let (thread, attributes) = (&raw mut thread, &raw mut attributes);
            ntddk::PsCreateSystemThread(
                thread,
                SYNCHRONIZE,
                attributes,
                process,
                id,
                Some(run),
                context,
            )
        })?;
        Ok(Self { thread: Handle(thread), subscription, driver: driver.clone() })
    }

    pub(crate) fn stop(self, _: &Passive) {
        drop(self.subscription);
        let wakeup = &self.driver.host().wakeup;
        wakeup.is_stopping.store(true, SeqCst);
        wakeup.wake();
        // SAFETY: at passive level, with a handle that is ours and is closed once.
        unsafe {
            let _ = ntddk::ZwWaitForSingleObject(self.thread.0, 0, null_mut());
            let _ = ntddk::ZwClose(self.thread.0);
        }
    }
}

unsafe extern "C" fn run(driver: PVOID) {
    // SAFETY: a system thread starts at passive level, and `Engine` keeps the driver alive.
    let (irql, driver) = unsafe { (&Passive::assume(), &*driver.cast::<Driver<Kernel>>()) };
    let (host, wakeup) = (driver.host(), &driver.host().wakeup);
    let mut retry_at = Instant::NEVER;
    while !wakeup.is_stopping.load(SeqCst) {
        let is_retry_due = retry_at != Instant::NEVER && retry_at <= host.now();
        if wakeup.interfaces_changed.swap(false, SeqCst) || is_retry_due {
            let published = interfaces::publish(irql, &host.network, driver);
            retry_at = published.map_or(host.now() + RETRY, |()| Instant::NEVER);
        }
        if !driver.step(irql) {
            wakeup.sleep(irql, driver, retry_at);
        }
    }
    // SAFETY: this is a system thread, and it holds nothing.
    let _ = unsafe { ntddk::PsTerminateSystemThread(0) };
}
