//! Leading the calls of a DLL's functions to others, in this process alone.
//!
//! Only tables change, and no code: the DLL's exports, for modules that load later and for
//! `GetProcAddress`, and the imports of the modules that are loaded already.

use std::ffi::CStr;
use std::ptr::null_mut;

use windows_sys::Win32::Foundation::HMODULE;
#[cfg(target_pointer_width = "32")]
use windows_sys::Win32::System::Diagnostics::Debug::IMAGE_NT_HEADERS32 as Headers;
#[cfg(target_pointer_width = "64")]
use windows_sys::Win32::System::Diagnostics::Debug::IMAGE_NT_HEADERS64 as Headers;
use windows_sys::Win32::System::Diagnostics::Debug::{
    FlushInstructionCache, IMAGE_DIRECTORY_ENTRY_EXPORT, IMAGE_DIRECTORY_ENTRY_IMPORT,
};
use windows_sys::Win32::System::Memory::*;
use windows_sys::Win32::System::ProcessStatus::K32EnumProcessModules;
use windows_sys::Win32::System::SystemServices::{
    IMAGE_DOS_HEADER, IMAGE_EXPORT_DIRECTORY, IMAGE_IMPORT_DESCRIPTOR,
};
use windows_sys::Win32::System::Threading::GetCurrentProcess;

/// Allocations start at multiples of this.
const GRANULE: usize = 1 << 16;
const JUMP_BYTES: usize = 16;

/// Invariant: a module of this process's architecture is loaded here, and stays so.
#[derive(Clone, Copy, PartialEq)]
struct Module(HMODULE);

impl Module {
    fn at<T>(self, offset: u32) -> *mut T {
        self.0.wrapping_byte_add(offset as usize).cast()
    }

    /// The start of one of its tables, if it has that.
    fn table<T>(self, index: u16) -> Option<*mut T> {
        // SAFETY: by the invariant it has these headers.
        let header = unsafe {
            let headers = self.at::<Headers>((*self.at::<IMAGE_DOS_HEADER>(0)).e_lfanew as u32);
            headers.read_unaligned().OptionalHeader
        };
        // A .NET program can have a 32-bit header in a 64-bit process, and imports nothing of ours.
        let is_native = header.Magic == if size_of::<usize>() == 8 { 0x20B } else { 0x10B };
        let offset = header.DataDirectory[usize::from(index)].VirtualAddress;
        (is_native && offset != 0).then(|| self.at(offset))
    }

    /// Where it keeps the offset of the function with this name.
    fn export(self, name: &CStr) -> Option<*mut u32> {
        let table = self.table::<IMAGE_EXPORT_DIRECTORY>(IMAGE_DIRECTORY_ENTRY_EXPORT)?;
        // SAFETY: by the invariant the table's three arrays are as long as it says.
        unsafe {
            let table = table.read_unaligned();
            let name_at = |index| self.at(*self.at::<u32>(table.AddressOfNames).add(index));
            let mut indexes = 0..table.NumberOfNames as usize;
            let index = indexes.find(|index| CStr::from_ptr(name_at(*index)) == name)?;
            let ordinal = *self.at::<u16>(table.AddressOfNameOrdinals).add(index);
            Some(self.at::<u32>(table.AddressOfFunctions).add(ordinal.into()))
        }
    }

    /// Where it keeps the addresses of all the functions that it imports.
    fn imports(self) -> Vec<*mut usize> {
        let first = self.table::<IMAGE_IMPORT_DESCRIPTOR>(IMAGE_DIRECTORY_ENTRY_IMPORT);
        let next = |at: &*mut IMAGE_IMPORT_DESCRIPTOR| Some(at.wrapping_add(1));
        // SAFETY: by the invariant the list ends in an empty entry, and is read no further.
        let libraries = std::iter::successors(first, next).map(|at| unsafe { at.read_unaligned() });
        let slots_of = |library: IMAGE_IMPORT_DESCRIPTOR| {
            let slots =
                (0..).map(move |index| self.at::<usize>(library.FirstThunk).wrapping_add(index));
            // SAFETY: as above.
            slots.take_while(|slot| unsafe { slot.read_unaligned() } != 0)
        };
        libraries.take_while(|library| library.FirstThunk != 0).flat_map(slots_of).collect()
    }
}

