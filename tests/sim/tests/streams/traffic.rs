//! Random lengths in both directions, under loss. A failure names its seed.

use std::io::IoSlice;
use std::net::Shutdown;
use std::time::Duration;

use fastrand::Rng;
use winverbs_sim::{Fate, World};
use winverbs_stream::{Config, Source, Stop};

use crate::end::{End, Life};

#[derive(Clone, Copy, Debug)]
enum Close {
    Writing,
    Whole,
    Abort,
}

struct Run {
    world: World,
    ends: [End; 2],
    random: Rng,
    /// The bits of the longest length, so that some runs have only short writes, and run out of credits.
    scale: u32,
    name: String,
}

impl Run {
    fn new(seed: u64) -> Self {
        let (world, mut random) = (World::new(seed), Rng::with_seed(seed));
        let configs = [(); 2].map(|()| {
            let (send_buffer, receive_buffer) = (random.usize(..20_000), random.usize(..20_000));
            let (send_depth, receive_depth) = (random.usize(..40), random.usize(..40));
            let inline = random.usize(..200);
            Config { send_buffer, receive_buffer, send_depth, receive_depth, inline, mappings: 0 }
                .fitted()
        });
        let (ends, mut fates) = (End::pair(&world, configs), random.fork());
        world.set_rule(move |_| match fates.u8(..100) {
            0..5 => Fate::Drop,
            5..7 => Fate::Duplicate,
            7..9 => Fate::Delay(Duration::from_micros(fates.u64(..500))),
            _ => Fate::Deliver,
        });
        Self { world, ends, scale: random.u32(2..16), random, name: format!("seed {seed}") }
    }

    fn length(&mut self) -> usize {
        let bits = self.random.u32(0..=self.scale);
        self.random.usize(1..=1 << bits)
    }

    fn write(&mut self, end: usize) -> Result<usize, Stop> {
        let mut bytes = vec![0; self.length()];
        self.random.fill(&mut bytes);
        let (first, second) = bytes.split_at(self.random.usize(..=bytes.len()));
        let slices = [first, &[], second].map(IoSlice::new);
        let source = if self.random.bool() { Source::new(&bytes) } else { Source::gather(&slices) };
        self.ends[end].write(source)
    }

    fn step(&mut self) {
        let (end, length) = (self.random.usize(..2), self.length());
        match self.random.u8(..8) {
            0..2 => (0..self.random.u8(..20)).for_each(|_| _ = self.world.tick()),
            _ if self.ends[end].life != Life::Open => self.ends[end].advance(),
            2..5 => self.ends[end].read(length),
            _ => _ = self.write(end),
        }
    }

    fn close(&mut self, end: usize, close: Close) {
        match close {
            Close::Writing => self.ends[end].shut_down(Shutdown::Write),
            Close::Whole => self.ends[end].shut_down(Shutdown::Both),
            Close::Abort => self.ends[end].destroy(Life::Aborted),
        }
    }

    /// Both programs end their writing, read to the end, and close.
    fn finish(mut self) -> usize {
        let reads_all = self.ends.each_ref().map(|end| end.life == Life::Open);
        for end in self.ends.iter_mut().filter(|end| end.life == Life::Open) {
            end.shut_down(Shutdown::Write);
        }
        self.world.run_until(|| {
            for end in &mut self.ends {
                // One for the bytes, and one for the end that may be behind them.
                for _ in 0..2 {
                    if end.life == Life::Open {
                        end.read(usize::MAX);
                    }
                }
                if end.life == Life::Open && end.ending.is_some() {
                    end.shut_down(Shutdown::Both);
                }
                end.advance();
            }
            (!self.ends.iter().any(End::is_there)).then_some(())
        });
        for (reader, writer) in [(0, 1), (1, 0)] {
            let (name, reads_all) = (&self.name, reads_all[reader]);
            let (reader, writer) = (&self.ends[reader], &self.ends[writer]);
            assert!(writer.written.starts_with(&reader.read), "{name}: the bytes differ");
            if reads_all && writer.life == Life::Aborted {
                assert!(matches!(reader.ending, Some(Err(Stop::Failed(_)))), "{name}: no error");
            } else if reads_all {
                assert_eq!(reader.ending, Some(Ok(())), "{name}");
                assert_eq!(reader.read.len(), writer.written.len(), "{name}: bytes are lost");
            }
        }
        self.ends.iter().map(|end| end.read.len()).sum()
    }
}

/// More of them with `WINVERBS_TEST_SIZE=full`.
fn seeds(count: u64) -> std::ops::Range<u64> {
    0..count * if std::env::var("WINVERBS_TEST_SIZE").is_ok_and(|it| it == "full") { 30 } else { 1 }
}

#[test]
fn random_lengths_arrive_whole_in_both_directions() {
    let run = |seed| {
        let mut run = Run::new(seed);
        (0..3000).for_each(|_| run.step());
        run.finish()
    };
    assert!(seeds(40).map(run).sum::<usize>() > 1 << 20);
}

#[test]
fn a_close_at_any_step_loses_nothing_and_an_abort_is_never_taken_for_one() {
    const STEPS: usize = 60;
    for (seed, step) in seeds(4).flat_map(|seed| (0..STEPS).map(move |step| (seed, step))) {
        for (end, close) in [Close::Writing, Close::Whole, Close::Abort]
            .into_iter()
            .flat_map(|it| [(0, it), (1, it)])
        {
            let mut run = Run::new(seed);
            run.name += &format!(", {close:?} by end {end} at step {step}");
            (0..step).for_each(|_| run.step());
            run.close(end, close);
            (step..STEPS).for_each(|_| run.step());
            run.finish();
        }
    }
}

#[test]
fn closes_that_cross_both_end() {
    for seed in seeds(100) {
        let mut run = Run::new(seed);
        for end in 0..2 {
            (0..run.random.u8(..30)).for_each(|_| run.step());
            run.close(end, Close::Whole);
        }
        run.finish();
    }
}

#[test]
fn a_writer_fills_the_whole_buffer_of_a_reader_that_takes_nothing_and_then_waits() {
    let config =
        Config { receive_buffer: 70_000, send_depth: 64, receive_depth: 16, ..Config::DEFAULT };
    let world = World::new(1);
    let [mut writer, mut reader] = End::pair(&world, [config.fitted(); 2]);
    // One byte at a time, so that the count of messages wraps.
    loop {
        while writer.write(Source::new(&[7])).is_ok() {}
        reader.advance();
        if !world.tick() || writer.written.len() == 70_000 {
            break;
        }
    }
    world.run_for(Duration::from_secs(1));
    reader.advance();
    assert_eq!(
        (writer.write(Source::new(&[7])), writer.written.len()),
        (Err(Stop::WouldBlock), 70_000)
    );
    reader.read(35_000);
    world.run_until(|| writer.write(Source::new(&[7])).ok());
}
