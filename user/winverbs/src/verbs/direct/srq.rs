//! Posting to a device's shared receive queue.

use std::sync::Arc;

use winverbs_abi::Status;
use winverbs_abi::ring::ReceiveEntry;
use winverbs_locks::Mutex;
use winverbs_system::{SharedQueue, System};

use super::list::List;
use crate::host::session::Object;
use crate::memory::{Held, Source};
use crate::raw::{Header, Refusal};
use crate::verbs::entries::put_segments;
use crate::verbs::slots::SharedSlots;
use crate::{Error, Memory, PostError, ProtectionDomain, ReceiveWork, Result};

pub(in crate::verbs) struct Receives {
    object: Object,
    /// Dropped before the slots, as the device must let go of the posted memory first.
    pub(super) queue: Arc<SharedQueue>,
    slots: Mutex<SharedSlots>,
    max_segments: usize,
    pd: ProtectionDomain,
}

impl Receives {
    pub(in crate::verbs) fn new(
        system: &System,
        pd: &ProtectionDomain,
        depth: usize,
        max_segments: usize,
    ) -> Result<Self> {
        const ACTION: &str = "create a shared receive queue";
        let Object { session, handle } = pd.object();
        Error::check_limit(
            ACTION,
            "the count of segments",
            max_segments,
            session.limits.max_segments as usize,
        )?;
        let (handle, queue) = system
            .create_srq(*handle, depth, max_segments)
            .map_err(|why| Error::driver(ACTION, why))?;
        let mut slots = SharedSlots::default();
        slots.make_room(queue.depth() as usize);
        Ok(Self {
            object: session.own(handle),
            queue,
            slots: slots.into(),
            max_segments,
            pd: pd.clone(),
        })
    }

    pub(in crate::verbs) fn object(&self) -> &Object {
        &self.object
    }

    pub(in crate::verbs) fn pd(&self) -> &ProtectionDomain {
        &self.pd
    }

    pub(in crate::verbs) fn depth(&self) -> u32 {
        self.queue.depth()
    }

    pub(in crate::verbs) fn resize(&self, depth: usize) -> Result<()> {
        const ACTION: &str = "resize the shared receive queue";
        let mut slots = self.slots.lock();
        if depth.checked_next_power_of_two().is_some_and(|room| slots.outstanding() > room) {
            return Err(Error::driver(ACTION, Status::QUEUE_TOO_SMALL));
        }
        self.queue.resize(depth).map_err(|why| Error::driver(ACTION, why))?;
        slots.make_room(self.depth() as usize);
        Ok(())
    }

    pub(in crate::verbs) fn post<'a>(
        &self,
        work: ReceiveWork<'a>,
    ) -> Result<(), PostError<ReceiveWork<'a>>> {
        let (mut slots, mut list) = (self.slots.lock(), List::new(self.max_segments, 0));
        let written = match slots.outstanding() < self.depth() as usize {
            true => put_segments(&mut list, &self.pd, &work.memory, true),
            false => Err(Refusal::Full),
        };
        if let Err(refusal) = written {
            return Err(PostError::refused(refusal.error::<ReceiveEntry>(), work));
        }
        let ReceiveWork { id, memory: Memory(mut source) } = work;
        let held =
            if let Source::Held(held) = &mut source { std::mem::take(held) } else { Held::Nothing };
        let number = slots.insert(id, held);
        // SAFETY: the slot keeps the memory until the work has completed, or the queue has gone.
        unsafe { self.queue.post(self.mark() | number, list.segments()) }.map_err(|why| {
            if let (Source::Held(held), (_, kept)) = (&mut source, slots.remove(number)) {
                *held = kept;
            }
            PostError::refused(
                Error::driver(ReceiveEntry::ACTION, why),
                ReceiveWork { id, memory: Memory(source) },
            )
        })
    }

    /// The upper half of its receives' ids, whose top bit no address has. The lower half is a slot.
    fn mark(&self) -> u64 {
        (1 << 31 | self.object.handle.0) << 32
    }

    pub(super) fn has_posted(&self, id: u64) -> bool {
        id >> 32 << 32 == self.mark()
    }

    /// The program's id and the memory of a receive that has completed with this id.
    pub(super) fn take_back(&self, id: u64) -> (u64, Held) {
        self.slots.lock().remove(id - self.mark())
    }
}
