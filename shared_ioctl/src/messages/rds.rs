use super::{Address, Handle, Reserved};

layouts! {
    /// Makes an RDS socket on a local unicast address. Port 0 picks a free one.
    input RdsBind { address: Address, options: RdsOptions }

    output RdsBound { handle: Handle, address: Address }

    input RdsOptions {
        /// Both are from 1 to [`RDS_BUFFER_BYTES`](crate::limits::RDS_BUFFER_BYTES).
        send_buffer: u32,
        receive_buffer: u32,
        /// An [`RdsNotifyWhen`].
        notify_when: u8,
        /// 1 to be told of every transfer that fails.
        report_failures: u8,
        /// 1 to be told when a port that has refused a send is no longer congested.
        monitor_congestion: u8,
        reserved: Reserved<13>,
    }

    /// Messages that are queued keep the options that they were sent with.
    input RdsConfigure { socket: Handle, options: RdsOptions }

    /// Bytes in a pin. An empty range needs no pin.
    output RdsRange { pin: u64, offset: u64, length: u64 }

    /// Copies a message into the socket's send buffer, or fails at once.
    input RdsSend {
        socket: Handle,
        peer: Address,
        payload: RdsRange,
        /// One of this socket's, to pass to the peer; or 0.
        cookie: u64,
        /// Where the [`RdsRange`]s of a transfer's local memory are listed.
        pieces: RdsRange,
        remote_cookie: u64,
        remote_offset: u64,
        token: u64,
        /// [`RdsTransferFlags`]; 0 if there is no transfer.
        flags: u32,
        reserved: Reserved<12>,
    }

    /// Takes the next event, if there is one. As much of a message as fits goes to `buffer`.
    input RdsReceive {
        socket: Handle,
        buffer: RdsRange,
        /// 1 to leave the event where it is.
        peek: u8,
        reserved: Reserved<7>,
    }

    output RdsEvent {
        source: Address,
        /// A message's cookie or 0, a notification's token, or the mask of ports that have cleared.
        value: u64,
        /// Of the whole message.
        length: u32,
        /// An [`RdsEventKind`].
        kind: u8,
        /// A notification's [`RdsTransferStatus`].
        status: u8,
        /// 1 if the next call would find an event too.
        has_more: u8,
        reserved: [u8; 9],
    }

    /// Lets whoever has the cookie read or write memory, which is addressed from zero.
    input RdsRegister {
        socket: Handle,
        memory: RdsRange,
        /// The remote read and write bits of [`Access`](crate::Access).
        access: u32,
        /// 1 to release the region when a message follows a transfer on it.
        use_once: u8,
        reserved: Reserved<3>,
    }

    output RdsRegistered { cookie: u64 }

    /// On return no access to the region is in progress, and none can begin.
    input RdsFree { socket: Handle, cookie: u64 }

    /// Drops the socket's unacknowledged messages to one address and port. On return their
    /// transfers touch no memory of the caller.
    input RdsCancelSent { socket: Handle, peer: Address }

    /// Completes when the socket is ready, at once if it is. Another thread may get there first.
    input RdsWait {
        socket: Handle,
        /// For [`Send`](RdsReady::Send), the port that must not be congested.
        peer: Address,
        /// An [`RdsReady`].
        until: u8,
        reserved: Reserved<7>,
    }

    input RdsQuery { socket: Handle }

    output RdsInfo {
        send_bytes: u64,
        receive_bytes: u64,
        /// Connections that were made for the socket's address.
        connects: u64,
        reserved: [u64; 5],
    }
}

codes! {
    /// The moment at which a transfer counts as done.
    #[non_exhaustive]
    RdsNotifyWhen: u8 {
        /// The peer's adapter has acknowledged the transfer and the message that follows it.
        MessageSent = 0,
        /// The transfer itself has completed. This says nothing of the message.
        TransferDone = 1,
        /// The transfer has completed, and the peer's RDS layer has taken the message.
        MessageAcknowledged = 2,
    }
}

codes! {
    /// How a transfer ended, with Linux's numbers.
    #[non_exhaustive]
    RdsTransferStatus: u8 {
        /// It succeeded.
        Success = 0,
        /// The peer refused the cookie, the range or the direction.
        RemoteError = 1,
        /// It was cancelled, or its memory was dropped. It may still reach the peer.
        Cancelled = 2,
        /// The connection broke. Any part of it may have been done, and the message may have come.
        Dropped = 3,
        /// It failed in another way.
        Other = 4,
    }
}

codes! {
    #[non_exhaustive]
    RdsEventKind: u8 {
        None = 0,
        Message = 1,
        Notification = 2,
        Uncongested = 3,
    }
}

codes! {
    /// What a socket can be waited for. Each is a bit.
    #[non_exhaustive]
    RdsReady: u8 {
        Receive = 1,
        Send = 2,
        /// Everything that was sent is acknowledged, dropped or cancelled.
        Flushed = 4,
    }
}

bitflags::bitflags! {
    /// A transfer has exactly one of `WRITE` and `READ`.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct RdsTransferFlags: u32 {
        const WRITE = 0x1;
        const READ = 0x2;
        /// The message waits until a read has finished.
        const FENCE = 0x4;
        /// The transfer is reported whatever its result.
        const NOTIFY = 0x8;
        /// A message with neither payload nor cookie is left out.
        const SILENT = 0x10;
    }
}
