//! The control messages that go with a datagram. Linux's `cmsghdr` and Windows's `WSACMSGHDR` are alike.

use winverbs_abi::IpFields;
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// A level and a type.
pub type Kind = [i32; 2];

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    length: usize,
    kind: Kind,
}

/// A message whose value fits 64 bits.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Message {
    header: Header,
    value: [u8; 8],
}

/// The messages of one send: its segment size, and three IP fields.
#[derive(Default)]
pub struct Messages {
    words: [usize; 4 * size_of::<Message>() / size_of::<usize>()],
    bytes: usize,
}

impl Messages {
    /// One that does not fit is left out.
    #[inline]
    pub fn push<T: IntoBytes + Immutable>(&mut self, kind: Kind, value: T) {
        let length = size_of::<Header>() + size_of::<T>();
        let mut message = Message { header: Header { length, kind }, value: [0; _] };
        let room = self.words.as_mut_bytes().get_mut(self.bytes..).unwrap_or_default();
        if value.write_to_prefix(&mut message.value).is_ok()
            && message.write_to_prefix(room).is_ok()
        {
            self.bytes += length.next_multiple_of(size_of::<usize>());
        }
    }

    #[inline]
    pub fn as_bytes(&self) -> &[u8] {
        self.words.as_bytes().get(..self.bytes).unwrap_or_default()
    }
}

/// The value of the first message of this kind.
#[inline]
pub fn find(mut control: &[u8], kind: Kind) -> Option<&[u8]> {
    loop {
        let (header, _) = Header::read_from_prefix(control).ok()?;
        let value = control.get(size_of::<Header>()..header.length)?;
        if header.kind == kind {
            return Some(value);
        }
        control = control.get(header.length.next_multiple_of(size_of::<usize>())..)?;
    }
}

/// The start of that value.
#[inline]
pub fn value<T: FromBytes>(control: &[u8], kind: Kind) -> Option<T> {
    T::read_from_prefix(find(control, kind)?).ok().map(|(value, _)| value)
}

/// A value of one byte, which systems give as a byte or as an `int`.
#[inline]
pub fn small_value(control: &[u8], kind: Kind) -> Option<u8> {
    value::<i32>(control, kind).map(|int| int as u8).or_else(|| value(control, kind))
}

/// How many of the [`IpFields`] a socket's sends can set. That shows only when the system refuses one,
/// so a socket starts with all, and steps down.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Settable {
    Nothing,
    /// On Windows ECN alone, and on Linux all but the flow label.
    Some,
    All,
}

impl Settable {
    pub fn from_code(code: u8) -> Self {
        [Self::Nothing, Self::Some].get(usize::from(code)).copied().unwrap_or(Self::All)
    }

    pub fn fewer(self) -> Option<Self> {
        (self as u8).checked_sub(1).map(Self::from_code)
    }
}

/// Windows's messages and options, for its kernel and for Winsock. It has none for the flow label.
pub mod windows {
    use super::{IpFields, Kind, Messages, Settable, small_value};

    /// The option that has ECN shown, and the message that shows or sets it.
    pub const ECN: i32 = 50;
    pub const RECEIVE_TRAFFIC_CLASS: i32 = 40;
    pub const RECEIVE_HOP_LIMIT: i32 = 21;

    /// Those of the traffic class, the hop limit and ECN.
    pub const fn kinds(is_ipv4: bool) -> [Kind; 3] {
        if is_ipv4 { [[0, 3], [0, 4], [0, ECN]] } else { [[41, 39], [41, 21], [41, ECN]] }
    }

    pub fn set(messages: &mut Messages, is_ipv4: bool, ip: IpFields, settable: Settable) {
        let [class, hops, ecn] = kinds(is_ipv4);
        let wanted = match settable {
            Settable::All if ip.traffic_class != ip.ecn() => {
                [(class, ip.traffic_class), (hops, ip.hop_limit)]
            }
            Settable::All => [(ecn, ip.ecn()), (hops, ip.hop_limit)],
            Settable::Some => [(ecn, ip.ecn()), (hops, 0)],
            Settable::Nothing => return,
        };
        for (kind, value) in wanted.into_iter().filter(|(_, value)| *value != 0) {
            messages.push(kind, i32::from(value));
        }
    }

    pub fn read(control: &[u8], is_ipv4: bool) -> IpFields {
        let [class, hops, ecn] = kinds(is_ipv4).map(|kind| small_value(control, kind));
        // Over IPv4 it may come under the option's own number.
        let hops = hops.or_else(|| small_value(control, [0, RECEIVE_HOP_LIMIT]));
        IpFields::new(class.unwrap_or(0) | ecn.unwrap_or(0), hops.unwrap_or(0), 0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_is_found_behind_another_and_never_past_the_end() {
        let mut messages = Messages::default();
        (1..=5).for_each(|kind| messages.push([17, kind], 100 * kind as u16));
        let (control, get) =
            (messages.as_bytes(), |control, kind| value::<u16>(control, [17, kind]));
        assert_eq!([1, 4, 5].map(|kind| get(control, kind)), [Some(100), Some(400), None]);
        assert_eq!(get(&control[..size_of::<Message>() + size_of::<Header>()], 2), None);
        assert_eq!(get(&[0; 64], 2), None);
    }

    #[test]
    fn windows_sets_what_it_can() {
        let set = |ip, settable| {
            let mut messages = Messages::default();
            windows::set(&mut messages, false, ip, settable);
            windows::read(messages.as_bytes(), false)
        };
        let ip = IpFields::new(0x6A, 9, 77);
        assert_eq!(set(ip, Settable::All), IpFields::new(0x6A, 9, 0));
        assert_eq!(set(ip, Settable::Some), IpFields::new(2, 0, 0));
        assert_eq!(set(ip, Settable::Nothing), IpFields::DEFAULT);
    }
}
