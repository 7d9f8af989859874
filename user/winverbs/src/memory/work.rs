//! Work requests.

use winverbs_abi::ring::{SendEntry, SendFlags, SendOpcode};

use crate::{AddressHandle, Memory, RemoteMemory};

/// A send, an RDMA write or read, an atomic, or a change to a window. It is signalled unless it
/// says otherwise.
///
/// ```
/// # use winverbs::*;
/// # let remote = RemoteMemory::default();
/// let write = SendWork::write(Memory::inline(b"data"), remote).immediate(42).id(7);
/// let keep_alive = SendWork::write(Memory::default(), RemoteMemory::default());
/// ```
#[derive(Debug)]
#[must_use = "work does nothing until it is posted"]
pub struct SendWork<'a> {
    pub(crate) memory: Memory<'a>,
    pub(crate) id: u64,
    pub(crate) opcode: SendOpcode,
    pub(crate) flags: SendFlags,
    pub(crate) remote: RemoteMemory,
    pub(crate) immediate: Option<u32>,
    /// What takes the place of immediate data: a key to invalidate, or a window's rights.
    pub(crate) operand: u32,
    pub(crate) invalidates: bool,
    pub(crate) address: Option<AddressHandle>,
    pub(crate) compare: u64,
    pub(crate) swap_or_add: u64,
}

impl<'a> SendWork<'a> {
    /// A message for the peer's next posted receive.
    pub fn send(from: impl Into<Memory<'a>>) -> Self {
        Self::new(SendOpcode::Send, from.into(), RemoteMemory::default())
    }

    /// A write to the peer's memory. An empty one needs no key.
    pub fn write(from: impl Into<Memory<'a>>, to: RemoteMemory) -> Self {
        Self::new(SendOpcode::Write, from.into(), to)
    }

    /// A read of as many bytes of the peer's memory as `into` is long. For a buffer that is its length,
    /// which [`set_len`](crate::Buffer::set_len) changes, and not its capacity. An empty read needs no key.
    pub fn read(into: impl Into<Memory<'a>>, from: RemoteMemory) -> Self {
        Self::new(SendOpcode::Read, into.into(), from)
    }

    /// Adds to a 64-bit word of the peer's, exactly once, wrapping. The word's address must be a
    /// multiple of 8. `old` must be 8 bytes, and gets what the word held, in this machine's order.
    pub fn fetch_add(old: impl Into<Memory<'a>>, word: RemoteMemory, add: u64) -> Self {
        Self { swap_or_add: add, ..Self::new(SendOpcode::FetchAdd, old.into(), word) }
    }

    /// Like [`fetch_add`](Self::fetch_add), but stores `swap` if the word holds `compare`.
    pub fn compare_swap(
        old: impl Into<Memory<'a>>,
        word: RemoteMemory,
        compare: u64,
        swap: u64,
    ) -> Self {
        Self { compare, swap_or_add: swap, ..Self::new(SendOpcode::CompareSwap, old.into(), word) }
    }

    /// Unbinds a window of [type 2](crate::WindowKind::Two). Once it has completed, no access with
    /// the key is in progress.
    pub fn invalidate(key: u32) -> Self {
        let work =
            Self::new(SendOpcode::LocalInvalidate, Memory::default(), RemoteMemory::default());
        Self { operand: key, ..work }
    }

    pub(crate) fn new(opcode: SendOpcode, memory: Memory<'a>, remote: RemoteMemory) -> Self {
        Self {
            memory,
            id: 0,
            opcode,
            flags: SendFlags::SIGNALLED,
            remote,
            immediate: None,
            operand: 0,
            invalidates: false,
            address: None,
            compare: 0,
            swap_or_add: 0,
        }
    }

    /// The start of its ring entry, for work with no data.
    #[doc(hidden)]
    #[inline]
    pub fn header(&self) -> SendEntry {
        SendEntry {
            id: self.id,
            remote_address: self.remote.address,
            remote_key: self.remote.key,
            immediate: self.immediate.unwrap_or(self.operand),
            opcode: self.opcode as u8,
            flags: self.flags.bits(),
            compare: self.compare,
            swap_or_add: self.swap_or_add,
            count: 0,
            reserved: [0; _],
        }
    }

    /// A value for its [`Completion`](crate::Completion::id).
    pub fn id(self, id: u64) -> Self {
        Self { id, ..self }
    }

    /// A value for the peer's receive completion. A write then takes a receive too. A read or
    /// an atomic cannot have one.
    pub fn immediate(self, value: u32) -> Self {
        Self { immediate: Some(value), ..self }
    }

    /// Has a send on a reliable connection unbind the peer's window of type 2 as it arrives. It
    /// cannot have immediate data too.
    pub fn invalidating(self, key: u32) -> Self {
        Self { operand: key, invalidates: true, ..self }
    }

    /// Addresses a send on a datagram queue pair. For a group, `qp` is
    /// [`MULTICAST_QP`](crate::MULTICAST_QP). A `qkey` with the top bit set stands for the sender's
    /// own.
    pub fn to(self, address: &AddressHandle, qp: u32, qkey: u32) -> Self {
        let remote = RemoteMemory { address: address.handle(), key: qkey };
        Self { remote, compare: qp.into(), address: Some(address.clone()), ..self }
    }

    /// No completion unless it fails. Its place in the queue comes back when the completion of
    /// later work is polled, and its memory is dropped then, so give it inline data or a
    /// [`Slice`](crate::Slice), and signal some work before the queue is full.
    pub fn unsignalled(self) -> Self {
        Self { flags: self.flags - SendFlags::SIGNALLED, ..self }
    }

    /// Wakes a peer that waits for [`Solicited`](crate::NotifyOn::Solicited) completions.
    pub fn solicited(self) -> Self {
        Self { flags: self.flags | SendFlags::SOLICITED, ..self }
    }

    /// Does not begin until the reads and atomics before it have completed.
    pub fn fenced(self) -> Self {
        Self { flags: self.flags | SendFlags::FENCE, ..self }
    }

    /// Its memory, if it is not to be posted after all.
    pub fn into_memory(self) -> Memory<'a> {
        self.memory
    }
}

/// Room for one message from the peer.
#[derive(Debug)]
#[must_use = "work does nothing until it is posted"]
pub struct ReceiveWork<'a> {
    pub(crate) memory: Memory<'a>,
    pub(crate) id: u64,
}

impl<'a> ReceiveWork<'a> {
    /// A longer message fails, and ends a reliable connection.
    pub fn new(into: impl Into<Memory<'a>>) -> Self {
        Self { memory: into.into(), id: 0 }
    }

    /// A value for its [`Completion`](crate::Completion::id).
    pub fn id(self, id: u64) -> Self {
        Self { id, ..self }
    }

    /// Its memory, if it is not to be posted after all.
    pub fn into_memory(self) -> Memory<'a> {
        self.memory
    }
}
