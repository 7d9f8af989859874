//! `scenario-peer MODE ADDRESS` prints where it listens, and echoes the messages of each client.
//!
//! | Mode | |
//! |---|---|
//! | `echo` | Serves until its standard input closes |
//! | `local` | The same, for this machine only |
//! | `exit` | Exits, dropping nothing, on receiving the message `exit` |
//! | `rds` | Echoes on an RDS socket instead, with the cookie of 8 bytes that can be written |
//!
//! On Linux the messages `ask the others`, `have children` and `scribble` have it do that first.

use std::io::Read;
use std::time::Duration;

use winverbs::{Completion, ListenOptions, Listener, Memory, Provider, Result, SendWork};
use winverbs_scenarios::{PARAMS, Side, WAIT};

unsafe extern "C" {
    /// On Windows `std::process::exit` runs no exit hook, as this and a return from `main` do.
    safe fn exit(code: i32) -> !;
}

fn main() {
    let arguments: Vec<String> = std::env::args().collect();
    let (mode, address) = (arguments[1].as_str(), arguments[2].parse().unwrap());
    if mode == "rds" {
        return println!("{}", echo_rds(address).unwrap_err());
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

fn echo(side: &Side, may_exit: bool) -> Result<()> {
    side.post_receive(64);
    side.endpoint.accept(&side.qp, &PARAMS, WAIT)?;
    let mut one = [Completion::default()];
    loop {
        side.cq.wait(&mut one, Duration::MAX)?;
        one[0].result()?;
        if let Some(message) = one[0].take_buffer() {
            if may_exit && *message == *b"exit" {
                exit(0);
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

    /// Keeps changing bytes in the used part of all the memory that this process shares.
    pub(crate) fn scribble() {
        let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
        let shared = maps.lines().filter(|line| line.contains("memfd:winverbs"));
        let start =
            |line: &str| usize::from_str_radix(line.split('-').next().unwrap(), 16).unwrap();
        let starts: Vec<_> = shared.map(start).collect();
        let is_off = std::env::var("WINVERBS_LINK").is_ok_and(|link| link == "udp");
        assert_eq!(starts.len(), if is_off { 0 } else { 2 }, "one ring each way");
        // Through the file, since the library may unmap a ring at any moment.
        let memory = std::fs::File::options().write(true).open("/proc/self/mem").unwrap();
        let mut random = fastrand::Rng::with_seed(std::process::id().into());
        std::thread::spawn(move || {
            for start in starts.iter().cycle() {
                let place = (start + random.usize(..12 << 10)) as u64;
                let _ = std::os::unix::fs::FileExt::write_at(&memory, &[random.u8(..)], place);
            }
        });
    }
}
