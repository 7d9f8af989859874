//! The send, receive and completion rings that the library and the driver both map.
//!
//! A ring is a header and a power of two of entries. Indexes run freely and wrap at 2³². Each
//! word of the header that changes often has a cache line of its own.

use core::ops::Deref;
use core::ptr::NonNull;
use core::sync::atomic::AtomicU32;

use crate::{Handle, OutOfBounds, QpKind, Span};

pub const ALIGNMENT: usize = 64;
pub const HEADER_BYTES: usize = size_of::<Header>();
/// Where a timed completion has the reading of the [clock](crate::ClockQuery).
pub const TIME_OFFSET: usize = size_of::<CompletionEntry>();
/// In entries.
pub const PREFETCH_DISTANCE: u32 = 4;
/// Beside a bind's rights: the peer names the window's first byte by 0.
pub const ZERO_BASED: u32 = 0x20;
/// The queue pair to which a datagram for a group is sent.
pub const MULTICAST_QP: u32 = 0xFF_FFFF;
/// What a received datagram begins with.
pub const ROUTING_HEADER_BYTES: usize = 40;

/// The size of a ring.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    pub entries: u32,
    pub entry_bytes: u32,
}

impl Shape {
    pub const fn completions(entries: u32) -> Self {
        Self { entries, entry_bytes: size_of::<CompletionEntry>() as u32 }
    }

    /// Each entry is followed by its time, at [`TIME_OFFSET`].
    pub const fn timed_completions(entries: u32) -> Self {
        Self { entries, entry_bytes: (TIME_OFFSET + ALIGNMENT) as u32 }
    }

    pub const fn sends(entries: u32, segments: u16, inline_bytes: u16) -> Self {
        let list = segments as usize * size_of::<Segment>();
        let tail = if list > inline_bytes as usize { list } else { inline_bytes as usize };
        let entry_bytes = (size_of::<SendEntry>() + tail).next_multiple_of(ALIGNMENT);
        Self { entries, entry_bytes: entry_bytes as u32 }
    }

    pub const fn receives(entries: u32, segments: u16) -> Self {
        let entry_bytes = size_of::<ReceiveEntry>() + segments as usize * size_of::<Segment>();
        Self { entries, entry_bytes: entry_bytes as u32 }
    }

    /// The bytes of the whole ring, rounded up so that another may follow it.
    pub const fn bytes(self) -> u64 {
        let entries = self.entries as u64 * self.entry_bytes as u64;
        (HEADER_BYTES as u64 + entries).next_multiple_of(ALIGNMENT as u64)
    }
}

/// The start of a ring.
#[repr(C)]
pub struct Header {
    /// The count of entries written.
    pub producer: AtomicU32,
    _first_line: [AtomicU32; 15],
    /// The count of completions polled. Work rings free their entries through completions.
    pub consumer: AtomicU32,
    _second_line: [AtomicU32; 15],
    /// In a work ring, non-zero while the driver needs a doorbell to notice new entries. In a
    /// completion ring, the [`Arm`] bits, which the driver clears when it raises the event.
    ///
    /// Each side writes its word, passes a `SeqCst` fence, and then reads the other's.
    pub signal: AtomicU32,
    /// From the driver: a work ring's [`QpState`](crate::QpState), or the
    /// [`Status`](crate::Status) that has stopped a completion ring.
    pub state: AtomicU32,
    _third_line: [AtomicU32; 14],
}

/// A view of a ring in shared memory. Its geometry is checked once, when it is made.
///
/// Invariant: `entries` is the first of `mask + 1` entries of `entry_bytes`, all writable for `'a`.
#[derive(Clone, Copy)]
pub struct Ring<'a> {
    header: &'a Header,
    entries: NonNull<u8>,
    mask: u32,
    entry_bytes: u32,
}

// SAFETY: the header is atomic, and the entries are only ever copied.
unsafe impl Send for Ring<'_> {}
// SAFETY: as above.
unsafe impl Sync for Ring<'_> {}

