//! The first page of a region: what it is, and the few numbers from which its layout follows.

use super::errors::{Damage, error};
use super::shared_bytes::SharedBytes;
use super::step::step;
use crate::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use crate::{Error, ErrorKind};

/// The version of the region layout that this release writes.
pub const LAYOUT_VERSION: u32 = 1;
/// The bytes that a header takes. Those not named below are zero, and reserved.
pub const HEADER_LEN: usize = 4096;
/// The most seats that a region can have.
pub const MAX_SEATS: usize = 4096;
/// The most ranges that can be bound to NUMA nodes.
pub const MAX_PLACEMENTS: usize = 64;

const MAGIC: [u32; 2] = [u32::from_ne_bytes(*b"PINP"), u32::from_ne_bytes(*b"OOL\x1a")];
const VERSION: usize = 8;
const READY: usize = 12;
const CHECKSUM: usize = 16;
/// The checksum covers the words from here to [`FIELDS_END`].
const FIELDS: usize = 20;
const FIELDS_END: usize = 128;
const FIELD_COUNT: usize = (FIELDS_END - FIELDS) / 4;
/// A count of the claims that have failed.
pub(super) const SHORTAGES: usize = 128;
/// How many objects the table is to have room for, or 0 for the default.
#[cfg(feature = "alloc")]
pub(super) const OBJECT_CAPACITY: usize = 192;
/// A count of the changes of seats that not every endpoint was rung for.
pub(super) const CHANGES: usize = 132;
const PLACEMENTS: usize = 256;
pub(super) const DIRECTORY: usize = 1024;

/// Bits of the second field. A reader ignores those it does not know, whereas it refuses any
/// unknown bit of the first field.
const PERSIST: u32 = 1;
/// A bit of the first field: some area does not start right after its label.
const ALIGNED_AREAS: u32 = 1 << 8;

/// The settings that a region was created with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    /// The whole region, in bytes.
    pub size: u64,
    /// The unit in which space is claimed: a power of two from 4 KiB to 1 GiB.
    pub chunk_size: usize,
    /// How many processes can hold a seat at once.
    pub seats: usize,
    /// Whether its file outlives its users.
    pub persist: bool,
}

/// A run of chunks that lies on one NUMA node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Placement {
    /// The first chunk.
    pub start: u32,
    /// The chunk after the last.
    pub end: u32,
    /// The node.
    pub node: u32,
}

/// FNV-1a, a word at a time.
fn checksum(fields: &[u32]) -> u32 {
    fields.iter().fold(0x811c_9dc5, |sum, field| (sum ^ field).wrapping_mul(0x0100_0193))
}

impl Header {
    /// Says what is wrong with the settings.
    pub fn check(&self) -> Result<(), Error> {
        if !(1..=MAX_SEATS).contains(&self.seats) {
            return Err(error(ErrorKind::InvalidArgument, "the number of seats is out of range")
                .with_count_limit("the most", MAX_SEATS));
        }
        if !self.chunk_size.is_power_of_two() || !(4096..=1 << 30).contains(&self.chunk_size) {
            let why = "the chunk size is not a power of two from 4 KiB to 1 GiB";
            return Err(error(ErrorKind::InvalidArgument, why).with_request(self.chunk_size));
        }
        Ok(())
    }

    /// Makes a region of `bytes`, which are all zero.
    pub fn write(&self, bytes: SharedBytes, placements: &[Placement]) {
        bytes.word(0).store(MAGIC[0], Relaxed);
        bytes.word(4).store(MAGIC[1], Relaxed);
        bytes.word(VERSION).store(LAYOUT_VERSION, Relaxed);
        step("create: mid-header");
        let mut fields = [0; FIELD_COUNT];
        fields[..6].copy_from_slice(&[
            0,
            if self.persist { PERSIST } else { 0 },
            self.size as u32,
            (self.size >> 32) as u32,
            self.chunk_size as u32,
            self.seats as u32,
        ]);
        for (index, field) in fields.into_iter().enumerate() {
            bytes.word(FIELDS + 4 * index).store(field, Relaxed);
        }
        bytes.word(CHECKSUM).store(checksum(&fields), Relaxed);
        for (index, run) in placements.iter().take(MAX_PLACEMENTS).enumerate() {
            for (field, value) in [run.start, run.end, run.node].into_iter().enumerate() {
                bytes.word(PLACEMENTS + 12 * index + 4 * field).store(value, Relaxed);
            }
        }
        // Release: whoever sees it ready sees the fields.
        bytes.word(READY).store(1, Release);
    }

