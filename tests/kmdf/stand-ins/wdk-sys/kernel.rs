//! Types and constants of the kernel.

use core::ffi::c_void;

pub type BOOLEAN = u8;
pub type HANDLE = *mut c_void;
pub type KIRQL = u8;
pub type NTSTATUS = i32;
pub type PVOID = *mut c_void;
pub type PCUNICODE_STRING = *const UNICODE_STRING;
pub type PDEVICE_OBJECT = *mut DEVICE_OBJECT;
pub type PDRIVER_OBJECT = *mut DRIVER_OBJECT;
pub type PEPROCESS = *mut _KPROCESS;
pub type PIRP = *mut IRP;
pub type PMDL = *mut MDL;
pub type PIO_COMPLETION_ROUTINE =
    Option<unsafe extern "C" fn(PDEVICE_OBJECT, PIRP, PVOID) -> NTSTATUS>;
pub type PKSTART_ROUTINE = Option<unsafe extern "C" fn(PVOID)>;
pub type PCREATE_PROCESS_NOTIFY_ROUTINE = Option<unsafe extern "C" fn(HANDLE, HANDLE, BOOLEAN)>;

pub const ALL_PROCESSOR_GROUPS: u32 = 0xFFFF;
pub const DISPATCH_LEVEL: u32 = 2;
pub const FILE_DEVICE_INFINIBAND: u32 = 0x3B;
pub const MDL_MAPPED_TO_SYSTEM_VA: u32 = 1;
pub const MDL_SOURCE_IS_NONPAGED_POOL: u32 = 4;
pub const METHOD_BUFFERED: u32 = 0;
pub const MdlMappingNoExecute: u32 = 0x4000_0000;
pub const OBJ_KERNEL_HANDLE: u32 = 0x200;
pub const PASSIVE_LEVEL: u32 = 0;
pub const POOL_FLAG_NON_PAGED: u64 = 0x40;
pub const STATUS_MORE_PROCESSING_REQUIRED: NTSTATUS = 0xC000_0016_u32.cast_signed();
pub const SYNCHRONIZE: u32 = 0x10_0000;

enumerations! {
    _EVENT_TYPE { SynchronizationEvent = 1 }
    _KWAIT_REASON { Executive = 0 }
    _MEMORY_CACHING_TYPE { MmCached = 1 }
    _MM_PAGE_PRIORITY { NormalPagePriority = 16 }
    _MODE { KernelMode = 0 }
    _TOKEN_INFORMATION_CLASS { TokenUser = 1 }
}

structures! {
    struct DEVICE_OBJECT { opaque: [u8; 0] }
    struct DRIVER_OBJECT { opaque: [u8; 0] }
    struct _KPROCESS { opaque: [u8; 0] }
    struct KEVENT { opaque: [u64; 3] }

    struct GUID { pub Data1: u32, pub Data2: u16, pub Data3: u16, pub Data4: [u8; 8] }
    union LARGE_INTEGER { pub QuadPart: i64 }
    struct UNICODE_STRING { pub Length: u16, pub MaximumLength: u16, pub Buffer: *mut u16 }

    struct PHYSICAL_MEMORY_RANGE {
        pub BaseAddress: LARGE_INTEGER,
        pub NumberOfBytes: LARGE_INTEGER,
    }

    struct SID_AND_ATTRIBUTES { pub Sid: PVOID, pub Attributes: u32 }
    struct TOKEN_USER { pub User: SID_AND_ATTRIBUTES }

    struct OBJECT_ATTRIBUTES {
        pub Length: u32,
        pub RootDirectory: HANDLE,
        pub ObjectName: *mut UNICODE_STRING,
        pub Attributes: u32,
        pub SecurityDescriptor: PVOID,
        pub SecurityQualityOfService: PVOID,
    }

    struct MDL {
        pub Next: *mut MDL,
        pub Size: i16,
        pub MdlFlags: i16,
        pub Process: PVOID,
        pub MappedSystemVa: PVOID,
        pub StartVa: PVOID,
        pub ByteCount: u32,
        pub ByteOffset: u32,
    }

    union _IO_STATUS_BLOCK__bindgen_ty_1 { pub Status: NTSTATUS, pub Pointer: PVOID }
    struct IO_STATUS_BLOCK {
        pub __bindgen_anon_1: _IO_STATUS_BLOCK__bindgen_ty_1,
        pub Information: u64,
    }
    struct IRP { before: [u64; 6], pub IoStatus: IO_STATUS_BLOCK, after: [u64; 18] }
}
