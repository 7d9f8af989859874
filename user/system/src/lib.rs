//! The system host: the library's ioctls, served by the machine's own RDMA devices.
