//! The kernel's version and settings. Nothing here allocates, since the caller may be serving the
//! global allocator.

use std::fs::File;
use std::io::Read;

/// The size of an ordinary page.
#[inline]
#[allow(unsafe_code)]
pub fn page_size() -> usize {
    // SAFETY: `sysconf` takes no pointer.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// Reads the start of a small kernel file into `buffer`.
pub fn read_setting<'a>(path: &str, buffer: &'a mut [u8]) -> Option<&'a str> {
    let len = File::open(path).ok()?.read(buffer).ok()?;
    Some(str::from_utf8(&buffer[..len]).ok()?.trim())
}

/// [`read_setting`] for a file that holds one number.
pub fn read_number(path: &str) -> Option<usize> {
    read_setting(path, &mut [0; 32])?.parse().ok()
}

/// How many mappings a process may have.
pub fn max_map_count() -> usize {
    read_number("/proc/sys/vm/max_map_count").unwrap_or(65530)
}

/// The most memory that the process could use: RAM and swap, within its limit on addresses.
#[allow(unsafe_code, clippy::useless_conversion, reason = "the C types differ among targets")]
pub fn most_memory() -> usize {
    let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: 0 };
    // SAFETY: `sysinfo` is plain integers, and each call writes one value of its argument's type.
    let machine = unsafe {
        libc::getrlimit(libc::RLIMIT_AS, &mut limit);
        let mut info: libc::sysinfo = std::mem::zeroed();
        (libc::sysinfo(&mut info) == 0).then_some(info)
    };
    let memory = machine.map_or(u64::MAX, |it| {
        (u64::from(it.totalram) + u64::from(it.totalswap)).saturating_mul(it.mem_unit.into())
    });
    [usize::try_from(memory), usize::try_from(limit.rlim_cur)]
        .into_iter()
        .flatten()
        .fold(usize::MAX, usize::min)
}

/// What `uname -r` prints.
pub fn release(buffer: &mut [u8; 65]) -> Option<&str> {
    read_setting("/proc/sys/kernel/osrelease", buffer)
}

/// The first two numbers of the [`release`].
pub fn version() -> Option<(u32, u32)> {
    parse_version(release(&mut [0; 65])?)
}

fn parse_version(release: &str) -> Option<(u32, u32)> {
    let mut numbers = release.split(|c: char| !c.is_ascii_digit()).map(str::parse);
    Some((numbers.next()?.ok()?, numbers.next()?.ok()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_version_is_the_first_two_numbers() {
        assert_eq!(parse_version("5.14.0-427.el9.x86_64"), Some((5, 14)));
        assert_eq!(parse_version("6.12+bpo"), Some((6, 12)));
        assert_eq!(parse_version(""), None);
        assert!(version().unwrap() >= (3, 17));
    }
}
