//! What a pool needs to know of a source that other processes draw on too.

/// A source's other users, who cannot take a pool's idle segments back for themselves.
#[doc(hidden)]
pub trait Sharing {
    /// The bytes that each user could have if all took the same.
    fn share(&self) -> usize;

    /// A count that changes whenever a user finds no room.
    fn shortages(&self) -> u32;

    /// Tells the others that what was idle has gone back, as of that count.
    fn answer(&self, shortages: u32);

    /// After a refusal, gives the others a moment to answer, and says whether any has.
    fn wait_for_answers(&self) -> bool;
}
