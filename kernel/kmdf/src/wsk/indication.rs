//! Reading what Winsock Kernel shows to the receive callback.

use core::net::IpAddr;
use core::ptr::{NonNull, null_mut};

use wdk_sys::_MEMORY_CACHING_TYPE::MmCached;
use wdk_sys::_MM_PAGE_PRIORITY::NormalPagePriority;
use wdk_sys::_MODE::KernelMode;
use wdk_sys::{
    MDL_MAPPED_TO_SYSTEM_VA, MDL_SOURCE_IS_NONPAGED_POOL, MdlMappingNoExecute, PMDL, ntddk,
};
use winverbs_abi::{IpFields, Status};
use winverbs_driver::rendezvous::is_slot;
use winverbs_framework::network::{Flow, control};
use winverbs_roce::UDP_PORT;
use winverbs_roce::wire::raw::{UDP_HEADER_BYTES, source_port_if_unchecked};

use super::socket::Socket;
use crate::headers::netio::SOCKADDR_INET;
use crate::headers::wsk::{self, WSK_BUF, WSK_DATAGRAM_INDICATION};

#[derive(Clone, Copy)]
pub(crate) struct Datagram {
    /// For an error, that of the datagram which we sent.
    pub(crate) flow: Flow,
    pub(crate) ip: IpFields,
    pub(crate) content: Content,
}

#[derive(Clone, Copy)]
pub(crate) enum Content {
    /// With the length of each, if the system says that it has coalesced them.
    Packets(Option<u16>),
    IcmpError(Status),
}

impl Datagram {
    pub(super) fn peer(&self) -> IpAddr {
        match self.content {
            Content::Packets(_) => self.flow.source,
            Content::IcmpError(_) => self.flow.destination,
        }
    }
}

/// # Safety
/// The list must stay valid for all of `'a`.
pub(super) unsafe fn each<'a>(
    list: *const WSK_DATAGRAM_INDICATION,
) -> impl Iterator<Item = Indication<'a>> + Clone {
    // SAFETY: the caller's promise.
    let all = unsafe { core::iter::successors(list.as_ref(), |one| one.Next.as_ref()) };
    all.map(Indication)
}

/// Invariant: all that it points to is valid for `'a`.
#[derive(Clone, Copy)]
pub(super) struct Indication<'a>(&'a WSK_DATAGRAM_INDICATION);

impl<'a> Indication<'a> {
    /// `None` if it is not for the driver.
    #[inline(never)]
    pub(super) fn read(self, socket: &Socket) -> Option<(Datagram, Pieces<'a>)> {
        let (own, level, WSK_BUF { Mdl, Offset, Length }) =
            (socket.address, socket.ip_level(), self.0.Buffer);
        // SAFETY: by the invariant.
        let mut peer = unsafe {
            SOCKADDR_INET::read(NonNull::new(self.0.RemoteAddress.cast_mut())?.as_ptr())
        }?;
        let mut pieces = Pieces { mdl: Mdl, skip: Offset as usize, left: Length, _list: self };
        if let Some(error) = self.control(level, wsk::IP_RECVERR) {
            let flow = Flow {
                source: own.ip(),
                destination: peer.ip(),
                source_port: own.port(),
                destination_port: peer.port(),
            };
            let content = Content::IcmpError(cause_of(own.is_ipv4(), error)?);
            return Some((
                Datagram { flow, ip: IpFields::DEFAULT, content },
                Pieces { left: 0, ..pieces },
            ));
        }
        if socket.is_raw {
            let mut header = [0; UDP_HEADER_BYTES];
            header.iter_mut().zip(pieces.clone().flatten()).for_each(|(to, from)| *to = *from);
            peer.set_port(source_port_if_unchecked(header, Length)?);
            (pieces.skip, pieces.left) =
                (pieces.skip + header.len(), Length.checked_sub(header.len())?);
        }
        // Any user can send over loopback, but only an instance from RoCE's port on a slot.
        if own.ip().is_loopback() && !(is_slot(peer.ip()) && peer.port() == UDP_PORT) {
            return None;
        }
        let named = self.control(level, wsk::IP_PKTINFO).and_then(|data| match own.ip() {
            IpAddr::V4(_) => data.first_chunk::<4>().copied().map(IpAddr::from),
            IpAddr::V6(_) => data.first_chunk::<16>().copied().map(IpAddr::from),
        });
        let (destination, destination_port) = (named.unwrap_or(own.ip()), own.port());
        let flow =
            Flow { source: peer.ip(), destination, source_port: peer.port(), destination_port };
        let ip = control::windows::read(self.controls(), own.is_ipv4());
        let coalesced = [wsk::IPPROTO_UDP as i32, wsk::UDP_COALESCED_INFO as i32];
        let segment = control::value::<u32>(self.controls(), coalesced);
        let segment =
            segment.and_then(|bytes| u16::try_from(bytes).ok()).filter(|bytes| *bytes != 0);
        (pieces.left != 0)
            .then_some((Datagram { flow, ip, content: Content::Packets(segment) }, pieces))
    }

