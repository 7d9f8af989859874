use std::time::Duration;

use winverbs_abi::RdsNotifyWhen::{self, MessageAcknowledged, MessageSent, TransferDone};
use winverbs_abi::RdsTransferStatus::{Cancelled, Dropped, RemoteError, Success};
use winverbs_abi::{
    Access, RdsConfigure, RdsOptions, RdsReady, RdsRegister, RdsTransferFlags as Flags, RdsWait,
    Status,
};
use winverbs_roce::wire::Operation::{Acknowledge, ReadResponse, Send};
use winverbs_sim::rds::{
    Gate, Got, Socket, TwoNodes, notification_comes_at_its_point_and_no_earlier, options,
};
use winverbs_sim::{Client, pattern};

use crate::{black_out, greeted};

const ALL: [RdsNotifyWhen; 3] = [TransferDone, MessageSent, MessageAcknowledged];
const BYTES: usize = 3000;

fn each_kind_comes_at_its_point(when: RdsNotifyWhen) {
    for flags in [Flags::WRITE, Flags::READ, Flags::READ | Flags::FENCE] {
        notification_comes_at_its_point_and_no_earlier(&TwoNodes::new(1), when, flags);
    }
}

#[test]
fn notified_when_the_transfer_is_done() {
    each_kind_comes_at_its_point(TransferDone);
}

#[test]
fn notified_when_the_message_is_sent() {
    each_kind_comes_at_its_point(MessageSent);
}

#[test]
fn notified_when_the_message_is_acknowledged() {
    each_kind_comes_at_its_point(MessageAcknowledged);
}

struct Scene {
    stage: TwoNodes,
    server: Socket<Client>,
    client: Socket<Client>,
    cookie: u64,
}

impl Scene {
    fn new(options: RdsOptions) -> Self {
        let (stage, server, client) = greeted(1);
        server.process.call(RdsConfigure { socket: server.handle, options }).unwrap();
        Self { cookie: client.lend(), stage, server, client }
    }

    fn gate(&self) -> Gate<'_, TwoNodes> {
        Gate { stage: &self.stage, initiator: self.server.address.ip() }
    }

    fn transfer_with(&self, cookie: u64, flags: Flags, token: u64, message: &[u8]) {
        let Self { server, client, .. } = self;
        let request = server.message(client.address, message);
        server.transfer(request, (server.range(0, BYTES), cookie), (flags, token)).unwrap();
    }

    fn transfer(&self, flags: Flags) {
        self.transfer_with(self.cookie, flags | Flags::NOTIFY, 7, b"done");
    }

    /// All that the server and the client have received, once the world is at rest.
    fn outcome(&self) -> (Vec<Got>, Vec<Vec<u8>>) {
        self.gate().open();
        self.stage.world.settle();
        let all = |socket: &Socket<_>| std::iter::from_fn(|| socket.poll()).collect::<Vec<_>>();
        (all(&self.server), all(&self.client).into_iter().map(Got::into_bytes).collect())
    }
}

#[test]
fn only_the_earliest_semantics_reports_success_for_a_message_that_never_comes() {
    for (when, status) in ALL.into_iter().zip([Success, Dropped, Dropped]) {
        let scene = Scene::new(options(when));
        scene.gate().hold(&[Send], &[], || scene.transfer(Flags::WRITE));
        scene.server.send(scene.client.address, b"plain").unwrap();
        black_out(&scene.stage);
        assert_eq!(scene.outcome(), (vec![Got::Notification(7, status)], vec![b"plain".into()]));
    }
}

#[test]
fn a_dropped_transfer_may_have_been_done_and_its_message_is_not_repeated() {
    let scene = Scene::new(options(MessageAcknowledged));
    scene.gate().hold(&[], &[Send], || scene.transfer(Flags::WRITE));
    black_out(&scene.stage);
    assert_eq!(scene.outcome(), (vec![Got::Notification(7, Dropped)], vec![b"done".into()]));
}

#[test]
fn an_ack_that_overtakes_the_completions_proves_a_write_but_not_a_read() {
    for when in ALL {
        let scene = Scene::new(options(when));
        let Scene { stage, server, client, .. } = &scene;
        let transfer_and_reply = |flags| {
            scene.gate().hold(&[], &[Acknowledge, ReadResponse], || scene.transfer(flags));
            assert_eq!(client.next(stage).into_bytes(), b"done");
            client.send(server.address, b"with the ack").unwrap();
        };
        transfer_and_reply(Flags::WRITE);
        assert_eq!(server.next(stage), Got::Notification(7, Success));
        assert_eq!(server.next(stage).into_bytes(), b"with the ack");
        assert_eq!(scene.outcome(), (vec![], vec![]));

        client.write(0, &pattern(BYTES));
        transfer_and_reply(Flags::READ);
        assert_eq!(server.next(stage).into_bytes(), b"with the ack");
        assert_eq!((server.poll(), server.info().send_bytes), (None, 0));
        assert_eq!(scene.outcome().0, [Got::Notification(7, Success)]);
        assert_eq!(server.read(0, BYTES), pattern(BYTES));
    }
}

