//! The queue of a channel, and those who post to it.
//!
//! Locks are taken in this order: a source, a mailbox, a tally. An event counts as handed out
//! from the moment that it leaves the queue, under the queue's lock. So whoever has closed a
//! source finds each of its events either withdrawn or counted.

use std::collections::VecDeque;
use std::fmt::Display;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use crate::host::dispatcher::Bell;
use crate::log::{self, Level};
use crate::signal::Signal;

/// A wait that lasts this long is probably a forgotten acknowledgement.
const SUSPICIOUS_WAIT: Duration = Duration::from_secs(2);

pub(super) struct Mailbox<E> {
    state: Mutex<State<E>>,
    changed: Condvar,
    pub(super) signal: Signal,
    /// Wakes the channel's tasks.
    bell: Bell,
}

struct State<E> {
    queue: VecDeque<Letter<E>>,
    is_shut_down: bool,
    has_waiting_task: bool,
}

/// A queued event. It is made, or else dropped, with no lock held.
pub(crate) struct Letter<E> {
    tally: Arc<Tally>,
    tag: u64,
    make: Box<dyn FnOnce(Receipt) -> E + Send>,
}

/// The channel has been shut down.
pub(super) struct ShutDown;

/// What a reader does if there is no event.
#[derive(Clone, Copy)]
pub(super) enum Otherwise {
    Return,
    HaveTasksWoken,
    SleepUntil(Option<Instant>),
}

impl<E> Mailbox<E> {
    pub(super) fn new(signal: Signal, bell: Bell) -> Self {
        let state = State { queue: VecDeque::new(), is_shut_down: false, has_waiting_task: false };
        Self { state: Mutex::new(state), changed: Condvar::new(), signal, bell }
    }

    pub(super) fn take(&self, otherwise: Otherwise) -> Result<Option<E>, ShutDown> {
        let mut state = self.state.lock();
        let is_idle = |state: &mut State<E>| state.queue.is_empty() && !state.is_shut_down;
        match otherwise {
            Otherwise::Return => {}
            Otherwise::HaveTasksWoken => state.has_waiting_task |= is_idle(&mut state),
            Otherwise::SleepUntil(None) => self.changed.wait_while(&mut state, is_idle),
            Otherwise::SleepUntil(Some(end)) => {
                self.changed.wait_while_until(&mut state, is_idle, end);
            }
        }
        if state.is_shut_down {
            return Err(ShutDown);
        }
        let Some(Letter { tally, make, .. }) = state.queue.pop_front() else { return Ok(None) };
        let receipt = tally.issue();
        self.signal.set(!state.queue.is_empty());
        drop(state);
        Ok(Some(make(receipt)))
    }

    pub(super) fn shut_down(&self) {
        self.change(|state| state.is_shut_down = true);
    }

    fn change<T>(&self, change: impl FnOnce(&mut State<E>) -> T) -> T {
        let mut state = self.state.lock();
        let result = change(&mut state);
        let is_ready = !state.queue.is_empty() || state.is_shut_down;
        self.signal.set(is_ready);
        let wakes_tasks = is_ready && std::mem::take(&mut state.has_waiting_task);
        drop(state);
        if is_ready {
            self.changed.notify_all();
        }
        if wakes_tasks {
            self.bell.ring();
        }
        result
    }

    fn withdraw(&self, is_wanted: impl Fn(&Letter<E>) -> bool) -> VecDeque<Letter<E>> {
        self.change(|state| {
            if !state.queue.iter().any(&is_wanted) {
                return VecDeque::new();
            }
            let withdrawn;
            (withdrawn, state.queue) =
                std::mem::take(&mut state.queue).into_iter().partition(&is_wanted);
            withdrawn
        })
    }
}

/// One object's way into a mailbox.
pub(crate) struct Source<E> {
    /// Absent once closed.
    mailbox: Mutex<Option<Arc<Mailbox<E>>>>,
    pub(crate) tally: Arc<Tally>,
}

impl<E> Source<E> {
    pub(super) fn new(mailbox: &Arc<Mailbox<E>>) -> Self {
        Self { mailbox: Mutex::new(Some(mailbox.clone())), tally: Arc::default() }
    }

    /// It may be called inside a completion, provided that `make` owns no object.
    pub(crate) fn post(&self, tag: u64, make: impl FnOnce(Receipt) -> E + Send + 'static) {
        if let Some(mailbox) = &*self.mailbox.lock() {
            let letter = Letter { tally: self.tally.clone(), tag, make: Box::new(make) };
            mailbox.change(|state| state.queue.push_back(letter));
        }
    }

    /// Takes back its queued events with this tag.
    pub(crate) fn withdraw(&self, tag: u64) -> Option<VecDeque<Letter<E>>> {
        let mailbox = self.mailbox.lock();
        Some(mailbox.as_ref()?.withdraw(|letter| self.owns(letter) && letter.tag == tag))
    }

    /// Takes back its queued events, and posts no more.
    pub(crate) fn close(&self) -> Option<VecDeque<Letter<E>>> {
        let mut mailbox = self.mailbox.lock();
        Some(mailbox.take()?.withdraw(|letter| self.owns(letter)))
    }

    pub(super) fn move_to(&self, new: &Arc<Mailbox<E>>) {
        if let Some(old) = self.mailbox.lock().as_mut().filter(|old| !Arc::ptr_eq(old, new)) {
            let letters = old.withdraw(|letter| self.owns(letter));
            new.change(|state| state.queue.extend(letters));
            *old = new.clone();
        }
    }

    fn owns(&self, letter: &Letter<E>) -> bool {
        Arc::ptr_eq(&letter.tally, &self.tally)
    }
}

/// Counts a source's events that have been handed out and not acknowledged.
#[derive(Default)]
pub(crate) struct Tally {
    count: Mutex<usize>,
    settled: Condvar,
}

/// Acknowledges one event when dropped.
pub(crate) struct Receipt(Option<Arc<Tally>>);

impl Tally {
    fn issue(self: Arc<Self>) -> Receipt {
        *self.count.lock() += 1;
        Receipt(Some(self))
    }

    pub(super) fn acknowledge(&self, events: usize) {
        let mut count = self.count.lock();
        *count = count.saturating_sub(events);
        if *count == 0 {
            self.settled.notify_all();
        }
    }

    pub(crate) fn wait(&self, name: &dyn Display) {
        let warn_at = Instant::now() + SUSPICIOUS_WAIT;
        for (level, end) in [(Level::Debug, Some(warn_at)), (Level::Warn, None)] {
            let events = *self.count.lock();
            if events == 0 {
                return;
            }
            log::write(
                level,
                format_args!("waiting for {events} event(s) of {name} to be acknowledged"),
            );
            let (mut count, is_owed) = (self.count.lock(), |count: &mut usize| *count > 0);
            match end {
                Some(end) => drop(self.settled.wait_while_until(&mut count, is_owed, end)),
                None => self.settled.wait_while(&mut count, is_owed),
            }
        }
    }
}

impl Receipt {
    pub(super) fn keep(mut self) {
        self.0 = None;
    }
}

impl Drop for Receipt {
    fn drop(&mut self) {
        if let Some(tally) = &self.0 {
            tally.acknowledge(1);
        }
    }
}
