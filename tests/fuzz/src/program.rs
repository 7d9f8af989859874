//! A program on a node: its provider, its memory, and the requests that it has made.

use std::sync::Arc;

use winverbs_abi::ring::{Segment, Shape};
use winverbs_abi::{
    Access, Handle, Immediate, Ioctl, MrRegister, PdCreate, Pended, PinPages, RingPlace, Status,
};
use winverbs_sim::{Call, Client, Node};

use crate::input::Input;
use crate::memory::{Memory, Part};

/// The pin over all of a program's memory.
pub(crate) const PIN: u64 = 1;

pub(crate) struct Program {
    pub(crate) client: Arc<Client>,
    pub(crate) memory: Arc<Memory>,
    pub(crate) device: Handle,
    pub(crate) pd: Handle,
    /// With their codes. The first is the pin.
    pub(crate) calls: Vec<(u32, Call<()>)>,
}

/// Addressed by its offset in the program's memory, so that an overrun would land in a guard.
#[derive(Clone, Copy)]
pub(crate) struct Region {
    pub(crate) handle: Handle,
    pub(crate) key: u32,
    pub(crate) part: Part,
}

impl Program {
    pub(crate) fn new(node: &Node, memory_bytes: usize) -> Self {
        Self::of(Client::new(node), memory_bytes)
    }

    pub(crate) fn of(client: Client, memory_bytes: usize) -> Self {
        let (device, memory) = (client.open_device(), Arc::new(Memory::new(memory_bytes)));
        let (address, length) = (memory.address(), memory_bytes as u64);
        let pd = client.create(PdCreate { device });
        let mut program = Self { client: Arc::new(client), memory, device, pd, calls: Vec::new() };
        program.start(PinPages { pin: PIN, address, length, writable: 1, ..<_>::default() });
        program
    }

    pub(crate) fn start<I: Pended>(&mut self, input: I) {
        self.start_bytes(I::CODE, input.as_bytes(), size_of::<I::Output>());
    }

    pub(crate) fn start_bytes(&mut self, code: u32, input: &[u8], output_bytes: usize) {
        if let Some(pin) = pin_in(code, input) {
            let room = self.memory.span().length() as u64;
            let start = pin.address.checked_sub(self.memory.address());
            let end = start.and_then(|start| start.checked_add(pin.length));
            let wraps = pin.address.checked_add(pin.length).is_none();
            assert!(wraps || end.is_some_and(|end| end <= room), "{pin:?} is not our memory");
        }
        // SAFETY: a pin that can succeed is over `self.memory`, which outlives the provider.
        self.calls.push((code, unsafe { self.client.start_bytes(code, input, output_bytes) }));
    }

    /// A call whose result does not matter.
    pub(crate) fn attempt(&self, input: impl Immediate) {
        let _ = self.client.call(input);
    }

    pub(crate) fn cancel_a_call(&self, input: &mut Input<'_>) {
        input.recent(&self.calls[1..]).inspect(|(_, call)| call.cancel());
    }

    pub(crate) fn register(&self, pd: Handle, length: usize, access: Access) -> Region {
        let part = self.memory.carve(length);
        let (offset, length, access) = (part.offset as u64, length as u64, access.bits());
        let register =
            MrRegister { pd, pin: PIN, offset, length, address: offset, access, ..<_>::default() };
        let registered = self.client.call(register).unwrap();
        Region { handle: registered.handle, key: registered.remote_key, part }
    }

    pub(crate) fn place_ring(&self, shape: Shape) -> RingPlace {
        let offset = self.memory.carve(shape.bytes() as usize).offset as u64;
        RingPlace { pin: PIN, offset, entries: shape.entries, entry_bytes: shape.entry_bytes }
    }

    /// Closes the provider. Nothing may be pending then, and its memory is the program's again.
    pub(crate) fn close(&self) {
        self.client.close();
        for (code, call) in &self.calls {
            assert_ne!(call.status(), Status::PENDING, "ioctl {code:#x} outlives its provider");
        }
        self.memory.freeze(Part { offset: 0, length: self.memory.span().length() });
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        self.client.close();
        if !std::thread::panicking() {
            self.memory.assert_intact();
        }
    }
}

pub(crate) fn pin_in(code: u32, input: &[u8]) -> Option<PinPages> {
    zerocopy::TryFromBytes::try_read_from_bytes(input).ok().filter(|_| code == PinPages::CODE)
}

impl Region {
    /// Usually within the region, and often up to its very end.
    pub(crate) fn range(&self, input: &mut Input<'_>, length: usize) -> Segment {
        let room = self.part.length.saturating_sub(length);
        let start = self.part.offset + input.pick(&[0, room, room, room / 16 * 8]);
        Segment {
            address: input.near(start as u64),
            length: input.near(length as u64) as u32,
            key: input.near(self.key) as u32,
        }
    }
}
