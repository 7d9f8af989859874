//! Address handles: where datagrams go.

use alloc::vec::Vec;
use core::net::IpAddr;

use winverbs_abi::{AhCreate, Created, Handle, Status};
use winverbs_framework::heap::{self, Map};
use winverbs_framework::network::{Network, Recipient};
use winverbs_framework::{Lock, Passive, Platform, Shared};
use winverbs_roce::wire::Envelope;

use crate::device::adapter::PORT;
use crate::ioctl::dispatch::Serve;
use crate::ioctl::objects::Object;
use crate::path::destination::Lease;
use crate::{Driver, Provider};

/// How unreliable packets get to one instance of the driver, or to another machine.
pub(crate) struct DatagramPath<P: Platform> {
    pub(crate) destination: Lease<P>,
    pub(crate) addresses: Envelope,
    /// The peer is on this machine, so the packets wait for room in its socket.
    pub(crate) is_paced: bool,
}

impl<P: Platform> DatagramPath<P> {
    pub(crate) fn find(
        irql: &Passive,
        driver: &Driver<P>,
        interface: u32,
        addresses: Envelope,
        instance: u8,
    ) -> Result<Shared<Self>, Status> {
        let (Envelope { source, destination }, network) = (addresses, driver.host.network());
        let recipient = Recipient::Instance(instance);
        let route = network.route(irql, interface, source, destination, recipient)?;
        let is_paced = driver.adapter_of(destination, 0).is_ok();
        heap::share(Self { destination: driver.destinations.lease(route)?, addresses, is_paced })
    }

    /// A datagram's receiver is told its addresses, so they travel with it if the route has others.
    pub(crate) fn envelope(&self) -> Option<Envelope> {
        let flow = &self.destination.route.flow;
        let on_the_wire = Envelope { source: flow.source, destination: flow.destination };
        (on_the_wire != self.addresses).then_some(self.addresses)
    }
}

pub(crate) struct AddressHandle<P: Platform> {
    pub(crate) pd: Handle,
    interface: u32,
    /// To another machine this is the only way; on this one it leads to this instance.
    first: Shared<DatagramPath<P>>,
    own_instance: u8,
    /// Found as they are needed, since only a queue pair's number tells its instance.
    to_other_instances: Lock<P, Vec<PathTo<P>>>,
}

/// An instance, and the way to it.
type PathTo<P> = (u8, Shared<DatagramPath<P>>);

/// One provider's address handles, for queue pairs to read under their locks.
pub(crate) type AddressHandles<P> = Lock<P, Map<Handle, Shared<AddressHandle<P>>>>;

impl<P: Platform> AddressHandle<P> {
    /// `None` until [`find_path`](Self::find_path) has been called.
    #[inline]
    pub(crate) fn way(&self, instance: u8) -> Option<Shared<DatagramPath<P>>> {
        if !self.first.destination.route.is_local || [0, instance].contains(&self.own_instance) {
            return Some(self.first.clone());
        }
        let ways = self.to_other_instances.read();
        let (_, way) = ways.iter().find(|(known, _)| *known == instance)?;
        (!way.destination.is_gone()).then(|| way.clone())
    }

    pub(crate) fn find_path(
        &self,
        irql: &Passive,
        driver: &Driver<P>,
        instance: u8,
    ) -> Result<(), Status> {
        let way = DatagramPath::find(irql, driver, self.interface, self.first.addresses, instance)?;
        let mut ways = self.to_other_instances.lock();
        ways.retain(|(known, _)| *known != instance);
        heap::push(&mut ways, (instance, way))
    }
}

impl<P: Platform> Serve<P> for AhCreate {
    fn serve(self, irql: &Passive, provider: &Provider<P>) -> Result<Created, Status> {
        let (driver, adapter) = (&provider.driver, provider.objects.pd(self.pd)?.adapter.clone());
        adapter.check_present()?;
        if self.port != PORT {
            return Err(Status::INVALID_PARAMETER_1);
        }
        let source: IpAddr = adapter.gid(self.gid_index).ok_or(Status::INVALID_ADDRESS)?;
        let addresses = Envelope { source, destination: self.peer_gid.address() };
        let (interface, own_instance) = (adapter.interface, driver.host.network().instance());
        let address = heap::share(AddressHandle {
            pd: self.pd,
            interface,
            first: DatagramPath::find(irql, driver, interface, addresses, own_instance)?,
            own_instance,
            to_other_instances: Lock::new(Vec::new()),
        })?;
        let handle = provider.objects.insert([self.pd], |handle| {
            provider.addresses.lock().insert(handle, address).map(|()| Object::AddressHandle)
        })?;
        Ok(Created { handle })
    }
}
