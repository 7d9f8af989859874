use std::sync::Arc;

use winverbs_abi::{Access, Span};

use super::Registered;
use crate::host::session::Session;
use crate::{Error, ErrorKind, ProtectionDomain, Result};

/// Registered memory that the peer, or posted work, may use at any moment.
///
/// It is therefore never lent as a slice, only copied in and out. A copy that races with a
/// transfer or with another thread sees some mix of old and new bytes. Clones share the memory, which
/// is deregistered when the last of them, and of its [`Slice`]s, is dropped.
///
/// ```
/// # let pd = winverbs::Provider::open()?.devices()?[0].create_pd()?;
/// let region = pd.create_region_at(0, 4096, winverbs::Access::REMOTE_READ)?;
/// region.write(100, b"value")?;
/// assert_eq!(region.remote().offset(100).address, 100); // Tell the peer, which can then read.
/// # Ok::<_, winverbs::Error>(())
/// ```
#[derive(Clone)]
pub struct Region(Arc<Registered>);

/// A part of a [`Region`], to post as the local side of some work.
#[derive(Clone)]
pub struct Slice {
    pub(super) region: Arc<Registered>,
    pub(super) offset: usize,
    pub(super) length: usize,
}

/// What a peer needs in order to read or write memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct RemoteMemory {
    /// Of the first byte, as the memory's owner names it.
    pub address: u64,
    /// Whoever has it and a connection into the owner's domain has the memory's remote rights.
    pub key: u32,
}

impl RemoteMemory {
    /// The same memory, `bytes` further on.
    #[must_use]
    pub fn offset(self, bytes: usize) -> Self {
        Self { address: self.address.wrapping_add(bytes as u64), ..self }
    }

    /// The address and then the key, both big-endian, to send to the peer.
    pub fn to_bytes(self) -> [u8; 12] {
        zerocopy::transmute!(
            [(self.address >> 32) as u32, self.address as u32, self.key].map(u32::to_be)
        )
    }

    /// Like [`from_bytes`](Self::from_bytes), from the start of a message or of private data.
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        bytes.first_chunk().copied().map(Self::from_bytes).ok_or_else(|| {
            let cause = format!("it takes 12 bytes, and there are {}", bytes.len());
            Error::new(ErrorKind::InvalidInput, "read the name of remote memory", cause)
        })
    }

    /// The reverse of [`to_bytes`](Self::to_bytes).
    pub fn from_bytes(bytes: [u8; 12]) -> Self {
        let words: [u32; 3] = zerocopy::transmute!(bytes);
        let [high, low, key] = words.map(u32::from_be);
        Self { address: u64::from(high) << 32 | u64::from(low), key }
    }
}

impl ProtectionDomain {
    /// A zeroed region. A remote right to change it brings [`Access::LOCAL_WRITE`] with it.
    pub fn create_region(&self, length: usize, access: Access) -> Result<Region> {
        Region::create(self, length, access, None)
    }

    /// A region that holds a copy of `data`.
    pub fn region_from(&self, data: &[u8], access: Access) -> Result<Region> {
        let region = self.create_region(data.len(), access)?;
        region.write(0, data).map(|()| region)
    }

    /// A region whose first byte the peer names by `remote_address`, such as 0, and not by where
    /// it lies in this process.
    pub fn create_region_at(
        &self,
        remote_address: u64,
        length: usize,
        access: Access,
    ) -> Result<Region> {
        Region::create(self, length, access, Some(remote_address))
    }
}

impl Region {
    fn create(
        pd: &ProtectionDomain,
        length: usize,
        mut access: Access,
        address: Option<u64>,
    ) -> Result<Self> {
        if access.writes() {
            access |= Access::LOCAL_WRITE;
        }
        Registered::allocate(pd, length, access, address).map(Self)
    }

    /// In bytes.
    pub fn len(&self) -> usize {
        self.0.length
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// How the peer names the first byte.
    pub fn remote(&self) -> RemoteMemory {
        RemoteMemory { address: self.0.address, key: self.0.remote_key }
    }

    /// Copies out.
    pub fn read(&self, offset: usize, into: &mut [u8]) -> Result<()> {
        let length = into.len();
        self.within(offset, length, || {
            Span::from(into).copy_from(self.0.pages.span().part(offset, length).ok()?).ok()
        })
    }

    /// Copies in.
    pub fn write(&self, offset: usize, from: &[u8]) -> Result<()> {
        self.within(offset, from.len(), || {
            self.0.pages.span().after(offset).ok()?.copy_from(from.into()).ok()
        })
    }

    /// Reads one byte, for a loop that waits for the peer's write with no other call. The last
    /// byte of a write lands last, so once it shows, the whole write can be read.
    #[inline]
    pub fn watch(&self, offset: usize) -> Result<u8> {
        self.within(offset, 1, || self.0.pages.span().watch(offset).ok())
    }

    /// A part to post.
    #[inline]
    pub fn slice(&self, offset: usize, length: usize) -> Result<Slice> {
        self.within(offset, length, || Some(Slice { region: self.0.clone(), offset, length }))
    }

    #[inline]
    fn within<T>(
        &self,
        offset: usize,
        length: usize,
        access: impl FnOnce() -> Option<T>,
    ) -> Result<T> {
        let fits = offset.checked_add(length).is_some_and(|end| end <= self.len());
        fits.then(access).flatten().ok_or_else(|| self.out_of_range(offset, length))
    }

    #[cold]
    fn out_of_range(&self, offset: usize, length: usize) -> Error {
        let action = format!("use {length} bytes at offset {offset}");
        Error::new(ErrorKind::InvalidInput, action, format!("the region has {} bytes", self.len()))
    }
}

impl Slice {
    /// Its address, its region's local key, and its length.
    #[inline]
    pub(crate) fn place(&self) -> (u64, u32, usize) {
        (self.region.address + self.offset as u64, self.region.local_key, self.length)
    }

    #[inline]
    pub(crate) fn pd(&self) -> &ProtectionDomain {
        &self.region.pd
    }

    /// Its provider, its pin, its offset in that, and its length.
    pub(crate) fn pinned(&self) -> (&Arc<Session>, u64, usize, usize) {
        (&self.region.pd.object().session, self.region.pages.pin_id(), self.offset, self.length)
    }
}

debug_as!(Region, |it| "Region({} bytes at {:#x})", it.len(), it.0.address);
debug_as!(Slice, |it| "Slice({} bytes at offset {})", it.length, it.offset);
