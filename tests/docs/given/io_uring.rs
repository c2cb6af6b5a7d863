/// What docs/io-uring.md takes for granted.
fn given() {
    use pinpool::posix::uring::*;
    use std::{net::TcpStream, sync::Arc};
    let (group, ring, yours): (RingGroup, Ring, std::os::fd::OwnedFd) = any();
    let (pool, buffer): (
        Pool<<RingGroup as Registrar>::Key>,
        Buffer<<RingGroup as Registrar>::Key>,
    ) = any();
    let (socket, peers): (Arc<TcpStream>, Vec<Arc<TcpStream>>) = any();
}
