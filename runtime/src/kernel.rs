use std::ffi::c_void;
use std::mem::MaybeUninit;

use mosaic_abi::artifact::KernelInfo;
use smallvec::SmallVec;

use crate::arg::Packed;
use crate::program::not_found;
use crate::signature::MOST_WORDS;
use crate::{Arg, Error, Grid, Program, Result, Stream};

/// A kernel of a loaded [`Program`], which it keeps loaded.
#[derive(Clone, Debug)]
pub struct Kernel {
    program: Program,
    index: usize,
}

impl Program {
    /// The kernel of this name. Where several modules have one, write `module::name`.
    pub fn kernel(&self, name: &str) -> Result<Kernel> {
        let full_names: Vec<String> =
            self.artifact().kernels().map(|(module, kernel)| format!("{}::{}", module.name, kernel.name)).collect();
        let name = name.replace('@', "");
        let is_match = |&index: &usize| self.kernels()[index].info.name == name || full_names[index] == name;
        match (0..full_names.len()).filter(is_match).collect::<Vec<_>>().as_slice() {
            &[index] => Ok(Kernel::new(self.clone(), index)),
            [] => Err(not_found("kernel", &name, &full_names)),
            several => {
                let choices = several.iter().map(|&index| full_names[index].as_str()).collect::<Vec<_>>().join(", ");
                Err(Error::invalid(format!("several modules have a kernel `{name}`; choose one of {choices}")))
            }
        }
    }

    /// Its kernels, in the order of [`Artifact::kernels`](mosaic_abi::Artifact::kernels).
    pub fn all_kernels(&self) -> impl Iterator<Item = Kernel> {
        (0..self.kernels().len()).map(|index| Kernel::new(self.clone(), index))
    }
}

impl Kernel {
    fn new(program: Program, index: usize) -> Self {
        Self { program, index }
    }

    /// The program that it belongs to.
    pub fn program(&self) -> &Program {
        &self.program
    }

    /// Its name, its parameters and what it takes from the hardware.
    pub fn info(&self) -> &KernelInfo {
        &self.program.kernels()[self.index].info
    }

    /// Submits it to `stream`. This does not compile or block, and allocates only past 64 words of parameters. Only
    /// a pipelined kernel from an engine compiles a variant, when it first gets a kind of view that TMA cannot take.
    ///
    /// Each argument is checked against its parameter: type, rank, sizes, strides, alignment and overlap. If a check
    /// failed in an earlier kernel of the stream and has not been reported, that is the error, and nothing is launched.
    ///
    /// # Safety
    /// With these arguments and this grid, the kernel touches only memory that it was given, and writes only to
    /// writable views.
    pub unsafe fn launch(&self, stream: &Stream, grid: Grid, args: &[Arg<'_>]) -> Result<()> {
        let (kernel, identity) = (&self.program.kernels()[self.index], stream.device().identity());
        let _pass = stream.submitting();
        let mut words = [MaybeUninit::uninit(); MOST_WORDS];
        let signature = kernel.signature.as_ref().filter(|_| identity == self.program.device().identity());
        let Some(count) = signature.and_then(|signature| signature.pack(identity, args, &mut words)) else {
            // SAFETY: the caller's promise.
            return unsafe { self.launch_any(stream, grid, args) };
        };
        stream.admit(args)?;
        if stream.is_recording() {
            stream.record_code(&self.program, Some(&kernel.info), &kernel.info.name, args)?;
        }
        let mut pointers = [MaybeUninit::<*mut c_void>::uninit(); MOST_WORDS + 1];
        for (pointer, word) in pointers.iter_mut().zip(&mut words[..count]) {
            pointer.write(word.as_mut_ptr().cast());
        }
        let params = pointers.as_mut_ptr().cast::<*mut c_void>();
        // SAFETY: the arguments match the parameters, the next pointer is spare, and the rest is the caller's promise.
        unsafe { kernel.launch(stream, &grid, params, params.add(count)) }
    }

    /// The way for all the arguments that a [`Signature`](crate::signature::Signature) does not accept.
    ///
    /// # Safety
    /// As for [`launch`](Self::launch).
    #[inline(never)]
    unsafe fn launch_any(&self, stream: &Stream, grid: Grid, args: &[Arg<'_>]) -> Result<()> {
        let kernel = &self.program.kernels()[self.index];
        let device = stream.device();
        let mut packed = Packed::default();
        device
            .check_owns("kernel", self.program.device().identity())
            .and_then(|()| packed.pack(device, &kernel.info.params, args))
            .map_err(|error| error.with_kernel(&kernel.info.name))?;
        stream.admit(args)?;
        if stream.is_recording() {
            stream.record_code(&self.program, Some(&kernel.info), &kernel.info.name, args)?;
        }
        let mut pointers = SmallVec::new();
        packed.pointers(&mut pointers);
        let params = pointers.as_mut_ptr();
        // SAFETY: the arguments match the parameters, the last pointer is spare, and the rest is the caller's promise.
        unsafe { kernel.launch(stream, &grid, params, params.add(packed.words.len())) }
    }
}
