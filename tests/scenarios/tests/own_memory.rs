//! The raw layer, on memory that the application allocated.

use winverbs::raw::{self, Segment};
use winverbs::{Access, ErrorKind, ReceiveWork, SendWork, WorkStatus};
use winverbs_scenarios::{Pair, kind_of, pattern, skips};

#[test]
fn a_message_crosses_between_registrations() {
    let Pair { client, server } = &Pair::new();
    let (mut source, mut target) = (pattern(5000), vec![0_u8; 5000]);
    let is_bound = skips("a device keeps the place in the page when it renames memory");
    let address = if is_bound { source.as_ptr() as u64 % (1 << 16) } else { 1000 };
    // SAFETY: the vectors outlive the registrations, and are left alone until those are dropped.
    let (from, into) = unsafe {
        let from = raw::register(&client.pd, &raw mut source[..], Access::empty(), Some(address));
        (
            from.unwrap(),
            raw::register(&server.pd, &raw mut target[..], Access::LOCAL_WRITE, None).unwrap(),
        )
    };
    let whole = |of: &raw::Registration| {
        [Segment { address: of.remote().address, length: 5000, key: of.local_key() }]
    };
    // SAFETY: as above.
    unsafe {
        server.qp.post_receive(ReceiveWork::new(raw::segments(&whole(&into)))).unwrap();
        client.qp.post_send(SendWork::send(raw::segments(&whole(&from)))).unwrap();
    }
    assert_eq!((server.next().result().unwrap(), client.next().result().unwrap()), (5000, 5000));
    drop((from, into));
    assert!(source == target);
}

#[test]
fn a_send_from_unregistered_memory_is_a_protection_error() {
    let (pair, data) = (Pair::new(), [1_u8; 8]);
    pair.server.post_receive(8);
    let unregistered = [Segment { address: data.as_ptr() as u64, length: 8, key: 0x1234 }];
    // SAFETY: a send only reads.
    pair.client.qp.post_send(SendWork::send(unsafe { raw::segments(&unregistered) })).unwrap();
    let is_vague = skips("Soft-RoCE gives another cause");
    let cause = if is_vague { WorkStatus::LocalOperation } else { WorkStatus::LocalProtection };
    assert_eq!(pair.client.next().status(), cause);
}

#[test]
fn memory_that_is_unmapped_or_lacks_the_rights_is_refused() {
    static CONSTANT: [u8; 64] = [1; 64];
    let pair = Pair::new();
    let register = |start: *const u8, access| {
        let memory = std::ptr::slice_from_raw_parts_mut(start.cast_mut(), 64);
        // SAFETY: whatever is mapped there stays so, and no work names it.
        unsafe { raw::register(&pair.client.pd, memory, access, None) }
    };
    register(CONSTANT.as_ptr(), Access::REMOTE_READ).unwrap();
    assert_eq!(kind_of(register(CONSTANT.as_ptr(), Access::LOCAL_WRITE)), ErrorKind::InvalidInput);
    assert_eq!(
        kind_of(register(std::ptr::without_provenance(16), Access::empty())),
        ErrorKind::InvalidInput
    );
    assert_eq!(kind_of(register(std::ptr::null(), Access::empty())), ErrorKind::InvalidInput);
}
