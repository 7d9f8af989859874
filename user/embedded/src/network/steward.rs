//! The streams between instances, and the thread that attends to them. No packet passes here.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use parking_lot::Mutex;
use winverbs_framework::network::Flow;

use super::local;
use super::news::PeerEvents;
use super::outside::OutsideAddress;
use super::peers::{OutboundRing, OutboundStream, has_ended};
use super::sockets::{Lease, Sockets};
use super::visitors::InboundStreams;
use super::wills::DisconnectOnExit;
use crate::sys::{self, Listener, Stream, Wakeup, Watched};

/// The wait before something that has failed is tried again doubles from the first to the second.
const RETRY_TIMES: (Duration, Duration) = (Duration::from_millis(1), Duration::from_secs(1));
/// A holder that is being killed closes its door and its port one after the other.
const ATTEMPTS_AT_A_HELD_PORT: u32 = 20;
const PAUSE_AT_A_HELD_PORT: Duration = Duration::from_millis(5);
/// Beyond this, streams wait at the door, so that no other user can take all our descriptors.
const MOST_STREAMS_PER_LISTENER: usize = 320;

pub(super) struct ControlThread {
    instance: u8,
    state: Mutex<State>,
    /// Held by the thread while it waits on streams, which must stay open meanwhile. It is taken
    /// after `state`.
    waiting: Mutex<()>,
    pub(super) wakeup: Wakeup,
    sockets: Arc<Sockets>,
    news: Arc<PeerEvents>,
}

#[derive(Default)]
struct State {
    peers: HashMap<u8, OutboundStream>,
    addresses: HashMap<SocketAddr, OutsideAddress>,
    rings_made: u16,
}

/// Keeps this instance at an outside address.
pub(super) struct AddressShare {
    /// Present until the drop.
    sender: Option<Arc<Lease>>,
    address: SocketAddr,
    steward: Arc<ControlThread>,
}

/// A listener, which is left alone for a while if it cannot admit those who wait.
pub(super) struct ControlListener {
    listener: Listener,
    is_blocked: bool,
}

impl ControlListener {
    pub(super) fn new(listener: Listener) -> Self {
        Self { listener, is_blocked: false }
    }

    pub(super) fn admit(&mut self, inside: usize) -> Vec<Stream> {
        let mut admitted = Vec::new();
        self.is_blocked = loop {
            match (inside + admitted.len() < MOST_STREAMS_PER_LISTENER)
                .then(|| self.listener.accept())
            {
                Some(Ok(stream)) => admitted.push(stream),
                Some(Err(error)) => break error.kind() != ErrorKind::WouldBlock,
                None => break true,
            }
        };
        admitted
    }

    pub(super) fn watched(&self) -> Option<Watched> {
        (!self.is_blocked).then(|| self.listener.watched())
    }
}

impl ControlThread {
    pub(super) fn new(
        instance: u8,
        sockets: Arc<Sockets>,
        news: Arc<PeerEvents>,
    ) -> io::Result<Arc<Self>> {
        let (state, waiting) = Default::default();
        Ok(Arc::new(Self { instance, state, waiting, wakeup: Wakeup::new()?, sockets, news }))
    }

