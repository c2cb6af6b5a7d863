//! Runs the cases in a child process, so that one that crashes or hangs is reported by its name.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;
use std::{env, panic, thread};

use crate::fault::{self, Fault, PLANS};
use crate::ledger;

/// Holds `PLAN:INDEX`, the first case to run in this very process.
const VARIABLE: &str = "FAULT";
const MOST_FAILURES: usize = 8;
/// How long a case may take. One takes milliseconds, so this leaves room for any load.
const WATCHDOG: Duration = Duration::from_secs(60);

fn parse(case: &str) -> Option<(usize, usize)> {
    let (plan, index) = case.split_once(':')?;
    Some((plan.parse().ok()?, index.parse().ok()?))
}

/// Runs the calling test in a child, from the case `first` on. It gives what the child said since
/// it named its last case, as an error if it failed.
fn run_child((plan, index): (usize, usize)) -> Result<String, String> {
    // AddressSanitizer's second stack for each new thread would double the time of a case.
    let options = env::var("ASAN_OPTIONS").unwrap_or_default();
    let mut child = Command::new(env::current_exe().unwrap())
        .args(["--exact", "--nocapture", thread::current().name().unwrap()])
        .env(VARIABLE, format!("{plan}:{index}"))
        .env("ASAN_OPTIONS", format!("detect_stack_use_after_return=0:{options}"))
        .stdout(Stdio::null())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let (pipe, (sender, lines)) = (BufReader::new(child.stderr.take().unwrap()), mpsc::channel());
    thread::spawn(move || pipe.lines().map_while(Result::ok).try_for_each(|it| sender.send(it)));
    let mut said = String::new();
    loop {
        match lines.recv_timeout(WATCHDOG) {
            Ok(line) if line.starts_with(VARIABLE) => said = line + "\n",
            Ok(line) => said += &(line + "\n"),
            Err(RecvTimeoutError::Disconnected) => break,
            Err(RecvTimeoutError::Timeout) => {
                said += "it hangs\n";
                child.kill().unwrap();
                break;
            }
        }
    }
    let status = child.wait().unwrap();
    if status.success() && !said.is_empty() { Ok(said) } else { Err(format!("{said}{status}\n")) }
}

/// Runs the calling test alone in a new process. There, `cases` is given the first case to run.
fn supervise(cases: impl FnOnce((usize, usize))) {
    if let Some(first) = env::var(VARIABLE).ok().as_deref().and_then(parse) {
        return cases(first);
    }
    let (mut next, mut failures) = (Some((0, 0)), Vec::new());
    while let Some(first) = next.take().filter(|_| failures.len() < MOST_FAILURES) {
        match run_child(first) {
            Ok(said) => println!("{}", said.lines().last().unwrap()),
            Err(said) => {
                let case = said.split(['=', '\n']).nth(1).and_then(parse);
                // Where no fault struck, the later cases would only fail in the same way.
                next = case.filter(|_| said.contains("strikes")).map(|it| (it.0, it.1 + 1));
                failures.push(said);
            }
        }
    }
    assert!(failures.is_empty(), "set {VARIABLE} to run a case again:\n\n{}", failures.join("\n"));
}

/// Runs a test that counts what its process holds. It prints a line to standard error now and then,
/// to show that it has not hung.
pub fn in_own_process(test: impl FnOnce()) {
    supervise(|_| test());
}

/// Runs `scenario` under every plan of faults, at each call in turn.
pub fn sweep<T>(can_panic: bool, scenario: impl Fn() -> T + Sync) {
    supervise(|(first_plan, mut first_index)| {
        // pinpool and the scenario catch panics, so a failed check has to end the process.
        let report = panic::take_hook();
        panic::set_hook(Box::new(move |info| {
            report(info);
            // SAFETY: it takes no pointer. Unlike `exit`, it runs no thread-local's destructor.
            unsafe { libc::_exit(1) }
        }));
        let (is_whole, mut cases) = ((first_plan, first_index) == (0, 0), 0);
        for (number, plan) in PLANS.into_iter().enumerate().skip(first_plan) {
            let panics = |fault| matches!(fault, Fault::Panic | Fault::PanicAfter);
            let first_index = std::mem::take(&mut first_index);
            if !can_panic && (panics(plan.0) || plan.1.is_some_and(panics)) {
                continue;
            }
            for index in first_index.. {
                eprintln!("{VARIABLE}={number}:{index}");
                // On a thread of its own, whose caches end with it.
                let run = || fault::inject(plan, index, || drop(scenario()));
                let has_struck = thread::scope(|scope| scope.spawn(run).join().unwrap());
                ledger::close();
                if !has_struck {
                    break;
                }
                cases += 1;
            }
        }
        assert!(!is_whole || cases >= 20, "the scenario reaches only {cases} cases");
        eprintln!("{cases} cases");
    });
}
