use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::rc::Rc;

use melior::diagnostic::{Diagnostic as MlirDiagnostic, DiagnosticSeverity};
use melior::dialect::DialectRegistry;
use melior::ir::operation::{OperationBuilder, OperationLike};
use melior::ir::{self, Operation, RegionLike};
use melior::pass::PassManager;
use melior::{Context, utility};
use mosaic_abi::ErrorKind;
use rustc_hash::FxHashMap;

use super::handle::{self, Limbo};
use super::location::position;
use super::{Attr, Loc, Op, Type, raw};
use crate::{Diagnostic, Error, Result, Severity, Stage};

/// An MLIR context for one compile, and all the IR in it. Its fields are dropped in this order.
pub(crate) struct Parked {
    /// The top-level ops, which the context does not free by itself.
    roots: RefCell<Vec<Operation<'static>>>,
    limbo: Limbo,
    context: Context,
    diagnostics: Rc<RefCell<Vec<Diagnostic>>>,
}

// SAFETY: no handle leads into it, it is not tied to a thread, and its `Rc` is shared only with its own diagnostic handler.
unsafe impl Send for Parked {}

/// The same on the thread that works with it. Handles are into the last one that their thread has entered.
pub(crate) struct Cx {
    parked: Option<Parked>,
    types: RefCell<FxHashMap<String, Type>>,
    attrs: RefCell<FxHashMap<String, Attr>>,
    numbers: Cell<usize>,
    /// The next number for a symbol in each GPU module, by the module's name.
    pub symbol_numbers: RefCell<HashMap<String, usize>>,
}

/// Finds a top-level op again after its context has been parked.
#[derive(Clone, Copy)]
pub(crate) struct Mark(usize);

pub(super) fn record(diagnostic: &MlirDiagnostic<'_>, into: &mut Vec<Diagnostic>) {
    let severity = match diagnostic.severity() {
        DiagnosticSeverity::Error => Severity::Error,
        DiagnosticSeverity::Warning => Severity::Warning,
        DiagnosticSeverity::Note | DiagnosticSeverity::Remark => Severity::Note,
    };
    let message = diagnostic.to_string();
    // This note repeats the op in its generic form, and the source line says it better.
    if !message.starts_with("see current operation") {
        into.push(Diagnostic::new(severity, position(diagnostic.location()), message));
    }
    for note in (0..diagnostic.note_count()).filter_map(|index| diagnostic.note(index).ok()) {
        record(&note, into);
    }
}

impl Parked {
    pub fn new() -> Self {
        utility::register_all_passes();
        let registry = DialectRegistry::new();
        utility::register_all_dialects(&registry);
        // With no threads of MLIR's own, a crash happens on a thread that knows its step.
        let context = Context::new_with_registry(&registry, false);
        utility::register_all_llvm_translations(&context);
        let diagnostics = Rc::<RefCell<Vec<Diagnostic>>>::default();
        let sink = diagnostics.clone();
        context.attach_diagnostic_handler(move |diagnostic| {
            record(&diagnostic, &mut sink.borrow_mut());
            true
        });
        Self { roots: RefCell::default(), limbo: Limbo::new(), context, diagnostics }
    }

    pub fn enter(self) -> Cx {
        self.limbo.enter();
        let (types, attrs, numbers, symbol_numbers) = Default::default();
        Cx { parked: Some(self), types, attrs, numbers, symbol_numbers }
    }
}

impl Cx {
    /// Makes all handles stale, so that it can go to another thread.
    pub fn park(mut self) -> Parked {
        self.own().limbo.drop_references();
        self.parked.take().expect("only this takes it")
    }

    fn own(&self) -> &Parked {
        self.parked.as_ref().expect("it has not been parked")
    }

    fn adopt(&self, op: Operation<'static>) -> Op {
        let root = Op::root(&op);
        self.own().roots.borrow_mut().push(op);
        root
    }

