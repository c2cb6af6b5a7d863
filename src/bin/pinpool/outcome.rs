//! What a command returns.

/// What a command has to say, and what went wrong on the way.
pub struct Outcome {
    pub text: String,
    pub errors: Vec<String>,
}
