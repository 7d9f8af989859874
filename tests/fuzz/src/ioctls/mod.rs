//! Every ioctl in the ABI's table, with any contents and buffer sizes, from two programs on one node.
//!
//! A wrong size is refused, an output stays within its buffer, and only pinned memory changes.

mod likely;

use std::time::Duration;

use winverbs_abi::ring::{HEADER_BYTES, Segment, SendEntry};
use winverbs_abi::{self as abi, Handle, Ioctl, Status};
use winverbs_sim::{Client, Node, World};
use zerocopy::{FromBytes, IntoBytes};

use crate::heap;
use crate::input::Input;
use crate::memory::Part;
use crate::peer::{FLIGHT, Observer};
use crate::program::{PIN, Program, pin_in};

const MEMORY_BYTES: usize = 32 << 10;
/// Each ring lies in a slot of its own, unless it is asked not to.
const SLOT_BYTES: usize = 1536;
const SLOTS: usize = 16;
const UNWRITTEN: u8 = 0xEE;

struct Entry {
    code: u32,
    input_bytes: usize,
    output_bytes: usize,
    output_name: &'static str,
}

macro_rules! table {
    ($($_kind:ident { $($_number:literal $input:ident -> $output:ident,)* })*) => {
        const TABLE: &[Entry] = &[$($(Entry {
            code: abi::$input::CODE,
            input_bytes: size_of::<abi::$input>(),
            output_bytes: size_of::<<abi::$input as Ioctl>::Output>(),
            output_name: stringify!($output),
        },)*)*];
    };
}

abi::with_ioctls!(table);

struct Caller {
    program: Program,
    /// The only memory that may be pinned for writing, and that which may only be read.
    writable: Part,
    readable: Part,
    /// The code and the output of each ioctl that has made something, which its first word names.
    made: Vec<(u32, Vec<u8>)>,
    next_slot: usize,
    /// The codes of the ioctls that have succeeded.
    served: Vec<u32>,
}

pub fn run(data: &[u8]) {
    heap::assert_leaves_nothing(|| play(data).0);
}

/// The codes in the table that no input has made succeed.
pub fn never_served(inputs: impl Iterator<Item = Vec<u8>>) -> Vec<u32> {
    let mut codes: Vec<_> = TABLE.iter().map(|entry| entry.code).collect();
    for (_, served) in inputs.map(|input| play(&input)) {
        codes.retain(|code| !served.contains(code));
    }
    codes
}

fn play(data: &[u8]) -> (Node, Vec<u32>) {
    let (mut setting, mut input) = Input::split(data);
    let world = World::new(1);
    let node = world.add_node();
    // Any of the programs' memory may be made a region and sent, so none of it is secret.
    let observer = Observer::new(&world, &[crate::memory::SECRET; 2]);
    let mut callers = [true, false].map(|is_privileged| {
        let client = Client::silent(&node, is_privileged);
        assert_eq!(client.call(abi::EndpointCreate::default()), Err(Status::REVISION_MISMATCH));
        client.call(abi::Hello { version: abi::VERSION, ..<_>::default() }).unwrap();
        Caller::new(Program::of(client, MEMORY_BYTES))
    });
    let steps = setting.below(2 * likely::STORY.len()).min(likely::STORY.len());
    callers[0].retell(&likely::STORY[..steps], &world);
    heap::maybe_run_short(&mut setting);
    while let Some(action) = input.action() {
        let caller = &mut callers[usize::from(action >> 5 == 7)];
        match action % 32 {
            0..26 => caller.issue(&TABLE[input.below(TABLE.len())], &mut input),
            26 if input.one_in(4) => caller.look_itself_up(&world),
            26 | 27 => caller.post(&mut input),
            28 => caller.program.cancel_a_call(&mut input),
            29 => world.run_for(input.pause(Duration::from_millis(150))),
            30 => world.hold_workers(input.one_in(2)),
            _ => match input.below(32) {
                28 => caller.program.client.close(),
                29 => node.remove_interface(),
                30 => node.set_interface(input.pick(&[1500, 300]), &[node.ipv6]),
                31 => node.set_interface(9000, &[node.ipv4, node.ipv6]),
                _ => world.run_for(FLIGHT),
            },
        }
        observer.take();
    }
    let mut served = Vec::new();
    for Caller { program, served: immediate, .. } in &callers {
        let is_served = |status| [Status::SUCCESS, Status::PENDING].contains(&status);
        served.extend(
            program.calls.iter().filter(|call| is_served(call.1.status())).map(|call| call.0),
        );
        served.extend(immediate);
        program.close();
    }
    observer.assert_comes_to_rest();
    (node, served)
}

impl Caller {
    fn new(mut program: Program) -> Self {
        let (writable, readable) =
            (program.memory.carve(SLOTS * SLOT_BYTES), program.memory.carve(4000));
        program.memory.freeze(readable);
        program.calls[0].1.cancel();
        let (address, length) =
            (program.memory.address() + writable.offset as u64, writable.length as u64);
        program.start(abi::PinPages { pin: PIN, address, length, writable: 1, ..<_>::default() });
        let made = [(abi::DeviceOpen::CODE, program.device), (abi::PdCreate::CODE, program.pd)];
        let made = made.map(|(code, handle)| (code, handle.as_bytes().to_vec())).to_vec();
        Self { program, writable, readable, made, next_slot: 0, served: Vec::new() }
    }

