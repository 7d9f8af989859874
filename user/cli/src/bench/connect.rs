//! Whole connections, many in flight from one thread at each end.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use winverbs::{Access, CallCounts, ConnectParams, Listener, Peer, Pending, Provider, Region};

use super::pace::Pace;
use super::session::Role;
use super::{Report, Run};
use crate::failure::Result;
use crate::link::{Link, Queues};
use crate::{server, units};

pub(crate) const IN_FLIGHT: usize = 64;
const QUEUE_DEPTH: usize = 8;
const REGION_BYTES: usize = 4096;
/// The operation is known to have ended.
const NO_WAIT: Duration = Duration::ZERO;

#[derive(Clone, Copy)]
enum Step {
    Resolve,
    Create,
    Register,
    Transitions,
    Exchange,
    Disconnect,
    Destroy,
}

/// Each step's JSON field, and what it covers.
const STEPS: [(&str, &str); 7] = [
    ("resolve", "the endpoint and its path"),
    ("create", "PD, CQ and QP"),
    ("register", "4 KiB"),
    ("transitions", "the accept that moves the QP to ready to send"),
    ("cm_exchange", "request, reply and confirmation; overlapped"),
    ("disconnect", "request and reply; overlapped"),
    ("destroy", "all of the objects"),
];

struct Connection {
    queues: Queues,
    _region: Region,
}

impl Connection {
    fn register(queues: Queues) -> Result<Self> {
        let region = queues.pd().create_region(REGION_BYTES, Access::REMOTE_WRITE)?;
        Ok(Self { queues, _region: region })
    }
}

/// Connections that wait for the same thing, oldest first.
struct Line<T, C>(VecDeque<(Pending<T>, C)>);

impl<T, C> Line<T, C> {
    fn new() -> Self {
        Self(VecDeque::new())
    }

    fn take_ready(&mut self) -> Option<(winverbs::Result<T>, C)> {
        let (operation, connection) = self.0.pop_front_if(|first| first.0.is_complete())?;
        Some((operation.wait(NO_WAIT), connection))
    }

    /// Lends the thread to the driver, and tells whether something here was waiting for that.
    fn poll(&self) -> bool {
        let waiting = self.0.back().filter(|last| !last.0.is_complete());
        waiting.map(|last| last.0.completes_within(Duration::ZERO)).is_some()
    }
}

pub(crate) struct Rate {
    in_flight: usize,
    connections: u64,
    time: Duration,
    steps: [Duration; STEPS.len()],
    /// The client's, before and after.
    calls: [CallCounts; 2],
}

pub(crate) fn measure(run: &Run<'_>, in_flight: usize) -> Result<Rate> {
    let (mut control, _, port) = run.begin(Role::TakeConnections, 1, in_flight)?;
    let mut peer = control.peer();
    peer.set_port(port);
    let mut cycle =
        |duration| Client::new(run.provider, peer, in_flight).cycle(&mut control, duration);
    cycle(run.warm_up())?;
    let rate = cycle(run.duration)?;
    control.close();
    Ok(rate)
}

/// A connection, and when its present step began.
type Timed = (Connection, Instant);

struct Client<'a> {
    provider: &'a Provider,
    peer: SocketAddr,
    requesting: Line<Peer, Timed>,
    confirming: Line<(), Timed>,
    disconnecting: Line<(), Timed>,
    rate: Rate,
}

impl<'a> Client<'a> {
    fn new(provider: &'a Provider, peer: SocketAddr, in_flight: usize) -> Self {
        let (steps, calls) = (<_>::default(), [provider.call_counts(); 2]);
        let rate = Rate { in_flight, connections: 0, time: Duration::ZERO, steps, calls };
        let (requesting, confirming, disconnecting) = (Line::new(), Line::new(), Line::new());
        Self { provider, peer, requesting, confirming, disconnecting, rate }
    }

    /// Begins connections for `duration`, and sees each to its end.
    fn cycle(mut self, control: &mut Link, duration: Duration) -> Result<Rate> {
        let (start, mut pace, mut begun) = (Instant::now(), Pace::new(), 0);
        loop {
            if begun - self.rate.connections < self.rate.in_flight as u64
                && (begun == 0 || start.elapsed() < duration)
            {
                self.begin()?;
                begun += 1;
            }
            if begun == self.rate.connections {
                self.rate.calls[1] = self.provider.call_counts();
                return Ok(Rate { time: start.elapsed(), ..self.rate });
            }
            let _ = self.confirming.poll() || self.requesting.poll() || self.disconnecting.poll();
            let has_moved = self.advance()?;
            pace.turn(control, has_moved)?;
        }
    }

