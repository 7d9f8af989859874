//! What Linux sends.

use std::net::{IpAddr, Shutdown, SocketAddr};
use std::path::Path;

use winverbs_interop::read_capture;
use winverbs_roce::cm::Body;
use winverbs_roce::wire::Operation;
use winverbs_stream::datagram::{UdpHeader, encode_source, parse_source};
use winverbs_stream::wire::{ByteOrder, Mapping, Message, Offer, Target};
use winverbs_stream::{Config, Source};

use crate::recorder::{Recorder, Write};

/// Each end's offer and writes, the client's first.
fn rstream() -> [(Offer, Vec<Write>); 2] {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../captures/rstream.pcap");
    let all = read_capture(&path).unwrap();
    [0, 1].map(|index| {
        let data = match all[index].message().unwrap().body {
            Body::Request(request) => request.data.to_vec(),
            Body::Reply(reply) => reply.data.to_vec(),
            _ => panic!("the capture begins with a request and its reply"),
        };
        let offer = Offer::parse(&data).unwrap();
        assert_eq!(offer.encode(), data[..Offer::BYTES]);
        let theirs = all.iter().filter(|one| one.flow.source == all[index].flow.source);
        let writes = theirs
            .map(|one| one.check().unwrap())
            .filter(|it| it.headers.opcode.operation == Operation::Write);
        let writes = writes.map(|it| Write {
            address: it.headers.reth.address,
            key: it.headers.reth.key,
            immediate: Some(it.headers.trailer),
            bytes: it.payload.to_vec(),
        });
        (offer, writes.collect())
    })
}

#[test]
fn in_the_place_of_either_end_of_rstream_we_post_the_same_writes() {
    let ends = rstream();
    for ((ours, our_writes), (theirs, their_writes)) in [(&ends[0], &ends[1]), (&ends[1], &ends[0])]
    {
        let (receive_buffer, receive_depth) =
            (2 * ours.buffer.length as usize, ours.credits.into());
        let config = Config { receive_buffer, receive_depth, ..Config::DEFAULT };
        let mut end = Recorder::new(&config, ours, theirs);
        let kind = |write: &Write| Message::parse(write.immediate.unwrap()).unwrap();
        let is_data = |write: &&Write| matches!(kind(write), Message::Data(_));

        end.protocol.transmit(&mut end.memory);
        for write in our_writes.iter().filter(is_data) {
            assert_eq!(
                end.protocol.write(&mut end.memory, &mut Source::new(&write.bytes)),
                Ok(write.bytes.len())
            );
        }
        end.protocol.shut_down(Shutdown::Both);
        end.protocol.transmit(&mut end.memory);
        // Linux's first grant may come after its first data.
        let mut expected = our_writes.clone();
        expected.sort_by_key(|write| !matches!(kind(write), Message::Grant(_)));
        assert_eq!((expected.len(), &end.memory.posted), (5, &expected));

        let buffer_offset = config.offer(0, 0).buffer.address;
        for write in their_writes {
            let offset = match kind(write) {
                Message::Data(_) => write.address - ours.buffer.address + buffer_offset,
                Message::Grant(_) => write.address - ours.table.address,
                _ => 0,
            };
            end.receive(offset as usize, &write.bytes, write.immediate.unwrap());
        }
        let stream: Vec<u8> =
            their_writes.iter().filter(is_data).flat_map(|it| it.bytes.clone()).collect();
        assert_eq!((stream.len(), end.read_all()), (528, stream));
        assert_eq!((end.protocol.available(), end.protocol.failure()), (Ok(0), None));
    }
}

#[test]
fn a_table_is_written_in_the_order_of_its_holder() {
    let mapping = Mapping { offset: 1, target: Target { address: 2, key: 3, length: 4 } };
    let big = [&1_u64.to_be_bytes()[..], &2_u64.to_be_bytes(), &[0, 0, 0, 3, 0, 0, 0, 4]].concat();
    assert_eq!(mapping.encode(ByteOrder::Big)[..], big);
    assert_eq!(Mapping::parse(mapping.encode(ByteOrder::NATIVE)), mapping);
}

#[test]
fn a_count_of_mappings_is_one_that_an_offer_can_state() {
    for (asked, granted) in [(0, 0), (128, 128), (129, 256), (700, 512), (1 << 20, 127 << 8)] {
        let config = Config { mappings: asked, ..Config::DEFAULT }.fitted();
        let offer = Offer::parse(&config.offer(0, 0).encode()).unwrap();
        assert_eq!((config.mappings, offer.mappings.into()), (granted, granted));
    }
}

#[test]
fn the_headers_of_datagrams_have_linuxs_layout() {
    let (ipv6, mut bytes): (IpAddr, _) = ("2001:db8::1".parse().unwrap(), Vec::new());
    let header = UdpHeader { is_answer: true, qp_number: 0x01_0203, source: [192, 0, 2, 1].into() };
    header.encode(&mut bytes);
    assert_eq!(bytes, [0x55, 0x55, 0x55, 0x55, 4, 7, 16, 0, 0, 1, 2, 3, 192, 0, 2, 1]);
    for header in [header, UdpHeader { is_answer: false, source: ipv6, ..header }] {
        let (source, mut between_queues) = (SocketAddr::new(header.source, 0x1234), Vec::new());
        bytes.clear();
        header.encode(&mut bytes);
        encode_source(source, &mut between_queues);
        let start = if source.is_ipv4() { [4, 8, 0x12, 0x34] } else { [6, 24, 0x12, 0x34] };
        assert_eq!((&between_queues[..4], between_queues.len()), (&start[..], start[1].into()));
        assert!((0..bytes.len()).all(|length| UdpHeader::parse(&bytes[..length]).is_none()));
        assert!(
            (0..between_queues.len())
                .all(|length| parse_source(&between_queues[..length]).is_none())
        );
        bytes.push(9);
        between_queues.push(9);
        assert_eq!(UdpHeader::parse(&bytes), Some((header, &[9][..])));
        assert_eq!(parse_source(&between_queues), Some((source, &[9][..])));
    }
}
