//! Copies a pool's pinned buffer to the GPU and back, in a context and a stream of cudarc's.

use std::error::Error;

use cudarc::driver::CudaContext;
use pinpool::Pool;
use pinpool::cuda::{self, Context, CudaHost, Event};
use pinpool::posix::Mmap;

fn main() -> Result<(), Box<dyn Error>> {
    // cudarc panics where there is no driver, and this says why instead.
    cuda::devices()?;
    let theirs = CudaContext::new(0)?;
    let stream = theirs.new_stream()?;

    // SAFETY: cudarc keeps the context for as long as a clone of its handle lives.
    let gpu = unsafe { Context::from_raw_with_owner(theirs.cu_ctx().cast(), theirs.clone()) }?;
    drop(theirs);
    let pool = Pool::builder(Mmap::new()).register(CudaHost::new(&gpu)).build()?;

    let mut staging = pool.alloc_zeroed(1 << 20, 64)?;
    staging.fill(7);
    let on_gpu = stream.clone_htod(&staging[..])?;
    // The copy may still be reading, so the block is not reused until the stream has got this far.
    // SAFETY: the stream is live, and belongs to the context.
    staging.retire(unsafe { Event::record(&gpu, stream.cu_stream().cast()) }?)?;

    let mut back = pool.alloc_zeroed(1 << 20, 64)?;
    stream.memcpy_dtoh(&on_gpu, &mut back[..])?;
    stream.synchronize()?;
    if back.iter().any(|&byte| byte != 7) {
        return Err("other bytes came back".into());
    }
    println!("{} bytes went to the GPU and came back", back.len());
    Ok(())
}
