//! Shuffles, votes and reductions in a warp.

use anyhow::Result;

use super::{Probe, check_all, noise};

#[test]
fn shuffles_clamp_to_their_segments() {
    let cases = ["up", "down", "bfly", "idx"].into_iter().flat_map(|kind| [(kind, 32), (kind, 8)]);
    check_all(cases, |&(kind, width)| {
        let limits = (32 - width) << 8 | if kind == "up" { 0 } else { 31 };
        let body = format!(
            "%x = in i32
             %by = in i32
             %pair = nvvm.shfl.sync {kind} %all, %x, %by, %c{limits} {{return_value_and_is_valid}} : i32 -> !llvm.struct<(i32, i1)>
             %y = llvm.extractvalue %pair[0] : !llvm.struct<(i32, i1)>
             %valid = llvm.extractvalue %pair[1] : !llvm.struct<(i32, i1)>
             %float = arith.bitcast %x : i32 to f32
             %z = nvvm.shfl.sync {kind} %all, %float, %by, %c{limits} : f32 -> f32
             out %y : i32
             out %valid : i1
             out %z : f32"
        );
        Probe::new(128, body).inputs(|t| vec![noise(t), noise(t + 500) % 64]).gives(|t| {
            let (lane, by) = (t as i32 % 32, noise(t + 500) as i32 & 31);
            let start = lane / width * width;
            let from = match kind {
                "up" => Some(lane - by).filter(|&from| from >= start),
                "down" => Some(lane + by).filter(|&from| from < start + width),
                "bfly" => Some(lane ^ by).filter(|&from| from < start + width),
                _ => Some(start + by % width),
            };
            let value = noise(t / 32 * 32 + from.unwrap_or(lane) as usize);
            vec![value, from.is_some().into(), value]
        })
    });
}

/// The even and the odd lanes of each warp act apart, and the last warp is not full.
#[test]
fn votes_matches_and_reductions_keep_to_their_masks() -> Result<()> {
    const THREADS: usize = 148;
    let value = |t: usize| [noise(t), noise(t) % 3, 6, 7, noise(t) | 1][t / 32];
    let peers = |t: usize| (t / 32 * 32..THREADS.min(t / 32 * 32 + 32)).filter(move |other| other % 2 == t % 2);
    let mask = move |t: usize, holds: &dyn Fn(usize) -> bool| {
        peers(t).filter(|&it| holds(it)).map(|it| 1u32 << (it % 32)).sum::<u32>()
    };
    let mut body = "%x = in i32
         %mask = in i32
         %odd = arith.trunci %x : i32 to i1
         %ballot = nvvm.vote.sync ballot %mask, %odd -> i32
         out %ballot : i32
         %same = nvvm.match.sync any %mask, %x : i32 -> i32
         out %same : i32
         %wide = arith.extsi %x : i32 to i64
         %pair = nvvm.match.sync all %mask, %wide : i64 -> !llvm.struct<(i32, i1)>
         %lanes = llvm.extractvalue %pair[0] : !llvm.struct<(i32, i1)>
         %agree = llvm.extractvalue %pair[1] : !llvm.struct<(i32, i1)>
         out %lanes : i32
         out %agree : i1
         nvvm.bar.warp.sync %mask : i32\n"
        .to_owned();
    for kind in ["any", "all", "uni"] {
        body += &format!("%vote_{kind} = nvvm.vote.sync {kind} %mask, %odd -> i1\nout %vote_{kind} : i1\n");
    }
    for kind in ["add", "and", "or", "xor", "min", "max", "umin", "umax"] {
        body += &format!("%{kind} = nvvm.redux.sync {kind} %x, %mask : i32 -> i32\nout %{kind} : i32\n");
    }
    Probe::new(THREADS, body).inputs(move |t| vec![value(t), mask(t, &|_| true)]).gives(|t| {
        let (all, odd, same) =
            (mask(t, &|_| true), mask(t, &|it| value(it) % 2 == 1), mask(t, &|it| value(it) == value(t)));
        let reduce = |combine: fn(u32, u32) -> u32| peers(t).map(value).reduce(combine).unwrap();
        let mut words = vec![odd, same, if same == all { all } else { 0 }];
        words.extend([same == all, odd != 0, odd == all, odd == 0 || odd == all].map(u32::from));
        words.extend([reduce(u32::wrapping_add), reduce(|a, b| a & b), reduce(|a, b| a | b), reduce(|a, b| a ^ b)]);
        words.extend([reduce(|a, b| (a as i32).min(b as i32) as u32), reduce(|a, b| (a as i32).max(b as i32) as u32)]);
        words.extend([reduce(u32::min), reduce(u32::max)]);
        words
    })
}

#[test]
fn one_lane_is_elected_and_exited_lanes_are_not_awaited() -> Result<()> {
    let body = "%chosen = nvvm.elect.sync -> i1
         %ballot = nvvm.vote.sync ballot %all, %chosen -> i32
         %count = math.ctpop %ballot : i32
         out %count : i32
         %leaves = arith.cmpi uge, %t, %c20 : i32
         scf.if %leaves {
           nvvm.exit
         }
         %true = arith.constant true
         %left = nvvm.vote.sync ballot %all, %true -> i32
         out %left : i32";
    Probe::new(32, body).gives(|t| vec![1, if t < 20 { 0xf_ffff } else { 0 }])
}

#[test]
fn the_active_lanes_are_those_of_a_branch_and_then_all_again() -> Result<()> {
    let body = "%takes = arith.cmpi uge, %t, %c12 : i32
         scf.if %takes {
           %inside = llvm.call_intrinsic \"llvm.nvvm.activemask\"() : () -> i32
           out %inside : i32
         }
         nvvm.bar.warp.sync %all : i32
         %after = llvm.call_intrinsic \"llvm.nvvm.activemask\"() : () -> i32
         out %after : i32";
    Probe::new(40, body).gives(|t| if t < 32 { vec![u32::from(t >= 12) * (!0 << 12), !0] } else { vec![0xff; 2] })
}
