//! A reliable queue pair in raw verbs, for the examples and tests.
//!
//! pinpool provides the memory and leaves queue pairs to whichever binding a program uses. This
//! crate stands in for that binding.
#![allow(missing_docs)]
#![allow(clippy::missing_safety_doc, reason = "`QueuePair` states the one contract")]

use std::ffi::{CStr, c_int};
use std::io::{self, Read, Write};
use std::time::{Duration, Instant};
use std::{mem, process, ptr, thread};

use pinpool_ibverbs::sys::{ibv_qp_attr_mask as Mask, *};
use pinpool_ibverbs::{Domain, Remote, Sge};

/// How many work requests may be outstanding in each direction.
pub const DEPTH: u32 = 64;
const PORT: u8 = 1;
const PATIENCE: Duration = Duration::from_secs(60);

/// What the other end needs to connect: GID, number, LID and MTU.
pub type Address = [u8; 23];

/// A work request that succeeded.
#[derive(Clone, Copy, Debug)]
pub struct Completion {
    pub id: u64,
    /// The length of a received message.
    pub len: usize,
}

/// A queue pair on port 1, with one completion queue for both directions.
///
/// Posting is unsafe: the device uses the memory until the request completes or the pair is dropped.
#[derive(Debug)]
pub struct QueuePair {
    qp: *mut ibv_qp,
    cq: *mut ibv_cq,
    address: Address,
    gid_index: u8,
    pid: u32,
    _domain: Domain,
}

// SAFETY: libibverbs is thread-safe.
unsafe impl Send for QueuePair {}

fn check(what: &str, code: c_int) -> io::Result<()> {
    match code {
        0 => Ok(()),
        _ => Err(io::Error::other(format!("{what}: {}", io::Error::from_raw_os_error(code)))),
    }
}

fn made<T>(what: &str, object: *mut T) -> io::Result<*mut T> {
    if object.is_null() {
        return Err(io::Error::other(format!("{what}: {}", io::Error::last_os_error())));
    }
    Ok(object)
}

impl QueuePair {
    /// A pair that uses the port's last IPv4 GID, which on RoCE is the routable v2 one, or else
    /// its first GID.
    pub fn new(domain: &Domain) -> io::Result<Self> {
        Self::with_gid(domain, None)
    }

    pub fn with_gid(domain: &Domain, gid_index: Option<u8>) -> io::Result<Self> {
        let context = domain.raw_context().cast::<ibv_context>();
        // SAFETY: the domain is live, and zero is the default of each of these C structures.
        unsafe {
            let mut port: ibv_port_attr = mem::zeroed();
            check("query the port", ibv_query_port(context, PORT, (&raw mut port).cast()))?;
            let gid = |index: u8| {
                let mut gid = ibv_gid { raw: [0; 16] };
                ibv_query_gid(context, PORT, index.into(), &mut gid);
                gid.raw
            };
            let is_ipv4 =
                |&index: &u8| std::net::Ipv6Addr::from(gid(index)).to_ipv4_mapped().is_some();
            let indices = 0..port.gid_tbl_len.min(32) as u8;
            let gid_index = gid_index.or_else(|| indices.rev().find(is_ipv4)).unwrap_or(0);

            let cq =
                ibv_create_cq(context, 2 * DEPTH as c_int, ptr::null_mut(), ptr::null_mut(), 0);
            let cq = made("create a completion queue", cq)?;
            let mut this = Self {
                qp: ptr::null_mut(),
                cq,
                address: [0; _],
                gid_index,
                pid: process::id(),
                _domain: domain.clone(),
            };
            let mut init: ibv_qp_init_attr = mem::zeroed();
            (init.send_cq, init.recv_cq, init.sq_sig_all) = (cq, cq, 1);
            init.qp_type = ibv_qp_type::IBV_QPT_RC;
            (init.cap.max_send_wr, init.cap.max_recv_wr) = (DEPTH, DEPTH);
            (init.cap.max_send_sge, init.cap.max_recv_sge) = (1, 1);
            this.qp =
                made("create a queue pair", ibv_create_qp(domain.as_raw().cast(), &mut init))?;

            this.address[..16].copy_from_slice(&gid(gid_index));
            this.address[16..20].copy_from_slice(&(*this.qp).qp_num.to_be_bytes());
            this.address[20..22].copy_from_slice(&port.lid.to_be_bytes());
            this.address[22] = port.active_mtu as u8;

            let mask = Mask::IBV_QP_PKEY_INDEX | Mask::IBV_QP_PORT | Mask::IBV_QP_ACCESS_FLAGS;
            this.advance(ibv_qp_state::IBV_QPS_INIT, mask, |attr| {
                attr.port_num = PORT;
                attr.qp_access_flags = ibv_access_flags::IBV_ACCESS_REMOTE_WRITE.0
                    | ibv_access_flags::IBV_ACCESS_REMOTE_READ.0;
            })?;
            Ok(this)
        }
    }

