//! Winsock Kernel's datagram sockets. Every IRP completes on another thread, at dispatch level.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::ptr::{null_mut, with_exposed_provenance_mut};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::{Mutex, RwLock};
use wdk_sys::{MDL_SOURCE_IS_NONPAGED_POOL, NTSTATUS, PEPROCESS, PIRP, PVOID};
use winverbs_abi::Status;

use crate::cpu::{as_driver, enter};
use crate::headers::netio::SOCKADDR_INET;
use crate::headers::wsk::*;
use crate::irp::{complete_later, describe};
use crate::rules::{Rule, count, held, require, violate};
use crate::{DISPATCH, PASSIVE, netio, nt_status, pool};

struct Socket {
    /// What the driver's pointer leads to. It outlasts the socket, so that a late use is seen.
    handle: usize,
    context: usize,
    on_receive: unsafe extern "C" fn(PVOID, u32, *mut WSK_DATAGRAM_INDICATION) -> NTSTATUS,
    address: OnceLock<SocketAddr>,
    real: OnceLock<UdpSocket>,
    /// Held shared during a callback, so that closing waits for it.
    is_receiving: RwLock<bool>,
    is_closed: AtomicBool,
    multicast: Mutex<Multicast>,
}

/// Groups' datagrams stay in the double.
#[derive(Default)]
struct Multicast {
    groups: Vec<IpAddr>,
    has_interface: bool,
    tells_destination: bool,
}

static SOCKETS: Mutex<BTreeMap<usize, Arc<Socket>>> = Mutex::new(BTreeMap::new());
static DATAGRAMS_SENT: AtomicUsize = AtomicUsize::new(0);

static PROVIDER: WSK_PROVIDER_DISPATCH =
    WSK_PROVIDER_DISPATCH { Version: WSK_VERSION_1_0, Reserved: 0, WskSocket, others: [0; _] };
static DATAGRAMS: WSK_PROVIDER_DATAGRAM_DISPATCH = WSK_PROVIDER_DATAGRAM_DISPATCH {
    WskControlSocket,
    WskCloseSocket,
    WskBind,
    others: [0; _],
    WskSendMessages,
};

pub fn groups_joined() -> usize {
    SOCKETS.lock().values().map(|socket| socket.multicast.lock().groups.len()).sum()
}

/// Tells from a datagram's source and bytes whether it gets through.
pub type Filter = Box<dyn FnMut(std::net::IpAddr, &[u8]) -> bool + Send>;
static FILTER: Mutex<Option<Filter>> = Mutex::new(None);

pub fn set_filter(filter: Option<Filter>) {
    *FILTER.lock() = filter;
}

pub fn datagrams_sent() -> usize {
    DATAGRAMS_SENT.load(SeqCst)
}

fn find(socket: *mut WSK_SOCKET) -> Result<Arc<Socket>, Status> {
    let found = SOCKETS.lock().get(&socket.addr()).cloned();
    found.ok_or_else(|| violate(Rule::DeletedObject, "a socket was used after its close"))
}

fn bound_to(address: SocketAddr) -> Option<Arc<Socket>> {
    SOCKETS.lock().values().find(|socket| socket.address.get() == Some(&address)).cloned()
}

fn as_ipv6(address: SocketAddr) -> SocketAddr {
    match address {
        SocketAddr::V4(v4) => (v4.ip().to_ipv6_mapped(), v4.port()).into(),
        v6 => v6,
    }
}

/// Wine would bind an IPv4 socket to every address, but leaves a mapped address alone.
fn bind_on_host(address: SocketAddr) -> std::io::Result<UdpSocket> {
    let socket = socket2::Socket::new(socket2::Domain::IPV6, socket2::Type::DGRAM, None)?;
    socket.set_only_v6(false)?;
    socket.set_recv_buffer_size(4 << 20)?;
    socket.set_read_timeout(Some(Duration::from_millis(20)))?;
    socket.bind(&as_ipv6(address).into())?;
    Ok(socket.into())
}

