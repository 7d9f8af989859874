//! HTTP over RDMA, with `hyper`. It serves three requests of its own, or with an address, anyone's.
//!
//! ```sh
//! cargo run -p winverbs --features http-example --example http_server -- 127.0.0.1:8080
//! ```

use std::convert::Infallible;
use std::io::{self, Read, Write};

use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Request, Response};
use hyper_util::rt::TokioIo;
use winverbs::{Stream, StreamListener};

async fn answer(request: Request<Incoming>) -> Result<Response<String>, Infallible> {
    Ok(Response::new(format!("{} over RDMA\n", request.uri().path())))
}

async fn serve(listener: StreamListener) -> io::Result<()> {
    loop {
        let (stream, peer) = listener.accept_async().await?;
        let connection =
            http1::Builder::new().serve_connection(TokioIo::new(stream), service_fn(answer));
        tokio::spawn(async move {
            if let Err(error) = connection.await {
                eprintln!("{peer}: {error}");
            }
        });
    }
}

fn main() -> io::Result<()> {
    let runtime = tokio::runtime::Runtime::new()?;
    if let Some(address) = std::env::args().nth(1) {
        let listener = StreamListener::bind(address)?;
        println!("listening on {}", listener.local_addr()?);
        return runtime.block_on(serve(listener));
    }

    let listener = StreamListener::bind("127.0.0.1:0")?;
    let address = listener.local_addr()?;
    runtime.spawn(serve(listener));
    for path in ["/one", "/two", "/three"] {
        let (mut stream, mut response) = (Stream::connect(address)?, String::new());
        write!(stream, "GET {path} HTTP/1.1\r\nHost: example\r\nConnection: close\r\n\r\n")?;
        stream.read_to_string(&mut response)?;
        let (head, body) = response.split_once("\r\n\r\n").unwrap_or_default();
        print!("{}: {body}", head.lines().next().unwrap_or_default());
    }
    Ok(())
}
