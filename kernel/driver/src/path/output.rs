//! Where a batch is built, and how it leaves.

use alloc::vec::Vec;
use core::time::Duration;

use winverbs_abi::{Counter, IpFields};
use winverbs_framework::network::{Network, Reach, RingWriter, Route};
use winverbs_framework::{Passive, Platform, TryGuard};
use winverbs_roce::wire::{Batch, Headers, Sizes};

use super::Paths;
use crate::device::Socket;

/// About what half of a default send buffer takes to leave at 10 Gbit/s.
const FULL_SOCKET_PAUSE: Duration = Duration::from_micros(100);

/// How packets are to travel on their route.
#[derive(Clone, Copy, Default)]
pub(crate) struct Carriage {
    /// The peer is known to be WinVerbs, and so needs no raw socket.
    pub(crate) to_winverbs: bool,
    pub(crate) ip: IpFields,
}

impl Carriage {
    pub(crate) const fn plain(to_winverbs: bool) -> Self {
        Self { to_winverbs, ip: IpFields::DEFAULT }
    }
}

pub(crate) type Target<'a, P> = (&'a Route<Socket<P>>, Carriage);

/// The memory for one batch.
pub(crate) enum Output<'a, R> {
    Ring(R),
    /// With the most packets that one send may carry.
    Buffer(TryGuard<'a, Vec<u8>>, usize),
}

/// What remains to be done for a batch, once no lock is held.
pub(crate) enum Departure<'a> {
    WakePeer,
    Send(TryGuard<'a, Vec<u8>>, Sizes),
}

impl<'a, R: RingWriter> Output<'a, R> {
    #[inline(always)]
    pub(crate) fn batch(&mut self) -> Batch<'_> {
        match self {
            Self::Ring(ring) => Batch::shared(ring.memory()),
            Self::Buffer(buffer, max_packets) => Batch::new(buffer, *max_packets),
        }
    }

    #[inline(always)]
    pub(crate) fn finish(self, sizes: Sizes) -> Option<Departure<'a>> {
        match self {
            _ if sizes.packets == 0 => None,
            Self::Ring(ring) => {
                ring.publish(sizes.bytes, sizes.segment_bytes).then_some(Departure::WakePeer)
            }
            Self::Buffer(buffer, _) => Some(Departure::Send(buffer, sizes)),
        }
    }
}

impl<P: Platform> Paths<P> {
    /// The route's ring, or a buffer if it has none with room. The error is how long to wait
    /// before the next try.
    /// A queue pair prefers the same buffer each time, which keeps it in one processor's cache.
    #[inline(always)]
    pub(crate) fn output<'a: 'r, 'r>(
        &'a self,
        route: &'r Route<Socket<P>>,
        qp: u32,
    ) -> Result<Output<'a, impl RingWriter + use<'r, P>>, Duration> {
        let network = self.host.network();
        if let Some(ring) = network.lock_ring(route) {
            return Ok(Output::Ring(ring));
        }
        let max_packets = network.max_segments(route);
        if max_packets == 0 {
            return Err(FULL_SOCKET_PAUSE);
        }
        let buffers = &self.batch_buffers;
        let preferred = qp as usize % buffers.len().max(1);
        let buffer = buffers.iter().skip(preferred).chain(buffers).find_map(|one| one.try_lock());
        buffer.map(|buffer| Output::Buffer(buffer, max_packets)).ok_or(Duration::ZERO)
    }

    #[inline]
    pub(crate) fn dispatch(&self, irql: &Passive, to: Target<'_, P>, departure: Departure<'_>) {
        match departure {
            Departure::WakePeer => self.host.network().wake_peer(irql, to.0),
            Departure::Send(mut buffer, sizes) => self.send(irql, to, &mut buffer, sizes),
        }
    }

    /// Sends a lone ACK or management datagram, which needs no batch buffer.
    pub(crate) fn send_small(
        &self,
        irql: &Passive,
        to: Target<'_, P>,
        headers: &Headers,
        payload: &[u8],
    ) {
        let mut buffer = [0; 288];
        let mut batch = Batch::new(&mut buffer, 1);
        if batch.push_bytes(headers, payload) {
            let sizes = batch.sizes();
            // A queue pair counts its own.
            self.counters
                .add(Counter::PacketsSent, winverbs_roce::cm::is_management(headers).into());
            self.send(irql, to, &mut buffer, sizes);
        }
    }

    /// A packet that the network refuses counts as lost.
    #[inline]
    fn send(
        &self,
        irql: &Passive,
        (route, Carriage { to_winverbs, ip }): Target<'_, P>,
        buffer: &mut [u8],
        sizes: Sizes,
    ) {
        let (network, flow, segment) = (self.host.network(), &route.flow, sizes.segment_bytes);
        let result = match route.reach == Reach::AllByRawSocket && !to_winverbs {
            true => {
                network.send_raw(irql, (route, ip), sizes.seal_raw(P::crc32, flow, buffer), segment)
            }
            false => network.send(irql, (route, ip), sizes.seal(P::crc32, flow, buffer), segment),
        };
        if result.is_err() {
            self.counters.add(Counter::SendErrors, sizes.packets as u64);
        }
    }
}