    fn begin(&mut self) -> Result<()> {
        let mut since = Instant::now();
        let endpoint = self.provider.resolve(self.peer)?;
        self.lap(Step::Resolve, &mut since);
        let queues = Queues::new(endpoint, QUEUE_DEPTH)?;
        self.lap(Step::Create, &mut since);
        let connection = Connection::register(queues)?;
        self.lap(Step::Register, &mut since);
        let Queues { endpoint, qp, .. } = &connection.queues;
        let request = endpoint.start_request(qp, &ConnectParams::new())?;
        self.requesting.0.push_back((request, (connection, since)));
        Ok(())
    }

    /// Takes the first of each line one step on, if its wait has ended. False if none has.
    ///
    /// A whole line at once would leave the other end idle, and the driver unpolled.
    fn advance(&mut self) -> Result<bool> {
        let mut has_moved = false;
        if let Some((reply, (connection, mut since))) = self.requesting.take_ready() {
            reply?;
            self.lap(Step::Exchange, &mut since);
            let Queues { endpoint, qp, .. } = &connection.queues;
            let confirm = endpoint.start_accept(qp, &ConnectParams::new())?;
            self.lap(Step::Transitions, &mut since);
            self.confirming.0.push_back((confirm, (connection, since)));
            has_moved = true;
        }
        if let Some((confirmed, (connection, mut since))) = self.confirming.take_ready() {
            confirmed?;
            self.lap(Step::Exchange, &mut since);
            let disconnect = connection.queues.endpoint.start_disconnect(&connection.queues.qp)?;
            self.disconnecting.0.push_back((disconnect, (connection, since)));
            has_moved = true;
        }
        if let Some((ended, (connection, mut since))) = self.disconnecting.take_ready() {
            ended?;
            self.lap(Step::Disconnect, &mut since);
            drop(connection);
            self.lap(Step::Destroy, &mut since);
            self.rate.connections += 1;
            has_moved = true;
        }
        Ok(has_moved)
    }

    fn lap(&mut self, step: Step, since: &mut Instant) {
        let now = Instant::now();
        self.rate.steps[step as usize] += now - std::mem::replace(since, now);
    }
}

/// A connection that fails is dropped here, and reported by the client.
pub(super) fn serve(control: Link, listener: &Listener, in_flight: usize) -> Result<()> {
    let (mut requests, mut accepting, mut connected) = (Line::new(), Line::new(), Line::new());
    let mut pace = Pace::new();
    server::until_client_leaves(control, |control| {
        while requests.0.len() < in_flight {
            requests.0.push_back((listener.start_next_request()?, ()));
        }
        requests.poll();
        let mut has_work = false;
        if let Some((endpoint, ())) = requests.take_ready() {
            let connection = Connection::register(Queues::new(endpoint?, QUEUE_DEPTH)?)?;
            let Queues { endpoint, qp, .. } = &connection.queues;
            accepting.0.push_back((endpoint.start_accept(qp, &ConnectParams::new())?, connection));
            has_work = true;
        }
        while let Some((accepted, connection)) = accepting.take_ready() {
            if let Ok(end) =
                accepted.and_then(|()| connection.queues.endpoint.start_wait_for_disconnect())
            {
                connected.0.push_back((end, connection));
            }
            has_work = true;
        }
        // Dropping a connection answers the client's disconnect.
        has_work |= connected.take_ready().is_some();
        pace.turn(control, has_work).map(drop)
    })
}

impl Rate {
    pub(crate) fn per_second(&self) -> f64 {
        self.connections as f64 / self.time.as_secs_f64()
    }

    fn per_connection(&self, count: fn(&CallCounts) -> u64) -> f64 {
        (count(&self.calls[1]) - count(&self.calls[0])) as f64 / self.connections as f64
    }

    /// Each step with its mean time for one connection, in microseconds.
    fn steps(&self) -> impl Iterator<Item = ((&'static str, &'static str), f64)> {
        let mean = |total| units::microseconds(total) / self.connections as f64;
        STEPS.into_iter().zip(self.steps.map(mean))
    }
}

impl Report for Rate {
    fn to_json(&self) -> Value {
        json!({
            "event": "connect",
            "in_flight": self.in_flight,
            "connections": self.connections,
            "seconds": self.time.as_secs_f64(),
            "connections_per_second": self.per_second(),
            "ioctls_per_connection": self.per_connection(|calls| calls.ioctls),
            "cancels_per_connection": self.per_connection(|calls| calls.cancels),
            "ioctls_saved_by_pkey_cache": self.per_connection(|calls| calls.pkey_cache_hits),
            "steps_us": self.steps().map(|((name, _), time)| (name, time)).collect::<Value>(),
        })
    }

    fn lines(&self) -> Vec<String> {
        let mut lines = vec![
            format!("whole connections, {} in flight, {} in all", self.in_flight, self.connections),
            format!("  {:.0} connections/s", self.per_second()),
            "mean time that a connection spends in each step".into(),
        ];
        lines.extend(self.steps().map(|((name, meaning), time)| {
            format!("  {name:<12}{:>9}  {meaning}", units::time(time))
        }));
        lines
    }
}
