//! Our lookup of a datagram service against Linux's, from `udaddy`.

use std::path::Path;

use winverbs_interop::read_capture;
use winverbs_roce::cm::{
    self, Answer, Connection, DATAGRAM_SPACE, LookupBody, LookupMessage, Question,
};

const PORT: u16 = 7174;
const ASKER: u32 = 0x5102_4021;
/// Each sender picks its own.
const TRANSACTION: std::ops::Range<usize> = 8..16;

#[test]
fn our_question_and_answer_are_linuxs_byte_for_byte() {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../captures/udaddy-sidr.pcap");
    let capture = read_capture(&path).unwrap();
    let [asked, answered] = [0, 1].map(|index| capture[index].check().unwrap());
    for linux in [&asked, &answered] {
        let psn = linux.headers.psn;
        let ack_request = linux.headers.ack_request;
        let ours = winverbs_roce::wire::Headers { psn, ack_request, ..cm::headers(0xFFFF) };
        assert_eq!(ours, linux.headers);
    }

    let flow = capture[0].flow;
    let question = Question {
        source: flow.source,
        source_port: 0xB559,
        destination: flow.destination,
        pkey: 0xFFFF,
        data: [0; _],
    };
    let parsed = LookupMessage::parse(asked.payload).unwrap();
    assert_eq!((parsed.asker, parsed.service), (ASKER, Some((DATAGRAM_SPACE, PORT))));
    assert_eq!(parsed.body, LookupBody::Question(question));
    let mut asking = Connection::ask(winverbs_framework::Instant(0), ASKER, PORT, question);
    let mut ours = asking.poll_transmit().unwrap();
    ours[TRANSACTION].copy_from_slice(&asked.payload[TRANSACTION]);
    assert_eq!(ours, asked.payload);

    // What the answer names is what the first datagram is then sent to.
    let first = capture[2].check().unwrap().headers;
    let (qp, qkey) = (first.destination_qp, first.deth.qkey);
    assert_eq!(qkey, winverbs::DATAGRAM_QKEY);
    let answer = Answer { status: Answer::FOUND, qp, qkey, data: &[0; 136] };
    assert_eq!(LookupMessage::parse(answered.payload), Ok(parsed.answer(answer)));
    let mut answering = Connection::asked(1, ASKER, PORT, parsed.transaction);
    answering.answer(answer).unwrap();
    assert_eq!(answering.poll_transmit().unwrap(), answered.payload);
}
