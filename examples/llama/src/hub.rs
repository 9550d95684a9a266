//! Models by their names on the Hugging Face Hub, through the cache that Python's client uses too.

use std::path::PathBuf;

use anyhow::{Context, Result};
use hf_hub::Cache;
use hf_hub::api::sync::ApiBuilder;

use crate::checkpoint::{INDEX, WHOLE, shards};

const OPTIONAL: [&str; 3] = ["generation_config.json", "tokenizer_config.json", "chat_template.jinja"];

/// The folder with the model's files. Once they are all there, this needs no network.
pub fn fetch(name: &str) -> Result<PathBuf> {
    let (cache, repository) =
        (Cache::from_env().model(name.into()), ApiBuilder::from_env().build()?.model(name.into()));
    let get = |file: &str| repository.get(file).with_context(|| format!("cannot fetch `{file}`"));
    let mut weights = [WHOLE, INDEX].into_iter().find(|file| cache.get(file).is_some());
    if weights.is_none() || cache.get("tokenizer.json").is_none() {
        let listed = repository.info()?.siblings;
        let is_listed = |file: &&str| listed.iter().any(|it| it.rfilename == *file);
        OPTIONAL.into_iter().filter(is_listed).try_for_each(|file| get(file).map(drop))?;
        weights = [WHOLE, INDEX].into_iter().find(is_listed);
    }
    let (config, weights) = (get("config.json")?, weights.context("it has no safetensors weights")?);
    let folder = config.parent().context("the cache is damaged")?;
    crate::config::Config::read(folder)?;
    get("tokenizer.json")?;
    let path = get(weights)?;
    if weights == INDEX {
        shards(&path)?.keys().try_for_each(|file| get(file).map(drop))?;
    }
    Ok(folder.into())
}
