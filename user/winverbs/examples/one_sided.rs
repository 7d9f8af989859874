//! A client writes to a server's memory and reads it back, while the server does nothing. The
//! overlapped calls let one thread play both parts.

use std::time::Duration;

use winverbs::{Access, ConnectParams, Memory, Provider, QpConfig, RemoteMemory, Result, SendWork};

const WAIT: Duration = Duration::from_secs(10);

fn main() -> Result<()> {
    let provider = Provider::open()?;
    let listener = provider.listen(([127, 0, 0, 1], 0).into())?;
    let client = provider.resolve(listener.local_address())?;
    let device = client.device()?;
    let (pd, cq) = (device.create_pd()?, device.create_cq(16)?);
    let qp = client.create_qp(&pd, &QpConfig::new(&cq))?;
    let requested = client.start_request(&qp, &ConnectParams::new())?;

    // The server's reply tells the client where its region is.
    let server = listener.next_request(WAIT)?;
    let (server_pd, server_cq) = (device.create_pd()?, device.create_cq(16)?);
    let server_qp = server.create_qp(&server_pd, &QpConfig::new(&server_cq))?;
    let region = server_pd.create_region(4096, Access::REMOTE_READ | Access::REMOTE_WRITE)?;
    let offer = region.remote().to_bytes();
    let accepted = server.start_accept(&server_qp, &ConnectParams::new().private_data(&offer))?;

    let remote = RemoteMemory::parse(&requested.wait(WAIT)?.private_data)?;
    client.accept(&qp, &ConnectParams::new(), WAIT)?;
    accepted.wait(WAIT)?;

    let text = b"no server code ran";
    qp.post_sends([
        SendWork::write(Memory::inline(text), remote.offset(100)).unsignalled(),
        SendWork::read(pd.create_buffer(text.len())?, remote.offset(100)),
    ])?;
    println!("{}", cq.next(WAIT)?.into_buffer()?.escape_ascii());
    Ok(())
}
