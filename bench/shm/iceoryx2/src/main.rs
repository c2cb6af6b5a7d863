//! iceoryx2's publish and subscribe, as a worker of the shared-memory benchmark.

use harness::worker::{Channel, Worker};
use iceoryx2::port::publisher::Publisher;
use iceoryx2::port::subscriber::Subscriber;
use iceoryx2::prelude::*;

struct Pair {
    publisher: Publisher<ipc::Service, [u8], ()>,
    subscriber: Subscriber<ipc::Service, [u8], ()>,
    /// For a sample that is lent rather than copied: whether one word is written and read.
    lent: Option<bool>,
}

impl Channel for Pair {
    #[inline]
    fn put(&mut self, bytes: &[u8]) {
        let mut sample = self.publisher.loan_slice_uninit(bytes.len()).unwrap();
        let sample = if let Some(is_touched) = self.lent {
            if is_touched {
                sample.payload_mut()[..8].iter_mut().for_each(|byte| _ = byte.write(1));
            }
            // SAFETY: shared memory starts zeroed.
            unsafe { sample.assume_init() }
        } else {
            sample.write_from_slice(bytes)
        };
        assert_eq!(sample.send().unwrap(), 1);
    }

    #[inline]
    fn get(&mut self, sink: &mut Vec<u8>) {
        loop {
            if let Some(sample) = self.subscriber.receive().unwrap() {
                if let Some(is_touched) = self.lent {
                    let word = if is_touched { &sample[..8] } else { &[1; 8] };
                    return sink[sample.len() - 8..].copy_from_slice(word);
                }
                sink.clear();
                return sink.extend_from_slice(&sample);
            }
        }
    }
}

fn main() {
    let worker = Worker::start(&std::env::args().skip(1).collect::<Vec<_>>());
    set_log_level(LogLevel::Error);
    let prefix = format!("pinpool-bench{}_", worker.folder.file_name().unwrap().display());
    run(&worker, &prefix);
    // It leaves a management segment behind.
    for entry in std::fs::read_dir("/dev/shm").unwrap().flatten() {
        let name = entry.file_name().to_string_lossy().into_owned();
        if name.starts_with(&prefix) && name.ends_with("global_mgmt") {
            let _ = std::fs::remove_file(entry.path());
        }
    }
}

fn run(worker: &Worker, prefix: &str) {
    let mut config = Config::default();
    config.global.prefix = FileName::new(prefix.as_bytes()).unwrap();
    config.global.set_root_path(&Path::new(worker.folder.to_str().unwrap().as_bytes()).unwrap());
    let node = NodeBuilder::new().config(&config).create::<ipc::Service>().unwrap();
    let services = [worker.role, 1 - worker.role].map(|from| {
        let name = format!("{}/{from}", worker.folder.display());
        (node.service_builder(&name.as_str().try_into().unwrap()).publish_subscribe::<[u8]>())
            .max_publishers(1)
            .max_subscribers(1)
            .history_size(0)
            .subscriber_max_buffer_size(if worker.kind == "stream" { 512 } else { 1 })
            .enable_safe_overflow(worker.kind != "stream")
            .open_or_create()
            .unwrap()
    });
    let subscriber = services[1].subscriber_builder().create().unwrap();
    while services[0].dynamic_config().number_of_subscribers() == 0 {
        std::thread::yield_now();
    }
    let publisher = (services[0].publisher_builder().initial_max_slice_len(worker.size))
        .backpressure_strategy(BackpressureStrategy::RetryUntilDelivered)
        .create()
        .unwrap();
    let lent = match &*worker.kind {
        "handover" => Some(true),
        "untouched" => Some(false),
        _ => None,
    };
    worker.serve_messages(&mut Pair { publisher, subscriber, lent });
}
