//! The three points at which a transfer can count as done, shown by withholding packets.

use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use winverbs_abi::RdsNotifyWhen::{self, MessageAcknowledged, MessageSent, TransferDone};
use winverbs_abi::{RdsTransferFlags as Flags, RdsTransferStatus};
use winverbs_roce::wire::{Operation, Packet};

use super::{Got, Socket, Stage, options};
use crate::pattern;

/// Several packets at any MTU.
const TRANSFER_BYTES: usize = 20_000;
/// One packet, which is all that a sender repeats while nothing is acknowledged.
const MESSAGE_BYTES: usize = 100;

/// Withholds packets, as a network does that loses each copy of them.
pub struct Gate<'a, S> {
    pub stage: &'a S,
    /// The address of the socket that does the transfer.
    pub initiator: IpAddr,
}

impl<S: Stage> Gate<'_, S> {
    /// From now on withholds these operations of the initiator and of its peer. Returns once
    /// several have been withheld, so that all else has had its chance, with what `begin` gave.
    pub fn hold<T>(
        &self,
        outward: &'static [Operation],
        homeward: &'static [Operation],
        begin: impl FnOnce() -> T,
    ) -> T {
        let (initiator, withheld) = (self.initiator, Arc::new(AtomicUsize::new(0)));
        let count = withheld.clone();
        self.stage.set_filter(Box::new(move |source, bytes| {
            let held = if source == initiator { outward } else { homeward };
            let is_held = held.contains(&Packet::parse(bytes).unwrap().headers.opcode.operation);
            count.fetch_add(is_held.into(), SeqCst);
            !is_held
        }));
        let result = begin();
        let before = withheld.load(SeqCst);
        self.stage.until(|| (withheld.load(SeqCst) > before + 1).then_some(()));
        result
    }

    pub fn open(&self) {
        self.stage.set_filter(Box::new(|_, _| true));
    }
}

/// Lets a transfer with `flags` through one step at a time.
pub fn notification_comes_at_its_point_and_no_earlier(
    stage: &impl Stage,
    when: RdsNotifyWhen,
    flags: Flags,
) {
    use Operation::{Acknowledge, ReadResponse, Send};
    let (server, client) = (Socket::with(&stage.start(0), options(when)), Socket::on(stage, 1));
    // Once this has completed, no earlier packet is left to be withheld in place of the right one.
    let (cookie, first) = (client.lend(), Flags::WRITE | Flags::SILENT | Flags::NOTIFY);
    server
        .transfer(server.message(client.address, b""), (server.range(0, 1), cookie), (first, 0))
        .unwrap();
    assert_eq!(server.next(stage), Got::Notification(0, RdsTransferStatus::Success));
    let (data, message) = (pattern(TRANSFER_BYTES), vec![b'm'; MESSAGE_BYTES]);
    let (source, target) =
        if flags.contains(Flags::WRITE) { (&server, &client) } else { (&client, &server) };
    source.write(0, &data);
    let gate = Gate { stage, initiator: server.address.ip() };
    let expect = |point: Option<RdsNotifyWhen>| match point == Some(when) {
        true => assert_eq!(server.next(stage), Got::Notification(7, RdsTransferStatus::Success)),
        false => assert_eq!(server.poll(), None, "{when:?} with {flags:?}, at {point:?}"),
    };

    // The peer has the request, but nothing comes back.
    gate.hold(&[Send], &[Acknowledge, ReadResponse, Send], || {
        let memory = (server.range(0, TRANSFER_BYTES), cookie);
        let request = server.message(client.address, &message);
        server.transfer(request, memory, (flags | Flags::NOTIFY, 7)).unwrap();
    });
    expect(None);

    // The transfer completes, so the data is in place and the source may be reused. The message
    // has not even arrived.
    gate.hold(&[Send], &[Send], || {
        stage.until(|| (target.read(0, TRANSFER_BYTES) == data).then_some(()));
    });
    expect(Some(TransferDone));
    if when == TransferDone {
        source.write(0, &[0; TRANSFER_BYTES]);
    }
    assert_eq!(client.poll(), None);

    // The message arrives, but the sender cannot know.
    let arrived = gate.hold(&[], &[Acknowledge, Send], || client.next(stage));
    assert_eq!(arrived.into_bytes(), message);
    expect(None);

    // The peer's adapter acknowledges the message. It keeps its room in the send buffer.
    gate.hold(&[], &[Send], || {});
    expect(Some(MessageSent));
    gate.hold(&[], &[Send], || {});
    expect(None);
    assert_eq!(server.info().send_bytes, MESSAGE_BYTES as u64);

    // The peer's RDS layer acknowledges it.
    gate.open();
    expect(Some(MessageAcknowledged));
    assert!(when != MessageAcknowledged || server.info().send_bytes == 0);

    server.greet(stage, &client);
    assert_eq!((server.poll(), client.poll(), server.info().connects), (None, None, 1));
    assert!(target.read(0, TRANSFER_BYTES) == data);
}
