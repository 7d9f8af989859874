//! Overlapped requests: the file that reports their ends, and the tasks that carry them out.
//!
//! A call that is not refused at once returns `ND_PENDING`, even if its work is done by then. The
//! documentation allows `ND_SUCCESS` too, but Microsoft's own programs would wait for a packet.

mod block;
mod file;
mod request;
mod task;

pub(crate) use block::Block;
pub(crate) use file::Files;
pub(crate) use request::{Request, Requests};
pub(crate) use task::Tasks;

/// Implements `IND2Overlapped` for an object with the field `requests`.
macro_rules! implement_overlapped {
    ($object:ty) => {
        impl $crate::spi::IND2Overlapped_Impl for $object {
            unsafe fn CancelOverlappedRequests(&self) -> windows_core::HRESULT {
                self.requests.cancel()
            }

            unsafe fn GetOverlappedResult(
                &self,
                overlapped: *mut $crate::spi::OVERLAPPED,
                wait: i32,
            ) -> windows_core::HRESULT {
                // SAFETY: by the contract.
                unsafe { self.requests.result(overlapped, wait != 0) }
            }
        }
    };
}
pub(crate) use implement_overlapped;
