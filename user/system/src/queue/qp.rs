//! Queue pairs: making, changing and ending them.

use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU8, fence};

use winverbs_abi::{Handle, QpAttributes, QpEvents, QpHappened, QpKind, QpMask, QpState, Status};
use winverbs_locks::Mutex;
use zerocopy::IntoBytes;

use super::post::Poster;
use super::{CompletionQueue, SharedQueue, attributes};
use crate::device::Device;
use crate::device::group::Group;
use crate::failure::Result;
use crate::ffi::*;
use crate::memory::Domain;
use crate::operation::{Operation, Waiting};

/// What a queue pair is to be.
#[derive(Clone, Copy)]
pub struct QpShape<'a> {
    pub kind: QpKind,
    /// For sends and for receives, as are the next two.
    pub cqs: [&'a Arc<CompletionQueue>; 2],
    pub depths: [usize; 2],
    pub segments: [usize; 2],
    pub srq: Option<&'a Arc<SharedQueue>>,
    pub max_inline: usize,
    /// With a port and an index in its partition table, it starts in the `Init` state.
    pub init: Option<(u8, u16)>,
}

/// Invariant: `raw` is valid until `Control::is_destroyed`.
pub struct QueuePair {
    pub(super) raw: Foreign<ibv_qp>,
    pub(super) poster: Poster,
    /// The last that we know of. The device may have failed it since.
    state: AtomicU8,
    is_disconnected: AtomicBool,
    /// Since its last reset, it has been failed or has reported a failure.
    may_have_failed: AtomicBool,
    pub number: u32,
    pub kind: QpKind,
    /// As granted, for sends and for receives.
    pub depths: [u32; 2],
    control: Mutex<Control>,
    pub(crate) domain: Arc<Domain>,
    cqs: [Arc<CompletionQueue>; 2],
    _srq: Option<Arc<SharedQueue>>,
}

#[derive(Default)]
struct Control {
    is_destroyed: bool,
    /// The destroy has succeeded.
    is_gone: bool,
    port: u8,
    /// The endpoint that has connected it, until a reset.
    endpoint: Handle,
    groups: Vec<Group>,
    events: QpEvents,
    waiting: Waiting,
}

impl QueuePair {
    pub(crate) fn new(domain: Arc<Domain>, handle: Handle, shape: &QpShape<'_>) -> Result<Self> {
        let (device, QpShape { kind, cqs, segments, srq, .. }) = (&*domain.device, *shape);
        if cqs.iter().any(|cq| !Arc::ptr_eq(&cq.device, &domain.device)) {
            return Err(Status::DIFFERENT_DEVICE.into());
        }
        let feature = match kind {
            QpKind::Datagram => "datagram queue pairs",
            QpKind::Unreliable => "unreliable connections",
            _ => "reliable connections",
        };
        if device.is_iwarp && kind != QpKind::Reliable {
            return Err(device.lacks(feature));
        }
        let most = segments[0].max(segments[1]);
        device.check_limit(Status::SEGMENT_LIMIT, most, device.limits.max_sge)?;
        let depth =
            |index: usize| device.granted_depth(shape.depths[index], device.limits.max_qp_wr);
        let depths = [depth(0)?, if srq.is_some() { 0 } else { depth(1)? }];

        let create = |max_inline_data| {
            let cap = ibv_qp_cap {
                max_send_wr: depths[0],
                max_recv_wr: depths[1],
                max_send_sge: segments[0].max(1) as u32,
                max_recv_sge: if srq.is_some() { 0 } else { segments[1].max(1) as u32 },
                max_inline_data,
            };
            let mut wanted = ibv_qp_init_attr {
                qp_context: context_of(handle),
                send_cq: cqs[0].raw.0,
                recv_cq: cqs[1].raw.0,
                srq: srq.map_or(std::ptr::null_mut(), |srq| srq.raw.0),
                cap,
                qp_type: kind as u32,
                sq_sig_all: 0,
            };
            // SAFETY: the domain and the queues are valid, and the result keeps them.
            let raw = unsafe { (device.libraries.ibv_create_qp)(domain.raw.0, &mut wanted) };
            device.made("ibv_create_qp", feature, raw).map(|raw| (raw, wanted.cap.max_inline_data))
        };
        let poster = Poster::new(device, [segments[0] > 0, segments[1] > 0 && srq.is_none()])?;
        // No query tells how much a device takes inline.
        let (raw, inline) = create(shape.max_inline as u32).or_else(|_| create(0))?;
        let mut qp = Self {
            // SAFETY: it has just been made.
            number: unsafe { (*raw.0).qp_num },
            raw,
            poster,
            state: (QpState::Reset as u8).into(),
            is_disconnected: false.into(),
            may_have_failed: false.into(),
            kind,
            depths,
            control: Mutex::default(),
            cqs: cqs.map(Arc::clone),
            _srq: srq.cloned(),
            domain,
        };
        qp.poster.allow_inline(&qp.domain, inline, shape.max_inline, depths[0])?;
        if let Some((port, pkey_index)) = shape.init {
            qp.initialise(port, pkey_index)?;
        }
        Ok(qp)
    }

