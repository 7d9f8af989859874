//! What is dropped is freed. One test, since it counts the allocations of the whole process.

use std::any::Any;

use winverbs::{Access, NotifyOn, Provider, ReceiveWork};
use winverbs_scenarios::heap::Counting;
use winverbs_scenarios::{Pair, Side, loopback};

#[global_allocator]
static HEAP: Counting = Counting::new();

const OBJECTS: usize = 5;

/// Makes a queue pair that never connects, and drops it and its relatives in order number `order`.
fn drop_in_order(provider: &Provider, mut order: usize) {
    let Side { qp, endpoint, cq, pd } = Side::new(provider.resolve(loopback()).unwrap());
    let region = pd.create_region(64, Access::all()).unwrap();
    qp.post_receive(ReceiveWork::new(region.slice(0, 8).unwrap())).unwrap();
    let _waiting = cq.start_notify(NotifyOn::Completion).unwrap();
    let mut objects: Vec<Box<dyn Any>> =
        vec![Box::new(qp), Box::new(endpoint), Box::new(cq), Box::new(pd), Box::new(region)];
    for left in (1..=OBJECTS).rev() {
        objects.remove(order % left);
        order /= left;
    }
}

#[test]
fn any_order_of_drops_frees_everything() {
    const ORDERS: usize = 120;
    // The runtime and the lock tables may allocate a little for themselves at any time.
    const SLACK: isize = 20;
    let provider = Provider::open().unwrap();
    drop_in_order(&provider, 0);
    let before = HEAP.live_blocks();
    for order in 0..ORDERS {
        drop_in_order(&provider, order);
    }
    assert!(HEAP.live_blocks() - before <= SLACK, "objects leak");
    drop(provider);

    Pair::new().assert_works();
    let before = HEAP.live_blocks();
    for _ in 0..2 * SLACK {
        Pair::new().assert_works();
    }
    assert!(HEAP.live_blocks() - before <= SLACK, "connections or providers leak");
}
