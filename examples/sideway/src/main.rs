//! An RDMA write between two pool buffers. sideway has the device, the domain and the queue pair.
//!
//! usage: pinpool-sideway-example [GID_INDEX]

use std::error::Error;
use std::sync::Arc;

use pinpool::ibverbs::{Domain, Verbs, VerbsExt};
use pinpool::posix::Mmap;
use pinpool::{Access, Pool};
use sideway::ibverbs::AccessFlags;
use sideway::ibverbs::address::AddressHandleAttribute;
use sideway::ibverbs::completion::{
    GenericCompletionQueue, PollCompletionQueueError, WorkCompletionStatus,
};
use sideway::ibverbs::device::DeviceList;
use sideway::ibverbs::device_context::DeviceContext;
use sideway::ibverbs::queue_pair::{
    PostSendGuard, QueuePair, QueuePairAttribute, QueuePairState, SetScatterGatherEntry,
    WorkRequestFlags,
};

type Result<T = ()> = std::result::Result<T, Box<dyn Error>>;

const PORT: u8 = 1;

fn main() -> Result {
    let gid_index = std::env::args().nth(1).map_or(Ok(0), |text| text.parse())?;
    let context = DeviceList::new()?.get(0).ok_or("this machine has no RDMA device")?.open()?;
    let pd = context.alloc_pd()?;
    let watch = Arc::downgrade(&pd);

    // SAFETY: sideway frees the domain only when its last `Arc` is dropped, and this passes one.
    let domain = unsafe { Domain::from_raw_with_owner(pd.pd().as_ptr().cast(), pd.clone()) }?;
    let pool = Pool::builder(Mmap::new())
        .register(Verbs::new(&domain))
        .access(Access::LOCAL_WRITE | Access::REMOTE_WRITE)
        .build()?;
    let text = b"hello through sideway";
    let (mut source, target) = (pool.alloc(text.len())?, pool.alloc_zeroed(text.len(), 1)?);
    source.extend_from_slice(text)?;

    let cq = GenericCompletionQueue::from(context.create_cq_builder().setup_cqe(1).build()?);
    let mut qp =
        pd.create_qp_builder().setup_send_cq(cq.clone()).setup_recv_cq(cq.clone()).build()?;
    connect_to_itself(&mut qp, &context, gid_index)?;

    let (from, to) = (source.sge()?, target.remote()?);
    let mut requests = qp.start_post_send();
    let write = requests.construct_wr(0, WorkRequestFlags::Signaled).setup_write(to.rkey, to.addr);
    // SAFETY: both buffers outlive the pair, and neither is used until the write completes.
    unsafe { write.setup_sge(from.lkey, from.addr, from.length) };
    requests.post()?;
    wait(&cq)?;

    // The order does not matter: the last buffer keeps the domain, and the device with it.
    drop((qp, cq, pd, context, domain, pool, source));
    assert!(watch.upgrade().is_some());
    println!("{}", String::from_utf8_lossy(&target));
    drop(target);
    assert!(watch.upgrade().is_none());
    Ok(())
}

fn connect_to_itself(qp: &mut impl QueuePair, context: &DeviceContext, gid_index: u8) -> Result {
    let port = context.query_port(PORT)?;
    let mut route = AddressHandleAttribute::new();
    route
        .setup_port(PORT)
        .setup_dest_lid(port.lid())
        .setup_grh_src_gid_index(gid_index)
        .setup_grh_dest_gid(&context.query_gid(PORT, gid_index.into())?)
        .setup_grh_hop_limit(1);
    let [mut init, mut receive, mut send] = [(); 3].map(|()| QueuePairAttribute::new());
    init.setup_state(QueuePairState::Init)
        .setup_pkey_index(0)
        .setup_port(PORT)
        .setup_access_flags(AccessFlags::RemoteWrite);
    receive
        .setup_state(QueuePairState::ReadyToReceive)
        .setup_path_mtu(port.active_mtu())
        .setup_dest_qp_num(qp.qp_number())
        .setup_rq_psn(0)
        .setup_max_dest_read_atomic(0)
        .setup_min_rnr_timer(12)
        .setup_address_vector(&route);
    send.setup_state(QueuePairState::ReadyToSend)
        .setup_sq_psn(0)
        .setup_timeout(18)
        .setup_retry_cnt(7)
        .setup_rnr_retry(7)
        .setup_max_read_atomic(0);
    Ok([init, receive, send].iter().try_for_each(|step| qp.modify(step))?)
}

fn wait(cq: &GenericCompletionQueue) -> Result {
    loop {
        let status = match cq.start_poll() {
            Err(PollCompletionQueueError::CompletionQueueEmpty) => None,
            completions => completions?.next().map(|done| done.status().into()),
        };
        match status {
            None => std::thread::yield_now(),
            Some(WorkCompletionStatus::Success) => return Ok(()),
            Some(failure) => return Err(format!("the write failed: {failure:?}").into()),
        }
    }
}
