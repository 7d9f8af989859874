//! A client sends a message, and a server answers it in capitals.

use std::net::SocketAddr;
use std::time::Duration;

use winverbs::{
    ConnectParams, Endpoint, Listener, Provider, Queues, ReceiveWork, Result, SendWork,
};

const WAIT: Duration = Duration::from_secs(10);

fn main() -> Result<()> {
    let provider = Provider::open()?;
    let listener = provider.listen_on("127.0.0.1:0")?;
    let address = listener.local_address();
    let server = std::thread::spawn(move || serve(&listener));
    ask(&provider, address)?;
    server.join().expect("the server does not panic")
}

fn ask(provider: &Provider, address: SocketAddr) -> Result<()> {
    let endpoint = provider.resolve(address)?;
    let Queues { qp, receives, .. } = prepare(&endpoint)?;
    endpoint.connect(&qp, &ConnectParams::new(), WAIT)?;

    qp.post_send(SendWork::send(qp.pd().buffer_from(b"hello over rdma")?))?;
    println!("{}", receives.next(WAIT)?.into_buffer()?.escape_ascii());
    endpoint.disconnect(&qp, WAIT)
}

fn serve(listener: &Listener) -> Result<()> {
    let endpoint = listener.next_request(WAIT)?;
    let Queues { qp, receives, .. } = prepare(&endpoint)?;
    endpoint.accept(&qp, &ConnectParams::new(), WAIT)?;

    let mut message = receives.next(WAIT)?.into_buffer()?;
    message.make_ascii_uppercase();
    qp.post_send(SendWork::send(message))?;
    endpoint.wait_for_disconnect(WAIT)
}

/// Posts a receive before connecting, so that the peer's first message finds one.
fn prepare(endpoint: &Endpoint) -> Result<Queues> {
    let queues = endpoint.create_queues(8)?;
    queues.qp.post_receive(ReceiveWork::new(queues.qp.pd().create_buffer(64)?))?;
    Ok(queues)
}
