//! Ids: their life, their options, and the fields that C reads.

use std::ffi::{c_int, c_void};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use winverbs::{BindOptions, CmId, CmRef, PortSpace};
use winverbs_locks::Mutex;

use crate::abi::*;
use crate::call::{guard, or_minus_one, or_null};
use crate::errno::{Errno, Result};
use crate::pointer::{Object, Out, Ref, get, set, state_of};
use crate::verbs::{DeviceDefaults, gid_of, mtu_code, process};

state_of!(rdma_cm_id => IdState);

pub(crate) struct IdState {
    pub(super) handle: CmRef,
    pub(super) settings: Mutex<Settings>,
    path: Object<ibv_sa_path_rec>,
}

pub(super) struct Settings {
    /// Until it is destroyed.
    owner: Option<CmId>,
    /// Its channel is its own, and its calls wait for their events.
    pub(super) is_synchronous: bool,
    binding: BindOptions,
    pub(super) ack_timeout: Option<u8>,
    pub(super) traffic_class: u8,
    /// For the queue pairs of a listener from `rdma_create_ep`.
    pub(super) template: Option<Object<ibv_qp_init_attr>>,
}

state_of!(ibv_sa_path_rec => ());
state_of!(ibv_qp_init_attr => ());

const PORT: u8 = 1;

impl Id {
    /// With no channel, it gets one of its own.
    pub(super) fn create(
        channel: Ref<Channel>,
        context: *mut c_void,
        ps: u32,
    ) -> Result<Ref<Self>> {
        let (space, qp_type) = match ps {
            RDMA_PS_TCP => (PortSpace::Connected, IBV_QPT_RC),
            RDMA_PS_UDP => (PortSpace::Datagram, IBV_QPT_UD),
            _ => {
                return Err(Errno::lacking("port spaces other than RDMA_PS_TCP and RDMA_PS_UDP"));
            }
        };
        with_channel(channel, |used| {
            let public = rdma_cm_id { channel: used, context, ps, qp_type, ..<_>::default() };
            Ok(Self::wrap(public, used.get()?.events()?.create_id(space, 0)?, channel.is_null()))
        })
    }

    fn wrap(public: rdma_cm_id, owner: CmId, is_synchronous: bool) -> Ref<Self> {
        let handle = CmRef::clone(&owner);
        let (owner, binding) = (Some(owner), BindOptions::new());
        let settings = Settings {
            owner,
            is_synchronous,
            binding,
            ack_timeout: None,
            traffic_class: 0,
            template: None,
        }
        .into();
        let state =
            IdState { handle: handle.clone(), settings, path: Object::new(<_>::default(), ()) };
        let id = Ref::from_box(Box::new(Self::new(public, state)));
        handle.set_context(id.token());
        id
    }

    /// A listener's new id.
    pub(super) fn adopt(&self, request: CmId) -> Result<Ref<Self>> {
        let (channel, context) = (get!(self.channel), get!(self.context));
        let public = rdma_cm_id {
            channel,
            context,
            ps: get!(self.ps),
            qp_type: get!(self.qp_type),
            ..<_>::default()
        };
        let child = Self::wrap(public, request, false);
        let prepared = child.get().and_then(|child| {
            child.publish_route(true)?;
            if self.is_synchronous() { child.migrate(Ref::NULL) } else { Ok(()) }
        });
        // SAFETY: nobody else has it yet.
        prepared.map(|()| child).or_else(|errno| unsafe { child.destroy() }.and(Err(errno)))
    }

    pub(super) fn is_synchronous(&self) -> bool {
        self.settings.lock().is_synchronous
    }

    /// `None` also if the program has destroyed it and left the field.
    pub(super) fn qp(&self) -> Option<Arc<Qp>> {
        let qp = get!(self.qp);
        qp.optional().and_then(|_| get!(self.verbs).state().ok()?.share(qp).ok())
    }

