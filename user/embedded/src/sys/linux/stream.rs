//! Streams between instances: Unix sockets with abstract names, which leave nothing on disk and
//! belong to one network namespace.

use std::io::{self, ErrorKind, Read};
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::time::Duration;

use socket2::{Domain, SockAddr, Socket, Type};

use super::private::Private;
use super::{MemoryHandle, checked, owned};
use crate::sys::{ControlAddress, ControlBytes};

pub(crate) type Watched = RawFd;

pub(crate) struct Listener {
    socket: Private<Socket>,
    user: libc::uid_t,
}

pub(crate) struct Stream {
    socket: Private<Socket>,
    /// The user that the other end takes us for.
    user: libc::uid_t,
}

/// Tells others that an instance would like to be sent to through memory.
pub(crate) struct AcceptsMemory {
    _name: Private<Socket>,
}

fn open(kind: Type) -> io::Result<Private<Socket>> {
    Private::open(|| Socket::new(Domain::UNIX, kind.nonblocking(), None))
}

fn name_of(address: ControlAddress) -> io::Result<SockAddr> {
    SockAddr::unix(match address {
        ControlAddress::Instance(slot) => format!("\0winverbs/instance/{slot}"),
        ControlAddress::Address(address) => format!("\0winverbs/address/{address}"),
    })
}

fn user() -> libc::uid_t {
    // SAFETY: the call takes nothing, and cannot fail.
    unsafe { libc::geteuid() }
}

impl AcceptsMemory {
    pub(crate) fn announce(slot: u8) -> io::Result<Self> {
        let socket = open(Type::DGRAM)?;
        socket.bind(&Self::name(slot)?).map(|()| Self { _name: socket })
    }

    pub(crate) fn is_announced(slot: u8) -> bool {
        open(Type::DGRAM).and_then(|probe| probe.connect(&Self::name(slot)?)).is_ok()
    }

    fn name(slot: u8) -> io::Result<SockAddr> {
        SockAddr::unix(format!("\0winverbs/welcome/{slot}"))
    }
}

impl Listener {
    pub(crate) fn bind(address: ControlAddress) -> io::Result<Self> {
        let socket = open(Type::STREAM)?;
        socket.bind(&name_of(address)?)?;
        socket.listen(libc::SOMAXCONN).map(|()| Self { socket, user: user() })
    }

    pub(crate) fn accept(&self) -> io::Result<Stream> {
        let flags = libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK;
        let socket = Private::open(|| Ok(self.socket.accept4(flags)?.0))?;
        Ok(Stream { socket, user: self.user })
    }

    pub(crate) fn watched(&self) -> Watched {
        self.socket.as_raw_fd()
    }
}

/// The control message that carries one descriptor.
#[repr(C)]
struct Rights {
    header: libc::cmsghdr,
    fd: RawFd,
}

impl Rights {
    /// Exact, so that the system takes no second descriptor into the padding.
    const BYTES: usize = size_of::<libc::cmsghdr>() + size_of::<RawFd>();

    fn new(fd: RawFd) -> Self {
        // SAFETY: all zeros are a valid header.
        let mut header: libc::cmsghdr = unsafe { std::mem::zeroed() };
        header.cmsg_len = Self::BYTES as _;
        (header.cmsg_level, header.cmsg_type) = (libc::SOL_SOCKET, libc::SCM_RIGHTS);
        Self { header, fd }
    }
}

impl Stream {
    /// It does not wait for the other end, which may be stopped.
    pub(crate) fn connect(address: ControlAddress) -> io::Result<Self> {
        let socket = open(Type::STREAM)?;
        socket.connect(&name_of(address)?).map(|()| Self { socket, user: user() })
    }

    pub(crate) fn is_own_user(&self) -> bool {
        self.credentials().is_some_and(|peer| peer.uid == self.user)
    }

    pub(crate) fn peer_process(&self) -> u32 {
        self.credentials().map_or(0, |peer| peer.pid as u32)
    }

    fn credentials(&self) -> Option<libc::ucred> {
        let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
        let (fd, mut length) = (self.watched(), size_of_val(&peer) as libc::socklen_t);
        let answer = (&raw mut peer).cast();
        // SAFETY: the pointer and the length describe `peer`.
        let result = unsafe {
            libc::getsockopt(fd, libc::SOL_SOCKET, libc::SO_PEERCRED, answer, &mut length)
        };
        (result == 0).then_some(peer)
    }

