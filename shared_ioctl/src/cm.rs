//! What connections have in common on every host.

/// The RNR timer of a connected queue pair: 0.64 ms. Linux's `rdma_cm` asks for 655 ms, which makes one
/// late receive very costly.
pub const RNR_TIMER: u8 = 12;

/// The reasons for a rejection, as InfiniBand numbers them.
pub mod reason {
    pub const NO_RESOURCES: u16 = 3;
    pub const TIMEOUT: u16 = 4;
    pub const INVALID_COMMUNICATION_ID: u16 = 6;
    /// Nothing listens.
    pub const INVALID_SERVICE_ID: u16 = 8;
    pub const INVALID_TRANSPORT: u16 = 9;
    pub const STALE_CONNECTION: u16 = 10;
    pub const INVALID_MTU: u16 = 26;
    /// The application has refused.
    pub const CONSUMER: u16 = 28;
}
