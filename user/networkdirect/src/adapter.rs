//! `IND2Adapter`.

use std::sync::Arc;

use windows_core::{GUID, HRESULT, IUnknown, Ref, implement};
use winverbs_abi::limits::*;

use crate::address::{self, addresses_of};
use crate::call::{create, exchange_size, guard, object_of, put};
use crate::completion_queue::CompletionQueue;
use crate::connection::MAX_CALLEE_DATA;
use crate::connector::Connector;
use crate::domain::Domain;
use crate::listener::Listener;
use crate::memory::{MAX_REGISTRATION, MemoryRegion, MemoryWindow};
use crate::queue_pair::{INLINE_THRESHOLD, Pair, QueuePair, Receives};
use crate::results::Results;
use crate::shared_receive_queue::SharedReceiveQueue;
use crate::spi::*;
use crate::status::{Result, Status, require};

/// Below this, a program does better to copy a message than to register its memory and ask the peer
/// to read it.
const LARGE_REQUEST_THRESHOLD: u32 = 64 << 10;

#[implement(IND2Adapter, Agile = false)]
pub(crate) struct Adapter(pub(crate) Arc<Domain>);

impl Adapter {
    fn info(&self, info_version: u32) -> AdapterInfo {
        AdapterInfo {
            info_version,
            // It is no PCI device.
            vendor_id: 0,
            device_id: 0,
            adapter_id: self.0.device().guid(),
            max_registration_size: MAX_REGISTRATION,
            max_window_size: MAX_REGISTRATION,
            max_initiator_sge: SEGMENTS,
            max_receive_sge: SEGMENTS,
            max_read_sge: SEGMENTS,
            max_transfer_length: MESSAGE_BYTES,
            max_inline_data_size: INLINE_BYTES,
            max_inbound_read_limit: READ_DEPTH.into(),
            max_outbound_read_limit: READ_DEPTH.into(),
            max_receive_queue_depth: QUEUE_DEPTH,
            max_initiator_queue_depth: QUEUE_DEPTH,
            max_shared_receive_queue_depth: QUEUE_DEPTH,
            max_completion_queue_depth: CQ_DEPTH,
            inline_request_threshold: INLINE_THRESHOLD,
            large_request_threshold: LARGE_REQUEST_THRESHOLD,
            max_caller_data: REQUEST_DATA as u32,
            max_callee_data: MAX_CALLEE_DATA as u32,
            // Packets are placed in order, and a message's last byte is stored last.
            adapter_flags: ND_ADAPTER_FLAG_IN_ORDER_DMA_SUPPORTED
                | ND_ADAPTER_FLAG_CQ_RESIZE_SUPPORTED
                | ND_ADAPTER_FLAG_LOOPBACK_CONNECTIONS_SUPPORTED,
        }
    }

    /// The completion queues of a new queue pair, which are its second and third parameters.
    fn queues(
        &self,
        receives: Ref<IUnknown>,
        initiator: Ref<IUnknown>,
    ) -> Result<[Arc<Results>; 2]> {
        let results = |queue: Ref<IUnknown>, position| {
            let is_ours = |queue: &&CompletionQueue| Arc::ptr_eq(&queue.domain, &self.0);
            let results = object_of(&queue).filter(is_ours).map(|queue| queue.results.clone());
            results.ok_or(Status::parameter(position))
        };
        Ok([results(receives, 2)?, results(initiator, 3)?])
    }
}

impl IND2Adapter_Impl for Adapter_Impl {
    unsafe fn CreateOverlappedFile(&self, file: *mut HANDLE) -> HRESULT {
        guard(|| {
            require(!file.is_null(), Status::INVALID_PARAMETER)?;
            // SAFETY: by the contract.
            unsafe { put(file, self.0.files.create()?) }
        })
    }

