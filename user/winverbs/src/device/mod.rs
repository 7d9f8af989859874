//! Devices, their ports, and their events.

pub(crate) mod address;
pub(crate) mod counters;
pub(crate) mod pd;
pub(crate) mod provider;
mod tables;

use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use winverbs_abi::ring::Shape;
use winverbs_abi::{
    ClockQuery, DeviceInfo, DeviceNotify, DeviceOpen, Fabric, PkeySet, PortEvents, PortQuery,
    Status,
};

use crate::host::ring_memory::{RingMemory, RingPool};
use crate::host::session::{Object, Session};
use crate::{Error, Pending, Result};
use tables::PortTables;

/// An RDMA adapter: a network interface under the software adapter, or a card. Ports count from 1.
///
/// The GID and partition tables are cached. A lookup makes no call to the driver while the table
/// is unchanged, and one that begins after a change was reported sees it.
///
/// ```
/// let device = winverbs::Provider::open_software()?.devices()?.remove(0);
/// assert_eq!(device.query_pkey(1, 0)?, 0xFFFF);
/// device.set_pkey(1, 20, 0x8123)?;
/// assert_eq!(device.find_pkey(1, 0x8123)?, 20);
/// # Ok::<_, winverbs::Error>(())
/// ```
#[derive(Clone)]
pub struct Device(Arc<Inner>);

struct Inner {
    tables: Vec<PortTables>,
    object: Object,
    rings: Arc<RingPool>,
    name: String,
    info: DeviceInfo,
}

/// The state of a port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Port {
    /// The interface is up.
    pub is_active: bool,
    /// The largest payload of one packet that fits the interface, in bytes.
    pub mtu: usize,
    /// Entries in the GID table, empty ones included.
    pub gid_table_length: usize,
    /// Entries in the partition table, empty ones included.
    pub pkey_table_length: usize,
    /// Packets dropped for a wrong partition key.
    pub bad_pkey_packets: u64,
    /// The kind of network that it is on.
    pub fabric: Fabric,
    /// On InfiniBand, the address that a peer's [path](crate::AddressPath::lid) needs. Elsewhere 0.
    pub lid: u16,
}

impl Device {
    pub(crate) fn open(session: &Arc<Session>, info: DeviceInfo) -> Result<Self> {
        let opened = session.call("open the device", DeviceOpen { guid: info.guid })?;
        let name = info.name.split(|byte| *byte == 0).next().unwrap_or_default();
        Ok(Self(Arc::new(Inner {
            tables: (1..=info.ports).map(PortTables::new).collect(),
            object: session.own(opened.handle),
            rings: Arc::default(),
            name: String::from_utf8_lossy(name).into_owned(),
            info,
        })))
    }

    /// `wv_` and the interface's name, or on the system host the kernel's name, such as `mlx5_0`.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// Identifies the device on this machine.
    pub fn guid(&self) -> u64 {
        self.0.info.guid
    }

    /// The system's index of the interface, which is the scope of its link-local addresses.
    pub fn interface_index(&self) -> u32 {
        self.0.info.interface
    }

    /// The clock that [times completions](Self::create_timed_cq), in nanoseconds.
    #[doc(hidden)]
    pub fn clock(&self) -> Result<u64> {
        Ok(self.object().session.call("read the clock", ClockQuery::default())?.nanoseconds)
    }

    /// The highest port number.
    pub fn port_count(&self) -> u8 {
        self.0.info.ports
    }

    /// Asks the driver for a port's state.
    pub fn query_port(&self, port: u8) -> Result<Port> {
        let info = self.port_info(port)?;
        Ok(Port {
            is_active: info.active != 0,
            mtu: info.mtu.into(),
            gid_table_length: info.gid_table_length.into(),
            pkey_table_length: info.pkey_table_length.into(),
            bad_pkey_packets: info.bad_pkey_packets,
            fabric: Fabric::from_code(info.fabric).unwrap_or(Fabric::Roce),
            lid: info.lid,
        })
    }

    /// The GID table. On RoCE it holds the interface's addresses, each of which keeps its index while it
    /// exists. An InfiniBand GID has the form of an IPv6 address.
    pub fn gids(&self, port: u8) -> Result<Vec<Option<IpAddr>>> {
        self.tables(port)?.with_gids(self.object(), <[_]>::to_vec)
    }

    /// One entry of the GID table, which may be empty.
    pub fn query_gid(&self, port: u8, index: u16) -> Result<Option<IpAddr>> {
        let gid = self
            .tables(port)?
            .with_gids(self.object(), |all| all.get(usize::from(index)).copied())?;
        gid.ok_or_else(|| Error::driver(format!("read GID {index}"), Status::INVALID_PARAMETER_2))
    }

