//! Streams in tokio's tasks.

use std::io::{self, ErrorKind};
use std::pin::pin;
use std::task::{Context, Waker};
use std::time::{Duration, Instant};

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use winverbs::{Provider, Stream, StreamListener};
use winverbs_scenarios::{WAIT, loopback, pattern};

use crate::{kind_of, pair, pair_with, small_buffers};

/// On one thread, so that a call which blocks would stop all the rest.
fn run<T>(future: impl Future<Output = io::Result<T>>) -> io::Result<T> {
    tokio::runtime::Builder::new_current_thread().build()?.block_on(future)
}

#[test]
fn tasks_on_one_thread_echo_more_than_the_buffers_hold() {
    let listener = StreamListener::bind_with(loopback(), &small_buffers()).unwrap();
    let address = listener.local_addr().unwrap();
    // A future that is dropped takes no stream with it.
    assert!(
        pin!(listener.accept_async()).poll(&mut Context::from_waker(Waker::noop())).is_pending()
    );
    run(async {
        tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept_async().await {
                let (mut reader, mut writer) = stream.into_split();
                tokio::spawn(async move { tokio::io::copy(&mut reader, &mut writer).await });
            }
        });
        let clients = Vec::from_iter((0..8).map(|number| {
            tokio::spawn(async move {
                let (mut reader, mut writer) = Stream::connect_async(address).await?.into_split();
                let length = 300_000 + number;
                let sent = tokio::spawn(async move {
                    writer.write_all(&pattern(length)).await?;
                    writer.shutdown().await
                });
                let mut received = Vec::new();
                reader.read_to_end(&mut received).await?;
                assert!(received == pattern(length));
                sent.await?
            })
        }));
        for client in clients {
            client.await??;
        }
        Ok(())
    })
    .unwrap();
}

#[test]
fn a_stream_that_a_task_drops_delivers_and_is_then_freed() {
    let provider = Provider::open().unwrap();
    let listener = StreamListener::bind(loopback()).unwrap();
    let options = winverbs::stream::StreamOptions::new().provider(&provider);
    let address = listener.local_addr().unwrap();
    let bytes = pattern(100_000);
    run(async { Stream::connect_async_with(address, &options).await?.write_all(&bytes).await })
        .unwrap();
    let (mut server, mut received) = (listener.accept().unwrap().0, Vec::new());
    io::Read::read_to_end(&mut server, &mut received).unwrap();
    assert!(received == bytes);

    // Giving a region's memory back takes a cancel.
    let start = Instant::now();
    while provider.call_counts().cancels < 2 {
        assert!(start.elapsed() < WAIT, "its two regions are still registered");
        std::thread::sleep(Duration::from_millis(1));
    }
}

#[test]
fn a_reset_wakes_a_task_that_reads_and_one_that_writes() {
    let (client, server) = pair_with(&small_buffers());
    let (mut reader, mut writer) = client.into_split();
    server.set_linger(Duration::ZERO);
    let kinds = run(async {
        let read = tokio::spawn(async move { reader.read(&mut [0]).await });
        let write = tokio::spawn(async move { writer.write_all(&[0; 10_000]).await });
        tokio::task::yield_now().await;
        drop(server);
        Ok([kind_of(read.await?), kind_of(write.await?)])
    });
    assert_eq!(kinds.unwrap(), [ErrorKind::ConnectionReset; 2]);
}

#[test]
fn a_task_is_refused_where_nothing_listens_and_can_go_on_with_a_blocking_stream() {
    let address = StreamListener::bind(loopback()).unwrap().local_addr().unwrap();
    assert_eq!(kind_of(run(Stream::connect_async(address))), ErrorKind::ConnectionRefused);
    let (mut client, mut server) = pair();
    io::Write::write_all(&mut client, &[7]).unwrap();
    assert_eq!(run(server.read_u8()).unwrap(), 7);
}