    /// Two pairs in this process, connected to each other.
    pub fn connected(first: &Domain, second: &Domain) -> io::Result<(Self, Self)> {
        let (first, second) = (Self::new(first)?, Self::new(second)?);
        first.connect(&second.address)?;
        second.connect(&first.address)?;
        Ok((first, second))
    }

    /// Connects to the pair at the other end of `stream`, and returns once both are ready.
    pub fn handshake(&self, stream: &mut (impl Read + Write)) -> io::Result<()> {
        let mut peer: Address = [0; _];
        stream.write_all(&self.address)?;
        stream.read_exact(&mut peer)?;
        self.connect(&peer)?;
        stream.write_all(&[0])?;
        stream.read_exact(&mut [0])
    }

    fn connect(&self, peer: &Address) -> io::Result<()> {
        let [gid @ .., q0, q1, q2, q3, l0, l1, mtu] = *peer;
        let mask = Mask::IBV_QP_AV | Mask::IBV_QP_PATH_MTU | Mask::IBV_QP_DEST_QPN;
        let mask = mask | Mask::IBV_QP_RQ_PSN | Mask::IBV_QP_MAX_DEST_RD_ATOMIC;
        self.advance(ibv_qp_state::IBV_QPS_RTR, mask | Mask::IBV_QP_MIN_RNR_TIMER, |attr| {
            attr.path_mtu = mtu.min(self.address[22]).into();
            attr.dest_qp_num = u32::from_be_bytes([q0, q1, q2, q3]);
            (attr.max_dest_rd_atomic, attr.min_rnr_timer) = (1, 12);
            let route = &mut attr.ah_attr;
            (route.dlid, route.port_num, route.is_global) = (u16::from_be_bytes([l0, l1]), PORT, 1);
            route.grh.dgid = ibv_gid { raw: gid };
            (route.grh.sgid_index, route.grh.hop_limit) = (self.gid_index, 64);
        })?;
        let mask = Mask::IBV_QP_TIMEOUT | Mask::IBV_QP_RETRY_CNT | Mask::IBV_QP_RNR_RETRY;
        let mask = mask | Mask::IBV_QP_SQ_PSN | Mask::IBV_QP_MAX_QP_RD_ATOMIC;
        self.advance(ibv_qp_state::IBV_QPS_RTS, mask, |attr| {
            (attr.timeout, attr.retry_cnt, attr.rnr_retry, attr.max_rd_atomic) = (18, 7, 7, 1);
        })
    }

    fn advance(
        &self,
        state: u32,
        mask: Mask,
        set: impl FnOnce(&mut ibv_qp_attr),
    ) -> io::Result<()> {
        // SAFETY: the pair is live, and zero is the default of every attribute.
        unsafe {
            let mut attr: ibv_qp_attr = mem::zeroed();
            attr.qp_state = state;
            set(&mut attr);
            let mask = (mask | Mask::IBV_QP_STATE).0 as c_int;
            check("connect the queue pair", ibv_modify_qp(self.qp, &mut attr, mask))
        }
    }

