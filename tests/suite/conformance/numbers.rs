//! Conversions, byte instructions, approximations and libdevice.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use mosaic::{bf16, f16};

use super::{Probe, check_all, lines, names, noise, repeated};

/// Edge cases, ties in every format, and then values of all sizes.
fn single(seed: usize) -> f32 {
    let edges =
        [0.0, 1.0, 448.0, 464.0, 465.0, 57344.0, 61440.0, 65504.0, 65520.0, f32::MAX, f32::INFINITY, f32::NAN, 1e-40];
    let magnitude = edges.get(seed / 2).copied().unwrap_or_else(|| {
        let mantissa = noise(seed) & 0x7f_ffff & [!0, !0xfff, !0x7fff, !0x7_ffff][seed / 2 % 4];
        f32::from_bits((100 + noise(seed + 9999) % 45) << 23 | mantissa)
    });
    if seed.is_multiple_of(2) { magnitude } else { -magnitude }
}

fn e4m3(code: u32) -> f32 {
    let (exponent, mantissa) = (code as i32 >> 3 & 15, (code & 7) as f32);
    let magnitude = if exponent == 0 { mantissa / 512.0 } else { (8.0 + mantissa) * 2f32.powi(exponent - 10) };
    if code & 127 == 127 { f32::NAN } else { magnitude * (1.0 - (code >> 7 & 1) as f32 * 2.0) }
}

fn e5m2(code: u32) -> f32 {
    f16::from_bits((code as u16) << 8).to_f32()
}

/// The nearest finite 8-bit value, by search.
fn nearest(value: f32, decode: fn(u32) -> f32) -> u32 {
    let distance = |code: u32| (f64::from(decode(code)) - f64::from(value.abs().min(1e6))).abs();
    let best = (0..128)
        .filter(|&code| decode(code).is_finite())
        .min_by(|&a, &b| distance(a).total_cmp(&distance(b)).then((a % 2).cmp(&(b % 2))));
    if value.is_nan() { 0x7f } else { best.unwrap() | value.to_bits() >> 31 << 7 }
}

fn relu(value: f32, applies: bool) -> f32 {
    if applies && value <= 0.0 { 0.0 } else { value }
}

fn pair_of_singles(body: String) -> Probe {
    let probe = Probe::new(512, format!("%x = in f32\n%y = in f32\n{body}"));
    probe.inputs(|t| vec![single(t).to_bits(), single(511 - t).to_bits()])
}

