//! Messages, and the rule by which a transfer is reported exactly once.

use alloc::vec::Vec;

use winverbs_abi::{RdsNotifyWhen, RdsTransferFlags, RdsTransferStatus, Span, Status, limits};
use winverbs_framework::heap;

use crate::local::Local;
use crate::memory::for_each_piece;
use crate::quota::Charge;
use crate::wire::Header;
use crate::{Buffer, Memory, SocketId};

/// What an application sends.
pub struct Message<M> {
    pub payload: Buffer,
    pub cookie: Option<u64>,
    pub transfer: Option<Transfer<M>>,
}

/// An RDMA read or write, which goes just ahead of its message.
pub struct Transfer<M> {
    pub pieces: Vec<M>,
    pub cookie: u64,
    pub offset: u64,
    pub token: u64,
    pub flags: RdsTransferFlags,
}

/// A message on its way. It is kept while it is wanted or in flight.
pub(crate) struct Outgoing<M> {
    /// Its `sequence` is 0 until it first leaves. `ack` and `credits` are set for each send.
    pub(crate) header: Header,
    pub(crate) payload: Buffer,
    pub(crate) rdma: Option<Rdma<M>>,
    /// `None` for the node's own.
    pub(crate) owner: Option<SocketId>,
    holds_send_room: bool,
    /// Neither acknowledged nor given up.
    pub(crate) is_wanted: bool,
    /// The link has taken its first part, and not completed its last.
    pub(crate) is_in_flight: bool,
    is_acknowledged: bool,
    _charge: Charge,
}

pub(crate) struct Rdma<M> {
    source: Source<M>,
    pub(crate) flags: RdsTransferFlags,
    pub(crate) key: u32,
    pub(crate) address: u64,
    pub(crate) length: u32,
    is_done: bool,
    /// The token, until the first of completion, ack, cancel and drop takes it.
    report: Option<(u64, RdsNotifyWhen)>,
}

enum Source<M> {
    Pieces(Vec<M>),
    /// A write that was given up after it had begun. The link cannot skip it without breaking.
    Copy(Vec<u8>, #[expect(dead_code, reason = "it counts the copy")] Charge),
    /// A read is discarded, and a write can only be a repeat of what the peer has.
    Released,
}

impl<M: Memory> Rdma<M> {
    /// `report_when` is given if the transfer may have to be reported.
    pub(crate) fn new(
        transfer: Transfer<M>,
        report_when: Option<RdsNotifyWhen>,
    ) -> Result<Self, Status> {
        let Transfer { pieces, cookie, offset, token, flags } = transfer;
        let length = pieces.iter().map(M::length).fold(0, usize::saturating_add);
        if !(1..=limits::RDS_MESSAGE_BYTES).contains(&length) || pieces.len() > limits::RDS_PIECES {
            return Err(Status::RDS_TRANSFER_LIMIT);
        }
        let is_one_way =
            flags.contains(RdsTransferFlags::WRITE) != flags.contains(RdsTransferFlags::READ);
        let address = offset.checked_add(cookie >> 32).filter(|_| is_one_way);
        Ok(Self {
            address: address.ok_or(Status::INVALID_PARAMETER)?,
            source: Source::Pieces(pieces),
            flags,
            key: cookie as u32,
            length: length as u32,
            is_done: false,
            report: report_when.map(|when| (token, when)),
        })
    }

    pub(crate) fn is_write(&self) -> bool {
        self.flags.contains(RdsTransferFlags::WRITE)
    }

    /// The memory of the application that it may still touch.
    pub(crate) fn pieces(&self) -> &[M] {
        if let Source::Pieces(pieces) = &self.source { pieces } else { &[] }
    }

    pub(crate) fn gather(&self, offset: usize, into: Span<'_>) -> Option<()> {
        const ZEROS: &[u8] = &[0; 256];
        match &self.source {
            Source::Pieces(pieces) => for_each_piece(pieces, offset, into, M::copy_out),
            Source::Copy(bytes, _) => {
                into.copy_in(0, bytes.get(offset..)?.get(..into.length())?).ok()
            }
            Source::Released => (0..into.length()).step_by(ZEROS.len()).try_for_each(|at| {
                into.copy_in(at, ZEROS.get(..into.length() - at).unwrap_or(ZEROS)).ok()
            }),
        }
    }

    pub(crate) fn scatter(&self, offset: usize, from: Span<'_>) -> Option<()> {
        let Source::Pieces(pieces) = &self.source else { return Some(()) };
        for_each_piece(pieces, offset, from, M::place)
    }

