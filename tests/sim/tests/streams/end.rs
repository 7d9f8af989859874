//! One end of a stream, on a queue pair of the simulator.

use std::net::Shutdown;
use std::sync::Arc;

use winverbs_abi::ring::{CompletionKind, SendEntry, SendFlags, SendOpcode, WorkStatus};
use winverbs_abi::{
    ConnectParameters, EndpointAccept, EndpointConnect, Handle, PrivateData, QpKind, Status,
};
use winverbs_sim::{Client, Link, Pair, Plan, Side, World};
use winverbs_stream::wire::Offer;
use winverbs_stream::{Config, Connection, Payload, Source, Stop, Transport, Work};

/// The exposed region comes first in the side's memory, and the send buffer after it.
pub(crate) struct Queues {
    side: Side,
    config: Config,
    posted: u64,
    completed: u64,
}

impl Transport for Queues {
    fn copy_in(&mut self, offset: usize, from: &[u8]) {
        assert!(offset + from.len() <= self.config.send_buffer);
        self.side.write(self.config.exposed_bytes() + offset, from);
    }

    fn copy_out(&self, offset: usize, into: &mut [u8]) {
        assert!(offset + into.len() <= self.config.exposed_bytes());
        into.copy_from_slice(&self.side.read(offset, into.len()));
    }

