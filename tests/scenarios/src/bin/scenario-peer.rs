//! `scenario-peer MODE ADDRESS` prints where it listens, and echoes the messages of each client.
//!
//! | Mode | |
//! |---|---|
//! | `echo` | Serves until its standard input closes |
//! | `local` | The same, for this machine only |
//! | `exit` | Exits, dropping nothing, on receiving the message `exit` |
//! | `share` | Only binds, with `reuse_address` |
//! | `rds` | Echoes on an RDS socket instead, with the cookie of 8 bytes that can be written |
//! | `stream-sink` | Reads one stream to its end, and fails unless that has brought the pattern |
//! | `stream-drop`, `stream-forget` | Connects instead, writes the pattern, treats the stream so, and exits |
//!
//! On Linux the messages `ask the others`, `have children` and `scribble` have it do that first.
//!
//! On Windows, `scenario-peer kill ID` kills a process so that Wine closes its sockets.

use std::io::Read;
use std::time::Duration;

use winverbs::{
    BindOptions, Completion, ListenOptions, Listener, Memory, Provider, Result, SendWork,
};
use winverbs_scenarios::{PARAMS, Side, WAIT};

fn main() {
    let arguments: Vec<String> = std::env::args().collect();
    #[cfg(all(windows, target_arch = "x86_64"))]
    if arguments[1] == "kill" {
        return winverbs_scenarios::wine::kill(arguments[2].parse().unwrap());
    }
    let (mode, address) = (arguments[1].as_str(), arguments[2].parse().unwrap());
    if mode == "rds" {
        return println!("{}", echo_rds(address).unwrap_err());
    }
    if let Some(role) = mode.strip_prefix("stream-") {
        return move_a_stream(role, address).unwrap();
    }
    if mode == "share" {
        return println!("{}", share(address).unwrap_err());
    }
    let listen = || -> Result<Listener> {
        let endpoint = Provider::open()?.create_endpoint()?;
        endpoint.bind(address)?;
        endpoint.listen(&ListenOptions::new().local_only(mode == "local"))
    };
    let listener = match listen() {
        Ok(listener) => listener,
        Err(error) => return println!("{error}"),
    };
    println!("{}", listener.local_address());
    exit_when_input_ends();
    let may_exit = mode == "exit";
    loop {
        let side = Side::new(listener.next_request(Duration::MAX).unwrap());
        std::thread::spawn(move || echo(&side, may_exit));
    }
}

fn exit_when_input_ends() {
    std::thread::spawn(|| {
        let _ = std::io::stdin().read(&mut [0]);
        std::process::exit(0)
    });
}

fn share(address: std::net::SocketAddr) -> Result<()> {
    let endpoint = Provider::open()?.create_endpoint()?;
    endpoint.set_options(&BindOptions::new().reuse_address(true))?;
    endpoint.bind(address)?;
    println!("{}", endpoint.local_address()?);
    exit_when_input_ends();
    loop {
        std::thread::park();
    }
}

fn echo_rds(address: std::net::SocketAddr) -> Result<()> {
    use winverbs::rds::{Event, Message, Socket};
    let socket = Socket::bind(&Provider::open()?, address)?;
    let memory = socket.create_region(8)?.slice(0, 8)?;
    let (lent, mut buffer) = (socket.register(memory, winverbs::Access::REMOTE_WRITE)?, [0; 64]);
    println!("{}", socket.local_address());
    exit_when_input_ends();
    loop {
        if let Event::Message(got) = socket.receive(&mut buffer, Duration::MAX)? {
            let echo = Message::new(&buffer[..got.length]).cookie(lent.cookie());
            socket.send(&echo, got.source, WAIT)?;
        }
    }
}

