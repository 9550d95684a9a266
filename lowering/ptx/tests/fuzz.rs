//! Whatever the text, the front end gives a translation or an error at one of its lines.

use mosaic_ptx::{Error, parse, translate};

const SAMPLE: &str = include_str!("sample.ptx");

const SPLINTERS: &[&str] = &[
    "",
    "{",
    "}",
    "(",
    ")",
    "[",
    "]",
    ",",
    ";",
    "|",
    "!",
    "-",
    ":",
    "\"",
    "/*",
    "_",
    "é",
    "\0",
    "0",
    "-1",
    "4294967295",
    "0xffffffffffffffff",
    "1e999",
    "0f7f",
    "{}",
    "()",
    "[0]",
    "b128",
    "pred",
    "v4",
    "u8",
];

fn read(text: &str) -> Result<usize, Error> {
    let module = parse(text)?;
    Ok(translate(&module, "sample.ptx", &module.kernels())?.code.sites.len())
}

#[test]
fn the_sample_is_read_whole() {
    assert!(read(SAMPLE).unwrap() > 30);
}

#[test]
fn no_change_of_it_panics() {
    let is_in_word = |c: char| c.is_alphanumeric() || "_%".contains(c);
    let characters: Vec<char> = SAMPLE.chars().collect();
    let pieces: Vec<String> =
        characters.chunk_by(|&a, &b| is_in_word(a) && is_in_word(b)).map(String::from_iter).collect();
    let solid: Vec<usize> = (0..pieces.len()).filter(|&at| !pieces[at].trim().is_empty()).collect();
    let words: Vec<usize> = solid.iter().copied().filter(|&at| pieces[at].starts_with(is_in_word)).collect();
    let rounds = std::env::var("MOSAIC_FUZZ_ROUNDS").map_or(4000, |rounds| rounds.parse().unwrap());
    let (mut state, mut accepted) = (1u64, 0);
    let mut below = |limit: usize| {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (state >> 33) as usize % limit
    };
    for _ in 0..rounds {
        let mut changed: Vec<&str> = pieces.iter().map(String::as_str).collect();
        for _ in 0..=below(2) {
            let at = solid[below(solid.len())];
            match below(5) {
                0 => changed[at] = SPLINTERS[below(SPLINTERS.len())],
                1 => changed.iter_mut().skip(at).take(1 + below(6)).for_each(|piece| *piece = ""),
                2 => changed[words[below(words.len())]] = SPLINTERS[below(SPLINTERS.len())],
                _ => changed[words[below(words.len())]] = &pieces[words[below(words.len())]],
            }
        }
        let text = changed.concat();
        match std::panic::catch_unwind(|| read(&text)).unwrap_or_else(|_| panic!("{text}")) {
            Ok(_) => accepted += 1,
            Err(error) => assert!((1..=text.lines().count() + 1).contains(&(error.at.line as usize)), "{error:?}"),
        }
    }
    assert!(accepted > rounds / 20 && accepted < rounds, "{accepted} of {rounds} were accepted");
    let cut_short = (0..SAMPLE.len()).step_by(7).filter(|&end| read(&SAMPLE[..end]).is_err());
    assert!(cut_short.count() > SAMPLE.len() / 10);
}
