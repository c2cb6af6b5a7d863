//! Lends packets to DPDK's port, and takes them back when it is done with them.

use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicBool, Ordering};

use pinpool::packet::{Burst, Packet, PacketReserve};
use pinpool::{Error, ErrorKind};

use crate::registrar::{Dpdk, Iova, check};

/// `struct frame` of glue.c.
#[repr(C)]
struct Frame {
    data: *mut u8,
    iova: u64,
    id: u64,
    len: u16,
}

type Inspect = unsafe extern "C" fn(*mut c_void, *const u8, usize, u64);

unsafe extern "C" {
    fn glue_send(frames: *const Frame, count: u16) -> c_int;
    fn glue_receive(most: u16, inspect: Inspect, context: *mut c_void) -> u16;
    fn glue_finished(id: &mut u64) -> bool;
}

/// The one owner of the port's queues.
pub struct Port {
    packets: PacketReserve<Iova>,
    frames: Vec<Frame>,
}

impl Port {
    /// Only packets of this reserve may be sent.
    pub fn open(_: Dpdk, packets: PacketReserve<Iova>) -> Result<Self, Error> {
        static IS_OPEN: AtomicBool = AtomicBool::new(false);
        if IS_OPEN.swap(true, Ordering::Relaxed) {
            return Err(Error::new(ErrorKind::Busy, "the port has been opened already"));
        }
        Ok(Self { packets, frames: Vec::new() })
    }

    /// Sends every packet of `burst`, with no copy. After an error they are all free again.
    pub fn send(&mut self, burst: &mut Burst<Iova>) -> Result<(), Error> {
        self.frames.clear();
        self.frames.extend(burst.drain().map(|mut packet| Frame {
            data: packet.as_mut_ptr(),
            iova: packet.keys().0 + packet.segment_offset() as u64,
            len: packet.len().try_into().expect("an mbuf holds less than 64 KiB"),
            id: packet.into_id(),
        }));
        // SAFETY: the queues are this value's alone, and an id keeps its packet's bytes as they are.
        let code = unsafe { glue_send(self.frames.as_ptr(), self.frames.len() as u16) };
        if code != 0 {
            self.frames.iter().for_each(|frame| drop(self.packets.from_id(frame.id)));
        }
        check("cannot send a burst", code)
    }

    /// Shows `inspect` the bytes and the device address of up to `most` frames, and says how many.
    pub fn receive<F: FnMut(&[u8], u64)>(&mut self, most: u16, mut inspect: F) -> usize {
        unsafe extern "C" fn call<F: FnMut(&[u8], u64)>(
            it: *mut c_void,
            data: *const u8,
            len: usize,
            iova: u64,
        ) {
            // SAFETY: `it` is the closure below, and the mbuf is not freed until this returns.
            unsafe { (*it.cast::<F>())(std::slice::from_raw_parts(data, len), iova) }
        }
        // SAFETY: the queues are this value's alone, and the closure outlives the call.
        unsafe { glue_receive(most, call::<F>, (&raw mut inspect).cast()) }.into()
    }

    /// A packet that DPDK is done with, if there is one.
    pub fn finished(&mut self) -> Result<Option<Packet<Iova>>, Error> {
        let mut id = 0;
        // SAFETY: the list of finished ids is this value's alone.
        unsafe { glue_finished(&mut id) }.then(|| self.packets.from_id(id)).transpose()
    }
}
