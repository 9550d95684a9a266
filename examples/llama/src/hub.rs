//! Models by their names on the Hugging Face Hub, through the cache that Python's client uses too.

use std::path::PathBuf;

use anyhow::{Context, Result};
use hf_hub::progress::{DownloadEvent, ProgressEvent, ProgressHandler};
use hf_hub::{HFClientSync, HFError, split_id};
use indicatif::{ProgressBar, ProgressFinish};

use crate::checkpoint::{INDEX, WHOLE, shards};

const OPTIONAL: [&str; 3] = ["generation_config.json", "tokenizer_config.json", "chat_template.jinja"];

struct Bar(ProgressBar);

impl ProgressHandler for Bar {
    fn on_progress(&self, event: &ProgressEvent) {
        let ProgressEvent::Download(event) = event else { return };
        match event {
            DownloadEvent::Start { total_bytes, .. } => self.0.set_length(*total_bytes),
            DownloadEvent::Progress { files } => {
                files.iter().for_each(|file| self.0.set_position(file.bytes_completed))
            }
            DownloadEvent::AggregateProgress { bytes_completed, .. } => self.0.set_position(*bytes_completed),
            DownloadEvent::Complete => {}
        }
    }
}

/// The folder with the model's files. Once they are all there, this needs no network.
pub fn fetch(name: &str) -> Result<PathBuf> {
    gather(name, true).or_else(|_| gather(name, false))
}

/// The weights come last, so a cache that has them has the rest.
fn gather(name: &str, is_local: bool) -> Result<PathBuf> {
    let (owner, model) = split_id(name);
    let repository = HFClientSync::new()?.model(owner, model);
    let find = |file: &str| {
        let bar = Bar(ProgressBar::no_length().with_finish(ProgressFinish::AndClear));
        match repository.download_file().filename(file).local_files_only(is_local).progress(bar).send() {
            Err(HFError::EntryNotFound { .. } | HFError::LocalEntryNotFound { .. }) => Ok(None),
            found => found.map(Some).with_context(|| format!("cannot fetch `{file}`")),
        }
    };
    let get = |file: &str| find(file)?.with_context(|| format!("it has no `{file}`"));

    let config = get("config.json")?;
    let folder = config.parent().context("the cache is damaged")?;
    OPTIONAL.into_iter().try_for_each(|file| find(file).map(drop))?;
    crate::config::Config::read(folder)?;
    get("tokenizer.json")?;
    if find(WHOLE)?.is_none() {
        let index = find(INDEX)?.context("it has no safetensors weights")?;
        shards(&index)?.keys().try_for_each(|file| get(file).map(drop))?;
    }
    Ok(folder.into())
}
