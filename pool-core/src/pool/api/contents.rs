//! Reads and writes the bytes of buffers, parts and frozen slices, as far as their memory allows.
//!
//! Each has `len` initialised bytes at `as_ptr`, which nothing in this process writes while it is
//! borrowed. A buffer or a part is also the only owner of `capacity` bytes there.
#![allow(unsafe_code)]

use core::mem::MaybeUninit;
use core::ops::{Deref, DerefMut};

use super::buffer::Buffer;
use super::frozen::Frozen;
use super::part::Part;
use super::registered::Registered;
use crate::{Addressable, Error, ErrorKind, Mode, Readable};

macro_rules! readable {
    ($($type:ident),+) => {$(
        impl<K, M: Addressable> $type<K, M> {
            /// Fills `out` from the initialised bytes at `offset`, or fails if there are too few.
            pub fn copy_to_slice(&self, offset: usize, out: &mut [u8]) -> Result<(), Error> {
                if offset.checked_add(out.len()).is_none_or(|end| end > self.len()) {
                    return Err(Error::invalid("the range is not inside the initialised bytes")
                        .with_request(offset.saturating_add(out.len()))
                        .with_limit("the length", self.len()));
                }
                let (to, count) = (out.as_mut_ptr(), out.len());
                // SAFETY: the bytes read are initialised, and `out` is exclusive.
                unsafe { self.as_ptr().add(offset).copy_to_nonoverlapping(to, count) };
                Ok(())
            }
        }

        impl<K, M: Readable> Deref for $type<K, M> {
            type Target = [u8];

            #[inline]
            fn deref(&self) -> &[u8] {
                // SAFETY: the first `len` bytes are initialised, and not written during the borrow.
                unsafe { core::slice::from_raw_parts($type::as_ptr(self), $type::len(self)) }
            }
        }

        impl<K, M: Readable> AsRef<[u8]> for $type<K, M> {
            fn as_ref(&self) -> &[u8] {
                self
            }
        }

        impl<K, M: Mode> Registered<K> for $type<K, M> {
            #[inline]
            fn as_ptr(&self) -> *const u8 {
                $type::as_ptr(self)
            }

            #[inline]
            fn len(&self) -> usize {
                $type::len(self)
            }

            #[inline]
            fn keys(&self) -> &K {
                $type::keys(self)
            }
        }
    )+};
}

macro_rules! writable {
    ($($type:ident),+) => {$(
        impl<K, M: Addressable> $type<K, M> {
            /// Appends `bytes`, or fails and changes nothing if they do not fit in the capacity.
            #[inline]
            pub fn extend_from_slice(&mut self, bytes: &[u8]) -> Result<(), Error> {
                let (len, count) = (self.len(), bytes.len());
                if count > self.capacity() - len {
                    return Err(Error::new(ErrorKind::TooLarge, "the bytes do not fit in the buffer")
                        .with_request(count)
                        .with_limit("the capacity", self.capacity())
                        .with_usage(len));
                }
                // SAFETY: the bytes lie inside the capacity, which `&mut self` keeps from being
                // borrowed, and the copy initialises them.
                unsafe {
                    self.as_mut_ptr().add(len).copy_from_nonoverlapping(bytes.as_ptr(), count);
                    self.set_len(len + count);
                }
                Ok(())
            }

            /// Sets the length to `len`, and any new bytes to `value`. Fails above the capacity.
            pub fn resize(&mut self, len: usize, value: u8) -> Result<(), Error> {
                if len > self.capacity() {
                    return Err(Error::new(ErrorKind::TooLarge, "the length does not fit in the buffer")
                        .with_request(len)
                        .with_limit("the capacity", self.capacity()));
                }
                let old = self.len();
                // SAFETY: the new bytes lie inside the capacity, and the write initialises them.
                unsafe {
                    self.as_mut_ptr().add(old).write_bytes(value, len.saturating_sub(old));
                    self.set_len(len);
                }
                Ok(())
            }
        }

        impl<K, M: Readable> $type<K, M> {
            /// The bytes between the length and the capacity.
            #[inline]
            pub fn spare_capacity_mut(&mut self) -> &mut [MaybeUninit<u8>] {
                let (len, spare) = (self.len(), self.capacity() - self.len());
                // SAFETY: they lie inside the capacity, which has no other owner.
                unsafe { core::slice::from_raw_parts_mut(self.as_mut_ptr().add(len).cast(), spare) }
            }

            /// Lends `read` up to `most` bytes of the spare room, and appends as many of them as it
            /// says it has filled: `buffer.read_with(4096, |room| stream.read(room))`.
            ///
            /// The room is zeroed first, which `pinpool::posix::ReadFrom` avoids for a file
            /// descriptor. If `read` fails or panics, the length stays as it was.
            ///
            /// # Panics
            ///
            /// If `read` returns more than the length of the room.
            pub fn read_with<E>(
                &mut self,
                most: usize,
                read: impl FnOnce(&mut [u8]) -> Result<usize, E>,
            ) -> Result<usize, E> {
                let count = lend_zeroed(self.spare_capacity_mut(), most, read)?;
                // SAFETY: that many bytes of the spare room have been initialised.
                unsafe { self.set_len(self.len() + count) };
                Ok(count)
            }
        }

        impl<K, M: Readable> DerefMut for $type<K, M> {
            #[inline]
            fn deref_mut(&mut self) -> &mut [u8] {
                // SAFETY: the first `len` bytes are initialised, and have no other owner.
                unsafe { core::slice::from_raw_parts_mut($type::as_mut_ptr(self), $type::len(self)) }
            }
        }

        impl<K, M: Readable> AsMut<[u8]> for $type<K, M> {
            fn as_mut(&mut self) -> &mut [u8] {
                self
            }
        }

        /// Appends as much as fits in the capacity, so that `write_all` of more is `WriteZero`.
        #[cfg(feature = "std")]
        impl<K, M: Addressable> std::io::Write for $type<K, M> {
            #[inline]
            fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
                let count = bytes.len().min(self.capacity() - self.len());
                self.extend_from_slice(&bytes[..count])?;
                Ok(count)
            }

            fn write_vectored(&mut self, slices: &[std::io::IoSlice<'_>]) -> std::io::Result<usize> {
                slices.iter().map(|bytes| self.write(bytes)).sum()
            }

            fn flush(&mut self) -> std::io::Result<()> {
                Ok(())
            }
        }
    )+};
}

readable!(Buffer, Part, Frozen);
writable!(Buffer, Part);

/// On success, as many bytes as it returns are initialised at the front of `spare`.
#[inline]
fn lend_zeroed<E>(
    spare: &mut [MaybeUninit<u8>],
    most: usize,
    read: impl FnOnce(&mut [u8]) -> Result<usize, E>,
) -> Result<usize, E> {
    let len = most.min(spare.len());
    spare[..len].fill(MaybeUninit::new(0));
    // SAFETY: they have just been zeroed.
    let count = read(unsafe { spare[..len].assume_init_mut() })?;
    assert!(count <= len, "a read claims to have filled {count} bytes of {len}");
    Ok(count)
}
