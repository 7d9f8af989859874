//! NetworkDirect's interfaces, structures and flags. `include/networkdirect.h` has the same for C++.

#![expect(clippy::too_many_arguments, reason = "the interfaces are given")]

use std::ffi::c_void;

use windows_core::{GUID, HRESULT, IUnknown, IUnknown_Vtbl, Ref, interface};
pub(crate) use windows_sys::Win32::Foundation::HANDLE;
pub(crate) use windows_sys::Win32::Networking::WinSock::{SOCKADDR, SOCKET_ADDRESS_LIST};
pub(crate) use windows_sys::Win32::System::IO::OVERLAPPED;

pub(crate) const ND_VERSION_1: u32 = 1;
pub(crate) const ND_VERSION_2: u32 = 0x2_0000;

pub(crate) const ND_ADAPTER_FLAG_IN_ORDER_DMA_SUPPORTED: u32 = 0x1;
pub(crate) const ND_ADAPTER_FLAG_CQ_RESIZE_SUPPORTED: u32 = 0x100;
pub(crate) const ND_ADAPTER_FLAG_LOOPBACK_CONNECTIONS_SUPPORTED: u32 = 0x1_0000;

pub(crate) const ND_CQ_NOTIFY_ERRORS: u32 = 0;
pub(crate) const ND_CQ_NOTIFY_ANY: u32 = 1;
pub(crate) const ND_CQ_NOTIFY_SOLICITED: u32 = 2;

pub(crate) const ND_MR_FLAG_ALLOW_LOCAL_WRITE: u32 = 0x1;
pub(crate) const ND_MR_FLAG_ALLOW_REMOTE_READ: u32 = 0x2;
/// Without the bit for local writes, which the header's value includes.
pub(crate) const ND_MR_FLAG_ALLOW_REMOTE_WRITE: u32 = 0x4;
pub(crate) const ND_MR_FLAG_RDMA_READ_SINK: u32 = 0x8;
pub(crate) const ND_MR_FLAG_DO_NOT_SECURE_VM: u32 = 0x8000_0000;

pub(crate) const ND_OP_FLAG_SILENT_SUCCESS: u32 = 0x1;
pub(crate) const ND_OP_FLAG_READ_FENCE: u32 = 0x2;
pub(crate) const ND_OP_FLAG_SEND_AND_SOLICIT_EVENT: u32 = 0x4;
pub(crate) const ND_OP_FLAG_ALLOW_READ: u32 = 0x8;
pub(crate) const ND_OP_FLAG_ALLOW_WRITE: u32 = 0x10;
pub(crate) const ND_OP_FLAG_INLINE: u32 = 0x20;

/// Where a call puts the interface that it has made.
pub(crate) type Made = *mut *mut c_void;

/// `ND2_ADAPTER_INFO`.
#[repr(C)]
pub(crate) struct AdapterInfo {
    pub(crate) info_version: u32,
    pub(crate) vendor_id: u16,
    pub(crate) device_id: u16,
    pub(crate) adapter_id: u64,
    pub(crate) max_registration_size: usize,
    pub(crate) max_window_size: usize,
    pub(crate) max_initiator_sge: u32,
    pub(crate) max_receive_sge: u32,
    pub(crate) max_read_sge: u32,
    pub(crate) max_transfer_length: u32,
    pub(crate) max_inline_data_size: u32,
    pub(crate) max_inbound_read_limit: u32,
    pub(crate) max_outbound_read_limit: u32,
    pub(crate) max_receive_queue_depth: u32,
    pub(crate) max_initiator_queue_depth: u32,
    pub(crate) max_shared_receive_queue_depth: u32,
    pub(crate) max_completion_queue_depth: u32,
    pub(crate) inline_request_threshold: u32,
    pub(crate) large_request_threshold: u32,
    pub(crate) max_caller_data: u32,
    pub(crate) max_callee_data: u32,
    pub(crate) adapter_flags: u32,
}

/// `ND2_REQUEST_TYPE`.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(C)]
pub(crate) enum RequestType {
    Receive,
    Send,
    Bind,
    Invalidate,
    Read,
    Write,
}

/// `ND2_RESULT`. The contexts are pointers that only the program follows.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct WorkResult {
    pub(crate) status: HRESULT,
    pub(crate) bytes_transferred: u32,
    pub(crate) queue_pair_context: usize,
    pub(crate) request_context: usize,
    pub(crate) request_type: RequestType,
}

