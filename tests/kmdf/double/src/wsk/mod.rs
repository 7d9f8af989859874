//! Winsock Kernel's datagram and raw sockets. IRPs complete on another thread, at dispatch level, and
//! a send's buffers are read only then.

mod control;
mod host;
mod receive;
mod socket;
mod wire;

use std::ptr::with_exposed_provenance_mut;
use std::sync::{Arc, LazyLock, mpsc};

use wdk_sys::{NTSTATUS, PEPROCESS, PIRP, PVOID};
use winverbs_abi::Status;

use crate::cpu::enter;
use crate::headers::netio::{AF_INET, SOCKADDR_INET};
use crate::headers::wsk::*;
use crate::irp::{InFlight, complete_later};
use crate::rules::{Rule, count, held, require};
use crate::{DISPATCH, PASSIVE, netio, nt_status, pool};
pub use receive::lists_not_kept;
use socket::{SOCKETS, Socket, bound_to, find};
pub use socket::{groups_joined, is_any_socket_coalescing};
pub use wire::{Filter, Packet, Wire, receive, with_wire};

static PROVIDER: WSK_PROVIDER_DISPATCH =
    WSK_PROVIDER_DISPATCH { Version: WSK_VERSION_1_0, Reserved: 0, WskSocket, others: [0; _] };
static DATAGRAMS: WSK_PROVIDER_DATAGRAM_DISPATCH = WSK_PROVIDER_DATAGRAM_DISPATCH {
    WskControlSocket,
    WskCloseSocket,
    WskBind,
    WskSendTo: 0,
    WskReceiveFrom: 0,
    WskRelease,
    WskGetLocalAddress: 0,
    WskSendMessages,
};

/// Runs jobs one after the other, on a thread of their own.
fn in_turn(job: impl FnOnce() + Send + 'static) {
    type Job = Box<dyn FnOnce() + Send>;
    static JOBS: LazyLock<mpsc::Sender<Job>> = LazyLock::new(|| {
        let (sender, jobs) = mpsc::channel::<Job>();
        std::thread::spawn(|| jobs.into_iter().for_each(|job| job()));
        sender
    });
    JOBS.send(Box::new(job)).expect("the thread never ends");
}

unsafe extern "C" fn WskSocket(
    _client: PVOID,
    family: u16,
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
        let (is_ipv4, is_raw) = (family == AF_INET, kind == SOCK_RAW);
        let expected = if is_raw && is_ipv4 { IPPROTO_RAW } else { IPPROTO_UDP };
        let is_modelled = (is_raw || kind == SOCK_DGRAM)
            && (protocol, flags) == (expected, WSK_FLAG_DATAGRAM_SOCKET);
        require(is_modelled, Rule::BadArgument, "this kind of socket is not modelled")?;
        if is_raw && with_wire(|wire| wire.forbids_raw_sockets) {
            return Err(Status::ACCESS_DENIED);
        }
        pool::allocate()?;
        let handle =
            Box::into_raw(Box::new(WSK_SOCKET { Dispatch: &DATAGRAMS })).expose_provenance();
        // SAFETY: by the contract.
        let (on_receive, context) =
            (unsafe { (*callbacks).WskReceiveFromEvent }, context.expose_provenance());
        let (address, real, is_receiving, options) = Default::default();
        let socket = Socket {
            handle,
            context,
            on_receive,
            is_ipv4,
            is_raw,
            address,
            real,
            is_receiving,
            options,
        };
        count("sockets", 1);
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
    let bind = || {
        // SAFETY: by the contract.
        let address = unsafe { SOCKADDR_INET::read(address) }.ok_or(Status::INVALID_PARAMETER)?;
        let socket = find(socket)?;
        require(
            socket.is_raw == (address.port() == 0),
            Rule::BadArgument,
            "only a raw socket has no port",
        )?;
        let interface =
            netio::interface_of(address.ip()).ok_or(Status::INVALID_ADDRESS_COMPONENT)?;
        if bound_to(address).is_some() {
            return Err(Status::ADDRESS_ALREADY_EXISTS);
        }
        if interface.is_real {
            socket.bind_on_host(address)?;
        }
        socket.address.set(address).map(|()| 0).map_err(|_| Status::INVALID_DEVICE_STATE)
    };
    // SAFETY: by the contract.
    enter("WskBind", DISPATCH, || unsafe { complete_later(irp, bind()) })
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
    let set = || {
        let (socket, is_callback) =
            (find(socket)?, (level, code) == (SOL_SOCKET, SO_WSK_EVENT_CALLBACK));
        let is_proper = request == WskSetOption && is_callback == irp.is_null();
        require(
            is_proper,
            Rule::BadArgument,
            "an option takes an IRP, unless it enables a callback",
        )?;
        if !is_callback {
            // SAFETY: by the contract.
            let input = unsafe { std::slice::from_raw_parts(input.cast(), input_bytes) };
            return socket.set_option((level, code), input, !with_wire(|wire| wire.lacks_offloads));
        }
        let is_ready = socket.address.get().is_some()
            && input_bytes == size_of::<WSK_EVENT_CALLBACK_CONTROL>();
        require(is_ready, Rule::BadArgument, "callbacks are enabled on a bound socket")?;
        *socket.is_receiving.write() = true;
        Ok(())
    };
    enter("WskControlSocket", DISPATCH, || match irp.is_null() {
        true => nt_status(set()),
        // SAFETY: by the contract.
        false => unsafe { complete_later(irp, set().map(|()| 0)) },
    })
}

