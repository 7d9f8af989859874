//! The dispatch of ioctls. Queues are made by calls of their own, since they have no rings.

use std::any::Any;
use std::sync::Arc;

use winverbs_abi::*;
use zerocopy::{Immutable, IntoBytes, TryFromBytes};

use super::Shared;
use crate::cm::Endpoint;
use crate::device::{Device, Path};
use crate::failure::{Failure, Result, locked_memory_limit};
use crate::ffi::ibv_device_attr;
use crate::memory::{Domain, Region, Window};
use crate::operation::Operation;
use crate::queue::{AddressHandle, CompletionQueue, QueuePair, SharedQueue};

/// Runs the arm for the ioctl with this code. `$finish` gets the ioctl's type and the arm's value.
macro_rules! dispatch {
    ($code:ident, $input:ident, $finish:expr, { $($ioctl:ident $fields:tt => $arm:expr,)* }) => {
        match $code {
            $($ioctl::CODE => {
                let given = $ioctl::try_read_from_bytes($input).map_err(|_| Status::INVALID_PARAMETER)?;
                let $ioctl $fields = given;
                return $finish(given, $arm);
            })*
            _ => {}
        }
    };
}

const DONE: Nothing = Nothing {};

fn put<I: Immediate>(output: &mut [u8], _: I, value: I::Output) -> Result<usize> {
    value.write_to_prefix(output).map_err(|_| Status::BUFFER_TOO_SMALL)?;
    Ok(size_of::<I::Output>())
}

fn put_list<I: Listing>(output: &mut [u8], _: I, entries: Vec<I::Entry>) -> Result<usize>
where
    [I::Entry]: IntoBytes + Immutable,
{
    let count = Count { total: entries.len() as u32, reserved: 0 };
    let bytes = count.as_bytes().iter().chain(entries.as_bytes());
    Ok(output.iter_mut().zip(bytes).map(|(to, from)| *to = *from).count())
}

impl Shared {
    fn get<T: Any + Send + Sync>(&self, handle: Handle) -> Result<Arc<T>> {
        self.objects.get(handle)
    }

    fn endpoint(&self, handle: Handle) -> Result<Arc<Endpoint>> {
        self.get(handle)
    }

    fn create<T: Any + Send + Sync>(&self, object: T) -> Result<Created> {
        self.objects.add(|_| Ok(Arc::new(object))).map(|(handle, _)| Created { handle })
    }