    fn copy(&self, local: &Local<M>) -> Option<Source<M>> {
        let charge = local.quotas.send_bytes.charge(self.length as usize).ok()?;
        let mut bytes = heap::filled(0, self.length as usize).ok()?;
        self.gather(0, bytes.as_mut_slice().into()).map(|()| Source::Copy(bytes, charge))
    }
}

impl<M: Memory> Outgoing<M> {
    pub(crate) fn new(
        owner: Option<SocketId>,
        header: Header,
        payload: Buffer,
        rdma: Option<Rdma<M>>,
        charge: Charge,
    ) -> Self {
        let used_key = rdma.as_ref().map(|rdma| rdma.key);
        Self {
            header: Header { length: payload.len() as u32, used_key, ..header },
            payload,
            rdma,
            owner,
            holds_send_room: true,
            is_wanted: true,
            is_in_flight: false,
            is_acknowledged: false,
            _charge: charge,
        }
    }

    pub(crate) fn is_kept(&self) -> bool {
        self.is_wanted || self.is_in_flight
    }

    pub(crate) fn has_flag(&self, flag: RdsTransferFlags) -> bool {
        self.rdma.as_ref().is_some_and(|rdma| rdma.flags.contains(flag))
    }

    /// False if the transfer goes alone. An empty message is one bare header.
    pub(crate) fn has_frames(&self) -> bool {
        let is_silent = self.has_flag(RdsTransferFlags::SILENT) && self.header.cookie.is_none();
        !is_silent || !self.payload.is_empty()
    }

    pub(crate) fn handle_transfer_done(&mut self, local: &mut Local<M>) {
        if let Some(rdma) = &mut self.rdma {
            (rdma.is_done, rdma.source) = (true, Source::Released);
        }
        if !self.has_frames() {
            // No acknowledgement will come, and nothing else is left to wait for.
            self.is_in_flight = false;
            return self.handle_ack(local);
        }
        self.report_if_due(local);
    }

    pub(crate) fn handle_message_sent(&mut self, local: &mut Local<M>) {
        self.is_in_flight = false;
        self.report_if_due(local);
    }

    pub(crate) fn handle_ack(&mut self, local: &mut Local<M>) {
        self.is_acknowledged = true;
        self.report_if_due(local);
        self.end(local);
    }

    /// Gives the message up, and lets go of the application's memory. Returns false if the link
    /// cannot go on without that memory.
    pub(crate) fn give_up(&mut self, local: &mut Local<M>, status: RdsTransferStatus) -> bool {
        self.report(local, status);
        self.end(local);
        let Some(rdma) = self.rdma.as_mut().filter(|rdma| !rdma.pieces().is_empty()) else {
            return true;
        };
        let is_needed = self.is_in_flight && rdma.is_write() && !self.is_acknowledged;
        let kept = if is_needed { rdma.copy(local) } else { Some(Source::Released) };
        let may_go_on = kept.is_some();
        rdma.source = kept.unwrap_or(Source::Released);
        may_go_on
    }

    pub(crate) fn free_send_room(&mut self, local: &mut Local<M>) {
        if let Some(owner) = self.owner.filter(|_| core::mem::take(&mut self.holds_send_room)) {
            let _ = local.change(owner, |socket| socket.free_send_room(self.payload.len()));
        }
    }

    pub(crate) fn report(&mut self, local: &mut Local<M>, status: RdsTransferStatus) {
        let is_news =
            self.has_flag(RdsTransferFlags::NOTIFY) || status != RdsTransferStatus::Success;
        let report = self.rdma.as_mut().and_then(|rdma| rdma.report.take());
        if let Some((owner, (token, _))) = self.owner.zip(report) {
            let _ = local.change(owner, |socket| socket.notify(is_news.then_some((token, status))));
        }
    }

    /// An ack can come before the link's completions. It proves a write, which went ahead of the
    /// message, but not a read, whose answer may have been lost.
    fn report_if_due(&mut self, local: &mut Local<M>) {
        let Some(rdma @ Rdma { report: Some((_, when)), .. }) = &self.rdma else { return };
        let is_due = match when {
            _ if self.is_acknowledged => rdma.is_done || rdma.is_write(),
            RdsNotifyWhen::TransferDone => rdma.is_done,
            RdsNotifyWhen::MessageSent => !self.is_in_flight,
            _ => false,
        };
        if is_due {
            self.report(local, RdsTransferStatus::Success);
        }
    }

    fn end(&mut self, local: &mut Local<M>) {
        self.free_send_room(local);
        if core::mem::take(&mut self.is_wanted)
            && let Some(owner) = self.owner
        {
            let _ = local.change(owner, |socket| socket.note_message_ended());
        }
    }
}
