//! Multicast, on the socket of one of the interface's addresses. Windows gives such a socket the
//! datagrams of the groups that it has joined, and tells their destination apart only on request.

use core::net::IpAddr;

use winverbs_abi::Status;
use winverbs_framework::Passive;

use super::udp::Udp;
use crate::headers::wsk::{self, IP_MREQ, IPV6_MREQ, WSACMSGHDR};

const HOP_LIMIT: u32 = 64;

impl Udp {
    fn ip_level(&self) -> u32 {
        if self.address.is_ipv4() { wsk::IPPROTO_IP } else { wsk::IPPROTO_IPV6 }
    }

    /// # Safety
    /// The socket must be open.
    pub(crate) unsafe fn prepare_to_multicast(
        &self,
        irql: &Passive,
        interface: u32,
    ) -> Result<(), Status> {
        // IPv4 takes an index in the form of an address.
        let interface = if self.address.is_ipv4() { interface.to_be() } else { interface };
        // SAFETY: the caller's promise, and each option takes 32 bits.
        unsafe {
            self.set_option(irql, self.ip_level(), wsk::IP_MULTICAST_IF, interface)?;
            self.set_option(irql, self.ip_level(), wsk::IP_MULTICAST_TTL, HOP_LIMIT)
        }
    }

    /// `change` is the option that adds or drops a membership.
    ///
    /// # Safety
    /// The socket must be open.
    pub(crate) unsafe fn change_membership(
        &self,
        irql: &Passive,
        change: u32,
        (group, interface): (IpAddr, u32),
    ) -> Result<(), Status> {
        let level = self.ip_level();
        // SAFETY: the caller's promise, and each option is given its own structure.
        unsafe {
            self.set_option(irql, level, wsk::IP_PKTINFO, 1_u32)?;
            match group {
                IpAddr::V4(group) => {
                    let (imr_multiaddr, imr_interface) = (group.octets(), interface.to_be());
                    self.set_option(irql, level, change, IP_MREQ { imr_multiaddr, imr_interface })
                }
                IpAddr::V6(group) => {
                    let request =
                        IPV6_MREQ { ipv6mr_multiaddr: group.octets(), ipv6mr_interface: interface };
                    self.set_option(irql, level, change, request)
                }
            }
        }
    }
}

/// The destination in a datagram's control information. We ask for no other kind.
pub(crate) fn destination_in(control: &[u8]) -> Option<IpAddr> {
    let word = |offset: usize| Some(u32::from_ne_bytes(*control.get(offset..)?.first_chunk()?));
    let level = word(core::mem::offset_of!(WSACMSGHDR, cmsg_level))?;
    let data = control.get(size_of::<WSACMSGHDR>()..)?;
    match (level, word(core::mem::offset_of!(WSACMSGHDR, cmsg_type))?) {
        (wsk::IPPROTO_IP, wsk::IP_PKTINFO) => data.first_chunk::<4>().copied().map(IpAddr::from),
        (wsk::IPPROTO_IPV6, wsk::IP_PKTINFO) => data.first_chunk::<16>().copied().map(IpAddr::from),
        _ => None,
    }
}