    unsafe fn Query(&self, info: *mut AdapterInfo, size: *mut u32) -> HRESULT {
        guard(|| {
            // SAFETY: by the contract.
            let room = unsafe { exchange_size(info, size, size_of::<AdapterInfo>()) }?;
            require(size_of::<AdapterInfo>() <= room, Status::BUFFER_OVERFLOW)?;
            // SAFETY: it has the room, and the program has set the version.
            let version = unsafe { info.cast::<u32>().read_unaligned() };
            // The documentation gives the first, and Microsoft's programs the second.
            require([ND_VERSION_1, ND_VERSION_2].contains(&version), Status::INVALID_PARAMETER)?;
            // SAFETY: it has the room.
            unsafe { put(info, self.info(version)) }
        })
    }

    unsafe fn QueryAddressList(&self, list: *mut SOCKET_ADDRESS_LIST, size: *mut u32) -> HRESULT {
        // SAFETY: by the contract.
        guard(|| unsafe { address::write_list(list, size, addresses_of(self.0.device())?) })
    }

    unsafe fn CreateCompletionQueue(
        &self,
        iid: *const GUID,
        file: HANDLE,
        depth: u32,
        _group: u16,
        _affinity: usize,
        made: Made,
    ) -> HRESULT {
        // SAFETY: by the contract.
        unsafe { create(iid, made, || CompletionQueue::new(&self.0, file, depth)) }
    }

    unsafe fn CreateMemoryRegion(&self, iid: *const GUID, file: HANDLE, made: Made) -> HRESULT {
        // SAFETY: by the contract.
        unsafe { create(iid, made, || MemoryRegion::new(&self.0, file)) }
    }

    unsafe fn CreateMemoryWindow(&self, iid: *const GUID, made: Made) -> HRESULT {
        // SAFETY: by the contract.
        unsafe { create(iid, made, || MemoryWindow::new(&self.0)) }
    }

    unsafe fn CreateSharedReceiveQueue(
        &self,
        iid: *const GUID,
        file: HANDLE,
        depth: u32,
        segments: u32,
        threshold: u32,
        _group: u16,
        _affinity: usize,
        made: Made,
    ) -> HRESULT {
        let make = || SharedReceiveQueue::new(&self.0, file, [depth, segments, threshold]);
        // SAFETY: by the contract.
        unsafe { create(iid, made, make) }
    }

    unsafe fn CreateQueuePair(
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
    ) -> HRESULT {
        let make = || {
            let queues = self.queues(receive_cq, initiator_cq)?;
            let receives = Receives::Own { depth: receive_depth, segments: receive_segments };
            let initiator = [initiator_depth, initiator_segments, inline_bytes];
            Ok(QueuePair(Pair::new(&self.0, queues, context, receives, initiator)?.into()))
        };
        // SAFETY: by the contract.
        unsafe { create(iid, made, make) }
    }

    unsafe fn CreateQueuePairWithSrq(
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
    ) -> HRESULT {
        let make = || {
            let queues = self.queues(receive_cq, initiator_cq)?;
            let is_ours = |queue: &&SharedReceiveQueue| Arc::ptr_eq(&queue.domain, &self.0);
            let shared = object_of(&srq).filter(is_ours).ok_or(Status::parameter(4))?;
            let receives = Receives::Shared(&shared.srq);
            let initiator = [initiator_depth, initiator_segments, inline_bytes];
            Ok(QueuePair(Pair::new(&self.0, queues, context, receives, initiator)?.into()))
        };
        // SAFETY: by the contract.
        unsafe { create(iid, made, make) }
    }

    unsafe fn CreateConnector(&self, iid: *const GUID, file: HANDLE, made: Made) -> HRESULT {
        // SAFETY: by the contract.
        unsafe { create(iid, made, || Connector::new(&self.0, file)) }
    }

    unsafe fn CreateListener(&self, iid: *const GUID, file: HANDLE, made: Made) -> HRESULT {
        // SAFETY: by the contract.
        unsafe { create(iid, made, || Listener::new(&self.0, file)) }
    }
}