    /// Fills in the addresses, and the device if they name one.
    pub(super) fn publish_route(&self, has_path: bool) -> Result<()> {
        let (local, peer) = (self.handle.local_address()?, self.handle.peer_address()?);
        set!(self.route.addr.src_storage = local.into());
        if !peer.ip().is_unspecified() {
            set!(self.route.addr.dst_storage = peer.into());
        }
        if local.ip().is_unspecified() {
            return Ok(());
        }
        let device = self.handle.device()?;
        if get!(self.verbs).is_null() {
            let DeviceDefaults(context, pd) = DeviceDefaults::of(&device)?;
            set!(self.verbs = context);
            set!(self.port_num = PORT);
            if get!(self.pd).is_null() {
                set!(self.pd = pd);
            }
        }
        let gid = |it: SocketAddr| {
            Some(it.ip()).filter(|ip| !IpAddr::is_unspecified(ip)).map(gid_of).unwrap_or_default()
        };
        let (sgid, dgid, pkey) = (gid(local), gid(peer), self.handle.pkey()?.to_be());
        set!(self.route.addr.ibaddr = rdma_ib_addr { sgid, dgid, pkey });
        if has_path {
            const EXACTLY: u8 = 2;
            let mtu = mtu_code(device.query_port(PORT)?.mtu as u16) as u8;
            let one =
                ibv_sa_path_rec { reversible: 1, numb_path: 1, hop_limit: 64, ..<_>::default() };
            let path = ibv_sa_path_rec { sgid, dgid, pkey, mtu, mtu_selector: EXACTLY, ..one };
            // SAFETY: the record lives as long as the id, and C looks at it only after this event.
            let path = unsafe {
                self.path.public().write(path);
                Ref::new(self.path.public())
            };
            set!(self.route.path_rec = path);
            set!(self.route.num_paths = 1);
        }
        Ok(())
    }

    /// The event that a synchronous call has left for the program to read.
    pub(super) fn drop_event(&self) {
        let event = get!(self.event);
        set!(self.event = Ref::NULL);
        // SAFETY: it is null, or boxed by `Event::create`. The field was its owner, and C may read it only
        // until its next call on the id.
        let _ = unsafe { event.into_box() };
    }

    /// Waits for a synchronous id's next event, and leaves it in the id. Call it outside [`guard`].
    pub(super) fn await_event(&self) -> Result<()> {
        guard(|| {
            self.drop_event();
            Ok(())
        })?;
        let event = get!(self.channel).get()?.next_event()?;
        set!(self.event = event);
        event.get()?.result()
    }

    fn migrate(&self, channel: Ref<Channel>) -> Result<()> {
        let (old, was_synchronous) = (get!(self.channel), self.is_synchronous());
        Errno::INVALID
            .unless(!(was_synchronous && channel.is_null()), "the id is synchronous already")?;
        with_channel(channel, |used| {
            let events = used.get()?.events()?;
            self.drop_event();
            set!(self.channel = used);
            self.settings.lock().is_synchronous = channel.is_null();
            self.handle.migrate_and_wait(&events, format_args!("the id {self:p}"));
            Ok(())
        })?;
        // SAFETY: the channel was the id's own.
        if was_synchronous { unsafe { old.destroy() } } else { Ok(()) }
    }
}

/// Makes a channel if none is given, which stays only if `call` succeeds.
fn with_channel<T>(given: Ref<Channel>, call: impl FnOnce(Ref<Channel>) -> Result<T>) -> Result<T> {
    if !given.is_null() {
        return call(given);
    }
    let own = Channel::create()?;
    // SAFETY: a call that fails keeps no copy.
    call(own).or_else(|errno| unsafe { own.destroy() }.and(Err(errno)))
}

impl Ref<Id> {
    /// Makes a call that leads to an event, for which a synchronous id waits. Any other is not
    /// touched again, as the thread that gets the event may destroy it at once.
    pub(super) fn start(self, call: impl FnOnce(&Id, CmRef) -> Result<()>) -> Result<()> {
        let is_synchronous = guard(|| {
            let id = self.get()?;
            let is_synchronous = id.is_synchronous();
            call(id, id.handle.clone()).map(|()| is_synchronous)
        })?;
        if is_synchronous { self.get()?.await_event() } else { Ok(()) }
    }

