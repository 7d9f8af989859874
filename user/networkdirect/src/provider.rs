//! `IND2Provider`, and the DLL's entry point.

use windows_core::{GUID, HRESULT, implement};
use windows_sys::Win32::System::LibraryLoader::GetModuleHandleW;
use windows_sys::w;
use winverbs::log::{self, Level};
use winverbs::{Device, HostKind};

use crate::adapter::Adapter;
use crate::address::{self, addresses_of, has_address};
use crate::call::{create, guard, put};
use crate::domain::Domain;
use crate::module::ModuleUse;
use crate::spi::*;
use crate::status::{Result, Status};

#[implement(IND2Provider, Agile = false)]
struct Provider {
    library: winverbs::Provider,
    _module: ModuleUse,
}

/// The class is the id of the catalog entry that has led here, whichever that is.
#[unsafe(no_mangle)]
unsafe extern "system" fn DllGetClassObject(
    _: *const GUID,
    iid: *const GUID,
    made: Made,
) -> HRESULT {
    let make = || {
        let _module = ModuleUse::new();
        let library = open().map_err(|error| {
            // Programs pass over a provider that fails here, and say nothing.
            log::write(Level::Warn, format_args!("NetworkDirect is not available: {error}"));
            Status::DEVICE_NOT_READY
        })?;
        Ok(Provider { library, _module })
    };
    // SAFETY: by the contract.
    unsafe { create(iid, made, make) }
}

/// MS-MPI keeps memory registered after the program has freed it, unless the provider has secured it
/// with `MmSecureVirtualMemory`. The installed driver does not, and would go on using the old pages.
/// The embedded host uses whatever is mapped at the address, which is what MS-MPI means.
fn open() -> winverbs::Result<winverbs::Provider> {
    // SAFETY: the name is a terminated string.
    let caches_registrations = !unsafe { GetModuleHandleW(w!("msmpi.dll")) }.is_null();
    let is_chosen = std::env::var_os("WINVERBS_HOST").is_some_and(|host| !host.is_empty());
    match caches_registrations && !is_chosen {
        true => winverbs::Provider::open_on(HostKind::Embedded),
        false => winverbs::Provider::open(),
    }
}

impl Provider {
    fn find(&self, test: impl FnMut(&Device) -> bool) -> Result<Option<Device>> {
        Ok(self.library.devices()?.into_iter().find(test))
    }
}

impl IND2Provider_Impl for Provider_Impl {
    /// Loopback comes first. MS-MPI offers its addresses to other ranks in the reverse order.
    unsafe fn QueryAddressList(&self, list: *mut SOCKET_ADDRESS_LIST, size: *mut u32) -> HRESULT {
        guard(|| {
            // A device that has just gone has no addresses.
            let devices = self.library.devices()?;
            let addresses = devices.iter().flat_map(addresses_of).flatten().collect();
            // SAFETY: by the contract.
            unsafe { address::write_list(list, size, addresses) }
        })
    }

    unsafe fn ResolveAddress(&self, address: *const SOCKADDR, size: u32, id: *mut u64) -> HRESULT {
        guard(|| {
            // SAFETY: by the contract.
            let address = unsafe { address::read(address, size) }?;
            let device = self.find(|device| has_address(device, address) == Ok(true))?;
            // SAFETY: by the contract.
            unsafe { put(id, device.ok_or(Status::INVALID_ADDRESS)?.guid()) }
        })
    }

    unsafe fn OpenAdapter(&self, iid: *const GUID, id: u64, made: Made) -> HRESULT {
        let make = || {
            let device = self.find(|device| device.guid() == id)?;
            Domain::open(&self.library, &device.ok_or(Status::INVALID_PARAMETER)?).map(Adapter)
        };
        // SAFETY: by the contract.
        unsafe { create(iid, made, make) }
    }
}
