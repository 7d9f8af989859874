//! An echo server in the style of librdmacm: one thread handles the events of all connections,
//! and another their completions. Shutting the channels down ends both.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Mutex;
use std::time::Duration;

use winverbs::{
    CmEventKind, CmId, Completion, CompletionChannel, CompletionKind, CompletionQueue,
    ConnectParams, CqWatch, ErrorKind, EventChannel, Memory, NotifyOn, PortSpace, Provider,
    QpConfig, QueuePair, ReceiveWork, Result, SendWork,
};

const WAIT: Duration = Duration::from_secs(10);
const MESSAGE_BYTES: usize = 64;

struct Connection {
    watch: CqWatch,
    qp: QueuePair,
    cq: CompletionQueue,
    id: CmId,
}

/// By the context of the id, which is that of the watch too.
type Connections = Mutex<HashMap<u64, Connection>>;

fn main() -> Result<()> {
    let events = Provider::open()?.create_event_channel()?;
    let listener = events.create_id(PortSpace::Connected, 0)?;
    listener.bind(([127, 0, 0, 1], 0).into())?;
    listener.listen(16)?;
    let (address, completions) =
        (listener.local_address()?, listener.device()?.create_completion_channel()?);

    let connections = Connections::default();
    std::thread::scope(|scope| {
        scope.spawn(|| report(handle_events(&events, &completions, &connections)));
        scope.spawn(|| report(handle_completions(&completions, &connections)));
        let spoken = ["one", "two", "three"].into_iter().try_for_each(|word| speak(address, word));
        events.shut_down();
        completions.shut_down();
        spoken
    })
}

fn report(result: Result<()>) {
    if let Some(error) = result.err().filter(|error| error.kind() != ErrorKind::Cancelled) {
        eprintln!("{error}");
    }
}

fn handle_events(
    events: &EventChannel,
    completions: &CompletionChannel,
    connections: &Connections,
) -> Result<()> {
    for context in 1.. {
        let mut event = events.take(Duration::MAX)?;
        let mut connections = connections.lock().expect("no thread panics");
        if let Some(id) = event.take_request() {
            id.set_context(context);
            report(
                accept(id, completions)
                    .map(|connection| _ = connections.insert(context, connection)),
            );
        } else if event.kind() != CmEventKind::Established {
            // Every other event is its id's last.
            connections.remove(&event.id().context());
        }
    }
    Ok(())
}

fn accept(id: CmId, completions: &CompletionChannel) -> Result<Connection> {
    let device = id.device()?;
    let (pd, cq) = (device.create_pd()?, device.create_cq(16)?);
    let qp = id.create_qp(&pd, &QpConfig::new(&cq))?;
    qp.post_receives(pd.create_buffers(4, MESSAGE_BYTES)?.into_iter().map(ReceiveWork::new))?;
    let watch = completions.watch(&cq, id.context());
    watch.arm(NotifyOn::Completion)?;
    id.accept(&qp, &ConnectParams::new())?;
    Ok(Connection { watch, qp, cq, id })
}

fn handle_completions(completions: &CompletionChannel, connections: &Connections) -> Result<()> {
    loop {
        let context = completions.take(Duration::MAX)?.context();
        if let Some(connection) = connections.lock().expect("no thread panics").get(&context) {
            report(echo(connection).or_else(|_| connection.id.disconnect(&connection.qp)));
        }
    }
}

/// Each buffer goes round: it is received into, sent back, and posted again.
fn echo(Connection { watch, qp, cq, .. }: &Connection) -> Result<()> {
    watch.arm(NotifyOn::Completion)?;
    let mut completions = [Completion::default()];
    while cq.poll(&mut completions)? > 0 {
        completions[0].result()?;
        let buffer = completions[0].take_buffer().expect("all work has a buffer");
        match completions[0].kind() {
            CompletionKind::Receive => qp.post_send(SendWork::send(buffer))?,
            _ => qp.post_receive(ReceiveWork::new(buffer))?,
        }
    }
    Ok(())
}

fn speak(address: SocketAddr, word: &str) -> Result<()> {
    let endpoint = Provider::open()?.resolve(address)?;
    let device = endpoint.device()?;
    let (pd, cq) = (device.create_pd()?, device.create_cq(16)?);
    let qp = endpoint.create_qp(&pd, &QpConfig::new(&cq))?;
    qp.post_receive(ReceiveWork::new(pd.create_buffer(MESSAGE_BYTES)?))?;
    endpoint.connect(&qp, &ConnectParams::new(), WAIT)?;
    qp.post_send(SendWork::send(Memory::inline(word.as_bytes())).unsignalled())?;
    let mut completions = [Completion::default()];
    cq.wait(&mut completions, WAIT)?;
    completions[0].result()?;
    println!(
        "{}",
        completions[0].take_buffer().expect("only the receive completes").escape_ascii()
    );
    endpoint.disconnect(&qp, WAIT)
}
