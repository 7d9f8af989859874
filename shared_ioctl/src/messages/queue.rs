use super::{Gid, Handle, Reserved};

layouts! {
    /// Where a [ring](crate::ring) lies. It must be zeroed, and aligned to 64 bytes.
    input RingPlace {
        pin: u64,
        offset: u64,
        /// A power of two.
        entries: u32,
        entry_bytes: u32,
    }

    /// The shape of the ring says whether completions are timed.
    input CqCreate { device: Handle, ring: RingPlace }

    /// Waits for an event on a completion queue. Issue this first and arm the ring second,
    /// because nothing is latched. An overrun fails it.
    input CqNotify {
        cq: Handle,
        /// 1 to wait for an error alone.
        errors_only: u8,
        reserved: Reserved<7>,
    }

    /// Has later completions written to the entries of `ring`, at the indexes that they would have
    /// had. The first ring's header stays in use. The caller copies the unpolled entries over.
    input CqResize { cq: Handle, ring: RingPlace }

    output CqResized {
        /// The index of the first completion that goes to the new entries.
        produced: u32,
        reserved: u32,
    }

    /// Makes a receive queue that queue pairs of one domain share.
    input SrqCreate { pd: Handle, ring: RingPlace, max_segments: u16, reserved: Reserved<6> }

    /// Completes when a message takes a receive and leaves fewer than `limit`. That ends every
    /// waiter, and the limit given last is the one in force.
    input SrqNotify { srq: Handle, limit: u32, reserved: Reserved<4> }

    input SrqQuery { srq: Handle }

    output SrqInfo {
        /// 0 while nobody waits for it.
        limit: u32,
        reserved: [u32; 3],
    }

    /// Moves the queue to a ring to which the caller has copied its index and its entries.
    input SrqResize { srq: Handle, ring: RingPlace }

    /// Records the way to a peer or a multicast group, for datagrams to name.
    input AhCreate {
        pd: Handle,
        peer_gid: Gid,
        ip: IpFields,
        gid_index: u16,
        port: u8,
        /// For InfiniBand, as is the next.
        service_level: u8,
        peer_lid: u16,
        reserved: Reserved<2>,
    }

    /// What a program may choose of its packets' IP headers.
    output IpFields {
        /// 20 bits, for IPv6.
        flow_label: u32,
        /// IPv4's type of service: a DSCP, and two bits for ECN.
        traffic_class: u8,
        /// 0 for the system's default.
        hop_limit: u8,
        reserved: u16,
    }

    input QpCreate {
        pd: Handle,
        send_cq: Handle,
        receive_cq: Handle,
        /// Returned in each completion.
        context: u64,
        send_ring: RingPlace,
        receive_ring: RingPlace,
        max_inline_bytes: u32,
        max_send_segments: u16,
        max_receive_segments: u16,
        /// A [`QpKind`].
        kind: u8,
        /// If not 0, a connection's queue pair starts in the `Init` state on this port, with
        /// `pkey_index` and no rights for the peer.
        init_port: u8,
        pkey_index: u16,
        reserved: Reserved<4>,
        /// If this is given, `receive_ring` and `max_receive_segments` must be zero.
        srq: Handle,
    }

    output QpCreated { handle: Handle, number: u32, reserved: u32 }

    input QpModify {
        qp: Handle,
        /// The [`QpMask`](crate::QpMask) of the attributes to apply.
        mask: u32,
        reserved: Reserved<4>,
        attributes: QpAttributes,
    }

    input QpQuery { qp: Handle }

    output QpAttributes {
        peer_gid: Gid,
        /// The [`Access`](crate::Access) bits that the peer may use.
        access: u32,
        peer_qp: u32,
        receive_psn: u32,
        send_psn: u32,
        /// In bytes.
        mtu: u16,
        pkey_index: u16,
        gid_index: u16,
        /// A [`QpState`].
        state: u8,
        port: u8,
        /// 4.096 µs × 2 to this power; 0 waits for ever.
        ack_timeout: u8,
        retry_count: u8,
        /// 7 retries for ever.
        rnr_retry_count: u8,
        /// The specification's code for the wait that our RNR NAKs ask for.
        rnr_timer: u8,
        initiator_depth: u8,
        responder_resources: u8,
        /// In a change, the [`QpState`] that the queue pair must be in.
        expected_state: u8,
        /// In a change, 1 to ask for [`QpEvents::SEND_DRAINED`].
        notify_when_drained: u8,
        /// What a datagram must carry to be received.
        qkey: u32,
        ip: IpFields,
        /// In a query, 1 while sends that began before the drained state are in progress.
        is_draining: u8,
        /// For InfiniBand, as is the next. They are part of the path.
        service_level: u8,
        peer_lid: u16,
    }

    /// Has the driver look at a queue pair's rings. Needed only when a ring asks for it.
    input QpDoorbell { qp: Handle }

    /// Has a datagram queue pair receive what is sent to a group, once however often it asks.
    input QpAttach { qp: Handle, group: Gid }

    input QpDetach { qp: Handle, group: Gid }

    /// Completes with the events that have come since the last such request took them.
    input QpNotify { qp: Handle }

    output QpHappened {
        /// [`QpEvents`].
        events: u32,
        reserved: u32,
    }

    /// Lists a queue pair's share of the [counters](crate::Counter).
    input QpCounterList { qp: Handle }
}

