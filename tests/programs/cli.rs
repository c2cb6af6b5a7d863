//! `pinpool info`, `clean` and `inspect`.

use std::fs;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use pinpool::settings::Settings;
use pinpool::shm::Region;
use serde_json::{Value, json};

use crate::{Program, Restrict, has_io_uring};

fn pinpool(arguments: &[&str], prepare: impl FnOnce(&mut Command)) -> (i32, String, String) {
    let program = Program::open(Path::new(env!("CARGO_BIN_EXE_pinpool")));
    let mut command = program.command();
    prepare(command.args(arguments).current_dir("/"));
    command.run()
}

fn info(prepare: impl FnOnce(&mut Command)) -> Value {
    let (code, out, err) = pinpool(&["info", "--json"], prepare);
    assert_eq!((code, &*err), (0, ""));
    serde_json::from_str(&out).unwrap()
}

fn named<'a>(list: &'a Value, name: &str) -> &'a Value {
    list.as_array().unwrap().iter().find(|item| item["name"] == name).expect(name)
}

#[test]
fn info_shows_every_check_and_setting_and_a_cure_for_each_failure() {
    let (report, (code, text, _)) = (info(|_| {}), pinpool(&["info"], |_| {}));
    assert_eq!((code, report["checks"].as_array().unwrap().len()), (0, 10));
    for check in report["checks"].as_array().unwrap() {
        assert_eq!(check["works"] == true, check["cure"].is_null(), "{check}");
        assert!(text.contains(check["name"].as_str().unwrap()));
        assert!(text.contains(check["cure"].as_str().unwrap_or("")));
    }
    assert_eq!(named(&report["checks"], "shared_memory")["works"], true);
    for setting in Settings::all() {
        let (name, default) = (setting.name(), setting.default_value());
        assert_eq!(named(&report["settings"], name)["default"], default);
        assert!(text.contains(&format!("PINPOOL_{} (default: {default})", name.to_uppercase())));
    }
}

#[test]
fn info_finds_out_by_trying() {
    if !has_io_uring() {
        return;
    }
    let usual = info(|command| _ = command.as_user(8 << 20));
    assert_eq!(named(&usual["checks"], "memlock")["limit_bytes"], 8 << 20);
    let confined = info(|command| {
        command.as_user(64 << 10).forbid(libc::SYS_io_uring_setup);
        command.forbid(libc::SYS_mbind).forbid(libc::SYS_userfaultfd);
    });
    for (name, cure) in [
        ("memlock", "ulimit -l"),
        ("io_uring", "seccomp"),
        ("numa", "mbind"),
        ("userfaultfd", "filter"),
    ] {
        let (before, after) = (named(&usual["checks"], name), named(&confined["checks"], name));
        if before["works"] == false {
            pinpool_core::testing::skip(format!("{name}: {}", before["detail"]));
            continue;
        }
        assert!(after["works"] == false && after["cure"].to_string().contains(cure), "{after}");
    }
}

#[test]
#[ignore = "needs the guest"]
fn guest_info_finds_the_nic_the_nodes_and_the_huge_pages() {
    let checks = &info(|_| {})["checks"];
    assert_eq!(
        named(checks, "verbs")["devices"][0],
        json!({"name": "rxe0", "numa_node": null, "error": null})
    );
    assert_eq!(named(checks, "numa")["nodes"], json!([0, 1]));
    for name in ["verbs", "numa", "huge_pages_2m", "io_uring", "userfaultfd"] {
        assert_eq!(named(checks, name)["works"], true, "{name}");
    }
}

#[test]
#[ignore = "needs the guest"]
fn guest_info_says_what_the_nic_lacks() {
    let checks = &info(|_| {})["checks"];
    for name in ["on_demand_paging", "dma_buf"] {
        let feature = named(&named(checks, "verbs")["features"], name);
        assert!(feature["detail"] == "not on rxe0" && feature["cure"].is_string(), "{feature}");
    }
    assert_eq!(named(&named(checks, "cuda")["features"], "nvidia_peermem")["works"], false);
}

/// Builds a shared library of one C file.
fn library(folder: &Path, name: &str, source: &str) {
    fs::write(folder.join("source.c"), source).unwrap();
    let mut cc = Command::new("cc");
    cc.args(["-shared", "-fPIC", "-Werror", "source.c", "-o", name]).current_dir(folder);
    assert!(cc.status().unwrap().success());
}

