//! Work requests and completions.
//!
//! Programs keep these inside packed structures, so ours assume no alignment.

#[doc(hidden)]
#[macro_export]
macro_rules! work {
    () => { $crate::structures! {
        #[repr(packed)]
        struct ibv_sge { addr: u64, length: u32, lkey: u32 }

        #[repr(packed)]
        struct ibv_data_buf { addr: Ref<u8>, length: usize }

        #[repr(packed)]
        struct ibv_recv_wr { wr_id: u64, next: Ref<ibv_recv_wr>, sg_list: Ref<ibv_sge>, num_sge: c_int, _padding: u32 }

        #[repr(packed)]
        struct ibv_send_wr {
            wr_id: u64,
            next: Ref<ibv_send_wr>,
            sg_list: Ref<ibv_sge>,
            num_sge: c_int,
            opcode: u32,
            send_flags: u32,
            // Or the key to invalidate.
            imm_data: u32,
            wr: Target,
            _xrc: [u32; 2],
            bind_mw: Bind,
        }

        union Target as "MEMBER(ibv_send_wr, wr)" { rdma: Remote, atomic: Atomic, ud: Datagram }

        struct Remote as "MEMBER(ibv_send_wr, wr.rdma)" { remote_addr: u64, rkey: u32 }

        #[repr(packed)]
        struct Atomic as "MEMBER(ibv_send_wr, wr.atomic)" {
            remote_addr: u64,
            compare_add: u64,
            swap: u64,
            rkey: u32,
            _padding: u32,
        }

        #[repr(packed)]
        struct Datagram as "MEMBER(ibv_send_wr, wr.ud)" { ah: Ref<Ah>, remote_qpn: u32, remote_qkey: u32 }

        struct Bind as "MEMBER(ibv_send_wr, bind_mw)" { mw: Ref<Mw>, rkey: u32, bind_info: ibv_mw_bind_info }

        struct ibv_mw_bind_info { mr: Ref<Mr>, addr: u64, length: u64, mw_access_flags: u32 }

        struct ibv_mw_bind { wr_id: u64, send_flags: u32, bind_info: ibv_mw_bind_info }

        #[repr(packed)]
        struct ibv_wc {
            wr_id: u64,
            status: u32,
            opcode: u32,
            vendor_err: u32,
            byte_len: u32,
            // Or the key that was invalidated.
            imm_data: u32,
            qp_num: u32,
            src_qp: u32,
            wc_flags: u32,
            pkey_index: u16,
            slid: u16,
            sl: u8,
            dlid_path_bits: u8,
            _padding: u16,
        }
    }};
}
