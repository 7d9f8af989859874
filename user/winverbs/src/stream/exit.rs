//! Streams that are open when the process exits.
//!
//! The embedded driver ends with its process, and with it all that the peers have not acknowledged.
//! A kernel would go on sending. So the exit waits.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Once, mpsc};
use std::time::Duration;

use winverbs_locks::Mutex;

/// For all streams together.
const MOST_WAIT: Duration = Duration::from_secs(10);

pub(super) trait Open: Send + Sync {
    /// Ends what this side writes, and waits up to `timeout` until the peer has it.
    fn deliver(&self, timeout: Duration);
}

/// By process and address. It also keeps alive those that close in the background. The child of a
/// fork leaves its parent's alone.
static OPEN: Mutex<BTreeMap<(u32, usize), Arc<dyn Open>>> = Mutex::new(BTreeMap::new());
/// The last process to have had a stream. Another may have inherited `OPEN` locked.
static USER: AtomicU32 = AtomicU32::new(0);

unsafe extern "C" {
    fn atexit(hook: extern "C" fn()) -> c_int;
}

pub(super) fn add(process: u32, stream: Arc<dyn Open>) {
    static HOOK: Once = Once::new();
    // Hooks run last to first, so this one runs before the driver's own, which disconnects.
    // SAFETY: the hook is a safe function, which the C library forgets if we are unloaded.
    HOOK.call_once(|| _ = unsafe { atexit(at_exit) });
    USER.store(process, Relaxed);
    OPEN.lock().insert((process, Arc::as_ptr(&stream).addr()), stream);
}

pub(super) fn remove(process: u32, stream: &impl Open) {
    let _stream = OPEN.lock().remove(&(process, std::ptr::from_ref(stream).addr()));
}

extern "C" fn at_exit() {
    let process = std::process::id();
    if USER.load(Relaxed) != process || have_threads_ended() {
        return;
    }
    // On another thread, since this one may hold a lock of ours if it exits in a signal handler.
    let (done, ended) = mpsc::channel::<()>();
    let _ = crate::thread::spawn("winverbs-exit", move || {
        let own = (process, 0)..=(process, usize::MAX);
        let streams: Vec<_> = OPEN.lock().range(own).map(|(_, stream)| stream.clone()).collect();
        for timeout in [Duration::ZERO, MOST_WAIT] {
            streams.iter().for_each(|stream| stream.deliver(timeout));
        }
        drop((streams, done));
    });
    let _ = ended.recv_timeout(MOST_WAIT);
}

#[cfg(unix)]
fn have_threads_ended() -> bool {
    false
}

/// They have when the hook of a DLL runs.
#[cfg(windows)]
fn have_threads_ended() -> bool {
    windows_link::link!("ntdll.dll" "system" fn RtlDllShutdownInProgress() -> u8);
    // SAFETY: the call takes nothing.
    unsafe { RtlDllShutdownInProgress() != 0 }
}
