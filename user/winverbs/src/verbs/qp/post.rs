//! Posting to a queue pair.

use super::{Form, QueuePair};
use crate::{PostError, ReceiveWork, SendWork};

#[expect(clippy::result_large_err, reason = "refused work comes back without an allocation")]
impl QueuePair {
    /// Posts to the send queue. The queue pair must have reached "ready to send", or have failed.
    #[inline(always)]
    pub fn post_send<'a>(&self, work: SendWork<'a>) -> Result<(), PostError<SendWork<'a>>> {
        match &self.queues {
            Form::Rings(queues) => queues.post_sends(&self.pd, [work]),
            #[cfg(all(feature = "system", target_os = "linux"))]
            Form::Direct(queues) => queues.post_one(&self.pd, work),
        }
    }

    /// Posts a list, which lets small messages share a system call. It stops at the first that
    /// is refused; pass `&mut iterator` to keep the rest. Other threads that post to the send
    /// queue wait while the iterator runs.
    ///
    /// A card may refuse work that the library has found no fault with. Up to 15 later pieces, which
    /// have been taken from the iterator by then, are dropped.
    #[inline]
    pub fn post_sends<'a>(
        &self,
        works: impl IntoIterator<Item = SendWork<'a>>,
    ) -> Result<(), PostError<SendWork<'a>>> {
        match &self.queues {
            Form::Rings(queues) => queues.post_sends(&self.pd, works),
            #[cfg(all(feature = "system", target_os = "linux"))]
            Form::Direct(queues) => queues.post_list(&self.pd, works),
        }
    }

    /// Posts a receive. The queue pair must have left the reset state.
    #[inline(always)]
    pub fn post_receive<'a>(
        &self,
        work: ReceiveWork<'a>,
    ) -> Result<(), PostError<ReceiveWork<'a>>> {
        match &self.queues {
            Form::Rings(queues) => queues.post_receives(&self.pd, [work]),
            #[cfg(all(feature = "system", target_os = "linux"))]
            Form::Direct(queues) => queues.post_one(&self.pd, work),
        }
    }

    /// Posts a list of receives, as [`post_sends`](Self::post_sends) does sends.
    #[inline]
    pub fn post_receives<'a>(
        &self,
        works: impl IntoIterator<Item = ReceiveWork<'a>>,
    ) -> Result<(), PostError<ReceiveWork<'a>>> {
        match &self.queues {
            Form::Rings(queues) => queues.post_receives(&self.pd, works),
            #[cfg(all(feature = "system", target_os = "linux"))]
            Form::Direct(queues) => queues.post_list(&self.pd, works),
        }
    }
}
