//! The forms in which the compiler's public types go between a caller and its worker.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use mosaic_abi::artifact::Location;
use mosaic_abi::variant::Variant;
use mosaic_abi::{Arch, Artifact, ErrorKind};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_bytes::ByteBuf;

use super::{Allowance, Answer};
use crate::mlir22::Pass;
use crate::{Assembler, Compiled, Diagnostic, Error, Listing, Options, Severity, Source, Stage};

/// A public type, which travels as its `Form`. It has no serde traits itself, as they would have to be kept for good.
pub(super) trait Travels: Sized {
    type Form: Serialize + for<'de> Deserialize<'de>;
    fn pack(&self) -> Self::Form;
    fn unpack(form: Self::Form) -> Self;
}

/// For serde's attribute `with`.
pub(super) struct As;

impl As {
    pub fn serialize<T: Travels, S: Serializer>(value: &T, to: S) -> Result<S::Ok, S::Error> {
        value.pack().serialize(to)
    }

    pub fn deserialize<'de, T: Travels, D: Deserializer<'de>>(from: D) -> Result<T, D::Error> {
        T::Form::deserialize(from).map(T::unpack)
    }
}

/// The variants travel as positions.
macro_rules! by_position {
    ($($Enum:ident: $($variant:ident)*;)*) => {$(
        impl Travels for $Enum {
            type Form = usize;

            fn pack(&self) -> usize {
                [$(Self::$variant),*].iter().position(|variant| variant == self).unwrap_or(0)
            }

            fn unpack(position: usize) -> Self {
                let all = [$(Self::$variant),*];
                all[position % all.len()]
            }
        }
    )*};
}

by_position! {
    Stage: Parse Lower Llvm Assemble;
    Severity: Error Warning Note Help;
    Listing: Mlir HostMlir Llvm HostLlvm;
    ErrorKind: Internal InvalidInput Limit Unsupported Fault Environment Interrupted;
}

impl<T: Travels> Travels for Vec<T> {
    type Form = Vec<T::Form>;

    fn pack(&self) -> Self::Form {
        self.iter().map(T::pack).collect()
    }

    fn unpack(form: Self::Form) -> Self {
        form.into_iter().map(T::unpack).collect()
    }
}

impl<T: Travels> Travels for Result<T, Error> {
    type Form = Result<T::Form, <Error as Travels>::Form>;

    fn pack(&self) -> Self::Form {
        self.as_ref().map(T::pack).map_err(Error::pack)
    }

    fn unpack(form: Self::Form) -> Self {
        form.map(T::unpack).map_err(Error::unpack)
    }
}

impl Travels for Source {
    type Form = (String, ByteBuf, bool);

    fn pack(&self) -> Self::Form {
        (self.name().into(), ByteBuf::from(self.bytes()), self.is_too_large)
    }

    fn unpack((name, bytes, is_too_large): Self::Form) -> Self {
        Self { name: name.into(), bytes: bytes.into_vec().into(), is_too_large }
    }
}

#[derive(Serialize, Deserialize)]
pub(super) enum AssemblerForm {
    BuiltIn,
    Ptxas(OsString),
    Driver,
}

#[derive(Serialize, Deserialize)]
pub(super) struct OptionsForm {
    arch: Arch,
    opt_level: Option<u8>,
    switches: [bool; 6],
    assembler: AssemblerForm,
    passes: Vec<(String, bool, Option<String>)>,
    variant: Option<Variant>,
    listings: Vec<usize>,
    dump_dir: Option<OsString>,
    allowance: Allowance,
}

impl Travels for Options {
    type Form = OptionsForm;

    fn pack(&self) -> OptionsForm {
        OptionsForm {
            arch: self.arch,
            opt_level: self.opt_level,
            switches: [
                self.simulated,
                self.fast_math,
                self.line_info,
                self.regions,
                self.through_ptx,
                self.keeps_miscompiles,
            ],
            assembler: match &self.assembler {
                Assembler::BuiltIn => AssemblerForm::BuiltIn,
                Assembler::Ptxas(program) => AssemblerForm::Ptxas(program.into()),
                Assembler::Driver => AssemblerForm::Driver,
            },
            passes: self.passes.iter().map(|pass| (pass.name.clone(), pass.is_rust(), pass.script.clone())).collect(),
            variant: self.variant.clone(),
            listings: self.listings.pack(),
            dump_dir: self.dump_dir.as_ref().map(OsString::from),
            allowance: self.allowance,
        }
    }

