//! Turns text as editors save it into what MLIR's lexer takes.

/// UTF-8 with `\n` for line ends, and no byte-order mark or DOS end-of-file mark.
pub(super) fn decode(bytes: &[u8]) -> String {
    // Without a mark, the zero bytes beside the first characters, which are ASCII, give the encoding away.
    let text = match bytes {
        [0xff, 0xfe, 0, 0, ..] | [1..=0x7f, 0, 0, 0, ..] => utf32(bytes, u32::from_le_bytes),
        [0, 0, 0xfe, 0xff, ..] | [0, 0, 0, 1..=0x7f, ..] => utf32(bytes, u32::from_be_bytes),
        [0xff, 0xfe, ..] | [1..=0x7f, 0, 1..=0x7f, 0, ..] => utf16(bytes, u16::from_le_bytes),
        [0xfe, 0xff, ..] | [0, 1..=0x7f, 0, 1..=0x7f, ..] => utf16(bytes, u16::from_be_bytes),
        _ => utf8_or_latin1(bytes),
    };
    let text = text.trim_start_matches('\u{feff}').trim_end_matches('\x1a');
    // A mark at the start of a later line comes from joining files.
    text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace('\r', "\n").replace("\n\u{feff}", "\n")
}

fn utf32(bytes: &[u8], unit: fn([u8; 4]) -> u32) -> String {
    let characters = bytes.as_chunks().0.iter().map(|&chunk| char::from_u32(unit(chunk)));
    characters.map(|character| character.unwrap_or(char::REPLACEMENT_CHARACTER)).collect()
}

fn utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> String {
    String::from_utf16_lossy(&bytes.as_chunks().0.iter().map(|&chunk| unit(chunk)).collect::<Vec<_>>())
}

fn utf8_or_latin1(bytes: &[u8]) -> String {
    let mut text = String::with_capacity(bytes.len());
    for chunk in bytes.utf8_chunks() {
        text.push_str(chunk.valid());
        text.extend(chunk.invalid().iter().copied().map(char::from));
    }
    text
}