    /// The lowest index of an address in the GID table.
    pub fn find_gid(&self, port: u8, address: IpAddr) -> Result<u16> {
        let wanted = Some(address.to_canonical());
        let index = self.tables(port)?.with_gids(self.object(), |all| index_of(all, wanted))?;
        index.ok_or_else(|| {
            Error::driver(format!("find the GID {address}"), Status::INVALID_ADDRESS)
        })
    }

    /// The partition table. An empty entry is 0.
    pub fn pkeys(&self, port: u8) -> Result<Vec<u16>> {
        self.tables(port)?.with_pkeys(self.object(), <[_]>::to_vec)
    }

    /// One entry of the partition table.
    pub fn query_pkey(&self, port: u8, index: u16) -> Result<u16> {
        let pkey = self
            .tables(port)?
            .with_pkeys(self.object(), |all| all.get(usize::from(index)).copied())?;
        pkey.ok_or_else(|| Error::driver(format!("read pkey {index}"), Status::INVALID_PARAMETER_2))
    }

    /// The lowest index of a key in the partition table. All 16 bits must match.
    pub fn find_pkey(&self, port: u8, pkey: u16) -> Result<u16> {
        let index = self.tables(port)?.with_pkeys(self.object(), |all| index_of(all, pkey))?;
        let absent =
            || Error::driver(format!("find the pkey {pkey:#06x}"), Status::INVALID_ADDRESS);
        index.filter(|_| pkey != 0).ok_or_else(absent)
    }

    /// Changes one entry of the partition table, or empties it with 0. The top bit of a key makes
    /// a full member. Queue pairs that use the entry follow it at once.
    ///
    /// The table belongs to the driver, so in the embedded host it belongs to this process.
    pub fn set_pkey(&self, port: u8, index: u16, pkey: u16) -> Result<()> {
        let (tables, Object { session, handle }) = (self.tables(port)?, self.object());
        let set = PkeySet { device: *handle, index, pkey, port, ..PkeySet::default() };
        tables.note_generation(session.call("change the partition table", set)?.generation);
        Ok(())
    }

    /// Subscribes to a port's events from now on.
    pub fn watch_port(&self, port: u8) -> Result<PortWatcher> {
        let seen = Arc::new(self.port_info(port)?.generation.into());
        Ok(PortWatcher { device: self.clone(), port, seen })
    }

    pub(crate) fn object(&self) -> &Object {
        &self.0.object
    }

    pub(crate) fn allocate_ring(&self, action: &'static str, shape: Shape) -> Result<RingMemory> {
        self.0.rings.allocate(&self.object().session, action, shape)
    }

    fn port_info(&self, port: u8) -> Result<winverbs_abi::PortInfo> {
        let query = PortQuery { device: self.object().handle, port, ..PortQuery::default() };
        self.object().session.call("query the port", query)
    }

    fn tables(&self, port: u8) -> Result<&PortTables> {
        let tables = port.checked_sub(1).and_then(|index| self.0.tables.get(usize::from(index)));
        tables.ok_or_else(|| Error::driver(format!("use port {port}"), Status::INVALID_PARAMETER_1))
    }
}

fn index_of<T: PartialEq>(table: &[T], wanted: T) -> Option<u16> {
    table.iter().position(|entry| *entry == wanted).map(|index| index as u16)
}

debug_as!(Device, |it| "Device({})", it.name());

/// A subscription to one port's events. Each watcher sees every event, also those that come while
/// it is not waiting.
#[derive(Debug)]
pub struct PortWatcher {
    device: Device,
    port: u8,
    seen: Arc<AtomicU64>,
}

impl PortWatcher {
    /// Waits for the events since those last returned.
    pub fn next_events(&self, timeout: Duration) -> Result<PortEvents> {
        self.start_next_events()?.wait(timeout)
    }

    /// The overlapped form of [`next_events`](Self::next_events).
    pub fn start_next_events(&self) -> Result<Pending<PortEvents>> {
        let (device, port, seen) = (self.device.clone(), self.port, self.seen.clone());
        let Object { session, handle } = self.device.object();
        let notify =
            DeviceNotify { device: *handle, seen: seen.load(SeqCst), port, ..<_>::default() };
        Pending::start(session, "wait for a port event", notify, move |change| {
            let change = change?;
            seen.fetch_max(change.generation, SeqCst);
            device.tables(port)?.note_generation(change.generation);
            Ok(PortEvents::from_bits_retain(change.events))
        })
    }
}