impl Multicast {
    /// Takes the options of either family, for a socket that is bound to `own`.
    fn set(&mut self, own: IpAddr, (level, code): (u32, u32), input: &[u8]) -> Result<(), Status> {
        let (group, index) = input.split_last_chunk().ok_or(Status::INVALID_PARAMETER)?;
        let (own_level, index, group) = match own {
            IpAddr::V4(_) => (
                IPPROTO_IP,
                u32::from_be_bytes(*index),
                <[u8; 4]>::try_from(group).map(IpAddr::from),
            ),
            IpAddr::V6(_) => (
                IPPROTO_IPV6,
                u32::from_ne_bytes(*index),
                <[u8; 16]>::try_from(group).map(IpAddr::from),
            ),
        };
        let is_own = netio::interface_of(own).is_none_or(|interface| interface.index == index);
        match (code, group.ok(), input.len()) {
            _ if level != own_level => return Err(violate(Rule::BadArgument, "the wrong level")),
            (IP_MULTICAST_TTL, _, 4) => {}
            (IP_PKTINFO, _, 4) => self.tells_destination = true,
            (IP_MULTICAST_IF, _, 4) if is_own => self.has_interface = true,
            (IP_ADD_MEMBERSHIP, Some(group), _) if is_own && !self.groups.contains(&group) => {
                self.groups.push(group);
            }
            (IP_DROP_MEMBERSHIP, Some(group), _) if is_own && self.groups.contains(&group) => {
                self.groups.retain(|joined| *joined != group);
            }
            _ => return Err(violate(Rule::BadArgument, format!("IP option {code} of {input:?}"))),
        }
        Ok(())
    }
}

impl Socket {
    /// Shows the datagram as a network card might: after a header, in two pieces, not yet mapped.
    fn indicate(&self, from: SocketAddr, to: IpAddr, datagram: &[u8]) {
        const HEADER: usize = 8;
        let (front, back) = datagram.split_at(datagram.len() / 3);
        let (front, back) = ([&[0xEE; HEADER], front].concat(), [back, &[0xEE; 4]].concat());
        let mut second = describe(back.as_ptr(), back.len());
        let mut first = describe(front.as_ptr(), front.len());
        (first.Next, first.MappedSystemVa) = (&raw mut second, first.StartVa);
        first.MdlFlags = MDL_SOURCE_IS_NONPAGED_POOL as i16;
        let from = SOCKADDR_INET::from(from);
        let mut indication = WSK_DATAGRAM_INDICATION {
            Next: null_mut(),
            Buffer: WSK_BUF { Mdl: &raw mut first, Offset: HEADER as u32, Length: datagram.len() },
            ControlInfo: null_mut(),
            ControlInfoLength: 0,
            RemoteAddress: &from,
        };
        let (level, address) = match to {
            IpAddr::V4(to) => (IPPROTO_IP, to.octets().to_vec()),
            IpAddr::V6(to) => (IPPROTO_IPV6, to.octets().to_vec()),
        };
        let length = size_of::<WSACMSGHDR>() + address.len() + 4;
        let words = [level, IP_PKTINFO].map(u32::to_ne_bytes).concat();
        let mut control = [&length.to_ne_bytes()[..], &words, &address, &[0; 4]].concat();
        if self.multicast.lock().tells_destination {
            indication.ControlInfo = control.as_mut_ptr().cast();
            indication.ControlInfoLength = length as u32;
        }
        let (is_receiving, context) =
            (self.is_receiving.read(), with_exposed_provenance_mut(self.context));
        if *is_receiving {
            // SAFETY: the driver gave this callback and context for this socket.
            let status =
                as_driver(DISPATCH, || unsafe { (self.on_receive)(context, 8, &mut indication) });
            let _ = require(status == 0, Rule::BadArgument, "only taking data at once is modelled");
        }
    }

    fn bind(self: &Arc<Self>, address: SocketAddr) -> Result<usize, Status> {
        let interface =
            netio::interface_of(address.ip()).ok_or(Status::INVALID_ADDRESS_COMPONENT)?;
        if bound_to(address).is_some() {
            return Err(Status::ADDRESS_ALREADY_EXISTS);
        }
        if interface.is_real {
            let real = bind_on_host(address).map_err(|error| match error.kind() {
                std::io::ErrorKind::AddrNotAvailable => Status::INVALID_ADDRESS_COMPONENT,
                _ => Status::ADDRESS_ALREADY_EXISTS,
            })?;
            self.real.get_or_init(|| real);
            let socket = self.clone();
            std::thread::spawn(move || socket.receive_from_host());
        }
        self.address.set(address).map(|()| 0).map_err(|_| Status::INVALID_DEVICE_STATE)
    }

