//! The ioctls of queue pairs, address handles and multicast groups.

use core::net::IpAddr;

use winverbs_abi::ring::Shape;
use winverbs_abi::{
    AhCreate, CounterValue, Created, Gid, Handle, Nothing, QpAttach, QpAttributes, QpCounterList,
    QpCreate, QpCreated, QpDetach, QpDoorbell, QpKind, QpMask, QpModify, QpNotify, QpQuery,
    QpState, Status, limits,
};
use winverbs_framework::network::{AddressHeader, Network};
use winverbs_framework::{Passive, Platform, Request, Resource, Shared, heap};

use super::dispatch::{Entries, List, Pend, Serve, or_fail};
use super::driver::Driver;
use super::objects::Object;
use super::provider::Provider;
use crate::device::adapter::PORT;
use crate::path::address_handle::AddressHandle;
use crate::qp::{CONTROLLED_QKEY, ProviderOwner, Qp, RingQueues};
use crate::queue::waiters::Waiters;

/// Does what [`QpDoorbell`] does for one queue pair, for a host in the caller's own process.
pub struct Doorbell<P: Platform> {
    driver: Shared<Driver<P>>,
    qp: Shared<Qp<P>>,
}

impl<P: Platform> Provider<P> {
    pub fn doorbell(&self, qp: Handle) -> Result<Doorbell<P>, Status> {
        Ok(Doorbell { driver: self.driver.clone(), qp: self.objects.qp(qp)? })
    }
}

impl<P: Platform> Doorbell<P> {
    #[inline]
    pub fn ring(&self, irql: &Passive) {
        self.qp.serve(irql, &self.driver.engine);
    }
}

impl<P: Platform> Serve<P> for QpDoorbell {
    fn serve(self, irql: &Passive, provider: &Provider<P>) -> Result<Nothing, Status> {
        provider.objects.qp(self.qp)?.serve(irql, &provider.driver.engine);
        Ok(Nothing {})
    }
}

impl<P: Platform> Serve<P> for QpCreate {
    fn serve(self, irql: &Passive, provider: &Provider<P>) -> Result<QpCreated, Status> {
        let (engine, objects) = (&provider.driver.engine, &provider.objects);
        let adapter = provider.adapter_of_pd(self.pd)?;
        let (send_cq, receive_cq) = (objects.cq(self.send_cq)?, objects.cq(self.receive_cq)?);
        if [&send_cq, &receive_cq].iter().any(|cq| !Shared::ptr_eq(&cq.adapter, &adapter)) {
            return Err(Status::DIFFERENT_DEVICE);
        }
        let kind = QpKind::from_code(self.kind).ok_or(Status::INVALID_PARAMETER)?;
        if u32::from(self.max_send_segments.max(self.max_receive_segments)) > limits::SEGMENTS {
            return Err(Status::SEGMENT_LIMIT);
        }
        if self.max_inline_bytes > limits::INLINE_BYTES {
            return Err(Status::INLINE_LIMIT);
        }
        let srq = (self.srq != Handle::NONE).then(|| objects.srq(self.srq)).transpose()?;
        let has_no_ring = (self.receive_ring, self.max_receive_segments) == <_>::default();
        let receives = match &srq {
            None => Some(provider.map_receives(self.receive_ring, self.max_receive_segments)?),
            Some(srq) if srq.pd == self.pd && has_no_ring => None,
            Some(_) => return Err(Status::INVALID_PARAMETER),
        };
        let (depth, inline_bytes) = (self.send_ring.entries, self.max_inline_bytes as u16);
        let shape = Shape::sends(depth, self.max_send_segments, inline_bytes);
        let sends = provider.map_ring(self.send_ring, shape, limits::QUEUE_DEPTH)?;
        let owner = ProviderOwner {
            queues: RingQueues { send_cq, receive_cq, srq },
            waiters: Waiters::new(&provider.session)?,
            addresses: provider.addresses.clone(),
            _charge: provider.session.charge(Resource::Memory, Qp::<P>::heap_bytes(depth))?,
        };
        let qp = Qp::for_provider(
            irql,
            (&self, kind),
            (sends, receives),
            owner,
            provider.memory.clone(),
            engine,
        )?;
        let mut number = 0;
        let handle =
            objects.insert([self.pd, self.send_cq, self.receive_cq, self.srq], |handle| {
                let qp = engine.register(qp, handle)?;
                number = qp.number;
                Ok(Object::Qp(qp))
            })?;
        if (self.init_port, self.pkey_index) != (0, 0) {
            move_to_init(irql, provider, handle, &self)?;
        }
        Ok(QpCreated { handle, number, reserved: 0 })
    }
}

