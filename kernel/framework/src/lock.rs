//! The host's lock, with data inside it.

use core::cell::UnsafeCell;
use core::marker::PhantomData;
use core::ops::{Deref, DerefMut};

use crate::Platform;

/// A reader-writer lock: it raises IRQL in the Windows kernel, and sleeps in a process.
///
/// # Safety
/// An exclusive hold must exclude every other hold, and order memory as a mutex does.
pub unsafe trait RawLock: Default + Send + Sync + 'static {
    /// What a release must restore, such as the earlier IRQL.
    type Held: Copy;

    fn acquire(&self) -> Self::Held;

    fn acquire_shared(&self) -> Self::Held;

    /// # Safety
    /// `held` must come from this thread's `acquire` of this lock.
    unsafe fn release(&self, held: Self::Held);

    /// # Safety
    /// `held` must come from this thread's `acquire_shared` of this lock.
    unsafe fn release_shared(&self, held: Self::Held);
}

/// Guards `T`. Holds are short, never recursive, and released in the reverse of their order.
pub struct Lock<P: Platform, T> {
    raw: P::Lock,
    value: UnsafeCell<T>,
}

// SAFETY: `lock` lends the value to one thread at a time, and `read` asks for `T: Sync`.
unsafe impl<P: Platform, T: Send> Sync for Lock<P, T> {}

impl<P: Platform, T> Lock<P, T> {
    pub fn new(value: T) -> Self {
        Self { raw: P::Lock::default(), value: UnsafeCell::new(value) }
    }

    #[inline]
    pub fn lock(&self) -> Guard<'_, P, T> {
        Guard { held: self.raw.acquire(), lock: self, this_thread: PhantomData }
    }

    #[inline]
    pub fn read(&self) -> ReadGuard<'_, P, T>
    where
        T: Sync,
    {
        ReadGuard { held: self.raw.acquire_shared(), lock: self, this_thread: PhantomData }
    }
}

/// Invariant: this thread holds `lock` exclusively.
pub struct Guard<'a, P: Platform, T> {
    lock: &'a Lock<P, T>,
    held: <P::Lock as RawLock>::Held,
    this_thread: PhantomData<*mut ()>,
}

/// Invariant: this thread holds `lock` shared.
pub struct ReadGuard<'a, P: Platform, T> {
    lock: &'a Lock<P, T>,
    held: <P::Lock as RawLock>::Held,
    this_thread: PhantomData<*mut ()>,
}

impl<P: Platform, T> Deref for Guard<'_, P, T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: by the invariant nobody else reaches the value.
        unsafe { &*self.lock.value.get() }
    }
}

impl<P: Platform, T> DerefMut for Guard<'_, P, T> {
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: by the invariant nobody else reaches the value.
        unsafe { &mut *self.lock.value.get() }
    }
}

impl<P: Platform, T> Drop for Guard<'_, P, T> {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: by the invariant `held` is this thread's exclusive hold.
        unsafe { self.lock.raw.release(self.held) }
    }
}

impl<P: Platform, T> Deref for ReadGuard<'_, P, T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: by the invariant nobody changes the value.
        unsafe { &*self.lock.value.get() }
    }
}

impl<P: Platform, T> Drop for ReadGuard<'_, P, T> {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: by the invariant `held` is this thread's shared hold.
        unsafe { self.lock.raw.release_shared(self.held) }
    }
}

/// Something that one thread at a time may use, and that nobody waits for. Unlike a [`Lock`] it
/// leaves IRQL alone, so it may be held while sending or completing.
pub struct TryLock<T>(spin::mutex::SpinMutex<T>);

impl<T> TryLock<T> {
    pub const fn new(value: T) -> Self {
        Self(spin::mutex::SpinMutex::new(value))
    }

    #[inline]
    pub fn try_lock(&self) -> Option<impl DerefMut<Target = T>> {
        self.0.try_lock()
    }
}
