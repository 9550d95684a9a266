//! PTX's instructions that only compute, from PTX. The answers are worked out from the PTX ISA.

use std::fmt::Write;

use anyhow::Result;
use mosaic::compiler::Source;
use mosaic::runtime::{Arg, Device, Grid, SimOptions, Stream};
use regex::{Captures, Regex};

use super::noise;
use crate::support;

/// In a line of PTX, `r:1f` is a register that holds this number, and `r=1f` one that gets it. The letter gives the type:
/// `p`, or `c`, `h`, `r` and `l` for 8 to 64 bits. Each line has its words in a row of 16.
fn operands() -> Regex {
    Regex::new(r"\b([pchrl])([:=])([0-9a-f]+)\b").unwrap()
}

const ROW: usize = 16;

/// Runs each line in a thread for each `ROW * lines.len()` words, and gives the words afterwards.
fn run(stream: &Stream, arch: &str, lines: &[&str], words: &[u64]) -> Result<Vec<u64>> {
    let (pattern, mut body) = (operands(), String::new());
    for (row, line) in lines.iter().enumerate() {
        let (mut before, mut after, mut word) = (String::new(), String::new(), row * ROW);
        let code = pattern.replace_all(line, |found: &Captures<'_>| {
            let (name, at) = (format!("x{word}"), format!("[at+{}]", 8 * word));
            let ty = ["pred", "b8", "b16", "b32", "b64"]["pchrl".find(&found[1]).unwrap()];
            write!(before, ".reg .{ty} {name}; ").unwrap();
            match (&found[2], ty) {
                (":", "pred") => write!(before, "ld.global.b32 t, {at}; and.b32 t, t, 1; setp.ne.b32 {name}, t, 0; "),
                (":", _) => write!(before, "ld.global.{ty} {name}, {at}; "),
                (_, "pred") => write!(after, "selp.b32 t, 1, 0, {name}; st.global.b32 {at}, t; "),
                _ => write!(after, "st.global.{ty} {at}, {name}; "),
            }
            .unwrap();
            word += 1;
            name
        });
        writeln!(body, "{{ {before}{code}; {after}}}")?;
    }
    let text = format!(
        ".version 8.8\n.target {arch}\n.address_size 64\n.entry lines(.param .u64 words) {{ .reg .b64 at; .reg .b32 t;
         ld.param.u64 at, [words]; mov.u32 t, %ctaid.x; mad.wide.u32 at, t, {}, at;\n{body}}}",
        8 * ROW * lines.len()
    );
    let (kernel, mut buffer) =
        (support::load(stream, &Source::new("lines.ptx", text))?.kernel("lines")?, stream.upload(words)?);
    // SAFETY: each thread stays in its own rows.
    unsafe {
        kernel.launch(stream, Grid::new(words.len() / ROW / lines.len(), 1), &[Arg::from(buffer.view_mut().raw())])?
    };
    Ok(stream.download(&buffer)?)
}