    fn controls(self) -> &'a [u8] {
        let (start, length) = (self.0.ControlInfo.cast::<u8>(), self.0.ControlInfoLength as usize);
        // SAFETY: by the invariant.
        if start.is_null() { &[] } else { unsafe { core::slice::from_raw_parts(start, length) } }
    }

    /// The data of the first control message of this level and type.
    fn control(self, level: u32, kind: u32) -> Option<&'a [u8]> {
        control::find(self.controls(), [level as i32, kind as i32])
    }
}

/// What an `IN_RECVERR` says of the peer, if anything.
fn cause_of(is_ipv4: bool, error: &[u8]) -> Option<Status> {
    let &[kind, code] = error.get(8..)?.first_chunk()?;
    match (is_ipv4, kind, code) {
        (true, 3, 3) | (false, 1, 4) => Some(Status::PORT_UNREACHABLE),
        (true, 3, 0) | (false, 1, 0) => Some(Status::NETWORK_UNREACHABLE),
        // The packet was too long.
        (true, 3, 4) => None,
        (true, 3, _) | (false, 1, _) => Some(Status::HOST_UNREACHABLE),
        _ => None,
    }
}

/// A datagram's bytes, by MDL, as far as those can be mapped.
#[derive(Clone)]
pub(super) struct Pieces<'a> {
    mdl: PMDL,
    skip: usize,
    pub(super) left: usize,
    _list: Indication<'a>,
}

impl<'a> Iterator for Pieces<'a> {
    type Item = &'a [u8];

    fn next(&mut self) -> Option<&'a [u8]> {
        while self.left != 0 {
            // SAFETY: by the invariant of the indication.
            let (next, whole) = unsafe { (self.mdl.as_ref()?.Next, mapped(self.mdl)?) };
            let rest = whole.get(self.skip..).unwrap_or_default();
            let piece = rest.get(..self.left).unwrap_or(rest);
            (self.mdl, self.skip) = (next, self.skip.saturating_sub(whole.len()));
            self.left -= piece.len();
            if !piece.is_empty() {
                return Some(piece);
            }
        }
        None
    }
}

/// `MmGetSystemAddressForMdlSafe`, as a slice.
///
/// # Safety
/// The MDL must describe locked pages for all of `'a`.
unsafe fn mapped<'a>(mdl: PMDL) -> Option<&'a [u8]> {
    const IS_MAPPED: u32 = MDL_MAPPED_TO_SYSTEM_VA | MDL_SOURCE_IS_NONPAGED_POOL;
    const PRIORITY: u32 = NormalPagePriority as u32 | MdlMappingNoExecute;
    // SAFETY: the caller's promise; a mapping ends when its MDL's owner unlocks it.
    unsafe {
        let start = match (*mdl).MdlFlags as u32 & IS_MAPPED {
            0 => ntddk::MmMapLockedPagesSpecifyCache(
                mdl,
                KernelMode as _,
                MmCached,
                null_mut(),
                0,
                PRIORITY,
            ),
            _ => (*mdl).MappedSystemVa,
        };
        let length = (*mdl).ByteCount as usize;
        (!start.is_null()).then(|| core::slice::from_raw_parts(start.cast(), length))
    }
}
