//! The engine's part: making and ending the links that a node's protocol asks for.

use core::net::SocketAddr;
use core::time::Duration;

use winverbs_abi::{ConnectParameters, PrivateData, Status, limits};
use winverbs_framework::{Passive, Platform, Shared, heap};
use winverbs_rds::{Attempt, LinkId, wire};
use winverbs_roce::Mtu;
use winverbs_roce::cm::reason;

use super::{Node, State};
use crate::cm::{Endpoint, Progress};
use crate::qp::Qp;
use crate::{Driver, apart};

/// Links begun in one turn, from each side.
const ATTEMPTS_PER_TURN: usize = 32;
/// After a shortage of memory, or while another thread is serving.
const PAUSE: Duration = Duration::from_millis(1);
/// About 0.5 s, so a peer that has died is noticed within five.
const ACK_TIMEOUT: u8 = 17;

pub(super) struct RdsLink<P: Platform> {
    id: LinkId,
    qp: Shared<Qp<P>>,
    endpoint: Shared<Endpoint<P>>,
}

impl<P: Platform> RdsLink<P> {
    /// The queue pair goes first, so that the ACK or NAK that it owes leaves before the farewell.
    fn end(&self, irql: &Passive, driver: &Driver<P>) {
        self.qp.destroy(irql, driver);
        self.endpoint.hang_up(irql, driver, &wire::REJECTION);
    }
}

impl<P: Platform> State<P> {
    pub(super) fn qp_of(&self, id: LinkId) -> Option<Shared<Qp<P>>> {
        let index = self.links.binary_search_by_key(&id, |link| link.id).ok()?;
        self.links.get(index).map(|link| link.qp.clone())
    }

    /// Takes the link, unless the node has ended.
    fn adopt(&mut self, link: RdsLink<P>) -> Result<(), Status> {
        self.links.try_reserve(1).map_err(heap::exhausted)?;
        if self.has_ended {
            return Err(Status::CANCELLED);
        }
        #[expect(clippy::disallowed_methods, reason = "the room is reserved")]
        self.links.insert(self.links.partition_point(|other| other.id < link.id), link);
        Ok(())
    }
}

impl<P: Platform> Node<P> {
    /// Brings the links in line with the protocol, and the protocol with the endpoints.
    pub(super) fn serve(&self, irql: &Passive, driver: &Driver<P>, own: &Shared<Self>) {
        self.timer.fired();
        let Some(_turn) = self.serving.try_lock() else {
            return self.timer.set(driver, driver.host.now() + PAUSE);
        };
        self.for_each_link(|link| self.follow_endpoint(irql, driver, link));
        self.answer_requests(irql, driver, own);
        self.end_stale_links(irql, driver);
        self.make_requests(irql, driver, own);
        let deadline =
            apart(|| self.change(driver, |state| state.protocol.serve(driver.host.now())));
        self.timer.set(driver, deadline);
        self.end_stale_links(irql, driver);
        self.for_each_link(|link| {
            if self.state.lock().protocol.has_work(link.id) {
                link.qp.serve(irql, driver);
            }
        });
    }

    /// For a node that has ended.
    pub(super) fn end_links(&self, irql: &Passive, driver: &Driver<P>) {
        self.send_last_acks(irql, driver);
        let links = apart(|| {
            self.change(driver, |state| {
                state.protocol.abort();
                core::mem::take(&mut state.links)
            })
        });
        links.iter().for_each(|link| link.end(irql, driver));
    }

    pub(super) fn say_goodbye(&self, irql: &Passive, driver: &Driver<P>) {
        self.send_last_acks(irql, driver);
        self.for_each_link(|link| {
            link.qp.send_final_ack(irql, driver);
            link.endpoint.say_goodbye(irql, driver);
        });
    }

    fn send_last_acks(&self, irql: &Passive, driver: &Driver<P>) {
        self.state.lock().protocol.acknowledge_all();
        self.for_each_link(|link| link.qp.serve(irql, driver));
    }

    /// Holds no lock during a visit.
    fn for_each_link(&self, mut visit: impl FnMut(&RdsLink<P>)) {
        let copy = |RdsLink { id, qp, endpoint }: &RdsLink<P>| RdsLink {
            id: *id,
            qp: qp.clone(),
            endpoint: endpoint.clone(),
        };
        (0..).map_while(|index| self.state.lock().links.get(index).map(copy)).for_each(|link| {
            visit(&link);
        });
    }

    fn end_stale_links(&self, irql: &Passive, driver: &Driver<P>) {
        let mut index = 0;
        loop {
            let mut guard = self.state.lock();
            let State { links, protocol, .. } = &mut *guard;
            let found = links.iter().skip(index).position(|link| !protocol.is_current(link.id));
            let Some(found) = found else { return };
            index += found;
            #[expect(clippy::disallowed_methods, reason = "it was just found there")]
            let link = links.remove(index);
            drop(guard);
            link.end(irql, driver);
        }
    }

