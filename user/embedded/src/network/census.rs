//! Asking this user's other instances what they are doing.

use std::io::ErrorKind;
use std::time::{Duration, Instant};

use super::local;
use super::peers::Greeting;
use crate::sys::{self, Door, SharedMemory, Stream};

/// One that takes longer is stopped, or starved.
const PATIENCE: Duration = Duration::from_secs(2);

/// The answer of each instance that is not `own`, by slot; `None` if it has not answered in time.
pub(super) fn ask_all(own: u8) -> Vec<(u8, Option<Vec<u8>>)> {
    let ask = |slot| {
        let stream = Stream::connect(Door::Instance(slot)).ok().filter(Stream::is_own_user)?;
        stream.send_note(Greeting::Question.note(), None).ok().map(|()| (slot, stream))
    };
    let mut asked: Vec<_> = local::SLOTS.filter(|slot| *slot != own).filter_map(ask).collect();
    let (start, mut answers) = (Instant::now(), Vec::new());
    while let Some(left) = PATIENCE.checked_sub(start.elapsed()).filter(|_| !asked.is_empty()) {
        let streams: Vec<_> = asked.iter().map(|(_, stream)| stream.watched()).collect();
        sys::wait_for_any(&streams, Some(left));
        asked.retain(|(slot, stream)| match read_answer(stream) {
            Err(error) => error == ErrorKind::WouldBlock,
            Ok(answer) => {
                answers.push((*slot, Some(answer)));
                false
            }
        });
    }
    answers.extend(asked.iter().map(|(slot, _)| (*slot, None)));
    answers.sort();
    answers
}

fn read_answer(stream: &Stream) -> Result<Vec<u8>, ErrorKind> {
    let (note, ticket) = stream.receive_note().map_err(|error| error.kind())?;
    let (Some(Greeting::Answer { bytes }), Some(ticket)) = (Greeting::parse(note), ticket) else {
        return Err(ErrorKind::InvalidData);
    };
    let memory =
        SharedMemory::open(&ticket, (bytes as usize).max(1)).map_err(|error| error.kind())?;
    let mut answer = vec![0; bytes as usize];
    memory.span().copy_out(0, &mut answer).map_err(|_| ErrorKind::InvalidData)?;
    Ok(answer)
}
