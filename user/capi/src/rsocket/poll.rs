//! Waiting for any of many rsockets and ordinary descriptors.

use std::ffi::{c_int, c_short};
use std::sync::Arc;
use std::time::{Duration, Instant};

use winverbs::stream::nonblocking::{Readiness, Waiter, spin};

use super::connect::number_or_minus_one;
use super::socket::{Role, Socket};
use super::system::{
    self, POLLERR, POLLHUP, POLLIN, POLLNVAL, POLLOUT, POLLPRI, POLLRDHUP, POLLRDNORM, POLLWRNORM,
    fd_set, nfds_t, pollfd, timeval,
};
use super::waiting::{keep, readable, sleeper};
use crate::call::guard;
use crate::errno::{Errno, Result};
use crate::pointer::Out;

const READABLE: c_short = POLLIN | POLLRDNORM;
const WRITABLE: c_short = POLLOUT | POLLWRNORM;

impl Socket {
    /// Those of the events that hold, and those that need no asking.
    fn poll(&self, asked: c_short, waiter: Waiter<'_>) -> c_short {
        let mut state = self.state.lock();
        let (role, has_reported_reset) = (state.settle(waiter).clone(), state.has_reported_reset);
        let unused = match (state.udp(), state.error) {
            (Some(_), _) => WRITABLE,
            (None, None) => WRITABLE | POLLHUP,
            (None, Some(_)) => READABLE | WRITABLE | POLLHUP | POLLERR,
        };
        drop(state);
        let reported = asked | POLLERR | POLLHUP;
        let events_of = |it: Readiness| {
            let all = [
                (it.is_readable, READABLE),
                (it.is_writable, WRITABLE),
                (it.is_read_closed, POLLRDHUP),
                (it.has_ended, POLLHUP),
                (it.has_failed && !has_reported_reset, POLLERR),
            ];
            all.iter().filter(|(holds, _)| *holds).fold(0, |sum, it| sum | it.1) & reported
        };
        let readiness = match role {
            Role::Unused => return unused & reported,
            Role::Connecting(_) => None,
            Role::Listening(acceptor) => {
                return if acceptor.is_ready(waiter) { READABLE & reported } else { 0 };
            }
            Role::Connected(stream) => stream.readiness(|it| events_of(it) != 0, waiter),
            Role::Datagrams(socket) => socket.readiness(|it| events_of(it) != 0, waiter),
        };
        readiness.map_or(0, |readiness| readiness.map_or(POLLERR, events_of))
    }
}

/// The caller's list, and the rsocket of each entry that names one.
struct Watched<'a> {
    entries: &'a mut [pollfd],
    sockets: Vec<Option<Arc<Socket>>>,
}

impl<'a> Watched<'a> {
    fn new(entries: &'a mut [pollfd]) -> Self {
        let sockets =
            entries.iter().map(|entry| Socket::find(system::number_in(entry)).ok()).collect();
        Self { entries, sockets }
    }

    fn ordinary(&self) -> impl Iterator<Item = pollfd> {
        self.entries.iter().zip(&self.sockets).filter(|it| it.1.is_none()).map(|it| *it.0)
    }

    /// Fills in the events, and returns how many entries have any.
    fn check(&mut self, waiter: Waiter<'_>) -> Result<c_int> {
        let ordinary = keep(self.ordinary());
        // SAFETY: the list is this thread's, and nothing below makes another.
        let mut ordinary = unsafe {
            if !ordinary.is_empty() {
                system::poll(ordinary, Duration::ZERO)?;
            }
            (*ordinary).iter()
        };
        let mut count = 0;
        for (entry, socket) in self.entries.iter_mut().zip(&self.sockets) {
            entry.revents = match socket {
                Some(socket) => socket.poll(entry.events, waiter),
                None => ordinary.next().map_or(0, |it| it.revents),
            };
            count += c_int::from(entry.revents != 0);
        }
        Ok(count)
    }
}

