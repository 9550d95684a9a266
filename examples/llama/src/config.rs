//! A model's `config.json`.

use std::f64::consts::TAU;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde::de::DeserializeOwned;

const MODEL_TYPES: [&str; 3] = ["llama", "mistral", "qwen2"];
/// No size may be more, so that their products cannot overflow.
const LARGEST: usize = 1 << 20;

#[derive(Debug, Deserialize)]
pub struct Config {
    model_type: String,
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub num_hidden_layers: usize,
    pub num_attention_heads: usize,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    max_position_embeddings: Option<usize>,
    sliding_window: Option<usize>,
    use_sliding_window: Option<bool>,
    pub rms_norm_eps: f64,
    hidden_act: String,
    #[serde(default)]
    pub tie_word_embeddings: bool,
    /// `transformers` 5 writes `rope_parameters` in place of the two before it.
    rope_theta: Option<f64>,
    rope_scaling: Option<Rope>,
    rope_parameters: Option<Rope>,
    #[serde(flatten)]
    ending: Ending,
}

#[derive(Debug, Deserialize)]
struct Rope {
    rope_type: Option<String>,
    r#type: Option<String>,
    rope_theta: Option<f64>,
    factor: Option<f64>,
    low_freq_factor: Option<f64>,
    high_freq_factor: Option<f64>,
    original_max_position_embeddings: Option<f64>,
}

#[derive(Debug, Deserialize)]
struct Ending {
    eos_token_id: Option<Tokens>,
}

#[derive(Debug, Deserialize)]
#[serde(untagged, expecting = "`eos_token_id` must be a token or a list of them")]
enum Tokens {
    One(i64),
    Several(Vec<i64>),
}

pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let read = || Ok(serde_json::from_slice(&std::fs::read(path)?)?);
    anyhow::Result::<T>::with_context(read(), || format!("cannot read {}", path.display()))
}

impl Config {
    pub fn read(folder: &Path) -> Result<Self> {
        let (path, generation) = (folder.join("config.json"), folder.join("generation_config.json"));
        // Another kind of model has other fields, so its type says more than the first that is missing.
        let kind = read_json::<serde_json::Value>(&path)?["model_type"].clone();
        ensure!(
            MODEL_TYPES.iter().any(|it| kind == *it),
            "{}: `model_type` is {kind}, and not one of {MODEL_TYPES:?}",
            path.display()
        );
        let mut config: Self = read_json(&path)?;
        if generation.exists() {
            config.ending.eos_token_id = read_json::<Ending>(&generation)?.eos_token_id.or(config.ending.eos_token_id);
        }
        config.check().with_context(|| format!("{} is not supported", path.display()))?;
        Ok(config)
    }

    fn check(&self) -> Result<()> {
        for (name, size) in [
            ("vocab_size", self.vocab_size),
            ("hidden_size", self.hidden_size),
            ("intermediate_size", self.intermediate_size),
            ("num_hidden_layers", self.num_hidden_layers),
            ("num_attention_heads", self.num_attention_heads),
            ("num_key_value_heads", self.kv_heads()),
        ] {
            ensure!((1..=LARGEST).contains(&size), "`{name}` is {size}, and must be from 1 to {LARGEST}");
        }
        let head_dim = self.head_dim();
        ensure!(
            (16..=256).contains(&head_dim) && head_dim.is_multiple_of(16),
            "`head_dim` is {head_dim}, and must be a multiple of 16 up to 256"
        );
        ensure!(
            self.num_attention_heads.is_multiple_of(self.kv_heads()),
            "`num_key_value_heads` must divide `num_attention_heads`"
        );
        ensure!(self.hidden_act == "silu", "`hidden_act` is `{}`, and must be `silu`", self.hidden_act);
        ensure!(
            (0.0..1.0).contains(&self.rms_norm_eps),
            "`rms_norm_eps` is {}, and must be from 0 to 1",
            self.rms_norm_eps
        );
        ensure!(self.frequencies()?.iter().all(|it| it.is_finite() && *it > 0.0), "RoPE's parameters must be positive");
        Ok(())
    }

    pub fn kv_heads(&self) -> usize {
        self.num_key_value_heads.unwrap_or(self.num_attention_heads)
    }

    pub fn head_dim(&self) -> usize {
        self.head_dim.unwrap_or(self.hidden_size / self.num_attention_heads)
    }

    /// The most tokens of one sequence. Within a sliding window, attention is the same as without one.
    pub fn context(&self) -> usize {
        let has_window = self.use_sliding_window.unwrap_or(self.model_type == "mistral");
        let limits = [self.sliding_window.filter(|_| has_window), self.max_position_embeddings];
        limits.into_iter().flatten().min().unwrap_or(usize::MAX)
    }

    /// A negative one stands for none.
    pub fn stop_tokens(&self) -> Vec<u32> {
        let all = match &self.ending.eos_token_id {
            Some(Tokens::One(token)) => std::slice::from_ref(token),
            Some(Tokens::Several(tokens)) => tokens,
            None => &[],
        };
        all.iter().filter_map(|&token| token.try_into().ok()).collect()
    }

    /// The angle by which each pair of a head turns from one position to the next.
    pub fn frequencies(&self) -> Result<Vec<f64>> {
        let (rope, pairs) = (self.rope_scaling.as_ref().or(self.rope_parameters.as_ref()), self.head_dim() / 2);
        let theta = rope.and_then(|rope| rope.rope_theta).or(self.rope_theta).unwrap_or(1e4);
        let plain = (0..pairs).map(|pair| theta.powf(-(pair as f64) / pairs as f64));
        let Some(rope) = rope else { return Ok(plain.collect()) };
        let kind = rope.rope_type.as_deref().or(rope.r#type.as_deref()).unwrap_or("default");
        Ok(
            match (
                kind,
                rope.factor,
                rope.low_freq_factor,
                rope.high_freq_factor,
                rope.original_max_position_embeddings,
            ) {
                ("default", ..) => plain.collect(),
                ("linear", Some(factor), ..) => plain.map(|frequency| frequency / factor).collect(),
                // Pairs that turn often in the original context stay, the slow ones are stretched, and those between are blended.
                ("llama3", Some(factor), Some(low), Some(high), Some(original)) => {
                    let kept = |frequency: f64| ((original * frequency / TAU - low) / (high - low)).clamp(0.0, 1.0);
                    plain.map(|frequency| frequency * (kept(frequency) + (1.0 - kept(frequency)) / factor)).collect()
                }
                _ => {
                    bail!("`rope_type` is `{kind}`, and must be `default`, or `linear` or `llama3` with its parameters")
                }
            },
        )
    }
}
