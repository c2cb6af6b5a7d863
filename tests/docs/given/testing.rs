/// What docs/testing.md takes for granted.
fn given() {
    use pinpool::testing::*;
    struct MyNic;
    impl MyNic {
        fn open() -> Result<Mlock, Error> {
            any()
        }
    }
}
