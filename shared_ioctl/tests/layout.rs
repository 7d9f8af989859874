//! Pins the ABI. A line may be added to `layout.txt`. A released one changes only with `VERSION`.

use std::fmt::Write;

use winverbs_abi::ring::*;
use winverbs_abi::*;

macro_rules! describe_layouts {
    ($text:ident: $($type:ident { $($field:ident)* })*) => {$({
        // Names every field, so a new one cannot go unpinned.
        let $type { $($field: _),* } = $type::default();
        write!($text, "{} {}", stringify!($type), size_of::<$type>()).unwrap();
        $(write!($text, " {}@{}", stringify!($field), std::mem::offset_of!($type, $field)).unwrap();)*
        $text.push('\n');
    })*};
}

fn describe<I: Ioctl>(name: &str, kind: &str) -> String {
    assert_eq!(pends(I::CODE), kind == "pended");
    format!(
        "{:#010X} {name} {kind} in {} out {}\n",
        I::CODE,
        size_of::<I>(),
        size_of::<I::Output>()
    )
}

macro_rules! describe_ioctls {
    ($($kind:ident { $($_number:literal $input:ident -> $_output:ident,)* })*) => {
        [$($(describe::<$input>(stringify!($input), stringify!($kind)),)*)*].concat()
    };
}

