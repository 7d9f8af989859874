//! Choices drawn from bytes. Zeros, and bytes that have run out, give the honest choice.

use std::time::Duration;

use arbitrary::{Arbitrary, Unstructured};

/// The action that is followed by a [`blob`](Input::blob) to send as it is.
pub(crate) const VERBATIM: u8 = 0;
/// The choices that set a stage come first, and take this many bytes.
const SETTING_BYTES: usize = 24;
const MAX_ACTIONS: usize = 300;

pub(crate) struct Input<'a> {
    bytes: Unstructured<'a>,
    actions: usize,
}

impl<'a> Input<'a> {
    /// The choices for the stage, and those for what happens on it.
    pub(crate) fn split(data: &'a [u8]) -> (Self, Self) {
        let (setting, actions) = data.split_at(data.len().min(SETTING_BYTES));
        let new = |bytes| Self { bytes: Unstructured::new(bytes), actions: 0 };
        (new(setting), new(actions))
    }

    pub(crate) fn honest() -> Self {
        Self::split(&[]).1
    }

    pub(crate) fn action(&mut self) -> Option<u8> {
        self.actions += 1;
        (!self.bytes.is_empty() && self.actions <= MAX_ACTIONS).then(|| self.any())
    }

    pub(crate) fn any<T: Arbitrary<'a>>(&mut self) -> T {
        self.bytes.arbitrary().unwrap()
    }

    pub(crate) fn below(&mut self, end: usize) -> usize {
        self.bytes.int_in_range(0..=end.saturating_sub(1)).unwrap()
    }

    pub(crate) fn one_in(&mut self, times: usize) -> bool {
        self.below(times) == times - 1
    }

    pub(crate) fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    /// One of the last few.
    pub(crate) fn recent<'b, T>(&mut self, all: &'b [T]) -> Option<&'b T> {
        all.iter().rev().nth(self.pick(&[0, 0, 0, 0, 1, 1, 2, 3, 4, 6]) % all.len().max(1))
    }

    /// Usually `honest`; else a neighbour of it, an edge of an integer type, or anything.
    pub(crate) fn near(&mut self, honest: impl Into<u64>) -> u64 {
        let honest = honest.into();
        match self.any::<u8>() {
            0..240 => honest,
            240..248 => honest.wrapping_add_signed(self.pick(&[1, -1, 2, -2, 8, -8, 64, -64])),
            248..253 => self.edge(),
            _ => self.any(),
        }
    }

    pub(crate) fn edge(&mut self) -> u64 {
        let power = 1_u64.unbounded_shl(self.below(65) as u32);
        power.wrapping_add_signed(self.pick(&[0, -1, 1, -8]))
    }

    pub(crate) fn blob(&mut self) -> &'a [u8] {
        let length = usize::from(self.any::<u16>()) % 4400;
        self.bytes.bytes(length.min(self.bytes.len())).unwrap()
    }

    /// Now and then changes a few of the first `within` bytes, or the length.
    pub(crate) fn damage(&mut self, bytes: &mut Vec<u8>, within: usize) {
        while self.one_in(10) {
            match self.below(within.min(bytes.len()) + 4).checked_sub(4) {
                Some(index) => bytes[index] = self.any(),
                None => bytes.resize(self.below(bytes.len() + 16), 0),
            }
        }
    }

    /// From one packet's flight up to `longest`.
    pub(crate) fn pause(&mut self, longest: Duration) -> Duration {
        let micros = self.pick(&[30, 30, 300, 3000, 30_000, 150_000, 5_000_000, 80_000_000]);
        Duration::from_micros(micros).min(longest)
    }
}

/// Inputs that send a capture's packets on the default stage, a few in each.
pub fn replay(packets: &[Vec<u8>]) -> Vec<Vec<u8>> {
    let action =
        |packet: &Vec<u8>| [&[VERBATIM][..], &(packet.len() as u16).to_le_bytes(), packet].concat();
    let input =
        |few: &[_]| [0; SETTING_BYTES].into_iter().chain(few.iter().flat_map(action)).collect();
    packets.chunks(3).map(input).collect()
}