    fn device(&self) -> &Device {
        &self.domain.device
    }

    fn initialise(&self, port_num: u8, pkey_index: u16) -> Result<()> {
        let place = if self.device().is_iwarp { 0 } else { IBV_QP_PORT | IBV_QP_PKEY_INDEX };
        let init =
            ibv_qp_attr { qp_state: QpState::Init as u32, port_num, pkey_index, ..<_>::default() };
        self.apply(&mut self.control.lock(), init, IBV_QP_STATE | IBV_QP_ACCESS_FLAGS | place)
    }

    /// The state that we have last put it in or found it in. This only reads memory.
    #[inline(always)]
    pub fn known_state(&self) -> u8 {
        self.state.load(Acquire)
    }

    fn note_state(&self, state: u8) {
        self.state.store(state, Release);
        self.poster.note_state(state);
    }

    /// Asks the device, unless only we can have changed it.
    pub fn state(&self) -> QpState {
        self.current_state(&self.control.lock())
    }

    /// Takes note of a failed completion, and tells whether the end of the connection is the cause.
    pub fn note_failure(&self) -> bool {
        self.may_have_failed.store(true, SeqCst);
        self.is_disconnected.load(Acquire)
    }

    /// Call it after posting receives. Posting those tells Soft-RoCE nothing, so in the error state they
    /// would wait for ever.
    #[inline(always)]
    pub(super) fn flush_late_receives(&self) {
        fence(SeqCst);
        if self.may_have_failed.load(Acquire) {
            self.flush_again();
        }
    }

    #[cold]
    fn flush_again(&self) {
        let mut control = self.control.lock();
        if self.current_state(&control) == QpState::Error {
            self.fail_with(&mut control);
        }
    }

    fn current_state(&self, control: &Control) -> QpState {
        let state = match QpState::from_code(self.known_state()) {
            Some(known @ (QpState::Reset | QpState::Error)) => return known,
            _ => self
                .ask(control, IBV_QP_STATE)
                .ok()
                .and_then(|found| QpState::from_code(found.state)),
        };
        state.unwrap_or(QpState::Error)
    }

    pub(crate) fn query(&self) -> Result<QpAttributes> {
        self.ask(&self.control.lock(), QpMask::all().bits())
    }

    fn ask(&self, control: &Control, mask: u32) -> Result<QpAttributes> {
        let (raw, mut found, mut shape) = (self.alive(control)?, <_>::default(), <_>::default());
        // SAFETY: the queue pair is valid, and there is room for both results.
        let code =
            unsafe { (self.device().libraries.ibv_query_qp)(raw, &mut found, mask, &mut shape) };
        self.device().check("ibv_query_qp", code).map(|()| attributes::from_device(&found))
    }

    fn alive(&self, control: &Control) -> Result<*mut ibv_qp> {
        if control.is_destroyed { Err(Status::NOT_FOUND.into()) } else { Ok(self.raw.0) }
    }

    pub(crate) fn modify(&self, mask: QpMask, given: &QpAttributes) -> Result<()> {
        let mut control = self.control.lock();
        let to = attributes::check(self.kind, self.current_state(&control), mask, given)?;
        let port = if mask.contains(QpMask::PORT) { given.port } else { control.port };
        let wanted = attributes::to_device(self.device(), port, mask, given)?;
        let mask = (mask - QpMask::EXPECTED_STATE).bits();
        self.apply(&mut control, ibv_qp_attr { qp_state: to as u32, ..wanted }, mask)
    }

    fn apply(&self, control: &mut Control, mut wanted: ibv_qp_attr, mask: u32) -> Result<()> {
        let (raw, device) = (self.alive(control)?, self.device());
        if wanted.qp_state == QpState::Error as u32 {
            self.may_have_failed.store(true, SeqCst);
            self.cqs.iter().for_each(|cq| cq.expect_failures());
        }
        // SAFETY: the queue pair is valid, and so are the attributes.
        device.check("ibv_modify_qp", unsafe {
            (device.libraries.ibv_modify_qp)(raw, &mut wanted, mask)
        })?;
        if mask & IBV_QP_PORT != 0 {
            control.port = wanted.port_num;
        }
        if mask & IBV_QP_STATE != 0 {
            self.note_state(wanted.qp_state as u8);
            if wanted.qp_state == QpState::Reset as u32 {
                control.endpoint = Handle::NONE;
                self.is_disconnected.store(false, Release);
                self.may_have_failed.store(false, Release);
            }
        }
        Ok(())
    }

