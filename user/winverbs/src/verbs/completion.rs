//! What a completion queue reports.

use std::fmt;

use winverbs_abi::ring::{CompletionEntry, CompletionFlags, CompletionKind, WorkStatus};

use crate::memory::Held;
use crate::{Buffer, Error, ErrorKind, Result, raw};

/// The end of one work request. The default is a blank to poll into.
///
/// The context, the id, the kind and the memory are valid in a failed completion too.
#[derive(Default)]
pub struct Completion {
    pub(crate) entry: CompletionEntry,
    pub(crate) memory: Held,
}

impl Completion {
    /// The [context](crate::QpConfig::context) of its queue pair.
    pub fn qp_context(&self) -> u64 {
        self.entry.qp_context
    }

    /// The number of its queue pair.
    pub fn qp_number(&self) -> u32 {
        self.entry.qp_number
    }

    /// The id that the work was given.
    pub fn id(&self) -> u64 {
        self.entry.id
    }

    /// What the work was. [`CompletionKind::is_receive`] tells the two queues of a queue pair apart.
    pub fn kind(&self) -> CompletionKind {
        CompletionKind::from_code(self.entry.kind).unwrap_or(CompletionKind::Send)
    }

    /// How it ended. After a failure a reliable queue pair is in the error state. The others stop
    /// only their sends for a failed send, and go on after a message that was too long.
    pub fn status(&self) -> WorkStatus {
        WorkStatus::from_code(self.entry.status).unwrap_or(WorkStatus::LocalOperation)
    }

    /// The bytes transferred, or the failure as an error.
    #[inline]
    pub fn result(&self) -> Result<usize> {
        match self.entry.status == WorkStatus::Success as u32 {
            true => Ok(self.entry.length as usize),
            false => Err(raw::failure(&self.entry)),
        }
    }

    /// The value that came with a received message.
    pub fn immediate(&self) -> Option<u32> {
        self.has(CompletionFlags::IMMEDIATE).then_some(self.entry.immediate)
    }

    /// The key of the window that a received message has unbound.
    pub fn invalidated_key(&self) -> Option<u32> {
        self.has(CompletionFlags::INVALIDATED).then_some(self.entry.immediate)
    }

    /// Whether the received bytes begin with a [`RoutingHeader`](crate::RoutingHeader), as a
    /// datagram's do. The length includes it. On InfiniBand it may be absent, and its room is then unused.
    pub fn has_routing_header(&self) -> bool {
        self.has(CompletionFlags::ROUTING_HEADER)
    }

    /// The queue pair that sent a received message.
    pub fn peer_qp(&self) -> u32 {
        self.entry.peer_qp
    }

    /// On InfiniBand, the LID and the service level of a received datagram's sender.
    pub fn peer_lid(&self) -> (u16, u8) {
        (self.entry.lid, if self.entry.lid == 0 { 0 } else { self.entry.service_level })
    }

    /// The entry of the partition table that its queue pair uses.
    pub fn pkey_index(&self) -> u16 {
        self.entry.pkey_index
    }

    /// Gives a receive's buffers the length of the message.
    #[inline]
    pub(super) fn fit_buffers(&mut self) {
        if self.entry.kind >= CompletionKind::Receive as u32 {
            let is_placed = self.entry.kind == CompletionKind::Receive as u32;
            self.memory.set_received(if is_placed { self.entry.length as usize } else { 0 });
        }
    }

    fn has(&self, flag: CompletionFlags) -> bool {
        self.entry.flags & flag.bits() != 0
    }

    /// The work's buffer, if it was posted with one. A buffer that is left here is dropped when
    /// this completion is, or when it is polled into again.
    #[inline]
    pub fn take_buffer(&mut self) -> Option<Buffer> {
        let Held::Buffer(buffer) = &self.memory else { return None };
        // SAFETY: the original is forgotten at once. A safe move would copy all variants, and drop one.
        let buffer = unsafe { std::ptr::read(buffer) };
        std::mem::forget(std::mem::take(&mut self.memory));
        Some(buffer)
    }

    /// The buffer of work that has succeeded. It is an error if the work has failed, or was posted
    /// without exactly one buffer. To keep the buffer of failed work, use [`take_buffer`](Self::take_buffer).
    #[inline]
    pub fn into_buffer(mut self) -> Result<Buffer> {
        self.result()?;
        self.take_buffer().ok_or_else(|| {
            Error::new(
                ErrorKind::InvalidState,
                "take the work's buffer",
                "it was not posted with one",
            )
        })
    }

    /// The work's buffers, whether it was posted with one or with a list.
    pub fn take_buffers(&mut self) -> Vec<Buffer> {
        std::mem::take(&mut self.memory).into_buffers()
    }
}

impl fmt::Debug for Completion {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = formatter.debug_struct("Completion");
        fields.field("qp_context", &self.qp_context()).field("id", &self.id());
        fields.field("kind", &self.kind()).field("status", &self.status());
        fields.field("length", &self.entry.length).field("immediate", &self.immediate()).finish()
    }
}
