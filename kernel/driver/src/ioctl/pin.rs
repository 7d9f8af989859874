//! The request that keeps pages locked.

use winverbs_abi::{PinPages, Status};
use winverbs_framework::{Passive, Pin, Platform, Request, Resource, heap};

use crate::Provider;
use crate::ioctl::dispatch::{Pend, or_fail};

const PAGE_BYTES: u64 = 4096;

impl<P: Platform> Provider<P> {
    /// The only way in which a request completes once its pin is in the table.
    pub(crate) fn end_pin(&self, request: Request<P>, status: Status) {
        if let Some(pin) = self.objects.remove_pin(request.label().tag) {
            self.driver.rds.release_pin(&self.driver, &pin);
            pin.revoke();
        }
        request.complete(status);
    }
}

impl<P: Platform> Pend<P> for PinPages {
    fn begin(self, irql: &Passive, provider: &Provider<P>, mut request: Request<P>) {
        let writable = or_fail!(request, crate::flag(self.writable));
        // Whole pages are locked. A range that overflows is refused below.
        let end = self
            .address
            .checked_add(self.length)
            .and_then(|end| end.checked_next_multiple_of(PAGE_BYTES));
        let bytes = end.map_or(0, |end| end - self.address / PAGE_BYTES * PAGE_BYTES);
        let locked = or_fail!(request, provider.session.charge(Resource::LockedBytes, bytes));
        #[allow(unsafe_code)]
        // SAFETY: the pin is shared by entering the table. From then on the request ends only
        // in `end_pin`, which revokes first.
        let pin = unsafe { Pin::lock(irql, &mut request, self.address, self.length, writable) };
        let shared = pin.and_then(heap::share);
        or_fail!(
            request,
            shared.and_then(|pin| provider.objects.insert_pin(self.pin, pin, locked))
        );
        request.set_tag(self.pin);
        if let Err((request, status)) = provider.pin_requests.forward(request) {
            return provider.end_pin(request, status);
        }
        if let Err(status) = provider.objects.check_open()
            && let Some(request) = provider.pin_requests.take(|label| label.tag == self.pin)
        {
            provider.end_pin(request, status);
        }
    }

    fn cancelled(self, provider: &Provider<P>, request: Request<P>) {
        provider.end_pin(request, Status::CANCELLED);
    }
}
