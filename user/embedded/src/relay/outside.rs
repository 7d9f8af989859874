//! One outside address, as one instance sees it.
//!
//! One instance [holds](super::holder) its RoCE port, and relays for the others. They keep a stream to
//! it, and race for its place when that ends or its heartbeat does. Each sends for itself.

use std::collections::HashMap;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;

use winverbs_framework::network::{Flow, Reach, on_interface};
use winverbs_roce::wire::Batch;
use winverbs_roce::{UDP_PORT, cm};

use super::holder::{self, Holder};
use super::relayed::{Key, RelayKeys};
use super::sharer::{DisconnectOnExit, HEARTBEAT, Notice, Sharer};
use crate::link::sockets::{Lease, Purpose, Sockets};
use crate::rendezvous::ControlListener;
use crate::sys::{self, Sharing, Watched, crc32};

pub(crate) struct OutsideAddress {
    /// With RoCE's port.
    address: SocketAddr,
    interface: u32,
    pub(crate) users: usize,
    /// The RoCE port if this instance was the first to bind it, which suits stateful firewalls.
    pub(crate) sender: Arc<Lease>,
    holder: Option<Holder>,
    /// The first keeps this instance's disconnect requests.
    sharers: Vec<Sharer>,
    disconnects: HashMap<u32, DisconnectOnExit>,
    /// Until it is known, nothing that is relayed to this instance counts.
    key: Option<Key>,
    keys: Arc<RelayKeys>,
    /// Between the heartbeats that the last holder sent here.
    beats: u16,
    /// When to look for the next holder, after the last has gone.
    join_at: Option<Instant>,
}

/// One that runs is enough to replace a stopped holder, and each heartbeat wakes a process. So the
/// first eight get all of them, the next eight every second, the next sixteen every fourth, and so on.
fn beats_between(place: usize) -> u16 {
    (place / 8 + 1).next_power_of_two() as u16
}

impl OutsideAddress {
    /// The error is that of [`holder::find`].
    pub(crate) fn take(
        sockets: &Arc<Sockets>,
        keys: Arc<RelayKeys>,
        address: SocketAddr,
        interface: u32,
    ) -> io::Result<Self> {
        let mut sharers = Vec::new();
        let holder = holder::find(sockets, address, &mut sharers)?;
        let any_port = Purpose::Bound(on_interface(address.ip(), 0, interface), Sharing::Exclusive);
        let sender =
            match holder.as_ref().filter(|it| it.is_original).and_then(|it| it.port.clone()) {
                Some(port) => port,
                None => sockets.lease(any_port)?.into(),
            };
        let disconnects = HashMap::new();
        let mut outside = Self {
            address,
            interface,
            users: 0,
            sender,
            holder: None,
            sharers,
            disconnects,
            key: None,
            keys,
            beats: 1,
            join_at: None,
        };
        holder.into_iter().for_each(|holder| outside.begin_holding(holder));
        Ok(outside)
    }

    /// Whether what arrives for this instance reaches it.
    pub(crate) fn is_open(&self) -> bool {
        self.key.is_some()
    }

    /// Tells whether the control thread has to send the rest.
    pub(crate) fn set_disconnect(
        &mut self,
        connection: u32,
        disconnect: Option<DisconnectOnExit>,
    ) -> bool {
        let earlier = match disconnect {
            Some(disconnect) => self.disconnects.insert(connection, disconnect),
            None => self.disconnects.remove(&connection),
        };
        let keeper = self.sharers.first_mut().filter(|_| earlier.or(disconnect).is_some());
        keeper.is_some_and(|keeper| {
            keeper.note_change(connection);
            !keeper.flush(&self.disconnects)
        })
    }

    pub(crate) fn watched(&self) -> impl Iterator<Item = Watched> {
        let listener = self.holder.as_ref().and_then(|holder| holder.listener.as_ref()?.watched());
        self.sharers.iter().map(|sharer| sharer.stream.watched()).chain(listener)
    }

    /// When it must be served again. An instance that is alone on the address never must.
    pub(crate) fn due(&self) -> Option<Instant> {
        match &self.holder {
            Some(holder) => holder
                .attract_at
                .into_iter()
                .chain(self.sharers.first().map(|_| holder.heartbeat_at))
                .min(),
            None => {
                self.silent_at().or(self.join_at).filter(|time| Instant::now() < *time + HEARTBEAT)
            }
        }
    }

    /// When all holders will have been silent for too long.
    fn silent_at(&self) -> Option<Instant> {
        self.sharers.iter().filter_map(|sharer| Some(sharer.as_holder?.1)).max()
    }

