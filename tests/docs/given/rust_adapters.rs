/// What docs/rust-adapters.md takes for granted.
fn given() {
    use bytes::BufMut;
    fn post_send(_data: *const f32, _lkey: u32) {}
}