impl<'a> Ring<'a> {
    pub fn new(memory: Span<'a>, shape: Shape) -> Result<Self, OutOfBounds> {
        let Shape { entries, entry_bytes } = shape;
        let bytes = (entries as usize).checked_mul(entry_bytes as usize);
        let bytes = bytes.filter(|_| entries.is_power_of_two()).ok_or(OutOfBounds)?;
        let words = memory.words::<{ HEADER_BYTES / 4 }>(0)?;
        Ok(Self {
            // SAFETY: a header is that many atomic words.
            header: unsafe { NonNull::from(words).cast().as_ref() },
            entries: memory.writable_part(HEADER_BYTES, bytes)?,
            mask: entries - 1,
            entry_bytes,
        })
    }

    /// For an owner that keeps the view beside the memory.
    ///
    /// # Safety
    /// The result, and all that it lends, may be used only while the memory stays mapped.
    pub const unsafe fn detach(self) -> Ring<'static> {
        // SAFETY: only the lifetime changes, and the caller answers for that.
        unsafe { core::mem::transmute(self) }
    }

    /// How many entries it has.
    #[inline]
    pub const fn depth(&self) -> u32 {
        self.mask + 1
    }

    #[inline]
    pub fn entry(&self, index: u32) -> Span<'a> {
        let bytes = self.entry_bytes as usize;
        // SAFETY: the masked index names one of the entries of the invariant.
        unsafe { Span::new(self.entries.add((index & self.mask) as usize * bytes), bytes, true) }
    }

    /// For whoever is at `index`. Among many queues each ring is cold, and the lock that follows
    /// a store would wait for its line.
    #[inline]
    pub fn prefetch_after(&self, index: u32) {
        self.entry(index.wrapping_add(PREFETCH_DISTANCE)).prefetch();
    }
}

impl Deref for Ring<'_> {
    type Target = Header;

    #[inline]
    fn deref(&self) -> &Header {
        self.header
    }
}

layouts! {
    /// A piece of a registered region.
    output Segment { address: u64, length: u32, key: u32 }

    /// Followed by `count` [`Segment`]s, or by `count` bytes if it is inline. Some work gives the
    /// fields other meanings:
    ///
    /// | Work | `remote_address` | `remote_key` | `immediate` | `compare` | `swap_or_add` |
    /// |---|---|---|---|---|---|
    /// | A datagram | The address handle | The queue key | | The peer's queue pair | |
    /// | A bind | The start in the region | The new key | The rights, and [`ZERO_BASED`] | The length | The region's key |
    /// | An invalidation | | | The key | | |
    output SendEntry {
        id: u64,
        remote_address: u64,
        remote_key: u32,
        immediate: u32,
        count: u32,
        /// A [`SendOpcode`].
        opcode: u8,
        /// [`SendFlags`].
        flags: u8,
        reserved: [u8; 2],
        compare: u64,
        swap_or_add: u64,
    }

    /// Followed by `count` [`Segment`]s.
    output ReceiveEntry { id: u64, count: u32, reserved: u32 }

    /// A failed entry has a valid `id`, `status`, `kind` and `index`, and the queue pair's fields.
    ///
    /// The first 48 bytes are laid out as `ibv_wc` is, with `index` in the place of `vendor_err`.
    output CompletionEntry {
        id: u64,
        /// A [`WorkStatus`].
        status: u32,
        /// A [`CompletionKind`].
        kind: u32,
        /// The index of the work in its ring. That entry is free again, and unless the ring is
        /// shared, all before it.
        index: u32,
        length: u32,
        immediate: u32,
        qp_number: u32,
        peer_qp: u32,
        /// [`CompletionFlags`].
        flags: u32,
        pkey_index: u16,
        lid: u16,
        /// For a datagram, 2 if it came over IPv4 and 1 if over IPv6.
        service_level: u8,
        reserved: [u8; 3],
        qp_context: u64,
        qp: Handle,
    }
}

codes! {
    #[non_exhaustive]
    SendOpcode: u8 {
        Write = 0,
        WriteImmediate = 1,
        Send = 2,
        SendImmediate = 3,
        Read = 4,
        CompareSwap = 5,
        FetchAdd = 6,
        LocalInvalidate = 7,
        BindWindow = 8,
        SendInvalidate = 9,
    }
}

impl SendOpcode {
    pub const fn is_atomic(self) -> bool {
        matches!(self, Self::CompareSwap | Self::FetchAdd)
    }

    /// Whether the work sends nothing.
    pub const fn is_local(self) -> bool {
        matches!(self, Self::LocalInvalidate | Self::BindWindow)
    }

