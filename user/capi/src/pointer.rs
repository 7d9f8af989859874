//! C's pointers, and objects of which C sees the start.
//!
//! Invariant: a [`Ref`] or an [`Out`] is null, or valid for one `T` for as long as it, or a reference
//! taken from it, is in use. C promises that of those that it passes. Whatever makes one, reaches
//! further through it, or frees its object is `unsafe`.

use std::cell::UnsafeCell;
use std::ffi::{CStr, c_char};
use std::ops::Deref;
use std::sync::Arc;

use crate::errno::{Errno, Result};

/// A pointer to read through.
#[repr(transparent)]
pub(crate) struct Ref<T>(*const T);

/// A pointer to write through. What it points to may be uninitialised.
#[repr(transparent)]
pub(crate) struct Out<T>(*mut T);

impl<T> Ref<T> {
    pub(crate) const NULL: Self = Self(std::ptr::null());

    /// # Safety
    /// `pointer` must keep the module's invariant.
    pub(crate) const unsafe fn new(pointer: *const T) -> Self {
        Self(pointer)
    }

    /// # Safety
    /// The object must live for as long as the result is in use.
    pub(crate) unsafe fn to(object: &Arc<T>) -> Self {
        Self(Arc::as_ptr(object))
    }

    /// For C to hold until it gives it to [`into_box`](Self::into_box).
    pub(crate) fn from_box(object: Box<T>) -> Self {
        Self(Box::into_raw(object))
    }

    /// # Safety
    /// It must come from [`from_box`](Self::from_box), and never be used again.
    pub(crate) unsafe fn into_box(self) -> Result<Box<T>> {
        // SAFETY: as the caller promises.
        self.get().map(|_| unsafe { Box::from_raw(self.0.cast_mut()) })
    }

    /// # Safety
    /// The place must hold an `Other`.
    pub(crate) unsafe fn cast<Other>(self) -> Ref<Other> {
        Ref(self.0.cast())
    }

    pub(crate) fn is_null(self) -> bool {
        self.0.is_null()
    }

    pub(crate) fn as_ptr(self) -> *const T {
        self.0
    }

    /// Its address, as the context of the library's events.
    pub(crate) fn token(self) -> u64 {
        self.0.expose_provenance() as u64
    }

    /// # Safety
    /// The token must be that of a `T` that is alive.
    pub(crate) unsafe fn from_token(token: u64) -> Self {
        Self(std::ptr::with_exposed_provenance(token as usize))
    }

    #[inline]
    pub(crate) fn optional<'a>(self) -> Option<&'a T> {
        // SAFETY: by the invariant.
        unsafe { self.0.as_ref() }
    }

    #[inline]
    pub(crate) fn get<'a>(self) -> Result<&'a T> {
        self.optional().ok_or(Errno::INVALID)
    }

    /// An array, which may be null if it is empty.
    ///
    /// # Safety
    /// Unless it is null, it must be the first of `length`.
    #[inline]
    pub(crate) unsafe fn slice<'a>(self, length: usize) -> Result<&'a [T]> {
        match length {
            0 => Ok(&[]),
            _ if self.is_null() => Err(Errno::INVALID),
            // SAFETY: as the caller promises.
            _ => Ok(unsafe { std::slice::from_raw_parts(self.0, length) }),
        }
    }
}

impl Ref<c_char> {
    /// # Safety
    /// Unless it is null, it must begin a string that ends in a zero.
    pub(crate) unsafe fn text<'a>(self) -> Option<&'a CStr> {
        // SAFETY: as the caller promises.
        (!self.is_null()).then(|| unsafe { CStr::from_ptr(self.0) })
    }
}

impl<T> Out<T> {
    pub(crate) const NULL: Self = Self(std::ptr::null_mut());

    /// # Safety
    /// `pointer` must keep the module's invariant.
    pub(crate) unsafe fn new(pointer: *mut T) -> Self {
        Self(pointer)
    }

