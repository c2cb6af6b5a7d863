//! Tries the NICs and the GPUs.

use std::path::Path;

use pinpool::cuda::{self, Context, CudaHost};
use pinpool::ibverbs::{self, Capabilities, Domain, Verbs};
use serde_json::json;

use crate::check::{Check, try_registrar};

/// A device, and why it cannot be used, if so.
struct Device {
    name: String,
    numa_node: Option<u32>,
    error: Option<String>,
}

/// It works if any device does.
fn summary(name: &'static str, found: Result<Vec<Device>, String>, did: &str, cure: &str) -> Check {
    let devices = found.as_deref().unwrap_or_default();
    let describe = |Device { name, numa_node, error }: &Device| {
        let node = numa_node.map(|node| format!(" (node {node})")).unwrap_or_default();
        let why = error.as_deref().and_then(|error| error.split("; ").next());
        format!("{name}{node}: {}", why.unwrap_or(did))
    };
    let outcome = match (&found, devices.first()) {
        (Err(error), _) => Err(error.clone()),
        (_, None) => Err("there is no device".into()),
        (_, Some(Device { name, error: Some(error), .. }))
            if devices.iter().all(|device| device.error.is_some()) =>
        {
            Err(format!("{name}: {error}"))
        }
        _ => Ok(devices.iter().map(describe).collect::<Vec<_>>().join(", ")),
    };
    let facts =
        |it: &Device| json!({"name": it.name, "numa_node": it.numa_node, "error": it.error});
    Check::new(name, outcome, cure).with("devices", devices.iter().map(facts).collect::<Vec<_>>())
}

/// It works if any of `devices`, each a name and whether it has the feature, does.
fn feature(name: &'static str, devices: Vec<(String, bool)>, cure: &str) -> Check {
    let those = |has| -> Vec<_> {
        devices.iter().filter(|device| device.1 == has).map(|device| &*device.0).collect()
    };
    let (with, without) = (those(true), those(false));
    let outcome = match (with.join(", "), without.join(", ")) {
        _ if devices.is_empty() => Err("there is no device to ask; get one working first".into()),
        (with, _) if without.is_empty() => Ok(format!("on {with}")),
        (_, without) if with.is_empty() => Err(format!("not on {without}")),
        (with, without) => Ok(format!("on {with}, but not on {without}")),
    };
    Check::new(name, outcome, cure).with("devices", with)
}

pub fn verbs() -> Check {
    let mut opened = Vec::new();
    let try_one = |ibverbs::DeviceInfo { name, numa_node, .. }| {
        let outcome = Domain::open(&name).and_then(|domain| {
            opened.push((name.clone(), domain.capabilities()));
            try_registrar(&Verbs::new(&domain))
        });
        Device { name, numa_node, error: outcome.err().map(|error| error.to_string()) }
    };
    let found = ibverbs::devices().map(|all| all.into_iter().map(try_one).collect());
    let which = |has: fn(&Capabilities) -> bool| {
        opened.iter().map(|(name, capabilities)| (name.clone(), has(capabilities))).collect()
    };
    let cure = "load the NIC's driver and ib_uverbs, install ibverbs-providers, \
        and give a container /dev/infiniband";
    summary("verbs", found.map_err(|error| error.to_string()), "registered 2 MiB", cure)
        .with_feature(feature(
            "on_demand_paging",
            which(|it| it.on_demand_paging),
            "pin memory, which is the default, or use a NIC and a kernel that have it, \
            such as mlx5 with CONFIG_INFINIBAND_ON_DEMAND_PAGING",
        ))
        .with_feature(feature(
            "dma_buf",
            which(|it| it.dma_buf),
            "to register GPU memory, use Linux 5.12, rdma-core 34 and a NIC driver that has \
            dma-buf, or else nvidia-peermem",
        ))
}

pub fn cuda() -> Check {
    let mut exports = Vec::new();
    let try_one = |cuda::DeviceInfo { ordinal, name, numa_node, dma_buf, .. }| {
        exports.push((format!("GPU {ordinal}"), dma_buf));
        let outcome = Context::primary(ordinal).and_then(|it| try_registrar(&CudaHost::new(&it)));
        let error = outcome.err().map(|error| error.to_string());
        Device { name, numa_node, error }
    };
    let found = cuda::devices().map(|all| all.into_iter().map(try_one).collect());
    // A missing driver is among the errors that bring their own cure.
    let cure = "see what `nvidia-smi` and the kernel's log say";
    summary("cuda", found.map_err(|error| error.to_string()), "registered 2 MiB", cure)
        .with("driver_version", cuda::driver_version().ok())
        .with_feature(feature(
            "dma_buf",
            exports,
            "for a NIC to register GPU memory, use Linux 5.12, NVIDIA's open kernel modules and \
            a GPU with GPUDirect RDMA, or else nvidia-peermem",
        ))
        .with_feature(peer_memory(Path::new("/sys")))
}

/// Looks for the module by which a NIC registers GPU memory that has no dma-buf.
fn peer_memory(sysfs: &Path) -> Check {
    // The second is its name before NVIDIA's driver included it.
    let is_loaded = |module: &&str| sysfs.join("module").join(module).exists();
    let loaded = ["nvidia_peermem", "nv_peer_mem"].into_iter().find(is_loaded);
    let outcome = loaded.map(|module| format!("{module} is loaded")).ok_or("it is not loaded");
    let cure = "if a NIC must register GPU memory and either lacks dma_buf, install NVIDIA's OFED \
        and run `modprobe nvidia-peermem`";
    Check::new("nvidia_peermem", outcome, cure)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn peer_memory_is_found_under_either_name() {
        for (module, works) in [("nvidia", false), ("nvidia_peermem", true), ("nv_peer_mem", true)]
        {
            let sysfs = tempfile::tempdir().unwrap();
            std::fs::create_dir_all(sysfs.path().join("module").join(module)).unwrap();
            assert_eq!(peer_memory(sysfs.path()).works, works, "{module}");
        }
    }

    #[test]
    fn a_feature_names_the_devices_with_it_and_without() {
        let check = feature("it", vec![("a".into(), true), ("b".into(), false)], "");
        assert_eq!((check.works, &*check.detail), (true, "on a, but not on b"));
    }
}
