//! A server with a task for each client, on tokio. It doubles the numbers that it is sent.

use std::net::SocketAddr;

use tokio::task::JoinSet;
use winverbs::{
    CompletionQueue, ConnectParams, Endpoint, Listener, Memory, Provider, QpConfig, QueuePair,
    ReceiveWork, Result, SendWork,
};

const CLIENTS: u64 = 200;

fn main() -> std::io::Result<()> {
    tokio::runtime::Builder::new_multi_thread().build()?.block_on(async {
        let provider = Provider::open()?;
        let listener = provider.listen(([127, 0, 0, 1], 0).into())?;
        let address = listener.local_address();
        tokio::spawn(async {
            let Err(error) = listen(listener).await;
            eprintln!("{error}");
        });

        let clients: JoinSet<_> =
            (1..=CLIENTS).map(|number| ask(provider.clone(), address, number)).collect();
        let sum: u64 = clients.join_all().await.into_iter().sum::<Result<_>>()?;
        println!("{CLIENTS} clients got {sum} in all");
        Ok(())
    })
}

async fn listen(listener: Listener) -> Result<std::convert::Infallible> {
    loop {
        let endpoint = listener.next_request_async().await?;
        tokio::spawn(async { serve(endpoint).await.inspect_err(|error| eprintln!("{error}")) });
    }
}

async fn serve(endpoint: Endpoint) -> Result<()> {
    let (qp, cq) = queues(&endpoint)?;
    endpoint.accept_async(&qp, &ConnectParams::new()).await?;
    loop {
        let number = match receive(&cq).await {
            Err(error) if error.is_disconnect() => return Ok(()),
            number => number?,
        };
        qp.post_receive(ReceiveWork::new(qp.pd().create_buffer(8)?))?;
        send(&qp, number.wrapping_mul(2))?;
    }
}

async fn ask(provider: Provider, address: SocketAddr, number: u64) -> Result<u64> {
    let endpoint = provider.resolve(address)?;
    let (qp, cq) = queues(&endpoint)?;
    endpoint.connect_async(&qp, &ConnectParams::new()).await?;
    send(&qp, number)?;
    receive(&cq).await
}

/// With a receive posted.
fn queues(endpoint: &Endpoint) -> Result<(QueuePair, CompletionQueue)> {
    let device = endpoint.device()?;
    let (pd, cq) = (device.create_pd()?, device.create_cq(16)?);
    let qp = endpoint.create_qp(&pd, &QpConfig::new(&cq))?;
    qp.post_receive(ReceiveWork::new(pd.create_buffer(8)?))?;
    Ok((qp, cq))
}

fn send(qp: &QueuePair, number: u64) -> Result<()> {
    Ok(qp.post_send(SendWork::send(Memory::inline(&number.to_le_bytes())).unsignalled())?)
}

async fn receive(cq: &CompletionQueue) -> Result<u64> {
    let message = cq.next_async().await?.into_buffer()?;
    Ok(message.iter().rev().fold(0, |number, byte| number << 8 | u64::from(*byte)))
}