    fn receive_from_host(&self) {
        let mut buffer = vec![0; 1 << 16];
        while let Some(real) = self.real.get().filter(|_| !self.is_closed.load(SeqCst)) {
            if let (Ok((length, from)), Some(own)) =
                (real.recv_from(&mut buffer), self.address.get())
            {
                let from = SocketAddr::new(from.ip().to_canonical(), from.port());
                self.indicate(from, own.ip(), &buffer[..length]);
            }
        }
    }

    fn send(&self, to: SocketAddr, datagram: &[u8]) -> Result<(), Status> {
        let from = *self.address.get().ok_or(Status::INVALID_DEVICE_STATE)?;
        DATAGRAMS_SENT.fetch_add(1, SeqCst);
        if FILTER.lock().as_mut().is_some_and(|passes| !passes(from.ip(), datagram)) {
            return Ok(());
        }
        if to.ip().is_multicast() {
            let has_interface = self.multicast.lock().has_interface;
            require(has_interface, Rule::BadArgument, "multicast with no interface chosen")?;
            let all: Vec<_> = SOCKETS.lock().values().cloned().collect();
            let members = all.iter().filter(|one| one.multicast.lock().groups.contains(&to.ip()));
            members.for_each(|member| member.indicate(from, to.ip(), datagram));
            return Ok(());
        }
        match self.real.get() {
            Some(real) => {
                real.send_to(datagram, as_ipv6(to)).map(drop).map_err(|_| Status::HOST_UNREACHABLE)
            }
            None => {
                bound_to(to).inspect(|peer| peer.indicate(from, to.ip(), datagram));
                Ok(())
            }
        }
    }
}

unsafe extern "C" fn WskSocket(
    _client: PVOID,
    _family: u16,
    kind: u16,
    protocol: u32,
    flags: u32,
    context: PVOID,
    callbacks: *const WSK_CLIENT_DATAGRAM_DISPATCH,
    _process: PEPROCESS,
    _thread: PVOID,
    _security: PVOID,
    irp: PIRP,
) -> NTSTATUS {
    let create = || {
        let is_udp = (kind, protocol, flags) == (SOCK_DGRAM, IPPROTO_UDP, WSK_FLAG_DATAGRAM_SOCKET);
        require(is_udp, Rule::BadArgument, "only UDP sockets are modelled")?;
        pool::allocate()?;
        let socket = Socket {
            handle: Box::into_raw(Box::new(WSK_SOCKET { Dispatch: &DATAGRAMS }))
                .expose_provenance(),
            context: context.expose_provenance(),
            // SAFETY: by the contract.
            on_receive: unsafe { (*callbacks).WskReceiveFromEvent },
            address: OnceLock::new(),
            real: OnceLock::new(),
            is_receiving: RwLock::new(false),
            is_closed: AtomicBool::new(false),
            multicast: Mutex::default(),
        };
        count("sockets", 1);
        let handle = socket.handle;
        SOCKETS.lock().insert(handle, Arc::new(socket));
        Ok(handle)
    };
    // SAFETY: by the contract.
    enter("WskSocket", DISPATCH, || unsafe { complete_later(irp, create()) })
}

unsafe extern "C" fn WskBind(
    socket: *mut WSK_SOCKET,
    address: *const SOCKADDR_INET,
    _flags: u32,
    irp: PIRP,
) -> NTSTATUS {
    // SAFETY: by the contract.
    enter("WskBind", DISPATCH, || unsafe {
        let address = SOCKADDR_INET::read(address).ok_or(Status::INVALID_PARAMETER);
        complete_later(irp, address.and_then(|address| find(socket)?.bind(address)))
    })
}

unsafe extern "C" fn WskControlSocket(
    socket: *mut WSK_SOCKET,
    request: i32,
    code: u32,
    level: u32,
    input_bytes: usize,
    input: PVOID,
    _output_bytes: usize,
    _output: PVOID,
    _returned: *mut usize,
    irp: PIRP,
) -> NTSTATUS {
    const CONTROL_BYTES: usize = size_of::<WSK_EVENT_CALLBACK_CONTROL>();
    let set = || {
        let socket = find(socket)?;
        let is_bound = socket.address.get().is_some();
        match ((request, level, code, input_bytes), is_bound, irp.is_null()) {
            ((0, SOL_SOCKET, SO_WSK_EVENT_CALLBACK, CONTROL_BYTES), true, true) => {
                *socket.is_receiving.write() = true;
            }
            ((0, SOL_SOCKET, SO_EXCLUSIVEADDRUSE, 4), false, false)
            | ((0, IPPROTO_IP, IP_DONTFRAGMENT, 4), _, false) => {}
            ((0, IPPROTO_IP | IPPROTO_IPV6, ..), true, false) => {
                // SAFETY: by the contract.
                let input = unsafe { std::slice::from_raw_parts(input.cast(), input_bytes) };
                let own = socket.address.get().ok_or(Status::INVALID_DEVICE_STATE)?.ip();
                socket.multicast.lock().set(own, (level, code), input)?;
            }
            _ => return Err(violate(Rule::BadArgument, format!("socket option {code:#x}"))),
        }
        Ok(0)
    };
    enter("WskControlSocket", DISPATCH, || match irp.is_null() {
        true => nt_status(set().map(drop)),
        // SAFETY: by the contract.
        false => unsafe { complete_later(irp, set()) },
    })
}