    fn post(&mut self, work: Work<'_>) {
        self.posted += 1;
        assert!(
            self.posted - self.completed <= self.config.send_depth as u64,
            "the queue overflows"
        );
        let mut flags = SendFlags::empty();
        flags.set(SendFlags::SIGNALLED, work.is_signalled);
        flags.set(SendFlags::INLINE, matches!(work.payload, Payload::Inline(_)));
        let entry = SendEntry {
            opcode: work.immediate.map_or(SendOpcode::Write, |_| SendOpcode::WriteImmediate) as u8,
            flags: flags.bits(),
            immediate: work.immediate.unwrap_or(0),
            remote_address: work.to.address,
            remote_key: work.to.key,
            ..SendEntry::default()
        };
        match work.payload {
            Payload::Inline(bytes) => {
                assert!(bytes.len() <= self.config.inline);
                self.side.post_send_bytes(SendEntry { count: bytes.len() as u32, ..entry }, bytes);
            }
            Payload::SendBuffer { offset, length } => {
                let segment = self.side.segment(self.config.exposed_bytes() + offset, length);
                self.side.post_send(entry, &[segment]);
            }
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Life {
    Open,
    /// The program has closed it, and it still delivers.
    Lingering,
    Closed,
    /// It has gone with no word, as a killed process does.
    Aborted,
}

pub(crate) struct End {
    queues: Queues,
    endpoint: Handle,
    protocol: Connection,
    pub(crate) life: Life,
    /// What writes have taken, and what reads have given.
    pub(crate) written: Vec<u8>,
    pub(crate) read: Vec<u8>,
    /// How reading has ended.
    pub(crate) ending: Option<Result<(), Stop>>,
}

impl End {
    /// A client and a server, which exchange their offers through the connection manager.
    pub(crate) fn pair(world: &World, configs: [Config; 2]) -> [Self; 2] {
        let [client, server] = configs.map(|config| {
            let memory_bytes = config.exposed_bytes() + config.send_buffer;
            let plan =
                Plan { kind: QpKind::Reliable, depth: 128, memory_bytes, shares_receives: false };
            let side = Side::build(&Arc::new(Client::new(&world.add_node())), plan);
            side.move_to(winverbs_abi::QpState::Init, winverbs_sim::Terms::default().0).unwrap();
            (0..config.receives()).for_each(|_| side.post_receive(&[]));
            side
        });
        let offer = |side: &Side, config: &Config| config.offer(0, side.region.remote_key);
        let terms = |link: Link<'_>, config| ConnectParameters {
            data: PrivateData::new(&offer(link.side, config).encode()).unwrap(),
            flushes_at_end: 1,
            ..link.parameters()
        };
        let heard =
            |link: Link<'_>| Offer::parse(link.info().data.within(usize::MAX).unwrap()).unwrap();

        let pair = Pair { world: world.clone(), client, server };
        let (listener, active) = pair.endpoints();
        let parameters = terms(active, &configs[0]);
        let connect = pair.client.client.start(EndpointConnect { parameters });
        let passive = listener.next_request(&pair.server);
        let request = heard(passive);
        let accept =
            pair.server.client.start(EndpointAccept { parameters: terms(passive, &configs[1]) });
        assert_eq!(connect.wait(), Status::SUCCESS);
        let reply = heard(active);
        let confirm = pair.client.client.start(EndpointAccept { parameters });
        assert_eq!([confirm.wait(), accept.wait()], [Status::SUCCESS; 2]);

        let endpoints = [active.endpoint, passive.endpoint];
        [(pair.client, reply, 0), (pair.server, request, 1)].map(|(side, theirs, index)| Self {
            protocol: Connection::new(&configs[index], &offer(&side, &configs[index]), &theirs),
            queues: Queues { side, config: configs[index], posted: 0, completed: 0 },
            endpoint: endpoints[index],
            life: Life::Open,
            written: Vec::new(),
            read: Vec::new(),
            ending: None,
        })
    }

    pub(crate) fn is_there(&self) -> bool {
        matches!(self.life, Life::Open | Life::Lingering)
    }

    /// Takes completions, as each call of the library does.
    pub(crate) fn advance(&mut self) {
        if !self.is_there() {
            return;
        }
        while let Some(entry) = self.queues.side.poll() {
            if entry.status != WorkStatus::Success as u32 {
                self.protocol.handle_failure();
            } else if entry.kind == CompletionKind::Write as u32 {
                self.queues.completed = entry.id + 1;
                self.protocol.handle_sent();
            } else {
                self.protocol.handle_message(
                    &self.queues,
                    Some(entry.immediate),
                    entry.length as usize,
                );
                if self.protocol.failure().is_none() {
                    self.queues.side.post_receive(&[]);
                }
            }
        }
        self.protocol.transmit(&mut self.queues);
        if self.life == Life::Lingering && self.protocol.check_delivered() != Err(Stop::WouldBlock)
        {
            self.destroy(Life::Closed);
        }
    }

    pub(crate) fn destroy(&mut self, life: Life) {
        Link { side: &self.queues.side, endpoint: self.endpoint }.destroy();
        self.queues.side.client.close();
        self.life = life;
    }

    pub(crate) fn shut_down(&mut self, how: Shutdown) {
        self.protocol.shut_down(how);
        if how == Shutdown::Both {
            self.life = Life::Lingering;
        }
        self.advance();
    }

    pub(crate) fn write(&mut self, source: Source<'_>) -> Result<usize, Stop> {
        self.advance();
        let (is_writable, mut copy) = (self.protocol.readiness().is_writable, source);
        let result = self.protocol.write(&mut self.queues, &mut { source });
        assert_eq!(is_writable, result != Err(Stop::WouldBlock));
        while copy.taken() < result.unwrap_or(0) {
            self.written.extend(copy.take(result.unwrap_or(0) - copy.taken()));
        }
        result
    }

    pub(crate) fn read(&mut self, most: usize) {
        self.advance();
        let available = self.protocol.available();
        assert_eq!(self.protocol.readiness().is_readable, available != Err(Stop::WouldBlock));
        match available {
            Err(Stop::WouldBlock) => {}
            Ok(0) | Err(_) => self.ending = Some(available.map(drop)),
            Ok(available) => {
                assert_eq!(self.ending, None, "bytes have come after the end");
                let [mut peeked, mut bytes] = [0, 1].map(|fill| vec![fill; most.min(available)]);
                assert_eq!(self.protocol.peek(&self.queues, 0, &mut peeked), peeked.len());
                assert_eq!(self.protocol.read(&mut self.queues, &mut bytes), bytes.len());
                assert!(peeked == bytes);
                self.read.extend(bytes);
            }
        }
    }
}
