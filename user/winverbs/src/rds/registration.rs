use std::sync::Arc;

use winverbs_abi::{Access, Handle, RdsFree, RdsRegister};

use super::Cookie;
use super::staging::range_of;
use crate::host::session::{Object, Session};
use crate::{Result, Slice};

/// Memory that a socket lends to whoever has its cookie. Once this or the socket has been dropped,
/// no peer is using the memory, and none can.
#[must_use = "dropping it frees the cookie"]
pub struct Registration {
    session: Arc<Session>,
    socket: Handle,
    cookie: Cookie,
    _memory: Slice,
}

impl Registration {
    pub(super) fn new(socket: &Object, memory: Slice, access: Access, once: bool) -> Result<Self> {
        const ACTION: &str = "register memory for RDS";
        let Object { session, handle } = socket;
        let register = RdsRegister {
            socket: *handle,
            memory: range_of(&memory, session, ACTION)?,
            access: access.bits(),
            use_once: once.into(),
            ..RdsRegister::default()
        };
        let cookie = Cookie(session.call(ACTION, register)?.cookie);
        Ok(Self { session: session.clone(), socket: *handle, cookie, _memory: memory })
    }

    /// To pass in a [`Message`](super::Message::cookie).
    pub fn cookie(&self) -> Cookie {
        self.cookie
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        // It fails only if the cookie has been used up, or its socket has gone.
        let _ = self.session.issue(RdsFree { socket: self.socket, cookie: self.cookie.0 });
    }
}

debug_as!(Registration, |it| "Registration({:#x})", it.cookie.0);
