//! The interrupt request level, as an argument.

use core::marker::PhantomData;

/// Proof that this thread runs at `PASSIVE_LEVEL`. Calls that may page or sleep ask for it, so a
/// cancel or receive callback, which has none, cannot make them.
///
/// It is true of one thread only:
/// ```compile_fail,E0277
/// fn hand_over(irql: winverbs_framework::Passive) {
///     std::thread::spawn(move || drop(irql));
/// }
/// ```
pub struct Passive(PhantomData<*mut ()>);

impl Passive {
    /// # Safety
    /// This thread must be at `PASSIVE_LEVEL`, as every thread of a process is.
    pub const unsafe fn assume() -> Self {
        Self(PhantomData)
    }
}
