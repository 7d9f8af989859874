//! Posting to a shared ring.

use std::sync::Arc;

use winverbs_abi::ring::ReceiveEntry;
use winverbs_locks::Mutex;

use crate::host::session::Object;
use crate::raw::SharedRing;
use crate::verbs::entries::put_segments;
use crate::verbs::slots::SharedSlots;
use crate::{PostError, ProtectionDomain, ReceiveWork, Result};

#[derive(Clone)]
pub(in crate::verbs) struct Receives {
    /// Dropped first: the driver must let go of the posted memory before the slots do.
    pub(in crate::verbs) ring: Arc<SharedRing>,
    pub(super) slots: Arc<Mutex<SharedSlots>>,
}

impl Receives {
    pub(in crate::verbs) fn new(
        pd: &ProtectionDomain,
        depth: usize,
        segments: usize,
    ) -> Result<Self> {
        let new =
            Self { ring: Arc::new(SharedRing::new(pd, depth, segments)?), slots: Arc::default() };
        new.slots.lock().make_room(depth.next_power_of_two());
        Ok(new)
    }

    pub(in crate::verbs) fn object(&self) -> &Object {
        &self.ring.object
    }

    pub(in crate::verbs) fn pd(&self) -> &ProtectionDomain {
        &self.ring.pd
    }

    pub(in crate::verbs) fn depth(&self) -> u32 {
        self.ring.ring.lock().depth()
    }

    pub(in crate::verbs) fn resize(&self, depth: usize) -> Result<()> {
        self.ring.resize(depth)?;
        self.slots.lock().make_room(depth.next_power_of_two());
        Ok(())
    }

    pub(in crate::verbs) fn post<'a>(
        &self,
        work: ReceiveWork<'a>,
    ) -> Result<(), PostError<ReceiveWork<'a>>> {
        self.ring.post(|ring| {
            // SAFETY: `post` holds the ring's lock.
            let written = unsafe { ring.next_entry() }.and_then(|mut entry| {
                Ok((put_segments(&mut entry, self.pd(), &work.memory, true)?, entry))
            });
            let (count, entry) = match written {
                Ok(written) => written,
                Err(refusal) => {
                    return Err(PostError::refused(refusal.error::<ReceiveEntry>(), work));
                }
            };
            let id = self.slots.lock().insert(work.id, work.memory.into_held());
            // SAFETY: the slot keeps the memory until the work has completed.
            unsafe { entry.commit(&ReceiveEntry { id, count, reserved: 0 }) };
            Ok(())
        })
    }
}
