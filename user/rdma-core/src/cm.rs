//! The structures of librdmacm.

#[doc(hidden)]
#[macro_export]
macro_rules! cm {
    () => { $crate::structures! {
        struct sockaddr_storage { _bytes: [u64; 16] }

        struct ibv_sa_path_rec {
            dgid: ibv_gid,
            sgid: ibv_gid,
            dlid: u16,
            slid: u16,
            raw_traffic: c_int,
            flow_label: u32,
            hop_limit: u8,
            traffic_class: u8,
            reversible: c_int,
            numb_path: u8,
            pkey: u16,
            sl: u8,
            mtu_selector: u8,
            mtu: u8,
            rate_selector: u8,
            rate: u8,
            packet_life_time_selector: u8,
            packet_life_time: u8,
            preference: u8,
        }

        struct rdma_ib_addr { sgid: ibv_gid, dgid: ibv_gid, pkey: u16 }

        struct rdma_addr {
            src_storage: sockaddr_storage,
            dst_storage: sockaddr_storage,
            ibaddr as "addr.ibaddr": rdma_ib_addr,
        }

        struct rdma_route { addr: rdma_addr, path_rec: Ref<ibv_sa_path_rec>, num_paths: c_int }

        struct rdma_event_channel { fd: c_int }

        struct rdma_cm_id {
            verbs: Ref<ibv_context>,
            channel: Ref<Channel>,
            context: *mut c_void,
            qp: Ref<Qp>,
            route: rdma_route,
            ps: u32,
            port_num: u8,
            event: Ref<Event>,
            send_cq_channel: Ref<CompChannel>,
            send_cq: Ref<Cq>,
            recv_cq_channel: Ref<CompChannel>,
            recv_cq: Ref<Cq>,
            srq: Ref<Srq>,
            pd: Ref<Pd>,
            qp_type: u32,
        }

        struct rdma_conn_param {
            private_data: Ref<u8>,
            private_data_len: u8,
            responder_resources: u8,
            initiator_depth: u8,
            flow_control: u8,
            retry_count: u8,
            rnr_retry_count: u8,
            srq: u8,
            qp_num: u32,
        }

        struct rdma_ud_param {
            private_data: Ref<u8>,
            private_data_len: u8,
            ah_attr: ibv_ah_attr,
            qp_num: u32,
            qkey: u32,
        }

        union EventParam as "MEMBER(rdma_cm_event, param)" { conn: rdma_conn_param, ud: rdma_ud_param }

        struct rdma_cm_event { id: Ref<Id>, listen_id: Ref<Id>, event: u32, status: c_int, param: EventParam }

        struct rdma_addrinfo {
            ai_flags: u32,
            ai_family: c_int,
            ai_qp_type: u32,
            ai_port_space: u32,
            ai_src_len: u32,
            ai_dst_len: u32,
            ai_src_addr: Ref<sockaddr_storage>,
            ai_dst_addr: Ref<sockaddr_storage>,
            ai_src_canonname: Ref<c_char>,
            ai_dst_canonname: Ref<c_char>,
            ai_route_len: usize,
            ai_route: *mut c_void,
            ai_connect_len: usize,
            ai_connect: *mut c_void,
            ai_next: Ref<rdma_addrinfo>,
        }

        struct rdma_cm_join_mc_attr_ex { comp_mask: u32, join_flags: u32, addr: Ref<sockaddr_storage> }
    }};
}