unsafe extern "C" fn WskSendMessages(
    socket: *mut WSK_SOCKET,
    mut next: *mut WSK_BUF_LIST,
    _flags: u32,
    to: *const SOCKADDR_INET,
    _control_bytes: u32,
    _control: PVOID,
    irp: PIRP,
) -> NTSTATUS {
    // SAFETY: by the contract. A datagram is checked to lie in its one mapped MDL.
    let mut send = || unsafe {
        let (socket, to) =
            (find(socket)?, SOCKADDR_INET::read(to).ok_or(Status::INVALID_PARAMETER)?);
        pool::allocate()?;
        while let Some(WSK_BUF_LIST { Next, Buffer }) = next.as_ref() {
            let (mdl, offset) = (&*Buffer.Mdl, Buffer.Offset as usize);
            let fits = mdl.MdlFlags != 0 && offset + Buffer.Length <= mdl.ByteCount as usize;
            require(fits, Rule::BadArgument, "an MDL is not built, or is too short")?;
            let start = mdl.MappedSystemVa.cast::<u8>().add(offset);
            socket.send(to, std::slice::from_raw_parts(start, Buffer.Length))?;
            next = *Next;
        }
        Ok(0)
    };
    // SAFETY: by the contract.
    enter("WskSendMessages", DISPATCH, || unsafe { complete_later(irp, send()) })
}

unsafe extern "C" fn WskCloseSocket(socket: *mut WSK_SOCKET, irp: PIRP) -> NTSTATUS {
    let close = || {
        let socket = find(socket)?;
        SOCKETS.lock().remove(&socket.handle);
        *socket.is_receiving.write() = false;
        socket.is_closed.store(true, SeqCst);
        // The host's port is free only when the thread that reads it has let go.
        while socket.real.get().is_some() && Arc::strong_count(&socket) > 1 {
            std::thread::sleep(Duration::from_millis(1));
        }
        count("sockets", -1);
        Ok(0)
    };
    // SAFETY: by the contract.
    enter("WskCloseSocket", DISPATCH, || unsafe { complete_later(irp, close()) })
}

#[unsafe(no_mangle)]
extern "C" fn WskRegister(_: *const WSK_CLIENT_NPI, _: *mut WSK_REGISTRATION) -> NTSTATUS {
    let register = || pool::allocate().map(|()| count("WSK registrations", 1));
    nt_status(enter("WskRegister", PASSIVE, register))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn WskCaptureProviderNPI(
    registration: *mut WSK_REGISTRATION,
    _milliseconds: u32,
    provider: *mut WSK_PROVIDER_NPI,
) -> NTSTATUS {
    nt_status(enter("WskCaptureProviderNPI", PASSIVE, || {
        pool::allocate()?;
        count("WSK captures", 1);
        // SAFETY: by the contract.
        unsafe {
            provider.write(WSK_PROVIDER_NPI { Client: registration.cast(), Dispatch: &PROVIDER })
        };
        Ok(())
    }))
}

#[unsafe(no_mangle)]
extern "C" fn WskReleaseProviderNPI(_: *mut WSK_REGISTRATION) {
    enter("WskReleaseProviderNPI", PASSIVE, || count("WSK captures", -1));
}

#[unsafe(no_mangle)]
extern "C" fn WskDeregister(_: *mut WSK_REGISTRATION) {
    enter("WskDeregister", PASSIVE, || {
        let is_free = held("sockets") == 0 && held("WSK captures") == 0;
        let _ = require(is_free, Rule::Deadlock, "WskDeregister waits for sockets and captures");
        count("WSK registrations", -1);
    });
}
