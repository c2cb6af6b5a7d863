//! The mappings of this process, and what kind each one is. Nothing here allocates.

use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::os::fd::AsRawFd;

const PATH: &str = "/proc/thread-self/maps";

/// What lies behind a mapping.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Backing {
    /// No file that anyone can open.
    Anonymous,
    /// Anonymous memory that `brk` grows.
    Heap,
    /// A segment that `shmat` attached.
    SystemV,
    /// Any other file, such as the one behind a shared anonymous mapping.
    File,
}

impl Backing {
    fn of(has_file: bool, name: &[u8]) -> Self {
        match name {
            b"[heap]" => Self::Heap,
            // Private anonymous huge pages have an inode, but no one can open it.
            b"/anon_hugepage (deleted)" => Self::Anonymous,
            _ if !has_file => Self::Anonymous,
            _ if name.starts_with(b"/SYSV") => Self::SystemV,
            _ => Self::File,
        }
    }
}

/// One line of the kernel's list.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mapping {
    /// The first address.
    pub start: usize,
    /// The address after the last.
    pub end: usize,
    /// Its `PROT_READ`, `PROT_WRITE` and `PROT_EXEC` bits.
    pub protection: u8,
    /// Whether it was mapped with `MAP_SHARED`.
    pub is_shared: bool,
    /// What lies behind it.
    pub backing: Backing,
}

impl Mapping {
    /// Its addresses.
    pub fn range(&self) -> Range<usize> {
        self.start..self.end
    }

    /// Whether only this process's own calls can change its pages.
    pub fn is_private_anonymous(&self) -> bool {
        !self.is_shared && matches!(self.backing, Backing::Anonymous | Backing::Heap)
    }
}

/// A `struct procmap_query`, of Linux 6.11.
#[derive(Default)]
#[repr(C)]
struct Query {
    size: u64,
    flags: u64,
    addr: u64,
    start: u64,
    end: u64,
    mapping_flags: u64,
    page_size: u64,
    offset: u64,
    inode: u64,
    device: [u32; 2],
    name_size: u32,
    build_id_size: u32,
    name: u64,
    build_id: u64,
}

const QUERY: libc::Ioctl = libc::_IOWR::<Query>(b'f' as u32, 17);
const COVERING_OR_NEXT: u64 = 0x10;
const SHARED: u64 = 0x08;

/// Holds the list open if the kernel can be asked about one address, which works even after the
/// thread that opened it has exited. If not, each use reads the list afresh.
#[derive(Debug)]
pub struct Mappings(Option<File>);

impl Mappings {
    /// Fails if `/proc` is not mounted.
    pub fn open() -> io::Result<Self> {
        Ok(Self(Some(File::open(PATH)?).filter(|file| query(file, 0).is_ok())))
    }

    /// Gives `visit` the mappings that end above `addr`, in order, for as long as it says yes.
    pub fn each_from(
        &self,
        mut addr: usize,
        mut visit: impl FnMut(Mapping) -> bool,
    ) -> io::Result<()> {
        let Some(file) = &self.0 else { return read_from(addr, visit) };
        while let Some(mapping) = query(file, addr)?.filter(|&mapping| visit(mapping)) {
            addr = mapping.end;
        }
        Ok(())
    }

    /// The mapping that holds `addr`, if there is one and the list can be read.
    pub fn at(&self, addr: usize) -> Option<Mapping> {
        let mut first = None;
        self.each_from(addr, |mapping| first.replace(mapping).is_some()).ok()?;
        first.filter(|mapping| mapping.start <= addr)
    }
}

#[allow(unsafe_code)]
fn query(file: &File, addr: usize) -> io::Result<Option<Mapping>> {
    // Holds each name that `Backing` looks for.
    let mut name = [0_u8; 32];
    let mut ask = |name_size: usize| {
        let mut query = Query {
            size: size_of::<Query>() as u64,
            flags: COVERING_OR_NEXT,
            addr: addr as u64,
            name_size: name_size as u32,
            name: if name_size == 0 { 0 } else { name.as_mut_ptr().expose_provenance() as u64 },
            ..Query::default()
        };
        // SAFETY: the kernel writes to the query, and at most `name_size` bytes of the name.
        crate::check(unsafe { libc::ioctl(file.as_raw_fd(), QUERY, &raw mut query) })
            .map(|()| query)
    };
    let found = match ask(32) {
        Err(error) if error.raw_os_error() == Some(libc::ENAMETOOLONG) => ask(0),
        result => result,
    };
    let found = match found {
        Err(error) if error.raw_os_error() == Some(libc::ENOENT) => return Ok(None),
        result => result?,
    };
    // The size counts a terminator.
    let name = &name[..found.name_size.saturating_sub(1) as usize];
    Ok(Some(Mapping {
        start: found.start as usize,
        end: found.end as usize,
        protection: found.mapping_flags as u8 & 7,
        is_shared: found.mapping_flags & SHARED != 0,
        backing: Backing::of(found.inode != 0 || found.device != [0; 2], name),
    }))
}