fn move_a_stream(role: &str, address: std::net::SocketAddr) -> std::io::Result<()> {
    let bytes = winverbs_scenarios::pattern(100_000);
    if role == "sink" {
        let (listener, mut received) = (winverbs::StreamListener::bind(address)?, Vec::new());
        println!("{}", listener.local_addr()?);
        listener.accept_timeout(WAIT)?.0.read_to_end(&mut received)?;
        assert!(received == bytes, "{} bytes have come", received.len());
        return Ok(());
    }
    let mut stream = winverbs::Stream::connect(address)?;
    println!("{}", stream.local_addr()?);
    std::io::Write::write_all(&mut stream, &bytes)?;
    if role == "forget" {
        std::mem::forget(stream);
    }
    Ok(())
}

fn echo(side: &Side, may_exit: bool) -> Result<()> {
    side.post_receive(64);
    side.endpoint.accept(&side.qp, &PARAMS, WAIT)?;
    let mut one = [Completion::default()];
    loop {
        side.cq.wait(&mut one, Duration::MAX)?;
        one[0].result()?;
        if let Some(message) = one[0].take_buffer() {
            if may_exit && *message == *b"exit" {
                std::process::exit(0);
            }
            #[cfg(target_os = "linux")]
            match &*message {
                b"ask the others" => drop(Provider::open()?.processes()?),
                b"have children" => linux::have_children(),
                b"scribble" => linux::scribble(),
                _ => {}
            }
            side.post_receive(64);
            side.qp.post_send(SendWork::send(Memory::inline(&message)))?;
        }
    }
}

#[cfg(target_os = "linux")]
mod linux {
    use std::fs::File;
    use std::os::unix::fs::FileExt;
    use std::process::{Command, Stdio};

    unsafe extern "C" {
        fn fork() -> i32;
        fn read(fd: i32, into: *mut u8, bytes: usize) -> isize;
        safe fn _exit(code: i32) -> !;
    }

    /// One by `fork` and one by `exec`, which both live until standard input closes.
    #[expect(clippy::zombie_processes, reason = "they are meant to outlive this process")]
    pub(crate) fn have_children() {
        // SAFETY: the child makes only system calls, and reads into one byte.
        unsafe {
            if fork() == 0 {
                while read(0, &mut 0, 1) > 0 {}
                _exit(0);
            }
        }
        Command::new("cat").stdout(Stdio::null()).spawn().unwrap();
    }

    /// Keeps writing junk to all the rings that this process shares.
    pub(crate) fn scribble() {
        let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
        let shared = maps.lines().filter(|line| line.contains("memfd:winverbs"));
        let range = |line: &str| {
            let mut ends = line.split(['-', ' ']).map(|end| usize::from_str_radix(end, 16));
            ends.next().unwrap().unwrap()..ends.next().unwrap().unwrap()
        };
        // A smaller one is an answer to a question about its status, and about to go.
        let rings = shared.map(range).filter(|range| range.len() > 1 << 20);
        let starts: Vec<_> = rings.map(|range| range.start).collect();
        // Through the file, since the library may unmap a ring at any moment.
        let memory = File::options().read(true).write(true).open("/proc/self/mem").unwrap();
        let mut random = fastrand::Rng::with_seed(1);
        std::thread::spawn(move || {
            starts.iter().cycle().try_for_each(|start| forge(&memory, *start as u64, &mut random))
        });
    }

    /// Puts junk where a ring's reader looks next, under the stamp that it waits for.
    fn forge(memory: &File, ring: u64, random: &mut fastrand::Rng) -> std::io::Result<()> {
        let word = |offset| {
            let mut bytes = [0; 8];
            memory.read_exact_at(&mut bytes, ring + offset).map(|()| u64::from_ne_bytes(bytes))
        };
        let (first_stamp, position) = (word(0)?, word(128)?);
        let record = ring + 4096 + position % (1 << 20);
        // The sizes are mostly possible ones.
        let mask = if random.u8(..32) == 0 { u64::MAX } else { 0x8000_0FFF_0000_0FFF };
        let junk = [mask, u64::MAX, u64::MAX].map(|mask| (random.u64(..) & mask).to_ne_bytes());
        memory.write_all_at(junk.as_flattened(), record + 8)?;
        memory.write_all_at(&first_stamp.wrapping_add(position).to_ne_bytes(), record)
    }
}
