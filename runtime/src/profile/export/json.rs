//! As much of JSON as the exports write.

use std::fmt::{self, Display, Write};

/// A string, in quotes. Nothing in it can end a `<script>` element either.
pub(super) struct Text<'a>(pub &'a str);

impl Display for Text<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_char('"')?;
        for c in self.0.chars() {
            match c {
                '"' | '\\' => write!(f, "\\{c}")?,
                '\0'..' ' | '\x7f'..='\u{9f}' | '<' | '>' | '&' | '\u{2028}' | '\u{2029}' => {
                    write!(f, "\\u{:04x}", c as u32)?
                }
                _ => f.write_char(c)?,
            }
        }
        f.write_char('"')
    }
}

pub(super) fn list(items: impl IntoIterator<Item = impl Display>) -> String {
    enclosed('[', items, ']')
}

/// The values are JSON already.
pub(super) fn object<'a>(fields: impl IntoIterator<Item = (&'a str, impl Display)>) -> String {
    enclosed('{', fields.into_iter().map(|(name, value)| format!("{}:{value}", Text(name))), '}')
}

pub(super) fn texts(texts: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    list(texts.into_iter().map(|it| text(it.as_ref())))
}

pub(super) fn text(text: &str) -> String {
    Text(text).to_string()
}

fn enclosed(open: char, items: impl IntoIterator<Item = impl Display>, close: char) -> String {
    let mut json = String::from(open);
    for (index, item) in items.into_iter().enumerate() {
        let _ = write!(json, "{}{item}", if index == 0 { "" } else { "," });
    }
    json.push(close);
    json
}
