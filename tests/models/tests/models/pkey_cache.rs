use shuttle::future::block_on;
use shuttle::thread;
use winverbs_models::{Device, Machine, PortEvents, explore};

const INDEX: u16 = 5;

/// One device, through two providers.
fn devices(machine: &Machine) -> [Device; 2] {
    [0, 1].map(|_| machine.provider().devices().unwrap().remove(0))
}

#[test]
fn a_lookup_that_begins_after_an_event_sees_the_change() {
    explore(300, |machine| {
        let [device, administrator] = devices(machine);
        // The application's request is older than the cache's, and so completes first.
        let event = device.watch_port(1).unwrap().start_next_events().unwrap();
        assert_eq!(device.query_pkey(1, INDEX).unwrap(), 0);
        let change = thread::spawn(move || administrator.set_pkey(1, INDEX, 0x8001).unwrap());
        assert_eq!(block_on(event.into_future()).unwrap(), PortEvents::PARTITION);
        assert_eq!(device.query_pkey(1, INDEX).unwrap(), 0x8001);
        change.join().unwrap();
    });
}

#[test]
fn changes_during_lookups_and_reloads_are_never_missed_nor_undone() {
    explore(300, |machine| {
        let [device, administrator] = devices(machine);
        let readers = [0, 1].map(|_| {
            let device = device.clone();
            thread::spawn(move || {
                assert!([0; 3].map(|_| device.query_pkey(1, INDEX).unwrap()).is_sorted())
            })
        });
        for pkey in [0x8001, 0x8002] {
            administrator.set_pkey(1, INDEX, pkey).unwrap();
        }
        assert_eq!(device.query_pkey(1, INDEX).unwrap(), 0x8002);
        readers.into_iter().for_each(|reader| reader.join().unwrap());
    });
}
