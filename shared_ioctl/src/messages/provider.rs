use super::{Handle, Reserved};

layouts! {
    /// Must succeed before any other ioctl on a handle.
    input Hello { version: u32, reserved: Reserved<4> }

    output HelloReply {
        version: u32,
        max_objects: u32,
        max_queue_pairs: u32,
        max_queue_depth: u32,
        max_cq_depth: u32,
        max_segments: u32,
        max_inline_bytes: u32,
        max_read_depth: u32,
        max_message_bytes: u32,
        max_backlog: u32,
        /// All ones if there is no limit, as for the next.
        max_locked_bytes: u64,
        max_driver_bytes: u64,
        max_requests: u32,
        max_groups: u32,
        max_group_members: u32,
        /// 1 if a pin may be [on demand](crate::Paging::OnDemand).
        has_on_demand_paging: u32,
        reserved: [u32; 6],
    }

    /// Frees an object of any kind and cancels its requests. Fails with `ACCESS_DENIED` while
    /// another object uses it.
    input Destroy { object: Handle }

    /// Does what [`Destroy`] does to each in turn, and skips [`Handle::NONE`]. It goes on after a
    /// failure, and reports the first.
    input DestroyMany { objects: [Handle; 8] }

    /// Completes everything pending on an object with `CANCELLED`.
    input Cancel { object: Handle }

    /// Fails every queue pair as the loss of its device would, for a handle that has to be closed.
    input FailAll { reserved: Reserved<8> }

    /// Reads the clock that times completions.
    input ClockQuery { reserved: Reserved<8> }

    output ClockReading { nanoseconds: u64 }

    /// Lists the counters in the order of [`Counter`].
    input CounterList { reserved: Reserved<8> }

    output CounterValue { value: u64 }
}

codes! {
    /// What the driver counts, over all providers unless it says otherwise.
    #[non_exhaustive]
    Counter: u8 {
        /// Packets given to the network.
        PacketsSent = 0,
        /// Packets taken from the network, good or bad.
        PacketsReceived = 1,
        /// Packets that the network refused to take.
        SendErrors = 2,
        /// Packets dropped because they are not well-formed RoCEv2.
        Malformed = 3,
        /// Packets dropped for a wrong ICRC.
        BadIcrc = 4,
        /// Packets dropped for a wrong partition key.
        BadPkey = 5,
        /// Packets dropped because their queue pair is absent, not ready, or has another peer.
        Misdirected = 6,
        /// Request packets sent again.
        Retransmissions = 7,
        /// Connection requests dropped because a backlog was full or memory was short.
        RequestsDropped = 8,
        /// Reads of a partition table by this provider.
        PkeyTableReads = 9,
        /// Reads of a GID table by this provider.
        GidTableReads = 10,
        /// Messages that we told the peer to repeat, because no receive was posted.
        RnrNaksSent = 11,
        /// Messages that the peer told us to repeat, because it had no receive posted.
        RnrNaksReceived = 12,
        /// Our other NAKs: for a gap in the sequence, or for a request that we refuse.
        NaksSent = 13,
        /// The peer's other NAKs.
        NaksReceived = 14,
        /// Times that the peer's silence made us send again.
        Timeouts = 15,
        /// Request packets that had arrived before.
        Duplicates = 16,
        /// Request packets that came while an earlier one was missing.
        OutOfSequence = 17,
        /// Unreliable messages dropped because no receive was posted.
        NoReceive = 18,
        /// Datagrams dropped for a wrong queue key.
        BadQkey = 19,
        /// Unreliable messages dropped as invalid or too long, or for a wrong key, range or right.
        Refused = 20,
        /// Packets that arrived with an ECN mark.
        MarksReceived = 21,
        /// Congestion notices (CNPs) from the peer, for marks on our packets.
        CongestionNoticesReceived = 22,
    }
}

impl Counter {
    #[doc(hidden)]
    pub const COUNT: usize = 23;
}
