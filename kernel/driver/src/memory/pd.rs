//! Protection domains.

use winverbs_abi::{Created, PdCreate, Status};
use winverbs_framework::{Passive, Platform, Shared, heap};

use crate::Provider;
use crate::device::adapter::Adapter;
use crate::ioctl::dispatch::Serve;
use crate::ioctl::objects::Object;

/// Regions and queue pairs are in one domain if they name the same handle.
pub(crate) struct Pd<P: Platform> {
    pub(crate) adapter: Shared<Adapter<P>>,
}

impl<P: Platform> Serve<P> for PdCreate {
    fn serve(self, _: &Passive, provider: &Provider<P>) -> Result<Created, Status> {
        let adapter = provider.objects.device(self.device)?.adapter.clone();
        adapter.check_present()?;
        let pd = heap::share(Pd { adapter })?;
        Ok(Created { handle: provider.objects.insert([self.device], |_| Ok(Object::Pd(pd)))? })
    }
}
