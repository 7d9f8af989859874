//! A key-value store that clients read with one-sided reads, so a `get` runs no server code.
//!
//! The table is an array of slots with linear probing. The server may write a slot while a client
//! reads it, so each slot has a checksum, and a client that finds it wrong reads again.

use std::net::SocketAddr;
use std::time::Duration;

use winverbs::{
    Access, Completion, CompletionQueue, ConnectParams, Endpoint, Provider, QpConfig, QueuePair,
    Region, RemoteMemory, Result, SendWork,
};

const WAIT: Duration = Duration::from_secs(10);
const SLOTS: usize = 64;
/// A key and a value, each padded with zeros, and their checksum.
const FIELD: usize = 28;
const SLOT: usize = 2 * FIELD + 8;

type Outcome<T> = Result<T, Box<dyn std::error::Error + Send + Sync>>;

fn main() -> Outcome<()> {
    let provider = Provider::open()?;
    let listener = provider.listen(([127, 0, 0, 1], 0).into())?;
    let device = provider.devices()?.remove(0);
    let (pd, cq) = (device.create_pd()?, device.create_cq(16)?);
    let table = pd.create_region(SLOTS * SLOT, Access::REMOTE_READ)?;
    for (key, value) in [("transport", "RoCEv1"), ("port", "4791"), ("transport", "RoCEv2")] {
        put(&table, key, value)?;
    }

    let address = listener.local_address();
    let client = std::thread::spawn(move || -> Outcome<()> {
        let client = Client::connect(address)?;
        for key in ["transport", "port", "colour"] {
            println!("{key}: {}", client.get(key)?.as_deref().unwrap_or("not found"));
        }
        Ok(())
    });

    let endpoint = listener.next_request(WAIT)?;
    let qp = endpoint.create_qp(&pd, &QpConfig::new(&cq))?;
    endpoint.accept(&qp, &ConnectParams::new().private_data(&table.remote().to_bytes()), WAIT)?;
    client.join().expect("the client does not panic")
}

/// FNV-1a, less its start value so that an empty slot checks out.
fn hash(bytes: &[u8]) -> u64 {
    bytes.iter().fold(0, |hash, byte| (hash ^ u64::from(*byte)).wrapping_mul(0x100_0000_01B3))
}

fn field(text: &str) -> Outcome<[u8; FIELD]> {
    let mut field = [0; FIELD];
    field.get_mut(..text.len()).ok_or("the text is too long")?.copy_from_slice(text.as_bytes());
    Ok(field)
}

/// The offsets at which a key may be, in order.
fn places(key: &[u8]) -> impl Iterator<Item = usize> {
    let first = (hash(key) >> 32) as usize % SLOTS;
    (0..SLOTS).map(move |step| (first + step) % SLOTS * SLOT)
}

fn put(table: &Region, key: &str, value: &str) -> Outcome<()> {
    let (key, mut found) = (field(key)?, [0; FIELD]);
    let entry = [key, field(value)?].concat();
    for offset in places(&key) {
        table.read(offset, &mut found)?;
        if found == key || found == [0; FIELD] {
            return Ok(table.write(offset, &[&entry[..], &hash(&entry).to_le_bytes()].concat())?);
        }
    }
    Err("the table is full".into())
}

struct Client {
    qp: QueuePair,
    cq: CompletionQueue,
    table: RemoteMemory,
    landing: Region,
    _endpoint: Endpoint,
}

impl Client {
    fn connect(address: SocketAddr) -> Outcome<Self> {
        let endpoint = Provider::open()?.resolve(address)?;
        let device = endpoint.device()?;
        let (pd, cq) = (device.create_pd()?, device.create_cq(16)?);
        let qp = endpoint.create_qp(&pd, &QpConfig::new(&cq))?;
        let reply = endpoint.connect(&qp, &ConnectParams::new(), WAIT)?.private_data;
        let table = RemoteMemory::from_bytes(reply[..12].try_into()?);
        let landing = pd.create_region(SLOT, Access::LOCAL_WRITE)?;
        Ok(Self { qp, cq, table, landing, _endpoint: endpoint })
    }

    fn get(&self, key: &str) -> Outcome<Option<String>> {
        let key = field(key)?;
        for offset in places(&key) {
            let slot = self.read_slot(offset)?;
            if slot[..FIELD] == key {
                let value = String::from_utf8_lossy(&slot[FIELD..2 * FIELD]);
                return Ok(Some(value.trim_end_matches('\0').into()));
            }
            if slot[..FIELD] == [0; FIELD] {
                break;
            }
        }
        Ok(None)
    }

    fn read_slot(&self, offset: usize) -> Outcome<[u8; SLOT]> {
        let (mut slot, mut completions) = ([0; SLOT], [Completion::default()]);
        for _ in 0..100 {
            let read = SendWork::read(self.landing.slice(0, SLOT)?, self.table.offset(offset));
            self.qp.post_send(read).map_err(winverbs::Error::from)?;
            self.cq.wait(&mut completions, WAIT)?;
            completions[0].result()?;
            self.landing.read(0, &mut slot)?;
            let (entry, checksum) = slot.split_at(2 * FIELD);
            if *checksum == hash(entry).to_le_bytes() {
                return Ok(slot);
            }
        }
        Err("the slot's checksum stays wrong".into())
    }
}
