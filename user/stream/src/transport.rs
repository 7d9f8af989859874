//! What a connection needs of its queue pair and its memory.

use crate::wire::Target;

/// Offsets and lengths are always within the sizes of the [`Config`](crate::Config).
pub trait Transport {
    /// Copies into the send buffer.
    fn copy_in(&mut self, offset: usize, from: &[u8]);

    /// Copies out of the region that the peer writes to.
    fn copy_out(&self, offset: usize, into: &mut [u8]);

    /// The send queue has room. A failure is reported later, as that of a completion would be.
    fn post(&mut self, work: Work<'_>);
}

/// An RDMA write.
#[derive(Clone, Copy, Debug)]
pub struct Work<'a> {
    pub payload: Payload<'a>,
    /// Only its address and key count.
    pub to: Target,
    pub immediate: Option<u32>,
    pub is_signalled: bool,
    /// The sender has no credit left, so the peer should look even if its program makes no call.
    pub is_solicited: bool,
}

#[derive(Clone, Copy, Debug)]
pub enum Payload<'a> {
    Inline(&'a [u8]),
    SendBuffer { offset: usize, length: usize },
}

impl Payload<'_> {
    pub(crate) fn length(&self) -> usize {
        match *self {
            Self::Inline(bytes) => bytes.len(),
            Self::SendBuffer { length, .. } => length,
        }
    }
}
