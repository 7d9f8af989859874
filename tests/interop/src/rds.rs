//! The other end of `rds-peer.c`.

use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use winverbs::rds::{
    Cookie, Event, Message, NotifyWhen, Options, Received, Socket, Transfer, TransferStatus,
};
use winverbs::{Access, Provider};

use crate::Outcome;

const WAIT: Duration = Duration::from_secs(60);
const SERVER_PORT: u16 = 4000;
const REGION_BYTES: usize = 4096;
/// Two fragments.
const LONG_BYTES: usize = 6000;

/// Returns once this side has made the connection, or else the peer has.
fn meet(local: SocketAddr, peer: IpAddr, connects: bool) -> Outcome<Socket> {
    let socket = Socket::bind(&Provider::open()?, local)?;
    if connects {
        socket.send_to(&[], (peer, 0).into(), WAIT)?;
        expect(&socket, b"")?;
    }
    println!("listening");
    let start = Instant::now();
    while socket.usage()?.connects == 0 && start.elapsed() < WAIT {
        std::thread::sleep(Duration::from_millis(10));
    }
    Ok(socket)
}

fn receive(socket: &Socket) -> Outcome<(Received, Vec<u8>)> {
    let mut buffer = vec![0; LONG_BYTES];
    match socket.receive(&mut buffer, WAIT)? {
        Event::Message(message) => Ok((message, buffer[..message.length].to_vec())),
        other => Err(format!("{other:?} came in place of a message").into()),
    }
}

fn expect(socket: &Socket, expected: &[u8]) -> Outcome {
    let (message, bytes) = receive(socket)?;
    if bytes == expected { Ok(()) } else { Err(format!("{message:?} has the wrong bytes").into()) }
}

/// Echoes until a cookie comes, and then writes there and reads it back. It breaks the connection
/// before it echoes the first message.
pub(crate) fn serve(local: IpAddr, peer: IpAddr, connects: bool) -> Outcome {
    let socket = meet((local, SERVER_PORT).into(), peer, connects)?;
    socket.configure(&Options::new().notify_when(NotifyWhen::MessageAcknowledged))?;
    let region = socket.create_region(REGION_BYTES)?;
    let whole = [region.slice(0, REGION_BYTES)?];
    let transfer = |to, transfer: Transfer<'_>, note: &[u8], expected| -> Outcome {
        socket.send(&Message::new(note).transfer(transfer.notify(0)), to, WAIT)?;
        match socket.receive(&mut [], WAIT)? {
            Event::Notification(done) if done.status == expected => Ok(()),
            other => Err(format!("{other:?} came in place of {expected:?}").into()),
        }
    };
    let (client, cookie) = loop {
        let (Received { source, cookie, .. }, bytes) = receive(&socket)?;
        if let Some(cookie) = cookie {
            break (source, cookie);
        }
        if bytes == b"hello" {
            let astray = Transfer::write(&whole, Cookie(0x0BAD_0BAD));
            transfer(source, astray, b"never", TransferStatus::RemoteError)?;
        }
        socket.send_to(&bytes, source, WAIT)?;
    };
    region.write(0, &[b'W'; REGION_BYTES])?;
    transfer(client, Transfer::write(&whole, cookie), b"written", TransferStatus::Success)?;
    region.write(0, &[0; REGION_BYTES])?;
    transfer(client, Transfer::read(&whole, cookie).fence(), b"read", TransferStatus::Success)?;
    check(&region)
}

/// Has messages echoed, and then lends memory for the server to write and to read.
pub(crate) fn join(local: IpAddr, peer: IpAddr, connects: bool) -> Outcome {
    let (socket, server) = (meet((local, 0).into(), peer, connects)?, (peer, SERVER_PORT).into());
    for message in [&b"hello"[..], &[b'L'; LONG_BYTES]] {
        socket.send_to(message, server, WAIT)?;
        expect(&socket, message)?;
    }
    let region = socket.create_region(REGION_BYTES)?;
    let access = Access::REMOTE_READ | Access::REMOTE_WRITE;
    let lent = socket.register(region.slice(0, REGION_BYTES)?, access)?;
    socket.send(&Message::new(b"mapped").cookie(lent.cookie()), server, WAIT)?;
    expect(&socket, b"written")?;
    check(&region)?;
    expect(&socket, b"read")?;
    // Linux acknowledges a last message only if it is asked to.
    socket.send_to(b"for nobody", (peer, 9).into(), WAIT)?;
    Ok(socket.flush(WAIT)?)
}

fn check(region: &winverbs::Region) -> Outcome {
    let mut bytes = [0; REGION_BYTES];
    region.read(0, &mut bytes)?;
    if bytes == [b'W'; REGION_BYTES] {
        Ok(())
    } else {
        Err("the region has the wrong bytes".into())
    }
}
