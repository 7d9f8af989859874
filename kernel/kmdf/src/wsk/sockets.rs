//! One socket for each local address in use, open for as long as it is leased.

use alloc::vec::Vec;
use core::cell::UnsafeCell;

use core::net::{IpAddr, SocketAddr};
use core::ptr::{null, null_mut};

use wdk_sys::{DEVICE_OBJECT, PEPROCESS, ntddk};
use winverbs_abi::Status;
use winverbs_framework::{Passive, Shared, heap};

use super::inbox::Inbox;
use super::udp::Udp;

use crate::headers::wsk::{
    self, WSK_CLIENT_DISPATCH, WSK_CLIENT_NPI, WSK_PROVIDER_NPI, WSK_REGISTRATION,
};
use crate::object::{Handle, check};
use crate::sync::{WaitLock, nap_until};

const PROVIDER_WAIT_MILLISECONDS: u32 = 5000;

static CLIENT: WSK_CLIENT_NPI = WSK_CLIENT_NPI {
    ClientContext: 0,
    Dispatch: &WSK_CLIENT_DISPATCH {
        Version: wsk::WSK_VERSION_1_0,
        Reserved: 0,
        WskClientEvent: 0,
    },
};

/// Invariant: registered, with the provider captured. It is dropped at passive level, after the
/// last socket has closed.
pub(crate) struct Client {
    registration: Shared<UnsafeCell<WSK_REGISTRATION>>,
    pub(crate) provider: WSK_PROVIDER_NPI,
}

impl Client {
    fn register(_: &Passive) -> Result<Self, Status> {
        let registration = heap::share(UnsafeCell::new(WSK_REGISTRATION::default()))?;
        let mut provider = WSK_PROVIDER_NPI { Client: null_mut(), Dispatch: null() };
        // SAFETY: at passive level; both structures stay in place until deregistration.
        unsafe {
            let place = registration.get();
            check(wsk::WskRegister(&CLIENT, place))?;
            check(wsk::WskCaptureProviderNPI(place, PROVIDER_WAIT_MILLISECONDS, &mut provider))
                .inspect_err(|_| wsk::WskDeregister(place))?;
        }
        Ok(Self { registration, provider })
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        // SAFETY: by the invariant.
        unsafe {
            wsk::WskReleaseProviderNPI(self.registration.get());
            wsk::WskDeregister(self.registration.get());
        }
    }
}

pub(crate) struct Sockets {
    device: Handle<DEVICE_OBJECT>,
    table: WaitLock<Table>,
}

struct Table {
    /// Made on first use: at boot the device may start before Winsock Kernel does.
    client: Option<Client>,
    /// A socket serves every process, so it belongs to the system's, which starts the device.
    owner: PEPROCESS,
    /// An entry that only the table holds is unused.
    open: Vec<Shared<Entry>>,
    /// Likewise.
    memberships: Vec<Shared<Membership>>,
}

// SAFETY: Winsock Kernel's client and the system process may be used from any thread.
unsafe impl Send for Table {}

/// Counted apart from the socket, which sends in flight hold too.
struct Entry(Shared<Udp>);

struct Membership {
    entry: Shared<Entry>,
    /// With the index of its interface.
    group: (IpAddr, u32),
}

impl Sockets {
    pub(crate) fn new(device: Handle<DEVICE_OBJECT>) -> Result<Self, Status> {
        // SAFETY: callable anywhere.
        let owner = unsafe { ntddk::IoGetCurrentProcess() };
        let table = Table { client: None, owner, open: Vec::new(), memberships: Vec::new() };
        Ok(Self { device, table: WaitLock::new(table)? })
    }

    pub(crate) fn close_unused(&self, irql: &Passive) {
        self.table.with(irql, |table| {
            for unused in table.memberships.extract_if(.., |membership| membership.is_unique()) {
                let Membership { entry, group } = &*unused;
                // SAFETY: the entry keeps the socket open.
                let leave =
                    || unsafe { entry.0.change_membership(irql, wsk::IP_DROP_MEMBERSHIP, *group) };
                // A membership that stayed would make the next join fail.
                nap_until(irql, || leave() != Err(Status::INSUFFICIENT_RESOURCES));
            }
            for entry in table.open.extract_if(.., |entry| entry.is_unique()) {
                // SAFETY: there is no lease to send on it, and it leaves the table.
                unsafe { entry.0.close(irql) };
            }
        });
    }

    /// Every socket must have been closed.
    pub(crate) fn deregister(&self, irql: &Passive) {
        self.table.with(irql, |table| table.client = None);
    }
}

/// Keeps a socket open. [`Sockets::close_unused`] should follow its drop.
pub(crate) struct Lease {
    membership: Option<Shared<Membership>>,
    entry: Shared<Entry>,
}

impl Lease {
    pub(crate) fn new(
        irql: &Passive,
        Sockets { device, table }: &Sockets,
        inbox: &Shared<Inbox>,
        address: SocketAddr,
    ) -> Result<Self, Status> {
        let entry = table.with(irql, |table| {
            if let Some(entry) = table.open.iter().find(|entry| entry.0.address == address) {
                return Ok(entry.clone());
            }
            let client = match &mut table.client {
                Some(client) => client,
                absent => absent.insert(Client::register(irql)?),
            };
            table.open.try_reserve(1).map_err(heap::exhausted)?;
            let entry = heap::share(Entry(Udp::new(Handle(device.0), inbox, address)?))?;
            // SAFETY: the socket is new, and the table keeps it until it has been closed.
            unsafe { entry.0.open(irql, client, table.owner) }?;
            #[expect(clippy::disallowed_methods, reason = "the room is reserved")]
            table.open.push(entry.clone());
            Ok(entry)
        })?;
        Ok(Self { entry, membership: None })
    }

    /// Has a socket of the group's family and interface receive for it, while this lease lasts.
    pub(crate) fn join(
        &mut self,
        irql: &Passive,
        sockets: &Sockets,
        group: (IpAddr, u32),
    ) -> Result<(), Status> {
        let membership = sockets.table.with(irql, |table| {
            if let Some(known) = table.memberships.iter().find(|known| known.group == group) {
                return Ok(known.clone());
            }
            table.memberships.try_reserve(1).map_err(heap::exhausted)?;
            let membership = heap::share(Membership { entry: Shared::clone(&self.entry), group })?;
            // SAFETY: the lease keeps the socket open.
            unsafe { self.udp().change_membership(irql, wsk::IP_ADD_MEMBERSHIP, group) }?;
            #[expect(clippy::disallowed_methods, reason = "the room is reserved")]
            table.memberships.push(membership.clone());
            Ok(membership)
        })?;
        self.membership = Some(membership);
        Ok(())
    }

    pub(crate) fn udp(&self) -> &Shared<Udp> {
        &self.entry.0
    }
}
