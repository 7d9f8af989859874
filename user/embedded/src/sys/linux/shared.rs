//! Memory that two processes map. It has no name, takes no room in `/dev/shm`, and reaches only
//! the process that is sent its descriptor.

use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::ptr::NonNull;

use memmap2::{Advice, MmapOptions, MmapRaw};
use rustix::fs::{self, MemfdFlags, Mode, SealFlags};
use rustix::process::{Resource, getrlimit};
use winverbs_abi::Span;

use super::private::Private;

/// What lets another process map the memory.
pub(crate) struct MemoryHandle(pub(super) Private<OwnedFd>);

/// Invariant: the mapping is writable, and its file cannot shrink.
pub(crate) struct SharedMemory(MmapRaw);

impl SharedMemory {
    pub(crate) fn create(bytes: usize) -> io::Result<(Self, MemoryHandle)> {
        // Going past that limit would raise a signal.
        if getrlimit(Resource::Fsize).current.is_some_and(|limit| limit < bytes as u64) {
            return Err(ErrorKind::FileTooLarge.into());
        }
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        let fd = Private::open(|| Ok(fs::memfd_create(c"winverbs", flags)?))?;
        fs::fchmod(&*fd, Mode::RUSR | Mode::WUSR)?;
        fs::ftruncate(&*fd, bytes as u64)?;
        fs::fcntl_add_seals(&*fd, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        let handle = MemoryHandle(fd);
        Self::open(&handle, bytes).map(|memory| (memory, handle))
    }

    pub(crate) fn open(handle: &MemoryHandle, bytes: usize) -> io::Result<Self> {
        let fd = &*handle.0;
        // Touching a page past the end of the file would raise a signal.
        if !fs::fcntl_get_seals(fd)?.contains(SealFlags::SHRINK)
            || usize::try_from(fs::fstat(fd)?.st_size) != Ok(bytes)
        {
            return Err(ErrorKind::InvalidData.into());
        }
        let mapping = MmapOptions::new().len(bytes).map_raw(fd)?;
        mapping.advise(Advice::DontFork).map(|()| Self(mapping))
    }

    #[inline]
    pub(crate) fn span(&self) -> Span<'_> {
        // SAFETY: a mapping is not null, the invariant holds, and no reference covers these bytes.
        unsafe { Span::new(NonNull::new_unchecked(self.0.as_mut_ptr()), self.0.len(), true) }
    }
}
