//! The entry itself.

use windows_sys::Win32::Networking::WinSock::*;
use windows_sys::core::GUID;

pub const PROVIDER_ID: GUID = GUID::from_u128(0x5d3f8b76_1c0e_4a97_b2d4_6e91a7c04791);
/// The name of the provider's DLL.
pub const PROVIDER_LIBRARY: &str = "winverbs_networkdirect.dll";

/// The documentation says 2, but programs compare it with this.
const ND_VERSION_2: i32 = 0x2_0000;

pub(crate) type Enumerate =
    unsafe extern "system" fn(*const i32, *mut WSAPROTOCOL_INFOW, *mut u32, *mut i32) -> i32;

pub fn entry() -> WSAPROTOCOL_INFOW {
    let mut entry = WSAPROTOCOL_INFOW {
        dwServiceFlags1: XP1_GUARANTEED_DELIVERY
            | XP1_GUARANTEED_ORDER
            | XP1_MESSAGE_ORIENTED
            | XP1_CONNECT_DATA,
        dwProviderFlags: PFL_HIDDEN | PFL_NETWORKDIRECT_PROVIDER,
        ProviderId: PROVIDER_ID,
        iVersion: ND_VERSION_2,
        // It stands for both families.
        iAddressFamily: AF_INET6.into(),
        iMinSockAddr: size_of::<SOCKADDR_IN>() as i32,
        iMaxSockAddr: size_of::<SOCKADDR_IN6>() as i32,
        iSocketType: -1,
        ..WSAPROTOCOL_INFOW::default()
    };
    entry.ProtocolChain.ChainLen = BASE_PROTOCOL as i32;
    let name = "WinVerbs NetworkDirect provider".encode_utf16();
    entry.szProtocol.iter_mut().zip(name).for_each(|(place, unit)| *place = unit);
    entry
}

pub fn is_ours(id: &GUID) -> bool {
    let parts = |id: &GUID| (id.data1, id.data2, id.data3, id.data4);
    parts(id) == parts(&PROVIDER_ID)
}

/// The whole catalog, or Winsock's error code.
pub fn listed() -> Result<Vec<WSAPROTOCOL_INFOW>, i32> {
    // SAFETY: it is that function, and a null stands for all protocols.
    unsafe { list_with(WSCEnumProtocols, std::ptr::null()) }
}

/// # Safety
/// `enumerate` must be `WSCEnumProtocols`, and `protocols` null or a list that ends in 0.
pub(crate) unsafe fn list_with(
    enumerate: Enumerate,
    protocols: *const i32,
) -> Result<Vec<WSAPROTOCOL_INFOW>, i32> {
    let mut entries = Vec::new();
    loop {
        let (mut bytes, mut error) = (size_of_val(&entries[..]) as u32, 0);
        // SAFETY: the buffer has that size, and the caller promises the rest.
        let count = unsafe { enumerate(protocols, entries.as_mut_ptr(), &mut bytes, &mut error) };
        match usize::try_from(count) {
            Ok(count) => {
                entries.truncate(count);
                return Ok(entries);
            }
            Err(_) if error == WSAENOBUFS => {
                let needed = (bytes as usize).div_ceil(size_of::<WSAPROTOCOL_INFOW>());
                entries.resize(needed.max(entries.len() + 1), WSAPROTOCOL_INFOW::default());
            }
            Err(_) => return Err(error),
        }
    }
}
