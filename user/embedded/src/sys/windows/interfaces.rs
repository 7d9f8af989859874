//! The machine's network interfaces, and notice of their changes.

use std::ffi::c_void;
use std::io;
use std::ptr::{null, null_mut};
use std::sync::Arc;

use windows_sys::Win32::Foundation::{ERROR_BUFFER_OVERFLOW, ERROR_NO_DATA, HANDLE, NO_ERROR};
use windows_sys::Win32::NetworkManagement::IpHelper::{
    CancelMibChangeNotify2, GAA_FLAG_SKIP_ANYCAST, GAA_FLAG_SKIP_DNS_SERVER,
    GAA_FLAG_SKIP_MULTICAST, GetAdaptersAddresses, IF_TYPE_SOFTWARE_LOOPBACK,
    IP_ADAPTER_ADDRESSES_LH, MIB_NOTIFICATION_TYPE, NotifyIpInterfaceChange,
    NotifyUnicastIpAddressChange,
};
use windows_sys::Win32::NetworkManagement::Ndis::IfOperStatusUp;
use windows_sys::Win32::Networking::WinSock::{
    AF_UNSPEC, IpDadStateDeprecated, IpDadStatePreferred,
};

use super::event::Event;
use crate::sys::{Interface, socket_address};

/// Sets an event when an interface or an address changes.
pub(super) struct Changes {
    event: Arc<Event>,
    /// Null where the system has refused; the devices then stay as they were at the start.
    subscriptions: [HANDLE; 2],
}

// SAFETY: the handles are used only to cancel, which any thread may do.
unsafe impl Send for Changes {}
// SAFETY: as above.
unsafe impl Sync for Changes {}

/// # Safety
/// `event` must point to an [`Event`].
unsafe extern "system" fn note<Row>(event: *const c_void, _: *const Row, _: MIB_NOTIFICATION_TYPE) {
    // SAFETY: the caller promises it.
    unsafe { &*event.cast::<Event>() }.set();
}

impl Changes {
    pub(super) fn subscribe() -> io::Result<Self> {
        let event = Arc::new(Event::momentary()?);
        let (context, [mut links, mut addresses]) = (Arc::as_ptr(&event).cast(), [null_mut(); 2]);
        // SAFETY: the event outlives the subscriptions, which the drop ends.
        unsafe {
            NotifyIpInterfaceChange(AF_UNSPEC, Some(note), context, false, &mut links);
            NotifyUnicastIpAddressChange(AF_UNSPEC, Some(note), context, false, &mut addresses);
        }
        Ok(Self { event, subscriptions: [links, addresses] })
    }

    pub(super) fn event(&self) -> &Event {
        &self.event
    }
}

impl Drop for Changes {
    fn drop(&mut self) {
        for subscription in self.subscriptions.into_iter().filter(|handle| !handle.is_null()) {
            // SAFETY: the subscription is open. The call waits for its callbacks.
            unsafe { CancelMibChangeNotify2(subscription) };
        }
    }
}

pub(crate) fn interfaces() -> io::Result<Vec<Interface>> {
    let flags = GAA_FLAG_SKIP_ANYCAST | GAA_FLAG_SKIP_MULTICAST | GAA_FLAG_SKIP_DNS_SERVER;
    let mut bytes = 16 << 10;
    loop {
        let mut buffer = vec![0_u64; (bytes as usize).div_ceil(size_of::<u64>())];
        let first = buffer.as_mut_ptr().cast::<IP_ADAPTER_ADDRESSES_LH>();
        // SAFETY: the buffer is aligned, and has `bytes` bytes.
        match unsafe { GetAdaptersAddresses(AF_UNSPEC.into(), flags, null(), first, &mut bytes) } {
            NO_ERROR => {
                // SAFETY: the system has made a list of adapters in the buffer.
                let all = unsafe { list(first, |one| one.Next).map(|one| describe(one)) };
                return Ok(all.collect());
            }
            ERROR_NO_DATA => return Ok(Vec::new()),
            ERROR_BUFFER_OVERFLOW => {}
            error => return Err(io::Error::from_raw_os_error(error as i32)),
        }
    }
}

/// # Safety
/// `first` and each `next` must be null, or valid for as long as the result is used.
unsafe fn list<'a, T: 'a>(first: *mut T, next: fn(&T) -> *mut T) -> impl Iterator<Item = &'a T> {
    // SAFETY: the caller promises it.
    let entry = |pointer: *mut T| unsafe { pointer.as_ref() };
    std::iter::successors(entry(first), move |last| entry(next(last)))
}

/// # Safety
/// `adapter` must come from `GetAdaptersAddresses`.
unsafe fn describe(adapter: &IP_ADAPTER_ADDRESSES_LH) -> Interface {
    let is_loopback = adapter.IfType == IF_TYPE_SOFTWARE_LOOPBACK;
    // SAFETY: the name is a terminated string, which is read no further than its end.
    let name = (0..).map(|index| unsafe { adapter.FriendlyName.add(index).read() });
    let name: Vec<u16> = name.take_while(|unit| *unit != 0).collect();
    // SAFETY: the adapter's list lives as long as it does.
    let addresses = unsafe { list(adapter.FirstUnicastAddress, |one| one.Next) }
        .filter(|one| [IpDadStatePreferred, IpDadStateDeprecated].contains(&one.DadState))
        .map(|one| one.Address)
        // SAFETY: each entry has a whole address.
        .filter_map(|one| unsafe { socket_address(one.lpSockaddr, one.iSockaddrLength as usize) });
    // SAFETY: both members of the union are integers.
    let ipv4_index = unsafe { adapter.Anonymous1.Anonymous.IfIndex };
    let hardware_address = adapter.PhysicalAddress.get(..adapter.PhysicalAddressLength as usize);
    let mut interface = Interface {
        index: if ipv4_index == 0 { adapter.Ipv6IfIndex } else { ipv4_index },
        // The same on every system and in every language, and one word on a command line.
        name: if is_loopback {
            "lo".into()
        } else {
            String::from_utf16_lossy(&name).replace(' ', "_")
        },
        hardware_address: hardware_address
            .and_then(|bytes| bytes.try_into().ok())
            .unwrap_or_default(),
        mtu: adapter.Mtu,
        is_up: adapter.OperStatus == IfOperStatusUp,
        is_loopback,
        addresses: addresses.map(|address| address.ip()).collect(),
    };
    interface.sort_addresses();
    interface
}
