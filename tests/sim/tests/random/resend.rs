//! An RDS peer that sends again, after each broken link, all for which no frame has brought it an
//! ack. Our own ends never send a duplicate, since they also take the ack in a request or a reply.

use std::time::Duration;

use winverbs_rds::wire::{Framing, Header, Hello};
use winverbs_sim::Fate;
use winverbs_sim::rds::Scene;

const LINKS: usize = 6;

/// Returns how many messages were sent again although they had arrived.
pub(crate) fn run(seed: u64) -> usize {
    let (mut scene, mut random) = (Scene::new(seed), fastrand::Rng::with_seed(seed));
    let (mut sent, mut arrived) = (Vec::<Vec<u8>>::new(), Vec::new());
    let (mut acknowledged, mut duplicates) = (0, 0);
    for link in 1..=LINKS {
        let framing = random.choice([Framing::Linux, Framing::Long]).unwrap();
        scene.connect(Hello { framing, ..scene.hello() });
        let (earlier, is_last) = (sent.len(), link == LINKS);
        for _ in 0..random.usize(..8) {
            sent.push(vec![0; random.usize(1..=8192)]);
            random.fill(sent.last_mut().unwrap());
        }
        let (mut dice, loss) = (random.fork(), if is_last { 0.0 } else { random.f64() * 0.3 });
        let world = scene.stage.world.clone();
        world.set_rule(move |_| if dice.f64() < loss { Fate::Drop } else { Fate::Deliver });
        for (index, bytes) in sent.iter().enumerate().skip(acknowledged) {
            let (is_retransmitted, wants_ack) = (index < earlier, random.u8(..4) == 0);
            let header = scene.header(index as u64 + 1, bytes.len());
            scene.send_message(Header { is_retransmitted, wants_ack, ..header }, bytes, framing);
        }
        duplicates += arrived.len() - acknowledged;
        scene.run(Duration::from_micros(if is_last { 100_000 } else { random.u64(..2000) }));
        let acks = scene.received.take().into_iter().map(|header| header.ack as usize);
        acknowledged = acks.fold(acknowledged, usize::max);
        world.set_rule(|_| Fate::Deliver);
        scene.replace_peer();
        arrived.extend(scene.messages());
        assert!(sent.starts_with(&arrived), "seed {seed}: an RDS message came twice, or not whole");
    }
    assert_eq!(arrived.len(), sent.len(), "seed {seed}: an RDS message was lost");
    duplicates
}