/// `ND2_SGE`.
#[repr(C)]
pub(crate) struct Sge {
    pub(crate) buffer: *const u8,
    pub(crate) length: u32,
    pub(crate) token: u32,
}

#[interface("49EAE6C1-76C4-46D0-8003-5C2EAA2C9A8E")]
pub(crate) unsafe trait IND2Provider: IUnknown {
    fn QueryAddressList(&self, list: *mut SOCKET_ADDRESS_LIST, size: *mut u32) -> HRESULT;
    fn ResolveAddress(&self, address: *const SOCKADDR, size: u32, id: *mut u64) -> HRESULT;
    fn OpenAdapter(&self, iid: *const GUID, id: u64, made: Made) -> HRESULT;
}

#[interface("D89C798C-4823-4D69-846C-DFDCCFF9E5F3")]
pub(crate) unsafe trait IND2Adapter: IUnknown {
    fn CreateOverlappedFile(&self, file: *mut HANDLE) -> HRESULT;
    fn Query(&self, info: *mut AdapterInfo, size: *mut u32) -> HRESULT;
    fn QueryAddressList(&self, list: *mut SOCKET_ADDRESS_LIST, size: *mut u32) -> HRESULT;
    fn CreateCompletionQueue(
        &self,
        iid: *const GUID,
        file: HANDLE,
        depth: u32,
        group: u16,
        affinity: usize,
        made: Made,
    ) -> HRESULT;
    fn CreateMemoryRegion(&self, iid: *const GUID, file: HANDLE, made: Made) -> HRESULT;
    fn CreateMemoryWindow(&self, iid: *const GUID, made: Made) -> HRESULT;
    fn CreateSharedReceiveQueue(
        &self,
        iid: *const GUID,
        file: HANDLE,
        depth: u32,
        segments: u32,
        threshold: u32,
        group: u16,
        affinity: usize,
        made: Made,
    ) -> HRESULT;
    fn CreateQueuePair(
        &self,
        iid: *const GUID,
        receive_cq: Ref<IUnknown>,
        initiator_cq: Ref<IUnknown>,
        context: usize,
        receive_depth: u32,
        initiator_depth: u32,
        receive_segments: u32,
        initiator_segments: u32,
        inline_bytes: u32,
        made: Made,
    ) -> HRESULT;
    fn CreateQueuePairWithSrq(
        &self,
        iid: *const GUID,
        receive_cq: Ref<IUnknown>,
        initiator_cq: Ref<IUnknown>,
        srq: Ref<IUnknown>,
        context: usize,
        initiator_depth: u32,
        initiator_segments: u32,
        inline_bytes: u32,
        made: Made,
    ) -> HRESULT;
    fn CreateConnector(&self, iid: *const GUID, file: HANDLE, made: Made) -> HRESULT;
    fn CreateListener(&self, iid: *const GUID, file: HANDLE, made: Made) -> HRESULT;
}

#[interface("ABF72719-B016-4A40-A6F7-622791A7044C")]
pub(crate) unsafe trait IND2Overlapped: IUnknown {
    fn CancelOverlappedRequests(&self) -> HRESULT;
    fn GetOverlappedResult(&self, overlapped: *mut OVERLAPPED, wait: i32) -> HRESULT;
}

#[interface("20CC445E-64A0-4CBB-AA75-F6A7251FDA9E")]
pub(crate) unsafe trait IND2CompletionQueue: IND2Overlapped {
    fn GetNotifyAffinity(&self, group: *mut u16, affinity: *mut usize) -> HRESULT;
    fn Resize(&self, depth: u32) -> HRESULT;
    fn Notify(&self, kind: u32, overlapped: *mut OVERLAPPED) -> HRESULT;
    fn GetResults(&self, results: *mut WorkResult, most: u32) -> u32;
}

#[interface("55DFEA2F-BC56-4982-8A45-0301BE46C413")]
pub(crate) unsafe trait IND2MemoryRegion: IND2Overlapped {
    fn Register(
        &self,
        buffer: *mut u8,
        length: usize,
        flags: u32,
        overlapped: *mut OVERLAPPED,
    ) -> HRESULT;
    fn Deregister(&self, overlapped: *mut OVERLAPPED) -> HRESULT;
    fn GetLocalToken(&self) -> u32;
    fn GetRemoteToken(&self) -> u32;
}

