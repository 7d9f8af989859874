//! Sleeping until a packet, a change of the interfaces, an interruption or a timeout.

use std::io::{self, Read};
use std::os::fd::{AsRawFd, OwnedFd};
use std::time::Duration;

use super::private::Private;
use super::{Udp, checked, interfaces, owned};
use crate::sys::{Ready, Woken};

/// The instance's own socket is not registered here: each registration costs every sender to that
/// socket some time, even while nobody sleeps.
pub(crate) struct Poller {
    epoll: Private<OwnedFd>,
    interruption: Private<OwnedFd>,
    /// Absent where a sandbox forbids it; the devices then stay as they were at the start.
    interface_changes: Option<Private<socket2::Socket>>,
}

impl Poller {
    pub(crate) fn new() -> io::Result<Self> {
        // SAFETY: the call takes no pointer, and on success returns a descriptor that nobody owns.
        let epoll = Private::open(|| unsafe { owned(libc::epoll_create1(libc::EPOLL_CLOEXEC)) })?;
        let flags = libc::EFD_CLOEXEC | libc::EFD_NONBLOCK;
        // SAFETY: as above.
        let interruption = Private::open(|| unsafe { owned(libc::eventfd(0, flags)) })?;
        Ok(Self {
            epoll,
            interruption,
            interface_changes: Private::open(interfaces::subscribe).ok(),
        })
    }

    pub(crate) fn add(&self, udp: &Udp, key: u64) -> io::Result<()> {
        self.control(libc::EPOLL_CTL_ADD, udp, key)
    }

    pub(crate) fn remove(&self, udp: &Udp) {
        // It cannot fail for a socket that was added.
        let _ = self.control(libc::EPOLL_CTL_DEL, udp, 0);
    }

    fn control(&self, operation: i32, udp: &Udp, key: u64) -> io::Result<()> {
        let mut event = libc::epoll_event { events: libc::EPOLLIN as u32, u64: key };
        // SAFETY: the pointer is to one event.
        checked(unsafe { libc::epoll_ctl(self.epoll.as_raw_fd(), operation, udp.fd(), &mut event) })
            .map(drop)
    }

    /// Adds some of the registered sockets that are readable. Those left out come first next time.
    pub(crate) fn survey(&self, ready: &mut Vec<Ready>) {
        let mut events = [libc::epoll_event { events: 0, u64: 0 }; 8];
        // SAFETY: the pointer and the count describe `events`.
        let count = unsafe {
            libc::epoll_wait(self.epoll.as_raw_fd(), events.as_mut_ptr(), events.len() as i32, 0)
        };
        ready.extend(events.iter().take(count.max(0) as usize).map(|event| Ready {
            key: event.u64,
            has_error: event.events & libc::EPOLLERR as u32 != 0,
        }));
    }

    /// Ends the current or the next wait.
    pub(crate) fn interrupt(&self) {
        // SAFETY: the call takes no pointer.
        unsafe { libc::eventfd_write(self.interruption.as_raw_fd(), 1) };
    }

    /// Sockets are watched only if the instance's `own` is given.
    pub(crate) fn wait(&self, own: Option<&Udp>, timeout: Option<Duration>) -> Woken {
        let mut watched = [
            own.map(Udp::fd),
            own.map(|_| self.epoll.as_raw_fd()),
            Some(self.interruption.as_raw_fd()),
            self.interface_changes.as_deref().map(AsRawFd::as_raw_fd),
        ]
        .map(|fd| libc::pollfd { fd: fd.unwrap_or(-1), events: libc::POLLIN, revents: 0 });
        let timeout = timeout.map(|timeout| libc::timespec {
            tv_sec: timeout.as_secs() as _,
            tv_nsec: timeout.subsec_nanos() as _,
        });
        let timeout = timeout.as_ref().map_or(std::ptr::null(), std::ptr::from_ref);
        // SAFETY: the pointer and the count describe `watched`; the others are valid or null.
        unsafe { libc::ppoll(watched.as_mut_ptr(), watched.len() as _, timeout, std::ptr::null()) };
        let [on_own, on_others, interrupted, changed] = watched.map(|one| one.revents);
        if let Some(own) = own.filter(|_| on_own & libc::POLLERR != 0) {
            own.note_error();
        }
        if interrupted != 0 {
            // SAFETY: the pointer is to one counter.
            unsafe { libc::eventfd_read(self.interruption.as_raw_fd(), &mut 0) };
        }
        if let Some(mut changes) = self.interface_changes.as_deref().filter(|_| changed != 0) {
            // What changed does not matter, as all interfaces are read again.
            while changes.read(&mut [0; 64]).is_ok() {}
        }
        Woken {
            has_packets: on_own | on_others != 0,
            needs_survey: on_others != 0,
            interfaces_changed: changed != 0,
        }
    }
}
