/// What docs/backends.md takes for granted.
fn given() {
    use pinpool::posix::Mlock as MyRegistrar;
    use pinpool::registrar::RegistrarList;
    use pinpool::testing::MockSource as MySource;
    let (first, second): (Domain, Domain) = any();
    let stream: *mut std::ffi::c_void = any();
}
