//! In each round the client names a source, which the server reads, and then a sink, to which the
//! server writes the same bytes. The server answers each of the two with a message.

use std::net::SocketAddr;
use std::time::Duration;

use winverbs::{
    Access, ConnectParams, Counter, Memory, Provider, ReceiveWork, Region, RemoteMemory, SendWork,
};

use crate::Outcome;
use crate::peer::{Peer, WAIT, listen, next};

/// An address, a key and a length, all big-endian.
const MESSAGE_BYTES: usize = 16;
const PARAMS: ConnectParams<'static> =
    ConnectParams::new().initiator_depth(1).responder_resources(1);

fn expect_message(peer: &Peer) -> Outcome {
    Ok(peer
        .qp
        .post_receive(ReceiveWork::new(peer.pd.create_buffer(MESSAGE_BYTES)?))
        .map_err(winverbs::Error::from)?)
}

fn complete(peer: &Peer, work: SendWork<'_>) -> Outcome<winverbs::Completion> {
    peer.qp.post_send(work).map_err(winverbs::Error::from)?;
    next(&peer.sends)
}

fn receive(peer: &Peer) -> Outcome<(RemoteMemory, usize)> {
    let message = next(&peer.receives)?.take_buffer().ok_or("no buffer")?;
    let (remote, length) = message.split_first_chunk().ok_or("a short message")?;
    expect_message(peer)?;
    Ok((RemoteMemory::from_bytes(*remote), u32::from_be_bytes(length.try_into()?) as usize))
}

pub(crate) fn serve(address: SocketAddr, count: usize) -> Outcome {
    let peer = Peer::new(listen(address)?.next_request(WAIT)?, 4)?;
    expect_message(&peer)?;
    peer.endpoint.accept(&peer.qp, &PARAMS, WAIT)?;
    let go_ahead = || SendWork::send(Memory::inline(&[0; MESSAGE_BYTES]));
    for round in 0..count {
        let (source, length) = receive(&peer)?;
        let read = SendWork::read(peer.pd.create_buffer(length)?, source);
        let text = complete(&peer, read)?.take_buffer().ok_or("no buffer")?;
        if !text.starts_with(format!("rdma-ping-{round}: ").as_bytes()) {
            return Err(format!("round {round} read \"{}\"", text.escape_ascii()).into());
        }
        complete(&peer, go_ahead())?;
        let (sink, _) = receive(&peer)?;
        complete(&peer, SendWork::write(text, sink))?;
        peer.qp.post_send(go_ahead()).map_err(winverbs::Error::from)?;
        // The client may be gone before a lost ACK for the last message can be asked for again.
        if round + 1 < count {
            next(&peer.sends)?;
        }
    }
    peer.endpoint.wait_for_disconnect(WAIT)?;
    Ok(peer.endpoint.disconnect(&peer.qp, WAIT)?)
}

/// The connection is `idle` for a while before the first round.
pub(crate) fn ping(address: SocketAddr, count: usize, size: usize, idle: Duration) -> Outcome {
    let peer = Peer::new(Provider::open()?.resolve(address)?, 4)?;
    let source = peer.pd.create_region(size, Access::REMOTE_READ)?;
    let sink = peer.pd.create_region(size, Access::REMOTE_WRITE)?;
    expect_message(&peer)?;
    peer.endpoint.connect(&peer.qp, &PARAMS, WAIT)?;
    std::thread::sleep(idle);
    if !idle.is_zero() && peer.qp.counters()?.get(Counter::PacketsReceived) == 0 {
        return Err("the idle connection has had no answer to a probe".into());
    }
    let offer = |region: &Region| -> Outcome {
        let message = [&region.remote().to_bytes()[..], &(size as u32).to_be_bytes()].concat();
        complete(&peer, SendWork::send(Memory::inline(&message)))?;
        receive(&peer).map(drop)
    };
    for round in 0..count {
        // The server writes back a C string.
        let letters = (round..).map(|index| b'A' + (index % 53) as u8);
        let letters = format!("rdma-ping-{round}: ").into_bytes().into_iter().chain(letters);
        let (text, mut echo): (Vec<u8>, _) =
            (letters.take(size - 1).chain([0]).collect(), vec![1; size]);
        source.write(0, &text)?;
        offer(&source)?;
        offer(&sink)?;
        sink.read(0, &mut echo)?;
        if echo != text {
            return Err(format!("round {round} came back changed").into());
        }
    }
    Ok(peer.endpoint.disconnect(&peer.qp, WAIT)?)
}