#[test]
fn info_does_not_say_to_install_a_driver_that_answered() {
    let folder = tempfile::tempdir().unwrap();
    let source =
        "#include <stdlib.h>\nint cuInit(unsigned flags) { return atoi(getenv(\"CODE\")); }";
    library(folder.path(), "libcuda.so.1", source);
    let cures = ["46", "802", "804", "999"].map(|code| {
        let variables = [("CODE", code), ("LD_LIBRARY_PATH", folder.path().to_str().unwrap())];
        let report = info(|command| _ = command.envs(variables));
        let cuda = named(&report["checks"], "cuda");
        assert!(cuda["detail"].to_string().contains(&format!("(code {code})")), "{cuda}");
        cuda["cure"].as_str().unwrap().to_owned()
    });
    assert!(!cures.iter().any(|cure| cure.contains("install NVIDIA's driver")), "{cures:?}");
    // The last code has no cure of its own, and each of the others has.
    assert_eq!(std::collections::BTreeSet::from_iter(&cures).len(), 4, "{cures:?}");
}

#[test]
fn info_says_which_gpus_export_a_dma_buf() {
    let folder = tempfile::tempdir().unwrap();
    let fake = fs::canonicalize("backend-cuda/tests/cuda_backend/fake/driver.c").unwrap();
    library(folder.path(), "libcuda.so.1", &format!("#include {fake:?}"));
    let report = info(|command| _ = command.env("LD_LIBRARY_PATH", folder.path()));
    let dma_buf = named(&named(&report["checks"], "cuda")["features"], "dma_buf");
    assert_eq!(dma_buf["detail"], "on GPU 0, but not on GPU 1");
}

/// Makes `madvise` refuse `MADV_COLLAPSE`, as it does before Linux 6.1.
fn refuse_collapse() -> std::io::Result<()> {
    pinpool_test_support::refuse_request(libc::SYS_madvise, 25);
    Ok(())
}

#[test]
#[ignore = "needs the guest"]
fn guest_info_finds_transparent_huge_pages_on_an_old_kernel_too() {
    let works = |prepare: fn() -> std::io::Result<()>| {
        let report = info(|command| _ = unsafe { command.pre_exec(prepare) });
        named(&report["checks"], "transparent_huge_pages")["works"] == true
    };
    assert!(works(|| Ok(())) && works(refuse_collapse));
    assert!(!works(|| {
        unsafe { libc::prctl(libc::PR_SET_THP_DISABLE, 1_usize, 0_usize, 0_usize, 0_usize) };
        Ok(())
    }));
}

#[test]
fn the_environment_is_shown_and_checked() {
    let variables = [("PINPOOL_LIMIT", " 1.5g "), ("pinpool_limit", "1M"), ("PINPOOL_NUMA", "")];
    let settings = &info(|command| _ = command.envs(variables))["settings"];
    assert_eq!(named(settings, "limit")["value"], "1536M");
    assert!(named(settings, "numa")["value"].is_null());
    for (name, cause) in [("PINPOOL_LIMIT", "bad value"), ("PINPOOL_LIMT", "unknown setting")] {
        let (code, out, err) = pinpool(&["info"], |command| _ = command.env(name, "lots"));
        assert!(code == 1 && out.contains("memlock"));
        assert!(err.contains(name) && err.contains(cause), "{err}");
    }
}

#[test]
fn clean_removes_only_what_dead_processes_left() {
    let folder = tempfile::tempdir().unwrap();
    let path = |name| folder.path().join(name);
    let region = |name| Region::builder(1 << 20).path(path(name));
    let _live = region("live").build().unwrap();
    drop(region("kept").persist(true).build().unwrap());
    fs::write(path("pinpool-notes"), "not a region").unwrap();
    unsafe {
        let child = libc::fork();
        if child == 0 {
            let _held = region("dead").build();
            libc::raise(libc::SIGKILL);
        }
        libc::waitpid(child, std::ptr::null_mut(), 0);
    }
    let files = || fs::read_dir(&folder).unwrap().count();
    let name = folder.path().to_str().unwrap();

    let listed: Value =
        serde_json::from_str(&pinpool(&["clean", "-n", "--json", name], |_| {}).1).unwrap();
    assert_eq!(listed["regions"], json!([{"path": path("dead"), "bytes": 1 << 20}]));
    assert_eq!(files(), 4);

    let (code, out, err) = pinpool(&["clean", &format!("{name}/missing"), name], |_| {});
    assert!(code == 1 && err.contains("missing"), "{err}");
    assert_eq!(out, format!("removed {name}/dead (1 MiB)\n"));
    assert!(files() == 3 && !path("dead").exists());
    assert_eq!(
        pinpool(&["clean", name], |_| {}),
        (0, "no region is left over\n".into(), "".into())
    );
}

