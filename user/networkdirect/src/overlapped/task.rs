//! Futures that run to their end with no executor: the library's event thread wakes them, and waking
//! one polls it.
//!
//! A task's lock comes before every other. So nothing may start or cancel a task while it holds the
//! state of an object, and no future may own an object whose drop cancels tasks.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll, Wake, Waker};

use winverbs_locks::Mutex;

use crate::status::{Result, Status};

pub(crate) struct Task {
    running: Mutex<Option<Running>>,
    has_ended: AtomicBool,
}

struct Running {
    future: Pin<Box<dyn Future<Output = Result> + Send>>,
    report: Box<dyn FnOnce(Status) + Send>,
}

impl Task {
    pub(crate) fn new(
        future: impl Future<Output = Result> + Send + 'static,
        report: impl FnOnce(Status) + Send + 'static,
    ) -> Arc<Self> {
        let running = Running { future: Box::pin(future), report: Box::new(report) };
        Arc::new(Self { running: Mutex::new(Some(running)), has_ended: false.into() })
    }

    /// Reports under the lock, so that a cancel returns only once the end has been reported.
    fn poll(self: &Arc<Self>, if_unfinished: Option<Status>) {
        let (mut running, waker) = (self.running.lock(), Waker::from(self.clone()));
        let status = running.as_mut().and_then(|running| {
            match running.future.as_mut().poll(&mut Context::from_waker(&waker)) {
                Poll::Ready(result) => Some(Status::of(result)),
                Poll::Pending => if_unfinished,
            }
        });
        if let Some(status) = status
            && let Some(Running { future, report }) = running.take()
        {
            // Dropping it cancels what it waits for, which the program may count on once it is told.
            drop(future);
            report(status);
            self.has_ended.store(true, Relaxed);
        }
    }
}

impl Wake for Task {
    fn wake(self: Arc<Self>) {
        self.poll(None);
    }
}

/// Tasks that are cancelled together, oldest first.
#[derive(Default)]
pub(crate) struct Tasks(Mutex<Vec<Arc<Task>>>);

impl Tasks {
    /// Runs a future that nobody waits for or cancels.
    pub(crate) fn detach(future: impl Future<Output = Result> + Send + 'static) {
        Task::new(future, drop).wake();
    }

    pub(super) fn add(&self, task: &Arc<Task>) {
        let mut tasks = self.0.lock();
        tasks.retain(|task| !task.has_ended.load(Relaxed));
        tasks.push(task.clone());
    }

    /// A task whose work is done already reports its own result.
    pub(crate) fn cancel(&self) {
        // They stay listed, so that a cancel on another thread waits for them too.
        let tasks = self.0.lock().clone();
        tasks.iter().for_each(|task| task.poll(Some(Status::CANCELED)));
    }
}
