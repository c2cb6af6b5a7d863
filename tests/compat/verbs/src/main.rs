//! Sends to itself through `ibverbs::sys`, as the first release's examples did. That was rdma-sys.

use std::ffi::{CStr, c_int};
use std::mem::zeroed;
use std::ptr::null_mut;

use pinpool::ibverbs::sys::{ibv_qp_attr_mask as Mask, *};
use pinpool::ibverbs::{Domain, Verbs, VerbsExt};
use pinpool::posix::Mmap;
use pinpool::{Access, Error, Pool};

unsafe fn loopback(domain: &Domain, cq: *mut ibv_cq) -> *mut ibv_qp {
    let context: *mut ibv_context = domain.raw_context().cast();
    unsafe {
        let (mut port, mut gid) = (zeroed::<ibv_port_attr>(), ibv_gid { raw: [0; 16] });
        assert_eq!(ibv_query_port(context, 1, (&raw mut port).cast()), 0);
        assert!(port.gid_tbl_len > 1 && ibv_query_gid(context, 1, 1, &mut gid) == 0);
        let mut init = ibv_qp_init_attr { send_cq: cq, recv_cq: cq, sq_sig_all: 1, ..zeroed() };
        init.qp_type = ibv_qp_type::IBV_QPT_RC;
        init.cap = ibv_qp_cap { max_send_wr: 1, max_send_sge: 1, ..zeroed() };
        (init.cap.max_recv_wr, init.cap.max_recv_sge) = (1, 1);
        let qp = ibv_create_qp(domain.as_raw().cast(), &mut init);

        let mut all = ibv_qp_attr { port_num: 1, dest_qp_num: (*qp).qp_num, ..zeroed() };
        let rights =
            [ibv_access_flags::IBV_ACCESS_REMOTE_WRITE, ibv_access_flags::IBV_ACCESS_REMOTE_READ];
        all.qp_access_flags = (rights[0] | rights[1]).0;
        (all.path_mtu, all.max_dest_rd_atomic, all.max_rd_atomic) = (port.active_mtu, 1, 1);
        (all.min_rnr_timer, all.timeout, all.retry_cnt, all.rnr_retry) = (12, 18, 7, 7);
        all.ah_attr = ibv_ah_attr { dlid: port.lid, port_num: 1, is_global: 1, ..zeroed() };
        all.ah_attr.grh = ibv_global_route { dgid: gid, sgid_index: 1, hop_limit: 1, ..zeroed() };
        let open = Mask::IBV_QP_PKEY_INDEX | Mask::IBV_QP_PORT | Mask::IBV_QP_ACCESS_FLAGS;
        let mut receive = Mask::IBV_QP_AV | Mask::IBV_QP_PATH_MTU | Mask::IBV_QP_DEST_QPN;
        receive |=
            Mask::IBV_QP_RQ_PSN | Mask::IBV_QP_MAX_DEST_RD_ATOMIC | Mask::IBV_QP_MIN_RNR_TIMER;
        let mut send = Mask::IBV_QP_TIMEOUT | Mask::IBV_QP_RETRY_CNT | Mask::IBV_QP_RNR_RETRY;
        send |= Mask::IBV_QP_SQ_PSN | Mask::IBV_QP_MAX_QP_RD_ATOMIC;
        use ibv_qp_state::{IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS};
        for (state, mask) in [(IBV_QPS_INIT, open), (IBV_QPS_RTR, receive), (IBV_QPS_RTS, send)] {
            all.qp_state = state;
            assert_eq!(ibv_modify_qp(qp, &mut all, (mask | Mask::IBV_QP_STATE).0 as c_int), 0);
        }
        qp
    }
}

unsafe fn wait(cq: *mut ibv_cq) -> (u64, u32) {
    unsafe {
        let mut done: ibv_wc = zeroed();
        while ibv_poll_cq(cq, 1, &mut done) == 0 {}
        let status = CStr::from_ptr(ibv_wc_status_str(done.status));
        assert!(done.status == ibv_wc_status::IBV_WC_SUCCESS, "{status:?}");
        (done.wr_id, done.byte_len)
    }
}

fn main() -> Result<(), Error> {
    let device = Domain::open_first()?;
    unsafe {
        let pd: *mut ibv_pd = ibv_alloc_pd(device.raw_context().cast());
        let domain = Domain::from_raw(pd.cast())?;
        let pool = Pool::builder(Mmap::new()).register(Verbs::new(&domain)).access(Access::all());
        let pool = pool.build()?;
        let [mut first, second, third, last] = [(); 4].map(|()| pool.alloc_zeroed(5, 1).unwrap());
        first.copy_from_slice(b"hello");
        assert_eq!((*first.keys().as_raw().cast::<ibv_mr>()).pd, pd);

        let cq = ibv_create_cq(device.raw_context().cast(), 2, null_mut(), null_mut(), 0);
        let qp = loopback(&domain, cq);
        let mut room = last.sge()?;
        let sg_list: *mut ibv_sge = (&raw mut room).cast();
        let mut receive = ibv_recv_wr { wr_id: 1, next: null_mut(), sg_list, num_sge: 1 };
        assert_eq!(ibv_post_recv(qp, &mut receive, &mut null_mut()), 0);
        use ibv_wr_opcode::{IBV_WR_RDMA_READ, IBV_WR_RDMA_WRITE, IBV_WR_SEND};
        for (opcode, from) in
            [(IBV_WR_RDMA_WRITE, &first), (IBV_WR_RDMA_READ, &third), (IBV_WR_SEND, &third)]
        {
            let (mut local, remote, mut send) =
                (from.sge()?, second.remote()?, zeroed::<ibv_send_wr>());
            (send.wr_id, send.opcode, send.sg_list, send.num_sge) =
                (0, opcode, (&raw mut local).cast(), 1);
            send.wr.rdma = rdma_t { remote_addr: remote.addr, rkey: remote.rkey };
            assert_eq!(ibv_post_send(qp, &mut send, &mut null_mut()), 0);
            wait(cq);
        }
        wait(cq);
        assert_eq!(*last, *b"hello");

        assert_eq!((ibv_destroy_qp(qp), ibv_destroy_cq(cq)), (0, 0));
        drop((first, second, third, last, pool, domain));
        assert_eq!(ibv_dealloc_pd(pd), 0);
    }
    println!("the released verbs program: ok");
    Ok(())
}
