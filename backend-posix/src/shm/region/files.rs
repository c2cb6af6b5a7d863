//! Making, naming and inspecting the files behind regions.
#![allow(unsafe_code)]

use std::ffi::CString;
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::ptr::NonNull;

use pinpool_core::shm::protocol::{HEADER_LEN, Header, SharedBytes, error, invalid};
use pinpool_core::{Error, ErrorKind};

use super::locks::proc_path;
use crate::os;
use crate::shm::sys::os_error;

/// Where named regions live.
pub(super) const DIRECTORY: &str = "/dev/shm";

pub(super) fn path_of_name(name: &str) -> Result<PathBuf, Error> {
    let name = name.strip_prefix('/').unwrap_or(name);
    if !(1..=240).contains(&name.len()) || name.contains(['/', '\0']) {
        return Err(invalid("a region's name has 1 to 240 bytes, and no slash or NUL")
            .with_detail(format_args!("{name:?}")));
    }
    Ok(Path::new(DIRECTORY).join(format!("pinpool-{name}")))
}

/// A file with no name anywhere, on reserved huge pages of `huge_page` bytes if given.
pub(super) fn anonymous(huge_page: Option<usize>) -> io::Result<File> {
    let huge = huge_page.map_or(0, |page| libc::MFD_HUGETLB | page.ilog2() << libc::MFD_HUGE_SHIFT);
    let flags = libc::MFD_CLOEXEC | libc::MFD_ALLOW_SEALING | huge;
    // SAFETY: the name is a C string, and a descriptor that comes back is ours.
    unsafe {
        let fd = libc::memfd_create(c"pinpool".as_ptr(), flags);
        os::check(fd).map(|()| File::from_raw_fd(fd))
    }
}

/// Fixes an anonymous file's length, so that no peer can cause a SIGBUS by truncating it.
pub(super) fn seal(file: &File) -> io::Result<()> {
    let seals = libc::F_SEAL_SHRINK | libc::F_SEAL_GROW | libc::F_SEAL_SEAL;
    // SAFETY: the call takes no pointer.
    os::check(unsafe { libc::fcntl(file.as_raw_fd(), libc::F_ADD_SEALS, seals) })
}

/// A file that is not yet at its path. Openers never see it half made, and a creator that is
/// killed leaves nothing in the way of the next.
#[derive(Debug)]
pub(super) struct Draft {
    /// Its name meanwhile, on a file system that has no nameless files.
    temporary: Option<PathBuf>,
}

impl Draft {
    pub(super) fn new(path: &Path) -> io::Result<(File, Self)> {
        if path.symlink_metadata().is_ok() {
            return Err(io::Error::from_raw_os_error(libc::EEXIST));
        }
        let mut options = File::options();
        options.read(true).write(true).mode(0o600);
        let folder = path.parent().unwrap_or(path);
        let (file, temporary) = match options.clone().custom_flags(libc::O_TMPFILE).open(folder) {
            Err(cause) if matches!(cause.raw_os_error(), Some(libc::EOPNOTSUPP | libc::EISDIR)) => {
                use std::hash::{BuildHasher, RandomState};
                let name = format!(".pinpool-{:016x}", RandomState::new().hash_one(path));
                (options.create_new(true).open(folder.join(&name))?, Some(folder.join(name)))
            }
            nameless => (nameless?, None),
        };
        let draft = Self { temporary };
        // Whatever the umask.
        file.set_permissions(fs::Permissions::from_mode(0o600))?;
        Ok((file, draft))
    }

    /// Gives the file its path, unless something is there.
    pub(super) fn publish(self, file: &File, path: &Path) -> io::Result<()> {
        let (from, to) =
            (CString::new(proc_path(file))?, CString::new(path.as_os_str().as_bytes())?);
        let (here, follow) = (libc::AT_FDCWD, libc::AT_SYMLINK_FOLLOW);
        // SAFETY: both are C strings.
        os::check(unsafe { libc::linkat(here, from.as_ptr(), here, to.as_ptr(), follow) })
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        if let Some(path) = &self.temporary {
            let _ = fs::remove_file(path);
        }
    }
}

/// Reads and checks the header without mapping anything, since the file may be anything.
pub(super) fn read_header(file: &File) -> Result<Header, Error> {
    let unreadable = |cause| os_error("cannot read the region's header", &cause);
    let metadata = file.metadata().map_err(unreadable)?;
    if !metadata.is_file() {
        return Err(error(ErrorKind::Incompatible, "this is not a pinpool region"));
    }
    #[repr(align(4))]
    struct Page([u8; HEADER_LEN]);
    let mut page = Page([0; HEADER_LEN]);
    let start = &mut page.0[..metadata.len().min(HEADER_LEN as u64) as usize];
    file.read_exact_at(start, 0).map_err(unreadable)?;
    let len = start.len();
    // SAFETY: the buffer outlives this use of it.
    Header::read(unsafe { SharedBytes::new(NonNull::from(start).cast(), len) }, metadata.len())
}

/// Opens what may be a region, without hanging on what is not.
pub(super) fn open(path: &Path) -> io::Result<File> {
    File::options()
        .read(true)
        .write(true)
        .custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY)
        .open(path)
}

/// Makes the descriptor of `file` refer to the open file of `other`.
pub(super) fn redirect(file: &File, other: &File) {
    // SAFETY: both descriptors are open, and that of `file` stays so.
    unsafe { libc::dup3(other.as_raw_fd(), file.as_raw_fd(), libc::O_CLOEXEC) };
}
