//! How long the DLL stays loaded.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use windows_core::HRESULT;
use windows_sys::Win32::Foundation::{S_FALSE, S_OK};
use windows_sys::Win32::System::LibraryLoader::{
    GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS, GET_MODULE_HANDLE_EX_FLAG_PIN, GetModuleHandleExW,
};

static USES: AtomicUsize = AtomicUsize::new(0);

/// Every object holds one, itself or through its adapter.
pub(crate) struct ModuleUse(());

impl ModuleUse {
    pub(crate) fn new() -> Self {
        if USES.fetch_add(1, SeqCst) == 0 {
            // The library's threads may outlive the last object, so `FreeLibrary` must do nothing.
            let flags = GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS | GET_MODULE_HANDLE_EX_FLAG_PIN;
            // SAFETY: the address lies in this module, and the result has room.
            unsafe { GetModuleHandleExW(flags, USES.as_ptr().cast(), &mut std::ptr::null_mut()) };
        }
        Self(())
    }
}

impl Drop for ModuleUse {
    fn drop(&mut self) {
        USES.fetch_sub(1, SeqCst);
    }
}

#[unsafe(no_mangle)]
extern "system" fn DllCanUnloadNow() -> HRESULT {
    HRESULT(if USES.load(SeqCst) == 0 { S_OK } else { S_FALSE })
}