impl IpFields {
    pub const DEFAULT: Self = Self::new(0, 0, 0);
    const ECN: u8 = 3;
    const ECN_CAPABLE: u8 = 2;

    /// Keeps the low 20 bits of the flow label.
    pub const fn new(traffic_class: u8, hop_limit: u8, flow_label: u32) -> Self {
        Self { flow_label: flow_label & 0xF_FFFF, traffic_class, hop_limit, reserved: 0 }
    }

    /// Without the bits that have no meaning.
    #[must_use]
    pub const fn cleaned(self) -> Self {
        Self::new(self.traffic_class, self.hop_limit, self.flow_label)
    }

    pub const fn ecn(self) -> u8 {
        self.traffic_class & Self::ECN
    }

    /// A router has said that it is congested.
    pub const fn is_marked(self) -> bool {
        self.ecn() == Self::ECN
    }

    /// Lets routers mark the packet where they would drop it.
    #[must_use]
    pub const fn ecn_capable(self) -> Self {
        let ecn = if self.ecn() == 0 { Self::ECN_CAPABLE } else { 0 };
        Self { traffic_class: self.traffic_class | ecn, ..self }
    }
}

codes! {
    /// The transport of a queue pair.
    #[non_exhaustive]
    QpKind: u8 {
        /// Reliable connection.
        Reliable = 2,
        /// Unreliable connection: sends and writes, with no acknowledgement.
        Unreliable = 3,
        /// Unreliable datagrams of up to one MTU, to and from anyone.
        Datagram = 4,
    }
}

codes! {
    /// The state of a queue pair.
    #[non_exhaustive]
    QpState: u8 {
        /// New or reset: nothing can be posted.
        Reset = 0,
        /// Receives can be posted.
        Init = 1,
        /// The peer's requests are served.
        ReadyToReceive = 2,
        /// Sends can be posted too.
        ReadyToSend = 3,
        /// Sends that have begun finish, and the others wait.
        SendDrained = 4,
        /// An unreliable send has failed. Sends are flushed, and receives go on.
        SendError = 5,
        /// All work, posted before or after, completes as flushed.
        Error = 6,
    }
}

bitflags::bitflags! {
    /// What can happen to a queue pair without a completion to tell of it.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct QpEvents: u32 {
        /// It has failed with its completion queue, its rings or its address.
        const FATAL = 0x01;
        /// It has failed because the peer's request was invalid.
        const REQUEST_ERROR = 0x02;
        /// It has failed because the peer's key, range or right was wrong.
        const ACCESS_ERROR = 0x04;
        /// The first packet came before it was ready to send.
        const ESTABLISHED = 0x08;
        /// The sends that had begun have finished.
        const SEND_DRAINED = 0x10;
        /// It is in the error state, and takes no more from its shared receive queue.
        const LAST_RECEIVE = 0x20;
    }
}
