//! `vprintf`. The GPU leaves the formatting to the host's C library, and so does this.

use std::ffi::CString;

use mosaic_abi::Result;
use mosaic_process::lock;

use super::{Op, Run, immediate};
use crate::cluster::{Call, Cluster};
use crate::place::{Access, Space};

/// The most that one conversion prints.
const LONGEST: usize = 1 << 16;

/// The bytes at `address`, up to a zero or the end of their variable.
pub(super) fn read_text(cluster: &mut Cluster<'_>, call: Call, address: u64) -> Result<Vec<u8>> {
    let mut byte =
        |at: u64| Ok(cluster.locate(call.thread, Access::read(Space::Generic, 1), at, address, 1)?.load(0, 1) as u8);
    let first: Result<u8> = byte(address);
    first.map(|_| (address..).map_while(|at| byte(at).ok().filter(|&byte| byte != 0)).collect())
}

pub(super) fn model(op: Op<'_>) -> Option<Run> {
    (op.name() == "vprintf").then(|| immediate(print))?
}

/// The arguments lie one after another, each aligned to its size.
struct Arguments {
    call: Call,
    next: u64,
    count: u32,
}

impl Arguments {
    fn take(&mut self, cluster: &mut Cluster<'_>, size: usize) -> Result<u64> {
        let (at, access) = (self.next.next_multiple_of(size as u64), Access::read(Space::Generic, 1));
        (self.next, self.count) = (at + size as u64, self.count + 1);
        // A GPU prints rubbish for an argument that is narrower than its conversion, and goes on.
        let mut byte = |index: u64| cluster.locate(self.call.thread, access, at + index, self.call.get(1), 1);
        byte(0)?;
        Ok((0..size as u64).map(|index| byte(index).map_or(0, |place| place.load(0, 1)) << (8 * index)).sum())
    }
}

/// Formats one value with the C library.
macro_rules! c_format {
    ($specification:expr, $value:expr) => {{
        let (specification, value, mut text) = ($specification, $value, vec![0u8; LONGEST]);
        // SAFETY: the specification has one conversion, of this value's type, and the buffer has the size that is given.
        let length = unsafe { libc::snprintf(text.as_mut_ptr().cast(), LONGEST, specification.as_ptr(), value) };
        text.truncate(usize::try_from(length).unwrap_or(0).min(LONGEST - 1));
        text
    }};
}

fn print(cluster: &mut Cluster<'_>, call: Call) -> Result<()> {
    let format = read_text(cluster, call, call.get(0))?;
    let mut arguments = Arguments { call, next: call.get(1), count: 0 };
    let (mut rest, mut output) = (&format[..], Vec::new());
    while let Some(start) = rest.iter().position(|&byte| byte == b'%') {
        output.extend(&rest[..start]);
        let after = &rest[start + 1..];
        let flags = after.iter().take_while(|byte| b"#0- +.*123456789".contains(byte)).count();
        let lengths = &after[flags..][..after[flags..].iter().take_while(|byte| b"hlzjt".contains(byte)).count()];
        let conversion = after.get(flags + lengths.len()).copied().unwrap_or(b'%');
        let (whole, tail) = rest[start..].split_at((2 + flags + lengths.len()).min(rest.len() - start));
        rest = tail;

        let mut head = b"%".to_vec();
        for &byte in &after[..flags] {
            match byte {
                b'*' => match arguments.take(cluster, 4)? as i32 {
                    // A negative precision is none.
                    ..0 if head.ends_with(b".") => drop(head.pop()),
                    number => head.extend(number.to_string().bytes()),
                },
                _ => head.push(byte),
            }
        }
        let specification = |length: &[u8]| CString::new([&head, length, &[conversion]].concat()).unwrap_or_default();
        let is_long = lengths.iter().any(|&byte| byte != b'h');
        output.extend(match conversion {
            b'%' => b"%".to_vec(),
            b'd' | b'i' | b'o' | b'u' | b'x' | b'X' if is_long => {
                c_format!(specification(b"ll"), arguments.take(cluster, 8)?)
            }
            b'd' | b'i' | b'o' | b'u' | b'x' | b'X' | b'c' => {
                let length = if is_long { &[] } else { &lengths[..lengths.len().min(2)] };
                c_format!(specification(length), arguments.take(cluster, 4)? as i32)
            }
            b'a' | b'A' | b'e' | b'E' | b'f' | b'F' | b'g' | b'G' => {
                c_format!(specification(b""), f64::from_bits(arguments.take(cluster, 8)?))
            }
            b'p' => c_format!(specification(b""), arguments.take(cluster, 8)? as *const u8),
            b's' => {
                let text = match arguments.take(cluster, 8)? {
                    0 => b"(null)".to_vec(),
                    address => read_text(cluster, call, address)?,
                };
                let text = CString::new(text).unwrap_or_default();
                c_format!(specification(b""), text.as_ptr())
            }
            _ => whole.to_vec(),
        });
    }
    let mut printed = lock(cluster.launch.output);
    printed.try_reserve(output.len() + rest.len()).map_err(|_| crate::watch::out_of_memory())?;
    printed.extend(output.iter().chain(rest));
    call.set(0, arguments.count);
    Ok(())
}