/// Replaces functions of `library` for every module but `spared`. After a failure, some calls may be
/// replaced and others not.
///
/// # Safety
/// `library` and the replacements must stay loaded, and each must have its function's signature. The
/// caller must hold the loader's lock, so that no module comes or goes.
pub(crate) unsafe fn redirect(
    library: HMODULE,
    replacements: &[(&CStr, *const ())],
    spared: HMODULE,
) -> Option<()> {
    let library = Module(library);
    let code: Vec<_> = replacements.iter().flat_map(|(_, target)| jump_to(target.addr())).collect();
    // An export is a 32-bit offset, which does not reach everywhere.
    let first_jump = place_after(library, &code)?;
    let others = loaded_modules()?.into_iter().filter(|module| *module != Module(spared));
    let imports: Vec<_> = others.flat_map(Module::imports).collect();
    for ((name, target), jump) in replacements.iter().zip((first_jump..).step_by(JUMP_BYTES)) {
        let export = library.export(name)?;
        // SAFETY: the places lie in loaded modules, and the caller answers for what goes there.
        unsafe {
            let original = library.at::<u8>(*export).addr();
            for import in imports.iter().filter(|import| import.read_unaligned() == original) {
                overwrite(*import, target.addr())?;
            }
            overwrite(export, jump)?;
        }
    }
    Some(())
}

fn loaded_modules() -> Option<Vec<Module>> {
    let (mut modules, mut needed) = (Vec::new(), 256 * size_of::<HMODULE>() as u32);
    while size_of_val(&modules[..]) < needed as usize {
        modules.resize(needed as usize / size_of::<HMODULE>(), null_mut());
        let (place, room) = (modules.as_mut_ptr(), needed);
        // SAFETY: the list has that room.
        (unsafe { K32EnumProcessModules(GetCurrentProcess(), place, room, &mut needed) } != 0)
            .then_some(())?;
    }
    modules.truncate(needed as usize / size_of::<HMODULE>());
    Some(modules.into_iter().map(Module).collect())
}

fn jump_to(target: usize) -> [u8; JUMP_BYTES] {
    let low = (target as u32).to_le_bytes();
    let instructions = match std::env::consts::ARCH {
        // ldr x16, #8; br x16
        "aarch64" => [0x50, 0x00, 0x00, 0x58, 0x00, 0x02, 0x1F, 0xD6],
        // mov eax, target; jmp eax
        "x86" => [0xB8, low[0], low[1], low[2], low[3], 0xFF, 0xE0, 0xCC],
        // jmp [rip + 2]
        _ => [0xFF, 0x25, 0x02, 0x00, 0x00, 0x00, 0xCC, 0xCC],
    };
    (u128::from(target as u64) << 64 | u128::from(u64::from_le_bytes(instructions))).to_le_bytes()
}

/// Puts code into the first free memory above the module, and returns its offset from the module.
fn place_after(module: Module, code: &[u8]) -> Option<u32> {
    let try_at = |offset| {
        let (address, kind) = (module.at(offset), MEM_RESERVE | MEM_COMMIT);
        // SAFETY: it fails where memory is in use.
        let place = unsafe { VirtualAlloc(address, code.len(), kind, PAGE_READWRITE) };
        (!place.is_null()).then_some((offset, place))
    };
    let (offset, place) = (0..i32::MAX as u32).step_by(GRANULE).find_map(try_at)?;
    // SAFETY: the memory is new, and has the room.
    unsafe {
        place.cast::<u8>().copy_from_nonoverlapping(code.as_ptr(), code.len());
        (VirtualProtect(place, code.len(), PAGE_EXECUTE_READ, &mut 0) != 0).then_some(())?;
        FlushInstructionCache(GetCurrentProcess(), place, code.len());
    }
    Some(offset)
}

/// # Safety
/// `place` must be mapped, and those who read it must be able to use the new value.
unsafe fn overwrite<T>(place: *mut T, value: T) -> Option<()> {
    let (mut page, mut earlier) = (MEMORY_BASIC_INFORMATION::default(), 0);
    // SAFETY: as the caller promises, and the results have room.
    unsafe {
        VirtualQuery(place.cast(), &mut page, size_of_val(&page));
        // A table may share its page with code that another thread runs.
        let is_code = page.Protect
            & (PAGE_EXECUTE_READ | PAGE_EXECUTE_READWRITE | PAGE_EXECUTE_WRITECOPY)
            != 0;
        let rights = if is_code { PAGE_EXECUTE_READWRITE } else { PAGE_READWRITE };
        (VirtualProtect(place.cast(), size_of::<T>(), rights, &mut earlier) != 0).then_some(())?;
        place.write_unaligned(value);
        VirtualProtect(place.cast(), size_of::<T>(), earlier, &mut earlier);
    }
    Some(())
}
