//! `IND2QueuePair`.

mod pair;

use std::sync::Arc;

use windows_core::{HRESULT, IUnknown, Ref, implement};
use winverbs::{Access, raw};
use winverbs_abi::ring::{SendEntry, SendOpcode};

use crate::call::{guard, object_of};
use crate::memory::{MemoryRegion, MemoryWindow};
use crate::spi::*;
use crate::status::{Result, Status};
use crate::work::{list_of, send_flags};
pub(crate) use pair::{INLINE_THRESHOLD, Owner, Pair, Receives};

#[implement(IND2QueuePair, Agile = false)]
pub(crate) struct QueuePair(pub(crate) Arc<Pair>);

impl Drop for QueuePair {
    fn drop(&mut self) {
        self.0.close();
    }
}

impl QueuePair {
    fn window<'a>(&self, window: &'a Ref<'_, IUnknown>, position: i32) -> Result<&'a MemoryWindow> {
        let is_ours = |window: &&MemoryWindow| Arc::ptr_eq(&window.domain, &self.0.domain);
        object_of(window).filter(is_ours).ok_or(Status::parameter(position))
    }
}

#[inline(always)]
fn header(opcode: SendOpcode, context: usize, remote_address: u64, token: u32) -> SendEntry {
    let (id, opcode, remote_key) = (context as u64, opcode as u8, u32::from_be(token));
    SendEntry { id, opcode, remote_address, remote_key, ..SendEntry::default() }
}

impl IND2QueuePair_Impl for QueuePair_Impl {
    unsafe fn Flush(&self) -> HRESULT {
        guard(|| self.0.flush())
    }

    unsafe fn Send(&self, context: usize, list: *const Sge, count: u32, flags: u32) -> HRESULT {
        guard(|| {
            let flags =
                send_flags(flags, ND_OP_FLAG_SEND_AND_SOLICIT_EVENT | ND_OP_FLAG_INLINE, 4)?;
            // SAFETY: by the contract.
            unsafe {
                self.0.post(header(SendOpcode::Send, context, 0, 0), flags, list_of(list, count)?)
            }
        })
    }

    unsafe fn Receive(&self, context: usize, list: *const Sge, count: u32) -> HRESULT {
        // SAFETY: by the contract.
        guard(|| self.0.post_receive(context, unsafe { list_of(list, count) }?))
    }

    unsafe fn Bind(
        &self,
        context: usize,
        region: Ref<IUnknown>,
        window: Ref<IUnknown>,
        start: usize,
        length: usize,
        flags: u32,
    ) -> HRESULT {
        guard(|| {
            let is_ours = |region: &&MemoryRegion| Arc::ptr_eq(&region.domain, &self.0.domain);
            let region = object_of(&region).filter(is_ours).ok_or(Status::parameter(2))?;
            let (window, mut access) = (self.window(&window, 3)?, Access::empty());
            access.set(Access::REMOTE_READ, flags & ND_OP_FLAG_ALLOW_READ != 0);
            access.set(Access::REMOTE_WRITE, flags & ND_OP_FLAG_ALLOW_WRITE != 0);
            let flags = send_flags(flags, ND_OP_FLAG_ALLOW_READ | ND_OP_FLAG_ALLOW_WRITE, 6)?;
            let range = region.part(start, length, access)?;
            window.rebind(|key| {
                let bind =
                    SendEntry { id: context as u64, ..raw::bind(key, range, access).header() };
                // SAFETY: it has no list.
                unsafe { self.0.post(bind, flags, &[]) }
            })
        })
    }

    unsafe fn Invalidate(&self, context: usize, window: Ref<IUnknown>, flags: u32) -> HRESULT {
        guard(|| {
            let (immediate, flags) = (self.window(&window, 2)?.key(), send_flags(flags, 0, 3)?);
            let work =
                SendEntry { immediate, ..header(SendOpcode::LocalInvalidate, context, 0, 0) };
            // SAFETY: it has no list.
            unsafe { self.0.post(work, flags, &[]) }
        })
    }

    unsafe fn Read(
        &self,
        context: usize,
        list: *const Sge,
        count: u32,
        address: u64,
        token: u32,
        flags: u32,
    ) -> HRESULT {
        let read = header(SendOpcode::Read, context, address, token);
        // SAFETY: by the contract.
        guard(|| unsafe { self.0.post(read, send_flags(flags, 0, 6)?, list_of(list, count)?) })
    }

    unsafe fn Write(
        &self,
        context: usize,
        list: *const Sge,
        count: u32,
        address: u64,
        token: u32,
        flags: u32,
    ) -> HRESULT {
        guard(|| {
            let write = header(SendOpcode::Write, context, address, token);
            let flags = send_flags(flags, ND_OP_FLAG_INLINE, 6)?;
            // SAFETY: by the contract.
            unsafe { self.0.post(write, flags, list_of(list, count)?) }
        })
    }
}