    pub(crate) fn check_connectable(&self) -> Result<()> {
        match (self.kind, self.state()) {
            (QpKind::Reliable, QpState::Reset | QpState::Init) => Ok(()),
            (QpKind::Reliable, _) => Err(Status::QP_TRANSITION_ILLEGAL.into()),
            _ => Err(Status::WRONG_QP_KIND.into()),
        }
    }

    /// Takes the steps to "ready to send" that the connection manager has planned for `endpoint`.
    pub(crate) fn connect(&self, endpoint: Handle, steps: &[(ibv_qp_attr, u32)]) -> Result<()> {
        let mut control = self.control.lock();
        // iWARP's connection manager takes the last step itself, and gives no attributes for it.
        for (wanted, mask) in steps.iter().filter(|(_, mask)| *mask != 0) {
            self.apply(&mut control, *wanted, *mask)?;
        }
        self.note_state(QpState::ReadyToSend as u8);
        control.endpoint = endpoint;
        Ok(())
    }

    /// Flushes its work.
    pub fn fail(&self) {
        self.fail_with(&mut self.control.lock());
    }

    fn fail_with(&self, control: &mut Control) {
        let error = ibv_qp_attr { qp_state: QpState::Error as u32, ..<_>::default() };
        // It fails only where there is no work left to flush.
        let _ = self.apply(control, error, IBV_QP_STATE);
    }

    /// Flushes its work, unless it has another connection by now.
    pub(crate) fn handle_disconnect(&self, endpoint: Handle) {
        let mut control = self.control.lock();
        if control.endpoint == endpoint && self.known_state() != QpState::Error as u8 {
            self.is_disconnected.store(true, Release);
            self.fail_with(&mut control);
        }
    }

    pub(crate) fn attach(&self, address: IpAddr) -> Result<()> {
        let (mut control, device) = (self.control.lock(), self.device());
        if self.kind != QpKind::Datagram {
            return Err(Status::WRONG_QP_KIND.into());
        }
        if !control.groups.iter().any(|group| group.address == address) {
            let (raw, group) =
                (self.alive(&control)?, Group::join(device, control.port.max(1), address)?);
            // SAFETY: the queue pair is valid, and so is the GID.
            let code = unsafe {
                (device.libraries.ibv_attach_mcast)(raw, &group.path.grh.dgid, group.path.dlid)
            };
            device.check("ibv_attach_mcast", code)?;
            control.groups.push(group);
        }
        Ok(())
    }

    pub(crate) fn detach(&self, address: IpAddr) -> Result<()> {
        let mut control = self.control.lock();
        let place = control.groups.iter().position(|group| group.address == address);
        self.leave(&control.groups.swap_remove(place.ok_or(Status::NOT_FOUND)?))
    }

    /// For one of its groups, of which a destroyed queue pair has none.
    fn leave(&self, Group { path, .. }: &Group) -> Result<()> {
        let device = self.device();
        // SAFETY: the queue pair is valid, and so is the GID.
        let code =
            unsafe { (device.libraries.ibv_detach_mcast)(self.raw.0, &path.grh.dgid, path.dlid) };
        device.check("ibv_detach_mcast", code)
    }

    pub(crate) fn wait_for_events(&self, operation: &Arc<Operation>) {
        self.control.lock().waiting.add(operation);
        self.raise(QpEvents::empty());
    }

    pub(crate) fn raise(&self, new: QpEvents) {
        let Control { events, waiting, .. } = &mut *self.control.lock();
        *events |= new;
        let happened = QpHappened { events: events.bits(), reserved: 0 };
        if !events.is_empty() && waiting.end_oldest(happened.as_bytes()) {
            *events = QpEvents::empty();
        }
    }

    /// Whether the device can report no more of its work.
    pub fn is_gone(&self) -> bool {
        self.control.lock().is_gone
    }

    /// Returns once the device has let go of its work, whoever else still has the object.
    pub(crate) fn destroy(&self) {
        let mut control = self.control.lock();
        // The kernel keeps a queue pair that is in a group.
        control.groups.drain(..).for_each(|group| drop(self.leave(&group)));
        if let Ok(raw) = self.alive(&control) {
            // SAFETY: it is valid, and is marked so that nothing uses it again.
            control.is_gone = unsafe { (self.device().libraries.ibv_destroy_qp)(raw) } == 0;
        }
        control.is_destroyed = true;
        self.note_state(QpState::Reset as u8);
        control.waiting.fail_all(Status::CANCELLED);
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        self.destroy();
    }
}