fn check_on(stream: &Stream, arch: &str, table: &str) {
    let (lines, pattern): (Vec<&str>, _) = (table.trim().lines().map(str::trim).collect(), operands());
    let words = |with_results: bool| -> Vec<u64> {
        let value =
            |it: Captures<'_>| if with_results || &it[2] == ":" { u64::from_str_radix(&it[3], 16).unwrap() } else { 0 };
        lines.iter().flat_map(|line| pattern.captures_iter(line).map(value).chain([0; ROW]).take(ROW)).collect()
    };
    let (got, expected) = (run(stream, arch, &lines, &words(false)).unwrap(), words(true));
    let rows = lines.iter().zip(got.chunks(ROW).zip(expected.chunks(ROW)));
    let wrong: Vec<String> =
        rows.filter(|(_, (a, b))| a != b).map(|(line, (got, _))| format!("{line}: {:x?}", &got[..6])).collect();
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

const INTEGERS: &str = "
    add.sat.s32 r=7fffffff, r:7ffffff0, r:20
    sub.sat.s32 r=80000000, r:80000001, r:2
    add.s16x2 r=00010003, r:ffff0001, r:00020002
    max.s16x2.relu r=00000005, r:fff00005, r:ff000001
    mul.hi.s32 r=fffffffe, r:80000000, r:3
    mul.hi.u64 l=fffffffffffffffe, l:ffffffffffffffff, l:ffffffffffffffff
    mul.wide.s16 r=ffff8000, h:8000, h:1
    mad.wide.u32 l=fffffffe00000002, r:ffffffff, r:ffffffff, l:1
    mad.hi.sat.s32 r=7fffffff, r:7fffffff, r:7fffffff, r:7fffffff
    mul24.lo.s32 r=fffffffd, r:00ffffff, r:3
    mad24.hi.u32 r=fffffe01, r:ffffff, r:ffffff, r:1
    sad.s32 r=d, r:fffffffb, r:5, r:3
    div.s32 r=fffffffe, r:fffffff9, r:3
    rem.s32 r=ffffffff, r:fffffff9, r:3
    div.u64 l=5555555555555555, l:ffffffffffffffff, l:3
    abs.s16 h=5, h:fffb
    add.cc.u32 r=0, r:ffffffff, r:1; addc.cc.u32 r=0, r:ffffffff, r:0; addc.u32 r=8, r:3, r:4
    sub.cc.u64 l=ffffffffffffffff, l:0, l:1; subc.u64 l=3, l:7, l:3
    add.cc.u32 r=0, r:ffffffff, r:1; subc.u32 r=4, r:7, r:3
    mad.lo.cc.u32 r=0, r:ffffffff, r:ffffffff, r:ffffffff; madc.hi.u32 r=ffffffff, r:ffffffff, r:ffffffff, r:0
    popc.b64 r=21, l:ffffffff00000001
    clz.b32 r=20, r:0
    brev.b32 r=c0000000, r:3
    bfind.s32 r=3, r:fffffff0
    bfind.shiftamt.u64 r=3f, l:1
    fns.b32 r=3, r:aaaaaaaa, r:3, r:1
    fns.b32 r=1, r:aaaaaaaa, r:2, r:ffffffff
    bfe.s32 r=fffffffa, r:a0, r:4, r:4
    bfe.s32 r=fffffff8, r:80000000, r:1c, r:8
    bfe.u64 l=8, l:8000000000000000, r:3c, r:8
    bfi.b32 r=5fffffff, r:15, r:ffffffff, r:1c, r:8
    szext.clamp.s32 r=fffffffc, r:c, r:4
    bmsk.wrap.b32 r=1e, r:21, r:4
    shl.b32 r=0, r:1, r:20
    shr.s16 h=ffff, h:8000, r:100
    shf.l.clamp.b32 r=12345678, r:12345678, r:9, r:28
    shf.r.wrap.b32 r=09123456, r:12345678, r:9, r:28
    lop3.b32 r=d8, r:f0, r:cc, r:aa, (0xaa & 0xcc) | (~0xaa & 0xf0)
    prmt.b32 r=ff550011, r:33228011, r:77665544, r:9580
    dp2a.hi.s32.u32 r=ff08, r:0100ffff, r:ff020000, r:a
    vabsdiff4.u32.u32.u32.add r=106, r:00ff0102, r:00000201, r:5
    vadd2.s32.s32.s32.sat r=7fff8000, r:7fff8000, r:0001ffff, r:0
    cnot.b32 r=1, r:0
    mov.b64 l=0000000200000001, {r:1, r:2}
    mov.b32 {h=5678, h=1234}, r:12345678
    setp.lo.and.u32 p=1|p=0, r:1, r:ffffffff, !p:0
    set.gt.f32.s32 r=3f800000, r:1, r:ffffffff
    slct.b32.f32 r=1, r:1, r:2, r:80000000";

const FLOATS: &str = "
    add.rp.f32 r=3f800001, r:3f800000, r:1
    add.rz.f32 r=3f7fffff, r:3f800000, r:80000001
    sub.rm.f32 r=80000000, r:3f800000, r:3f800000
    add.rn.ftz.f32 r=0, r:1, r:1
    add.sat.f32 r=0, r:7fc00000, r:0
    add.f32 r=7fffffff, r:7f800000, r:ff800000
    mul.rz.f32 r=7f7fffff, r:7f000000, r:7f000000
    fma.rm.f32 r=3f800002, r:3f800001, r:3f800001, r:1
    fma.rp.f32 r=3f800003, r:3f800001, r:3f800001, r:0
    div.rz.f32 r=3eaaaaaa, r:3f800000, r:40400000
    rcp.rp.f32 r=3eaaaaab, r:40400000
    sqrt.rp.f32 r=3fb504f4, r:40000000
    add.rp.f64 l=3ff0000000000001, l:3ff0000000000000, l:1
    mul.rm.f64 l=8000000000000001, l:8000000000000001, l:3fd0000000000000
    fma.rz.f64 l=3fefffffffffffff, l:3ff0000000000000, l:3ff0000000000000, l:8000000000000001
    div.rp.f64 l=3fd5555555555556, l:3ff0000000000000, l:4008000000000000
    sqrt.rz.f64 l=3ff6a09e667f3bcc, l:4000000000000000
    min.f32 r=80000000, r:0, r:80000000
    max.f32 r=3f800000, r:7fc00000, r:3f800000
    max.NaN.f32 r=7fffffff, r:7fc00000, r:3f800000
    min.xorsign.abs.f32 r=bf800000, r:c0000000, r:3f800000
    copysign.f32 r=c0000000, r:80000000, r:40000000
    testp.subnormal.f32 p=1, r:1
    setp.ltu.f32 p=1, r:7fc00000, r:0
    setp.ne.f32 p=0, r:7fc00000, r:0
    setp.eq.ftz.f32 p=1, r:1, r:0
    add.f16x2 r=7c004000, r:7bff3c00, r:7bff3c00
    fma.rn.f16 h=3c03, h:3c01, h:3c01, h:1000
    fma.rn.bf16 h=3fc1, h:3fc0, h:3f81, h:8001
    fma.rn.relu.bf16x2 r=00004000, r:bf803f80, r:40004000, r:0
    neg.bf16x2 r=bf804000, r:3f80c000
    setp.gt.f16x2 p=0|p=1, r:40003c00, r:3c004000
    set.lt.u32.f16x2 r=0000ffff, r:40003c00, r:3c004000";

const CONVERSIONS: &str = "
    cvt.s32.s8 r=ffffff80, r:180
    cvt.sat.u8.s32 r=0, r:ffffffff
    cvt.sat.s16.u64 h=7fff, l:ffffffffffffffff
    cvt.rni.s32.f32 r=2, r:40200000
    cvt.rmi.s64.f64 l=fffffffffffffffd, l:c004000000000000
    cvt.rzi.u32.f32 r=0, r:bf800000
    cvt.rzi.s32.f32 r=7fffffff, r:7f800000
    cvt.rpi.f32.f32 r=80000000, r:bf000000
    cvt.rn.f32.u64 r=5f000001, l:8000008000000001
    cvt.rz.f64.s64 l=43dfffffffffffff, l:7fffffffffffffff
    cvt.rm.f32.s32 r=cb800001, r:feffffff
    cvt.rn.bf16.s32 h=4b81, r:01010001
    cvt.rz.f16.f32 h=7bff, r:47800000
    cvt.rn.f16.f64 h=3c01, l:3ff0020000000001
    cvt.f32.bf16 r=40490000, h:4049
    cvt.sat.f32.f32 r=3f800000, r:40000000
    cvt.ftz.f64.f32 l=0, r:1
    cvt.rn.relu.satfinite.f16x2.f32 r=7bff0000, r:7f800000, r:bf800000
    cvt.rna.tf32.f32 r=3f802000, r:3f801000
    cvt.rn.satfinite.e4m3x2.f32 h=7e38, r:7f000000, r:3f800000
    cvt.rn.f16x2.e5m2x2 r=3c00c000, h:3cc0
    cvt.pack.sat.u8.s32.b32 r=5678ff00, r:100, r:ffffffff, r:12345678";

#[test]
fn integers_and_bits() {
    check_on(&support::stream(), "sm_90", INTEGERS);
}

#[test]
fn floats_in_each_rounding_mode() {
    check_on(&support::stream(), "sm_90", FLOATS);
}

#[test]
fn conversions() {
    check_on(&support::stream(), "sm_90", CONVERSIONS);
}

#[test]
fn those_of_blackwell_on_the_simulator() {
    let table = "
        cvt.rn.satfinite.e2m1x2.f32 c=7a, r:42000000, r:bfa00000
        cvt.rn.f16x2.e2m1x2 r=4600b800, c:79
        cvt.rn.satfinite.e3m2x2.f32 h=1f0c, r:7f800000, r:3f800000
        cvt.rn.f16x2.e2m3x2 r=47803000, h:1f01
        cvt.rp.satfinite.ue8m0x2.f32 h=807f, r:3f800001, r:3f800000
        cvt.rn.bf16x2.ue8m0x2 r=40003f00, h:807e
        fma.rn.f32x2 l=40a0000040400000, l:400000003f800000, l:4000000040000000, l:3f8000003f800000
        max.f32 r=40000000, r:3f800000, r:0, r:40000000
        add.f32.f16 r=40400000, h:3c00, r:40000000";
    check_on(&Device::simulator(SimOptions::default()).stream().unwrap(), "sm_100a", table);
}

/// A word whose parts are often at the edges of the integers' and the floats' ranges.
fn edgy(seed: usize) -> u64 {
    const HALVES: [u64; 12] = [0, 0, 1, 0x20, 0x80, 0x3c00, 0x3f80, 0x3ff0, 0x7f80, 0x7fff, 0x8000, 0xffff];
    let half = |at: usize| {
        HALVES.get(noise(8 * seed + at) as usize % 24).copied().unwrap_or(u64::from(noise(8 * seed + at + 4) >> 16))
    };
    (0..4).fold(0, |word, at| word << 16 | half(at))
}

#[test]
#[ignore = "needs a GPU"]
fn the_gpu_and_the_simulator_agree_on_other_operands() {
    // The ISA leaves open a division by zero, a search from past bit 31, and the payload of some NaNs.
    let open = ["div.s", "div.u", "rem.", "fns.", "neg.", "copysign", "cvt.f32.bf16", "cvt.rn.f16x2.e5m2x2"];
    let lines = [INTEGERS, FLOATS, CONVERSIONS].into_iter().flat_map(|table| table.trim().lines()).map(str::trim);
    let lines: Vec<&str> = lines.filter(|line| !open.iter().any(|start| line.starts_with(start))).collect();
    let words: Vec<u64> = (0..2000 * ROW * lines.len()).map(edgy).collect();
    let [ours, theirs] = [Device::simulator(SimOptions::default()), Device::cuda(0).unwrap()]
        .map(|device| run(&device.stream().unwrap(), "sm_90", &lines, &words).unwrap());
    let mut wrong = std::collections::BTreeMap::new();
    for (row, (ours, theirs)) in ours.chunks(ROW).zip(theirs.chunks(ROW)).enumerate() {
        let line = lines[row % lines.len()];
        let are_nan = line.contains("f64") && [ours[0], theirs[0]].iter().all(|&bits| f64::from_bits(bits).is_nan());
        let keeps_payload = line.starts_with("cvt.rn.f16.f64") && f64::from_bits(ours[1]).is_nan()
            || line.starts_with("cvt.rna.tf32") && f32::from_bits(ours[1] as u32).is_nan();
        // The ISA takes positions and lengths up to 255.
        let is_too_far = line.starts_with("bfe.u64") && ours[2..4].iter().any(|&word| word as u32 > 255);
        if ours != theirs && !(are_nan || keeps_payload || is_too_far) {
            wrong.entry(line).or_insert_with(|| format!("{:x?}, and on the GPU {:x?}", &ours[..5], &theirs[..5]));
        }
    }
    assert!(wrong.is_empty(), "{wrong:#?}");
}
