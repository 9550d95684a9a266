//! The forms that LLVM or the assembler gets wrong stay out of the PTX. `cases/run` and the random programs check the
//! values, which only a GPU can get wrong.

use super::{check_threads, thread_kernel};
use crate::support::{self, ptx};

#[test]
fn the_faulty_instructions_are_avoided() {
    for (case, needed, faulty) in [
        ("guarded_shift", "setp.lt.u64", "ld.global.b32"),
        ("top_bit_shift", "shl.b16", "mul.wide.s16"),
        ("float_to_bit", "cvt.rzi", "setp.eq.b32"),
        ("negate_i16", "neg.s32", "neg.s16"),
    ] {
        let ptx = ptx(&support::read_source(&support::path(&format!("cases/run/{case}.mlir"))));
        assert!(ptx.contains(needed) && !ptx.contains(faulty), "{ptx}");
    }
}

#[test]
fn an_integer_that_overflows_a_half_stays_infinite() {
    let body = "%wide = arith.extui %t : i32 to i64
        %top = arith.constant 63 : i64
        %huge = arith.shli %wide, %top : i64
        %half = arith.sitofp %huge : i64 to f16
        %single = arith.extf %half : f16 to f32
        %bits = arith.bitcast %single : f32 to i32
        %r = arith.extui %bits : i32 to i64";
    check_threads(&thread_kernel("", "", body), [32, 1], |t| t % 2 * i64::from(f32::NEG_INFINITY.to_bits()));
}

#[test]
fn a_negation_comes_before_its_shift() {
    let body = "%wide = arith.index_cast %i : index to i64
        %odd = arith.constant 0x100000003 : i64
        %scaled = llvm.intr.fshl(%wide, %odd, %odd) : (i64, i64, i64) -> i64
        %word = arith.trunci %scaled : i64 to i32
        %zero = arith.constant 0 : i32
        %top = arith.constant 31 : i32
        %negated = arith.subi %zero, %word : i32
        %sign = arith.shrsi %negated, %top : i32
        %sum = arith.addi %t, %sign : i32
        %r = arith.extsi %sum : i32 to i64";
    let source = thread_kernel("", "", body);
    assert!(!ptx(&source).contains("neg.s32"));
    check_threads(&source, [32, 1], |t| t - i64::from(t > 0));
}

#[test]
fn a_bit_becomes_a_float_with_no_conversion() {
    let body = "%bit = arith.trunci %t : i32 to i1
        %single = arith.uitofp %bit : i1 to f32
        %bits = arith.bitcast %single : f32 to i32
        %r = arith.extui %bits : i32 to i64";
    let source = thread_kernel("", "", body);
    assert!(!ptx(&source).contains("cvt.rn.f32"));
    check_threads(&source, [32, 1], |t| t % 2 * i64::from(1f32.to_bits()));
}

#[test]
fn a_loop_that_counts_across_the_sign_is_not_unrolled_again() {
    let counting_down_to = |last: i8| {
        let end = i64::from(last) << 56;
        let body = format!(
            "%end = arith.constant {end} : i64
             %top = arith.constant 56 : i64
             %one = arith.constant 0x100000000000000 : i64
             %wide = arith.extui %t : i32 to i64
             %rounds = arith.shli %wide, %top : i64
             %start = arith.addi %end, %rounds : i64
             %zero = arith.constant 0 : i64
             %last:2 = scf.while (%at = %start, %sum = %zero) : (i64, i64) -> (i64, i64) {{
               %more = arith.cmpi ne, %at, %end : i64
               scf.condition(%more) %at, %sum : i64, i64
             }} do {{
             ^bb0(%at: i64, %sum: i64):
               %next = arith.subi %at, %one : i64
               %byte = arith.shrsi %at, %top : i64
               %mixed = arith.xori %sum, %byte : i64
               scf.yield %next, %mixed : i64, i64
             }}
             %r = arith.addi %last#1, %zero : i64"
        );
        let source = thread_kernel("", "", &body);
        check_threads(&source, [32, 1], |t| {
            (1..=t).fold(0, |sum, step| sum ^ i64::from(last.wrapping_add(step as i8)))
        });
        ptx(&source).contains("\n.pragma \"nounroll\";")
    };
    assert_eq!([i8::MAX, 5].map(counting_down_to), [true, false]);
}

#[test]
fn a_loop_that_starts_from_poison_has_its_register_set() {
    let body = "%start = ub.poison : f32
        %root = scf.for %round = %c0 to %i step %c1 iter_args(%own = %start) -> f32 {
          %next = math.sqrt %own : f32
          scf.yield %next : f32
        }
        %bits = arith.bitcast %root : f32 to i32
        %r = arith.extui %bits : i32 to i64";
    let ptx = ptx(&thread_kernel("", "", body));
    assert!(ptx.contains("sqrt") && ptx.contains(", 0f00000000;") && !ptx.contains("implicit-def"), "{ptx}");
}

#[test]
fn a_long_vector_is_loaded_before_it_is_overwritten() {
    let body = "%first = arith.cmpi eq, %i, %c0 : index
        scf.if %first {
          %steps = vector.step : vector<32xindex>
          %numbers = arith.index_cast %steps : vector<32xindex> to vector<32xi32>
          vector.store %numbers, %scratch[%c0] : memref<64xi32>, vector<32xi32>
        }
        gpu.barrier
        scf.if %first {
          %moved = vector.load %scratch[%c0] : memref<64xi32>, vector<32xi32>
          vector.store %moved, %scratch[%c1] : memref<64xi32>, vector<32xi32>
        }
        gpu.barrier
        %x = memref.load %scratch[%i] : memref<64xi32>
        %r = arith.extsi %x : i32 to i64";
    let source = thread_kernel("", "", body);
    assert!(!ptx(&source).contains("ld.global.b8"));
    check_threads(&source, [32, 1], |t| (t - 1).max(0));
}

#[test]
fn a_very_long_kernel_is_split_and_still_checked() {
    let step = |n: usize| {
        format!(
            "%at{n} = arith.constant {} : index
             %word{n} = memref.load %scratch[%at{n}] : memref<64xi32>
             %own{n} = arith.addi %word{n}, %t : i32
             %sum{} = arith.addi %sum{n}, %own{n} : i32
             %fits{n} = arith.cmpi ult, %sum{n}, %limit : i32
             cf.assert %fits{n}, \"step {n}\"\n",
            n % 64,
            n + 1
        )
    };
    for end in ["", "gpu.barrier"] {
        let body = format!(
            "%limit = arith.constant 1000 : i32\n%sum0 = arith.constant 0 : i32\n{}{end}\n%r = arith.extsi %sum300 : i32 to i64",
            (0..300).map(step).collect::<String>()
        );
        let (source, stream) = (thread_kernel("", "", &body), support::stream());
        assert!(ptx(&source).matches("call.uni").count() >= 4);
        let run = |threads: usize| super::run_threads(&stream, &source, mosaic::runtime::Grid::new(1, threads));
        assert_eq!(run(4).unwrap(), [0, 300, 600, 900]);
        assert!(run(5).unwrap_err().to_string().contains("step 250"));
    }
}
