//! An adapter as one provider has opened it: queries, and waiting for its events.

use core::sync::atomic::{AtomicBool, Ordering::SeqCst};

use winverbs_abi::{
    Counter, CounterValue, Created, DeviceList, DeviceNotify, DeviceOpen, Gid, GidList, Handle,
    Pkey, PkeyList, PkeySet, PortChange, PortCounterList, PortInfo, PortQuery, Status,
};
use winverbs_framework::{IoQueue, Passive, Platform, Request, Shared, heap};

use crate::Provider;
use crate::device::adapter::{Adapter, PORT};
use crate::ioctl::dispatch::{Entries, List, Pend, Serve, or_fail};
use crate::ioctl::objects::Object;

pub(crate) struct Device<P: Platform> {
    pub(crate) adapter: Shared<Adapter<P>>,
    /// Each is tagged with the generation that it has seen.
    notifies: IoQueue<P>,
    is_destroyed: AtomicBool,
}

impl<P: Platform> Device<P> {
    pub(crate) fn deliver_events(&self) {
        let generation = self.adapter.changes_since(0).generation;
        while let Some(request) = self.notifies.take(|label| label.tag < generation) {
            let change = self.adapter.changes_since(request.label().tag);
            request.succeed(&change);
        }
        if let Err(status) = self.adapter.check_present() {
            // Those that have not seen the removal are told of it as an event first.
            let last = self.adapter.changes_since(0).generation;
            self.notifies.complete_each(status, |label| label.tag >= last);
        }
    }

    pub(crate) fn cancel(&self) {
        self.notifies.complete_all(Status::CANCELLED);
    }

    pub(crate) fn destroy(&self) {
        self.is_destroyed.store(true, SeqCst);
        self.cancel();
    }
}

impl<P: Platform> Provider<P> {
    fn port_of(&self, device: Handle, port: u8) -> Result<Shared<Device<P>>, Status> {
        let device = self.objects.device(device)?;
        if port == PORT { Ok(device) } else { Err(Status::INVALID_PARAMETER_1) }
    }

    fn present_port(&self, device: Handle, port: u8) -> Result<Shared<Adapter<P>>, Status> {
        let adapter = self.port_of(device, port)?.adapter.clone();
        adapter.check_present().map(|()| adapter)
    }
}

impl<P: Platform> List<P> for DeviceList {
    fn list(self, provider: &Provider<P>, entries: &mut Entries<'_, Self>) -> Result<(), Status> {
        entries.extend(provider.driver.adapters.read().iter().map(|adapter| adapter.info));
        Ok(())
    }
}

impl<P: Platform> Serve<P> for DeviceOpen {
    fn serve(self, _: &Passive, provider: &Provider<P>) -> Result<Created, Status> {
        let adapter = provider.driver.find_adapter(|adapter| adapter.info.guid == self.guid);
        let device = heap::share(Device {
            adapter: adapter.ok_or(Status::NO_SUCH_DEVICE)?,
            notifies: IoQueue::new(&provider.session)?,
            is_destroyed: AtomicBool::new(false),
        })?;
        Ok(Created { handle: provider.objects.insert([], |_| Ok(Object::Device(device)))? })
    }
}

impl<P: Platform> Serve<P> for PortQuery {
    fn serve(self, _: &Passive, provider: &Provider<P>) -> Result<PortInfo, Status> {
        Ok(provider.present_port(self.device, self.port)?.port_info())
    }
}

impl<P: Platform> List<P> for PortCounterList {
    fn list(self, provider: &Provider<P>, entries: &mut Entries<'_, Self>) -> Result<(), Status> {
        let adapter = provider.present_port(self.device, self.port)?;
        entries.extend(adapter.counters.values().map(|value| CounterValue { value }));
        Ok(())
    }
}

impl<P: Platform> List<P> for GidList {
    fn list(self, provider: &Provider<P>, entries: &mut Entries<'_, Self>) -> Result<(), Status> {
        provider.counters.add(Counter::GidTableReads, 1);
        provider.present_port(self.device, self.port)?.with_gids(|gids| {
            entries.extend(gids.iter().map(|gid| gid.map_or(Gid::EMPTY, Gid::from)));
        });
        Ok(())
    }
}

impl<P: Platform> List<P> for PkeyList {
    fn list(self, provider: &Provider<P>, entries: &mut Entries<'_, Self>) -> Result<(), Status> {
        provider.counters.add(Counter::PkeyTableReads, 1);
        let adapter = provider.present_port(self.device, self.port)?;
        entries.extend(adapter.pkeys().map(|value| Pkey { value }));
        Ok(())
    }
}

impl<P: Platform> Serve<P> for PkeySet {
    fn serve(self, _: &Passive, provider: &Provider<P>) -> Result<PortChange, Status> {
        if !provider.is_privileged {
            return Err(Status::ACCESS_DENIED);
        }
        let adapter = provider.present_port(self.device, self.port)?;
        let change = adapter.set_pkey(self.index, self.pkey)?;
        provider.driver.for_each_object(|object| {
            if let Object::Device(device) = object {
                device.deliver_events();
            }
        });
        Ok(change)
    }
}

impl<P: Platform> Pend<P> for DeviceNotify {
    fn begin(self, _: &Passive, provider: &Provider<P>, mut request: Request<P>) {
        let device = or_fail!(request, provider.port_of(self.device, self.port));
        request.set_tag(self.seen);
        device.notifies.park(request);
        device.deliver_events();
        if device.is_destroyed.load(SeqCst) {
            device.cancel();
        }
    }
}