    /// Reads the header from the first bytes of something that is `len` bytes long.
    pub fn read(bytes: SharedBytes, len: u64) -> Result<Self, Error> {
        let word = |at: usize| if at + 4 <= bytes.len() { bytes.word(at).load(Acquire) } else { 0 };
        let ready = word(READY);
        let magic = [word(0), word(4)];
        let begun = magic == MAGIC;
        if !begun && (magic != [0, 0] || ready != 0 || (1..8).contains(&len)) {
            return Err(error(ErrorKind::Incompatible, "this is not a pinpool region"));
        }
        let truncated = |needed: u64| {
            Error::from(Damage("the region is truncated"))
                .with_request(needed.try_into().unwrap_or(usize::MAX))
                .with_limit("its length", len.try_into().unwrap_or(usize::MAX))
        };
        if begun && bytes.len() < HEADER_LEN {
            return Err(truncated(HEADER_LEN as u64));
        }
        if ready == 0 {
            return Err(error(ErrorKind::NotReady, "the region is only half made"));
        }
        let newer = |why| error(ErrorKind::Incompatible, why).with_cure("upgrade pinpool");
        let version = word(VERSION);
        if version != LAYOUT_VERSION {
            return Err(newer("the region has another layout version")
                .with_detail(version)
                .with_count_limit("the newest known here", LAYOUT_VERSION as usize));
        }
        let fields: [u32; FIELD_COUNT] = core::array::from_fn(|index| word(FIELDS + 4 * index));
        // `require_aligned_areas` changes two words, and may have got through only one of them.
        let sum = word(CHECKSUM);
        if checksum(&fields) != sum
            && checksum(&with_required(fields, fields[0] ^ ALIGNED_AREAS)) != sum
        {
            return Err(Damage("the region's header fails its checksum").into());
        }
        let [required, options, low, high, chunk_size, seats, ..] = fields;
        if required & !ALIGNED_AREAS != 0 {
            return Err(newer("the region needs features of a newer release"));
        }
        let header = Self {
            size: u64::from(low) | u64::from(high) << 32,
            chunk_size: chunk_size as usize,
            seats: seats as usize,
            persist: options & PERSIST != 0,
        };
        header.check().map_err(|_| Damage("the region's header holds impossible settings"))?;
        if header.size > len { Err(truncated(header.size)) } else { Ok(header) }
    }
}

fn with_required(mut fields: [u32; FIELD_COUNT], required: u32) -> [u32; FIELD_COUNT] {
    fields[0] = required;
    fields
}

/// Makes releases that know no aligned areas refuse the region from now on.
pub(super) fn require_aligned_areas(bytes: SharedBytes) {
    bytes.word(FIELDS).fetch_or(ALIGNED_AREAS, Relaxed);
    step("area: required");
    let fields: [u32; FIELD_COUNT] =
        core::array::from_fn(|index| bytes.word(FIELDS + 4 * index).load(Relaxed));
    bytes.word(CHECKSUM).store(checksum(&fields), Release);
}

/// The runs bound to nodes. They are hints: the caller clamps them.
pub(super) fn placements(bytes: SharedBytes) -> impl Iterator<Item = Placement> {
    (0..MAX_PLACEMENTS)
        .map(move |index| {
            let field = |at| bytes.word(PLACEMENTS + 12 * index + at).load(Relaxed);
            Placement { start: field(0), end: field(4), node: field(8) }
        })
        .take_while(|run| run.end != 0)
}
