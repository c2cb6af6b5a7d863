//! A send buffer's options.

use super::buffer::SendBuffer;
use super::storage::Registering;
use crate::{Access, Error, Pool, Registrar, SideTables};

/// Makes a [`SendBuffer`].
#[derive(Debug)]
#[must_use]
pub struct SendBufferBuilder<R = ()> {
    registrar: R,
    options: Options,
}

#[derive(Debug, Default)]
struct Options {
    access: Access,
    /// `Some(None)` for a name that is not known.
    sub_allocator: Option<Option<&'static str>>,
    tables: Option<SideTables>,
}

impl SendBuffer {
    /// Starts on a send buffer, which has nothing attached at first.
    pub fn builder() -> SendBufferBuilder {
        SendBufferBuilder { registrar: (), options: Options::default() }
    }
}

impl SendBufferBuilder {
    /// Registers attached memory with `registrar`, so that messages carry its keys.
    pub fn register<R: Registrar>(self, registrar: R) -> SendBufferBuilder<R> {
        SendBufferBuilder { registrar, options: self.options }
    }

    /// Builds a send buffer with `pool` attached, whose messages carry that pool's keys. Having no
    /// registrar, it can attach only pools.
    pub fn build_automatic<K: Send + Sync>(self, pool: Pool<K>) -> Result<SendBuffer<K>, Error> {
        let buffer = self.options.build(|_| Ok(None))?;
        buffer.attach_automatic(pool).map(|()| buffer)
    }
}

impl<R: Registrar> SendBufferBuilder<R> {
    /// Sets the rights to register with. Peers may read, but not write: headers live in the buffer.
    pub fn access(mut self, access: Access) -> Self {
        self.options.access = access;
        self
    }

    /// Chooses how attached memory is divided: `"queue"`, the default, as in the MPI standard's
    /// model; or `"basic"` or `"bucket"`, which keep their records in the side tables.
    pub fn sub_allocator(mut self, name: &str) -> Self {
        let known = ["basic", "bucket"].into_iter().find(|known| known.eq_ignore_ascii_case(name));
        self.options.sub_allocator = (!name.eq_ignore_ascii_case("queue")).then_some(known);
        self
    }

    /// Sets where the send buffer's own records go, which take under 1 KiB.
    pub fn side_tables(mut self, tables: SideTables) -> Self {
        self.options.tables = Some(tables);
        self
    }

    /// Builds it, with nothing attached. This allocates from the side tables.
    pub fn build(self) -> Result<SendBuffer<R::Key>, Error> {
        let access = self.options.access;
        self.options.build(|tables| Registering::new(self.registrar, access, tables).map(Some))
    }
}

impl Options {
    fn build<K: Send + Sync>(
        self,
        registrar: impl FnOnce(SideTables) -> Result<Option<Registering<K>>, Error>,
    ) -> Result<SendBuffer<K>, Error> {
        if self.access.intersects(Access::REMOTE_WRITE | Access::REMOTE_ATOMIC) {
            return Err(Error::invalid("peers may not write to a send buffer")
                .with_cure("ask for no remote right but REMOTE_READ"));
        }
        if self.sub_allocator == Some(None) {
            return Err(Error::new(crate::ErrorKind::NotFound, "no sub-allocator has that name")
                .with_cure("choose \"queue\", \"basic\" or \"bucket\""));
        }
        let tables = SideTables::or_default(self.tables)?;
        SendBuffer::new(registrar(tables)?, self.sub_allocator.flatten(), tables)
    }
}
