//! A pcap file of what this process sends and receives, with the headers that the system adds.
//!
//! Each batch is one append, so processes can share a file, and a crash loses nothing.

use std::fs::File;
use std::io::{self, Read, Write};
use std::net::IpAddr;
use std::path::Path;
use std::time::SystemTime;

use parking_lot::Mutex;
use winverbs_abi::Gid;
use winverbs_framework::network::Flow;
use winverbs_roce::wire::{Envelope, icrc};

use crate::sys::crc32;

/// Version 2.4 with nanoseconds, frames of up to 256 KiB, Ethernet.
const FILE_HEADER: [u32; 6] = [0xA1B2_3C4D, 0x0004_0002, 0, 0, 1 << 18, 1];
/// Datagrams that begin with this or more are between instances, and are no RoCE packets.
const FIRST_PRIVATE_BYTE: u8 = 0xE0;
const UDP: u8 = 17;
const HOP_LIMIT: u8 = 64;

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
    pub(crate) fn record(&self, direction: Direction, flow: &Flow, bytes: &[u8], segment: usize) {
        let mut open = self.file.lock();
        let Some(file) = open.as_mut() else { return };
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let mut records = Vec::new();
        for (index, packet) in (0..).zip(bytes.chunks(segment.max(1))) {
            // A datagram's ICRC is for the addresses that it travels between, not its envelope's.
            let packet = Envelope::open(packet).map_or(packet, |(_, inside)| inside);
            if packet.first().is_none_or(|first| *first >= FIRST_PRIVATE_BYTE) {
                continue;
            }
            let identification = match direction {
                Direction::Sent => index,
                Direction::Received => icrc::verify(crc32, flow, index, packet).unwrap_or(index),
            };
            let frame = self.frame(direction, flow, identification, packet);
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
        identification: u16,
        packet: &[u8],
    ) -> Vec<u8> {
        let mut frame = match direction {
            Direction::Sent => [[0; 6], self.hardware_address].concat(),
            Direction::Received => [self.hardware_address, [0; 6]].concat(),
        };
        let udp_bytes = (8 + packet.len()) as u16;
        let udp = [flow.source_port, flow.destination_port, udp_bytes].map(u16::to_be_bytes);
        let udp = udp.as_flattened();
        let addresses;
        if let (IpAddr::V4(source), IpAddr::V4(destination)) = (flow.source, flow.destination) {
            const DONT_FRAGMENT: u16 = 0x4000;
            addresses = [source.octets(), destination.octets()].concat();
            let protocol = u16::from_be_bytes([HOP_LIMIT, UDP]);
            let ip = [0x4500, udp_bytes.wrapping_add(20), identification, DONT_FRAGMENT, protocol];
            let ip = ip.map(u16::to_be_bytes).concat();
            frame.extend([&[0x08, 0], &ip[..], &checksum(&[&ip, &addresses])].concat());
        } else {
            addresses = [flow.source, flow.destination].map(|ip| Gid::from(ip).bytes).concat();
            let [high, low] = udp_bytes.to_be_bytes();
            frame.extend([0x86, 0xDD, 0x60, 0, 0, 0, high, low, UDP, HOP_LIMIT]);
        }
        let sum = checksum(&[&addresses, &[0, UDP], &udp_bytes.to_be_bytes(), udp, packet]);
        // Zero would say that there is none.
        let sum = if sum == [0; 2] { [0xFF; 2] } else { sum };
        [&frame, &addresses, udp, &sum, packet].concat()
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

/// The Internet checksum. Only the last part may have an odd length.
fn checksum(parts: &[&[u8]]) -> [u8; 2] {
    let words = parts.iter().flat_map(|part| part.chunks(2));
    let word = |pair: &[u8]| u32::from(pair[0]) << 8 | u32::from(*pair.get(1).unwrap_or(&0));
    let fold = |sum: u32| (sum & 0xFFFF) + (sum >> 16);
    (!(fold(fold(words.map(word).sum())) as u16)).to_be_bytes()
}
