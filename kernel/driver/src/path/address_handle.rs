//! Address handles: where datagrams go.

use alloc::vec::Vec;

use winverbs_abi::{Handle, IpFields, Status};
use winverbs_framework::heap::{self, Map};
use winverbs_framework::network::{AddressHeader, Network, Recipient};
use winverbs_framework::{Lock, Passive, Platform, Shared};
use winverbs_roce::Mtu;

use super::Paths;
use super::destination::Lease;
use super::output::Carriage;

/// How unreliable packets get to one instance of the driver, or to another machine.
pub(crate) struct DatagramPath<P: Platform> {
    pub(crate) destination: Lease<P>,
    pub(crate) addresses: AddressHeader,
    /// The peer is on this machine, so the packets wait for room in its socket.
    pub(crate) is_paced: bool,
}

impl<P: Platform> DatagramPath<P> {
    pub(crate) fn find(
        irql: &Passive,
        paths: &Paths<P>,
        interface: u32,
        addresses: AddressHeader,
        instance: u16,
    ) -> Result<Shared<Self>, Status> {
        let (AddressHeader { source, destination, .. }, network) =
            (addresses, paths.host.network());
        let recipient = Recipient::Instance(instance);
        let route = network.route(irql, interface, source, destination, recipient)?;
        let is_paced = paths.adapter_of(destination, 0).is_ok();
        let mtu =
            paths.find_adapter(|it| it.interface == interface).map_or(Mtu::MIN, |it| it.mtu());
        heap::share(Self {
            destination: paths.destinations.lease(network, route, mtu)?,
            addresses,
            is_paced,
        })
    }

    /// A datagram's receiver is told its addresses, so they travel with it if the route has others.
    pub(crate) fn address_header(&self) -> Option<AddressHeader> {
        let flow = &self.destination.route.flow;
        let AddressHeader { source, destination, .. } = self.addresses;
        ((flow.source, flow.destination) != (source, destination)).then_some(self.addresses)
    }

    /// An address header has the IP fields in it.
    pub(crate) fn carriage(&self) -> Carriage {
        let ip =
            if self.address_header().is_some() { IpFields::DEFAULT } else { self.addresses.ip };
        Carriage { to_winverbs: false, ip }
    }
}

pub(crate) struct AddressHandle<P: Platform> {
    pub(crate) pd: Handle,
    interface: u32,
    /// To another machine this is the only way; on this one it leads to this instance.
    first: Shared<DatagramPath<P>>,
    own_instance: u16,
    /// Found as they are needed, since only a queue pair's number tells its instance.
    to_other_instances: Lock<P, Vec<PathTo<P>>>,
}

/// An instance, and the way to it.
type PathTo<P> = (u16, Shared<DatagramPath<P>>);

/// One provider's address handles, for queue pairs to read under their locks.
pub(crate) type AddressHandles<P> = Lock<P, Map<Handle, Shared<AddressHandle<P>>>>;

impl<P: Platform> AddressHandle<P> {
    pub(crate) fn new(
        irql: &Passive,
        paths: &Paths<P>,
        pd: Handle,
        interface: u32,
        addresses: AddressHeader,
    ) -> Result<Self, Status> {
        let own_instance = paths.host.network().instance();
        let first = DatagramPath::find(irql, paths, interface, addresses, own_instance)?;
        Ok(Self { pd, interface, first, own_instance, to_other_instances: Lock::new(Vec::new()) })
    }

    /// `None` until [`find_path`](Self::find_path) has been called.
    #[inline]
    pub(crate) fn path(&self, instance: u16) -> Option<Shared<DatagramPath<P>>> {
        if !self.first.destination.route.is_local || [0, instance].contains(&self.own_instance) {
            return Some(self.first.clone());
        }
        let known = self.to_other_instances.read();
        let (_, path) = known.iter().find(|(to, _)| *to == instance)?;
        (!path.destination.is_gone()).then(|| path.clone())
    }

    pub(crate) fn find_path(
        &self,
        irql: &Passive,
        paths: &Paths<P>,
        instance: u16,
    ) -> Result<(), Status> {
        let path = DatagramPath::find(irql, paths, self.interface, self.first.addresses, instance)?;
        let mut known = self.to_other_instances.lock();
        known.retain(|(to, _)| *to != instance);
        heap::push(&mut known, (instance, path))
    }
}
