//! The process's one provider, and the list of devices.

use std::collections::BTreeMap;
use std::ffi::{c_char, c_int};
use std::sync::Arc;

use winverbs::Provider;
use winverbs::log::{self, Level};
use winverbs_locks::{MappedMutexGuard, Mutex, MutexGuard};

use super::DeviceDefaults;
use crate::abi::*;
use crate::call::{guard, or_null};
use crate::errno::{Errno, Result};

use crate::pointer::{Out, Ref, state_of};
use crate::sys;

state_of!(ibv_device => DeviceState);

#[repr(C)]
pub(crate) struct DeviceState {
    /// Vendors' libraries recognise their devices by a pointer here.
    _vendor: [usize; 16],
    pub(super) guid: u64,
}

pub(crate) struct Process {
    id: u32,
    pub(crate) provider: Provider,
    /// By GUID. They are never freed, as programs keep them after freeing the list.
    devices: BTreeMap<u64, Arc<Device>>,
    /// By GUID.
    pub(crate) for_ids: BTreeMap<u64, DeviceDefaults>,
}

static PROCESS: Mutex<Option<Process>> = Mutex::new(None);

/// Its name in `/dev/infiniband`.
pub(crate) fn device_file_name(interface: u32) -> String {
    format!("uverbs{interface}")
}

/// Opens the driver on first use, and again in the child of a `fork` or after a `closefrom`.
pub(crate) fn process() -> Result<MappedMutexGuard<'static, Process>> {
    let (mut process, id) = (PROCESS.lock(), std::process::id());
    if process
        .as_ref()
        .is_none_or(|process| process.id != id || process.provider.has_lost_descriptors())
    {
        sys::prepare();
        let provider = Provider::open_software().map_err(|error| {
            // Programs say only that they have found no device.
            log::write(Level::Warn, format_args!("{error}"));
            Errno(libc::ENODEV)
        })?;
        let new = Process { id, provider, devices: BTreeMap::new(), for_ids: BTreeMap::new() };
        std::mem::forget(process.replace(new));
    }
    MutexGuard::try_map(process, Option::as_mut).map_err(|_| Errno(libc::ENODEV))
}

impl Process {
    pub(crate) fn describe(&mut self, device: &winverbs::Device) -> Ref<Device> {
        let known = self.devices.entry(device.guid()).or_insert_with(|| {
            let (name, file) = (device.name(), device_file_name(device.interface_index()));
            let public = ibv_device {
                node_type: IBV_NODE_CA,
                transport_type: IBV_TRANSPORT_IB,
                name: c_text(name),
                dev_name: c_text(&file),
                dev_path: c_text(&format!("/sys/class/infiniband_verbs/{file}")),
                ibdev_path: c_text(&format!("/sys/class/infiniband/{name}")),
                ..<_>::default()
            };

            Arc::new(Device::new(public, DeviceState { _vendor: [0; _], guid: device.guid() }))
        });
        // SAFETY: it is never freed.
        unsafe { Ref::to(known) }
    }
}

/// Cut short if need be, so that it ends in a zero.
pub(super) fn c_text<const N: usize>(text: &str) -> [c_char; N] {
    let text = &text.as_bytes()[..text.floor_char_boundary(N - 1)];
    std::array::from_fn(|index| text.get(index).map_or(0, |byte| *byte as c_char))
}

impl<T> Ref<Ref<T>> {
    /// An array that ends in a null, for C to give to [`winverbs_ibv_free_device_list`].
    pub(crate) fn list(mut entries: Vec<Ref<T>>, count: Out<c_int>) -> Self {
        // The count is optional.
        let _ = count.put(entries.len() as c_int);
        entries.push(Ref::NULL);
        // SAFETY: it stays until C frees it.
        unsafe { Self::new(Box::into_raw(entries.into_boxed_slice()).cast()) }
    }
}

#[unsafe(no_mangle)]
extern "C" fn winverbs_ibv_get_device_list(count: Out<c_int>) -> Ref<Ref<Device>> {
    or_null(|| {
        let _ = count.put(0);
        let mut process = process()?;
        let devices = process.provider.devices()?;
        Ok(Ref::list(devices.iter().map(|device| process.describe(device)).collect(), count))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn winverbs_ibv_free_device_list(list: Ref<Ref<()>>) {
    let start = list.as_ptr().cast_mut();
    if !start.is_null() {
        // SAFETY: `Ref::list` made it, with one null, at the end.
        unsafe {
            let length = (1..).find(|length| start.add(length - 1).read().is_null()).unwrap_or(1);
            drop(Box::from_raw(std::ptr::slice_from_raw_parts_mut(start, length)));
        }
    }
}

#[unsafe(no_mangle)]
extern "C" fn winverbs_ibv_get_device_name(device: Ref<Device>) -> *const c_char {
    let name =
        |device: &Device| device.public().wrapping_byte_add(std::mem::offset_of!(ibv_device, name));
    device.optional().map_or(std::ptr::null(), |device| name(device).cast())
}

#[unsafe(no_mangle)]
extern "C" fn winverbs_ibv_get_device_guid(device: Ref<Device>) -> u64 {
    device.optional().map_or(0, |device| device.guid.to_be())
}

/// None, as on an older kernel. Programs would take an index to netlink, which does not know our devices.
#[unsafe(no_mangle)]
extern "C" fn winverbs_ibv_get_device_index() -> c_int {
    -1
}

#[unsafe(no_mangle)]
extern "C" fn winverbs_ibv_get_sysfs_path() -> *const c_char {
    c"/sys".as_ptr()
}

/// Returns the length of the file's text, without its last line break.
#[unsafe(no_mangle)]
unsafe extern "C" fn winverbs_ibv_read_sysfs_file(
    folder: Ref<c_char>,
    file: Ref<c_char>,
    buffer: Out<u8>,
    size: usize,
) -> c_int {
    let read = guard(|| {
        let text = |part: Ref<c_char>| {
            // SAFETY: C's texts end in a zero.
            unsafe { part.text() }.and_then(|it| it.to_str().ok()).ok_or(Errno::INVALID)
        };
        let bytes = std::fs::read(format!("{}/{}", text(folder)?, text(file)?));
        let bytes = bytes.map_err(|_| Errno(libc::ENOENT))?;
        let line = bytes.strip_suffix(b"\n").unwrap_or(&bytes);
        Errno(libc::EOVERFLOW).unless(line.len() < size, "the file is longer than the buffer")?;
        for (at, byte) in line.iter().chain(&[0]).enumerate() {
            // SAFETY: the buffer has `size` bytes.
            unsafe { buffer.put_at(at, *byte) }?;
        }
        Ok(line.len() as c_int)
    });
    read.map_err(Errno::set).unwrap_or(-1)
}

/// The driver reaches memory by its address, so copy-on-write does it no harm.
#[unsafe(no_mangle)]
extern "C" fn winverbs_ibv_is_fork_initialized() -> u32 {
    IBV_FORK_UNNEEDED
}
