//! Registered memory, and the work requests that name it.

mod buffer;
mod region;
mod registered;
pub(crate) mod work;

use winverbs_abi::ring::Segment;

pub use buffer::Buffer;
pub use region::{Region, RemoteMemory, Slice};
pub(crate) use registered::{REGISTER, Registered};

/// The local side of some work. It is made from a [`Buffer`], a [`Slice`], or a `Vec` of either
/// for scatter/gather; the default is no memory at all.
#[derive(Debug, Default)]
pub struct Memory<'a>(pub(crate) Source<'a>);

#[derive(Debug)]
pub(crate) enum Source<'a> {
    Held(Held),
    Inline(&'a [u8]),
    Raw(&'a [Segment]),
}

/// What a queue keeps alive until the work has completed.
#[derive(Debug, Default)]
pub(crate) enum Held {
    #[default]
    Nothing,
    Buffer(Buffer),
    Slice(Slice),
    Buffers(Vec<Buffer>),
    Slices(Vec<Slice>),
}

impl<'a> Memory<'a> {
    /// Bytes that posting copies, so they need no registration. For sends and writes of up to the
    /// queue pair's [`max_inline`](crate::QpConfig::max_inline).
    pub fn inline(data: &'a [u8]) -> Self {
        Self(Source::Inline(data))
    }

    /// The buffers in it.
    pub fn into_buffers(self) -> Vec<Buffer> {
        self.into_held().into_buffers()
    }

    #[inline]
    pub(crate) fn into_held(self) -> Held {
        match self.0 {
            Source::Held(held) => held,
            Source::Inline(_) | Source::Raw(_) => Held::Nothing,
        }
    }
}

impl Default for Source<'_> {
    fn default() -> Self {
        Self::Held(Held::Nothing)
    }
}

macro_rules! memory_from {
    ($($variant:ident: $type:ty),*) => {$(
        impl From<$type> for Memory<'_> {
            fn from(memory: $type) -> Self {
                Self(Source::Held(Held::$variant(memory)))
            }
        }
    )*};
}

memory_from!(Buffer: Buffer, Slice: Slice, Buffers: Vec<Buffer>, Slices: Vec<Slice>);

impl Held {
    /// Much work holds nothing, and dropping that would still be a call.
    #[inline]
    pub(crate) fn clear(&mut self) {
        if !self.is_nothing() {
            *self = Self::Nothing;
        }
    }

    #[inline(always)]
    pub(crate) fn is_nothing(&self) -> bool {
        matches!(self, Self::Nothing)
    }

    pub(crate) fn into_buffers(self) -> Vec<Buffer> {
        match self {
            Self::Buffer(buffer) => vec![buffer],
            Self::Buffers(buffers) => buffers,
            _ => Vec::new(),
        }
    }

    /// Each piece with its length. A receive may use a buffer's whole capacity.
    #[inline(always)]
    pub(crate) fn pieces(
        &self,
        for_receive: bool,
    ) -> impl ExactSizeIterator<Item = (&Slice, usize)> {
        let (buffers, slices): (&[Buffer], &[Slice]) = match self {
            Self::Nothing => (&[], &[]),
            Self::Buffer(buffer) => (std::slice::from_ref(buffer), &[]),
            Self::Slice(slice) => (&[], std::slice::from_ref(slice)),
            Self::Buffers(buffers) => (buffers, &[]),
            Self::Slices(slices) => (&[], slices),
        };
        let count = buffers.len() + slices.len();
        let piece = move |position: usize| match buffers.get(position) {
            Some(buffer @ Buffer { whole, length }) => {
                (whole, if for_receive { buffer.capacity() } else { *length })
            }
            None => (&slices[position], slices[position].length),
        };
        (0..count).map(piece)
    }

    /// Gives each buffer the length of its share of a message.
    #[inline(always)]
    pub(crate) fn set_received(&mut self, bytes: usize) {
        #[inline(never)]
        fn share_out(held: &mut Held, mut bytes: usize) {
            let Held::Buffers(buffers) = held else { return };
            for buffer in buffers {
                buffer.length = bytes.min(buffer.capacity());
                bytes -= buffer.length;
            }
        }
        match self {
            Self::Buffer(buffer) => buffer.length = bytes.min(buffer.capacity()),
            other => share_out(other, bytes),
        }
    }
}
