//! What a program is told when there is no driver, only the stub, or no GPU.

use std::path::Path;
use std::process::Command;
use std::sync::LazyLock;
use std::{env, thread};

use pinpool_core::ErrorKind;
use pinpool_cuda::{Context, devices, driver_version};

use crate::rig::{DRIVER, Rig};

/// A process loads one driver, so this runs the calling test again in another. It is `true` there.
fn in_fresh_process(variables: &[(&str, &str)]) -> bool {
    if env::var_os("CUDA_TEST_FRESH").is_some() {
        return true;
    }
    let mut child = Command::new(env::current_exe().unwrap());
    child.args(["--include-ignored", "--exact", thread::current().name().unwrap()]);
    let output =
        child.env("CUDA_TEST_FRESH", "1").envs(variables.iter().copied()).output().unwrap();
    let said = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && said.contains("1 passed"), "{said}");
    false
}

fn assert_not_found(code: Option<i32>, words: &str) {
    for error in
        [Context::primary(0).unwrap_err(), devices().unwrap_err(), driver_version().unwrap_err()]
    {
        assert_eq!(
            (error.kind(), error.backend(), error.code()),
            (ErrorKind::NotFound, Some("cuda"), code)
        );
        assert!(error.to_string().contains(words), "{error}");
    }
}

#[test]
fn no_driver_is_an_error_and_one_installed_later_is_found() {
    if env::var_os("CUDA_TEST_INSTALLED_DRIVER").is_some() || Path::new("/dev/nvidiactl").exists() {
        return eprintln!("skipped: this machine has a driver");
    }
    if !in_fresh_process(&[]) {
        return;
    }
    assert_not_found(None, "install NVIDIA's driver");
    LazyLock::force(&DRIVER);
    assert!(Context::primary(0).is_ok());
}

#[test]
#[ignore = "needs NVIDIA's stub"]
fn the_stub_is_named_as_the_cause() {
    let folder = tempfile::tempdir().unwrap();
    let stub = env::var("CUDA_STUB").expect("CUDA_STUB names the stub libcuda.so");
    std::os::unix::fs::symlink(stub, folder.path().join("libcuda.so.1")).unwrap();
    if in_fresh_process(&[("LD_LIBRARY_PATH", folder.path().to_str().unwrap())]) {
        assert_not_found(Some(34), "stub");
    }
}

#[test]
fn no_gpu_is_an_error() {
    if in_fresh_process(&[("CUDA_VISIBLE_DEVICES", "")]) {
        LazyLock::force(&DRIVER);
        assert_not_found(Some(100), "no GPU is visible");
    }
}

#[test]
fn a_driver_that_does_not_start_has_a_cure_of_its_own() {
    let cures = [("46", "compute mode"), ("802", "fabric manager"), ("804", "cuda-compat")];
    if let Ok(code) = env::var("FAKE_CUDA_INIT") {
        LazyLock::force(&DRIVER);
        let error = devices().unwrap_err();
        let cure = cures.iter().find(|cure| cure.0 == code).unwrap().1;
        assert!(error.kind() != ErrorKind::NotFound && error.to_string().contains(cure), "{error}");
    } else if let Some(_rig) = Rig::fake() {
        for (code, _) in cures {
            in_fresh_process(&[("FAKE_CUDA_INIT", code)]);
        }
    }
}

#[test]
fn an_ordinal_past_the_last_gpu_names_their_number() {
    let _rig = Rig::new();
    let count = devices().unwrap().len() as u32;
    for ordinal in [count, u32::MAX] {
        let error = Context::primary(ordinal).unwrap_err();
        assert_eq!((error.kind(), error.limit()), (ErrorKind::NotFound, Some(count.into())));
    }
}

#[test]
fn gpus_are_listed_with_their_nodes() {
    let Some(_rig) = Rig::fake() else { return };
    let listed: Vec<_> =
        devices().unwrap().into_iter().map(|gpu| (gpu.name, gpu.numa_node, gpu.dma_buf)).collect();
    assert_eq!(listed, [("Fake GPU 0".into(), Some(1), true), ("Fake GPU 1".into(), None, false)]);
    assert_eq!(driver_version(), Ok(13020));
}