    pub fn mark(&self, root: Op) -> Mark {
        Mark(self.own().roots.borrow().iter().position(|op| Op::root(op) == root).expect("it is a top-level op"))
    }

    pub fn marked(&self, mark: Mark) -> Op {
        Op::root(&self.own().roots.borrow()[mark.0])
    }

    /// A number that it has not given before, for naming things.
    pub fn next_number(&self) -> usize {
        self.numbers.replace(self.numbers.get() + 1)
    }

    pub(super) fn melior(&self) -> &Context {
        &self.own().context
    }

    /// What MLIR has said since the last call.
    pub fn take_diagnostics(&self) -> Vec<Diagnostic> {
        self.own().diagnostics.take()
    }

    pub fn failure(&self, stage: Stage, kind: ErrorKind, fallback: &str) -> Error {
        Error::reported(stage, kind, self.take_diagnostics(), fallback)
    }

    /// Parses and verifies a file. The result is a `builtin.module`, or the one op that the file holds.
    pub fn parse(&self, name: &str, contents: &[u8]) -> Result<Op> {
        let op = raw::parse(self.melior(), Some(name), contents);
        Ok(self.adopt(
            op.ok_or_else(|| self.failure(Stage::Parse, ErrorKind::InvalidInput, "the input is not valid MLIR"))?,
        ))
    }

    /// Parses and verifies a file whose top level may hold any number of ops, and gives the module around them.
    pub fn parse_module(&self, name: &str, contents: &[u8]) -> Result<Op> {
        if contents.starts_with(b"ML\xefR") {
            return self.parse(name, contents);
        }
        let first_new = self.own().diagnostics.borrow().len();
        let module = raw::parse(self.melior(), None, contents);
        // This entry point takes no file name, and gives its buffer the name `-`.
        let placeholder = "-";
        for diagnostic in &mut self.own().diagnostics.borrow_mut()[first_new..] {
            if let Some(location) = diagnostic.location.as_mut().filter(|location| location.file == placeholder) {
                location.file = name.to_owned();
            }
        }
        let op = self.adopt(
            module.ok_or_else(|| self.failure(Stage::Parse, ErrorKind::InvalidInput, "the input is not valid MLIR"))?,
        );
        for inner in op.walk().into_iter().chain([op]) {
            if let Some(at) = inner.loc().position().filter(|position| position.file == placeholder) {
                inner.set_loc(Loc::new(ir::Location::new(self.melior(), name, at.line as usize, at.column as usize)));
            }
        }
        Ok(op)
    }

    /// An empty `builtin.module`.
    pub fn new_module(&self, loc: Loc) -> Op {
        let body = ir::Region::new();
        body.append_block(ir::Block::new(&[]));
        self.adopt(
            OperationBuilder::new("builtin.module", loc.get()).add_regions([body]).build().expect("it has no types"),
        )
    }

    /// A deep copy of a `builtin.module`.
    pub fn copy_module(&self, module: Op) -> Op {
        self.adopt((*module.get()).clone())
    }

    pub fn verify(&self, op: Op, kind: ErrorKind) -> Result<()> {
        if op.get().verify() { Ok(()) } else { Err(self.failure(Stage::Lower, kind, "the IR does not verify")) }
    }

    /// Defines the dialects that an IRDL module describes.
    pub fn load_irdl(&self, text: &str) -> Result<()> {
        if self.parse("dialect.mlir", text.as_bytes())?.as_module(|module| utility::load_irdl_dialects(module))
            == Some(true)
        {
            return Ok(());
        }
        Err(self.failure(Stage::Parse, ErrorKind::Internal, "the dialect's definition does not load"))
    }

    pub fn load_dialect(&self, name: &str) {
        self.melior().get_or_load_dialect(name);
    }