/// Call this outside [`guard`].
fn poll(entries: &mut [pollfd], timeout: Duration) -> Result<c_int> {
    let start = Instant::now();
    // `None` if there is no rsocket among them.
    let spun = guard(|| {
        let mut watched = Watched::new(entries);
        let Some(first) = watched.sockets.iter().flatten().next().cloned() else { return Ok(None) };
        let check = || Some(watched.check(Waiter::Nobody)).filter(|count| *count != Ok(0));
        spin(&first.provider, timeout, check).unwrap_or(Ok(0)).map(Some)
    })?;
    match spun {
        // SAFETY: the list is the caller's.
        None => return unsafe { system::poll(entries, timeout) },
        Some(count) if count > 0 || timeout.is_zero() => return Ok(count),
        Some(_) => {}
    }

    let mut slept = Ok(0);
    loop {
        let (left, mut list) = (timeout.saturating_sub(start.elapsed()), None);
        let count = guard(|| {
            let (mut watched, (thread, alarm)) = (Watched::new(entries), sleeper()?);
            let count = slept.and_then(|_| watched.check(Waiter::Thread(&thread)));
            if count == Ok(0) && !left.is_zero() {
                list = Some(keep(watched.ordinary().chain([readable(alarm)])));
            } else {
                watched.sockets.iter().flatten().for_each(|socket| socket.forget(&thread));
            }
            count
        })?;
        let Some(list) = list else { return Ok(count) };
        // SAFETY: the list is this thread's, and has just been made.
        slept = unsafe { system::poll(list, left) };
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn winverbs_rpoll(
    first: Out<pollfd>,
    count: nfds_t,
    milliseconds: c_int,
) -> c_int {
    let timeout = u64::try_from(milliseconds).map_or(Duration::MAX, Duration::from_millis);
    number_or_minus_one(match first.as_ptr() {
        _ if count == 0 => poll(&mut [], timeout),
        _ if count > c_int::MAX as nfds_t => Err(Errno::INVALID),
        first if first.is_null() => Err(Errno(libc::EFAULT)),
        // SAFETY: as the manual page asks.
        first => poll(unsafe { std::slice::from_raw_parts_mut(first, count as usize) }, timeout),
    })
}

/// For each of the three sets, what to ask for, and what then puts a descriptor into it.
const SETS: [(c_short, c_short); 3] =
    [(POLLIN, POLLIN | POLLHUP | POLLERR), (POLLOUT, POLLOUT | POLLERR), (POLLPRI, POLLPRI)];
/// As many descriptors as a set holds on Linux.
const MOST_SELECTED: usize = 1024;

/// # Safety
/// Each set must be null or valid.
unsafe fn select(limit: c_int, sets: [*mut fd_set; 3], timeout: Duration) -> Result<c_int> {
    Errno::INVALID.unless(limit >= 0, "the count of descriptors is negative")?;
    let sets = || sets.into_iter().enumerate().filter(|(_, set)| !set.is_null());
    // One entry for each member of each set, on the stack, which a cancel frees.
    let mut entries = [readable(-1); 3 * MOST_SELECTED];
    let (mut count, mut ends, start) = (0, [0; 3], Instant::now());
    for (index, set) in sets() {
        let add = |fd| {
            if let Some(entry) = entries.get_mut(count) {
                *entry = system::entry(fd, SETS[index].0);
            }
            count += 1;
            true
        };
        // SAFETY: as the caller promises.
        unsafe { system::retain(set, limit, add) };
        ends[index..].fill(count);
    }
    let entries = entries.get_mut(..count).ok_or(Errno::INVALID)?;
    let is_found = |entries: &[pollfd], at: usize| {
        entries[at].revents & SETS[ends.partition_point(|end| *end <= at)].1 != 0
    };
    while poll(entries, timeout.saturating_sub(start.elapsed()))? > 0 {
        if entries.iter().any(|entry| entry.revents & POLLNVAL != 0) {
            return Err(Errno(libc::EBADF));
        }
        if (0..count).any(|at| is_found(entries, at)) {
            break;
        }
        // These have hung up, which their sets cannot show, and which would end each wait.
        entries
            .iter_mut()
            .filter(|entry| entry.revents != 0)
            .for_each(|entry| *entry = readable(-1));
    }
    let mut positions = 0..count;
    for (_, set) in sets() {
        let keeps = |_| positions.next().is_some_and(|at| is_found(entries, at));
        // SAFETY: as the caller promises.
        unsafe { system::retain(set, limit, keeps) };
    }
    Ok((0..count).filter(|at| is_found(entries, *at)).count() as c_int)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn winverbs_rselect(
    limit: c_int,
    readable: *mut fd_set,
    writable: *mut fd_set,
    exceptional: *mut fd_set,
    time: Out<timeval>,
) -> c_int {
    // SAFETY: as the manual page asks.
    let given = unsafe { time.as_ptr().as_ref() };
    let timeout = given.map_or(Ok(Duration::MAX), |time| time.to_duration());
    number_or_minus_one(timeout.and_then(|timeout| {
        let start = Instant::now();
        // SAFETY: as the manual page asks.
        let result = unsafe { select(limit, [readable, writable, exceptional], timeout) };
        // Winsock's `select` leaves the time alone, and it is optional.
        if cfg!(unix) {
            let _ = time.put(timeval::of(timeout.saturating_sub(start.elapsed())));
        }
        result
    }))
}

/// The ways in which C gives a time.
pub(super) trait Time: Sized {
    fn to_duration(&self) -> Result<Duration>;

    fn of(time: Duration) -> Self;
}

impl Time for timeval {
    fn to_duration(&self) -> Result<Duration> {
        let [Ok(seconds), Ok(microseconds)] = [self.tv_sec, self.tv_usec].map(u64::try_from) else {
            return Err(Errno::INVALID.because("the time is negative"));
        };
        Ok(Duration::from_secs(seconds).saturating_add(Duration::from_micros(microseconds)))
    }

    fn of(time: Duration) -> Self {
        Self { tv_sec: time.as_secs() as _, tv_usec: time.subsec_micros() as _ }
    }
}

/// Milliseconds.
impl Time for u32 {
    fn to_duration(&self) -> Result<Duration> {
        Ok(Duration::from_millis((*self).into()))
    }

    fn of(time: Duration) -> Self {
        time.as_millis() as Self
    }
}
