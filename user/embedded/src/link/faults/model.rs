//! What can go wrong with a packet, and how often. The simulator uses this model too.

use std::collections::HashSet;
use std::str::FromStr;
use std::time::Duration;

use winverbs_framework::network::AddressHeader;
use winverbs_roce::wire::{Headers, Transport};

const MAX_DELAY: Duration = Duration::from_secs(10);
/// A packet that is out of order comes up to this much later.
const MAX_LAG_MICROSECONDS: u64 = 5000;

/// The rates are chances for each packet, from 0 to 1.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Plan {
    pub seed: u64,
    pub loss: f64,
    pub duplicate: f64,
    pub corrupt: f64,
    pub reorder: f64,
    /// That a reliable connection's packet is the first of all to its queue pair that are lost.
    pub breakage: f64,
    pub delay: Duration,
}

/// What happens to one packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mishap {
    Lost,
    Duplicated,
    /// This bit flips, counted modulo the length.
    Corrupted(usize),
    /// By this much more than the plan's delay.
    Late(Duration),
}

pub struct Dice {
    plan: Plan,
    random: fastrand::Rng,
    broken: HashSet<u32>,
}

impl Plan {
    pub fn does_anything(&self) -> bool {
        *self != Self { seed: self.seed, ..Self::default() }
    }

    /// The error names the setting at fault.
    pub fn check(&self) -> Result<(), String> {
        let mut plan = *self;
        if let Some((name, rate)) =
            plan.rates().into_iter().find(|(_, rate)| !(0.0..=1.0).contains(*rate))
        {
            return Err(format!("{name} is {}%; it must be from 0% to 100%", *rate * 100.0));
        }
        match self.delay {
            delay if delay > MAX_DELAY => {
                Err(format!("delay is {delay:?}; the limit is {MAX_DELAY:?}"))
            }
            _ => Ok(()),
        }
    }

    fn rates(&mut self) -> [(&'static str, &mut f64); 5] {
        [
            ("loss", &mut self.loss),
            ("duplicate", &mut self.duplicate),
            ("corrupt", &mut self.corrupt),
            ("reorder", &mut self.reorder),
            ("break", &mut self.breakage),
        ]
    }

    fn set(&mut self, name: &str, value: &str) -> Result<(), String> {
        let wrong = |wanted| format!("{name} is {value:?}; it must be {wanted}");
        match name {
            "seed" => self.seed = value.parse().map_err(|_| wrong("a whole number"))?,
            "delay" => self.delay = duration(value).ok_or_else(|| wrong("a time such as 2ms"))?,
            _ => {
                let known = "seed, loss, duplicate, corrupt, reorder, break and delay";
                let rate = self.rates().into_iter().find(|(known, _)| *known == name);
                let (_, rate) = rate.ok_or(format!("{name:?} is unknown; there are {known}"))?;
                let percent = value.strip_suffix('%').and_then(number);
                *rate = percent.ok_or_else(|| wrong("a percentage such as 0.5%"))? / 100.0;
            }
        }
        Ok(())
    }
}

fn number(text: &str) -> Option<f64> {
    text.trim().parse().ok()
}

fn duration(text: &str) -> Option<Duration> {
    let units = [("us", 1e-6), ("µs", 1e-6), ("ms", 1e-3), ("s", 1.0)];
    let seconds =
        units.iter().find_map(|(unit, scale)| Some(number(text.strip_suffix(unit)?)? * scale));
    Duration::try_from_secs_f64(seconds?).ok()
}

/// As in `seed=7,loss=1%,delay=2ms`.
impl FromStr for Plan {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (mut plan, mut seen) = (Self::default(), HashSet::new());
        for setting in text.split(',').map(str::trim).filter(|setting| !setting.is_empty()) {
            let (name, value) =
                setting.split_once('=').ok_or(format!("{setting:?} is not NAME=VALUE"))?;
            plan.set(name.trim(), value.trim())?;
            if !seen.insert(name.trim()) {
                return Err(format!("{} is given twice", name.trim()));
            }
        }
        plan.check().map(|()| plan)
    }
}

impl Dice {
    pub fn new(plan: Plan) -> Self {
        Self { plan, random: fastrand::Rng::with_seed(plan.seed), broken: HashSet::new() }
    }

    pub fn delay(&self) -> Duration {
        self.plan.delay
    }

    pub fn has_broken(&self, qp: u32) -> bool {
        self.broken.contains(&qp)
    }

    pub fn throw(&mut self, datagram: &[u8]) -> Option<Mishap> {
        let Self { plan, random, broken } = self;
        let packet = AddressHeader::open(datagram).map_or(datagram, |(_, packet)| packet);
        if let Ok((Headers { opcode, destination_qp, .. }, ..)) = Headers::parse(packet)
            && opcode.transport == Transport::Reliable
            && (broken.contains(&destination_qp) || random.f64() < plan.breakage)
        {
            broken.insert(destination_qp);
            return Some(Mishap::Lost);
        }
        Some(match () {
            () if random.f64() < plan.loss => Mishap::Lost,
            () if random.f64() < plan.corrupt => Mishap::Corrupted(random.u32(..) as usize),
            () if random.f64() < plan.duplicate => Mishap::Duplicated,
            () if random.f64() < plan.reorder => {
                Mishap::Late(Duration::from_micros(random.u64(1..=MAX_LAG_MICROSECONDS)))
            }
            () => return None,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_setting_is_read_whatever_its_spacing() {
        let plan = " seed = 7, loss=50 %,break=0%,delay=1.5ms, ".parse();
        let delay = Duration::from_micros(1500);
        assert_eq!(plan, Ok(Plan { seed: 7, loss: 0.5, delay, ..Plan::default() }));
    }

    #[test]
    fn a_bad_setting_is_named_and_quoted_as_text() {
        let cases = [
            ("loss=1", r#"loss is "1"; it must be a percentage such as 0.5%"#),
            ("loss=101%", "loss is 101%; it must be from 0% to 100%"),
            ("reorder=NaN%", "reorder is NaN%; it must be from 0% to 100%"),
            ("delay=5", r#"delay is "5"; it must be a time such as 2ms"#),
            ("delay=-1s", r#"delay is "-1s"; it must be a time such as 2ms"#),
            ("delay=11s", "delay is 11s; the limit is 10s"),
            ("seed=1,seed=2", "seed is given twice"),
            ("loss", r#""loss" is not NAME=VALUE"#),
            ("\x1b[2J=1%", r#""\u{1b}[2J" is unknown"#),
        ];
        for (text, expected) in cases {
            let error = text.parse::<Plan>().unwrap_err();
            assert!(error.starts_with(expected), "{error}");
        }
    }

    #[test]
    fn a_seed_decides_every_throw_and_the_rate_is_kept() {
        let throws = |seed| {
            let mut dice = Dice::new(Plan { seed, loss: 0.1, ..Plan::default() });
            (0..10_000).map(|_| dice.throw(&[])).collect::<Vec<_>>()
        };
        assert!(throws(1) == throws(1) && throws(1) != throws(2));
        assert!((900..1100).contains(&throws(1).iter().flatten().count()));
    }
}
