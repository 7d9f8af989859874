//! The queue pair and the memory of one stream.

use winverbs_stream::wire::Offer;
use winverbs_stream::{Config, Connection as Protocol, Payload, Transport, Work};

use crate::{
    Access, Completion, CompletionKind, CompletionQueue, Endpoint, Error, Memory, QpConfig,
    QueuePair, ReceiveWork, Region, RemoteMemory, Result, SendWork,
};

/// Receives are posted again this many at a time. The other spare ones stay posted meanwhile.
const RECEIVES_PER_POST: usize = Config::SPARE_RECEIVES / 2;
const IN_RANGE: &str = "the protocol keeps within the sizes of its configuration";

pub(super) struct Queues {
    pub(super) qp: QueuePair,
    pub(super) cq: CompletionQueue,
    send_buffer: Region,
    exposed: Region,
    pub(super) config: Config,
    used_receives: usize,
    completions: Box<[Completion; 16]>,
    /// The first failure of a post or a completion.
    pub(super) error: Option<Error>,
}

impl Queues {
    pub(super) fn new(endpoint: &Endpoint, config: Config) -> Result<Self> {
        let (config, device) = (config.fitted(), endpoint.device()?);
        // A domain of its own keeps other peers out of its memory.
        let (pd, cq) =
            (device.create_pd()?, device.create_cq(config.send_depth + config.receives())?);
        let shape = QpConfig::new(&cq)
            .send_depth(config.send_depth)
            .receive_depth(config.receives())
            .max_inline(config.inline);
        let mut queues = Self {
            qp: endpoint.create_qp(&pd, &shape)?,
            send_buffer: pd.create_region(config.send_buffer, Access::empty())?,
            exposed: pd.create_region_at(0, config.exposed_bytes(), Access::REMOTE_WRITE)?,
            cq,
            config,
            used_receives: config.receives(),
            completions: Box::default(),
            error: None,
        };
        queues.post_receives()?;
        Ok(queues)
    }

    pub(super) fn offer(&self) -> Offer {
        let RemoteMemory { address, key } = self.exposed.remote();
        self.config.offer(address, key)
    }

    fn post_receives(&mut self) -> Result<()> {
        let receives = 0..std::mem::take(&mut self.used_receives);
        Ok(self.qp.post_receives(receives.map(|_| ReceiveWork::new(Memory::default())))?)
    }

    pub(super) fn note(&mut self, result: Result<()>) {
        if let Err(error) = result {
            self.error.get_or_insert(error);
        }
    }

    /// Reports the completions that are there. Receives are posted again only afterwards, so no peer
    /// can keep this from ending.
    #[inline]
    pub(super) fn deliver(&mut self, protocol: &mut Protocol) {
        loop {
            let count = self.cq.take(&mut self.completions[..]).unwrap_or_else(|error| {
                self.note(Err(error));
                0
            });
            for index in 0..count {
                let completion = &self.completions[index];
                match (completion.result(), completion.kind()) {
                    (Err(error), _) => self.note(Err(error)),
                    (Ok(_), CompletionKind::Write) => protocol.handle_sent(),
                    (Ok(length), _) => {
                        protocol.handle_message(self, completion.immediate(), length);
                        self.used_receives += 1;
                    }
                }
            }
            if count < self.completions.len() {
                break;
            }
        }
        if self.used_receives >= RECEIVES_PER_POST {
            let result = self.post_receives();
            self.note(result);
        }
    }
}

impl Transport for Queues {
    #[inline]
    fn copy_in(&mut self, offset: usize, from: &[u8]) {
        self.send_buffer.write(offset, from).expect(IN_RANGE);
    }

    #[inline]
    fn copy_out(&self, offset: usize, into: &mut [u8]) {
        self.exposed.read(offset, into).expect(IN_RANGE);
    }

    #[inline]
    fn post(&mut self, Work { payload, to, immediate, is_signalled, is_solicited }: Work<'_>) {
        let memory = match payload {
            Payload::Inline(bytes) => Memory::inline(bytes),
            Payload::SendBuffer { offset, length } => {
                self.send_buffer.slice(offset, length).expect(IN_RANGE).into()
            }
        };
        let work = SendWork::write(memory, RemoteMemory { address: to.address, key: to.key });
        let work = SendWork { immediate, ..work };
        let work = if is_signalled { work } else { work.unsignalled() };
        let result = self.qp.post_send(if is_solicited { work.solicited() } else { work });
        self.note(result.map_err(Error::from));
    }
}