    /// # Safety
    /// It must not be used again, unless this fails.
    pub(super) unsafe fn destroy(self) -> Result<()> {
        let id = self.get()?;
        id.drop_event();
        let owner = id.settings.lock().owner.take().ok_or(Errno::INVALID)?;
        if !id.is_synchronous() {
            get!(id.channel).optional().inspect(|channel| channel.let_reader_finish(&owner));
        }
        owner.destroy_and_wait(format_args!("the id {id:p}"));
        // SAFETY: `wrap` boxed it, no event names it, and the caller is done with it.
        let id = unsafe { self.into_box() }?;
        let channel = get!(id.channel);
        // SAFETY: the channel was the id's own.
        if id.is_synchronous() { unsafe { channel.destroy() } } else { Ok(()) }
    }
}

#[unsafe(no_mangle)]
extern "C" fn winverbs_rdma_create_id(
    channel: Ref<Channel>,
    out: Out<Ref<Id>>,
    context: *mut c_void,
    ps: u32,
) -> c_int {
    or_minus_one(|| out.check()?.put(Id::create(channel, context, ps)?))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn winverbs_rdma_destroy_id(id: Ref<Id>) -> c_int {
    // SAFETY: C is done with it.
    or_minus_one(|| unsafe { id.destroy() })
}

#[unsafe(no_mangle)]
extern "C" fn winverbs_rdma_migrate_id(id: Ref<Id>, channel: Ref<Channel>) -> c_int {
    or_minus_one(|| id.get()?.migrate(channel))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn winverbs_rdma_set_option(
    id: Ref<Id>,
    level: u32,
    name: u32,
    value: Ref<u8>,
    length: usize,
) -> c_int {
    or_minus_one(|| {
        // SAFETY: C gives the length of its value.
        let (id, value) = (id.get()?, unsafe { value.slice(length) }?);
        let mut settings = id.settings.lock();
        let (is_on, old) = (value.iter().any(|byte| *byte != 0), settings.binding);
        let binding = match (level, name, value) {
            (RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &[traffic_class]) => {
                settings.traffic_class = traffic_class;
                return Ok(());
            }
            (RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT, &[timeout @ ..32]) => {
                settings.ack_timeout = Some(timeout);
                return Ok(());
            }
            (RDMA_OPTION_ID, RDMA_OPTION_ID_REUSEADDR, [_, _, _, _]) => old.reuse_address(is_on),
            (RDMA_OPTION_ID, RDMA_OPTION_ID_AFONLY, [_, _, _, _]) => old.ipv6_only(is_on),
            (RDMA_OPTION_ID, ..=RDMA_OPTION_ID_ACK_TIMEOUT, _) => return Err(Errno::INVALID),
            (RDMA_OPTION_IB, RDMA_OPTION_IB_PATH, _) => {
                return Err(Errno::lacking("RDMA_OPTION_IB_PATH"));
            }
            _ => return Err(Errno(libc::ENOSYS)),
        };
        id.handle.set_options(&binding)?;
        settings.binding = binding;
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn winverbs_rdma_get_src_port(id: Ref<Id>) -> u16 {
    id.optional().map_or(0, |id| get!(id.route.addr.src_storage).port())
}

#[unsafe(no_mangle)]
extern "C" fn winverbs_rdma_get_dst_port(id: Ref<Id>) -> u16 {
    id.optional().map_or(0, |id| get!(id.route.addr.dst_storage).port())
}

#[unsafe(no_mangle)]
extern "C" fn winverbs_rdma_get_devices(count: Out<c_int>) -> Ref<Ref<ibv_context>> {
    or_null(|| {
        let _ = count.put(0);
        let devices = process()?.provider.devices()?;
        let contexts = devices.iter().map(|device| Ok(DeviceDefaults::of(device)?.0));
        Ok(Ref::list(contexts.collect::<Result<_>>()?, count))
    })
}
