//! What programs that come from LLVM IR bring along: attributes, and features of a linker.

use mosaic::Status;
use mosaic::compiler::{self, Options, Source};
use mosaic::runtime::Grid;

use super::{check_threads, run_threads, thread_kernel};
use crate::support;

const NO_MEMORY: &str = "memory_effects = #llvm.memory_effects<other = none, argMem = none, inaccessibleMem = none, \
                         errnoMem = none, targetMem0 = none, targetMem1 = none>, will_return, no_unwind";

fn run_on_host(declarations: &str, body: &str) -> anyhow::Result<String> {
    let text = format!(
        "{declarations}\nfunc.func @main() {{ %t = arith.constant 7 : i32\n{body}\nvector.print %r : i64\nreturn }}"
    );
    support::run_main(&support::stream(), &Source::new("host.mlir", text))
}

#[test]
fn attributes_do_not_change_what_a_function_gives() {
    let plain = "@same(%x: i32) -> i32";
    let cases = [
        (plain, NO_MEMORY, "@same(%t)"),
        (plain, "passthrough = [\"naked\", \"speculatable\", [\"target-cpu\", \"nonsense\"]]", "@same(%t)"),
        (plain, "section = \".init_array\", garbageCollector = \"none\", target_cpu = \"nonsense\"", "@same(%t)"),
        (plain, "personality = @personality, instrument_function_entry = \"mcount\"", "@same(%t)"),
        (plain, "dso_local", "musttail @same(%t)"),
        (plain, "dso_local", &format!("@same(%t) {{{NO_MEMORY}}}")),
        ("@same(%x: i32 {llvm.returned}) -> i32", "dso_local", "@same(%t)"),
        (
            "@same(%x: i32) -> (i32 {llvm.noundef, llvm.range = #llvm.constant_range<i32, 1, 99>})",
            "dso_local",
            "@same(%t)",
        ),
        ("linkonce_odr @same(%x: i32) -> i32 comdat(@groups::@same)", "dso_local", "@same(%t)"),
        ("coldcc @same(%x: i32) -> i32", "dso_local", "coldcc @same(%t)"),
    ];
    for (signature, attributes, call) in cases {
        let declarations = format!(
            "llvm.comdat @groups {{ llvm.comdat_selector @same any }}
             llvm.func @personality(...) -> i32
             llvm.func {signature} attributes {{no_inline, {attributes}}} {{ llvm.return %x : i32 }}"
        );
        let call = call.replace("%t", "%more");
        let body = format!(
            "%one = arith.constant 1 : i32  %more = arith.addi %t, %one : i32
             %same = llvm.call {call} : (i32) -> i32
             %r = arith.extsi %same : i32 to i64"
        );
        assert_eq!(run_on_host(&declarations, &body).unwrap(), "8\n", "{declarations}");
        check_threads(&thread_kernel(&declarations, "", &body), [4, 1], |t| t + 1);
    }
}

#[test]
fn a_result_may_come_through_a_pointer() {
    let declarations = "llvm.func @put(%to: !llvm.ptr {llvm.sret = i32}, %x: i32) attributes {no_inline} {
        llvm.store %x, %to : i32, !llvm.ptr  llvm.return }";
    let body = "%one = arith.constant 1 : i32  %slot = llvm.alloca %one x i32 : (i32) -> !llvm.ptr
        llvm.call @put(%slot, %t) : (!llvm.ptr {llvm.sret = i32}, i32) -> ()
        %got = llvm.load %slot : !llvm.ptr -> i32
        %r = arith.extsi %got : i32 to i64";
    assert_eq!(run_on_host(declarations, body).unwrap(), "7\n");
    check_threads(&thread_kernel(declarations, "", body), [4, 1], |t| t);
}

#[test]
fn a_failure_is_reported_whatever_its_function_promises() {
    for attributes in ["passthrough = [\"noreturn\"]", NO_MEMORY] {
        let declarations = format!(
            "llvm.func @give_up() attributes {{no_inline, {attributes}}} {{ llvm.intr.trap  llvm.unreachable }}"
        );
        let body = "llvm.call @give_up() : () -> ()  %r = arith.extsi %t : i32 to i64";
        let kernel = thread_kernel(&declarations, "", body);
        for error in [
            run_on_host(&declarations, body).unwrap_err(),
            run_threads(&support::stream(), &kernel, Grid::new(1, 1)).unwrap_err(),
        ] {
            assert!(error.to_string().contains("trapped"), "{error}");
            assert!(error.to_string().contains(&Status::CHECK_FAILED.to_string()), "{error}");
        }
    }
}

#[test]
fn what_needs_a_linker_or_an_unwinder_is_refused_by_its_line() {
    let take = "%a = llvm.mlir.addressof @g : !llvm.ptr  llvm.store %a, %p : !llvm.ptr, !llvm.ptr";
    let cases = [
        (
            "",
            "llvm.invoke @helper() to ^a unwind ^b : () -> ()
              ^b: %l = llvm.landingpad cleanup : !llvm.struct<(ptr, i32)>  llvm.br ^a  ^a:",
            "no exceptions",
        ),
        (
            "llvm.mlir.alias external @g : i32 { %h = llvm.mlir.addressof @helper : !llvm.ptr  llvm.return %h : !llvm.ptr }",
            take,
            "`llvm.mlir.alias` is not supported",
        ),
        ("", "%a = llvm.dso_local_equivalent @helper : !llvm.ptr", "`llvm.dso_local_equivalent` is not supported"),
        (
            "",
            "%a = llvm.blockaddress <function = @f, tag = <id = 0>> : !llvm.ptr
              llvm.indirectbr %a : !llvm.ptr, [^a]  ^a: llvm.blocktag <id = 0>",
            "`llvm.switch`",
        ),
        ("llvm.mlir.global_ctors ctors = [@helper], priorities = [0 : i32], data = [#llvm.zero]", "", "global_ctors"),
        ("llvm.linker_options [\"-lm\"]", "", "linker_options"),
        ("llvm.mlir.global internal thread_local @g(1 : i32) : i32", take, "`@g` is thread-local"),
        ("llvm.mlir.global external @g() : i32", take, "`@g` is declared, but defined nowhere"),
    ];
    for (declaration, body, message) in cases {
        let program = |kind: &str| {
            format!(
                "{declaration}
                 llvm.func @helper() {{ llvm.return }}
                 llvm.func @f(%p: !llvm.ptr) attributes {{personality = @helper{kind}}} {{ {body} llvm.return }}"
            )
        };
        for text in [program(""), format!("gpu.module @m {{ {} }}", program(", gpu.kernel"))] {
            let error = compiler::compile(&Source::new("linked.mlir", &text), &Options::default()).unwrap_err();
            assert!(error.to_string().contains(message) && error.location().is_some(), "{text}\n{error}");
        }
    }
}