    fn retell(&mut self, story: &[u32], world: &World) {
        for code in story {
            self.issue(
                TABLE.iter().find(|entry| entry.code == *code).unwrap(),
                &mut Input::honest(),
            );
            world.run_for(FLIGHT);
        }
    }

    /// Leaves a lookup to be answered, which takes more steps in a row than chance would find.
    fn look_itself_up(&mut self, world: &World) {
        let listen = [abi::EndpointBind::CODE, abi::EndpointListen::CODE];
        for story in [listen, [abi::EndpointResolve::CODE, abi::EndpointLookup::CODE]] {
            self.retell(&[abi::EndpointCreate::CODE], world);
            let endpoint = self.handle::<abi::EndpointCreate>(&mut Input::honest());
            let configure = abi::EndpointConfigure { endpoint, is_datagram: 1, ..<_>::default() };
            let _ = self.program.client.call(configure);
            self.retell(&story, world);
        }
        self.retell(&[abi::EndpointCreate::CODE, abi::EndpointGetRequest::CODE], world);
    }

    fn issue(&mut self, entry: &Entry, input: &mut Input<'_>) {
        let mut bytes = self.likely(entry.code, input).unwrap_or_else(|| {
            let mut bytes = self.any_handle(input).as_bytes().to_vec();
            bytes.resize(entry.input_bytes, 0);
            bytes
        });
        while input.one_in(4) && !bytes.is_empty() {
            self.replace_a_field(&mut bytes, input);
        }
        let size =
            |honest: usize, input: &mut Input<'_>| input.near(honest as u64) as usize % 70_000;
        bytes.resize(size(entry.input_bytes, input), 0);
        let room = size(entry.output_bytes + input.pick(&[0, 0, 24, 4096]), input);
        let code = if input.one_in(64) { input.any() } else { entry.code };
        self.confine_pin(code, &mut bytes);
        let is_misfit =
            code == entry.code && (bytes.len() != entry.input_bytes || room < entry.output_bytes);

        if abi::pends(code) != input.one_in(64) {
            self.program.start_bytes(code, &bytes, room);
            let status = self.program.calls.last().unwrap().1.status();
            return assert!(!is_misfit || ![Status::SUCCESS, Status::PENDING].contains(&status));
        }
        let mut output = vec![UNWRITTEN; room];
        match self.program.client.call_bytes(code, &bytes, &mut output) {
            Ok(length) => {
                assert!(!is_misfit, "ioctl {code:#x} took {} and {room} bytes", bytes.len());
                assert!(output[length..] == vec![UNWRITTEN; room - length]);
                self.served.push(code);
                let names = ["Created", "Registered", "Bound"];
                if code == entry.code && names.iter().any(|name| entry.output_name.ends_with(name))
                {
                    self.made.push((code, output[..length].to_vec()));
                }
            }
            Err(status) => {
                let is_no_error = [Status::SUCCESS, Status::PENDING, Status::INTERNAL_ERROR];
                assert!(!is_no_error.contains(&status), "ioctl {code:#x} failed with {status:?}");
            }
        }
    }

    fn any_handle(&self, input: &mut Input<'_>) -> Handle {
        Handle::read_from_prefix(&self.made[input.below(self.made.len())].1).unwrap().0
    }

    fn replace_a_field(&self, bytes: &mut [u8], input: &mut Input<'_>) {
        let width = input.pick(&[8, 4, 2, 1]);
        let offset = input.below(bytes.len().min(128).div_ceil(width)) * width;
        let value = match input.below(4) {
            0 => self.any_handle(input).0,
            1 => input.below(34) as u64,
            2 => input.edge(),
            _ => input.any(),
        };
        bytes[offset..]
            .iter_mut()
            .zip(&value.to_le_bytes()[..width])
            .for_each(|(to, from)| *to = *from);
    }

    /// The simulated host would pin any memory of this process, the driver's included.
    fn confine_pin(&self, code: u32, bytes: &mut [u8]) {
        let Some(mut pin) = pin_in(code, bytes) else { return };
        if pin.address.checked_add(pin.length).is_some() {
            let part = if pin.writable == 0 { self.readable } else { self.writable };
            let skipped = pin.address.min(part.length as u64);
            pin.address = self.program.memory.address() + part.offset as u64 + skipped;
            pin.length = pin.length.min(part.length as u64 - skipped);
            bytes.copy_from_slice(pin.as_bytes());
        }
    }

    /// Adds an entry to whatever ring lies in a slot. It makes sense as a send and as a receive.
    fn post(&mut self, input: &mut Input<'_>) {
        let region = self.output::<abi::MrRegister>(input);
        let segment =
            Segment { address: 0, length: input.near(300_u32) as u32, key: region.local_key };
        let entry = SendEntry {
            remote_address: 1,
            remote_key: region.remote_key,
            count: 1,
            opcode: input.below(10) as u8,
            flags: 2,
            ..SendEntry::default()
        };
        let slot = self.writable.offset + SLOT_BYTES * input.below(self.next_slot.min(SLOTS));
        let memory = self.program.memory.span();
        let index: u32 = memory.read(slot).unwrap();
        let start = slot + HEADER_BYTES + 64 * (index as usize % 4);
        memory.copy_in(start, &[entry.as_bytes(), segment.as_bytes()].concat()).unwrap();
        memory.write(slot, &index.wrapping_add(1)).unwrap();
        let _ =
            self.program.client.call(abi::QpDoorbell { qp: self.handle::<abi::QpCreate>(input) });
    }
}
