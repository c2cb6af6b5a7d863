//! Named areas, which outlive the processes that made them.

use std::sync::Arc;

use pinpool_core::shm::protocol::{AtomicBytes, MAX_AREA_NAME, NewArea, Platform, error, invalid};
use pinpool_core::{Error, ErrorKind};

use super::attachment::Attachment;
use super::handle::Region;

/// Bytes that belong to the region itself, and that any process finds by name.
///
/// A pool's buffers end with their process. An area lasts as long as the region, so in one that
/// [persists](super::RegionBuilder::persist) it is there for the next program that opens the file.
/// It is aligned to 128 bytes, or [to a page](Region::page_aligned_area). Any thread or process may write it at any time, so it gives no
/// references, and copies with relaxed atomic operations on aligned 32-bit words. A copy that races
/// with a write may see a part of it.
///
/// ```
/// use pinpool_posix::shm::Region;
///
/// let region = Region::builder(1 << 20).build()?;
/// region.area("settings", 64)?.write_at(0, b"fast")?;
///
/// let mut word = [0; 4];
/// region.reopen()?.find_area("settings")?.copy_to_slice(0, &mut word)?;
/// assert_eq!(&word, b"fast");
/// # Ok::<(), pinpool_core::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Area {
    bytes: AtomicBytes,
    _mapped: Arc<Attachment>,
}

impl Area {
    /// The length in bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.bytes.place().len()
    }

    /// Whether the length is zero.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The first byte.
    #[inline]
    pub fn as_ptr(&self) -> *const u8 {
        self.bytes.place().as_ptr().as_ptr()
    }

    /// The first byte, for writing.
    #[inline]
    pub fn as_mut_ptr(&mut self) -> *mut u8 {
        self.as_ptr().cast_mut()
    }

    /// Fills `to` with the bytes at `offset`, or fails if there are too few.
    pub fn copy_to_slice(&self, offset: usize, to: &mut [u8]) -> Result<(), Error> {
        self.bytes.place().range(offset, to.len()).map(|_| self.bytes.read(offset, to))
    }

    /// Copies the bytes into a new vector.
    pub fn to_vec(&self) -> Vec<u8> {
        let mut vec = vec![0; self.len()];
        self.bytes.read(0, &mut vec);
        vec
    }

    /// Overwrites the bytes at `offset`, or fails if there are too few.
    pub fn write_at(&mut self, offset: usize, from: &[u8]) -> Result<(), Error> {
        self.bytes.place().range(offset, from.len())?;
        self.bytes.write(offset, from);
        Ok(())
    }
}

impl<M> Region<M> {
    /// The area of that name, made of `len` zero bytes if there is none. Processes that race to make
    /// it all get the same one. One of another length is [`AlreadyExists`](ErrorKind::AlreadyExists).
    ///
    /// A region holds up to 256 areas, with names of up to 112 bytes. None can be removed.
    pub fn area(&self, name: &str, len: usize) -> Result<Area, Error> {
        self.find_or_add_area(name, len, NewArea::new(name.as_bytes(), len))
    }

    /// An [`area`](Self::area) that starts on a page boundary, as direct I/O needs. It takes one page
    /// more. One of that name that does not is [`AlreadyExists`](ErrorKind::AlreadyExists).
    ///
    /// Release 0.1.0 refuses to open a region that has one.
    pub fn page_aligned_area(&self, name: &str, len: usize) -> Result<Area, Error> {
        let page = crate::os::page_size();
        let area =
            self.find_or_add_area(name, len, NewArea::new(name.as_bytes(), len).aligned_to(page))?;
        if !area.as_ptr().addr().is_multiple_of(page) {
            return Err(error(ErrorKind::AlreadyExists, "the area is not page-aligned")
                .with_detail(name)
                .with_cure("choose another name"));
        }
        Ok(area)
    }

    fn find_or_add_area(&self, name: &str, len: usize, new: NewArea<'_>) -> Result<Area, Error> {
        if name.len() > MAX_AREA_NAME {
            return Err(invalid("the area's name is too long")
                .with_request(name.len())
                .with_limit("the longest", MAX_AREA_NAME));
        }
        let (platform, view) = (self.attachment(), self.attachment().view());
        let bytes = match view.find_area(name.as_bytes())? {
            Some(found) => found,
            None => platform
                .with_room(|| platform.membership()?.add_area(view, new, platform.node()))?,
        };
        if bytes.place().len() != len {
            return Err(error(ErrorKind::AlreadyExists, "the area has another length")
                .with_detail(name)
                .with_request(len)
                .with_limit("its length", bytes.place().len()));
        }
        Ok(Area { bytes, _mapped: self.attachment().clone() })
    }

    /// The area of that name, or [`NotFound`](ErrorKind::NotFound). It takes no seat, and time in
    /// proportion to the number of areas.
    pub fn find_area(&self, name: &str) -> Result<Area, Error> {
        let found = self.attachment().view().find_area(name.as_bytes())?;
        let missing =
            || error(ErrorKind::NotFound, "the region has no such area").with_detail(name);
        Ok(Area { bytes: found.ok_or_else(missing)?, _mapped: self.attachment().clone() })
    }
}
