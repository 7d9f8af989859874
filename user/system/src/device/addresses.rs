//! The IP addresses by which the connection manager knows the devices.
//!
//! Only on RoCE does the GID table tell them, so each of the machine's addresses is tried with a bind.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6, UdpSocket};

use crate::failure::{Failure, Result};
use crate::ffi::Libraries;
use crate::ffi::id::{CmId, Route};

/// Those of the machine, with port 0. Link-local ones come last.
pub(crate) fn of_machine() -> Vec<SocketAddr> {
    let interfaces = if_addrs::get_if_addrs().unwrap_or_default();
    let mut addresses: Vec<_> =
        (interfaces.iter().filter(|it| it.is_oper_up() || it.is_loopback()))
            .map(|interface| match interface.ip() {
                IpAddr::V6(ip) if ip.is_unicast_link_local() => {
                    (true, SocketAddrV6::new(ip, 0, 0, interface.index.unwrap_or(0)).into())
                }
                ip => (false, SocketAddr::new(ip, 0)),
            })
            .collect();
    addresses.sort_by_key(|(is_link_local, _)| *is_link_local);
    addresses.into_iter().map(|(_, address)| address).collect()
}

pub(crate) fn is_of_machine(ip: IpAddr) -> bool {
    ip.is_loopback() || of_machine().iter().any(|address| address.ip() == ip)
}

/// For each address of one family that has a device, a blocking id that is bound to it.
pub(crate) fn of_devices(
    libraries: &'static Libraries,
    is_ipv4: bool,
) -> impl Iterator<Item = (CmId, Route)> {
    let outside = of_machine()
        .into_iter()
        .filter(move |it| !it.ip().is_loopback() && it.is_ipv4() == is_ipv4);
    outside.filter_map(move |address| {
        let id = CmId::blocking(libraries).ok()?;
        id.bind(address).ok()?;
        let route = id.route();
        route.device.is_some().then_some((id, route))
    })
}

/// The address to use for `address`. No device has a loopback address, and a program that names one
/// means this machine, so a device's first address stands for all of its family.
pub(crate) fn on_a_device(libraries: &'static Libraries, address: SocketAddr) -> SocketAddr {
    if !address.ip().is_loopback() {
        return address;
    }
    let of_family = |is_ipv4| of_devices(libraries, is_ipv4).next();
    let stand_in = of_family(address.is_ipv4()).or_else(|| of_family(address.is_ipv6()));
    // InfiniBand with no IP on it does serve loopback addresses.
    let mut real = stand_in.map_or(address, |(_, route)| route.local);
    real.set_port(address.port());
    real
}

/// The local address that routing picks, with port 0. Nothing is sent.
pub(crate) fn source_for(peer: SocketAddr) -> Result<SocketAddr> {
    let any: IpAddr =
        if peer.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let source =
        UdpSocket::bind((any, 0)).and_then(|probe| probe.connect(peer).and(probe.local_addr()));
    let mut source = source.map_err(|error| {
        Failure::of_call(&peer.ip().to_string(), "routing", error.raw_os_error().unwrap_or(0))
    })?;
    source.set_port(0);
    Ok(source)
}
