use std::sync::{Arc, Mutex, Weak};

use shuttle::thread;
use winverbs_abi::Status;
use winverbs_framework::{Account, Accounted, Request, WorkQueue};
use winverbs_models::request::{self, Operation, Owner};
use winverbs_models::{File, Model, Session, explore};

struct Rig {
    queue: WorkQueue<Model>,
    session: Accounted<Model>,
    served: Mutex<Vec<u32>>,
}

impl Owner for Rig {
    fn cancelled(&self, request: request::Request) {
        Request::<Model>::new(request).complete(Status::CANCELLED);
    }
}

impl Rig {
    fn new(processors: usize) -> Arc<Self> {
        let account = Account::for_machine(&Model::default()).unwrap();
        let session = Accounted::<Model> { session: Session::default(), account };
        let queue = WorkQueue::new(&session, processors).unwrap();
        let rig = Arc::new(Self { queue, session, served: Mutex::default() });
        let for_worker = Arc::downgrade(&rig);
        rig.session.set_worker(move |worker| {
            let Some(rig) = Weak::upgrade(&for_worker) else { return };
            rig.queue.run(&rig.session, worker, |request| {
                rig.served.lock().unwrap().push(request.label().code);
                request.complete(Status::SUCCESS);
            });
        });
        rig
    }

    fn submit(self: &Arc<Self>, number: u32) -> Arc<Operation> {
        // SAFETY: it locks no pages.
        let (operation, request) =
            unsafe { Operation::start(Arc::<Self>::downgrade(self), number, &[], 0) };
        assert!(self.queue.submit(&self.session, Request::new(request)).is_ok());
        operation
    }
}

#[test]
fn a_request_that_comes_as_the_last_worker_retires_is_served_and_in_order() {
    explore(500, |_| {
        let rig = Rig::new(1);
        for operation in [0, 1, 2].map(|number| rig.submit(number)) {
            assert_eq!(File::wait(&operation), Status::SUCCESS);
        }
        assert_eq!(*rig.served.lock().unwrap(), [0, 1, 2]);
    });
}

#[test]
fn a_request_is_either_served_once_or_cancelled_with_two_callers_and_two_workers() {
    explore(500, |_| {
        let rig = Rig::new(2);
        let callers = [0, 1].map(|caller| {
            let rig = rig.clone();
            thread::spawn(move || {
                let (kept, cancelled) = (rig.submit(caller), rig.submit(caller + 2));
                cancelled.cancel();
                assert_eq!(File::wait(&kept), Status::SUCCESS);
                (File::wait(&cancelled) == Status::SUCCESS).then_some(caller + 2)
            })
        });
        let expected: Vec<_> = [0, 1]
            .into_iter()
            .chain(callers.into_iter().filter_map(|one| one.join().unwrap()))
            .collect();
        let mut served = rig.served.lock().unwrap().clone();
        served.sort_unstable();
        assert_eq!(served, expected);
    });
}
