//! librdmacm's channels, ids and events. No id is given a queue pair, so that we move each ourselves.

use std::ffi::{CStr, c_int};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::ptr::null_mut;
use std::sync::Arc;

use socket2::{SockAddr, SockAddrStorage};
use winverbs_abi::limits::REPLY_DATA;
use winverbs_abi::{Gid, Handle, PrivateData, QpState};

use super::*;
use crate::failure::{Failure, Result, last_errno};

/// For a neighbour's address, or the subnet manager's path.
const RESOLVE_MILLISECONDS: c_int = 5000;

/// Invariant: `raw` is valid until this is dropped.
pub(crate) struct EventChannel {
    libraries: &'static Libraries,
    raw: Foreign<rdma_event_channel>,
}

/// Invariant: `raw` is valid until this is dropped.
pub(crate) struct CmId {
    libraries: &'static Libraries,
    raw: Foreign<rdma_cm_id>,
    _channel: Option<Arc<EventChannel>>,
}

/// A copy of an event, which has been acknowledged.
pub(crate) struct CmEvent {
    pub(crate) kind: u32,
    pub(crate) status: i32,
    /// The context of its id. For a request, that is the listener's.
    pub(crate) endpoint: Handle,
    pub(crate) request: Option<CmId>,
    /// Without its private data. All zeros in the datagram space.
    pub(crate) connection: rdma_conn_param,
    /// The same for the other space.
    pub(crate) datagram: rdma_ud_param,
    pub(crate) data: PrivateData,
}

/// Where an id is, as far as that has been settled.
pub(crate) struct Route {
    pub(crate) device: Option<String>,
    pub(crate) port: u8,
    pub(crate) local: SocketAddr,
    pub(crate) peer: SocketAddr,
    pub(crate) peer_gid: Gid,
}

fn check(call: &str, code: c_int) -> Result<()> {
    if code == 0 { Ok(()) } else { Err(Failure::of_call("the endpoint", call, last_errno())) }
}

/// Calls a function of librdmacm on the id.
macro_rules! call {
    ($id:ident.$function:ident($($argument:expr),*)) => {
        // SAFETY: the id is valid, and the other pointers are to values that outlive the call.
        check(stringify!($function), unsafe { ($id.libraries.$function)($id.raw.0, $($argument),*) })
    };
}

impl EventChannel {
    /// With the errno.
    pub(crate) fn new(libraries: &'static Libraries) -> Result<Arc<Self>, i32> {
        // SAFETY: the call takes no memory.
        let raw = Foreign::new(unsafe { (libraries.rdma_create_event_channel)() })?;
        let channel = Self { libraries, raw };
        set_nonblocking(channel.descriptor());
        Ok(Arc::new(channel))
    }

    pub(crate) fn descriptor(&self) -> c_int {
        // SAFETY: by the invariant.
        unsafe { (*self.raw.0).fd }
    }

    /// The next event, if one is there. One thread alone may call this.
    pub(crate) fn next_event(self: &Arc<Self>) -> Option<CmEvent> {
        let (libraries, mut raw) = (self.libraries, null_mut());
        // SAFETY: the channel is valid, and there is room for the pointer.
        if unsafe { (libraries.rdma_get_cm_event)(self.raw.0, &mut raw) } != 0 {
            return None;
        }
        // SAFETY: an event and its id are valid until it is acknowledged.
        let (event, space, context) = unsafe { (*raw, (*(*raw).id).ps, (*(*raw).id).context) };
        // SAFETY: both members are plain data.
        let (connection, datagram) = unsafe { (event.param.conn, event.param.ud) };
        let data = match (connection.private_data, connection.private_data_len) {
            (start, length) if start.is_null() || length == 0 => &[][..],
            // SAFETY: both members begin with the data, which lies in the event.
            (start, length) => unsafe { std::slice::from_raw_parts(start, length.into()) },
        };
        let data = PrivateData::new(&data[..data.len().min(REPLY_DATA)]).unwrap_or_default();
        // SAFETY: it is not used again.
        unsafe { (libraries.rdma_ack_cm_event)(raw) };

        let request = (event.event == RDMA_CM_EVENT_CONNECT_REQUEST).then(|| CmId {
            libraries,
            raw: Foreign(event.id),
            _channel: Some(self.clone()),
        });
        let (connection, datagram) = match space {
            RDMA_PS_UDP => (<_>::default(), datagram),
            _ => (connection, <_>::default()),
        };
        let (kind, status, endpoint) = (event.event, event.status, handle_of(context));
        Some(CmEvent { kind, status, endpoint, request, connection, datagram, data })
    }
}

