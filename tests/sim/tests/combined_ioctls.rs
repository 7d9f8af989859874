//! The ioctls that do in one call what would otherwise take several.

use std::net::SocketAddr;
use std::sync::Arc;

use winverbs_abi::{
    Cancel, Destroy, DestroyMany, EndpointGetRequest, EndpointResolve, EndpointState, Handle,
    PdCreate, Status,
};
use winverbs_sim::{Client, Link, Side, World};

fn side(world: &World) -> Side {
    Side::new(&Arc::new(Client::new(&world.add_node())))
}

/// Whether `call` leaves no object behind. A handle's low half is its place in the table, and the
/// place that was freed last is used first.
fn leaves_nothing(side: &Side, call: impl FnOnce()) -> bool {
    let free_place = || {
        let object = side.client.create(PdCreate { device: side.device });
        side.client.call(Destroy { object }).unwrap();
        object.0 as u32
    };
    let before = free_place();
    call();
    free_place() == before
}

#[test]
fn a_resolve_and_a_wait_for_a_request_can_make_their_own_endpoints() {
    let world = World::new(1);
    let (client, server) = (side(&world), side(&world));
    let address = server.client.node.ipv4;
    let listener = server.listen(address, 7000, 1).endpoint;
    let request = server.client.start(EndpointGetRequest { listener, spare: Handle::NONE });
    let peer = SocketAddr::new(address, 7000).into();
    let resolved = client.client.call(EndpointResolve { peer, ..<_>::default() }).unwrap();
    let connect = Link { side: &client, endpoint: resolved.endpoint }.connect();

    assert_eq!(request.wait(), Status::SUCCESS);
    let taken = request.output();
    assert_eq!((taken.peer, taken.state), (resolved.local, EndpointState::PassiveConnect as u8));
    let _accept = Link { side: &server, endpoint: taken.endpoint }.accept();
    assert_eq!((connect.wait(), connect.output().peer), (Status::SUCCESS, peer));
}

#[test]
fn an_endpoint_that_was_made_for_a_call_goes_when_that_fails() {
    let side = &side(&World::new(1));
    let client = &side.client;
    assert!(!leaves_nothing(side, || _ = side.spare()), "the check can fail");
    let peer = SocketAddr::from(([255; 4], 1)).into();
    let resolve = EndpointResolve { peer, ..<_>::default() };
    assert!(leaves_nothing(side, || _ = client.call(resolve).unwrap_err()));

    let listener = side.listen(client.node.ipv4, 7000, 1).endpoint;
    for cancels_all in [false, true] {
        assert!(leaves_nothing(side, || {
            let request = client.start(EndpointGetRequest { listener, spare: Handle::NONE });
            match cancels_all {
                true => _ = client.call(Cancel { object: listener }).unwrap(),
                false => request.cancel(),
            }
            assert_eq!(request.wait(), Status::CANCELLED);
        }));
    }
}

#[test]
fn destroying_many_goes_on_after_a_failure_and_reports_it() {
    let side = side(&World::new(1));
    let mut all = DestroyMany::default();
    // The queue is still in use at first.
    (all.objects[0], all.objects[2], all.objects[7]) = (side.cq, side.qp, side.cq);
    assert_eq!(side.client.call(all), Err(Status::ACCESS_DENIED));
    for object in [side.qp, side.cq] {
        assert_eq!(side.client.call(Destroy { object }), Err(Status::NOT_FOUND));
    }
}
