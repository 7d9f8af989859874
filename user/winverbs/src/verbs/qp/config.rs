use crate::{CompletionQueue, QpKind, SharedReceiveQueue};

/// How to make a [`QueuePair`](crate::QueuePair). Depths are rounded up to a power of two, or to a
/// card's limit.
#[derive(Clone, Debug)]
#[must_use]
pub struct QpConfig<'a> {
    pub(crate) kind: QpKind,
    pub(in crate::verbs) send_cq: &'a CompletionQueue,
    pub(in crate::verbs) receive_cq: &'a CompletionQueue,
    pub(in crate::verbs) srq: Option<&'a SharedReceiveQueue>,
    pub(in crate::verbs) send_depth: usize,
    pub(in crate::verbs) receive_depth: usize,
    pub(in crate::verbs) max_send_segments: usize,
    pub(in crate::verbs) max_receive_segments: usize,
    pub(in crate::verbs) max_inline: usize,
    pub(in crate::verbs) context: u64,
    pub(in crate::verbs) posts_raw: bool,
}

impl<'a> QpConfig<'a> {
    /// A reliable connection whose sends and receives both complete on `cq`.
    pub fn new(cq: &'a CompletionQueue) -> Self {
        Self {
            kind: QpKind::Reliable,
            send_cq: cq,
            receive_cq: cq,
            srq: None,
            send_depth: 8,
            receive_depth: 8,
            max_send_segments: 1,
            max_receive_segments: 1,
            max_inline: 80,
            context: 0,
            posts_raw: false,
        }
    }

    /// Another transport.
    pub fn kind(self, kind: QpKind) -> Self {
        Self { kind, ..self }
    }

    /// Has receives complete on another queue.
    pub fn receive_cq(self, receive_cq: &'a CompletionQueue) -> Self {
        Self { receive_cq, ..self }
    }

    /// Takes receives from a shared queue of the same domain, and has none of its own.
    pub fn shared_receives(self, srq: &'a SharedReceiveQueue) -> Self {
        Self { srq: Some(srq), ..self }
    }

    /// Sends, writes and reads that can be posted and not yet polled. The default is 8.
    pub fn send_depth(self, send_depth: usize) -> Self {
        Self { send_depth, ..self }
    }

    /// Receives that can be posted and not yet polled. The default is 8.
    pub fn receive_depth(self, receive_depth: usize) -> Self {
        Self { receive_depth, ..self }
    }

    /// Pieces of memory in one send, write or read. The default is 1.
    pub fn max_send_segments(self, max_send_segments: usize) -> Self {
        Self { max_send_segments, ..self }
    }

    /// Pieces of memory in one receive. The default is 1.
    pub fn max_receive_segments(self, max_receive_segments: usize) -> Self {
        Self { max_receive_segments, ..self }
    }

    /// Bytes of [inline](crate::Memory::inline) data in one send or write. The default is 80.
    pub fn max_inline(self, max_inline: usize) -> Self {
        Self { max_inline, ..self }
    }

    /// A value for each [`Completion`](crate::Completion::qp_context) of the queue pair.
    pub fn context(self, context: u64) -> Self {
        Self { context, ..self }
    }

    /// Keeps no slots for the memory of work.
    ///
    /// # Safety
    /// Work must be posted only on the [raw rings](crate::QueuePair::raw), also to a shared queue.
    #[doc(hidden)]
    pub unsafe fn posts_raw(self) -> Self {
        Self { posts_raw: true, ..self }
    }
}
