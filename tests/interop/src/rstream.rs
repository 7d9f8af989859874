//! The other end of `rstream -T v -I ITERATIONS -C COUNT -S SIZE`, on a [`Stream`].
//!
//! The client sends first and the server answers: 16 bytes, and then in each iteration `COUNT` times
//! `SIZE`. Each byte of a direction is one more than the last.

use std::io::{Read, Write};

use winverbs::{Stream, StreamListener};

use crate::Outcome;
use crate::peer::WAIT;

pub(crate) fn serve(address: &str, sizes: [usize; 3]) -> Outcome {
    let listener = StreamListener::bind(address)?;
    println!("listening on {}", listener.local_addr()?);
    exchange(listener.accept_timeout(WAIT)?.0, sizes, false)
}

pub(crate) fn join(address: &str, sizes: [usize; 3]) -> Outcome {
    exchange(Stream::connect(address)?, sizes, true)
}

fn exchange(mut stream: Stream, [iterations, count, size]: [usize; 3], is_client: bool) -> Outcome {
    stream.set_read_timeout(Some(WAIT))?;
    let mut done = 0;
    for length in [16].into_iter().chain(std::iter::repeat_n(count * size, iterations)) {
        let bytes: Vec<u8> = (done..done + length).map(|index| index as u8).collect();
        let mut received = vec![0; length];
        for is_sending in [is_client, !is_client] {
            match is_sending {
                true => bytes.chunks(size).try_for_each(|chunk| stream.write_all(chunk))?,
                false => stream.read_exact(&mut received)?,
            }
        }
        if received != bytes {
            return Err(format!("the {length} bytes from {done} on are wrong").into());
        }
        done += length;
    }
    // Linux closes the stream next, which must show as its end.
    if stream.read(&mut [0])? == 0 { Ok(()) } else { Err("there are too many bytes".into()) }
}
