//! tokio's traits. They need no runtime of tokio's: the library's own thread wakes the tasks.

use std::io::{self, IoSlice, IoSliceMut};
use std::net::Shutdown;
use std::pin::Pin;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use winverbs_stream::Source;

use super::connection::Connection;
use super::halves::{ReadHalf, WriteHalf};
use super::socket::Stream;
use super::waiting::Waiter;

type Polled<T> = Poll<io::Result<T>>;

impl Stream {
    fn poll<T>(&self, call: impl FnOnce(&Connection) -> Option<io::Result<T>>) -> Polled<T> {
        self.0.is_in_task.store(true, Relaxed);
        call(&self.0.connection).map_or(Poll::Pending, Poll::Ready)
    }
}

impl AsyncRead for Stream {
    fn poll_read(
        self: Pin<&mut Self>,
        task: &mut Context<'_>,
        into: &mut ReadBuf<'_>,
    ) -> Polled<()> {
        self.poll(|connection| {
            let waiter = Waiter::Reader(task.waker());
            // The buffer may be large and uninitialised, so only what will be filled is cleared.
            let room = match into.remaining() {
                0 => 0,
                room => match connection.available(waiter)? {
                    Ok(available) => available.min(room),
                    Err(error) => return Some(Err(error)),
                },
            };
            let slices = &mut [IoSliceMut::new(into.initialize_unfilled_to(room))];
            Some(connection.read(slices, waiter)?.map(|length| into.advance(length)))
        })
    }
}

impl AsyncWrite for Stream {
    fn poll_write(self: Pin<&mut Self>, task: &mut Context<'_>, bytes: &[u8]) -> Polled<usize> {
        self.poll_write_vectored(task, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        task: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Polled<usize> {
        self.poll(|it| it.write(&mut Source::gather(slices), Waiter::Writer(task.waker())))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Polled<()> {
        Poll::Ready(Ok(()))
    }

    /// Shuts writing down, and is ready once the peer's machine has all that was written.
    fn poll_shutdown(self: Pin<&mut Self>, task: &mut Context<'_>) -> Polled<()> {
        self.poll(|connection| match connection.shut_down(Shutdown::Write) {
            Ok(()) => connection.delivered(Waiter::Writer(task.waker())),
            failure => Some(failure),
        })
    }
}

impl AsyncRead for ReadHalf {
    fn poll_read(
        self: Pin<&mut Self>,
        task: &mut Context<'_>,
        into: &mut ReadBuf<'_>,
    ) -> Polled<()> {
        Pin::new(&mut self.get_mut().0).poll_read(task, into)
    }
}

impl AsyncWrite for WriteHalf {
    fn poll_write(self: Pin<&mut Self>, task: &mut Context<'_>, bytes: &[u8]) -> Polled<usize> {
        Pin::new(&mut self.get_mut().0).poll_write(task, bytes)
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        task: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Polled<usize> {
        Pin::new(&mut self.get_mut().0).poll_write_vectored(task, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.0.is_write_vectored()
    }

    fn poll_flush(self: Pin<&mut Self>, task: &mut Context<'_>) -> Polled<()> {
        Pin::new(&mut self.get_mut().0).poll_flush(task)
    }

    fn poll_shutdown(self: Pin<&mut Self>, task: &mut Context<'_>) -> Polled<()> {
        Pin::new(&mut self.get_mut().0).poll_shutdown(task)
    }
}
