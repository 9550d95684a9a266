//! One module for each subcommand.

pub mod cache;
pub mod compile;
pub mod doctor;
pub mod inspect;
pub mod opt;
pub mod profile;
pub mod run;

/// An error that the command line alone shows, so that the exit status is 2.
pub fn bad_usage(message: &str) -> anyhow::Error {
    clap::Error::raw(clap::error::ErrorKind::ArgumentConflict, format!("{message}\n")).into()
}
