//! Pins, regions, windows and their keys.

pub(crate) mod keys;
pub(crate) mod piece;
pub(crate) mod region;
pub(crate) mod window;

use winverbs_framework::{Lock, ReadGuard};

use keys::Keys;

/// One provider's keys. Its lock also guards all of that provider's pins, and so its rings: one
/// shared hold serves a whole batch, and whoever revokes anything waits for the batches in progress.
pub(crate) type Memory<P> = Lock<P, Keys>;

/// It must not be taken twice, since a waiting writer would come between.
pub(crate) type MemoryHold<'a, P> = ReadGuard<'a, P, Keys>;
