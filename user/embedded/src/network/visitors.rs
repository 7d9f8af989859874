//! The streams that others have opened to this instance.

use std::io::ErrorKind;
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use super::news::News;
use super::peers::{Greeting, Inlet, has_ended, memory_flow};
use super::ring::Reader;
use super::steward::Entrance;
use crate::sys::{Listener, SharedMemory, Stream, Watched};

pub(super) struct Visitors {
    instance: u8,
    /// Absent where the system forbids streams.
    door: Option<Entrance>,
    all: Vec<Visitor>,
}

/// Closing its stream tells it that this instance has died.
struct Visitor {
    stream: Stream,
    errand: Errand,
}

enum Errand {
    Unknown,
    Sends(Arc<Inlet>),
    Asked { _answer: SharedMemory },
}

impl Visitors {
    pub(super) fn new(instance: u8, door: Option<Listener>) -> Self {
        Self { instance, door: door.map(Entrance::new), all: Vec::new() }
    }

    pub(super) fn watched(&self) -> impl Iterator<Item = Watched> {
        let door = self.door.as_ref().and_then(Entrance::watched);
        self.all.iter().map(|visitor| visitor.stream.watched()).chain(door)
    }

    pub(super) fn is_blocked(&self) -> bool {
        self.door.as_ref().is_some_and(|door| door.watched().is_none())
    }

    /// Returns the slots, as addresses, of those that it has turned out for a corrupt ring.
    pub(super) fn attend(
        &mut self,
        ready: &[Watched],
        news: &News,
        status: &dyn Fn() -> Vec<u8>,
    ) -> Vec<IpAddr> {
        let (known, mut corrupt, mut place) = (self.all.len(), Vec::new(), 0);
        let new = self.door.iter_mut().flat_map(|door| door.admit(known));
        self.all.extend(new.map(|stream| Visitor { stream, errand: Errand::Unknown }));
        self.all.retain_mut(|visitor| {
            place += 1;
            let has_spoken = place > known || ready.contains(&visitor.stream.watched());
            match &visitor.errand {
                Errand::Sends(inlet) if inlet.is_corrupt.load(SeqCst) => {
                    corrupt.push(inlet.flow.source);
                    false
                }
                _ if !has_spoken => true,
                Errand::Unknown => visitor.hear(self.instance, news, status).is_some(),
                _ if !has_ended(&visitor.stream) => true,
                Errand::Sends(inlet) => {
                    inlet.has_ended.store(true, SeqCst);
                    news.announce();
                    false
                }
                Errand::Asked { .. } => false,
            }
        });
        corrupt
    }
}

impl Visitor {
    /// `None` turns the visitor out.
    fn hear(&mut self, instance: u8, news: &News, status: &dyn Fn() -> Vec<u8>) -> Option<()> {
        let (note, ticket) = match self.stream.receive_note() {
            Err(error) if error.kind() == ErrorKind::WouldBlock => return Some(()),
            result => result.ok().filter(|_| self.stream.is_own_user())?,
        };
        self.errand = match Greeting::parse(note)? {
            Greeting::Ring { slot } => {
                let (reader, flow) = (Reader::open(&ticket?).ok()?, memory_flow(slot, instance, 0));
                let (has_ended, is_corrupt) = Default::default();
                let inlet = Arc::new(Inlet { reader, flow, has_ended, is_corrupt });
                news.add_inlet(inlet.clone());
                Errand::Sends(inlet)
            }
            Greeting::Question => {
                let status = status();
                let (answer, ticket) = SharedMemory::create(status.len().max(1)).ok()?;
                answer.span().copy_in(0, &status).ok()?;
                let note = Greeting::Answer { bytes: status.len().try_into().ok()? }.note();
                self.stream.send_note(note, Some(&ticket)).ok()?;
                Errand::Asked { _answer: answer }
            }
            Greeting::Answer { .. } => return None,
        };
        Some(())
    }
}