#[test]
fn eight_bit_floats_round_and_saturate() {
    let formats = [("f8E4M3FN", e4m3 as fn(u32) -> f32), ("f8E5M2", e5m2)];
    check_all(
        formats.into_iter().flat_map(|(ty, decode)| [(ty, false, decode), (ty, true, decode)]),
        |&(ty, clamps, decode)| {
            let body = format!(
            "%r = nvvm.convert.f32x2.to.f8x2 %x, %y {{rnd = #nvvm.fp_rnd_mode<rn>, sat = #nvvm.sat_mode<satfinite>, relu = {clamps}}} : i16 ({ty})
             out %r : i16
             %halves = nvvm.convert.f32x2.to.f16x2 %x, %y {{rnd = #nvvm.fp_rnd_mode<rn>}} : vector<2xf16>
             %s = nvvm.convert.f16x2.to.f8x2 %halves {{relu = {clamps}}} : vector<2xf16> -> i16 ({ty})
             out %s : i16
             %spread = arith.muli %t, %c769 : i32
             %short = arith.trunci %spread : i32 to i16
             %codes = llvm.bitcast %short : i16 to vector<2xi8>
             %u = nvvm.convert.f8x2.to.f16x2 %codes {{relu = {clamps}}} : vector<2xi8> ({ty}) -> vector<2xf16>
             out %u : vector<2xf16>"
        );
            pair_of_singles(body).gives(|t| {
                let narrow = |first: fn(f32) -> f32| {
                    [t, 511 - t]
                        .iter()
                        .fold(0, |word, &at| word << 8 | nearest(relu(first(single(at)), clamps), decode))
                };
                let widen = |code: u32| {
                    half_bits(f16::from_f32(relu(decode(code & 255), clamps)).to_bits(), decode(code & 255))
                };
                let codes = t as u32 * 769;
                vec![narrow(|x| x), narrow(|x| f16::from_f32(x).to_f32()), widen(codes >> 8) << 16 | widen(codes)]
            })
        },
    );
}

fn half_bits(bits: u16, value: f32) -> u32 {
    if value.is_nan() { 0x7fff } else { bits.into() }
}

#[test]
fn sixteen_bit_floats_round_in_each_mode() {
    type Format = (&'static str, fn(f32) -> u16, fn(u16) -> f32);
    let formats: [Format; 2] = [
        ("f16", |x| f16::from_f32(x).to_bits(), |bits| f16::from_bits(bits).to_f32()),
        ("bf16", |x| bf16::from_f32(x).to_bits(), |bits| bf16::from_bits(bits).to_f32()),
    ];
    let modes = [("rn", "none", false), ("rz", "none", false), ("rn", "satfinite", false), ("rn", "none", true)];
    check_all(formats, |&(ty, encode, decode)| {
        let body = lines(modes.len(), |n| {
            let (rnd, sat, clamps) = modes[n];
            let attrs = format!("rnd = #nvvm.fp_rnd_mode<{rnd}>, sat = #nvvm.sat_mode<{sat}>, relu = {clamps}");
            format!(
                "%r{n} = nvvm.convert.f32x2.to.{ty}x2 %x, %y {{{attrs}}} : vector<2x{ty}>\nout %r{n} : vector<2x{ty}>"
            )
        });
        let one = |value: f32, (rnd, sat, clamps): (&str, &str, bool)| {
            let bits = encode(relu(value, clamps));
            let steps_back =
                (rnd == "rz" && decode(bits).abs() > value.abs()) || (sat != "none" && decode(bits).is_infinite());
            half_bits(bits - u16::from(steps_back), value)
        };
        pair_of_singles(body)
            .gives(|t| modes.map(|mode| one(single(t), mode) << 16 | one(single(511 - t), mode)).to_vec())
    });
}

#[test]
fn tf32_rounds_in_each_mode() -> Result<()> {
    let body = lines(3, |n| {
        let convert = format!("nvvm.convert.float.to.tf32 %x {{rnd = #nvvm.fp_rnd_mode<{}>}}", ["rna", "rn", "rz"][n]);
        // The low bits are unspecified.
        format!("%r{n} = {convert}\n%s{n} = arith.shrui %r{n}, %c13 : i32\nout %s{n} : i32")
    });
    let finite = |t: usize| if single(t).is_nan() { 3.0 } else { single(t) }.to_bits();
    Probe::new(512, format!("%x = in f32\n{body}")).inputs(move |t| vec![finite(t)]).gives(|t| {
        let bits = finite(t);
        vec![(bits + 0x1000) >> 13, (bits + 0xfff + (bits >> 13 & 1)) >> 13, bits >> 13]
    })
}

fn three_words(body: impl std::fmt::Display) -> Probe {
    Probe::new(256, format!("%x = in i32\n%y = in i32\n%z = in i32\n{body}"))
        .inputs(|t| (3 * t..3 * t + 3).map(noise).collect())
}

#[test]
fn bytes_are_permuted_in_each_mode() -> Result<()> {
    // The sources of the four bytes, highest first, for each value of the selector's low two bits.
    let modes = [
        ("f4e", [0x3210, 0x4321, 0x5432, 0x6543]),
        ("b4e", [0x5670, 0x6701, 0x7012, 0x0123]),
        ("rc8", [0x0000, 0x1111, 0x2222, 0x3333]),
        ("ecl", [0x3210, 0x3211, 0x3222, 0x3333]),
        ("ecr", [0x0000, 0x1110, 0x2210, 0x3210]),
        ("rc16", [0x1010, 0x3232, 0x1010, 0x3232]),
    ];
    let body = lines(7, |n| {
        let (mode, high) =
            (modes.get(n).map_or("default", |mode| mode.0), if (2..6).contains(&n) { "" } else { ", %y" });
        format!("%r{n} = nvvm.prmt #nvvm.permute_mode<{mode}> %z, %x{high} : i32\nout %r{n} : i32")
    });
    three_words(body).gives(|t| {
        let (source, z) = (u64::from(noise(3 * t + 1)) << 32 | u64::from(noise(3 * t)), noise(3 * t + 2));
        let byte = |nibble: u32| {
            let byte = source.to_le_bytes()[nibble as usize & 7];
            if nibble & 8 == 0 { byte } else { byte / 128 * 255 }
        };
        let selectors = modes.iter().map(|mode| mode.1[z as usize % 4]).chain([z]);
        selectors.map(|selector| u32::from_le_bytes([0, 4, 8, 12].map(|shift| byte(selector >> shift)))).collect()
    })
}

#[test]
fn packed_dot_products_mix_signs() -> Result<()> {
    let body = "%a = llvm.bitcast %x : i32 to vector<4xi8>
         %wide = llvm.bitcast %x : i32 to vector<2xi16>
         %v = llvm.bitcast %y : i32 to vector<4xi8>
         %four = nvvm.dot.accumulate.4way %a <signed>, %v <unsigned>, %z : vector<4xi8>, vector<4xi8>
         %two = nvvm.dot.accumulate.2way %wide <unsigned>, %v <signed>, %z {b_hi = true} : vector<2xi16>, vector<4xi8>
         out %four : i32
         out %two : i32";
    three_words(body).gives(|t| {
        let (x, y, z) = (noise(3 * t), noise(3 * t + 1).to_le_bytes(), noise(3 * t + 2));
        let four: i32 = x.to_le_bytes().iter().zip(y).map(|(&a, b)| i32::from(a as i8) * i32::from(b)).sum();
        let two = (x & 0xffff) as i32 * i32::from(y[2] as i8) + (x >> 16) as i32 * i32::from(y[3] as i8);
        vec![z.wrapping_add_signed(four), z.wrapping_add_signed(two)]
    })
}

/// The ISA bounds their errors, and does not define their bits.
#[test]
fn approximations_and_libdevice_are_close() -> Result<()> {
    let intrinsic = |name: &str| format!("llvm.call_intrinsic \"llvm.nvvm.{name}\"(%x) : (f32) -> f32");
    let math = |name: &str| format!("math.{name} %x : f32");
    type Reference = fn(f64) -> f64;
    let cases: Vec<(String, Reference)> = vec![
        (intrinsic("ex2.approx.ftz"), f64::exp2),
        (intrinsic("lg2.approx.ftz.f"), f64::log2),
        (intrinsic("rsqrt.approx.f"), |x| 1.0 / x.sqrt()),
        (intrinsic("sqrt.approx.f"), f64::sqrt),
        (intrinsic("sin.approx.f"), f64::sin),
        (intrinsic("cos.approx.ftz.f"), f64::cos),
        ("nvvm.rcp.approx.ftz.f %x : f32".into(), |x| 1.0 / x),
        (math("exp"), f64::exp),
        (math("expm1"), f64::exp_m1),
        (math("log"), f64::ln),
        (math("log10"), f64::log10),
        (math("log1p"), f64::ln_1p),
        (math("cbrt"), f64::cbrt),
        (math("tanh"), f64::tanh),
        (math("sinh"), f64::sinh),
        (math("cosh"), f64::cosh),
        (math("atan"), f64::atan),
        (math("asinh"), f64::asinh),
        (math("roundeven"), f64::round_ties_even),
        ("math.powf %x, %x : f32".into(), |x| x.powf(x)),
        ("math.fpowi %x, %c3 : f32, i32".into(), |x| x * x * x),
        ("math.exp %x fastmath<afn> : f32".into(), f64::exp),
    ];
    let body = lines(cases.len(), |n| format!("%r{n} = {}\nout %r{n} : f32", cases[n].0));
    let input = |t: usize| (t + 1) as f32 / 20.0;
    let outcome = Probe::new(60, format!("%x = in f32\n{body}")).inputs(move |t| vec![input(t).to_bits()]).run()?;
    for (t, words) in outcome.threads.iter().enumerate() {
        for ((text, reference), &word) in cases.iter().zip(words) {
            let (got, expected) = (f64::from(f32::from_bits(word)), reference(input(t).into()));
            ensure!(
                (got - expected).abs() <= 2e-6 * expected.abs().max(1.0),
                "{text} of {}: {got}, not {expected}",
                input(t)
            );
        }
    }
    Ok(())
}

#[test]
fn flushing_forms_take_subnormals_for_zero() -> Result<()> {
    let body = "%x = in f32
         %flushed = llvm.call_intrinsic \"llvm.nvvm.ex2.approx.ftz\"(%x) : (f32) -> f32
         %kept = llvm.call_intrinsic \"llvm.nvvm.ex2.approx\"(%x) : (f32) -> f32
         %inverse = nvvm.rcp.approx.ftz.f %kept : f32
         out %flushed : f32
         out %kept : f32
         out %inverse : f32";
    let (inputs, infinity) = ([-130.0, f32::NEG_INFINITY], f32::INFINITY.to_bits());
    Probe::new(2, body).inputs(move |t| vec![inputs[t].to_bits()]).gives(|t| vec![0, [1 << 19, 0][t], infinity])
}

/// Each function of libdevice that has no `math` op, at a point where its value is known.
#[test]
fn libdevice_can_be_called_by_name() -> Result<()> {
    let cases: [(&str, &[f64], f64); 20] = [
        ("erfinv", &[-0.842_700_792_949_714_9], -1.0),
        ("erfinv", &[0.112_462_916_018_284_9], 0.1),
        ("erfcinv", &[0.004_677_734_981_047_266], 2.0),
        ("normcdf", &[1.0], 0.841_344_746_068_542_9),
        ("normcdfinv", &[0.841_344_746_068_542_9], 1.0),
        ("exp10", &[2.0], 100.0),
        ("tgamma", &[5.0], 24.0),
        ("lgamma", &[3.0], std::f64::consts::LN_2),
        ("sinpi", &[2.5], 1.0),
        ("cospi", &[-3.0], -1.0),
        ("rcbrt", &[8.0], 0.5),
        ("logb", &[40.0], 5.0),
        ("j0", &[1.0], 0.765_197_686_557_966_6),
        ("j1", &[1.0], 0.440_050_585_744_933_5),
        ("y0", &[1.0], 0.088_256_964_215_676_96),
        ("y1", &[1.0], -0.781_212_821_300_288_7),
        ("hypot", &[3.0, 4.0], 5.0),
        ("rhypot", &[3.0, 4.0], 0.2),
        ("fdim", &[3.0, 4.0], 0.0),
        ("remainder", &[7.0, 4.0], -1.0),
    ];
    let signature = |count: usize| format!("({}) -> f64", repeated("f64", count));
    let declarations: BTreeSet<String> =
        cases.iter().map(|(name, args, _)| format!("llvm.func @__nv_{name}{}\n", signature(args.len()))).collect();
    let body = lines(cases.len(), |n| {
        let (name, count) = (cases[n].0, cases[n].1.len());
        let call = format!("llvm.call @__nv_{name}({}) : {}", names(&format!("x{n}_"), count), signature(count));
        lines(count, |at| format!("%x{n}_{at} = in f64")) + &format!("%r{n} = {call}\nout %r{n} : f64")
    });
    let words = |value: &f64| [value.to_bits() as u32, (value.to_bits() >> 32) as u32];
    let probe = Probe::new(1, body).declarations(declarations.into_iter().collect());
    let outcome = probe.inputs(move |_| cases.iter().flat_map(|case| case.1).flat_map(words).collect()).run()?;
    for ((name, _, expected), got) in cases.iter().zip(outcome.threads[0].chunks(2)) {
        let got = f64::from_bits(u64::from(got[1]) << 32 | u64::from(got[0]));
        ensure!((got - expected).abs() < 1e-12, "{name}: {got}, not {expected}");
    }
    Ok(())
}

#[test]
fn what_has_an_instruction_can_be_called_by_either_name() -> Result<()> {
    let cases: [(&str, &str, &[f32], f32); 11] = [
        ("sqrt", "sqrt", &[6.25], 2.5),
        ("fabs", "fabs", &[-2.5], 2.5),
        ("floor", "floor", &[-2.5], -3.0),
        ("ceil", "ceil", &[-2.5], -2.0),
        ("trunc", "trunc", &[-2.75], -2.0),
        ("rint", "roundeven", &[2.5], 2.0),
        ("round", "round", &[2.5], 3.0),
        ("fma", "fma", &[2.0, 3.0, 4.0], 10.0),
        ("fmax", "maxnum", &[-0.0, 0.0], 0.0),
        ("fmin", "minnum", &[0.0, -0.0], -0.0),
        ("copysign", "copysign", &[2.5, -1.0], -2.5),
    ];
    let signature = |count: usize| format!("({}) -> f32", repeated("f32", count));
    let declarations =
        lines(cases.len(), |n| format!("llvm.func @__nv_{}f{}", cases[n].0, signature(cases[n].2.len())));
    let body = lines(cases.len(), |n| {
        let (function, op, count) = (cases[n].0, cases[n].1, cases[n].2.len());
        let rest = format!("({}) : {}", names(&format!("x{n}_"), count), signature(count));
        lines(count, |at| format!("%x{n}_{at} = in f32"))
            + &format!(
                "%a{n} = llvm.call @__nv_{function}f{rest}\nout %a{n} : f32\n%b{n} = llvm.intr.{op}{rest}\nout %b{n} : f32"
            )
    });
    let inputs = move |_| cases.iter().flat_map(|case| case.2).map(|value| value.to_bits()).collect();
    let probe = Probe::new(1, body).declarations(declarations).inputs(inputs);
    probe.gives(|_| cases.iter().flat_map(|case| [case.3.to_bits(); 2]).collect())
}

#[test]
fn ties_and_nans_convert_as_the_instruction_does() -> Result<()> {
    let declarations = "llvm.func @__nv_float2int_rn(f32) -> i32  llvm.func @__nv_float2ll_rn(f32) -> i64
        llvm.func @__nv_double2int_rz(f64) -> i32";
    let body = "%tie = in f32
        %nan = in f32
        %wide = arith.extf %nan : f32 to f64
        %even = llvm.call_intrinsic \"llvm.nvvm.round.f\"(%tie) : (f32) -> f32
        %short = llvm.call @__nv_float2int_rn(%nan) : (f32) -> i32
        %long = llvm.call @__nv_float2ll_rn(%nan) : (f32) -> i64
        %from_wide = llvm.call @__nv_double2int_rz(%wide) : (f64) -> i32
        out %even : f32
        out %short : i32
        out %long : i64
        out %from_wide : i32";
    let probe = Probe::new(1, body).declarations(declarations.into());
    probe.inputs(|_| [2.5, f32::NAN].map(f32::to_bits).into()).gives(|_| vec![2f32.to_bits(), 0, 0, 1 << 31, 1 << 31])
}
