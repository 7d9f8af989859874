//! `IND2Connector`.

use std::sync::Arc;

use windows_core::{HRESULT, IUnknown, Ref, implement};
use winverbs_abi::limits::REQUEST_DATA;

use crate::address;
use crate::call::{exchange_size, guard, guard_status, object_of, private_data, put};
use crate::connection::{Connection, MAX_CALLEE_DATA, ReadLimits};
use crate::domain::Domain;
use crate::overlapped::{Requests, implement_overlapped};
use crate::queue_pair::{Pair, QueuePair};
use crate::spi::*;
use crate::status::{Result, Status, require};

#[implement(IND2Connector, Agile = false)]
pub(crate) struct Connector {
    requests: Requests,
    pub(crate) connection: Arc<Connection>,
}

implement_overlapped!(Connector_Impl);

impl Connector {
    pub(crate) fn new(domain: &Arc<Domain>, file: HANDLE) -> Result<Self> {
        Ok(Self {
            requests: Requests::on(&domain.files, file)?,
            connection: Connection::new(domain),
        })
    }

    fn pair<'a>(&self, queue_pair: &'a Ref<'_, IUnknown>) -> Result<&'a Arc<Pair>> {
        let pair = object_of::<QueuePair>(queue_pair).map(|object| &object.0);
        let is_ours = |pair: &&Arc<Pair>| Arc::ptr_eq(&pair.domain, &self.connection.domain);
        pair.filter(is_ours).ok_or(Status::parameter(1))
    }
}

impl Drop for Connector {
    fn drop(&mut self) {
        // First, so that the end of the connection is not taken for the peer's doing.
        let _ = self.requests.cancel();
        self.connection.close();
    }
}

impl IND2Connector_Impl for Connector_Impl {
    unsafe fn Bind(&self, address: *const SOCKADDR, size: u32) -> HRESULT {
        // SAFETY: by the contract.
        guard(|| self.connection.bind(unsafe { address::read(address, size) }?))
    }

    unsafe fn Connect(
        &self,
        queue_pair: Ref<IUnknown>,
        peer: *const SOCKADDR,
        peer_size: u32,
        inbound: u32,
        outbound: u32,
        data: *const u8,
        data_size: u32,
        overlapped: *mut OVERLAPPED,
    ) -> HRESULT {
        guard_status(|| {
            let pair = self.pair(&queue_pair)?;
            // SAFETY: by the contract.
            let (peer, data, request) = unsafe {
                (
                    address::read(peer, peer_size)?,
                    private_data(data, data_size, REQUEST_DATA)?,
                    self.requests.prepare(overlapped)?,
                )
            };
            self.connection.connect(request, (pair, peer), ReadLimits { inbound, outbound }, data)
        })
    }

    unsafe fn CompleteConnect(&self, overlapped: *mut OVERLAPPED) -> HRESULT {
        guard_status(|| {
            // SAFETY: by the contract.
            self.connection.complete_connect(unsafe { self.requests.prepare(overlapped) }?)
        })
    }

    unsafe fn Accept(
        &self,
        queue_pair: Ref<IUnknown>,
        inbound: u32,
        outbound: u32,
        data: *const u8,
        data_size: u32,
        overlapped: *mut OVERLAPPED,
    ) -> HRESULT {
        guard_status(|| {
            let pair = self.pair(&queue_pair)?;
            // SAFETY: by the contract.
            let (data, request) = unsafe {
                (
                    private_data(data, data_size, MAX_CALLEE_DATA)?,
                    self.requests.prepare(overlapped)?,
                )
            };
            self.connection.accept(request, pair, ReadLimits { inbound, outbound }, data)
        })
    }

    unsafe fn Reject(&self, data: *const u8, size: u32) -> HRESULT {
        // SAFETY: by the contract.
        guard(|| self.connection.reject(unsafe { private_data(data, size, MAX_CALLEE_DATA) }?))
    }

    unsafe fn GetReadLimits(&self, inbound: *mut u32, outbound: *mut u32) -> HRESULT {
        guard(|| {
            let limits = self.connection.read_limits()?;
            // SAFETY: by the contract. Either may be null.
            let _ = unsafe { (put(inbound, limits.inbound), put(outbound, limits.outbound)) };
            Ok(())
        })
    }

    unsafe fn GetPrivateData(&self, buffer: *mut u8, size: *mut u32) -> HRESULT {
        guard(|| {
            let data = self.connection.private_data()?;
            // SAFETY: by the contract.
            let room = unsafe { exchange_size(buffer, size, data.len()) }?;
            if room > 0 {
                // SAFETY: it has that room.
                unsafe { buffer.copy_from_nonoverlapping(data.as_ptr(), data.len().min(room)) };
            }
            require(data.len() <= room, Status::BUFFER_OVERFLOW)
        })
    }

    unsafe fn GetLocalAddress(&self, address: *mut SOCKADDR, size: *mut u32) -> HRESULT {
        // SAFETY: by the contract.
        guard(|| unsafe { address::write(address, size, self.connection.addresses()?[0]) })
    }

    unsafe fn GetPeerAddress(&self, address: *mut SOCKADDR, size: *mut u32) -> HRESULT {
        // SAFETY: by the contract.
        guard(|| unsafe { address::write(address, size, self.connection.addresses()?[1]) })
    }

    unsafe fn NotifyDisconnect(&self, overlapped: *mut OVERLAPPED) -> HRESULT {
        guard_status(|| {
            // SAFETY: by the contract.
            self.connection.notify_disconnect(unsafe { self.requests.prepare(overlapped) }?)
        })
    }

    unsafe fn Disconnect(&self, overlapped: *mut OVERLAPPED) -> HRESULT {
        // SAFETY: by the contract.
        guard_status(|| self.connection.disconnect(unsafe { self.requests.prepare(overlapped) }?))
    }
}