#[interface("070FE1F5-0AB5-4361-88DB-974BA704D4B9")]
pub(crate) unsafe trait IND2MemoryWindow: IUnknown {
    fn GetRemoteToken(&self) -> u32;
}

#[interface("AABD67DC-459A-4DB1-826B-56CFCC278883")]
pub(crate) unsafe trait IND2SharedReceiveQueue: IND2Overlapped {
    fn GetNotifyAffinity(&self, group: *mut u16, affinity: *mut usize) -> HRESULT;
    fn Modify(&self, depth: u32, threshold: u32) -> HRESULT;
    fn Notify(&self, overlapped: *mut OVERLAPPED) -> HRESULT;
    fn Receive(&self, context: usize, list: *const Sge, count: u32) -> HRESULT;
}

#[interface("EEF2F332-B75D-4063-BCE3-3A0BAD2D02CE")]
pub(crate) unsafe trait IND2QueuePair: IUnknown {
    fn Flush(&self) -> HRESULT;
    fn Send(&self, context: usize, list: *const Sge, count: u32, flags: u32) -> HRESULT;
    fn Receive(&self, context: usize, list: *const Sge, count: u32) -> HRESULT;
    fn Bind(
        &self,
        context: usize,
        region: Ref<IUnknown>,
        window: Ref<IUnknown>,
        start: usize,
        length: usize,
        flags: u32,
    ) -> HRESULT;
    fn Invalidate(&self, context: usize, window: Ref<IUnknown>, flags: u32) -> HRESULT;
    fn Read(
        &self,
        context: usize,
        list: *const Sge,
        count: u32,
        address: u64,
        token: u32,
        flags: u32,
    ) -> HRESULT;
    fn Write(
        &self,
        context: usize,
        list: *const Sge,
        count: u32,
        address: u64,
        token: u32,
        flags: u32,
    ) -> HRESULT;
}

#[interface("7DD615C4-6B4C-4866-950C-F3B1D25A5302")]
pub(crate) unsafe trait IND2Connector: IND2Overlapped {
    fn Bind(&self, address: *const SOCKADDR, size: u32) -> HRESULT;
    fn Connect(
        &self,
        queue_pair: Ref<IUnknown>,
        peer: *const SOCKADDR,
        peer_size: u32,
        inbound_reads: u32,
        outbound_reads: u32,
        data: *const u8,
        data_size: u32,
        overlapped: *mut OVERLAPPED,
    ) -> HRESULT;
    fn CompleteConnect(&self, overlapped: *mut OVERLAPPED) -> HRESULT;
    fn Accept(
        &self,
        queue_pair: Ref<IUnknown>,
        inbound_reads: u32,
        outbound_reads: u32,
        data: *const u8,
        data_size: u32,
        overlapped: *mut OVERLAPPED,
    ) -> HRESULT;
    fn Reject(&self, data: *const u8, size: u32) -> HRESULT;
    fn GetReadLimits(&self, inbound: *mut u32, outbound: *mut u32) -> HRESULT;
    fn GetPrivateData(&self, data: *mut u8, size: *mut u32) -> HRESULT;
    fn GetLocalAddress(&self, address: *mut SOCKADDR, size: *mut u32) -> HRESULT;
    fn GetPeerAddress(&self, address: *mut SOCKADDR, size: *mut u32) -> HRESULT;
    fn NotifyDisconnect(&self, overlapped: *mut OVERLAPPED) -> HRESULT;
    fn Disconnect(&self, overlapped: *mut OVERLAPPED) -> HRESULT;
}

#[interface("65D23D83-3A57-4E02-86A4-350165C2D130")]
pub(crate) unsafe trait IND2Listener: IND2Overlapped {
    fn Bind(&self, address: *const SOCKADDR, size: u32) -> HRESULT;
    fn Listen(&self, backlog: u32) -> HRESULT;
    fn GetLocalAddress(&self, address: *mut SOCKADDR, size: *mut u32) -> HRESULT;
    fn GetConnectionRequest(
        &self,
        connector: Ref<IUnknown>,
        overlapped: *mut OVERLAPPED,
    ) -> HRESULT;
}
