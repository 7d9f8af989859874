//! Datagram sockets of `wsk.h`. An entry that we never call is a plain word.

use wdk_sys::{GUID, NTSTATUS, PEPROCESS, PIRP, PMDL, PVOID};

use super::netio::SOCKADDR_INET;

pub(crate) const WSK_VERSION_1_0: u16 = 0x0100;
pub(crate) const WSK_FLAG_DATAGRAM_SOCKET: u32 = 4;
pub(crate) const WSK_EVENT_RECEIVE_FROM: u32 = 0x100;
pub(crate) const WskSetOption: i32 = 0;
pub(crate) const SOCK_DGRAM: u16 = 2;
pub(crate) const SOCK_RAW: u16 = 3;
pub(crate) const IPPROTO_IP: u32 = 0;
pub(crate) const IPPROTO_UDP: u32 = 17;
pub(crate) const IPPROTO_IPV6: u32 = 41;
pub(crate) const IPPROTO_RAW: u32 = 255;
pub(crate) const IP_HDRINCL: u32 = 2;
// IPv6's options of the same purposes have the same seven numbers.
pub(crate) const IP_DONTFRAGMENT: u32 = 14;
pub(crate) const IP_RECVERR: u32 = 75;
pub(crate) const IP_MULTICAST_IF: u32 = 9;
pub(crate) const IP_MULTICAST_TTL: u32 = 10;
pub(crate) const IP_ADD_MEMBERSHIP: u32 = 12;
pub(crate) const IP_DROP_MEMBERSHIP: u32 = 13;
pub(crate) const IP_PKTINFO: u32 = 19;
pub(crate) const UDP_SEND_MSG_SIZE: u32 = 2;
pub(crate) const UDP_RECV_MAX_COALESCED_SIZE: u32 = 3;
pub(crate) const UDP_COALESCED_INFO: u32 = 3;
pub(crate) const SOL_SOCKET: u32 = 0xFFFF;
pub(crate) const SO_REUSEADDR: u32 = 4;
pub(crate) const SO_EXCLUSIVEADDRUSE: u32 = !4;
pub(crate) const SO_WSK_EVENT_CALLBACK: u32 = 0x4002;

pub(crate) static NPI_WSK_INTERFACE_ID: GUID = GUID {
    Data1: 0x2227_E803,
    Data2: 0x8D8B,
    Data3: 0x11D4,
    Data4: [0xAB, 0xAD, 0x00, 0x90, 0x27, 0x71, 0x9E, 0x09],
};

#[repr(C)]
pub(crate) struct IP_MREQ {
    pub(crate) imr_multiaddr: [u8; 4],
    pub(crate) imr_interface: u32,
}

#[repr(C)]
pub(crate) struct IPV6_MREQ {
    pub(crate) ipv6mr_multiaddr: [u8; 16],
    pub(crate) ipv6mr_interface: u32,
}

#[repr(C)]
pub(crate) struct WSK_SOCKET {
    pub(crate) Dispatch: *const WSK_PROVIDER_DATAGRAM_DISPATCH,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct WSK_BUF {
    pub(crate) Mdl: PMDL,
    pub(crate) Offset: u32,
    pub(crate) Length: usize,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct WSK_BUF_LIST {
    pub(crate) Next: *mut WSK_BUF_LIST,
    pub(crate) Buffer: WSK_BUF,
}

#[repr(C)]
pub(crate) struct WSK_DATAGRAM_INDICATION {
    pub(crate) Next: *mut WSK_DATAGRAM_INDICATION,
    pub(crate) Buffer: WSK_BUF,
    pub(crate) ControlInfo: PVOID,
    pub(crate) ControlInfoLength: u32,
    pub(crate) RemoteAddress: *const SOCKADDR_INET,
}

#[repr(C)]
pub(crate) struct WSK_EVENT_CALLBACK_CONTROL {
    pub(crate) NpiId: *const GUID,
    pub(crate) EventMask: u32,
}

#[repr(C)]
pub(crate) struct WSK_CLIENT_DISPATCH {
    pub(crate) Version: u16,
    pub(crate) Reserved: u16,
    pub(crate) WskClientEvent: usize,
}

#[repr(C)]
pub(crate) struct WSK_CLIENT_NPI {
    pub(crate) ClientContext: usize,
    pub(crate) Dispatch: &'static WSK_CLIENT_DISPATCH,
}

#[repr(C)]
pub(crate) struct WSK_CLIENT_DATAGRAM_DISPATCH {
    pub(crate) WskReceiveFromEvent:
        unsafe extern "C" fn(PVOID, u32, *mut WSK_DATAGRAM_INDICATION) -> NTSTATUS,
}

#[derive(Default)]
#[repr(C)]
pub(crate) struct WSK_REGISTRATION([u64; 3]);

#[repr(C)]
pub(crate) struct WSK_PROVIDER_NPI {
    pub(crate) Client: PVOID,
    pub(crate) Dispatch: *const WSK_PROVIDER_DISPATCH,
}

#[repr(C)]
pub(crate) struct WSK_PROVIDER_DISPATCH {
    pub(crate) Version: u16,
    pub(crate) Reserved: u16,
    pub(crate) WskSocket: unsafe extern "C" fn(
        client: PVOID,
        family: u16,
        kind: u16,
        protocol: u32,
        flags: u32,
        context: PVOID,
        callbacks: *const WSK_CLIENT_DATAGRAM_DISPATCH,
        process: PEPROCESS,
        thread: PVOID,
        security: PVOID,
        irp: PIRP,
    ) -> NTSTATUS,
    pub(crate) others: [usize; 5],
}

#[repr(C)]
pub(crate) struct WSK_PROVIDER_DATAGRAM_DISPATCH {
    pub(crate) WskControlSocket: unsafe extern "C" fn(
        socket: *mut WSK_SOCKET,
        request: i32,
        code: u32,
        level: u32,
        input_bytes: usize,
        input: PVOID,
        output_bytes: usize,
        output: PVOID,
        returned: *mut usize,
        irp: PIRP,
    ) -> NTSTATUS,
    pub(crate) WskCloseSocket: unsafe extern "C" fn(*mut WSK_SOCKET, PIRP) -> NTSTATUS,
    pub(crate) WskBind:
        unsafe extern "C" fn(*mut WSK_SOCKET, *const SOCKADDR_INET, u32, PIRP) -> NTSTATUS,
    pub(crate) WskSendTo: usize,
    pub(crate) WskReceiveFrom: usize,
    pub(crate) WskRelease:
        unsafe extern "C" fn(*mut WSK_SOCKET, *mut WSK_DATAGRAM_INDICATION) -> NTSTATUS,
    pub(crate) WskGetLocalAddress: usize,
    pub(crate) WskSendMessages: unsafe extern "C" fn(
        socket: *mut WSK_SOCKET,
        datagrams: *mut WSK_BUF_LIST,
        flags: u32,
        to: *const SOCKADDR_INET,
        control_bytes: u32,
        control: PVOID,
        irp: PIRP,
    ) -> NTSTATUS,
}

unsafe extern "C" {
    pub(crate) fn WskRegister(client: *const WSK_CLIENT_NPI, to: *mut WSK_REGISTRATION)
    -> NTSTATUS;
    pub(crate) fn WskCaptureProviderNPI(
        registration: *mut WSK_REGISTRATION,
        milliseconds: u32,
        provider: *mut WSK_PROVIDER_NPI,
    ) -> NTSTATUS;
    pub(crate) fn WskReleaseProviderNPI(registration: *mut WSK_REGISTRATION);
    pub(crate) fn WskDeregister(registration: *mut WSK_REGISTRATION);
}