/// Destroys the queue pair if that fails.
#[inline(never)]
fn move_to_init<P: Platform>(
    irql: &Passive,
    provider: &Provider<P>,
    qp: Handle,
    create: &QpCreate,
) -> Result<Nothing, Status> {
    let (state, port, pkey_index) = (QpState::Init as u8, create.init_port, create.pkey_index);
    let attributes = QpAttributes { state, port, pkey_index, ..<_>::default() };
    let mask = (QpMask::STATE | QpMask::PORT | QpMask::PKEY_INDEX | QpMask::ACCESS).bits();
    let moved = QpModify { qp, mask, attributes, ..<_>::default() }.serve(irql, provider);
    moved.or_else(|status| provider.destroy(irql, qp).and(Err(status)))
}

impl<P: Platform> Serve<P> for QpModify {
    fn serve(self, irql: &Passive, provider: &Provider<P>) -> Result<Nothing, Status> {
        let mask = QpMask::from_bits(self.mask).ok_or(Status::QP_ATTRIBUTE_UNEXPECTED)?;
        let is_controlled =
            mask.contains(QpMask::QKEY) && self.attributes.qkey & CONTROLLED_QKEY != 0;
        if is_controlled && !provider.is_privileged {
            return Err(Status::ACCESS_DENIED);
        }
        provider.objects.qp(self.qp)?.modify(
            irql,
            &provider.driver.engine,
            mask,
            &self.attributes,
        )?;
        Ok(Nothing {})
    }
}

impl<P: Platform> Serve<P> for QpQuery {
    fn serve(self, _: &Passive, provider: &Provider<P>) -> Result<QpAttributes, Status> {
        Ok(provider.objects.qp(self.qp)?.attributes())
    }
}

impl<P: Platform> Pend<P> for QpNotify {
    fn begin(self, _: &Passive, provider: &Provider<P>, request: Request<P>) {
        or_fail!(request, provider.objects.qp(self.qp)).notify(request);
    }
}

impl<P: Platform> List<P> for QpCounterList {
    fn list(self, provider: &Provider<P>, entries: &mut Entries<'_, Self>) -> Result<(), Status> {
        let values = provider.objects.qp(self.qp)?.counts();
        entries.extend(values.into_iter().map(|value| CounterValue { value }));
        Ok(())
    }
}

impl<P: Platform> Serve<P> for AhCreate {
    fn serve(self, irql: &Passive, provider: &Provider<P>) -> Result<Created, Status> {
        let adapter = provider.adapter_of_pd(self.pd)?;
        if self.port != PORT {
            return Err(Status::INVALID_PARAMETER_1);
        }
        let source = adapter.gid(self.gid_index).ok_or(Status::INVALID_ADDRESS)?;
        let addresses =
            AddressHeader { source, destination: self.peer_gid.address(), ip: self.ip.cleaned() };
        let address = AddressHandle::new(
            irql,
            &provider.driver.engine,
            self.pd,
            adapter.interface,
            addresses,
        );
        let address = heap::share(address?)?;
        let handle = provider.objects.insert([self.pd], |handle| {
            provider.addresses.lock().insert(handle, address).map(|()| Object::AddressHandle)
        })?;
        Ok(Created { handle })
    }
}

fn group_of(gid: Gid) -> Result<IpAddr, Status> {
    Some(gid.address()).filter(IpAddr::is_multicast).ok_or(Status::NOT_MULTICAST)
}

impl<P: Platform> Serve<P> for QpAttach {
    fn serve(self, irql: &Passive, provider: &Provider<P>) -> Result<Nothing, Status> {
        let (engine, qp) = (&provider.driver.engine, provider.objects.qp(self.qp)?);
        let (group, adapter) = (group_of(self.group)?, &qp.adapter);
        if qp.kind != QpKind::Datagram {
            return Err(Status::WRONG_QP_KIND);
        }
        adapter.check_present()?;
        let address = adapter.addresses().find(|address| address.is_ipv4() == group.is_ipv4());
        let address = address.ok_or(Status::NETWORK_UNREACHABLE)?;
        let socket = engine.host.network().join(irql, adapter.interface, address, group)?;
        let mut groups = engine.groups.lock();
        qp.check_alive()?;
        groups.add(adapter, group, qp.number, socket).map(|()| Nothing {})
    }
}

impl<P: Platform> Serve<P> for QpDetach {
    fn serve(self, _: &Passive, provider: &Provider<P>) -> Result<Nothing, Status> {
        let (qp, group) = (provider.objects.qp(self.qp)?, group_of(self.group)?);
        let was_member =
            provider.driver.engine.groups.lock().remove(qp.number, |address| address == group);
        if was_member { Ok(Nothing {}) } else { Err(Status::INVALID_ADDRESS) }
    }
}