    /// Whether a queue pair of this kind can do the work.
    pub const fn suits(self, kind: QpKind) -> bool {
        match kind {
            QpKind::Reliable => true,
            QpKind::Unreliable => !self.fetches() && !matches!(self, Self::SendInvalidate),
            QpKind::Datagram => matches!(self, Self::Send | Self::SendImmediate),
        }
    }

    /// Whether the peer answers with data for the work's own memory.
    pub const fn fetches(self) -> bool {
        matches!(self, Self::Read) || self.is_atomic()
    }
}

codes! {
    /// The work that a completion reports.
    #[non_exhaustive]
    CompletionKind: u32 {
        /// A send.
        Send = 0,
        /// An RDMA write.
        Write = 1,
        /// An RDMA read.
        Read = 2,
        /// A compare-and-swap.
        CompareSwap = 3,
        /// A fetch-and-add.
        FetchAdd = 4,
        /// The binding of a window.
        BindWindow = 5,
        /// The invalidation of a window.
        LocalInvalidate = 6,
        /// A receive that took a send.
        Receive = 128,
        /// A receive that took the immediate data of an RDMA write; its buffer is untouched.
        ReceiveWrite = 129,
    }
}

impl CompletionKind {
    /// Whether the work came from the receive queue.
    pub const fn is_receive(self) -> bool {
        self as u32 & 128 != 0
    }
}

codes! {
    /// How a work request ended, with the numbers of `ibv_wc_status`.
    #[non_exhaustive]
    WorkStatus: u32 {
        /// It succeeded.
        Success = 0,
        /// The message is longer than the receive buffer, or than any message may be; or the
        /// memory for an atomic's result is not 8 bytes.
        LocalLength = 1,
        /// The queue pair cannot do this work.
        LocalOperation = 2,
        /// A segment is not in a region of this domain with the rights needed.
        LocalProtection = 4,
        /// The queue pair was in the error state.
        Flushed = 5,
        /// The window cannot be bound to that range with those rights, or is bound already.
        WindowBind = 6,
        /// The peer's response does not fit the request.
        BadResponse = 7,
        /// The peer found the request invalid, as when it overflows the receive buffer.
        RemoteInvalidRequest = 9,
        /// The peer refused the key, the range or the right.
        RemoteAccess = 10,
        /// The peer failed, as when its receive buffer is not registered.
        RemoteOperation = 11,
        /// The peer stopped answering.
        RetryExceeded = 12,
        /// The peer never had a receive posted.
        RnrRetryExceeded = 13,
        /// A card has failed the work for a cause of its own, which the system's log may tell.
        Device = 21,
    }
}

impl core::fmt::Display for WorkStatus {
    fn fmt(&self, formatter: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
        formatter.write_str(match self {
            Self::Success => "success",
            Self::LocalLength => "the message is too long for its buffer",
            Self::LocalOperation => "the queue pair cannot do this work",
            Self::LocalProtection => "the memory is not registered in this domain for this use",
            Self::Flushed => "flushed, because the queue pair is in the error state",
            Self::WindowBind => "the window cannot be bound that way",
            Self::BadResponse => "the peer's response does not fit the request",
            Self::RemoteInvalidRequest => "the peer found the request invalid or too long",
            Self::RemoteAccess => "the peer refused access to its memory",
            Self::RemoteOperation => "the peer could not carry out the request",
            Self::RetryExceeded => "the peer stopped answering",
            Self::RnrRetryExceeded => "the peer never had a receive posted",
            Self::Device => "the device has reported an error of its own",
        })
    }
}

impl core::error::Error for WorkStatus {}

bitflags::bitflags! {
    /// With the bits of `ibv_send_flags`.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct SendFlags: u8 {
        const FENCE = 0x1;
        const SIGNALLED = 0x2;
        const SOLICITED = 0x4;
        const INLINE = 0x8;
    }

    /// With the bits of `ibv_wc_flags`.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct CompletionFlags: u32 {
        const ROUTING_HEADER = 0x1;
        const IMMEDIATE = 0x2;
        /// `immediate` holds the key.
        const INVALIDATED = 0x8;
        /// The work was flushed because its connection had ended.
        const DISCONNECTED = 0x100;
    }

    /// Which completion raises a completion queue's next event.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Arm: u32 {
        const ANY = 0x1;
        /// A solicited receive, or any failure.
        const SOLICITED = 0x2;
    }
}
