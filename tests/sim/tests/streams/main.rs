//! The rsockets protocol: on the real transport under loss, against Linux's capture, and with a hostile
//! peer.

mod capture;
mod end;
mod hostile;
mod recorder;
mod traffic;
