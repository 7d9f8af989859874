//! A stream in two parts, for two threads or tasks.

use std::net::Shutdown;

use super::socket::{Stream, forward};

/// The reading half of a [`Stream`].
#[derive(Debug)]
pub struct ReadHalf(pub(super) Stream);

/// The writing half of a [`Stream`]. Dropping it shuts writing down, so the peer reads to the end.
#[derive(Debug)]
pub struct WriteHalf(pub(super) Stream);

impl Stream {
    /// Two halves that can go to different threads or tasks. The stream closes when both are dropped.
    pub fn into_split(self) -> (ReadHalf, WriteHalf) {
        (ReadHalf(Self(self.0.clone())), WriteHalf(self))
    }
}

/// For its addresses and timeouts.
impl AsRef<Stream> for ReadHalf {
    fn as_ref(&self) -> &Stream {
        &self.0
    }
}

/// For its addresses and timeouts.
impl AsRef<Stream> for WriteHalf {
    fn as_ref(&self) -> &Stream {
        &self.0
    }
}

forward!(Read for ReadHalf, |it| &it.0);
forward!(Write for WriteHalf, |it| &it.0);

impl Drop for WriteHalf {
    fn drop(&mut self) {
        // It fails only if the stream has ended already.
        let _ = self.0.shutdown(Shutdown::Write);
    }
}