impl Drop for EventChannel {
    fn drop(&mut self) {
        // SAFETY: its ids keep it alive, so they have gone.
        unsafe { (self.libraries.rdma_destroy_event_channel)(self.raw.0) };
    }
}

impl CmId {
    /// One whose events come to `channel`, and name `endpoint`.
    pub(crate) fn new(channel: &Arc<EventChannel>, endpoint: Handle, space: u32) -> Result<Self> {
        Self::create(channel.libraries, Some(channel), endpoint, space)
    }

    /// A datagram id whose calls wait for their events.
    pub(crate) fn blocking(libraries: &'static Libraries) -> Result<Self> {
        Self::create(libraries, None, Handle::NONE, RDMA_PS_UDP)
    }

    fn create(
        libraries: &'static Libraries,
        channel: Option<&Arc<EventChannel>>,
        endpoint: Handle,
        space: u32,
    ) -> Result<Self> {
        let (to, mut raw) = (channel.map_or(null_mut(), |channel| channel.raw.0), null_mut());
        // SAFETY: the channel is valid or null, and there is room for the pointer.
        let code = unsafe { (libraries.rdma_create_id)(to, &mut raw, context_of(endpoint), space) };
        check("rdma_create_id", code)?;
        Ok(Self { libraries, raw: Foreign(raw), _channel: channel.cloned() })
    }

    /// For the id of a request, on the thread that reads the channel.
    pub(crate) fn report_to(&mut self, endpoint: Handle) {
        // SAFETY: by the invariant.
        unsafe { (*self.raw.0).context = context_of(endpoint) };
    }

    /// Reading an event changes it, so ask only while none is due, or on the thread that reads them.
    pub(crate) fn route(&self) -> Route {
        // SAFETY: by the invariant.
        let (context, port, route) =
            unsafe { ((*self.raw.0).verbs, (*self.raw.0).port_num, (*self.raw.0).route.addr) };
        // SAFETY: librdmacm keeps the device open for the id, and its name ends in a zero.
        let name = || unsafe { CStr::from_ptr((*(*context).device).name.as_ptr()) };
        Route {
            device: (!context.is_null()).then(|| name().to_string_lossy().into_owned()),
            port,
            local: socket_address(route.src_storage),
            peer: socket_address(route.dst_storage),
            peer_gid: route.ibaddr.dgid.into(),
        }
    }

    /// `T` is the option's type in C.
    pub(crate) fn set_option<T>(&self, option: u32, value: T) -> Result<()> {
        call!(self.rdma_set_option(
            RDMA_OPTION_ID,
            option,
            (&raw const value).cast(),
            size_of::<T>()
        ))
    }

    pub(crate) fn bind(&self, address: SocketAddr) -> Result<()> {
        let address = SockAddr::from(address);
        call!(self.rdma_bind_addr(address.as_ptr().cast()))
    }

    pub(crate) fn resolve_address(&self, peer: SocketAddr) -> Result<()> {
        let peer = SockAddr::from(peer);
        call!(self.rdma_resolve_addr(null_mut(), peer.as_ptr().cast(), RESOLVE_MILLISECONDS))
    }

