/// What docs/send-buffer.md takes for granted.
fn given() {
    use pinpool::bsend::*;
    struct Transport;
    impl Transport {
        fn post<T>(&self, _message: T) {}
        fn poll(&self) {}
    }
    let (payload, transport): (Vec<u8>, Transport) = any();
}
