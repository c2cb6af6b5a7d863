/// What docs/checkpoint.md takes for granted.
fn given() {
    use pinpool::lifecycle::{Group, Lifecycle};
    use pinpool::registrar::Replaceable;
    use pinpool::shm::*;
    let (mut endpoint, mut region, new_region): (Endpoint, Region, Region) = any();
    let (mut sends, mut cache): (bsend::SendBuffer<VerbsKey>, Cache<VerbsKey>) = any();
    let (mut pool, buffer): (Pool<VerbsKey>, Buffer<VerbsKey>) = any();
    fn take_snapshot<T>(_files: &T) -> bool {
        any()
    }
    fn send_keys_to_peers(_keys: &VerbsKey, _generation: u64) {}
}
