//! `Stream` and `StreamListener`.

mod blocking;
mod endings;
mod tasks;

use std::io::{self, ErrorKind};

use winverbs::stream::StreamOptions;
use winverbs::{Stream, StreamListener};
use winverbs_scenarios::{WAIT, loopback};

/// A client and its server, which fail where they would hang.
fn pair_with(options: &StreamOptions) -> (Stream, Stream) {
    let listener = StreamListener::bind_with(loopback(), options).unwrap();
    let client = Stream::connect_with(listener.local_addr().unwrap(), options, WAIT).unwrap();
    let (server, _) = listener.accept_timeout(WAIT).unwrap();
    for stream in [&client, &server] {
        stream.set_read_timeout(Some(WAIT)).and(stream.set_write_timeout(Some(WAIT))).unwrap();
    }
    (client, server)
}

fn pair() -> (Stream, Stream) {
    pair_with(&StreamOptions::new())
}

fn small_buffers() -> StreamOptions {
    StreamOptions::new().send_buffer(4096).receive_buffer(4096)
}

#[track_caller]
fn kind_of<T: std::fmt::Debug>(result: io::Result<T>) -> ErrorKind {
    result.unwrap_err().kind()
}
