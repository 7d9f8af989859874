//! A connect that nobody answers ends only by its cancel, so one that is missed is a deadlock.

use std::net::SocketAddr;
use std::sync::Arc;

use winverbs_abi::{
    Cancel, ConnectParameters, Destroy, EndpointBind, EndpointConnect, EndpointCreate,
    EndpointListen, EndpointResolve, Handle, Status,
};
use winverbs_models::request::Operation;
use winverbs_models::{File, Machine, explore};

fn connect(file: &File, endpoint: Handle) -> Arc<Operation> {
    let parameters = ConnectParameters { endpoint, qp_number: 17, ..<_>::default() };
    file.start(EndpointConnect { parameters })
}

/// Returns the endpoint once its connect has ended as cancelled.
fn cancel_connect(machine: &Machine, cancel: fn(&File, Handle, &Operation)) -> (Arc<File>, Handle) {
    let (file, address) = (machine.open(), SocketAddr::from(([127, 0, 0, 1], 7471)).into());
    let [listener, endpoint] = [0, 1].map(|_| file.call(EndpointCreate::default()).unwrap().handle);
    file.call(EndpointBind { endpoint: listener, address }).unwrap();
    file.call(EndpointListen { endpoint: listener, backlog: 4, ..<_>::default() }).unwrap();
    file.call(EndpointResolve { endpoint, peer: address, ..<_>::default() }).unwrap();
    let operation = connect(&file, endpoint);
    cancel(&file, endpoint, &operation);
    assert_eq!(File::wait(&operation), Status::CANCELLED);
    (file, endpoint)
}

fn assert_is_free((file, endpoint): (Arc<File>, Handle)) {
    let again = connect(&file, endpoint);
    assert_ne!(again.status(), Status::TOO_MANY_COMMANDS);
    again.cancel();
    File::wait(&again);
}

#[test]
fn cancelling_the_request_finds_it_at_every_step() {
    explore(300, |machine| {
        assert_is_free(cancel_connect(machine, |_, _, operation| operation.cancel()))
    });
}

#[test]
fn cancelling_the_endpoint_is_remembered_while_a_worker_holds_the_request() {
    explore(300, |machine| {
        assert_is_free(cancel_connect(machine, |file, object, _| {
            _ = file.call(Cancel { object }).unwrap()
        }));
    });
}

#[test]
fn destroying_the_endpoint_succeeds_while_a_worker_holds_the_request() {
    explore(300, |machine| {
        cancel_connect(machine, |file, object, _| _ = file.call(Destroy { object }).unwrap());
    });
}
