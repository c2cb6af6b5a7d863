//! Finding and removing the files of regions whose processes have all died.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use pinpool_core::shm::protocol::error;
use pinpool_core::{Error, ErrorKind};

use super::files;
use super::locks::{LockFile, is_at};
use crate::shm::sys::os_error;

/// The file of a region that no process has open, and that was not meant to persist.
///
/// A file that is not a whole region, in a layout known to this release, is never one.
///
/// ```no_run
/// for leftover in pinpool_posix::shm::Leftover::list()? {
///     println!("removing {}", leftover.path().display());
///     leftover.remove()?;
/// }
/// # Ok::<(), pinpool_core::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
pub struct Leftover {
    path: PathBuf,
    size: u64,
}

/// Opens `path` if it is a region that should end with its users.
fn open_transient(path: &Path) -> Option<(File, LockFile, u64)> {
    path.symlink_metadata().ok().filter(|metadata| metadata.is_file())?;
    // Other programs' files are only read.
    let header = files::read_header(&File::open(path).ok()?).ok().filter(|it| !it.persist)?;
    let file = files::open(path).ok().filter(|file| files::read_header(file) == Ok(header))?;
    let locks = LockFile::new(&file).ok()?;
    Some((file, locks, header.size))
}

/// Removes the file at `path` if it is a leftover.
pub(super) fn remove_at(path: &Path) -> Result<(), Error> {
    match open_transient(path) {
        Some((_, locks, _)) if !locks.depart_last() => {
            Err(error(ErrorKind::Busy, "the region is in use"))
        }
        Some((file, _keeps_openers_out, _)) if is_at(&file, path) => {
            fs::remove_file(path).map_err(|cause| os_error("cannot remove it", &cause))
        }
        _ => Err(error(ErrorKind::NotFound, "the leftover is no longer there")),
    }
}

impl Leftover {
    /// The leftovers of named regions that this user may open.
    pub fn list() -> Result<Vec<Self>, Error> {
        let is_ours = |name: &[u8]| name.starts_with(b"pinpool-");
        Self::search(Path::new(files::DIRECTORY), is_ours)
    }

    /// The leftovers directly in `folder`, whatever their names.
    pub fn list_in(folder: impl AsRef<Path>) -> Result<Vec<Self>, Error> {
        Self::search(folder.as_ref(), |_| true)
    }

    fn search(folder: &Path, wanted: impl Fn(&[u8]) -> bool) -> Result<Vec<Self>, Error> {
        let entries = fs::read_dir(folder).map_err(|cause| {
            os_error("cannot list the folder", &cause).with_detail(folder.display())
        })?;
        let entries =
            entries.flatten().filter(|entry| wanted(entry.file_name().as_encoded_bytes()));
        let mut found: Vec<_> = entries.filter_map(|entry| Self::at(entry.path()).ok()).collect();
        found.sort_by(|a, b| a.path.cmp(&b.path));
        Ok(found)
    }

    /// The leftover at `path`. A live region there is [`Busy`](ErrorKind::Busy), and anything else
    /// is [`NotFound`](ErrorKind::NotFound).
    pub fn at(path: impl AsRef<Path>) -> Result<Self, Error> {
        let path = path.as_ref();
        match open_transient(path) {
            Some((_, locks, _)) if locks.is_open_elsewhere() => {
                Err(error(ErrorKind::Busy, "the region is in use"))
            }
            Some((_, _, size)) => Ok(Self { path: path.to_owned(), size }),
            None => Err(error(ErrorKind::NotFound, "no leftover region is there")),
        }
        .map_err(|error| error.with_detail(path.display()))
    }

    /// The file.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The bytes that it takes.
    pub fn size(&self) -> u64 {
        self.size
    }

    /// Removes the file, after checking again. If a live region has the name by now, that is
    /// [`Busy`](ErrorKind::Busy), and anything else there is [`NotFound`](ErrorKind::NotFound).
    pub fn remove(&self) -> Result<(), Error> {
        remove_at(&self.path).map_err(|error| error.with_detail(self.path.display()))
    }
}
