/// What docs/registry.md takes for granted.
fn given() {
    use pinpool::registry::*;
}