/// The structures have no implicit padding, which `IntoBytes` proves, and no field whose size
/// depends on the target. So these offsets are those of 32-bit and 64-bit callers alike.
#[test]
fn codes_and_layouts_are_as_released() {
    let mut text = with_ioctls!(describe_ioctls);
    describe_layouts! { text:
        OverviewList { reserved }
        FailAll { reserved }
        ClockQuery { reserved }
        ClockReading { nanoseconds }
        OverviewEntry {
            kind qp_kind qp_state link is_datagram local_only reserved instance process qp_number
            peer_qp waiting local peer name counters
        }
        DeviceList { reserved }
        DeviceInfo { guid interface ports reserved name }
        DeviceOpen { guid }
        PortQuery { device port reserved }
        PortInfo {
            generation bad_pkey_packets mtu gid_table_length pkey_table_length active fabric lid reserved
        }
        GidList { device port reserved }
        Gid { bytes }
        PkeyList { device port reserved }
        Pkey { value }
        PkeySet { device index pkey port reserved }
        DeviceNotify { device seen port reserved }
        PortChange { generation events reserved }
        Address { ip scope port reserved }
        PrivateData { length bytes }
        EndpointCreate { reserved }
        EndpointBind { endpoint address }
        EndpointResolve { endpoint peer pkey reserved }
        EndpointListen { endpoint backlog local_only reserved }
        EndpointGetRequest { listener spare }
        ConnectParameters {
            endpoint qp qp_number mtu responder_resources initiator_depth retry_count
            rnr_retry_count ack_timeout flushes_at_end is_patient traffic_class reserved shared_receives data
        }
        EndpointConnect { parameters }
        EndpointAccept { parameters }
        EndpointReject { endpoint data }
        EndpointDisconnect { endpoint qp }
        EndpointDisconnectNotify { endpoint }
        EndpointQuery { endpoint }
        EndpointInfo {
            endpoint
            device_guid local peer qp pkey reject_reason state reserved peer_is_winverbs lacks_raw_socket is_datagram
            peer_shares_receives peer_qkey data
        }
        EndpointConfigure { endpoint is_datagram reuse_address ipv6_only reserved }
        EndpointEndNotify { endpoint }
        EndpointEstablish { endpoint }
        EndpointLookup { endpoint data }
        EndpointAnswer { endpoint qp_number reserved data }
        PinPages { pin address length writable paging reserved }
        PdCreate { device }
        MrRegister { pd replaces pin offset length address access reserved }
        MrRegistered { handle local_key remote_key }
        Nothing {}
        Created { handle }
        Count { total reserved }
        Hello { version reserved }
        HelloReply {
            version max_objects max_queue_pairs max_queue_depth max_cq_depth max_segments
            max_inline_bytes max_read_depth max_message_bytes max_backlog max_locked_bytes
            max_driver_bytes max_requests max_groups max_group_members has_on_demand_paging reserved
        }
        Destroy { object }
        DestroyMany { objects }
        Cancel { object }
        CounterList { reserved }
        CounterValue { value }
        RingPlace { pin offset entries entry_bytes }
        IpFields { flow_label traffic_class hop_limit reserved }
        CqCreate { device ring }
        CqNotify { cq errors_only reserved }
        SrqCreate { pd ring max_segments reserved }
        SrqNotify { srq limit reserved }
        QpCreate {
            pd send_cq receive_cq context send_ring receive_ring max_inline_bytes max_send_segments
            max_receive_segments kind init_port pkey_index reserved srq
        }
        QpCreated { handle number reserved }
        QpModify { qp mask reserved attributes }
        QpQuery { qp }
        QpAttributes {
            peer_gid access peer_qp receive_psn send_psn mtu pkey_index gid_index state port
            ack_timeout retry_count rnr_retry_count rnr_timer initiator_depth responder_resources
            expected_state notify_when_drained qkey ip is_draining service_level peer_lid
        }
        QpDoorbell { qp }
        QpAttach { qp group }
        QpDetach { qp group }
        QpNotify { qp }
        QpHappened { events reserved }
        QpCounterList { qp }
        PortCounterList { device port reserved }
        MrQuery { region }
        MrInfo { bound_windows reserved }
        MwCreate { pd kind reserved }
        MwCreated { handle key reserved }
        MwQuery { window }
        MwInfo { address length key access }
        AhCreate { pd peer_gid ip gid_index port service_level peer_lid reserved }
        CqResize { cq ring }
        CqResized { produced reserved }
        SrqQuery { srq }
        SrqInfo { limit reserved }
        SrqResize { srq ring }
        Segment { address length key }
        SendEntry { id remote_address remote_key immediate count opcode flags reserved compare swap_or_add }
        ReceiveEntry { id count reserved }
        CompletionEntry {
            qp_context id kind status length flags immediate qp_number qp index peer_qp pkey_index
            lid service_level reserved
        }
        RdsBind { address options }
        RdsBound { handle address }
        RdsOptions {
            send_buffer receive_buffer notify_when report_failures monitor_congestion reserved
        }
        RdsConfigure { socket options }
        RdsRange { pin offset length }
        RdsSend {
            socket peer payload cookie pieces remote_cookie remote_offset token flags reserved
        }
        RdsReceive { socket buffer peek reserved }
        RdsEvent { source value length kind status has_more reserved }
        RdsRegister { socket memory access use_once reserved }
        RdsRegistered { cookie }
        RdsFree { socket cookie }
        RdsCancelSent { socket peer }
        RdsWait { socket peer until reserved }
        RdsQuery { socket }
        RdsInfo { send_bytes receive_bytes connects reserved }
    }
    assert_eq!(text, include_str!("layout.txt").replace('\r', ""));
}

#[test]
fn codes_are_windows_control_codes() {
    let (device_type, access, function, method) = (0x3B, 3, 0x801, 0);
    assert_eq!(Hello::CODE, device_type << 16 | access << 14 | function << 2 | method);
}

#[test]
fn rings_have_their_released_shape() {
    let mut memory = [0_u32; 128];
    // SAFETY: the span holds the only borrow of the array.
    let span = unsafe { Span::new(std::ptr::NonNull::from(&mut memory).cast(), 512, true) };
    let ring = Ring::new(span, Shape::completions(4)).unwrap();
    for (value, word) in (1..).zip([&ring.producer, &ring.consumer, &ring.signal, &ring.state]) {
        word.store(value, std::sync::atomic::Ordering::Relaxed);
    }
    ring.entry(5).write(0, &5_u32).unwrap();
    assert_eq!([0, 64, 128, 132, 192 + 64].map(|offset| memory[offset / 4]), [1, 2, 3, 4, 5]);
    let shapes = [
        Shape::sends(1, 1, 0),
        Shape::sends(1, 2, 80),
        Shape::sends(1, 6, 0),
        Shape::receives(1, 2),
    ];
    assert_eq!(shapes.map(|shape| shape.entry_bytes), [64, 128, 192, 48]);
}