    pub(crate) fn resolve_route(&self) -> Result<()> {
        call!(self.rdma_resolve_route(RESOLVE_MILLISECONDS))
    }

    pub(crate) fn listen(&self, backlog: u32) -> Result<()> {
        call!(self.rdma_listen(backlog as c_int))
    }

    pub(crate) fn connect(&self, terms: rdma_conn_param, data: &[u8]) -> Result<()> {
        call!(self.rdma_connect(&mut with_data(terms, data)))
    }

    pub(crate) fn accept(&self, terms: rdma_conn_param, data: &[u8]) -> Result<()> {
        call!(self.rdma_accept(&mut with_data(terms, data)))
    }

    pub(crate) fn establish(&self) -> Result<()> {
        call!(self.rdma_establish())
    }

    pub(crate) fn reject(&self, data: &[u8]) -> Result<()> {
        call!(self.rdma_reject(data.as_ptr(), data.len() as u8))
    }

    pub(crate) fn notify_established(&self) -> Result<()> {
        call!(self.rdma_notify(IBV_EVENT_COMM_EST))
    }

    pub(crate) fn disconnect(&self) -> Result<()> {
        call!(self.rdma_disconnect())
    }

    /// What the exchange has settled of a queue pair's move to `state`, and the mask of that.
    pub(crate) fn qp_attributes(&self, state: QpState) -> Result<(ibv_qp_attr, u32)> {
        let (mut attributes, mut mask) =
            (ibv_qp_attr { qp_state: state as u32, ..<_>::default() }, 0);
        call!(self.rdma_init_qp_attr(&mut attributes, &mut mask)).map(|()| (attributes, mask))
    }

    /// Joins a group with a [blocking](Self::blocking) id, and returns the path to it.
    pub(crate) fn join(&self, group: IpAddr, join_flags: u32) -> Result<ibv_ah_attr> {
        let group = SockAddr::from(SocketAddr::new(group, 0));
        let comp_mask = RDMA_CM_JOIN_MC_ATTR_ADDRESS | RDMA_CM_JOIN_MC_ATTR_JOIN_FLAGS;
        let addr = group.as_ptr().cast_mut().cast();
        let mut join = rdma_cm_join_mc_attr_ex { comp_mask, join_flags, addr };
        call!(self.rdma_join_multicast_ex(&mut join, null_mut()))?;
        // SAFETY: an id with no channel keeps the event of its last call.
        Ok(unsafe { (*(*self.raw.0).event).param.ud.ah_attr })
    }

    pub(crate) fn leave(&self, group: IpAddr) -> Result<()> {
        let group = SockAddr::from(SocketAddr::new(group, 0));
        // SAFETY: by the invariant. Leaving waits for the join's event, which is not used again.
        unsafe {
            let event = std::mem::replace(&mut (*self.raw.0).event, null_mut());
            (self.libraries.rdma_ack_cm_event)(event);
        }
        call!(self.rdma_leave_multicast(group.as_ptr().cast()))
    }
}

impl Drop for CmId {
    fn drop(&mut self) {
        // SAFETY: it is not used again. The kernel rejects or disconnects for it.
        unsafe { (self.libraries.rdma_destroy_id)(self.raw.0) };
    }
}

fn with_data(terms: rdma_conn_param, data: &[u8]) -> rdma_conn_param {
    let (private_data, private_data_len) = (data.as_ptr().cast_mut(), data.len() as u8);
    rdma_conn_param { private_data, private_data_len, ..terms }
}

/// Unspecified if it is no IP address.
fn socket_address(raw: sockaddr_storage) -> SocketAddr {
    let mut storage = SockAddrStorage::zeroed();
    let length = storage.size_of();
    // SAFETY: both are C's `sockaddr_storage`, which has room for the address of any family.
    let address = unsafe {
        *storage.view_as() = raw;
        SockAddr::new(storage, length)
    };
    address.as_socket().unwrap_or((Ipv4Addr::UNSPECIFIED, 0).into())
}
