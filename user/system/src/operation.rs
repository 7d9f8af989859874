//! Ioctls in flight.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::Instant;

use winverbs_abi::Status;
use winverbs_locks::{Condvar, Mutex};

use crate::failure::{Failure, Result};

type Callback = Box<dyn FnOnce(Status) + Send>;

/// It ends once: by an event, or by a cancel.
pub struct Operation {
    status: AtomicU32,
    state: Mutex<State>,
    ended: Condvar,
    /// The pin that lasts for as long as this is pending.
    pub(crate) pin: Option<u64>,
}

#[derive(Default)]
struct State {
    output: Vec<u8>,
    detail: Option<Box<str>>,
    callbacks: Vec<Callback>,
}

impl Operation {
    pub(crate) fn new(pin: Option<u64>) -> Arc<Self> {
        let (status, state, ended) = (Status::PENDING.0.into(), Mutex::default(), Condvar::new());
        Arc::new(Self { status, state, ended, pin })
    }

    pub fn status(&self) -> Status {
        Status(self.status.load(Acquire))
    }

    /// More about its failure.
    pub fn detail(&self) -> Option<Box<str>> {
        self.state.lock().detail.clone()
    }

    pub fn read_output(&self, into: &mut [u8]) {
        into.iter_mut().zip(&self.state.lock().output).for_each(|(to, from)| *to = *from);
    }

    /// Until it has ended, or until the deadline.
    pub fn sleep(&self, deadline: Option<Instant>) {
        let mut state = self.state.lock();
        while self.is_pending() {
            match deadline {
                Some(end) if end <= Instant::now() => break,
                Some(end) => self.ended.wait_until(&mut state, end),
                None => self.ended.wait(&mut state),
            }
        }
    }

    /// `callback` may run under this crate's locks, so it must not call the host.
    pub fn on_completion(&self, callback: Callback) {
        let mut state = self.state.lock();
        if self.is_pending() {
            return state.callbacks.push(callback);
        }
        drop(state);
        callback(self.status());
    }

    fn is_pending(&self) -> bool {
        self.status() == Status::PENDING
    }

    /// Tells whether it was still pending.
    pub(crate) fn end(&self, result: Result<&[u8]>) -> bool {
        let mut state = self.state.lock();
        if !self.is_pending() {
            return false;
        }
        let status = result.as_ref().map_or_else(|failure| failure.status, |_| Status::SUCCESS);
        match result {
            Ok(output) => state.output = output.to_vec(),
            Err(failure) => state.detail = failure.detail,
        }
        self.status.store(status.0, Release);
        let callbacks = std::mem::take(&mut state.callbacks);
        drop(state);
        self.ended.notify_all();
        callbacks.into_iter().for_each(|callback| callback(status));
        true
    }
}

/// The operations that wait for one thing, oldest first. Dropping it cancels them.
#[derive(Default)]
pub(crate) struct Waiting(VecDeque<Arc<Operation>>);

impl Waiting {
    pub(crate) fn add(&mut self, operation: &Arc<Operation>) {
        // Cancelled ones stay until now. Sweeping only before it grows keeps adding cheap.
        if self.0.len() == self.0.capacity() {
            self.0.retain(|earlier| earlier.is_pending());
        }
        self.0.push_back(operation.clone());
    }

    pub(crate) fn is_empty(&self) -> bool {
        !self.0.iter().any(|operation| operation.is_pending())
    }

    pub(crate) fn end_all(&mut self, result: &Result<&[u8]>) {
        self.0.drain(..).for_each(|operation| _ = operation.end(result.clone()));
    }

    pub(crate) fn fail_all(&mut self, failure: impl Into<Failure>) {
        self.end_all(&Err(failure.into()));
    }

    /// Gives the output to the oldest alone, and tells whether there was one.
    pub(crate) fn end_oldest(&mut self, output: &[u8]) -> bool {
        std::iter::from_fn(|| self.0.pop_front()).any(|operation| operation.end(Ok(output)))
    }
}

impl Drop for Waiting {
    fn drop(&mut self) {
        self.fail_all(Status::CANCELLED);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_output_skips_a_cancelled_operation_and_goes_to_one_alone() {
        let (mut waiting, all) = (Waiting::default(), [(); 3].map(|()| Operation::new(None)));
        all.iter().for_each(|operation| waiting.add(operation));
        all[0].end(Err(Status::CANCELLED.into()));
        assert!(waiting.end_oldest(&[7]));
        let statuses = || all.each_ref().map(|operation| operation.status());
        assert_eq!(statuses(), [Status::CANCELLED, Status::SUCCESS, Status::PENDING]);
        drop(waiting);
        assert_eq!(statuses(), [Status::CANCELLED, Status::SUCCESS, Status::CANCELLED]);
    }
}
