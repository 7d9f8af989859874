//! Applying a plan to what an instance receives.

use std::collections::BTreeMap;

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use winverbs_locks::Mutex;

use winverbs_abi::IpFields;
use winverbs_framework::network::{Arrival, Flow, PacingMessage};

use super::{Dice, Mishap, Plan};

/// What is delayed beyond this is lost, as in a router's queue.
const MAX_HELD_BYTES: usize = 64 << 20;
const ENTRY_BYTES: usize = 128;
const RELEASES_AT_ONCE: usize = 256;

pub(crate) struct Injector {
    /// There is a plan, or something is still held from one.
    is_active: AtomicBool,
    state: Mutex<State>,
}

struct State {
    dice: Dice,
    has_plan: bool,
    /// By when each is due, and then by arrival.
    held: BTreeMap<(Instant, u64), Held>,
    held_bytes: usize,
    arrivals: u64,
    /// The packets that have met a mishap, under all plans.
    struck: u64,
}

enum Held {
    Packet { flow: Flow, ip: IpFields, bytes: Vec<u8>, is_shared: bool },
    Departure(Flow),
}

impl Injector {
    pub(crate) fn new(plan: Plan) -> Self {
        let has_plan = plan.does_anything();
        let (held, held_bytes, arrivals, struck) = Default::default();
        let state = State { dice: Dice::new(plan), has_plan, held, held_bytes, arrivals, struck };
        Self { is_active: has_plan.into(), state: Mutex::new(state) }
    }

    /// Mends the connections that the plan before has broken.
    pub(crate) fn set(&self, plan: Plan) {
        let mut state = self.state.lock();
        (state.dice, state.has_plan) = (Dice::new(plan), plan.does_anything());
        self.is_active.store(true, Relaxed);
    }

    pub(crate) fn struck(&self) -> u64 {
        self.state.lock().struck
    }

    #[inline]
    pub(crate) fn is_active(&self) -> bool {
        self.is_active.load(Relaxed)
    }

    /// How long until something that is held is due.
    pub(crate) fn until_due(&self) -> Option<Duration> {
        let due = self.is_active().then(|| self.state.lock().next_due())??;
        Some(due.saturating_duration_since(Instant::now()))
    }

    /// Passes on what `receive` finds, as the plan has it. `reschedule` is called if the next
    /// release has become earlier.
    #[cold]
    pub(crate) fn filter(
        &self,
        receive: impl FnOnce(&mut dyn FnMut(Arrival<'_>)) -> bool,
        reschedule: impl FnOnce(),
        deliver: &mut dyn FnMut(Arrival<'_>),
    ) -> bool {
        let was_due = self.state.lock().next_due();
        let mut worked = receive(&mut |arrival| match arrival {
            Arrival::Undelivered { .. } | Arrival::Receipt { .. } => deliver(arrival),
            // They are no packets. Without them a broken connection would look like a stopped peer.
            Arrival::Datagrams { bytes, .. } if PacingMessage::parse(bytes.into()).is_some() => {
                deliver(arrival)
            }
            Arrival::Shared { batch, .. } if PacingMessage::parse(batch).is_some() => {
                deliver(arrival)
            }
            arrival => self.state.lock().take(&arrival),
        });
        // The lock is not held during a delivery, which may run the application's wakers.
        for _ in 0..RELEASES_AT_ONCE {
            let Some(held) = self.state.lock().release() else { break };
            held.deliver(deliver);
            worked = true;
        }
        let state = self.state.lock();
        self.is_active.store(state.has_plan || !state.held.is_empty(), Relaxed);
        if state.next_due().is_some_and(|due| was_due.is_none_or(|earlier| due < earlier)) {
            reschedule();
        }
        worked
    }
}

impl State {
    fn next_due(&self) -> Option<Instant> {
        self.held.first_key_value().map(|((due, _), _)| *due)
    }

    fn take(&mut self, arrival: &Arrival<'_>) {
        match *arrival {
            Arrival::Datagrams { flow, ip, bytes, segment_bytes } => {
                bytes
                    .chunks(segment_bytes.max(1))
                    .for_each(|one| self.throw((flow, ip), one, false));
            }
            Arrival::Shared { flow, batch, segment_bytes } => {
                let mut bytes = vec![0; batch.length()];
                batch.copy_out(0, &mut bytes).expect("the lengths are equal");
                bytes
                    .chunks(segment_bytes.max(1))
                    .for_each(|one| self.throw((*flow, IpFields::DEFAULT), one, true));
            }
            // It says that all before it has arrived.
            Arrival::Departed { flow } => {
                let last = self.held.last_key_value().map(|((due, _), _)| *due);
                self.hold(last.unwrap_or_else(Instant::now), Held::Departure(flow));
            }
            Arrival::Undelivered { .. } | Arrival::Receipt { .. } => {}
        }
    }

    fn throw(&mut self, (flow, ip): (Flow, IpFields), packet: &[u8], is_shared: bool) {
        let (mut bytes, mut due, mut copies) =
            (packet.to_vec(), Instant::now() + self.dice.delay(), 1);
        match self.dice.throw(packet).inspect(|_| self.struck += 1) {
            Some(Mishap::Lost) => copies = 0,
            // No ICRC would drop it.
            Some(Mishap::Corrupted(_)) if flow.is_in_memory() => copies = 0,
            Some(Mishap::Corrupted(bit)) => bytes[bit / 8 % packet.len()] ^= 1 << (bit % 8),
            Some(Mishap::Duplicated) => copies = 2,
            Some(Mishap::Late(lag)) => due += lag,
            None => {}
        }
        for bytes in
            std::iter::repeat_n(bytes, if self.held_bytes < MAX_HELD_BYTES { copies } else { 0 })
        {
            self.hold(due, Held::Packet { flow, ip, bytes, is_shared });
        }
    }

    fn hold(&mut self, due: Instant, held: Held) {
        (self.arrivals, self.held_bytes) = (self.arrivals + 1, self.held_bytes + held.bytes());
        self.held.insert((due, self.arrivals), held);
    }

    fn release(&mut self) -> Option<Held> {
        let held =
            self.held.first_entry().filter(|entry| entry.key().0 <= Instant::now())?.remove();
        self.held_bytes -= held.bytes();
        Some(held)
    }
}

impl Held {
    fn bytes(&self) -> usize {
        ENTRY_BYTES + if let Self::Packet { bytes, .. } = self { bytes.len() } else { 0 }
    }

    fn deliver(self, deliver: &mut dyn FnMut(Arrival<'_>)) {
        match self {
            Self::Departure(flow) => deliver(Arrival::Departed { flow }),
            Self::Packet { flow, ip, bytes, is_shared: false } => {
                deliver(Arrival::Datagrams { flow, ip, bytes: &bytes, segment_bytes: bytes.len() });
            }
            Self::Packet { flow, bytes, is_shared: true, .. } => {
                deliver(Arrival::Shared {
                    flow: &flow,
                    batch: bytes.as_slice().into(),
                    segment_bytes: bytes.len(),
                });
            }
        }
    }
}