    fn unpack(form: OptionsForm) -> Self {
        let pass = |(name, is_rust, script)| {
            if is_rust { Pass::of_the_caller(name) } else { Pass { name, body: None, script } }
        };
        let [simulated, fast_math, line_info, regions, through_ptx, keeps_miscompiles] = form.switches;
        Self {
            arch: form.arch,
            simulated,
            through_ptx,
            keeps_miscompiles,
            assembler: match form.assembler {
                AssemblerForm::BuiltIn => Assembler::BuiltIn,
                AssemblerForm::Ptxas(program) => Assembler::Ptxas(program.into()),
                AssemblerForm::Driver => Assembler::Driver,
            },
            opt_level: form.opt_level,
            fast_math,
            line_info,
            regions,
            passes: form.passes.into_iter().map(pass).collect(),
            variant: form.variant,
            listings: Vec::unpack(form.listings),
            dump_dir: form.dump_dir.map(PathBuf::from),
            allowance: form.allowance,
        }
    }
}

impl Travels for Diagnostic {
    type Form = (usize, Option<Location>, String, Option<String>);

    fn pack(&self) -> Self::Form {
        (self.severity.pack(), self.location.clone(), self.message.clone(), self.source_line.clone())
    }

    fn unpack((severity, location, message, source_line): Self::Form) -> Self {
        Self { severity: Severity::unpack(severity), location, message, source_line }
    }
}

type Diagnostics = <Vec<Diagnostic> as Travels>::Form;

impl Travels for Error {
    type Form = (usize, usize, Diagnostics, Option<String>);

    fn pack(&self) -> Self::Form {
        (self.stage().pack(), self.kind().pack(), self.diagnostics.pack(), self.log().map(Into::into))
    }

    fn unpack((stage, kind, diagnostics, log): Self::Form) -> Self {
        let error =
            Self::reported(Stage::unpack(stage), ErrorKind::unpack(kind), Vec::unpack(diagnostics), "it failed");
        log.into_iter().fold(error, Self::with_log)
    }
}

impl Travels for (ByteBuf, Vec<Diagnostic>) {
    type Form = (ByteBuf, Diagnostics);

    fn pack(&self) -> Self::Form {
        (self.0.clone(), self.1.pack())
    }

    fn unpack((bytecode, diagnostics): Self::Form) -> Self {
        (bytecode, Vec::unpack(diagnostics))
    }
}

#[derive(Serialize, Deserialize)]
pub(super) enum AnswerForm {
    Compiled(Box<Artifact>, Diagnostics, Vec<(String, Duration)>, Vec<(usize, usize, String)>),
    Text(String),
}

impl Travels for Answer {
    type Form = AnswerForm;

    fn pack(&self) -> AnswerForm {
        match self {
            Self::Text(text) => AnswerForm::Text(text.clone()),
            Self::Compiled(compiled) => {
                let Compiled { artifact, diagnostics, times, listings } = Compiled::clone(compiled);
                let listings = listings.into_iter().map(|(kind, module, text)| (kind.pack(), module, text));
                AnswerForm::Compiled(artifact.into(), diagnostics.pack(), times, listings.collect())
            }
        }
    }

    fn unpack(form: AnswerForm) -> Self {
        match form {
            AnswerForm::Text(text) => Self::Text(text),
            AnswerForm::Compiled(artifact, diagnostics, times, listings) => {
                let (artifact, diagnostics) = (*artifact, Vec::unpack(diagnostics));
                let listings = listings.into_iter().map(|(kind, module, text)| (Listing::unpack(kind), module, text));
                Self::Compiled(Compiled { artifact, diagnostics, times, listings: listings.collect() }.into())
            }
        }
    }
}
