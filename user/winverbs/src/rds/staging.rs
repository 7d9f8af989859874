//! The pinned memory through which payloads pass, since an ioctl's input has a fixed size.

use std::sync::Arc;

use winverbs_abi::RdsRange;

use crate::host::pages::Pages;
use crate::host::session::Session;
use crate::{Error, ErrorKind, Result, Slice};

const SMALLEST_BYTES: usize = 4096;

/// It grows to the most that it has had to hold.
#[derive(Default)]
pub(super) struct Staging(Option<Pages>);

impl Staging {
    pub(super) fn with_room(
        &mut self,
        session: &Arc<Session>,
        action: &'static str,
        bytes: usize,
    ) -> Result<&Pages> {
        let pages = match self.0.take().filter(|pages| pages.span().length() >= bytes) {
            Some(pages) => pages,
            None => {
                Pages::allocate(session, action, bytes.next_power_of_two().max(SMALLEST_BYTES))?
            }
        };
        Ok(self.0.insert(pages))
    }
}

pub(super) fn range_in(pages: &Pages, offset: usize, length: usize) -> RdsRange {
    RdsRange { pin: pages.pin_id(), offset: offset as u64, length: length as u64 }
}

pub(super) fn range_of(
    slice: &Slice,
    session: &Arc<Session>,
    action: &'static str,
) -> Result<RdsRange> {
    let (owner, pin, offset, length) = slice.pinned();
    if !Arc::ptr_eq(owner, session) {
        let cause = "the memory belongs to another provider";
        return Err(Error::new(ErrorKind::InvalidInput, action, cause));
    }
    Ok(RdsRange { pin, offset: offset as u64, length: length as u64 })
}