    pub(super) fn call(&self, code: u32, input: &[u8], output: &mut [u8]) -> Result<usize> {
        let (objects, devices) = (&self.objects, &self.manager.devices);
        dispatch!(code, input, |ioctl, value| put(output, ioctl, value), {
            Hello { .. } => self.limits(),
            DestroyMany { objects: all } => {
                all.into_iter().for_each(|object| objects.destroy(object));
                DONE
            },
            DeviceOpen { guid } => Created { handle: objects.add(|_| devices.with_guid(guid))?.0 },
            PortQuery { device, port, .. } => self.get::<Device>(device)?.port_info(port)?,
            PdCreate { device } => self.create(Domain::new(self.get(device)?)?)?,
            MrRegister { pd, replaces, pin, offset, length, address, access, .. } => {
                let domain = self.get::<Domain>(pd)?;
                if replaces != Handle::NONE {
                    return Err(domain.device.lacks("way to change a region and keep its keys"));
                }
                let access = Access::from_bits(access).ok_or(Status::INVALID_PARAMETER)?;
                let (handle, region) = objects.add(|handle| {
                    let memory = objects.claim(pin, offset, length, handle)?;
                    // SAFETY: whoever has pinned the memory keeps it until the pin, and so this region, ends.
                    unsafe { Region::new(&domain, memory, address, access) }.map(Arc::new)
                })?;
                MrRegistered { handle, local_key: region.local_key, remote_key: region.remote_key }
            },
            MwCreate { pd, kind, .. } => {
                let kind = WindowKind::from_code(kind).ok_or(Status::INVALID_PARAMETER)?;
                let window = Window::new(&self.get(pd)?, kind)?;
                MwCreated { key: window.key(), handle: self.create(window)?.handle, reserved: 0 }
            },
            AhCreate { pd, peer_gid, ip, gid_index, port, service_level, peer_lid, .. } => {
                let path = Path { port, gid_index, peer_gid, peer_lid, service_level, ip };
                self.create(AddressHandle::new(self.get(pd)?, path)?)?
            },
            SrqQuery { srq } => SrqInfo { limit: self.get::<SharedQueue>(srq)?.limit(), ..<_>::default() },
            QpModify { qp, mask, attributes, .. } => {
                let mask = QpMask::from_bits(mask).ok_or(Status::INVALID_PARAMETER)?;
                self.get::<QueuePair>(qp)?.modify(mask, &attributes).map(|()| DONE)?
            },
            QpQuery { qp } => self.get::<QueuePair>(qp)?.query()?,
            QpAttach { qp, group } => self.get::<QueuePair>(qp)?.attach(group.address()).map(|()| DONE)?,
            QpDetach { qp, group } => self.get::<QueuePair>(qp)?.detach(group.address()).map(|()| DONE)?,
            EndpointCreate { .. } => Created { handle: self.create_endpoint()? },
            EndpointConfigure { endpoint, is_datagram, reuse_address, ipv6_only, reserved } => {
                let options = EndpointConfigure { endpoint, is_datagram, reuse_address, ipv6_only, reserved };
                self.endpoint(endpoint)?.configure(options).map(|()| DONE)?
            },
            EndpointBind { endpoint, address } => self.endpoint(endpoint)?.bind(address.into())?,
            EndpointResolve { endpoint, peer, pkey, .. } => {
                let new = (endpoint == Handle::NONE).then(|| self.create_endpoint()).transpose()?;
                let result = self.endpoint(new.unwrap_or(endpoint))?.resolve(peer.into(), pkey);
                result.inspect_err(|_| new.into_iter().for_each(|new| objects.destroy(new)))?
            },
            EndpointListen { endpoint, local_only, .. } => {
                self.endpoint(endpoint)?.listen(local_only != 0).map(|()| DONE)?
            },
            EndpointQuery { endpoint } => self.endpoint(endpoint)?.info(),
            EndpointReject { endpoint, data } => self.endpoint(endpoint)?.reject(&data).map(|()| DONE)?,
            EndpointAnswer { endpoint, qp_number, data, .. } => {
                self.endpoint(endpoint)?.answer(qp_number, &data).map(|()| DONE)?
            },
            EndpointEstablish { endpoint } => self.endpoint(endpoint)?.establish().map(|()| DONE)?,
        });
        dispatch!(code, input, |ioctl, entries| put_list(output, ioctl, entries), {
            DeviceList { .. } => {
                devices.open_new();
                let mut all = devices.all();
                all.sort_by_cached_key(|device| !device.is_active());
                all.iter().map(|device| device.info()).collect()
            },
            GidList { device, port, .. } => self.get::<Device>(device)?.gids(port)?,
            PkeyList { device, port, .. } => self.get::<Device>(device)?.pkeys(port)?,
        });
        Err(self.lacks(match code {
            MrQuery::CODE | MwQuery::CODE => "way to tell what a window is bound to",
            CounterList::CODE | PortCounterList::CODE | QpCounterList::CODE => {
                "counters of this kind"
            }
            OverviewList::CODE => "list of processes",
            PkeySet::CODE => "partition table that a program can change",
            ClockQuery::CODE => "clock that times completions",
            _ => "RDS sockets",
        }))
    }

    pub(super) fn submit(&self, code: u32, input: &[u8]) -> Arc<Operation> {
        let pin =
            (code == PinPages::CODE).then(|| PinPages::try_read_from_bytes(input).ok()).flatten();
        let operation = Operation::new(pin.map(|pages| pages.pin));
        if let Err(failure) = self.start(code, input, &operation) {
            operation.end(Err(failure));
        }
        operation
    }

