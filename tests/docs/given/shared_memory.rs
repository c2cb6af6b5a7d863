/// What docs/shared-memory.md takes for granted.
fn given() {
    use pinpool::shm::*;
    let (region, mut endpoint): (Region, Endpoint) = any();
}
