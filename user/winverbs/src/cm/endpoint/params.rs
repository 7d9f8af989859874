//! What each side of a connection offers.

use winverbs_abi::{ConnectParameters, EndpointInfo, Handle, PrivateData, limits};

use crate::host::session::Object;
use crate::{Error, QueuePair, Result};

/// One side's terms for a connection.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct ConnectParams<'a> {
    private_data: &'a [u8],
    responder_resources: u8,
    initiator_depth: u8,
    retry_count: u8,
    rnr_retry_count: u8,
    ack_timeout: u8,
    traffic_class: u8,
    mtu: u16,
}

impl<'a> ConnectParams<'a> {
    /// Terms that suit most programs: sends wait for receives however long it takes, and a silent
    /// peer is given up after about four seconds.
    pub const fn new() -> Self {
        Self {
            private_data: &[],
            responder_resources: 16,
            initiator_depth: 16,
            retry_count: 7,
            rnr_retry_count: 7,
            ack_timeout: 17,
            traffic_class: 0,
            mtu: 0,
        }
    }

    /// Data for the peer: up to 56 bytes in a request, and 196 in a reply.
    pub const fn private_data(self, private_data: &'a [u8]) -> Self {
        Self { private_data, ..self }
    }

    /// Reads and atomics that the peer may have in flight here; 0 forbids them. The default is 16.
    pub const fn responder_resources(self, responder_resources: u8) -> Self {
        Self { responder_resources, ..self }
    }

    /// Reads and atomics that we may have in flight, if the peer offers as many. The default is 16,
    /// which cards can take too. Short reads need more to fill a long path, and up to 128 are allowed.
    pub const fn initiator_depth(self, initiator_depth: u8) -> Self {
        Self { initiator_depth, ..self }
    }

    /// How often the peer retries while we have no receive posted. The default, 7, is for ever.
    pub const fn rnr_retry_count(self, rnr_retry_count: u8) -> Self {
        Self { rnr_retry_count, ..self }
    }

    /// Timeouts in a row that both ends survive, up to the default of 7. The request sets it.
    pub const fn retry_count(self, retry_count: u8) -> Self {
        Self { retry_count, ..self }
    }

    /// The [timeout](crate::QpChange::ack_timeout) of both ends. The default, 17, is 537 ms. The
    /// request sets it.
    pub const fn ack_timeout(self, ack_timeout: u8) -> Self {
        Self { ack_timeout, ..self }
    }

    /// The [traffic class](crate::IpHeader::with_traffic_class) of both ends' packets. The request sets it.
    pub const fn traffic_class(self, traffic_class: u8) -> Self {
        Self { traffic_class, ..self }
    }

    /// A bound on the [MTU](crate::QpChange::mtu), for a path that is narrower than the local
    /// port. The request sets it.
    pub const fn max_mtu(self, mtu: u16) -> Self {
        Self { mtu, ..self }
    }

    /// Refuses at once what the driver would refuse by a completion.
    pub(crate) fn check(&self, action: &'static str) -> Result<()> {
        let check =
            |what, value: u8, most: u8| Error::check_limit(action, what, value.into(), most.into());
        check("the count of responder resources", self.responder_resources, limits::READ_DEPTH)?;
        check("the initiator depth", self.initiator_depth, limits::READ_DEPTH)?;
        check("the retry count", self.retry_count, 7)?;
        check("the RNR retry count", self.rnr_retry_count, 7)?;
        check("the ACK timeout", self.ack_timeout, 31)
    }

    pub(crate) fn data(&self) -> &'a [u8] {
        self.private_data
    }

    pub(super) fn encode(
        &self,
        action: &'static str,
        endpoint: &Object,
        qp: QpName<'_>,
        max_data: usize,
    ) -> Result<ConnectParameters> {
        Ok(ConnectParameters {
            endpoint: endpoint.handle,
            qp: qp.handle(endpoint, action)?,
            qp_number: qp.number,
            mtu: self.mtu,
            responder_resources: self.responder_resources,
            initiator_depth: self.initiator_depth,
            retry_count: self.retry_count,
            rnr_retry_count: self.rnr_retry_count,
            ack_timeout: self.ack_timeout,
            traffic_class: self.traffic_class,
            shared_receives: qp.moved_by_driver.is_some_and(|qp| qp.receive_depth() == 0).into(),
            // A C program flushes its own, as on Linux.
            flushes_at_end: qp.moved_by_driver.is_some_and(|qp| !qp.posts_raw()).into(),
            data: private_data(action, self.private_data, max_data)?,
            ..ConnectParameters::default()
        })
    }
}

impl Default for ConnectParams<'_> {
    fn default() -> Self {
        Self::new()
    }
}

pub(super) fn private_data(action: &'static str, data: &[u8], most: usize) -> Result<PrivateData> {
    Error::check_limit(action, "the private data's length", data.len(), most)?;
    PrivateData::new(data).map_err(|status| Error::driver(action, status))
}

/// The queue pair of a connection. Given a `&QueuePair`, the driver makes its transitions.
#[derive(Clone, Copy, Debug)]
pub struct QpName<'a> {
    pub(crate) moved_by_driver: Option<&'a QueuePair>,
    pub(super) number: u32,
}

impl QpName<'_> {
    /// A queue pair that the caller moves itself, with [`Endpoint::qp_change`].
    ///
    /// [`Endpoint::qp_change`]: crate::Endpoint::qp_change
    pub const fn number(number: u32) -> Self {
        Self { moved_by_driver: None, number }
    }

    pub(super) fn handle(self, endpoint: &Object, action: &'static str) -> Result<Handle> {
        let handle_of = |qp: &QueuePair| qp.object().handle_in(&endpoint.session, action);
        self.moved_by_driver.map_or(Ok(Handle::NONE), handle_of)
    }
}

impl<'a> From<&'a QueuePair> for QpName<'a> {
    fn from(qp: &'a QueuePair) -> Self {
        Self { moved_by_driver: Some(qp), number: qp.number() }
    }
}

/// What the peer's request or reply said.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Peer {
    /// Padded with zeros to the size of its field, since no length travels with it.
    pub private_data: Vec<u8>,
    /// Its queue pair.
    pub qp_number: u32,
    /// The reads that it wants to have in flight here.
    pub responder_resources: u8,
    /// The reads that it lets us have in flight.
    pub initiator_depth: u8,
    /// Timeouts in a row that both ends survive, as the request has set it.
    pub retry_count: u8,
    /// How often we retry while it has no receive posted.
    pub rnr_retry_count: u8,
    /// Its queue pair takes receives from a shared queue.
    pub has_shared_receives: bool,
    /// It is WinVerbs, and no other RoCE stack. The first release does not show that.
    pub is_winverbs: bool,
}

impl Peer {
    pub(super) fn new(info: &EndpointInfo) -> Self {
        Self {
            private_data: info.data.within(usize::MAX).unwrap_or_default().to_vec(),
            qp_number: info.qp.peer_qp,
            responder_resources: info.qp.responder_resources,
            initiator_depth: info.qp.initiator_depth,
            retry_count: info.qp.retry_count,
            rnr_retry_count: info.qp.rnr_retry_count,
            has_shared_receives: info.peer_shares_receives != 0,
            is_winverbs: info.peer_is_winverbs != 0,
        }
    }
}
