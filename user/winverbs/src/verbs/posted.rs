//! Safe code cannot touch or free a posted buffer. The first example compiles, and each of the
//! others differs from a part of it only by that misuse.
//!
//! ```
//! # use winverbs::*;
//! fn post(qp: &QueuePair, srq: &SharedReceiveQueue, buffers: [Buffer; 5], remote: RemoteMemory) {
//!     let [sent, received, read, shared, written] = buffers;
//!     qp.post_send(SendWork::send(sent)).unwrap();
//!     qp.post_receive(ReceiveWork::new(received)).unwrap();
//!     qp.post_send(SendWork::read(read, remote)).unwrap();
//!     srq.post_receive(ReceiveWork::new(shared)).unwrap();
//!     qp.post_send(SendWork::write(written, remote)).unwrap();
//! }
//! ```
//! Changing a send:
//! ```compile_fail,E0382
//! # use winverbs::*;
//! fn post(qp: &QueuePair, mut sent: Buffer) {
//!     qp.post_send(SendWork::send(sent)).unwrap();
//!     sent.fill(0);
//! }
//! ```
//! Reading a receive:
//! ```compile_fail,E0382
//! # use winverbs::*;
//! fn post(qp: &QueuePair, received: Buffer) -> u8 {
//!     qp.post_receive(ReceiveWork::new(received)).unwrap();
//!     received[0]
//! }
//! ```
//! Freeing the target of a read:
//! ```compile_fail,E0382
//! # use winverbs::*;
//! fn post(qp: &QueuePair, read: Buffer, remote: RemoteMemory) {
//!     qp.post_send(SendWork::read(read, remote)).unwrap();
//!     drop(read);
//! }
//! ```
//! Keeping a view of a shared receive from before it was posted:
//! ```compile_fail,E0505
//! # use winverbs::*;
//! fn post(srq: &SharedReceiveQueue, shared: Buffer) -> u8 {
//!     let view = &shared[..];
//!     srq.post_receive(ReceiveWork::new(shared)).unwrap();
//!     view[0]
//! }
//! ```
//! Freeing a shared receive:
//! ```compile_fail,E0382
//! # use winverbs::*;
//! fn post(srq: &SharedReceiveQueue, shared: Buffer) {
//!     srq.post_receive(ReceiveWork::new(shared)).unwrap();
//!     drop(shared);
//! }
//! ```
//! Lending a buffer, which `mem::forget` could cut short, instead of giving it:
//! ```compile_fail,E0277
//! # use winverbs::*;
//! fn post(qp: &QueuePair, mut received: Buffer) {
//!     qp.post_receive(ReceiveWork::new(&mut received)).unwrap();
//! }
//! ```
//! Keeping a second owner:
//! ```compile_fail,E0599
//! # use winverbs::*;
//! fn post(qp: &QueuePair, written: Buffer, remote: RemoteMemory) {
//!     qp.post_send(SendWork::write(Buffer::clone(&written), remote)).unwrap();
//! }
//! ```