fn read_from(mut addr: usize, mut visit: impl FnMut(Mapping) -> bool) -> io::Result<()> {
    // Only a long name makes a line longer, and its end does not matter.
    let (mut file, mut chunk, mut line, mut len) = (File::open(PATH)?, [0; 4096], [0; 160], 0);
    loop {
        let read = match file.read(&mut chunk) {
            Ok(0) => return Ok(()),
            Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
            result => result?,
        };
        for piece in chunk[..read].split_inclusive(|&byte| byte == b'\n') {
            len += io::Write::write(&mut &mut line[len..], piece)?;
            if !piece.ends_with(b"\n") {
                continue;
            }
            let mapping = parse(line[..len].trim_ascii_end()).ok_or(io::ErrorKind::InvalidData)?;
            len = 0;
            // A list that changes while it is read can repeat itself.
            if mapping.end > addr {
                if !visit(mapping) {
                    return Ok(());
                }
                addr = mapping.end;
            }
        }
    }
}

/// `start-end perms offset device inode name`
fn parse(line: &[u8]) -> Option<Mapping> {
    let mut fields = line.splitn(6, |&byte| byte == b' ');
    let (start, end) = str::from_utf8(fields.next()?).ok()?.split_once('-')?;
    let (permissions, device, inode) = (fields.next()?, fields.nth(1)?, fields.next()?);
    let name = fields.next().unwrap_or_default().trim_ascii_start();
    // The vsyscall page of a 64-bit kernel can lie beyond `usize`.
    let address = |hex| Some(u64::from_str_radix(hex, 16).ok()?.try_into().unwrap_or(usize::MAX));
    let bits = permissions.iter().zip([1, 2, 4]).filter(|(letter, _)| **letter != b'-');
    Some(Mapping {
        start: address(start)?,
        end: address(end)?,
        protection: bits.map(|(_, bit)| bit).sum(),
        is_shared: permissions.ends_with(b"s"),
        backing: Backing::of(inode != b"0" || device != b"00:00", name),
    })
}

#[cfg(test)]
mod tests {
    use super::Backing::*;
    use super::*;

    #[test]
    fn lines_tell_files_from_anonymous_memory() {
        let kind = |line: &str| parse(line.as_bytes()).map(|m| (m.is_shared, m.backing));
        assert_eq!(kind("1000-3000 rw-p 00000000 00:00 0"), Some((false, Anonymous)));
        assert_eq!(kind("1000-3000 rw-p 00000000 00:00 0      [heap]"), Some((false, Heap)));
        assert_eq!(kind("1000-3000 rw-p 00001000 fe:00 81     /a b"), Some((false, File)));
        assert_eq!(
            kind("1000-3000 rw-s 00000000 00:01 0  /SYSV0 (deleted)"),
            Some((true, SystemV))
        );
        assert_eq!(kind("0-1 rw-p 0 00:0f 9   /anon_hugepage (deleted)"), Some((false, Anonymous)));
        assert_eq!(kind("1000 rw-p"), None);
    }

    // An emulator shows its own mappings.
    #[test]
    fn asking_and_reading_agree_after_the_opening_thread_has_exited_native() {
        static IN_THE_PROGRAM: u8 = 1;
        let on_the_heap = Box::new(1_u8);
        let opened = std::thread::spawn(Mappings::open).join().unwrap().unwrap();
        for mappings in [opened, Mappings(None)] {
            let kind = |ptr: *const u8| {
                let mapping = mappings.at(ptr.addr()).unwrap();
                assert!(mapping.range().contains(&ptr.addr()));
                (mapping.is_shared, mapping.is_private_anonymous(), mapping.protection & 3)
            };
            assert_eq!(kind(&IN_THE_PROGRAM), (false, false, 1));
            assert_eq!(kind(&*on_the_heap), (false, true, 3));
            assert_eq!(mappings.at(0), None);
        }
    }
}
