//! The host's lock, with data inside it.

use core::cell::UnsafeCell;
use core::marker::PhantomData;
use core::ops::{Deref, DerefMut};

use crate::{Platform, RawLock};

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

    /// Tells it from every other lock that exists now. It is never 0.
    #[inline(always)]
    pub(crate) fn identity(&self) -> usize {
        const { assert!(size_of::<P::Lock>() != 0) };
        (&raw const self.raw).addr()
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

impl<P: Platform, T> ReadGuard<'_, P, T> {
    /// Gives up the shared hold while `change` runs under an exclusive one. Others may change the
    /// value before and after.
    pub fn change<R>(&mut self, change: impl FnOnce(&mut T) -> R) -> R {
        struct Restore<'g, 'a, P: Platform, T>(&'g mut ReadGuard<'a, P, T>);
        impl<P: Platform, T> Drop for Restore<'_, '_, P, T> {
            fn drop(&mut self) {
                self.0.held = self.0.lock.raw.acquire_shared();
            }
        }
        // SAFETY: by the invariant `held` is this thread's shared hold. Nothing borrows from the
        // guard, and `Restore` takes a new hold before anything can.
        unsafe { self.lock.raw.release_shared(self.held) };
        let restore = Restore(self);
        change(&mut restore.0.lock.lock())
    }

    #[inline(always)]
    pub(crate) fn lock_identity(&self) -> usize {
        self.lock.identity()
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

pub type TryGuard<'a, T> = spin::mutex::SpinMutexGuard<'a, T>;

impl<T> TryLock<T> {
    pub const fn new(value: T) -> Self {
        Self(spin::mutex::SpinMutex::new(value))
    }

    #[inline]
    pub fn try_lock(&self) -> Option<TryGuard<'_, T>> {
        self.0.try_lock()
    }
}
