//! Sockets, their options, and the table of those that are open.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, OnceLock};

use parking_lot::{Mutex, RwLock};
use wdk_sys::{NTSTATUS, PVOID};
use winverbs_abi::Status;

use super::control::{IP_ECN, IP_RECVTOS, IP_RECVTTL};
use crate::headers::wsk::*;
use crate::netio;
use crate::rules::{Rule, violate};

pub(super) struct Socket {
    /// What the driver's pointer leads to. It outlasts the socket, so that a late use is seen.
    pub(super) handle: usize,
    pub(super) context: usize,
    pub(super) on_receive:
        unsafe extern "C" fn(PVOID, u32, *mut WSK_DATAGRAM_INDICATION) -> NTSTATUS,
    pub(super) is_ipv4: bool,
    pub(super) is_raw: bool,
    pub(super) address: OnceLock<SocketAddr>,
    pub(super) real: Mutex<Option<Arc<socket2::Socket>>>,
    /// Held shared during a callback, so that closing waits for it.
    pub(super) is_receiving: RwLock<bool>,
    pub(super) options: Mutex<Options>,
}

#[derive(Clone, Default)]
pub(super) struct Options {
    pub(super) is_shared: bool,
    pub(super) includes_header: bool,
    pub(super) forbids_fragments: bool,
    pub(super) tells_errors: bool,
    pub(super) coalesces: bool,
    /// The options that have IP fields shown.
    pub(super) shown_fields: Vec<u32>,
    pub(super) multicast: Multicast,
}

/// Groups' datagrams stay in the double.
#[derive(Clone, Default)]
pub(super) struct Multicast {
    pub(super) groups: Vec<IpAddr>,
    pub(super) has_interface: bool,
    pub(super) tells_destination: bool,
}

pub(super) static SOCKETS: Mutex<BTreeMap<usize, Arc<Socket>>> = Mutex::new(BTreeMap::new());

pub fn groups_joined() -> usize {
    SOCKETS.lock().values().map(|socket| socket.options().multicast.groups.len()).sum()
}

pub fn is_any_socket_coalescing() -> bool {
    SOCKETS.lock().values().any(|socket| socket.options().coalesces)
}

pub(super) fn find(socket: *mut WSK_SOCKET) -> Result<Arc<Socket>, Status> {
    let found = SOCKETS.lock().get(&socket.addr()).cloned();
    found.ok_or_else(|| violate(Rule::DeletedObject, "a socket was used after its close"))
}

/// A raw socket's port is 0.
pub(super) fn bound_to(address: SocketAddr) -> Option<Arc<Socket>> {
    SOCKETS.lock().values().find(|socket| socket.address.get() == Some(&address)).cloned()
}

impl Socket {
    pub(super) fn options(&self) -> Options {
        self.options.lock().clone()
    }

    pub(super) fn level(&self) -> u32 {
        if self.is_ipv4 { IPPROTO_IP } else { IPPROTO_IPV6 }
    }

    pub(super) fn set_option(
        &self,
        (level, code): (u32, u32),
        input: &[u8],
        has_offloads: bool,
    ) -> Result<(), Status> {
        let (options, own) = (&mut *self.options.lock(), self.address.get());
        let (is_on, is_own_level) = (input != [0; 4], level == self.level());
        match (level, code, own) {
            (SOL_SOCKET, SO_EXCLUSIVEADDRUSE, None) => {}
            (SOL_SOCKET, SO_REUSEADDR, None) => options.is_shared = is_on,
            (IPPROTO_UDP, ..) if self.is_raw || !has_offloads => return Err(Status::NOT_SUPPORTED),
            (IPPROTO_UDP, UDP_SEND_MSG_SIZE, _) if !is_on => {}
            (IPPROTO_UDP, UDP_RECV_MAX_COALESCED_SIZE, _) => options.coalesces = is_on,
            (IPPROTO_IP, IP_HDRINCL, _) if self.is_raw && is_own_level => {
                options.includes_header = is_on
            }
            (_, IP_DONTFRAGMENT, _) if is_own_level => options.forbids_fragments = is_on,
            (_, IP_RECVERR, _) if is_own_level => options.tells_errors = is_on,
            (_, IP_ECN | IP_RECVTOS | IP_RECVTTL, _) if is_own_level && is_on => {
                options.shown_fields.push(code)
            }
            (IPPROTO_IP | IPPROTO_IPV6, _, Some(own)) => {
                options.multicast.set(own.ip(), (level, code), input)?
            }
            _ => return Err(violate(Rule::BadArgument, format!("socket option {code:#x}"))),
        }
        Ok(())
    }
}

impl Multicast {
    /// Takes the options of either family, for a socket that is bound to `own`.
    fn set(&mut self, own: IpAddr, (level, code): (u32, u32), input: &[u8]) -> Result<(), Status> {
        let (group, index) = input.split_last_chunk().ok_or(Status::INVALID_PARAMETER)?;
        let (own_level, index, group) = match own {
            IpAddr::V4(_) => (
                IPPROTO_IP,
                u32::from_be_bytes(*index),
                <[u8; 4]>::try_from(group).map(IpAddr::from),
            ),
            IpAddr::V6(_) => (
                IPPROTO_IPV6,
                u32::from_ne_bytes(*index),
                <[u8; 16]>::try_from(group).map(IpAddr::from),
            ),
        };
        let is_own = netio::interface_of(own).is_none_or(|interface| interface.index == index);
        match (code, group.ok(), input.len()) {
            _ if level != own_level => return Err(violate(Rule::BadArgument, "the wrong level")),
            (IP_MULTICAST_TTL, _, 4) => {}
            (IP_PKTINFO, _, 4) => self.tells_destination = true,
            (IP_MULTICAST_IF, _, 4) if is_own => self.has_interface = true,
            (IP_ADD_MEMBERSHIP, Some(group), _) if is_own && !self.groups.contains(&group) => {
                self.groups.push(group);
            }
            (IP_DROP_MEMBERSHIP, Some(group), _) if is_own && self.groups.contains(&group) => {
                self.groups.retain(|joined| *joined != group);
            }
            _ => return Err(violate(Rule::BadArgument, format!("IP option {code} of {input:?}"))),
        }
        Ok(())
    }
}