/// # Safety
/// The arguments must be those of a send that has not completed.
unsafe fn send_list(
    socket: &Socket,
    [list, to, control]: [usize; 3],
    control_bytes: usize,
) -> Result<usize, Status> {
    // SAFETY: the caller's promise.
    let (mut next, to, control) = unsafe {
        let control = (control != 0).then(|| {
            std::slice::from_raw_parts(with_exposed_provenance_mut::<u8>(control), control_bytes)
        });
        (
            with_exposed_provenance_mut::<WSK_BUF_LIST>(list).as_ref(),
            SOCKADDR_INET::read(with_exposed_provenance_mut(to)),
            control,
        )
    };
    let (segment, ip) = socket.read_control(control.unwrap_or_default())?;
    let to = to.ok_or(Status::INVALID_PARAMETER)?;
    if segment.is_some() && with_wire(|wire| wire.lacks_offloads) {
        return Err(Status::INVALID_PARAMETER);
    }
    pool::allocate()?;
    while let Some(WSK_BUF_LIST { Next, Buffer }) = next {
        // SAFETY: the caller's promise. A datagram is checked to lie in its one mapped MDL.
        let bytes = unsafe {
            let (mdl, offset) = (&*Buffer.Mdl, Buffer.Offset as usize);
            let fits = mdl.MdlFlags != 0 && offset + Buffer.Length <= mdl.ByteCount as usize;
            require(fits, Rule::BadArgument, "an MDL is not built, or is too short")?;
            next = Next.as_ref();
            std::slice::from_raw_parts(mdl.MappedSystemVa.cast::<u8>().add(offset), Buffer.Length)
        };
        socket.send((to, ip), bytes.to_vec(), segment)?;
    }
    Ok(0)
}

unsafe extern "C" fn WskSendMessages(
    socket: *mut WSK_SOCKET,
    list: *mut WSK_BUF_LIST,
    _flags: u32,
    to: *const SOCKADDR_INET,
    control_bytes: u32,
    control: PVOID,
    irp: PIRP,
) -> NTSTATUS {
    enter("WskSendMessages", DISPATCH, || {
        // SAFETY: by the contract.
        let (irp, socket) = (unsafe { InFlight::new(irp) }, find(socket));
        let arguments =
            [list.expose_provenance(), to.expose_provenance(), control.expose_provenance()];
        // SAFETY: by the contract, they stay valid until the IRP completes.
        let read = move |it: Arc<_>| unsafe { send_list(&it, arguments, control_bytes as usize) };
        let send = move || irp.complete(socket.and_then(read));
        let is_at_once = with_wire(|wire| {
            wire.send_calls += 1;
            wire.sends_at_once
        });
        if is_at_once {
            send()
        } else {
            in_turn(send)
        }
        nt_status(Err(Status::PENDING))
    })
}

extern "C" fn WskRelease(socket: *mut WSK_SOCKET, list: *mut WSK_DATAGRAM_INDICATION) -> NTSTATUS {
    nt_status(enter("WskRelease", DISPATCH, || find(socket).map(|socket| socket.take_back(list))))
}

unsafe extern "C" fn WskCloseSocket(socket: *mut WSK_SOCKET, irp: PIRP) -> NTSTATUS {
    enter("WskCloseSocket", DISPATCH, || {
        // SAFETY: by the contract.
        let (irp, socket) = (unsafe { InFlight::new(irp) }, find(socket));
        if let Ok(socket) = &socket {
            SOCKETS.lock().remove(&socket.handle);
            *socket.is_receiving.write() = false;
            let _ = require(
                !socket.has_lent(),
                Rule::ResourceLeak,
                "a socket was closed with datagrams kept",
            );
        }
        // After the sends that are pending.
        in_turn(move || {
            crate::work::defer(move || {
                socket.iter().for_each(|socket| socket.close_on_host());
                irp.complete(socket.map(|_| count("sockets", -1)).map(|()| 0));
            });
        });
        nt_status(Err(Status::PENDING))
    })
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