    /// The way to the instance in a slot, whose death is watched for from now on.
    pub(super) fn reach(
        &self,
        slot: u8,
        shares_memory: bool,
    ) -> Option<(Flow, Option<Arc<OutboundRing>>)> {
        let state = &mut *self.state.lock();
        // The slot may have a new owner already.
        if state.peers.get(&slot).is_some_and(|peer| has_ended(&peer.stream)) {
            self.pause_thread();
            self.news.add_departures(state.peers.remove(&slot).map(OutboundStream::part));
        }
        let peer = match state.peers.entry(slot) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(place) => {
                state.rings_made = state.rings_made.wrapping_add(1);
                let peer = OutboundStream::meet(
                    self.instance,
                    slot,
                    shares_memory.then_some(state.rings_made),
                )?;
                self.wakeup.signal();
                place.insert(peer)
            }
        };
        Some((peer.flow, peer.ring.clone()))
    }

    /// `AddrInUse` means that some other program holds the port.
    pub(super) fn share(
        self: &Arc<Self>,
        address: SocketAddr,
        interface: u32,
    ) -> io::Result<AddressShare> {
        for _ in 1..ATTEMPTS_AT_A_HELD_PORT {
            match self.try_share(address, interface) {
                Err(error) if error.kind() == ErrorKind::AddrInUse => {
                    std::thread::sleep(PAUSE_AT_A_HELD_PORT)
                }
                result => return result,
            }
        }
        self.try_share(address, interface)
    }

    fn try_share(
        self: &Arc<Self>,
        address: SocketAddr,
        interface: u32,
    ) -> io::Result<AddressShare> {
        let mut state = self.state.lock();
        let outside = match state.addresses.entry(address) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(place) => {
                let outside =
                    place.insert(OutsideAddress::take(&self.sockets, address, interface)?);
                self.wakeup.signal();
                outside
            }
        };
        outside.users += 1;
        Ok(AddressShare { sender: Some(outside.sender.clone()), address, steward: self.clone() })
    }

    /// On return the thread waits on no stream, until the caller lets go of `state`.
    fn pause_thread(&self) {
        self.wakeup.signal();
        drop(self.waiting.lock());
    }

    /// The thread's body. `status` describes this instance to another of the same user.
    pub(super) fn run(
        &self,
        mut visitors: InboundStreams,
        is_stopping: &AtomicBool,
        status: &dyn Fn() -> Vec<u8>,
    ) {
        sys::prefer_prompt_wake_ups();
        let mut retry_time = None;
        while !is_stopping.load(SeqCst) {
            let ready = self.wait(&visitors, retry_time);
            // Before the deaths, so that the rings of the dead are read to their ends.
            let corrupt = visitors.attend(&ready, &self.news, status);
            let state = &mut *self.state.lock();
            let gone = state.peers.extract_if(|slot, peer| {
                corrupt.contains(&local::slot(*slot))
                    || (ready.contains(&peer.stream.watched()) && has_ended(&peer.stream))
            });
            self.news.add_departures(gone.map(|(_, peer)| peer.part()));
            let mut is_unsettled = visitors.is_blocked();
            for outside in state.addresses.values_mut() {
                is_unsettled |= outside.attend(&self.sockets, &ready);
            }
            let longer = retry_time.map_or(RETRY_TIMES.0, |time| RETRY_TIMES.1.min(time * 2));
            retry_time = is_unsettled.then_some(longer);
        }
    }

    fn wait(&self, visitors: &InboundStreams, timeout: Option<Duration>) -> Vec<Watched> {
        let state = self.state.lock();
        let peers = state.peers.values().map(|peer| peer.stream.watched());
        let mut all: Vec<_> =
            peers.chain(state.addresses.values().flat_map(OutsideAddress::watched)).collect();
        all.extend(visitors.watched().chain([self.wakeup.watched()]));
        let _waiting = self.waiting.lock();
        drop(state);
        let ready = sys::wait_for_any(&all, timeout);
        self.wakeup.clear();
        ready
    }
}

impl AddressShare {
    #[inline]
    pub(super) fn sender(&self) -> &Lease {
        self.sender.as_ref().expect("the share has not been dropped")
    }

    pub(super) fn bequeath(&self, connection: u32, will: Option<DisconnectOnExit>) {
        let mut state = self.steward.state.lock();
        if state
            .addresses
            .get_mut(&self.address)
            .is_some_and(|outside| outside.bequeath(connection, will))
        {
            self.steward.wakeup.signal();
        }
    }
}

impl Drop for AddressShare {
    fn drop(&mut self) {
        let mut state = self.steward.state.lock();
        self.sender = None;
        if let Entry::Occupied(mut outside) = state.addresses.entry(self.address) {
            outside.get_mut().users -= 1;
            if outside.get().users == 0 {
                self.steward.pause_thread();
                outside.remove();
            }
        }
    }
}
