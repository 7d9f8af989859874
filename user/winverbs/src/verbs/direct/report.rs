//! From a device's completion to the library's.

use std::sync::Arc;

use winverbs_abi::ring::{CompletionEntry, CompletionFlags, CompletionKind, WorkStatus};
use winverbs_system::{Polled, QueuePair};

use crate::Completion;

/// What a device does not report of all work.
#[derive(Clone, Copy, Default)]
pub(in crate::verbs) struct Note {
    pub(super) id: u64,
    pub(super) kind: u32,
    pub(super) length: u32,
}

/// A queue pair, as its completions name it.
pub(super) struct Reporter {
    pub(super) qp: Arc<QueuePair>,
    context: u64,
    known_flags: u32,
}

impl Reporter {
    pub(super) fn new(qp: &Arc<QueuePair>, context: u64) -> Self {
        Self { qp: qp.clone(), context, known_flags: Polled::flags_for(qp.kind) }
    }

    pub(super) fn describe(&self, polled: &Polled, note: Note, completion: &mut Completion) {
        match polled.has_succeeded() {
            true => self.describe_success(polled, note, completion),
            false => self.describe_failure(polled, note, completion),
        }
    }

    #[inline(always)]
    pub(super) fn describe_success(
        &self,
        polled: &Polled,
        Note { id, kind, length }: Note,
        completion: &mut Completion,
    ) {
        let (qp_context, qp_number) = (self.context, polled.qp_number());
        if kind < CompletionKind::Receive as u32 {
            completion.entry =
                CompletionEntry { id, kind, length, qp_number, qp_context, ..<_>::default() };
        } else {
            let placed = polled.describe_receive(self.known_flags, &mut completion.entry);
            (completion.entry.id, completion.entry.qp_context) = (id, qp_context);
            completion.memory.set_received(placed as usize);
        }
    }

    #[cold]
    fn describe_failure(
        &self,
        polled: &Polled,
        Note { id, kind, .. }: Note,
        completion: &mut Completion,
    ) {
        let mut flags = CompletionFlags::empty();
        flags.set(
            CompletionFlags::DISCONNECTED,
            self.qp.note_failure() && polled.status() == WorkStatus::Flushed,
        );
        completion.entry = CompletionEntry {
            id,
            kind,
            status: polled.status() as u32,
            flags: flags.bits(),
            qp_number: self.qp.number,
            qp_context: self.context,
            ..CompletionEntry::default()
        };
        completion.fit_buffers();
    }
}