#[test]
fn a_wrong_command_line_gets_the_usage() {
    for arguments in [&[][..], &["inf"], &["info", "--jsn"], &["info", "more"], &["info", "-n"]] {
        let (code, out, err) = pinpool(arguments, |_| {});
        assert!(code == 2 && out.is_empty() && err.contains("usage: pinpool info"), "{err}");
    }
    assert!(pinpool(&["clean", "--help"], |_| {}).1.starts_with("usage"));
}

#[test]
fn inspect_shows_seats_space_and_objects_and_changes_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("region");
    let region = Region::builder(8 << 20).path(&path).max_objects(50).build().unwrap();
    let objects = region.objects().unwrap();
    region.page_aligned_area("caf\u{e9} 'a'", 10).unwrap();
    let _held = objects.create_named(b"\x1b[2J\xff\\n\n", 1 << 20).unwrap().seal().unwrap();
    let _unsealed = objects.create_named("x".repeat(200), 7).unwrap();
    let removed = objects.create(100).unwrap().seal().unwrap();
    objects.remove(removed.id()).unwrap();
    unsafe {
        let child = libc::fork();
        if child == 0 {
            let theirs = region.reopen().unwrap().objects().unwrap();
            let _kept = (theirs.get(_held.id()), theirs.create_named("torn", 9));
            libc::raise(libc::SIGKILL);
        }
        libc::waitpid(child, std::ptr::null_mut(), 0);
    }
    let (before, name) = (fs::read(&path).unwrap(), path.to_str().unwrap());
    let (code, text, _) = pinpool(&["inspect", name], |_| {});
    let report: Value =
        serde_json::from_str(&pinpool(&["inspect", "--json", name], |_| {}).1).unwrap();
    assert!(code == 0 && fs::read(&path).unwrap() == before);

    let escaped = r"\u{1b}[2J\xff\\n\n";
    assert!(
        text.contains(escaped) && text.chars().all(|it| it == '\n' || !it.is_control()),
        "{text}"
    );
    assert_eq!(report["areas"], json!([{"name": "caf\u{e9} 'a'", "bytes": 10}]));
    let column = |list: &str, field: &str| {
        Value::from_iter(report[list].as_array().unwrap().iter().map(|it| it[field].clone()))
    };
    assert_eq!(column("seats", "state"), json!(["joined", "gone"]));
    assert_eq!(column("seats", "held_bytes"), json!([(1 << 20) + 100, 0]));
    assert_eq!(column("objects", "name"), json!([escaped, "x".repeat(200), null, "torn"]));
    assert_eq!(column("objects", "state"), json!(["sealed", "unsealed", "removed", "abandoned"]));
    assert_eq!(column("objects", "holders"), json!([["0.1"], [], ["0.1"], []]));
    let space = |whose: &str| report["space"][whose].as_u64().unwrap();
    let parts = ["free", "seats", "areas", "object_table", "objects"].map(space);
    assert!(parts.iter().sum::<u64>() == space("capacity") && space("objects") > 1 << 20);
}

#[test]
fn inspect_takes_a_name_and_says_why_it_cannot_read_something() {
    let name = format!("inspected-{}", std::process::id());
    let _region = Region::builder(1 << 20).name(&name).build().unwrap();
    assert!(pinpool(&["inspect", &name], |_| {}).1.contains("objects: 0\n"));
    let manifest = concat!(env!("CARGO_MANIFEST_DIR"), "/Cargo.toml");
    for (what, why) in [
        ("no-such-region", "pinpool-no-such-region"),
        (manifest, "not a pinpool region"),
        ("/", "not a pinpool region"),
    ] {
        let (code, out, err) = pinpool(&["inspect", what], |_| {});
        assert!(code == 1 && out.is_empty() && err.contains(why), "{err}");
    }
    assert_eq!([&["inspect"][..], &["inspect", "a", "b"]].map(|it| pinpool(it, |_| {}).0), [2; 2]);
}
