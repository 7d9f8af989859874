//! How threads and tasks wait for a socket.

use std::io;
use std::sync::{Arc, Weak};
use std::task::Waker;
use std::thread::Thread;
use std::time::Duration;

use winverbs_abi::ring::Arm;
use winverbs_locks::Mutex;

use crate::host::dispatcher::{Reactor, Trigger};
use crate::host::pending::Deadline;
use crate::{CompletionQueue, NotifyOn, Pending, Provider, Result};

/// A thread that sleeps until it is woken.
pub trait Sleeper: Send + Sync {
    /// It runs inside the driver, so it must neither block nor call the library.
    fn wake(&self);
}

/// Who is to be woken if a call finds that it would have to wait.
#[derive(Clone, Copy)]
pub enum Waiter<'a> {
    /// The caller will try again by itself.
    Nobody,
    /// It is woken at every change until the socket is told to `forget` it.
    Thread(&'a Arc<dyn Sleeper>),
    /// It is woken once, and takes the place of an earlier one of its direction.
    Reader(&'a Waker),
    /// The same for the other direction.
    Writer(&'a Waker),
}

/// Those who wait for one socket. It has a lock of its own, because completions take it.
pub(super) struct Waiters {
    registered: Mutex<Registered>,
    /// Runs the socket's reactor on the dispatcher's thread.
    pub(super) trigger: Trigger,
}

#[derive(Default)]
struct Registered {
    /// Weak, since a C thread can be cancelled in its sleep.
    threads: Vec<Weak<dyn Sleeper>>,
    tasks: [Option<Waker>; 2],
}

impl Waiters {
    pub(super) fn new(provider: &Provider, reactor: Weak<impl Reactor + 'static>) -> Arc<Self> {
        let trigger = provider.session.dispatcher.trigger(reactor);
        Arc::new(Self { registered: Mutex::default(), trigger })
    }

    pub(super) fn add(&self, waiter: Waiter<'_>) {
        let (direction, waker) = match waiter {
            Waiter::Nobody => return,
            Waiter::Reader(waker) => (0, waker.clone()),
            Waiter::Writer(waker) => (1, waker.clone()),
            Waiter::Thread(thread) => {
                self.remove(thread);
                return self.registered.lock().threads.push(Arc::downgrade(thread));
            }
        };
        let _earlier = self.registered.lock().tasks[direction].replace(waker);
    }

    pub(super) fn remove(&self, thread: &Arc<dyn Sleeper>) {
        let stays = |other: &Weak<_>| {
            other.strong_count() > 0 && !std::ptr::addr_eq(other.as_ptr(), Arc::as_ptr(thread))
        };
        self.registered.lock().threads.retain(stays);
    }

    /// Tells whether there were any.
    pub(super) fn wake_threads(&self) -> bool {
        let registered = self.registered.lock();
        registered.threads.iter().filter_map(Weak::upgrade).map(|it| it.wake()).count() > 0
    }

    /// For the reactor alone: a waker is the program's code.
    pub(super) fn wake_tasks(&self) {
        let tasks = std::mem::take(&mut self.registered.lock().tasks);
        tasks.into_iter().flatten().for_each(Waker::wake);
    }

    /// Has somebody look at the socket: the threads that wait, or else its reactor.
    pub(super) fn wake(&self) {
        if !self.wake_threads() || self.registered.lock().tasks.iter().any(Option::is_some) {
            self.trigger.fire();
        }
    }
}

/// The one notification of a completion queue, which all who wait share.
#[derive(Default)]
pub(super) struct Notification(Option<Pending<()>>);

impl Notification {
    /// Keeps it pending for solicited messages and failures, and with `is_awaited` for any
    /// completion. Poll afterwards.
    #[inline]
    pub(super) fn renew(
        &mut self,
        cq: &CompletionQueue,
        waiters: &Arc<Waiters>,
        is_awaited: bool,
    ) -> Result<()> {
        if self.0.as_ref().is_none_or(Pending::is_complete) {
            self.0.take().map(|ended| ended.wait(Duration::ZERO)).transpose()?;
            let (pending, waiters) = (cq.start_notify(NotifyOn::Solicited)?, waiters.clone());
            self.0.insert(pending.unless_out_of_room()?).on_end(move |_| waiters.wake());
        }
        if is_awaited {
            cq.arm(Arm::ANY);
        }
        Ok(())
    }
}

impl Sleeper for Thread {
    fn wake(&self) {
        self.unpark();
    }
}

/// Repeats `attempt` for as long as that is quicker than a sleep, and lends the thread to the driver.
#[inline]
pub fn spin<T>(
    provider: &Provider,
    timeout: Duration,
    mut attempt: impl FnMut() -> Option<T>,
) -> Option<T> {
    attempt().or_else(|| {
        Deadline::after(timeout).spin(|| {
            provider.session.host.progress(true);
            attempt()
        })
    })
}

/// Repeats `attempt` until it has a result, and sleeps in between. `forget` undoes its registration.
pub(super) fn sleep_until<T>(
    timeout: Duration,
    mut attempt: impl FnMut(Waiter<'_>) -> Option<io::Result<T>>,
    forget: impl FnOnce(&Arc<dyn Sleeper>),
) -> io::Result<T> {
    let deadline = Deadline::after(timeout);
    let thread: Arc<dyn Sleeper> = Arc::new(std::thread::current());
    let result = loop {
        match attempt(Waiter::Thread(&thread)) {
            Some(result) => break result,
            None if deadline.has_passed() => break Err(io::ErrorKind::TimedOut.into()),
            None => std::thread::park_timeout(deadline.remaining()),
        }
    };
    forget(&thread);
    result
}
