/// What docs/registration-cache.md takes for granted.
fn given() {
    let (message, other, registrar, access): (Vec<u8>, Vec<u8>, Verbs, Access) = any();
    fn send<T>(_entry: T) {}
    fn wait_for_completion() {}
}
