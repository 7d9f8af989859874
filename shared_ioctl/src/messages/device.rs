use core::net::{IpAddr, Ipv6Addr};

use super::{Handle, Reserved};

layouts! {
    /// Lists the devices, loopback first.
    input DeviceList { reserved: Reserved<8> }

    output DeviceInfo {
        guid: u64,
        /// The system's index of the network interface.
        interface: u32,
        ports: u8,
        reserved: [u8; 19],
        /// UTF-8, padded with zeros.
        name: [u8; 64],
    }

    input DeviceOpen { guid: u64 }

    input PortQuery { device: Handle, port: u8, reserved: Reserved<7> }

    output PortInfo {
        /// Grows with every event on the port.
        generation: u64,
        bad_pkey_packets: u64,
        /// The largest RoCE MTU that fits the interface, in bytes.
        mtu: u16,
        gid_table_length: u16,
        pkey_table_length: u16,
        /// 1 if the interface is up.
        active: u8,
        /// A [`Fabric`].
        fabric: u8,
        /// On InfiniBand, the port's local identifier.
        lid: u16,
        reserved: [u8; 6],
    }

    /// Lists a port's share of the [counters](crate::Counter).
    input PortCounterList { device: Handle, port: u8, reserved: Reserved<7> }

    /// Lists a port's GID table. An empty entry is all zeros.
    input GidList { device: Handle, port: u8, reserved: Reserved<7> }

    /// An IPv6 address, or an IPv4 address mapped into one.
    output Gid { bytes: [u8; 16] }

    /// Lists a port's partition table. An empty entry is zero.
    input PkeyList { device: Handle, port: u8, reserved: Reserved<7> }

    output Pkey { value: u16 }

    /// Changes one entry of a port's partition table. The caller must be privileged.
    input PkeySet { device: Handle, index: u16, pkey: u16, port: u8, reserved: Reserved<3> }

    /// Completes once the port's generation is above `seen`. Each subscriber keeps its own
    /// `seen`, so none can take an event from another.
    input DeviceNotify { device: Handle, seen: u64, port: u8, reserved: Reserved<7> }

    output PortChange {
        generation: u64,
        /// The [`PortEvents`] since `seen`.
        events: u32,
        reserved: u32,
    }
}

codes! {
    /// The kind of network that a port is on.
    #[non_exhaustive]
    Fabric: u8 {
        /// RDMA over Ethernet, as on the software adapter. GIDs are IP addresses.
        Roce = 0,
        /// Ports are addressed by their LIDs.
        InfiniBand = 1,
        /// RDMA over TCP. It has reliable connections only, which the connection manager makes.
        Iwarp = 2,
    }
}

bitflags::bitflags! {
    /// What has changed on a port. Events coalesce: a bit means "query again".
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct PortEvents: u32 {
        /// The device has gone.
        const ERROR = 0x01;
        /// The port went up or down, or its MTU changed.
        const STATE = 0x02;
        /// The GID table changed.
        const ADDRESS = 0x04;
        /// The partition table changed.
        const PARTITION = 0x10;
    }
}

impl Gid {
    pub const EMPTY: Self = Self { bytes: [0; 16] };

    pub fn address(self) -> IpAddr {
        Ipv6Addr::from(self.bytes).to_canonical()
    }
}

impl From<IpAddr> for Gid {
    fn from(address: IpAddr) -> Self {
        let mapped = match address {
            IpAddr::V4(address) => address.to_ipv6_mapped(),
            IpAddr::V6(address) => address,
        };
        Self { bytes: mapped.octets() }
    }
}
