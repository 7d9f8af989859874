//! Reliable datagram sockets (RDS), with RDMA on the side.
//!
//! Between two sockets every message arrives once and in order. All sockets of two addresses share
//! one connection, which is made on first use and made again when it breaks.
//!
//! ```
//! use std::time::Duration;
//! use winverbs::rds::{Event, Message, Socket, Transfer, TransferStatus};
//! use winverbs::{Access, Provider};
//!
//! const WAIT: Duration = Duration::from_secs(10);
//! let provider = Provider::open()?;
//! let client = Socket::bind(&provider, ([127, 0, 0, 1], 0).into())?;
//! let server = Socket::bind(&provider, ([127, 0, 0, 2], 0).into())?;
//!
//! // The client lends memory, and passes its cookie in a message.
//! let target = client.create_region(5)?;
//! let lent = client.register(target.slice(0, 5)?, Access::REMOTE_WRITE)?;
//! client.send(&Message::new(b"get").cookie(lent.cookie()), server.local_address(), WAIT)?;
//!
//! // The server writes there, says so, and asks to be told when that is done.
//! let mut text = [0; 16];
//! let Event::Message(request) = server.receive(&mut text, WAIT)? else { panic!() };
//! let source = server.create_region(5)?;
//! source.write(0, b"hello")?;
//! let pieces = [source.slice(0, 5)?];
//! let write = Transfer::write(&pieces, request.cookie.unwrap()).notify(7);
//! server.send(&Message::new(b"done").transfer(write), request.source, WAIT)?;
//! let Event::Notification(done) = server.receive(&mut [], WAIT)? else { panic!() };
//! assert_eq!((done.token, done.status), (7, TransferStatus::Success));
//!
//! client.receive(&mut text, WAIT)?;
//! target.read(0, &mut text[..5])?;
//! assert_eq!(&text[..5], b"hello");
//! # Ok::<_, winverbs::Error>(())
//! ```

mod event;
mod message;
mod options;
mod readable;
mod registration;
mod socket;
mod staging;

pub use event::{Event, Notification, Ports, Received};
pub use message::{Cookie, Message, Transfer};
pub use options::Options;
pub use registration::Registration;
pub use socket::{Socket, Usage};
pub use winverbs_abi::{RdsNotifyWhen as NotifyWhen, RdsTransferStatus as TransferStatus};

/// The most bytes in a message, a registration or a transfer.
pub const MAX_BYTES: usize = winverbs_abi::limits::RDS_MESSAGE_BYTES;
