//! The ioctls of devices and their ports.

use winverbs_abi::{
    Counter, CounterValue, Created, DeviceList, DeviceNotify, DeviceOpen, Gid, GidList, Handle,
    Pkey, PkeyList, PkeySet, PortChange, PortCounterList, PortInfo, PortQuery, Status,
};
use winverbs_framework::{Passive, Platform, Request, Shared, heap};

use super::dispatch::{Entries, List, Pend, Serve, or_fail};
use super::objects::Object;
use super::provider::Provider;
use crate::device::adapter::{Adapter, PORT};
use crate::device::open::Device;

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
        entries.extend(provider.driver.engine.adapters.read().iter().map(|adapter| adapter.info));
        Ok(())
    }
}

impl<P: Platform> Serve<P> for DeviceOpen {
    fn serve(self, _: &Passive, provider: &Provider<P>) -> Result<Created, Status> {
        let adapter = provider.driver.engine.find_adapter(|adapter| adapter.info.guid == self.guid);
        let device =
            heap::share(Device::new(&provider.session, adapter.ok_or(Status::NO_SUCH_DEVICE)?)?)?;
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
        provider.driver.engine.report_counts();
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
    fn begin(self, _: &Passive, provider: &Provider<P>, request: Request<P>) {
        or_fail!(request, provider.port_of(self.device, self.port)).notify(request, self.seen);
    }
}
