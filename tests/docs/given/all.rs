/// What every page takes for granted.
fn given() {
    use pinpool::cache::*;
    use pinpool::cuda::*;
    use pinpool::ibverbs::*;
    use pinpool::posix::*;
    use pinpool::*;
    use std::alloc::System;
    use std::time::Duration;
    fn any<T>() -> T {
        unreachable!()
    }
    let (domain, gpu): (Domain, Context) = any();
    let pool: Pool<VerbsKey> = any();
}