    pub(crate) fn send(&self, bytes: &[u8]) -> io::Result<usize> {
        self.socket.send_with_flags(bytes, libc::MSG_NOSIGNAL)
    }

    pub(crate) fn receive(&self, into: &mut [u8]) -> io::Result<usize> {
        (&*self.socket).read(into)
    }

    pub(crate) fn send_message(
        &self,
        mut note: ControlBytes,
        handle: Option<&MemoryHandle>,
    ) -> io::Result<()> {
        let mut rights = handle.map(|handle| Rights::new(handle.0.as_raw_fd()));
        // SAFETY: the message points to buffers that outlive the call.
        let send =
            |message: &mut _| unsafe { libc::sendmsg(self.watched(), message, libc::MSG_NOSIGNAL) };
        exchange(&mut note, rights.as_mut(), send)
    }

    pub(crate) fn receive_message(&self) -> io::Result<(ControlBytes, Option<MemoryHandle>)> {
        let (mut note, mut rights, mut result) = (ControlBytes::default(), Rights::new(-1), Ok(()));
        let flags = libc::MSG_CMSG_CLOEXEC;
        // SAFETY: the message points to buffers that outlive the call.
        let receive = |message: &mut _| unsafe { libc::recvmsg(self.watched(), message, flags) };
        let fd = Private::open(|| {
            result = exchange(&mut note, Some(&mut rights), receive);
            // SAFETY: no other control message was asked for, so this is a new descriptor or -1.
            unsafe { owned(rights.fd) }
        });
        result.map(|()| (note, fd.ok().map(MemoryHandle)))
    }

    pub(crate) fn watched(&self) -> Watched {
        self.socket.as_raw_fd()
    }
}

/// Makes a call that must move the whole of a control message.
fn exchange(
    note: &mut ControlBytes,
    rights: Option<&mut Rights>,
    call: impl FnOnce(&mut libc::msghdr) -> isize,
) -> io::Result<()> {
    let mut data = libc::iovec { iov_base: note.as_mut_ptr().cast(), iov_len: note.len() };
    // SAFETY: all zeros are a valid, empty header.
    let mut message: libc::msghdr = unsafe { std::mem::zeroed() };
    (message.msg_iov, message.msg_iovlen) = (&raw mut data, 1);
    if let Some(rights) = rights {
        message.msg_control = std::ptr::from_mut(rights).cast();
        message.msg_controllen = Rights::BYTES as _;
    }
    let is_whole = checked(call(&mut message))? as usize == size_of::<ControlBytes>();
    if is_whole { Ok(()) } else { Err(ErrorKind::UnexpectedEof.into()) }
}

/// Ends a wait for streams.
pub(crate) struct Wakeup(Private<OwnedFd>);

impl Wakeup {
    pub(crate) fn new() -> io::Result<Self> {
        let flags = libc::EFD_CLOEXEC | libc::EFD_NONBLOCK;
        // SAFETY: the call takes no pointer, and on success returns a descriptor that nobody owns.
        Private::open(|| unsafe { owned(libc::eventfd(0, flags)) }).map(Self)
    }

    pub(crate) fn signal(&self) {
        // SAFETY: the call takes no pointer.
        unsafe { libc::eventfd_write(self.watched(), 1) };
    }

    pub(crate) fn clear(&self) {
        // SAFETY: the pointer is to one counter.
        unsafe { libc::eventfd_read(self.watched(), &mut 0) };
    }

    pub(crate) fn watched(&self) -> Watched {
        self.0.as_raw_fd()
    }
}

/// Waits for some of them to be readable or to have ended, and returns those.
pub(crate) fn wait_for_any(all: &[Watched], timeout: Option<Duration>) -> Vec<Watched> {
    let watch = |&fd| libc::pollfd { fd, events: libc::POLLIN, revents: 0 };
    let mut all: Vec<_> = all.iter().map(watch).collect();
    let milliseconds = timeout.map_or(-1, |timeout| timeout.as_millis() as i32);
    // SAFETY: the pointer and the count describe `all`.
    unsafe { libc::poll(all.as_mut_ptr(), all.len() as _, milliseconds) };
    all.iter().filter(|one| one.revents != 0).map(|one| one.fd).collect()
}
