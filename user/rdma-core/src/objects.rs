//! The objects, and the tables that the headers' inline functions call through.

#[doc(hidden)]
#[macro_export]
macro_rules! objects {
    () => { $crate::structures! {
        struct ibv_device {
            _ops: [usize; 2],
            node_type: u32,
            transport_type: u32,
            name: [c_char; 64],
            dev_name: [c_char; 64],
            dev_path: [c_char; 256],
            ibdev_path: [c_char; 256],
        }

        struct ibv_context_ops {
            _obsolete_1: [usize; 7],
            alloc_mw: Option<unsafe extern "C" fn(Ref<Pd>, u32) -> Ref<Mw>>,
            bind_mw: Option<unsafe extern "C" fn(Ref<Qp>, Ref<Mw>, Ref<ibv_mw_bind>) -> c_int>,
            dealloc_mw: Option<unsafe extern "C" fn(Ref<Mw>) -> c_int>,
            _obsolete_2: usize,
            poll_cq: Option<unsafe extern "C" fn(Ref<Cq>, c_int, Out<ibv_wc>) -> c_int>,
            req_notify_cq: Option<unsafe extern "C" fn(Ref<Cq>, c_int) -> c_int>,
            _obsolete_3: [usize; 7],
            post_srq_recv: PostReceive<Srq>,
            _obsolete_4: [usize; 4],
            post_send: Option<unsafe extern "C" fn(Ref<Qp>, Ref<ibv_send_wr>, Out<Ref<ibv_send_wr>>) -> c_int>,
            post_recv: PostReceive<Qp>,
            _obsolete_5: [usize; 5],
        }

        struct ibv_context {
            device: Ref<Device>,
            ops: ibv_context_ops,
            cmd_fd: c_int,
            async_fd: c_int,
            num_comp_vectors: c_int,
            mutex: Lock,
            abi_compat: usize,
        }

        struct verbs_context {
            query_port: Option<unsafe extern "C" fn(Ref<ibv_context>, u8, Out<ibv_port_attr>, usize) -> c_int>,
            advise_mr: Option<unsafe extern "C" fn(Ref<Pd>, u32, u32, Ref<ibv_sge>, u32) -> c_int>,
            _alloc_null_mr: RefuseWith<Ref<()>>,
            _unsupported_1: [usize; 2],
            _create_counters: RefuseWith<Ref<()>>,
            _unsupported_2: [usize; 2],
            _alloc_dm: RefuseWith<Ref<()>>,
            _unsupported_3: [usize; 4],
            _modify_qp_rate_limit: RefuseWith<c_int>,
            alloc_parent_domain: Option<extern "C" fn(Ref<ibv_context>, Ref<ibv_parent_domain_init_attr>) -> Ref<Pd>>,
            dealloc_td: Option<unsafe extern "C" fn(Ref<Td>) -> c_int>,
            alloc_td: Option<extern "C" fn(Ref<ibv_context>, Ref<u32>) -> Ref<Td>>,
            _modify_cq: RefuseWith<c_int>,
            _unsupported_4: [usize; 5],
            _create_wq: RefuseWith<Ref<()>>,
            query_rt_values: Option<unsafe extern "C" fn(Ref<ibv_context>, Out<ibv_values_ex>) -> c_int>,
            create_cq_ex: Option<unsafe extern "C" fn(Ref<ibv_context>, Ref<ibv_cq_init_attr_ex>) -> Ref<Cq>>,
            _private: usize,
            query_device_ex: Option<
                unsafe extern "C" fn(Ref<ibv_context>, Ref<u32>, Out<ibv_device_attr_ex>, usize) -> c_int,
            >,
            _unsupported_5: [usize; 2],
            _create_flow: RefuseWith<Ref<()>>,
            _unsupported_6: [usize; 2],
            create_qp_ex: Option<unsafe extern "C" fn(Ref<ibv_context>, Out<ibv_qp_init_attr_ex>) -> Ref<Qp>>,
            _get_srq_num: usize,
            _create_srq_ex: RefuseWith<Ref<()>>,
            _open_xrcd: RefuseWith<Ref<()>>,
            _close_xrcd: usize,
            _placeholder: u64,
            sz: usize,
            context: ibv_context,
        }

        struct ibv_pd { context: Ref<ibv_context>, handle: u32 }

        struct ibv_td { context: Ref<ibv_context> }

        struct ibv_mr {
            context: Ref<ibv_context>,
            pd: Ref<Pd>,
            addr: *mut u8,
            length: usize,
            handle: u32,
            lkey: u32,
            rkey: u32,
        }

        struct ibv_mw { context: Ref<ibv_context>, pd: Ref<Pd>, rkey: u32, handle: u32, kind as "type": u32 }

        struct ibv_ah { context: Ref<ibv_context>, pd: Ref<Pd>, handle: u32 }

        struct ibv_comp_channel { context: Ref<ibv_context>, fd: c_int, refcnt: c_int }

        // Every queue is an extended one, which starts as `ibv_cq` does.
        struct ibv_cq_ex {
            context: Ref<ibv_context>,
            channel: Ref<CompChannel>,
            cq_context: *mut c_void,
            handle: u32,
            cqe: c_int,
            mutex: Lock,
            cond: Condition,
            comp_events_completed: u32,
            async_events_completed: u32,
            comp_mask: u32,
            status: u32,
            wr_id: u64,
            start_poll: Option<unsafe extern "C" fn(Ref<Cq>, Ref<u32>) -> c_int>,
            next_poll: Read<c_int>,
            end_poll: Read<()>,
            read_opcode: Read<u32>,
            read_vendor_err: Read<u32>,
            read_byte_len: Read<u32>,
            read_imm_data: Read<u32>,
            read_qp_num: Read<u32>,
            read_src_qp: Read<u32>,
            read_wc_flags: Read<u32>,
            read_slid: Read<u32>,
            read_sl: Read<u8>,
            read_dlid_path_bits: Read<u8>,
            read_completion_ts: Read<u64>,
            _unsupported: [usize; 3],
            read_completion_wallclock_ns: Read<u64>,
        }

        struct ibv_srq {
            context: Ref<ibv_context>,
            srq_context: *mut c_void,
            pd: Ref<Pd>,
            handle: u32,
            mutex: Lock,
            cond: Condition,
            events_completed: u32,
        }

        struct ibv_qp {
            context: Ref<ibv_context>,
            qp_context: *mut c_void,
            pd: Ref<Pd>,
            send_cq: Ref<Cq>,
            recv_cq: Ref<Cq>,
            srq: Ref<Srq>,
            handle: u32,
            qp_num: u32,
            state: u32,
            qp_type: u32,
            mutex: Lock,
            cond: Condition,
            events_completed: u32,
        }

        struct ibv_qp_ex {
            qp_base: ibv_qp,
            comp_mask: u64,
            wr_id: u64,
            wr_flags: u32,
            wr_atomic_cmp_swp: Option<unsafe extern "C" fn(Building, u32, u64, u64, u64)>,
            wr_atomic_fetch_add: Option<unsafe extern "C" fn(Building, u32, u64, u64)>,
            wr_bind_mw: Option<unsafe extern "C" fn(Building, Ref<Mw>, u32, Ref<ibv_mw_bind_info>)>,
            wr_local_inv: Option<unsafe extern "C" fn(Building, u32)>,
            wr_rdma_read: Option<unsafe extern "C" fn(Building, u32, u64)>,
            wr_rdma_write: Option<unsafe extern "C" fn(Building, u32, u64)>,
            wr_rdma_write_imm: Option<unsafe extern "C" fn(Building, u32, u64, u32)>,
            wr_send: Option<unsafe extern "C" fn(Building)>,
            wr_send_imm: Option<unsafe extern "C" fn(Building, u32)>,
            wr_send_inv: Option<unsafe extern "C" fn(Building, u32)>,
            wr_send_tso: Option<unsafe extern "C" fn(Building)>,
            wr_set_ud_addr: Option<unsafe extern "C" fn(Building, Ref<Ah>, u32, u32)>,
            wr_set_xrc_srqn: Option<unsafe extern "C" fn(Building)>,
            wr_set_inline_data: Option<unsafe extern "C" fn(Building, Ref<u8>, usize)>,
            wr_set_inline_data_list: Option<unsafe extern "C" fn(Building, usize, Ref<ibv_data_buf>)>,
            wr_set_sge: Option<unsafe extern "C" fn(Building, u32, u64, u32)>,
            wr_set_sge_list: Option<unsafe extern "C" fn(Building, usize, Ref<ibv_sge>)>,
            wr_start: Option<unsafe extern "C" fn(Ref<Qp>)>,
            wr_complete: Option<unsafe extern "C" fn(Ref<Qp>) -> c_int>,
            wr_abort: Option<unsafe extern "C" fn(Ref<Qp>)>,
            wr_atomic_write: Option<unsafe extern "C" fn(Building)>,
        }

        union EventElement as "MEMBER(ibv_async_event, element)" {
            cq: Ref<Cq>,
            qp: Ref<Qp>,
            srq: Ref<Srq>,
            port_num: c_int,
        }

        struct ibv_async_event { element: EventElement, event_type: u32 }
    }};
}
