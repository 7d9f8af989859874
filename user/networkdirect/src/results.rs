//! The results in a completion queue, and which of them the program has been notified of.

use std::collections::VecDeque;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use winverbs::raw::{self, CompletionRing};
use winverbs::{CompletionKind, NotifyOn, WorkStatus};
use winverbs_abi::ring::CompletionEntry;
use winverbs_locks::Mutex;

use crate::spi::{RequestType, WorkResult};
use crate::status::Status;

pub(crate) struct Results {
    pub(crate) cq: winverbs::CompletionQueue,
    state: Mutex<State>,
    has_saved: AtomicBool,
}

#[derive(Default)]
struct State {
    /// Taken from the ring, where a queue pair's destruction would have withdrawn them.
    saved: VecDeque<WorkResult>,
    /// How many of those, from the oldest, the program has been notified of.
    saved_and_notified: usize,
    /// The ring's index up to which it has been.
    notified_until: u32,
}

impl Results {
    pub(crate) fn new(cq: winverbs::CompletionQueue) -> Self {
        Self { cq, state: Mutex::default(), has_saved: false.into() }
    }

    #[inline(always)]
    fn ring(&self) -> &CompletionRing<impl Sized + use<>> {
        // SAFETY: all of this crate's queue pairs post on raw rings.
        unsafe { self.cq.raw() }
    }

    #[inline(always)]
    fn is_empty(&self) -> bool {
        self.ring().is_empty() && !self.has_saved.load(SeqCst)
    }

    /// Lends the thread to the driver if there is nothing to take.
    #[inline(always)]
    pub(crate) fn is_still_empty(&self) -> bool {
        self.is_empty() && {
            self.ring().progress();
            self.is_empty()
        }
    }

    /// Whether it has overflowed or failed, and has nothing left in its ring.
    pub(crate) fn has_stopped(&self) -> bool {
        self.ring().check().is_err()
    }

    /// Gives up to `most` results to `put`, each with its position, and returns their count.
    #[inline(always)]
    pub(crate) fn take(&self, most: usize, mut put: impl FnMut(usize, WorkResult)) -> usize {
        if self.is_still_empty() {
            return 0;
        }
        let mut state = self.state.lock();
        let saved = state.saved.len().min(most);
        if saved > 0 {
            state.saved.drain(..saved).enumerate().for_each(|(at, result)| put(at, result));
            state.saved_and_notified = state.saved_and_notified.saturating_sub(saved);
            self.has_saved.store(!state.saved.is_empty(), SeqCst);
        }
        let each = |at, entry: &_, (_, context, _): (&_, _, _)| {
            put(saved + at, result_of(entry, context));
        };
        saved + self.ring().take(most - saved, each)
    }

    /// Moves all results out of the ring, so that they outlive their queue pairs.
    pub(crate) fn save(&self) {
        let State { saved, saved_and_notified, notified_until } = &mut *self.state.lock();
        self.has_saved.store(true, SeqCst);
        let (has_news, end) = self.ring().peek(*notified_until, |_| true);
        let is_all_notified = !has_news && *saved_and_notified == saved.len();
        self.ring().take(usize::MAX, |_, entry, (_, context, _)| {
            saved.push_back(result_of(entry, context));
        });
        // More may have come since the look.
        if is_all_notified && self.ring().peek(end, |_| true).1 == end {
            *saved_and_notified = saved.len();
        }
        self.has_saved.store(!saved.is_empty(), SeqCst);
    }

    /// Whether a result that has ended no notification yet would end this one. If so, all results
    /// count as notified. The ring does not show which receives were solicited, so each may be.
    pub(crate) fn take_news(&self, on: NotifyOn) -> bool {
        let ends = |is_receive: bool, has_failed: bool| match on {
            NotifyOn::Completion => true,
            NotifyOn::Solicited => is_receive || has_failed,
            _ => false,
        };
        let mut state = self.state.lock();
        let (in_ring, end) = self.ring().peek(state.notified_until, |entry| {
            ends(entry.kind >= CompletionKind::Receive as u32, entry.status != 0)
        });
        let mut saved = state.saved.range(state.saved_and_notified..);
        let has_news = in_ring
            || saved.any(|it| ends(it.request_type == RequestType::Receive, it.status.is_err()));
        if has_news {
            (state.notified_until, state.saved_and_notified) = (end, state.saved.len());
        }
        has_news
    }
}

#[inline(always)]
fn result_of(entry: &CompletionEntry, queue_pair_context: u64) -> WorkResult {
    let request_type = match CompletionKind::from_code(entry.kind) {
        Some(CompletionKind::Send) => RequestType::Send,
        Some(CompletionKind::Write) => RequestType::Write,
        Some(CompletionKind::Read) => RequestType::Read,
        Some(CompletionKind::BindWindow) => RequestType::Bind,
        Some(CompletionKind::LocalInvalidate) => RequestType::Invalidate,
        _ => RequestType::Receive,
    };
    let (status, bytes_transferred) = match entry.status == WorkStatus::Success as u32 {
        true => (Status::SUCCESS, entry.length),
        false => (failure_of(entry, request_type), 0),
    };
    WorkResult {
        status: status.into(),
        bytes_transferred,
        queue_pair_context: queue_pair_context as usize,
        request_context: entry.id as usize,
        request_type,
    }
}

/// Logs the cause too. Where the documentation allows two values, Microsoft's tests decide.
#[cold]
fn failure_of(entry: &CompletionEntry, request: RequestType) -> Status {
    use WorkStatus::*;
    match (raw::failure(entry).work_status(), request) {
        (Some(Flushed), _) => Status::CANCELED,
        (Some(LocalLength), RequestType::Receive) => Status::BUFFER_OVERFLOW,
        (Some(LocalLength), _) | (Some(RemoteInvalidRequest), RequestType::Send) => {
            Status::DATA_OVERRUN
        }
        (Some(LocalProtection | RemoteAccess), _) => Status::ACCESS_VIOLATION,
        (Some(LocalOperation | WindowBind), _) => Status::INVALID_DEVICE_REQUEST,
        (Some(RetryExceeded | RnrRetryExceeded), _) => Status::IO_TIMEOUT,
        (Some(RemoteInvalidRequest | RemoteOperation | BadResponse), _) => Status::REMOTE_ERROR,
        _ => Status::INTERNAL_ERROR,
    }
}
