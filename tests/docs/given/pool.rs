/// What docs/pool.md takes for granted.
fn given() {
    use pinpool::source::BufferSource;
    use std::mem::MaybeUninit;
    let reserve: Reserve<VerbsKey> = any();
    let (dma_memory, record_memory): (
        &'static mut [MaybeUninit<u8>],
        &'static mut [MaybeUninit<u8>],
    ) = any();
}