    unsafe fn post(
        &self,
        id: u64,
        opcode: u32,
        mut local: Sge,
        remote: Option<&Remote>,
    ) -> io::Result<()> {
        // SAFETY: the memory outlasts the request, which is copied before the call returns.
        unsafe {
            let mut request: ibv_send_wr = mem::zeroed();
            (request.wr_id, request.opcode) = (id, opcode);
            (request.sg_list, request.num_sge) = ((&raw mut local).cast(), 1);
            if let Some(remote) = remote {
                if u64::from(local.length) > remote.len {
                    return Err(io::Error::other("the remote range is shorter than the local one"));
                }
                request.wr.rdma = rdma_t { remote_addr: remote.addr, rkey: remote.rkey };
            }
            check("post a request", ibv_post_send(self.qp, &mut request, &mut ptr::null_mut()))
        }
    }

    pub unsafe fn post_write(&self, id: u64, from: Sge, to: &Remote) -> io::Result<()> {
        // SAFETY: the caller keeps the memory registered until the request completes.
        unsafe { self.post(id, ibv_wr_opcode::IBV_WR_RDMA_WRITE, from, Some(to)) }
    }

    pub unsafe fn post_read(&self, id: u64, to: Sge, from: &Remote) -> io::Result<()> {
        // SAFETY: the caller keeps the memory registered until the request completes.
        unsafe { self.post(id, ibv_wr_opcode::IBV_WR_RDMA_READ, to, Some(from)) }
    }

    pub unsafe fn post_send(&self, id: u64, from: Sge) -> io::Result<()> {
        // SAFETY: the caller keeps the memory registered until the request completes.
        unsafe { self.post(id, ibv_wr_opcode::IBV_WR_SEND, from, None) }
    }

    pub unsafe fn post_recv(&self, id: u64, mut to: Sge) -> io::Result<()> {
        let sg_list = (&raw mut to).cast();
        let mut request = ibv_recv_wr { wr_id: id, next: ptr::null_mut(), sg_list, num_sge: 1 };
        // SAFETY: the memory outlasts the request, which is copied before the call returns.
        check("post a receive", unsafe {
            ibv_post_recv(self.qp, &mut request, &mut ptr::null_mut())
        })
    }

    /// The next completion, if there is one. A failed request is an error, and breaks the pair.
    pub fn poll(&self) -> io::Result<Option<Completion>> {
        // SAFETY: the queue is live, and the status strings are static.
        unsafe {
            let mut done: ibv_wc = mem::zeroed();
            match (ibv_poll_cq(self.cq, 1, &mut done), done.status) {
                (0, _) => Ok(None),
                (1, ibv_wc_status::IBV_WC_SUCCESS) => {
                    Ok(Some(Completion { id: done.wr_id, len: done.byte_len as usize }))
                }
                (1, status) => Err(io::Error::other(
                    CStr::from_ptr(ibv_wc_status_str(status)).to_string_lossy(),
                )),
                _ => Err(io::Error::other("cannot poll the completion queue")),
            }
        }
    }

    /// Waits up to a minute for the next completion.
    pub fn wait(&self) -> io::Result<Completion> {
        let start = Instant::now();
        loop {
            match self.poll()? {
                Some(done) => return Ok(done),
                None if start.elapsed() > PATIENCE => return Err(io::ErrorKind::TimedOut.into()),
                None => thread::yield_now(),
            }
        }
    }

    /// Writes and waits. Nothing else may be outstanding.
    pub unsafe fn write(&self, from: Sge, to: &Remote) -> io::Result<()> {
        // SAFETY: the caller keeps the memory registered until the request completes.
        unsafe { self.post_write(0, from, to) }.and_then(|()| self.wait()).map(drop)
    }

    /// Reads and waits. Nothing else may be outstanding.
    pub unsafe fn read(&self, to: Sge, from: &Remote) -> io::Result<()> {
        // SAFETY: the caller keeps the memory registered until the request completes.
        unsafe { self.post_read(0, to, from) }.and_then(|()| self.wait()).map(drop)
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        // In a forked child these are the parent's.
        if self.pid != process::id() {
            return;
        }
        // SAFETY: both are ours, and the domain outlives them.
        unsafe {
            if !self.qp.is_null() {
                ibv_destroy_qp(self.qp);
            }
            ibv_destroy_cq(self.cq);
        }
    }
}
