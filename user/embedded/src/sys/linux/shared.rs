//! Memory that two processes map. It has no name, takes no room in `/dev/shm`, and reaches only
//! the process that is sent its descriptor.

use std::io::{self, ErrorKind};
use std::os::fd::{AsRawFd, OwnedFd};
use std::ptr::NonNull;

use winverbs_abi::Span;

use super::private::Private;
use super::{checked, owned};

/// What lets another process map the memory.
pub(crate) struct MemoryHandle(pub(super) Private<OwnedFd>);

/// Invariant: `bytes` at `start` are mapped and writable, from a file that cannot shrink.
pub(crate) struct SharedMemory {
    start: NonNull<u8>,
    bytes: usize,
}

// SAFETY: any thread may use the mapping, and its bytes are reached only through a `Span`.
unsafe impl Send for SharedMemory {}
// SAFETY: as above.
unsafe impl Sync for SharedMemory {}

impl SharedMemory {
    pub(crate) fn create(bytes: usize) -> io::Result<(Self, MemoryHandle)> {
        let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
        // SAFETY: the pointer is to one limit.
        checked(unsafe { libc::getrlimit(libc::RLIMIT_FSIZE, &mut limit) })?;
        // Going past that limit would raise a signal.
        if limit.rlim_cur < bytes as libc::rlim_t {
            return Err(ErrorKind::FileTooLarge.into());
        }
        let flags = libc::MFD_CLOEXEC | libc::MFD_ALLOW_SEALING;
        // SAFETY: the name is a C string, and the result is a new descriptor or -1.
        let fd =
            Private::open(|| unsafe { owned(libc::memfd_create(c"winverbs".as_ptr(), flags)) })?;
        let seals = libc::F_SEAL_SHRINK | libc::F_SEAL_GROW | libc::F_SEAL_SEAL;
        // SAFETY: these calls take no pointer.
        unsafe {
            checked(libc::fchmod(fd.as_raw_fd(), 0o600))?;
            checked(libc::ftruncate(fd.as_raw_fd(), bytes as _))?;
            checked(libc::fcntl(fd.as_raw_fd(), libc::F_ADD_SEALS, seals))?;
        }
        let handle = MemoryHandle(fd);
        Self::open(&handle, bytes).map(|memory| (memory, handle))
    }

    pub(crate) fn open(handle: &MemoryHandle, bytes: usize) -> io::Result<Self> {
        let fd = handle.0.as_raw_fd();
        // SAFETY: all zeros are a valid answer.
        let mut about: libc::stat = unsafe { std::mem::zeroed() };
        // SAFETY: the only pointer is to `about`.
        let seals = unsafe { checked(libc::fcntl(fd, libc::F_GET_SEALS))? };
        // SAFETY: as above.
        checked(unsafe { libc::fstat(fd, &mut about) })?;
        // Touching a page past the end of the file would raise a signal.
        if seals & libc::F_SEAL_SHRINK == 0 || usize::try_from(about.st_size) != Ok(bytes) {
            return Err(ErrorKind::InvalidData.into());
        }
        let rights = libc::PROT_READ | libc::PROT_WRITE;
        // SAFETY: a new mapping, at an address of the system's choice.
        let start =
            unsafe { libc::mmap(std::ptr::null_mut(), bytes, rights, libc::MAP_SHARED, fd, 0) };
        let mapped = NonNull::new(start.cast()).filter(|_| start != libc::MAP_FAILED);
        let memory = Self { start: mapped.ok_or_else(io::Error::last_os_error)?, bytes };
        // SAFETY: the range is this mapping, which a child never uses.
        checked(unsafe { libc::madvise(start, bytes, libc::MADV_DONTFORK) }).map(|_| memory)
    }

    #[inline]
    pub(crate) fn span(&self) -> Span<'_> {
        // SAFETY: by the invariant, and no reference ever covers these bytes.
        unsafe { Span::new(self.start, self.bytes, true) }
    }
}

impl Drop for SharedMemory {
    fn drop(&mut self) {
        // SAFETY: the range is this mapping, and no span of it is left.
        unsafe { libc::munmap(self.start.as_ptr().cast(), self.bytes) };
    }
}
