//! A peer that does not keep to the protocol.

use fastrand::Rng;
use winverbs_stream::wire::{ByteOrder, Mapping, Message, Offer, Target};
use winverbs_stream::{Config, Failure, Source, Stop};

use crate::recorder::Recorder;

const CONFIG: Config =
    Config { send_buffer: 4096, receive_buffer: 4096, mappings: 2, ..Config::DEFAULT };
const PIECE: Target = Target { address: 1 << 20, key: 9, length: 100 };

fn end() -> Recorder {
    let offer = CONFIG.offer(0, 1);
    Recorder::new(&CONFIG, &offer, &offer)
}

#[test]
fn a_broken_rule_fails_the_stream_after_the_bytes_that_came_before() {
    let grant = Message::Grant(1).encode();
    let cases: [(&[(usize, u32)], _); 7] = [
        (&[(0, 1 << 29)], "a message of an unknown kind"),
        (&[(0, 7 << 29 | 3)], "a message of an unknown kind"),
        (&[(5, Message::Data(6).encode())], "data with a wrong length"),
        (&[(2046, Message::Data(2046).encode())], "more data than there was room for"),
        (&[(15, grant)], "a malformed grant"),
        (&[(16, grant); 4], "more buffers than the table has slots"),
        (&[(24, Message::Mapping(2).encode())], "a mapping outside the table"),
    ];
    for (messages, fault) in cases {
        let mut end = end();
        end.memory.exposed[..64].copy_from_slice(&PIECE.encode(ByteOrder::NATIVE).repeat(4));
        end.receive(CONFIG.offer(0, 1).buffer.address as usize, b"abc", Message::Data(3).encode());
        for &(length, immediate) in messages.iter().chain(&[(1, Message::Data(1).encode())]) {
            end.protocol.handle_message(&end.memory, Some(immediate), length);
        }
        let failure = Err(Stop::Failed(Failure::Protocol(fault)));
        assert_eq!((end.read_all(), end.protocol.available()), (b"abc".to_vec(), failure));
        assert_eq!(end.protocol.write(&mut end.memory, &mut Source::new(b"x")), failure);
    }
}

#[test]
fn an_offer_with_which_no_data_could_flow_is_refused() {
    let good = CONFIG.offer(0, 1);
    let (table, buffer) = (Target { length: 1, ..good.table }, Target { length: 0, ..good.buffer });
    for bad in [Offer { credits: 0, ..good }, Offer { table, ..good }, Offer { buffer, ..good }] {
        assert_eq!(Offer::parse(&bad.encode()), None);
    }
    assert_eq!([&[0; 56][..], &good.encode()[..39]].map(Offer::parse), [None; 2]);
    assert_eq!(Offer::parse(&good.encode()), Some(good));
}

#[test]
fn a_write_to_mapped_memory_stops_where_the_mappings_end() {
    let mut end = end();
    for (index, offset) in [(0, 1000), (1, 1100)] {
        let mapping = Mapping { offset, target: Target { key: index.into(), ..PIECE } };
        end.receive(
            64 + 24 * usize::from(index),
            &mapping.encode(ByteOrder::NATIVE),
            Message::Mapping(index).encode(),
        );
    }
    let mut source = Source::new(&[7; 500]);
    assert_eq!(end.protocol.write_at(&mut end.memory, &mut source, 1090), Ok(110));
    assert_eq!(end.protocol.write_at(&mut end.memory, &mut source, 1200), Err(Stop::Unmapped));
    let posted: Vec<_> = end
        .memory
        .posted
        .iter()
        .map(|it| (it.address - PIECE.address, it.key, it.bytes.len(), it.immediate))
        .collect();
    assert_eq!(posted, [(90, 0, 10, None), (0, 1, 100, None)]);
}

/// The recorder panics at any access outside its memory, and arithmetic is checked.
#[test]
fn random_offers_and_messages_never_lead_outside_our_memory() {
    let (mut read, mut written) = (0, 0);
    for seed in 0..500 {
        let mut random = Rng::with_seed(seed);
        let mut offer = [0; Offer::BYTES];
        offer.fill_with(|| if random.bool() { 0xFF } else { random.u8(..) });
        offer[0] = 1;
        let Some(theirs) = Offer::parse(&offer) else { continue };
        let mut end = Recorder::new(&CONFIG, &CONFIG.offer(0, 1), &theirs);
        for _ in 0..60 {
            end.memory.exposed[..112]
                .fill_with(|| if random.bool() { 0xFF } else { random.u8(..) });
            let length = random.usize(..700);
            let (message, length) = match random.u8(..40) {
                0 => (random.u32(..), length),
                1..3 => (Message::Grant(random.u16(..)).encode(), Target::BYTES),
                3..8 => (Message::Grant(random.u16(..)).encode(), 0),
                8..14 => (Message::Mapping(random.u16(..2)).encode(), Mapping::BYTES),
                _ => (Message::Data(length as u32).encode(), length),
            };
            end.protocol.handle_message(&end.memory, Some(message), length);
            end.protocol.handle_sent();
            end.protocol.map(Mapping { offset: 0, target: PIECE });
            read += end.read_all().len();
            let (bytes, offset) =
                (&[0; 3000][..random.usize(..3000)], u64::MAX - random.u64(..1 << 20));
            written += end.protocol.write(&mut end.memory, &mut Source::new(bytes)).unwrap_or(0);
            written += end
                .protocol
                .write_at(&mut end.memory, &mut Source::new(bytes), offset)
                .unwrap_or(0);
        }
    }
    assert!(read > 1 << 20 && written > 1 << 20, "{read} and {written}");
}
