//! A pcap file of what this process sends and receives, with the headers that the system adds.
//!
//! Each batch is one append, so processes can share a file, and a crash loses nothing.

use std::fs::File;
use std::io::{self, Read, Write};
use std::net::IpAddr;
use std::path::Path;
use std::time::SystemTime;

use etherparse::{IpHeaders, IpNumber, Ipv4Header, Ipv6FlowLabel, Ipv6Header, PacketBuilder};
use winverbs_abi::{Gid, IpFields};
use winverbs_framework::network::{AddressHeader, Flow};
use winverbs_locks::Mutex;
use winverbs_roce::wire::{USUAL_HOP_LIMIT, icrc};

use crate::sys::crc32;

/// Version 2.4 with nanoseconds, frames of up to 256 KiB, Ethernet.
const FILE_HEADER: [u32; 6] = [0xA1B2_3C4D, 0x0004_0002, 0, 0, 1 << 18, 1];
/// Datagrams that begin with this or more are between instances, and are no RoCE packets.
const FIRST_PRIVATE_BYTE: u8 = 0xE0;

pub(crate) struct Capture {
    /// Absent once a write has failed.
    file: Mutex<Option<File>>,
    /// `02:00` and the process id, which tells the processes in one file apart.
    hardware_address: [u8; 6],
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Direction {
    Sent,
    Received,
}

impl Capture {
    pub(crate) fn open(path: &Path) -> io::Result<Self> {
        let mut options = File::options();
        // It holds payload and keys.
        #[cfg(unix)]
        std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
        let mut file = options.read(true).append(true).create(true).open(path)?;
        // Without locks, only two processes that start at the same moment are at risk.
        let _ = file.lock();
        let started = start(&mut file);
        let _ = file.unlock();
        let [a, b, c, d] = std::process::id().to_be_bytes();
        started
            .map(|()| Self { file: Mutex::new(Some(file)), hardware_address: [2, 0, a, b, c, d] })
    }

    #[cold]
    pub(crate) fn record(
        &self,
        direction: Direction,
        (flow, ip): (&Flow, IpFields),
        bytes: &[u8],
        segment: usize,
    ) {
        let mut open = self.file.lock();
        let Some(file) = open.as_mut() else { return };
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let mut records = Vec::new();
        for (index, packet) in (0..).zip(bytes.chunks(segment.max(1))) {
            // A datagram's ICRC is for the addresses that it travels between, not its header's.
            let inside = AddressHeader::open(packet).map(|(header, inside)| (header.ip, inside));
            let (ip, packet) = inside.unwrap_or((ip, packet));
            if packet.first().is_none_or(|first| *first >= FIRST_PRIVATE_BYTE) {
                continue;
            }
            let identification = icrc::verify(crc32, flow, index, packet).unwrap_or(index);
            let Some(frame) = self.frame(direction, flow, (identification, ip), packet) else {
                continue;
            };
            let length = frame.len() as u32;
            let header = [now.as_secs() as u32, now.subsec_nanos(), length, length];
            records.extend(header.map(u32::to_le_bytes).as_flattened());
            records.extend(frame);
        }
        match file.write(&records) {
            Ok(written) if written == records.len() => {}
            // The disk is full. What came before stays readable.
            result => {
                let whole = file.metadata().map_or(0, |about| about.len());
                let part = result.unwrap_or(0) as u64;
                let _ = whole.checked_sub(part).filter(|_| part != 0).map(|end| file.set_len(end));
                *open = None;
            }
        }
    }

    fn frame(
        &self,
        direction: Direction,
        flow: &Flow,
        (identification, fields): (u16, IpFields),
        packet: &[u8],
    ) -> Option<Vec<u8>> {
        let ethernet = match direction {
            Direction::Sent => PacketBuilder::ethernet2(self.hardware_address, [0; 6]),
            Direction::Received => PacketBuilder::ethernet2([0; 6], self.hardware_address),
        };
        let hop_limit = if fields.hop_limit == 0 { USUAL_HOP_LIMIT } else { fields.hop_limit };
        let ip = if let (IpAddr::V4(from), IpAddr::V4(to)) = (flow.source, flow.destination) {
            let ip =
                Ipv4Header::new(0, hop_limit, IpNumber::UDP, from.octets(), to.octets()).ok()?;
            let (dscp, ecn) =
                ((fields.traffic_class >> 2).try_into().ok()?, fields.ecn().try_into().ok()?);
            let ip = Ipv4Header { identification, dont_fragment: true, dscp, ecn, ..ip };
            ethernet.ip(IpHeaders::Ipv4(ip, <_>::default()))
        } else {
            let ip = Ipv6Header {
                traffic_class: fields.traffic_class,
                flow_label: Ipv6FlowLabel::try_new(fields.flow_label).ok()?,
                hop_limit,
                source: Gid::from(flow.source).bytes,
                destination: Gid::from(flow.destination).bytes,
                ..Ipv6Header::default()
            };
            ethernet.ip(IpHeaders::Ipv6(ip, <_>::default()))
        };
        let mut frame = Vec::new();
        ip.udp(flow.source_port, flow.destination_port).write(&mut frame, packet).ok()?;
        Some(frame)
    }
}

/// Writes the header of a new file, and refuses to append to one that has another.
fn start(file: &mut File) -> io::Result<()> {
    let header = FILE_HEADER.map(u32::to_le_bytes).concat();
    if file.metadata()?.len() == 0 {
        return file.write_all(&header);
    }
    let mut found = Vec::new();
    file.take(header.len() as u64).read_to_end(&mut found)?;
    match found == header {
        true => Ok(()),
        false => Err(io::Error::other("the file exists, and is not a capture made this way")),
    }
}