    /// Tells whether something has failed, and must be tried again soon.
    pub(crate) fn serve(&mut self, sockets: &Arc<Sockets>, ready: &[Watched]) -> bool {
        let (keeper, mut notices) =
            (self.sharers.first().map(|sharer| sharer.stream.watched()), Vec::new());
        // The time comes first and a holder is always read, as this process may be stopped at any point.
        let now = Instant::now();
        let has_gone = |one: &mut Sharer| {
            (one.as_holder.is_some() || ready.contains(&one.stream.watched()))
                && !one.receive(&mut notices)
        };
        let gone: Vec<_> = self.sharers.extract_if(.., has_gone).collect();
        notices.into_iter().for_each(|notice| self.take_notice(notice));
        let mut has_failed = false;
        if self.holder.is_none() && self.time_to_find(now) <= now {
            let known = self.sharers.len();
            let found = holder::find(sockets, self.address, &mut self.sharers);
            self.sharers[known..]
                .iter_mut()
                .for_each(|holder| holder.expect_beat_within(self.beats));
            self.join_at = self.join_at.filter(|_| found.is_err());
            has_failed = found.is_err();
            found.into_iter().flatten().for_each(|holder| self.begin_holding(holder));
        }
        has_failed |= self.hold(sockets, now, !gone.is_empty());
        // After the race for the port, so that the answers find it open.
        gone.iter()
            .flat_map(|sharer| sharer.disconnects.values())
            .for_each(|it| self.send_disconnect(it));
        if let Some(first) =
            self.sharers.first_mut().filter(|first| Some(first.stream.watched()) != keeper)
        {
            self.disconnects.keys().for_each(|connection| first.note_change(*connection));
        }
        self.sharers
            .iter_mut()
            .fold(has_failed, |any, sharer| !sharer.flush(&self.disconnects) | any)
    }

    /// Hundreds that came at once would starve the next holder, and then take it for stopped.
    fn time_to_find(&mut self, now: Instant) -> Instant {
        let spread = || now + HEARTBEAT * (sys::random() % u64::from(self.beats)) as u32;
        self.silent_at().unwrap_or_else(|| *self.join_at.get_or_insert_with(spread))
    }

    fn take_notice(&mut self, notice: Notice) {
        match notice {
            Notice::Holding(_, key, beats) if self.holder.is_none() => {
                (self.beats, self.join_at) = (beats.max(1), None);
                if self.key != Some(key) {
                    self.set_key(key);
                }
            }
            Notice::Replaced if self.holder.take().is_some() => {
                self.sharers.iter_mut().for_each(|sharer| sharer.tell(Notice::Resigned));
            }
            _ => {}
        }
    }

    fn begin_holding(&mut self, holder: Holder) {
        self.holder = Some(holder);
        self.set_key(
            self.key.unwrap_or_else(|| zerocopy::transmute!([sys::random(), sys::random()])),
        );
        let silent = self.sharers.iter_mut().filter(|sharer| sharer.as_holder.is_some());
        silent.for_each(|sharer| sharer.tell(Notice::Replaced));
    }

    /// The holder's part. Tells whether its listener is blocked.
    fn hold(&mut self, sockets: &Arc<Sockets>, now: Instant, has_departure: bool) -> bool {
        let (Some(holder), Some(key)) = (&mut self.holder, self.key) else { return false };
        if holder.attract_at.is_some_and(|time| time <= now) {
            // After a failure it is due again.
            let _ = holder.attract(sockets, self.address);
        }
        if has_departure {
            holder.note_departure();
        }
        let told = self.sharers.len();
        let new = holder.listener.iter_mut().flat_map(|listener| listener.admit(told, 0));
        self.sharers.extend(
            new.filter(|stream| stream.is_own_user()).map(|stream| Sharer::new(stream, None)),
        );
        let is_beat = holder.heartbeat_at <= now;
        if is_beat {
            (holder.heartbeat_at, holder.beats) = (now + HEARTBEAT, holder.beats.wrapping_add(1));
        }
        for (place, sharer) in self.sharers.iter_mut().enumerate() {
            let beats = beats_between(place);
            if place >= told || (is_beat && holder.beats % beats == 0) {
                sharer.tell(Notice::Holding(holder.number, key, beats));
            }
        }
        holder.listener.as_ref().map(ControlListener::watched) == Some(None)
    }

    fn set_key(&mut self, key: Key) {
        self.key = Some(key);
        self.keys.set(self.address.ip(), self.key);
    }

    /// For an exit at which the driver cannot be called.
    pub(crate) fn send_own_disconnects(&self) {
        self.disconnects.values().for_each(|disconnect| self.send_disconnect(disconnect));
    }

    /// It is sent once: its owner is dead, so nobody repeats it or learns of a failure.
    fn send_disconnect(&self, disconnect: &DisconnectOnExit) {
        let (udp, mut buffer) = (self.sender.udp(), [0; 512]);
        let flow = Flow {
            source: self.address.ip(),
            destination: disconnect.peer,
            source_port: udp.address().port(),
            destination_port: UDP_PORT,
        };
        let mut batch = Batch::new(&mut buffer, 1);
        batch.push_bytes(&cm::headers(disconnect.pkey), &disconnect.message);
        let (sizes, to) = (batch.sizes(), on_interface(disconnect.peer, UDP_PORT, self.interface));
        let _ = match udp.reach() {
            Reach::AllByRawSocket => udp.send_raw(
                (&flow, <_>::default()),
                sizes.seal_raw(crc32, &flow, &mut buffer),
                sizes.bytes,
            ),
            _ => udp.send((to, <_>::default()), sizes.seal(crc32, &flow, &mut buffer), sizes.bytes),
        };
    }
}

impl Drop for OutsideAddress {
    fn drop(&mut self) {
        self.keys.set(self.address.ip(), None);
    }
}