    /// # Safety
    /// The place must have room for whatever is written through the result.
    pub(crate) unsafe fn cast<Other>(self) -> Out<Other> {
        Out(self.0.cast())
    }

    pub(crate) fn as_ptr(self) -> *mut T {
        self.0
    }

    pub(crate) fn check(self) -> Result<Self> {
        if self.0.is_null() { Err(Errno::INVALID) } else { Ok(self) }
    }

    #[inline]
    pub(crate) fn put(self, value: T) -> Result<()> {
        // SAFETY: by the invariant there is room for one.
        unsafe { self.put_at(0, value) }
    }

    /// # Safety
    /// Unless it is null, it must begin an array that is longer than `index`.
    #[inline]
    pub(crate) unsafe fn put_at(self, index: usize, value: T) -> Result<()> {
        // SAFETY: as the caller promises.
        self.check().map(|_| unsafe { self.0.add(index).write(value) })
    }

    /// For a caller whose headers make `T` `size` bytes long: cut short, or padded with zeros.
    ///
    /// # Safety
    /// As for [`put_at`](Self::put_at), with elements of that size.
    pub(crate) unsafe fn put_sized(self, index: usize, value: &T, size: usize) -> Result<()> {
        let place = self.check()?.0.cast::<u8>();
        // SAFETY: as the caller promises.
        unsafe {
            let place = place.add(index * size);
            place.write_bytes(0, size);
            place.copy_from_nonoverlapping(
                std::ptr::from_ref(value).cast(),
                size.min(size_of::<T>()),
            );
        }
        Ok(())
    }

    /// For a structure that is both read and written.
    ///
    /// # Safety
    /// It must be initialised, and used in no other way meanwhile.
    pub(crate) unsafe fn get_mut<'a>(self) -> Result<&'a mut T> {
        // SAFETY: as the caller promises.
        unsafe { self.0.as_mut() }.ok_or(Errno::INVALID)
    }
}

macro_rules! copy {
    ($($pointer:ident),*) => {$(
        impl<T> Copy for $pointer<T> {}

        impl<T> Clone for $pointer<T> {
            fn clone(&self) -> Self {
                *self
            }
        }
    )*};
}

copy!(Ref, Out);

impl<T> PartialEq for Ref<T> {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self.0, other.0)
    }
}

/// A structure of C's with which one of our objects starts.
pub(crate) trait Public {
    /// The rest of the object, which C does not see.
    type State;
}

/// `C` is the program's to read and write at any time, so [`get!`] and [`set!`] touch one field.
#[repr(C)]
pub(crate) struct Object<C: Public> {
    public: UnsafeCell<C>,
    state: C::State,
}

// SAFETY: the pointers in `C` are to objects that any thread may use.
unsafe impl<C: Public<State: Send>> Send for Object<C> {}
// SAFETY: as with rdma-core, the program does not race with the calls that write a field.
unsafe impl<C: Public<State: Sync>> Sync for Object<C> {}

impl<C: Public> Object<C> {
    pub(crate) fn new(public: C, state: C::State) -> Self {
        Self { public: UnsafeCell::new(public), state }
    }

    pub(crate) fn public(&self) -> *mut C {
        self.public.get()
    }
}

impl<C: Public> Deref for Object<C> {
    type Target = C::State;

    fn deref(&self) -> &C::State {
        &self.state
    }
}

macro_rules! get {
    ($object:ident $(.$field:ident)+) => {{
        // SAFETY: the object is alive, and see its `Sync`.
        unsafe { (*$object.public())$(.$field)+ }
    }};
}

macro_rules! set {
    ($object:ident $(.$field:ident)+ = $value:expr) => {{
        let value = $value;
        // SAFETY: the object is alive, and see its `Sync`.
        unsafe { (*$object.public())$(.$field)+ = value };
    }};
}

macro_rules! state_of {
    ($public:ty => $state:ty) => {
        impl $crate::pointer::Public for $public {
            type State = $state;
        }
    };
}

pub(crate) use {get, set, state_of};