    #[inline(never)]
    fn follow_endpoint(&self, irql: &Passive, driver: &Driver<P>, link: &RdsLink<P>) {
        let mut progress = link.endpoint.progress();
        if progress == Progress::Replied {
            let (_, data) = link.endpoint.peer();
            let confirm = || Endpoint::advance(&link.endpoint, irql, driver, &link.qp, &terms());
            let is_agreed = self.state.lock().protocol.handle_reply(link.id, &data.bytes);
            let is_up = is_agreed && confirm().is_ok();
            progress = if is_up { Progress::Connected } else { Progress::Ended { reason: 0 } };
        }
        let protocol = &mut self.state.lock().protocol;
        match progress {
            Progress::Waiting | Progress::Replied => {}
            Progress::Connected => protocol.handle_link_up(link.id),
            Progress::Ended { reason: reason::INVALID_MTU } => protocol.handle_mtu_refusal(link.id),
            Progress::Ended { .. } => protocol.handle_link_down(link.id),
        }
    }

    #[inline(never)]
    fn answer_requests(&self, irql: &Passive, driver: &Driver<P>, own: &Shared<Self>) {
        for _ in 0..ATTEMPTS_PER_TURN {
            let endpoint = match Endpoint::take_request(&self.listener, driver) {
                Ok(Some(endpoint)) => endpoint,
                Ok(None) => return,
                Err(_) => return self.timer.set(driver, driver.host.now() + PAUSE),
            };
            let (peer, data) = endpoint.peer();
            let attempt = self.state.lock().protocol.handle_request(peer, &data.bytes);
            let Some(attempt) = attempt else {
                endpoint.hang_up(irql, driver, &wire::REJECTION);
                continue;
            };
            // The link that this one replaces must write no more.
            self.end_stale_links(irql, driver);
            self.begin_link(irql, driver, own, &attempt, Some(endpoint));
        }
        self.timer.fire_now(driver);
    }

    #[inline(never)]
    fn make_requests(&self, irql: &Passive, driver: &Driver<P>, own: &Shared<Self>) {
        let (now, host) = (driver.host.now(), &driver.host);
        let next = || self.state.lock().protocol.poll_request(now, || host.random());
        for attempt in core::iter::from_fn(next).take(ATTEMPTS_PER_TURN) {
            self.begin_link(irql, driver, own, &attempt, None);
        }
    }

    /// Accepts the request that `incoming` holds, or else makes one.
    fn begin_link(
        &self,
        irql: &Passive,
        driver: &Driver<P>,
        own: &Shared<Self>,
        attempt: &Attempt,
        incoming: Option<Shared<Endpoint<P>>>,
    ) {
        let (id, peer) = (attempt.link, attempt.hello.receiver);
        let mtu = Mtu::from_code(self.adapter.mtu().code().saturating_sub(attempt.mtu_steps));
        let mut unwanted = None;
        let begin = || {
            let data = PrivateData::new(&attempt.hello.encode())?;
            let terms =
                ConnectParameters { mtu: mtu.unwrap_or(Mtu::MIN).bytes() as u16, data, ..terms() };
            let endpoint = match &incoming {
                Some(endpoint) => endpoint.clone(),
                None => Endpoint::for_driver(&self.timer)?,
            };
            let qp = Qp::for_rds(driver, &self.adapter, own, id)?;
            let link = RdsLink { id, qp: qp.clone(), endpoint: endpoint.clone() };
            let adopted = self.state.lock().adopt(link);
            adopted.inspect_err(|_| unwanted = Some(qp.clone()))?;
            if incoming.is_none() {
                let end = |ip| SocketAddr::new(ip, wire::service_port(ip));
                endpoint.set_ends(&self.adapter, [self.address, peer].map(end))?;
            }
            Endpoint::advance(&endpoint, irql, driver, &qp, &terms)
        };
        if apart(begin).is_err() {
            unwanted.inspect(|qp| qp.destroy(irql, driver));
            self.state.lock().protocol.handle_link_down(id);
            incoming.iter().for_each(|endpoint| endpoint.hang_up(irql, driver, &wire::REJECTION));
        }
    }
}

/// Linux posts its receives only once the link is up, so RNR retries must be endless.
fn terms() -> ConnectParameters {
    ConnectParameters {
        responder_resources: limits::READ_DEPTH,
        initiator_depth: limits::READ_DEPTH,
        retry_count: 7,
        rnr_retry_count: 7,
        ack_timeout: ACK_TIMEOUT,
        ..ConnectParameters::default()
    }
}