    fn start(&self, code: u32, input: &[u8], operation: &Arc<Operation>) -> Result<()> {
        let qp_of = |handle| self.objects.get_optional::<QueuePair>(handle);
        dispatch!(code, input, |_, result| result, {
            PinPages { pin, address, length, paging, .. } => match Paging::from_code(paging) {
                Some(Paging::OnDemand) => Err(self.lacks("on-demand paging")),
                _ => {
                    self.objects.pin(PinPages { pin, address, length, ..<_>::default() });
                    Ok(())
                }
            },
            DeviceNotify { device, seen, port, .. } => self.get::<Device>(device)?.wait_for_port(port, seen, operation),
            CqNotify { cq, errors_only, .. } => self.get::<CompletionQueue>(cq)?.wait(errors_only != 0, operation),
            SrqNotify { srq, limit, .. } => self.get::<SharedQueue>(srq)?.wait_for_limit(limit, operation),
            QpNotify { qp } => self.get::<QueuePair>(qp).map(|qp| qp.wait_for_events(operation)),
            EndpointGetRequest { listener, .. } => self.endpoint(listener)?.wait_for_request(operation),
            EndpointConnect { parameters: terms } => {
                self.endpoint(terms.endpoint)?.connect(terms, qp_of(terms.qp)?.as_ref(), false, operation)
            },
            EndpointLookup { endpoint, data } => {
                let terms = ConnectParameters { data, ..<_>::default() };
                self.endpoint(endpoint)?.connect(terms, None, true, operation)
            },
            EndpointAccept { parameters: terms } => {
                self.endpoint(terms.endpoint)?.accept(&terms, qp_of(terms.qp)?.as_ref(), operation)
            },
            EndpointDisconnect { endpoint, qp } => self.endpoint(endpoint)?.disconnect(qp_of(qp)?.as_ref(), operation),
            EndpointDisconnectNotify { endpoint } => self.endpoint(endpoint)?.wait_for_disconnect(operation),
            EndpointEndNotify { endpoint } => self.endpoint(endpoint).map(|it| it.wait_for_end(operation)),
        });
        Err(Status::INVALID_DEVICE_REQUEST.into())
    }

    fn create_endpoint(&self) -> Result<Handle> {
        Ok(self.objects.add(|handle| Ok(Endpoint::new(&self.manager, handle)))?.0)
    }

    /// For what only the software adapter has.
    fn lacks(&self, feature: &str) -> Failure {
        let names: Vec<_> = self.manager.devices.all().iter().map(|it| it.name.clone()).collect();
        let detail = format!(
            "on {}, the system host has no {feature}; use the software adapter (WINVERBS_HOST=embedded)",
            names.join(" and ")
        );
        Failure::new(Status::UNSUPPORTED, detail)
    }

    /// What every device allows.
    fn limits(&self) -> HelloReply {
        let devices = self.manager.devices.all();
        let least = |of: fn(&ibv_device_attr) -> i32| {
            devices.iter().map(|device| of(&device.limits).max(0) as u32).min().unwrap_or(0)
        };
        let message_bytes = devices.iter().map(|device| device.most_message_bytes());
        HelloReply {
            version: VERSION,
            max_objects: limits::OBJECTS,
            max_queue_pairs: least(|it| it.max_qp),
            max_queue_depth: least(|it| it.max_qp_wr),
            max_cq_depth: least(|it| it.max_cqe),
            max_segments: least(|it| it.max_sge).min(limits::SEGMENTS),
            max_inline_bytes: limits::INLINE_BYTES,
            max_read_depth: least(|it| it.max_qp_rd_atom.min(it.max_qp_init_rd_atom))
                .min(limits::READ_DEPTH.into()),
            max_message_bytes: message_bytes.fold(limits::MESSAGE_BYTES, u32::min),
            max_backlog: limits::BACKLOG,
            max_locked_bytes: locked_memory_limit().unwrap_or(u64::MAX),
            max_driver_bytes: u64::MAX,
            max_requests: limits::REQUESTS,
            max_groups: least(|it| it.max_mcast_grp),
            max_group_members: least(|it| it.max_mcast_qp_attach),
            ..HelloReply::default()
        }
    }
}
