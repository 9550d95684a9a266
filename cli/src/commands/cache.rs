//! `mosaic-cli cache`.

use anyhow::{Context, Result};
use mosaic::DiskCache;

use crate::files;

#[derive(clap::Args)]
pub struct Args {
    /// What to do
    #[arg(value_enum, default_value_t = Action::Show)]
    action: Action,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Action {
    /// Print its folder, how many programs it holds, and their size
    Show,
    /// Remove its entries, and no other file; then show it
    Clear,
}

pub fn main(args: &Args) -> Result<()> {
    let Some(cache) = DiskCache::from_env() else {
        return files::print(
            "the cache is off: MOSAIC_CACHE_BYTES is 0, or neither MOSAIC_CACHE_DIR nor HOME is set\n",
        );
    };
    let folder = cache.folder().display();
    if args.action == Action::Clear {
        cache.clear().with_context(|| format!("cannot clear {folder}"))?;
    }
    let usage = cache.usage().with_context(|| format!("cannot read {folder}"))?;
    files::print(format!(
        "folder: {folder}\nentries: {}\nbytes: {}\nlimit: {}\n",
        usage.entries,
        usage.bytes,
        cache.limit()
    ))
}