#[test]
fn a_fence_holds_the_message_until_the_read_has_finished() {
    let scene = Scene::new(options(MessageSent));
    scene.gate().hold(&[], &[ReadResponse], || scene.transfer(Flags::READ | Flags::FENCE));
    scene.stage.world.run_for(Duration::from_millis(200));
    assert_eq!(scene.client.poll(), None);
    assert_eq!(scene.outcome(), (vec![Got::Notification(7, Success)], vec![b"done".into()]));
}

#[test]
fn a_silent_transfer_has_no_message_and_is_done_when_it_completes() {
    for when in ALL {
        let scene = Scene::new(options(when));
        let silent = Flags::WRITE | Flags::SILENT | Flags::NOTIFY;
        scene
            .gate()
            .hold(&[], &[Acknowledge], || scene.transfer_with(scene.cookie, silent, 1, b""));
        assert_eq!(scene.server.poll(), None);
        scene.transfer_with(scene.cookie, silent, 2, b"said all the same");
        let notified = [1, 2].map(|token| Got::Notification(token, Success)).into();
        assert_eq!(scene.outcome(), (notified, vec![b"said all the same".into()]));
    }
}

#[test]
fn a_bad_cookie_is_a_remote_error_and_drops_only_the_transfers_behind_it() {
    for (when, flags) in ALL.into_iter().zip([Flags::WRITE, Flags::READ, Flags::WRITE]) {
        let scene = Scene::new(options(when));
        scene.transfer_with(scene.cookie ^ 1, flags | Flags::NOTIFY, 1, b"bad");
        scene.transfer(Flags::WRITE);
        scene.server.send(scene.client.address, b"plain").unwrap();
        let notified = vec![Got::Notification(1, RemoteError), Got::Notification(7, Dropped)];
        assert_eq!(scene.outcome(), (notified, vec![b"plain".into()]));
    }
}

#[test]
fn the_range_and_the_rights_of_a_region_are_enforced() {
    let scene = Scene::new(options(MessageSent));
    let Scene { stage, server, client, .. } = &scene;
    server.write(0, &pattern(BYTES));
    let lend = |length, access: Access| {
        let (memory, access) = (client.range(0, length), access.bits());
        client.process.call(RdsRegister { memory, access, ..client.registration() }).unwrap().cookie
    };
    for (cookie, flags) in [
        (lend(BYTES - 1, Access::REMOTE_WRITE), Flags::WRITE),
        (lend(BYTES, Access::REMOTE_WRITE) | 1 << 32, Flags::WRITE),
        (lend(BYTES, Access::REMOTE_READ), Flags::WRITE),
        (lend(BYTES, Access::REMOTE_WRITE), Flags::READ),
    ] {
        scene.transfer_with(cookie, flags | Flags::NOTIFY, 1, b"");
        assert_eq!(server.next(stage), Got::Notification(1, RemoteError));
    }
    assert_eq!((client.read(0, BYTES), server.read(0, BYTES)), (vec![0; BYTES], pattern(BYTES)));
}

#[test]
fn a_use_once_region_serves_one_transfer_even_an_unfenced_read() {
    for flags in [Flags::WRITE, Flags::READ] {
        let scene = Scene::new(options(MessageSent));
        let Scene { stage, server, client, .. } = &scene;
        let once = RdsRegister { use_once: 1, ..client.registration() };
        let cookie = client.process.call(once).unwrap().cookie;
        for status in [Success, RemoteError] {
            scene.transfer_with(cookie, flags | Flags::NOTIFY, 1, b"");
            assert_eq!(server.next(stage), Got::Notification(1, status));
        }
    }
}

#[test]
fn failures_are_reported_unasked_only_with_the_option() {
    for report_failures in [0, 1] {
        let scene = Scene::new(RdsOptions { report_failures, ..options(MessageSent) });
        scene.transfer_with(scene.cookie, Flags::WRITE, 1, b"good");
        scene.stage.world.settle();
        scene.transfer_with(scene.cookie ^ 1, Flags::WRITE, 2, b"bad");
        let reported = vec![Got::Notification(2, RemoteError); report_failures.into()];
        assert_eq!(scene.outcome(), (reported, vec![b"good".into()]));
    }
}

#[test]
fn a_cancel_is_reported_once_and_wakes_a_sleeping_receiver() {
    for when in ALL {
        let scene = Scene::new(options(when));
        let Scene { server, client, .. } = &scene;
        let until = RdsReady::Receive as u8;
        let sleeper =
            server.process.start(RdsWait { socket: server.handle, until, ..<_>::default() });
        server.write(0, &pattern(BYTES));
        let everything = &[Send, winverbs_roce::wire::Operation::Write];
        scene.gate().hold(everything, &[], || scene.transfer(Flags::WRITE));
        assert_eq!(sleeper.status(), Status::PENDING);
        server.cancel_sent_to(client.address);
        assert_eq!((sleeper.status(), server.info().send_bytes), (Status::SUCCESS, 0));
        // The memory is the caller's again, so none of this may reach the peer.
        server.write(0, &[0xEE; BYTES]);
        assert_eq!(scene.outcome().0, [Got::Notification(7, Cancelled)]);
        assert_eq!((client.read(0, BYTES), server.info().connects), (pattern(BYTES), 1));
    }
}
