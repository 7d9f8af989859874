//! Threads for the driver's work queues, as the system's work items are in the kernel.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread::JoinHandle;

use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::sys;

type Job = Box<dyn FnOnce() + Send>;

/// Starts threads as they are needed, up to one for each processor.
pub(crate) struct Workers {
    state: Mutex<State>,
    has_job: Condvar,
    /// The length of `jobs`, for pollers to read without the lock.
    waiting_jobs: AtomicUsize,
    max_threads: usize,
}

#[derive(Default)]
struct State {
    jobs: VecDeque<Job>,
    threads: Vec<JoinHandle<()>>,
    busy_threads: usize,
    is_stopping: bool,
}

impl Workers {
    pub(crate) fn new(max_threads: usize) -> Arc<Self> {
        let (state, has_job, waiting_jobs) = Default::default();
        Arc::new(Self { state, has_job, waiting_jobs, max_threads })
    }

    /// Starts the first thread, so that no job depends on a later start succeeding.
    pub(crate) fn start(self: &Arc<Self>) -> io::Result<()> {
        self.add_thread(&mut self.state.lock())
    }

    /// The job waits for a [`wake`](Self::wake) or a [`help`](Self::help).
    pub(crate) fn push(&self, job: Job) {
        let mut state = self.state.lock();
        state.jobs.push_back(job);
        self.waiting_jobs.store(state.jobs.len(), SeqCst);
    }

    /// Finds a thread for each job that waits.
    pub(crate) fn wake(self: &Arc<Self>) {
        if self.waiting_jobs.load(SeqCst) == 0 {
            return;
        }
        let mut state = self.state.lock();
        let wanted = (state.busy_threads + state.jobs.len()).min(self.max_threads);
        while !state.is_stopping && state.threads.len() < wanted {
            if self.add_thread(&mut state).is_err() {
                break;
            }
        }
        let jobs = state.jobs.len();
        drop(state);
        for _ in 0..jobs {
            self.has_job.notify_one();
        }
    }

    /// Runs one waiting job on this thread, and tells whether there was one.
    #[inline]
    pub(crate) fn help(&self) -> bool {
        let job = (self.waiting_jobs.load(SeqCst) != 0).then(|| self.pop(&mut self.state.lock()));
        job.flatten().map(|job| job()).is_some()
    }

    /// Returns when every job has run.
    pub(crate) fn stop(&self) {
        let mut state = self.state.lock();
        state.is_stopping = true;
        let threads = std::mem::take(&mut state.threads);
        drop(state);
        self.has_job.notify_all();
        threads.into_iter().for_each(join_unless_current);
    }

    fn pop(&self, state: &mut State) -> Option<Job> {
        let job = state.jobs.pop_front();
        self.waiting_jobs.store(state.jobs.len(), SeqCst);
        job
    }

    fn add_thread(self: &Arc<Self>, state: &mut State) -> io::Result<()> {
        let workers = self.clone();
        state.threads.push(sys::spawn("winverbs-worker", move || workers.serve())?);
        Ok(())
    }

    fn serve(&self) {
        let mut state = self.state.lock();
        loop {
            if let Some(job) = self.pop(&mut state) {
                state.busy_threads += 1;
                MutexGuard::unlocked(&mut state, job);
                state.busy_threads -= 1;
            } else if state.is_stopping {
                return;
            } else {
                self.has_job.wait(&mut state);
            }
        }
    }
}

/// The last file may be dropped by something that a completion runs on one of our own threads.
pub(crate) fn join_unless_current(thread: JoinHandle<()>) {
    if thread.thread().id() != std::thread::current().id() {
        // A panic on that thread has been printed already.
        let _ = thread.join();
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;
    use std::time::Duration;

    use super::*;

    #[test]
    fn two_jobs_run_at_once_on_two_threads() {
        let workers = Workers::new(2);
        workers.start().unwrap();
        let (report, reports) = mpsc::channel();
        let ((to_first, first), (to_second, second)) = (mpsc::channel(), mpsc::channel());
        for (other, own) in [(to_second, first), (to_first, second)] {
            let report = report.clone();
            workers.push(Box::new(move || {
                other.send(()).unwrap();
                report.send(own.recv_timeout(Duration::from_secs(30))).unwrap();
            }));
            workers.wake();
        }
        workers.stop();
        assert_eq!(reports.try_iter().collect::<Vec<_>>(), [Ok(()), Ok(())]);
    }
}
