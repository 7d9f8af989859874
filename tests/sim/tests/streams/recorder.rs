//! An end with no queue pair: the test plays its peer, and sees what it posts.

use winverbs_stream::wire::{Offer, Target};
use winverbs_stream::{Config, Connection, Payload, Transport, Work};

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Write {
    pub(crate) address: u64,
    pub(crate) key: u32,
    pub(crate) immediate: Option<u32>,
    pub(crate) bytes: Vec<u8>,
}

pub(crate) struct Memory {
    pub(crate) exposed: Vec<u8>,
    send_buffer: Vec<u8>,
    pub(crate) posted: Vec<Write>,
}

impl Transport for Memory {
    fn copy_in(&mut self, offset: usize, from: &[u8]) {
        self.send_buffer[offset..][..from.len()].copy_from_slice(from);
    }

    fn copy_out(&self, offset: usize, into: &mut [u8]) {
        into.copy_from_slice(&self.exposed[offset..][..into.len()]);
    }

    fn post(&mut self, Work { payload, to: Target { address, key, .. }, immediate, .. }: Work<'_>) {
        let bytes = match payload {
            Payload::Inline(bytes) => bytes.to_vec(),
            Payload::SendBuffer { offset, length } => self.send_buffer[offset..][..length].to_vec(),
        };
        self.posted.push(Write { address, key, immediate, bytes });
    }
}

pub(crate) struct Recorder {
    pub(crate) protocol: Connection,
    pub(crate) memory: Memory,
}

impl Recorder {
    pub(crate) fn new(config: &Config, ours: &Offer, theirs: &Offer) -> Self {
        let (exposed, send_buffer) = (vec![0; config.exposed_bytes()], vec![0; config.send_buffer]);
        let memory = Memory { exposed, send_buffer, posted: Vec::new() };
        Self { protocol: Connection::new(config, ours, theirs), memory }
    }

    /// The peer writes at this offset of the exposed region.
    pub(crate) fn receive(&mut self, offset: usize, bytes: &[u8], immediate: u32) {
        self.memory.exposed[offset..][..bytes.len()].copy_from_slice(bytes);
        self.protocol.handle_message(&self.memory, Some(immediate), bytes.len());
    }

    pub(crate) fn read_all(&mut self) -> Vec<u8> {
        let mut bytes = vec![0; self.protocol.available().unwrap_or(0)];
        assert_eq!(self.protocol.read(&mut self.memory, &mut bytes), bytes.len());
        bytes
    }
}
