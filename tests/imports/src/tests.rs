//! The checker on small crates.

use std::path::Path;

use crate::rules::{Rules, Verdict};
use crate::{graph, parse};

const ROOT: (&str, &str) = ("lib.rs", "mod a; mod b; pub use a::A; pub use b::*;");
const B_USES_A: (&str, &str) = ("b.rs", "use crate::A; pub struct B(A); pub fn b() {}");

fn check(layers: &str, files: &[(&str, &str)]) -> Verdict {
    let read = |path: &Path| files.iter().find(|it| path == it.0).map(|it| it.1.into());
    let modules = parse::parse("lib.rs".as_ref(), &read).unwrap();
    Rules::parse(layers).unwrap().check(&graph::files(&modules), graph::imports(&modules))
}

/// A crate in which `b` uses `a`, and `a` has this code too.
fn with_a(layers: &str, code: &str) -> Verdict {
    check(layers, &[ROOT, B_USES_A, ("a.rs", &format!("pub struct A; {code}"))])
}

#[test]
fn a_cycle_fails_however_the_import_is_written() {
    for code in [
        "use crate::b::B;",
        "use crate::{B as C};",
        "use super::*; struct C(B);",
        "use crate::b::{self}; fn f() { b::b() }",
        "fn f() { crate::b() }",
        "fn f() { use crate::B; }",
        "struct C(Vec<super::B>);",
        "fn f() { assert!(size_of::<crate::B>() == 0) }",
        "macro_rules! m { () => { $crate::b::b() } }",
        "mod inner { use super::super::B; }",
        "pub use crate::B; struct C(B);",
        "#[cfg(any(test, unix))] use crate::B;",
    ] {
        let Verdict { largest_cycle, faults } = with_a("", code);
        assert_eq!((largest_cycle, faults.len()), (2, 1), "{code}");
        assert!(faults[0].starts_with("a cycle of 2: a, b\n  a.rs:1: uses "), "{}", faults[0]);
    }
}

#[test]
fn test_code_re_exports_and_other_crates_close_no_cycle() {
    for code in [
        "#[cfg(test)] mod tests { use crate::B; }",
        "#[cfg(any(fuzzing, all(test, not(loom))))] mod model;",
        "impl A { #[cfg(test)] fn check(_: crate::B) {} }",
        "pub use crate::B;",
        "use other::b::B; fn f(b: B) { drop(b) }",
    ] {
        assert_eq!(with_a("order a < b", code).faults, [""; 0], "{code}");
    }
}

#[test]
fn the_largest_cycle_is_measured_through_a_folder_that_is_no_node() {
    let files = [
        ("lib.rs", "mod a; mod b; mod c; use b::B;"),
        ("a.rs", "pub struct A(crate::B);"),
        ("b/mod.rs", "mod one; mod two; pub use one::B; use two::Two;"),
        ("b/one.rs", "pub struct B(super::Two);"),
        ("b/two.rs", "pub struct Two(crate::a::A);"),
        ("c.rs", "struct C(crate::B);"),
    ];
    let Verdict { largest_cycle, faults } = check("", &files);
    assert!(largest_cycle == 3 && faults[0].starts_with("a cycle of 3: a, b/one, b/two\n"));
}

#[test]
fn an_upward_import_fails_with_no_cycle() {
    let upward = ["b.rs:1: uses A from a, which is in a higher layer"];
    assert_eq!(with_a("order b\n  < a", "").faults, upward);
    assert_eq!(with_a("order a b\norder b < a", "").faults, upward);
}

#[test]
fn a_back_pointer_excuses_one_type_and_needs_a_reason() {
    let layers = "order a < b\nback-pointer a B: a free has only the record";
    assert_eq!(with_a(layers, "use crate::B;").faults, [""; 0]);
    assert_eq!(with_a(layers, "use crate::{B, b::b};").faults.len(), 2);
    assert!(Rules::parse("back-pointer a B:").is_err());
}

#[test]
fn the_list_of_layers_cannot_go_stale() {
    let faults = with_a("order a < c\nback-pointer a B: once", "").faults;
    let stale = ["a has no back-pointer to B", "there is no c", "b is in no layer"];
    assert_eq!(faults, stale.map(|fault| format!("layers: {fault}")));
}
