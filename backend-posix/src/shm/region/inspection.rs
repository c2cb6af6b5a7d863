//! Looking at a region from outside, for `pinpool inspect`.

use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use pinpool_core::shm::PeerId;
use pinpool_core::shm::protocol::Header;
use pinpool_core::shm::protocol::{ObjectEntry, Signals, Standing, Table, View, error, is_alive};
use pinpool_core::{Error, ErrorKind};

use super::files;
use super::locks::LockFile;
use super::mapping::Mapping;
use crate::shm::sys::os_error;

/// A region that is mapped read-only, with no seat and no lock. It may change in any release.
#[derive(Debug)]
pub struct Inspection {
    view: View,
    locks: LockFile,
    _mapping: Mapping,
}

impl Inspection {
    /// The file of the region that has this name.
    pub fn path_of_name(name: &str) -> Result<PathBuf, Error> {
        files::path_of_name(name)
    }

    /// Opens a region's file, which need only be readable.
    pub fn open(path: &Path) -> Result<Self, Error> {
        let open = || {
            let file = File::options()
                .read(true)
                .custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY)
                .open(path);
            let file = file.map_err(|cause| os_error("cannot open the region", &cause))?;
            let header = files::read_header(&file)?;
            let mapping = Mapping::read_only(&file, header.size.max(1))
                .map_err(|cause| os_error("cannot map the region", &cause))?;
            let view = View::new(mapping.bytes(), header, Signals { wake: |_| (), barrier: false })
                .map_err(|_| error(ErrorKind::Corrupt, "the region's tables do not fit in it"))?;
            Ok(Self { view, locks: LockFile::read_only(&file)?, _mapping: mapping })
        };
        open().map_err(|error: Error| error.with_detail(path.display()))
    }

    /// The settings that it was created with.
    pub fn header(&self) -> Header {
        *self.view.header()
    }

    /// Whether any process has it open.
    pub fn is_in_use(&self) -> bool {
        self.locks.is_open_elsewhere()
    }

    /// The chunks in all, those that are free, and those that objects have.
    pub fn chunks(&self) -> [usize; 3] {
        [self.view.chunks(), self.view.free_chunks_count(), self.view.object_chunks_count()]
    }

    /// Each seat in use, with its chunks. A tenant whose death no one has noticed is gone here.
    pub fn seats(&self) -> Vec<(PeerId, Standing, usize)> {
        let mut chunks = vec![0; self.header().seats];
        for owner in self.view.chunk_owners() {
            chunks.get_mut(owner.seat()).into_iter().for_each(|count| *count += 1);
        }
        let seat = |(id, standing): (PeerId, _)| {
            let standing = if is_alive(&self.locks, id.seat()) { standing } else { Standing::Gone };
            (id, standing, chunks[id.seat()])
        };
        self.view.tenants().map(seat).collect()
    }

    /// Gives `visit` each area's name, length and chunks. The table of objects has no name here.
    pub fn areas(&self, mut visit: impl FnMut(Option<&[u8]>, usize, usize)) -> Result<(), Error> {
        self.view.each_area(|name, bytes, chunks| {
            visit(Some(name).filter(|&name| name != Table::NAME), bytes.len(), chunks.len());
        })
    }

    /// Gives `visit` each object with its name and holders, and says how many there is room for.
    pub fn objects(
        &self,
        mut visit: impl FnMut(ObjectEntry, Option<Vec<u8>>, Vec<PeerId>),
    ) -> Result<Option<usize>, Error> {
        let Some(table) = Table::find(&self.view)? else { return Ok(None) };
        for entry in table.entries() {
            visit(entry, table.name_of(entry.id), table.holders_of(entry.id).collect());
        }
        Ok(Some(table.capacity()))
    }
}
