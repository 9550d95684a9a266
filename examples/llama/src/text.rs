//! The model's tokenizer, and its template for a chat.

use std::path::Path;

use anyhow::{Context, Result, anyhow};
use jiff::ZonedDateTime;
use jiff::fmt::strtime;
use minijinja::{Environment, ErrorKind, context};
use serde_json::{Value, json};
use tokenizers::Tokenizer;

use crate::codec::{Codec, Decoder};
use crate::config::read_json;

pub struct Text {
    tokenizer: Tokenizer,
    /// `tokenizer_config.json`
    config: Value,
    template: Option<String>,
}

/// `chat_template` is a template, or a list of named ones.
fn default_template(given: &Value) -> Result<Option<String>> {
    let Some(all) = given.as_array() else { return Ok(given.as_str().map(str::to_owned)) };
    let found = all.iter().find(|it| it["name"] == "default").and_then(|it| it["template"].as_str());
    Ok(Some(found.context("`chat_template` lists none named `default`; `--raw` does without it")?.into()))
}

fn failure(text: impl ToString) -> minijinja::Error {
    minijinja::Error::new(ErrorKind::InvalidOperation, text.to_string())
}

impl Text {
    /// If `is_chat`, and the model has a template, a prompt is a user's message.
    pub fn read(folder: &Path, is_chat: bool) -> Result<Self> {
        let [tokenizer, config, template] =
            ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja"].map(|name| folder.join(name));
        let config: Value = if config.exists() { read_json(&config)? } else { Value::Null };
        let template = match template.exists() {
            true => Some(
                std::fs::read_to_string(&template).with_context(|| format!("cannot read {}", template.display()))?,
            ),
            false => default_template(&config["chat_template"]).transpose().filter(|_| is_chat).transpose()?,
        };
        let mut tokenizer: Tokenizer = read_json(&tokenizer)?;
        tokenizer.with_padding(None).with_truncation(None).map_err(|error| anyhow!(error))?;
        Ok(Self { tokenizer, config, template: template.filter(|_| is_chat) })
    }

    fn chat(&self, template: &str, message: &str) -> Result<String> {
        let mut environment = Environment::new();
        environment.set_trim_blocks(true);
        environment.set_lstrip_blocks(true);
        environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_function("raise_exception", |text: String| Err::<(), _>(failure(text)));
        environment.add_function("strftime_now", |format: String| {
            strtime::format(format, &ZonedDateTime::now()).map_err(failure)
        });
        let token = |name: &str| self.config[name].as_str().or(self.config[name]["content"].as_str()).unwrap_or("");
        let messages = json!([{"role": "user", "content": message}]);
        let [bos_token, eos_token, pad_token, unk_token] =
            ["bos_token", "eos_token", "pad_token", "unk_token"].map(token);
        let tokens = context! { bos_token, eos_token, pad_token, unk_token };
        let values = context! { messages, add_generation_prompt => true, tools => (), documents => (), ..tokens };
        environment.render_str(template, values).context("cannot apply the chat template; `--raw` does without it")
    }
}

impl Codec for Text {
    fn encode(&self, prompt: &str) -> Result<Vec<u32>> {
        // A template writes the special tokens itself.
        let chat = self.template.as_ref().map(|template| self.chat(template, prompt)).transpose()?;
        let encoded = self.tokenizer.encode(chat.as_deref().unwrap_or(prompt), chat.is_none());
        Ok(encoded.map_err(|error| anyhow!(error))?.get_ids().to_vec())
    }

    fn decoder(&self) -> Decoder<'_> {
        let mut stream = self.tokenizer.decode_stream(true);
        Box::new(move |token| Ok(stream.step(token).map_err(|error| anyhow!(error))?.unwrap_or_default()))
    }
}
