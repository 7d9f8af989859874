//! What an RDS node shares with its queue pairs: the protocol, which holds their work.

use winverbs_abi::{RdsReady, Status};
use winverbs_framework::heap::Map;
use winverbs_framework::{Lock, Platform, Shared};

use super::waiters::Waiters;
use crate::device::Devices;
use crate::device::timer::SharedTimer;
use crate::memory::piece::Piece;

pub(crate) struct RdsQueues<P: Platform> {
    /// Has the engine serve the node.
    pub(crate) timer: Shared<SharedTimer<P>>,
    pub(crate) state: Lock<P, RdsState<P>>,
}

pub(crate) struct RdsState<P: Platform> {
    pub(crate) protocol: winverbs_rds::Node<Piece<P>>,
    /// By port. Each request is tagged with its [`RdsReady`] bit.
    pub(crate) waiters: Map<u16, Shared<Waiters<P>>>,
    pub(crate) has_ended: bool,
}

impl<P: Platform> RdsQueues<P> {
    /// Applies a change under the lock. Then, unlocked, completes the waits that it has ended.
    /// This may run at any IRQL.
    pub(crate) fn change<T>(
        &self,
        devices: &Devices<P>,
        change: impl FnOnce(&mut RdsState<P>) -> T,
    ) -> T {
        let mut state = self.state.lock();
        let result = change(&mut state);
        if let Some(wait) = state.protocol.poll_service() {
            self.timer.set(devices, devices.host.now() + wait);
        }
        while let Some((id, ready)) = state.protocol.poll_woken() {
            let waiters = state.waiters.get(&id.port).cloned();
            // A flush must not take the loss of its messages for success.
            let ready = if state.has_ended { ready & RdsReady::Receive as u8 } else { ready };
            drop(state);
            if let Some(waiters) = waiters {
                wake(&waiters, ready);
            }
            state = self.state.lock();
        }
        result
    }
}

impl<P: Platform> RdsState<P> {
    pub(crate) fn check_running(&self) -> Result<(), Status> {
        if self.has_ended { Err(Status::DEVICE_REMOVED) } else { Ok(()) }
    }
}

pub(crate) fn wake<P: Platform>(waiters: &Waiters<P>, ready: u8) {
    waiters.queue.complete_each(Status::SUCCESS, |label| label.tag & u64::from(ready) != 0);
}
