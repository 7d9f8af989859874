//! `IND2Listener`.

use std::net::SocketAddr;
use std::sync::Arc;

use windows_core::{HRESULT, IUnknown, Ref, implement};
use winverbs::{Endpoint, ListenOptions};
use winverbs_abi::limits::BACKLOG;
use winverbs_locks::Mutex;

use crate::address;
use crate::call::{guard, guard_status, object_of};
use crate::connector::Connector;
use crate::domain::Domain;
use crate::overlapped::{Requests, implement_overlapped};
use crate::spi::*;
use crate::status::{Result, Status, require};

#[implement(IND2Listener, Agile = false)]
pub(crate) struct Listener {
    /// Dropped first, as its requests keep the port.
    requests: Requests,
    state: Mutex<State>,
    domain: Arc<Domain>,
}

#[derive(Default)]
struct State {
    address: Option<SocketAddr>,
    /// Between `Bind` and `Listen`.
    bound: Option<Endpoint>,
    listening: Option<Arc<winverbs::Listener>>,
}

implement_overlapped!(Listener_Impl);

impl Listener {
    pub(crate) fn new(domain: &Arc<Domain>, file: HANDLE) -> Result<Self> {
        let requests = Requests::on(&domain.files, file)?;
        Ok(Self { requests, state: Mutex::default(), domain: domain.clone() })
    }

    fn unbind(&self, state: &mut State) {
        let address = state.address.take();
        self.domain.listeners.lock().retain(|bound| Some(*bound) != address);
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.unbind(&mut self.state.lock());
    }
}

impl IND2Listener_Impl for Listener_Impl {
    unsafe fn Bind(&self, address: *const SOCKADDR, size: u32) -> HRESULT {
        guard(|| {
            // SAFETY: by the contract.
            let (wanted, mut state) = (unsafe { address::read(address, size) }?, self.state.lock());
            require(state.address.is_none(), Status::ADDRESS_ALREADY_ASSOCIATED)?;
            self.domain.check_local(wanted)?;
            let endpoint = self.domain.bind(wanted)?;
            let address = endpoint.local_address()?;
            self.domain.listeners.lock().push(address);
            (state.address, state.bound) = (Some(address), Some(endpoint));
            Ok(())
        })
    }

    unsafe fn Listen(&self, backlog: u32) -> HRESULT {
        guard(|| {
            let mut state = self.state.lock();
            let endpoint = state.bound.take().ok_or(Status::INVALID_DEVICE_STATE)?;
            let backlog = if backlog == 0 { BACKLOG } else { backlog.min(BACKLOG) };
            let listening = endpoint.listen(&ListenOptions::new().backlog(backlog as usize));
            state.listening = Some(Arc::new(listening.inspect_err(|_| self.unbind(&mut state))?));
            Ok(())
        })
    }

    /// MS-MPI asks before it listens, so a bound listener answers too.
    unsafe fn GetLocalAddress(&self, address: *mut SOCKADDR, size: *mut u32) -> HRESULT {
        guard(|| {
            let bound = self.state.lock().address.ok_or(Status::INVALID_DEVICE_STATE)?;
            // SAFETY: by the contract.
            unsafe { address::write(address, size, bound) }
        })
    }

    unsafe fn GetConnectionRequest(
        &self,
        connector: Ref<IUnknown>,
        overlapped: *mut OVERLAPPED,
    ) -> HRESULT {
        guard_status(|| {
            let connection = object_of::<Connector>(&connector).map(|object| &object.connection);
            let connection = connection.filter(|it| Arc::ptr_eq(&it.domain, &self.domain));
            let connection = connection.ok_or(Status::parameter(1))?;
            let listener =
                self.state.lock().listening.clone().ok_or(Status::INVALID_DEVICE_STATE)?;
            // SAFETY: by the contract.
            let request = unsafe { self.requests.prepare(overlapped) }?;
            let (step, domain) = (connection.queue()?, self.domain.clone());
            Ok(request.also_in(&connection.handshake).start(async move {
                loop {
                    // A wildcard covers this adapter alone. Dropping another's request rejects it.
                    let endpoint = listener.start_next_request()?.await?;
                    if domain.carries(&endpoint) {
                        return step.adopt(endpoint);
                    }
                }
            }))
        })
    }
}