    /// Runs upstream passes on a `builtin.module`, without verifying between them. Handles into it are then stale.
    pub fn run_passes(&self, module: Op, passes: &str) -> Result<()> {
        let manager = PassManager::new(self.melior());
        manager.enable_verifier(false);
        utility::parse_pass_pipeline(manager.as_operation_pass_manager(), &format!("any({passes})")).map_err(
            |error| {
                let message = format!("cannot read the passes `{passes}`");
                Error::new(Stage::Lower, ErrorKind::InvalidInput, None, message).with_log(error.to_string())
            },
        )?;
        let outcome = module.as_module(|module| {
            handle::end_epoch();
            manager.run(module)
        });
        match outcome {
            Some(Ok(())) => Ok(()),
            _ => Err(self.failure(Stage::Lower, ErrorKind::Unsupported, &format!("the passes `{passes}` failed"))),
        }
    }

    /// Gives a copy of a `builtin.module` to code that is written against melior, which may replace it. `read` then sees
    /// whatever module that code has left.
    pub fn with_melior<T, U>(
        &self,
        module: Op,
        work: impl for<'c> FnOnce(&'c Context, &mut melior::ir::Module<'c>) -> T,
        read: impl FnOnce(T, Op) -> Result<U>,
    ) -> Result<U> {
        let copy = ir::Module::from_operation((*module.get()).clone());
        let mut copy = copy.ok_or_else(|| module.invalid("a pass in Rust takes a `builtin.module`"))?;
        let outcome = work(self.melior(), &mut copy);
        let result = read(outcome, Op::new(copy.as_operation()));
        handle::end_epoch();
        result
    }

    /// Applies the transform dialect's pattern sets to each of `targets`, and makes handles stale.
    pub fn apply_patterns(&self, targets: &[Op], patterns: &str) -> Result<()> {
        let text = format!(
            "module attributes {{transform.with_named_sequence}} {{
               transform.named_sequence @apply(%target: !transform.any_op {{transform.readonly}}) {{
                 transform.apply_patterns to %target {{ {patterns} }} : !transform.any_op
                 transform.yield
               }}
             }}"
        );
        let script = self.parse("patterns", text.as_bytes())?;
        self.transform(targets, script.children()[0], "upstream's patterns failed")
    }

    /// Runs a sequence of the transform dialect on each of `targets`, and makes handles stale.
    pub fn transform(&self, targets: &[Op], sequence: Op, failure: &str) -> Result<()> {
        if raw::transform(targets, sequence, sequence.parent().unwrap_or(sequence)) {
            Ok(())
        } else {
            Err(self.failure(Stage::Lower, ErrorKind::Unsupported, failure))
        }
    }

    /// The type with this spelling, which a pass has put together. A misspelling is a bug, and panics.
    pub fn ty(&self, spelling: &str) -> Type {
        cached(&self.types, spelling, |text| ir::Type::parse(self.melior(), text).map(Type::new))
    }

    /// Like [`ty`](Self::ty), for an attribute.
    pub fn attr(&self, spelling: &str) -> Attr {
        cached(&self.attrs, spelling, |text| ir::Attribute::parse(self.melior(), text).map(Attr::new))
    }
}

fn cached<T: Copy>(cache: &RefCell<FxHashMap<String, T>>, spelling: &str, parse: impl FnOnce(&str) -> Option<T>) -> T {
    if let Some(&known) = cache.borrow().get(spelling) {
        return known;
    }
    // The lexer reads the byte after the text.
    let terminated = format!("{spelling}\0");
    let parsed = parse(&terminated[..spelling.len()]).unwrap_or_else(|| panic!("`{spelling}` does not parse"));
    cache.borrow_mut().insert(spelling.to_owned(), parsed);
    parsed
}

impl Drop for Cx {
    fn drop(&mut self) {
        // After a panic, half-built IR may use values across roots, and freeing it could crash.
        if std::thread::panicking() {
            std::mem::forget(self.parked.take());
        } else if let Some(parked) = &self.parked {
            parked.limbo.drop_references();
        }
        handle::leave_context();
    }
}
