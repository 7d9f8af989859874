//! Writes what we mirror as static assertions in C, for the suites to compile against headers.

use std::fmt::Write;

use winverbs::{Access, CompletionKind, QpState, WorkStatus};

use super::{CONSTANTS, Structure, attributes, cm, objects, work};

/// The library's numbers that pass to and from C unchanged.
const PASSED_THROUGH: &[(&str, u32)] = &[
    ("IBV_QPS_RESET", QpState::Reset as u32),
    ("IBV_QPS_INIT", QpState::Init as u32),
    ("IBV_QPS_RTR", QpState::ReadyToReceive as u32),
    ("IBV_QPS_RTS", QpState::ReadyToSend as u32),
    ("IBV_QPS_SQD", QpState::SendDrained as u32),
    ("IBV_QPS_SQE", QpState::SendError as u32),
    ("IBV_QPS_ERR", QpState::Error as u32),
    ("IBV_ACCESS_LOCAL_WRITE", Access::LOCAL_WRITE.bits()),
    ("IBV_ACCESS_REMOTE_WRITE", Access::REMOTE_WRITE.bits()),
    ("IBV_ACCESS_REMOTE_READ", Access::REMOTE_READ.bits()),
    ("IBV_ACCESS_REMOTE_ATOMIC", Access::REMOTE_ATOMIC.bits()),
    ("IBV_ACCESS_MW_BIND", Access::WINDOW_BIND.bits()),
    ("IBV_WC_SEND", CompletionKind::Send as u32),
    ("IBV_WC_RDMA_WRITE", CompletionKind::Write as u32),
    ("IBV_WC_RDMA_READ", CompletionKind::Read as u32),
    ("IBV_WC_COMP_SWAP", CompletionKind::CompareSwap as u32),
    ("IBV_WC_FETCH_ADD", CompletionKind::FetchAdd as u32),
    ("IBV_WC_BIND_MW", CompletionKind::BindWindow as u32),
    ("IBV_WC_LOCAL_INV", CompletionKind::LocalInvalidate as u32),
    ("IBV_WC_RECV", CompletionKind::Receive as u32),
    ("IBV_WC_RECV_RDMA_WITH_IMM", CompletionKind::ReceiveWrite as u32),
    ("IBV_WC_SUCCESS", WorkStatus::Success as u32),
    ("IBV_WC_LOC_LEN_ERR", WorkStatus::LocalLength as u32),
    ("IBV_WC_LOC_QP_OP_ERR", WorkStatus::LocalOperation as u32),
    ("IBV_WC_LOC_PROT_ERR", WorkStatus::LocalProtection as u32),
    ("IBV_WC_WR_FLUSH_ERR", WorkStatus::Flushed as u32),
    ("IBV_WC_MW_BIND_ERR", WorkStatus::WindowBind as u32),
    ("IBV_WC_BAD_RESP_ERR", WorkStatus::BadResponse as u32),
    ("IBV_WC_REM_INV_REQ_ERR", WorkStatus::RemoteInvalidRequest as u32),
    ("IBV_WC_REM_ACCESS_ERR", WorkStatus::RemoteAccess as u32),
    ("IBV_WC_REM_OP_ERR", WorkStatus::RemoteOperation as u32),
    ("IBV_WC_RETRY_EXC_ERR", WorkStatus::RetryExceeded as u32),
    ("IBV_WC_RNR_RETRY_EXC_ERR", WorkStatus::RnrRetryExceeded as u32),
    ("IBV_WC_GENERAL_ERR", WorkStatus::Device as u32),
];

const PREAMBLE: &str = "\
#include <stddef.h>
#include <rdma/rdma_verbs.h>
#include <rdma/rsocket.h>
#define MEMBER(type, member) __typeof__(((struct type *)0)->member)
#define SAME(a, b) _Static_assert((a) == (b), #a \" == \" #b);
#define ALIAS(type, a, b) SAME(offsetof(struct type, a), offsetof(struct type, b))
ALIAS(ibv_wc, imm_data, invalidated_rkey)
ALIAS(ibv_send_wr, imm_data, invalidate_rkey)
ALIAS(rdma_addr, src_addr, src_storage)
ALIAS(rdma_addr, dst_addr, dst_storage)
SAME(sizeof(struct ibv_grh), 40)
SAME(offsetof(struct ibv_cq, channel), offsetof(struct ibv_cq_ex, channel))
SAME(offsetof(struct ibv_cq, cq_context), offsetof(struct ibv_cq_ex, cq_context))
SAME(offsetof(struct ibv_cq, cqe), offsetof(struct ibv_cq_ex, cqe))
SAME(sizeof(struct ibv_cq), offsetof(struct ibv_cq_ex, comp_mask))
";

#[test]
#[ignore = "tests/suites/stock compiles what it writes"]
fn write_assertions() {
    let mut code = String::from(PREAMBLE);
    let mut same = |c: &str, value: usize| writeln!(code, "SAME({c}, {value})").unwrap();
    let all = [attributes::STRUCTURES, cm::STRUCTURES, objects::STRUCTURES, work::STRUCTURES];
    for Structure { c_type, size, alignment, fields } in all.into_iter().flatten() {
        same(&format!("sizeof({c_type})"), *size);
        if *alignment != 1 {
            same(&format!("_Alignof({c_type})"), *alignment);
        }
        for (field, offset, size) in fields.iter().filter(|field| !field.0.starts_with('_')) {
            same(&format!("offsetof({c_type}, {field})"), *offset);
            same(&format!("sizeof((({c_type} *)0)->{field})"), *size);
        }
    }
    for (name, value) in CONSTANTS.iter().chain(PASSED_THROUGH) {
        same(name, *value as usize);
    }
    std::fs::write(std::env::var_os("WINVERBS_ASSERTIONS").expect("a file to write"), code)
        .unwrap();
}
