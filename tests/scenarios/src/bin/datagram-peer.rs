//! Prints the number of a datagram queue pair, and returns the first 8 bytes of each datagram to
//! its sender. It ends at an empty one.

use winverbs::{Memory, RoutingHeader, SendWork};
use winverbs_scenarios::datagrams::{DEPTH, Port, QKEY};

fn main() -> winverbs::Result<()> {
    let port = Port::new();
    port.post_receives(DEPTH, RoutingHeader::BYTES + 4096);
    println!("{}", port.qp.number());
    let (pd, mut address) = (port.qp.pd(), None);
    loop {
        let mut received = port.next_receive();
        let datagram = received.take_buffer().unwrap();
        let Some(start) = datagram[RoutingHeader::BYTES..].first_chunk::<8>() else {
            return Ok(());
        };
        let path = pd.device().reply_path(1, &RoutingHeader::parse(&datagram)?)?;
        let address = address.get_or_insert_with(|| pd.create_address_handle(&path).unwrap());
        let reply = SendWork::send(Memory::inline(start)).to(address, received.peer_qp(), QKEY);
        port.qp.post_send(reply)?;
    }
}
