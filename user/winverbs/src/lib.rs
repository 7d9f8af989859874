//! RDMA verbs, connections and streams in safe Rust: over software RoCEv2 with no RDMA hardware, and on
//! the RDMA devices of a Linux machine that has some.
//!
//! ```
//! use std::time::Duration;
//! use winverbs::{ConnectParams, Provider, Queues, ReceiveWork, SendWork};
//!
//! const WAIT: Duration = Duration::from_secs(10);
//! let provider = Provider::open()?;
//! let listener = provider.listen_on("localhost:0")?;
//! let address = listener.local_address();
//!
//! let server = std::thread::spawn(move || {
//!     let endpoint = listener.next_request(WAIT)?;
//!     let Queues { qp, receives, .. } = endpoint.create_queues(8)?;
//!     qp.post_receive(ReceiveWork::new(qp.pd().create_buffer(64)?))?;
//!     endpoint.accept(&qp, &ConnectParams::new(), WAIT)?;
//!     receives.next(WAIT)?.into_buffer()
//! });
//!
//! let endpoint = provider.resolve(address)?;
//! let Queues { qp, sends, .. } = endpoint.create_queues(8)?;
//! endpoint.connect(&qp, &ConnectParams::new(), WAIT)?;
//! qp.post_send(SendWork::send(qp.pd().buffer_from(b"hello")?))?;
//! sends.next(WAIT)?.result()?;
//!
//! assert_eq!(&server.join().unwrap()?[..], b"hello");
//! # Ok::<_, winverbs::Error>(())
//! ```
//!
//! # Streams
//! A program that only moves bytes needs none of that: [`Stream`] and [`StreamListener`] are used as
//! `TcpStream` and `TcpListener` are.
//!
//! # Objects
//! A [`Provider`] leads to [`Device`]s, [`Endpoint`]s and [`Listener`]s; a device to
//! [`ProtectionDomain`]s and [`CompletionQueue`]s; a domain to [`QueuePair`]s and memory. Each
//! object keeps those it needs alive, so they can be dropped in any order, and each can be used
//! from any thread.
//!
//! # Memory
//! A [`Buffer`] is an ordinary slice while you hold it. Posting takes it, and its [`Completion`]
//! gives it back. A [`Region`] is memory that the peer may read or write at any moment, so it is
//! only ever copied in and out. [`raw`] registers memory of your own.
//!
//! # Waiting
//! Every operation that waits has a blocking form with a timeout, and an overlapped `start_` form
//! that returns a [`Pending`]. [`Duration::MAX`](std::time::Duration::MAX) waits for ever.
//! A `Pending` can also be awaited, on any executor. A [`Channel`] gathers the events of many
//! objects, and has a descriptor or a handle for an event loop.

#![warn(missing_docs)]

/// Implements `Debug` as one line, with the arguments of `format!`.
macro_rules! debug_as {
    ($type:ty, |$it:ident| $($text:tt)*) => {
        impl std::fmt::Debug for $type {
            fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                let $it = self;
                write!(formatter, $($text)*)
            }
        }
    };
}

/// Evaluates one expression on either form of a queue: on rings, or directly on a device's own.
macro_rules! either {
    ($queue:expr, |$it:ident| $body:expr) => {
        match $queue {
            Form::Rings($it) => $body,
            #[cfg(all(feature = "system", target_os = "linux"))]
            Form::Direct($it) => $body,
        }
    };
}

mod cm;
mod device;
mod error;
#[cfg(feature = "embedded")]
mod faults;
mod host;
pub mod log;
mod memory;
mod overview;
pub mod raw;
pub mod rds;
mod signal;
pub mod stream;
mod thread;
#[doc(hidden)]
pub mod traffic;
mod verbs;

pub use cm::endpoint::{
    BindOptions, ConnectParams, Destination, Endpoint, ListenOptions, Listener, Peer, PortSpace,
    QpName, Queues,
};
pub use cm::id::{CmEvent, CmEventKind, CmId, CmRef, EventChannel};
pub use device::address::{AddressHandle, AddressPath, IpHeader, RoutingHeader};
pub use device::counters::Counters;
pub use device::pd::ProtectionDomain;
pub use device::provider::{Limits, Provider};
pub use device::{Device, Port, PortWatcher};
pub use error::{Error, ErrorKind, PostError, Rejection, Result};
#[cfg(feature = "embedded")]
pub use faults::Faults;
pub use host::HostKind;
pub use host::pending::Pending;
#[doc(hidden)]
pub use host::session::CallCounts;
pub use memory::work::{ReceiveWork, SendWork};
pub use memory::{Buffer, Memory, Region, RemoteMemory, Slice};
pub use overview::{ListenerStatus, PathStatus, ProcessStatus, QpStatus};
pub use stream::{Stream, StreamListener};
pub use verbs::channel::{
    Channel, CompletionChannel, CqEvent, CqWatch, DeviceChannel, DeviceEvent, DeviceEventKind,
    SrqWatch, Watch,
};
pub use verbs::completion::Completion;
pub use verbs::cq::{CompletionQueue, NotifyOn};
pub use verbs::qp::{Membership, QpAttributes, QpChange, QpConfig, QueuePair};
pub use verbs::srq::SharedReceiveQueue;
pub use verbs::window::{MemoryWindow, WindowBinding};
pub use winverbs_abi::ring::{CompletionKind, MULTICAST_QP, WorkStatus};
pub use winverbs_abi::{
    Access, Counter, DATAGRAM_QKEY, EndpointState, Fabric, LinkKind, PortEvents, QpEvents, QpKind,
    QpState, WindowKind,
};
