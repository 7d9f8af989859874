//! Any bytes into each parser. What one accepts must survive being written and read again.

use winverbs_embedded::crc32;
use winverbs_framework::network::{AddressHeader, PacingMessage};
use winverbs_rds::wire::{Header, Hello};
use winverbs_roce::cm::{LookupMessage, Message};
use winverbs_roce::wire::{Headers, Incoming, Packet, icrc, routing_header};

use crate::peer::{enclosed, encode, flow, sealed};

pub fn run(data: &[u8]) {
    let _ = Headers::parse(data);
    if let Some(message) = PacingMessage::parse(data.into()) {
        assert_eq!(message.encode(), data);
    }
    if let Some((header, packet)) = AddressHeader::open(data) {
        assert_eq!(AddressHeader::open(&enclosed(header, packet)), Some((header, packet)));
        routing_header(
            (header.source, header.destination),
            (packet.len() as u16, header.ip),
            packet.len(),
        );
    }
    if let Ok(packet) = Incoming::parse(data.into(), true, None) {
        assert!(packet.payload.length() < data.len());
    }
    #[cfg(fuzzing)]
    winverbs_embedded::parse_hostile(data);
    check_icrc(data);
    check_message(data);
    check_rds(data);
    if let Ok(packet) = Packet::parse(data) {
        assert_eq!(Packet::parse(&encode(&packet.headers, packet.payload)), Ok(packet));
        check_message(packet.payload);
        check_rds(packet.payload);
    }
}

fn check_icrc(data: &[u8]) {
    let flows = [flow([1; 4].into(), [2; 4].into()), flow([1; 16].into(), [2; 16].into())];
    for flow in flows {
        icrc::verify(crc32, &flow, 0, data);
        if Packet::parse(data).is_ok() {
            let mut packet = sealed(&flow, data.to_vec());
            let guess = if flow.source.is_ipv4() { data[11].into() } else { 0 };
            assert_eq!(icrc::verify(crc32, &flow, guess, &packet), Some(0));
            // Routers may change byte 4, so the ICRC leaves it out.
            packet[5 + usize::from(data[10]) * 16 % (data.len() - 5)] ^= 1 << (data[9] % 8);
            assert_eq!(icrc::verify(crc32, &flow, guess, &packet), None);
        }
    }
}

fn check_message(bytes: &[u8]) {
    let sender = Message::sender_of(bytes);
    Message::declares_shared_receives(bytes);
    if let Ok(message) = Message::parse(bytes) {
        assert_eq!(Message::parse(&message.encode()), Ok(message));
        assert_eq!(sender, Some(message.sender));
    }
    if let Ok(message) = LookupMessage::parse(bytes) {
        // Addresses of two families have no encoding, so the first round may change them.
        let once = message.encode();
        let again = LookupMessage::parse(&once).unwrap();
        assert_eq!((again.asker, again.service), (message.asker, message.service));
        assert_eq!(LookupMessage::parse(&again.encode()), Ok(again));
    }
}

fn check_rds(bytes: &[u8]) {
    if let Some((header, _)) = Header::parse(bytes) {
        assert_eq!(Header::parse(&header.encode()), Some((header, &[][..])));
    }
    for is_ipv4 in [true, false] {
        if let Some(hello) = Hello::parse(bytes, is_ipv4) {
            let again = Hello::parse(&hello.encode(), is_ipv4).unwrap();
            assert_eq!(Hello { version: hello.version, ..again }, hello);
        }
    }
}
