//! Memory of applications: the regions that peers may name, and the local side of transfers.

use winverbs_abi::{Access, Span, Status, limits};

use crate::SocketId;
use crate::list::List;
use crate::quota::{Charge, Quota};

/// A range of an application's memory. A copy fails if it is out of bounds, or revoked.
pub trait Memory {
    fn length(&self) -> usize;

    fn copy_out(&self, offset: usize, into: Span<'_>) -> Option<()>;

    /// Stores the last byte last.
    fn place(&self, offset: usize, from: Span<'_>) -> Option<()>;
}

/// Pairs `bytes` with what lies at `offset` of a list. Visits each piece, the offset in it, and its
/// part of `bytes`.
pub(crate) fn for_each_piece<M: Memory>(
    pieces: &[M],
    mut offset: usize,
    bytes: Span<'_>,
    visit: impl Fn(&M, usize, Span<'_>) -> Option<()>,
) -> Option<()> {
    let (mut pieces, mut done) = (pieces.iter(), 0);
    while done < bytes.length() {
        let piece = pieces.next()?;
        let part = piece.length().saturating_sub(offset).min(bytes.length() - done);
        if part > 0 {
            visit(piece, offset, bytes.part(done, part).ok()?)?;
        }
        (done, offset) = (done + part, offset.saturating_sub(piece.length()));
    }
    Some(())
}

/// A node's regions, sorted by key.
pub(crate) struct Regions<M>(List<Region<M>>);

struct Region<M> {
    key: u32,
    owner: SocketId,
    memory: M,
    access: Access,
    life: Life,
    _charge: Charge,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Life {
    UntilFreed,
    UntilUsed,
    /// It takes no new request, but the message can overtake the answer to a read with no fence.
    Used,
}

impl<M: Memory> Regions<M> {
    pub(crate) const fn new() -> Self {
        Self(List::new())
    }

    pub(crate) fn register(
        &mut self,
        quota: &Quota,
        owner: SocketId,
        (memory, access, use_once): (M, Access, bool),
        random: impl FnMut() -> u64,
    ) -> Result<u32, Status> {
        if !(1..=limits::RDS_MESSAGE_BYTES).contains(&memory.length()) {
            return Err(Status::RDS_TRANSFER_LIMIT);
        }
        let owned = |all: &Self| all.0.iter().filter(|region| region.owner == owner).count();
        if owned(self) >= limits::RDS_SOCKET_REGIONS {
            self.0.retain(|region| region.owner != owner || region.life != Life::Used);
            if owned(self) >= limits::RDS_SOCKET_REGIONS {
                return Err(Status::RDS_REGION_LIMIT);
            }
        }
        let mut keys = core::iter::repeat_with(random).map(|bits| bits as u32).take(64);
        let free = keys.find_map(|key| Some((key, self.search(key).err().filter(|_| key != 0)?)));
        let (key, index) = free.ok_or(Status::INSUFFICIENT_RESOURCES)?;
        let life = if use_once { Life::UntilUsed } else { Life::UntilFreed };
        let region = Region { key, owner, memory, access, life, _charge: quota.charge(1)? };
        self.0.insert(index, region).map(|_| key)
    }

    pub(crate) fn check_owner(&self, owner: SocketId, key: u32) -> Result<(), Status> {
        let own = self.get(key).filter(|region| region.owner == owner && region.life != Life::Used);
        own.map(drop).ok_or(Status::RDS_UNKNOWN_COOKIE)
    }

    /// A used region goes too, although its cookie is no longer known.
    pub(crate) fn free(&mut self, owner: SocketId, key: u32) -> Result<(), Status> {
        let known = self.check_owner(owner, key);
        self.remove_each(|region_owner, region_key, _| (region_owner, region_key) == (owner, key));
        known
    }

    pub(crate) fn remove_each(&mut self, unwanted: impl Fn(SocketId, u32, &M) -> bool) {
        self.0.retain(|region| !unwanted(region.owner, region.key, &region.memory));
    }

    /// A message for `port` says that a transfer with this key went ahead of it.
    pub(crate) fn note_use(&mut self, port: u16, key: u32) {
        let region = self.0.find(key, |region| region.key);
        if let Some(region) =
            region.filter(|it| it.owner.port == port && it.life == Life::UntilUsed)
        {
            region.life = Life::Used;
        }
    }

    /// The memory and the offset in it, if the key, the right and the bounds allow the access.
    pub(crate) fn lend(
        &self,
        key: u32,
        (address, length): (u64, usize),
        right: Access,
        may_be_used: bool,
    ) -> Option<(&M, usize)> {
        let (region, offset) = (self.get(key)?, usize::try_from(address).ok()?);
        let is_allowed = region.access.contains(right)
            && (may_be_used || region.life != Life::Used)
            && offset.checked_add(length)? <= region.memory.length();
        is_allowed.then_some((&region.memory, offset))
    }

    fn search(&self, key: u32) -> Result<usize, usize> {
        self.0.binary_search_by_key(&key, |region| region.key)
    }

    fn get(&self, key: u32) -> Option<&Region<M>> {
        self.0.get(self.search(key).ok()?)
    }
}
