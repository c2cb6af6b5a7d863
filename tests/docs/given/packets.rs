/// What docs/packets.md takes for granted.
fn given() {
    struct Nic;
    impl Nic {
        fn post(&self, _address: *const u8, _len: usize, _key: u16, _id: u64) {}
        fn completions(&self) -> Vec<u64> {
            any()
        }
    }
    let (pool, nic): (Pool<u16>, Nic) = any();
}
